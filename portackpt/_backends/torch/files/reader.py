"""Reads torch's files weights-only, keeping the devices that they name.

`torch.load(mmap=True)` would skip the archive's checksums, fail on a file larger than memory, and
keep every page that it has touched. So a zip's storages are mapped here, read-only.
"""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch

from ...._errors import CorruptError, LimitError
from ...._file import streaming
from ...._file.node import Node, datasets_under
from ...._file.notes import Notes
from ...._file.pieces import pieces
from ...._file.writer import Streamed
from ...._storage import archives
from ...._storage.progress import Progress, tracking
from .. import layout, torch_private
from .weights_only import unpickle

_PICKLES_BEFORE_THE_DATA = 4  # in the old format
# An expanded tensor stands for more bytes than it has, and a checkpoint stores them all.
_MOST_GROWTH, _FREE_GROWTH = 1100, 256 << 20


class TorchReader:
    """Reads a file or several shards. `stream` then completes the nodes made of their tensors."""

    def __init__(self, scratch: str | None, notes: Notes, progress: Progress) -> None:
        self._scratch, self._notes, self._progress = scratch, notes, progress
        self._size = 0
        # By the storage's identity. Holding the storage keeps that its own.
        self._origins: dict[int, tuple[str, mmap.mmap | None, torch.UntypedStorage]] = {}

    def _remember(self, mapping: mmap.mmap | None, storage: Any, device: str) -> Any:
        view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self._origins[torch_private.storage_identity(view)] = str(device), mapping, storage
        return storage

    def read_old(self, path: str) -> Any:
        self._size += os.path.getsize(path)
        remember = functools.partial(self._remember, None)
        with open(path, "rb") as file:
            load = functools.partial(torch.load, file, remember, weights_only=True, mmap=False)
            return unpickle(load, file, _PICKLES_BEFORE_THE_DATA, self._notes)

    def read_zip(self, path: str, archive: zipfile.ZipFile) -> Any:
        self._size += os.path.getsize(path)
        members = archive.infolist()
        if not any(member.CRC for member in members):  # torch was told not to compute them
            for member in members:
                del member.CRC
        with archives.reading(), open(path, "rb") as file:
            if all(_is_mappable(file, member) for member in members):
                self._check(archive)
                return self._read_mapped(archive, file)
            with tempfile.TemporaryFile(dir=self._scratch) as unpacked:
                _unpack(archive, unpacked)
                return self._read_mapped(zipfile.ZipFile(unpacked), unpacked)

    def _check(self, archive: zipfile.ZipFile) -> None:
        total = sum(member.file_size for member in archive.infolist())
        with tracking(self._progress, f"Checking {archive.filename}", total) as advance:
            for member in archive.infolist():
                with archive.open(member) as file:
                    for piece in streaming.read_pieces(file, member.file_size):
                        if advance:
                            advance(len(piece))

    def _read_mapped(self, archive: zipfile.ZipFile, file: IO[bytes]) -> Any:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        is_swapped = "byteorder" in members and archive.read(members["byteorder"]) == b"big"
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        storages: dict[str, torch.UntypedStorage] = {}

        def storage_for(key: str, dtype: torch.dtype, count: int, device: str) -> Any:
            if key not in storages:
                member, size = members.get(f"data/{key}"), count * dtype.itemsize
                if member is None or member.file_size != size:
                    raise CorruptError(
                        f"the archive lacks the {size:,} bytes of data/{key}; use another copy"
                    )
                storage = _mapped(mapping, archives.data_offset(file, member), size)
                if is_swapped:
                    storage = storage.clone()
                    storage.byteswap(dtype)
                storages[key] = self._remember(mapping, storage, device)
            return storages[key]

        pickled = io.BytesIO(archive.read(members[archives.TORCH_PICKLE]))
        load = functools.partial(torch_private.unpickle_weights, pickled, storage_for)
        return unpickle(load, pickled, 1, self._notes)

    def stream(self, root: Node) -> None:
        """Gives each tensor its saved device, and has its pages dropped once they are copied."""
        if not self._origins:
            return
        datasets = [node for node in datasets_under(root) if node.is_dense]
        total = sum(node.nbytes for node in datasets)
        if total > _MOST_GROWTH * self._size + _FREE_GROWTH:
            raise LimitError(
                f"its {self._size:,} bytes expand to {total:,} bytes of tensors; if that is meant, "
                "read it with torch.load and pass that to portackpt.save"
            )
        for node in datasets:
            tensor = getattr(node.data, "owner", None)
            if isinstance(tensor, torch.Tensor):
                identity = torch_private.storage_identity(tensor)
                device, mapping, _ = self._origins.get(identity, ("cpu", None, None))
                node.attrs = {**node.attrs, "device": device}
                node.data = Streamed(functools.partial(_pieces, tensor, mapping))
        _place_composites(root, set())


def _place_composites(group: Node, seen: set[Node]) -> None:
    seen.add(group)
    if group.is_tensor and (values := group.get("values")):
        group.attrs = {**group.attrs, "device": values.attrs["device"]}
    for child in (group.children or {}).values():
        if child.children and child not in seen:
            _place_composites(child, seen)


def _is_mappable(file: IO[bytes], member: zipfile.ZipInfo) -> bool:
    is_stored = member.compress_type == zipfile.ZIP_STORED
    is_aligned = archives.data_offset(file, member) % archives.ALIGNMENT == 0
    return not member.file_size or (is_stored and is_aligned)


def _unpack(archive: zipfile.ZipFile, out: IO[bytes]) -> None:
    """For an archive that another program has zipped again."""
    with zipfile.ZipFile(out, "w") as copy:
        for member in archive.infolist():
            with archive.open(member) as old, archives.add_member(copy, member.filename) as new:
                shutil.copyfileobj(old, new)


def _mapped(mapping: mmap.mmap, offset: int, size: int) -> Any:
    if not size:
        return torch.empty(0, device="cpu").untyped_storage()
    return torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def _pieces(tensor: torch.Tensor, mapping: mmap.mmap | None) -> Iterator[Any]:
    values = torch_private.bare(tensor)
    for piece in pieces(tuple(values.shape), values.itemsize, streaming.PIECE_SIZE):
        # NumPy's memory, since freed blocks of torch's alignment are seldom used again.
        room = torch.from_numpy(np.empty(piece.size, np.uint8))
        layout.copy_values(room.view(values.dtype).view(piece.shape), piece.of(values))
        if mapping is not None:
            with contextlib.suppress(AttributeError):  # Windows has no madvise
                mapping.madvise(mmap.MADV_DONTNEED)
        yield room.numpy()
