"""Recognises a file of another format by its content, and reads it."""

from __future__ import annotations

import contextlib
import os
import pickle
import zipfile
from typing import TYPE_CHECKING

from ..._errors import FormatError, UnsupportedError, UntrustedError
from ..._file.node import Node
from ..._file.notes import Notes
from ..._storage import archives, output, streams
from ..._storage.progress import Progress
from . import indexes, npz, safetensors_files, torch_files
from .contents import Contents

if TYPE_CHECKING:
    from ..._backends.torch.files.reader import TorchReader

_HEAD_SIZE = 64
_OLD_TORCH = pickle.encode_long(0x1950A86A20F9469CFC6C)  # torch.serialization.MAGIC_NUMBER


def format_of(head: bytes) -> str | None:
    # First, since the length that it starts with can look like any of the others.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith(b"PK"):
        return "zip"
    if head.startswith(b"\x80"):
        return "old torch" if _OLD_TORCH in head else "pickle"
    return "index" if head.lstrip().startswith(b"{") else None


def head_of(source: bytes | streams.Source) -> bytes:
    if isinstance(source, bytes):
        with open(source, "rb") as file:
            return file.read(_HEAD_SIZE)
    head = memoryview(bytearray(min(source.size, _HEAD_SIZE)))
    return bytes(head[: source.read_into(0, head)]) if head else b""


class Importer:
    """The files stay open, and the data unread, until `stack` ends."""

    def __init__(
        self, stack: contextlib.ExitStack, scratch: str | None, notes: Notes, progress: Progress
    ) -> None:
        self._stack, self._scratch, self._notes = stack, scratch, notes
        self._progress = progress
        self._torch: TorchReader | None = None
        self.shards: list[str] = []

    def root_of(self, source: bytes | streams.Source) -> Node:
        is_index = format_of(head_of(source)) == "index"
        if is_index and not isinstance(source, bytes):
            raise UnsupportedError("an index and its shards are read locally; download them first")
        path = os.fsdecode(source) if isinstance(source, bytes) else self._download(source)
        contents = indexes.read(path, self._shard, self._notes) if is_index else self._read(path)
        root = contents.root()
        if self._torch:
            self._torch.stream(root)
        return root

    def _torch_reader(self) -> TorchReader:
        if self._torch is None:
            self._torch = torch_files.new_reader(self._scratch, self._notes, self._progress)
        return self._torch

    def _download(self, source: streams.Source) -> str:
        path = self._stack.enter_context(output.scratch_file(self._scratch))
        streams.download(source, path)
        return path

    def _shard(self, path: str) -> Contents:
        self.shards.append(path)
        return self._read(path)

    def _read(self, path: str) -> Contents:
        match format_of(head_of(os.fsencode(path))):
            case "safetensors":
                return safetensors_files.read(path)
            case "old torch":
                return Contents(self._torch_reader().read_old(path), {})
            case "zip":
                return self._zip(path)
            case "pickle":
                raise UntrustedError(
                    "this is a pickle that torch.save did not write, and unpickling it could run "
                    "any code; if you trust the file, read it with pickle.load and pass that to "
                    "portackpt.save"
                )
        raise FormatError(
            "expected a safetensors or torch file, but this is neither; if it is a Git LFS "
            "pointer, run `git lfs pull`, or else download it again"
        )

    def _zip(self, path: str) -> Contents:
        with archives.reading():
            archive = self._stack.enter_context(zipfile.ZipFile(path))
            archives.check_directory(archive)
        names = archive.namelist()
        if all(name.endswith(npz.EXTENSION) for name in names):
            return npz.read(archive)
        inside = {name.partition("/")[2] for name in names}
        if "constants.pkl" in inside:
            raise UnsupportedError(
                "this is a TorchScript archive, which holds code; if you trust the file, pass "
                "torch.jit.load(f).state_dict() to portackpt.save"
            )
        if archives.TORCH_PICKLE not in inside:
            raise FormatError(
                f"this zip archive, which starts with {names[0]}, is neither a torch file nor an "
                ".npz; unpack it, and convert the file in it that holds the weights"
            )
        return Contents(self._torch_reader().read_zip(path, archive), {})
