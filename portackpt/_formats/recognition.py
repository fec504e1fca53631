"""Tells what a file or a folder is, by its content, and opens it with the reader for that.

A checkpoint needs none of the other formats' modules, so those are imported late.
"""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, Any

from .._errors import UNSEALED, FormatError
from .._file import native
from .._file.collector import collector_paused
from .._file.file import File
from .._file.reader import Reader
from .._storage import origins, streams

if TYPE_CHECKING:
    from .blobs import Part
    from .opening import Parser


def open_file(
    f: streams.FileLike, *, verify: bool = True, cache: bool | None = False, **options: Any
) -> File:
    """Open whatever `reader_for` can read. `verify` and `cache` are as in `load`."""
    file = File(f, reader_for(f, **options), verify=verify, cache=cache)
    origins.note(f, "read")
    return file


def reader_for(
    f: streams.FileLike,
    *,
    foreign: bool = False,
    base: streams.FileLike | None = None,
    accept_edits: bool = False,
    only_lists: bool = False,
    in_pieces: bool = False,
) -> Reader:
    """The reader of a checkpoint, or of a file or a folder in any other format that can be read.

    The first two options are those of `load`. With `accept_edits`, what an HDF5 program changed
    is read as it is now. With `only_lists`, nodes that serve only to rebuild objects may be left
    out. `in_pieces` promises that the tensors will not all be in memory, so they may be larger.
    """
    try:
        source = streams.open_source(f)
        try:
            return native.read_file(f, source, base, only_lists=only_lists)
        except FormatError as error:
            refusal = error.with_traceback(None)  # or a cycle would keep the reader open
    except IsADirectoryError:
        if not isinstance(f, (str, bytes, os.PathLike)):
            raise
    else:
        if foreign and refusal.code == UNSEALED:
            from .._file.foreign.reader import read_unsealed

            return read_unsealed(f, source, base, accept_edits=accept_edits)
        if reader := _other_library(f, source, in_pieces):
            return reader
        raise refusal
    assert isinstance(f, (str, bytes, os.PathLike))
    return _folder(f if isinstance(f, str) else os.fsdecode(f), in_pieces)


def _folder(location: str, in_pieces: bool) -> Reader:
    from .._storage.folders import folder_at

    folder = folder_at(location)
    try:
        if reader := native.read_directory(folder):
            return reader
    except FormatError:  # the core refuses a folder of torch.distributed.checkpoint
        if folder.has("index.h5") or not folder.has(".metadata"):
            raise
    from .dcp import opening as dcp
    from .indexes import weights_in
    from .opening import Opening

    files = folder.files()
    if ".metadata" in files:
        return dcp.read(folder, files, Opening(_parser, in_pieces))
    if name := weights_in(files):
        weights = folder.join(name)
        if reader := _other_library(weights, streams.open_source(weights), in_pieces, name):
            reader.facts = reader.facts._replace(model_folder=location)
            return reader
    dcp.refuse_without_metadata(files)
    advice = "this is a folder, with no sharded checkpoint or model in it; pass a file in it"
    # A manager's names sort by step, so the last is its latest.
    found = (name for name in folder.files(with_folders=True) if name.endswith(".h5"))
    if last := max(found, default=None):
        advice = f"this is a folder; pass a file in it, such as {last}"
    raise IsADirectoryError(errno.EISDIR, advice, streams.name_of(location))


def _other_library(
    f: streams.FileLike, source: bytes | streams.Source, in_pieces: bool, name: str = ""
) -> Reader | None:
    """None if no library's format fits. A file that was found in a folder has a `name`."""
    import json

    from . import signatures
    from .blobs import Part, malformed_as_damage
    from .opening import Opening

    part, opening = Part(source, name, f if isinstance(f, str) else ""), Opening(_parser, in_pieces)
    with malformed_as_damage(), collector_paused():
        with (part := opening.unpacked(part)).parsing():
            if parser := _parser(part):
                return opening.file(part, parser)
        head = part.head(signatures.HEAD_SIZE)
        is_json = head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{")
        # By its name too, so that an index with a comment in front is refused as bad JSON.
        if is_json or streams.name_of(f).lower().endswith(".index.json"):
            return opening.index(f, part)
        return opening.file(part, None) if name else None


def _parser(part: Part) -> Parser | None:
    """What reads a file of another library. It refuses one that is known and has no reader."""
    from . import npz, safetensors_files, signatures, torch_files

    parsers: dict[signatures.Signature | None, Parser | None] = {
        signatures.SAFETENSORS: safetensors_files.read,
        signatures.NPY: npz.read_npy,
        signatures.PICKLE: torch_files.read_old,
        signatures.TAR: torch_files.read_tar,
        signatures.HDF5: None,  # the core has said what is wrong with it
    }
    signature = signatures.of(part.head(signatures.HEAD_SIZE))
    if signature is signatures.ZIP:
        part.unzip()
        is_npz = all(name.endswith(npz.EXTENSION) for name in part.members)
        return npz.read if is_npz else torch_files.read
    if signature and signature not in parsers:
        raise signature.refusal()
    return parsers.get(signature)
