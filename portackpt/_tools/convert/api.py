from __future__ import annotations

import contextlib
import errno
import os

from ..._errors import FormatError, UnsupportedError, naming
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.notes import Notes
from ..._file.streaming import PieceReader
from ..._file.writer import write_tree
from ..._storage import output, pending, streams
from ..._storage.progress import Progress, tracking
from . import checkpoints, indexes, npz, safetensors_files, sources, torch_files

_TARGETS = {
    "checkpoint": (".h5", ".hdf5"),
    "torch": (".pt", ".pth", ".bin", ".ckpt", ".pth.tar"),
    "safetensors": (".safetensors",),
    "shards": (indexes.EXTENSION,),
    "npz": (".npz",),
}


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    subtree: str = "",
    shard_size: int | None = None,
    old_format: bool = False,
    progress: Progress = None,
) -> list[str]:
    """Convert a file, known by its content, to the format that `destination`'s extension names.

    Returns a line for each thing that the result does not hold as the source did. With
    `subtree`, what is at that path takes the place of the whole.
    """
    source, destination = os.fspath(source), os.fspath(destination)
    with naming(streams.name_of(destination)):
        target = _target_of(destination, shard_size, old_format)
        if subtree.strip("/") and target == "checkpoint":
            raise UnsupportedError(
                "a subtree can only be exported to another format; for a checkpoint of it, run "
                f"portackpt.save(portackpt.open(source).load({subtree!r}, rebuild=False), ...)"
            )
    pending.queue.wait_for(source)
    pending.queue.wait_for(destination)
    folder, losses, edits = _folder_of(destination), Notes(), Notes()
    with naming(streams.name_of(source)), contextlib.ExitStack() as stack:
        opened = _open(source)
        if isinstance(opened, File):
            top = _subtree(stack.enter_context(opened), subtree)
            checkpoints.accept_edits(opened, edits)
            checkpoints.note_foreign_losses(opened, losses)
            root, parts = checkpoints.copy_of(opened), _files_in(source)
        else:
            importer = sources.Importer(stack, folder, losses, progress)
            root, parts = importer.root_of(opened), importer.shards
        _protect(
            source, parts, destination, is_lossless=target == "checkpoint" and not losses.lines()
        )
        label = f"Writing {streams.name_of(destination)}"
        if target == "checkpoint":
            write_tree(root, destination, True, progress, label)
            return edits.lines() + losses.lines()
        if not isinstance(opened, File):
            between = stack.enter_context(output.scratch_file(folder))
            write_tree(root, between, False, progress, "Reading")
            top = _subtree(stack.enter_context(File(between)), subtree)
        reader = PieceReader(top.file)
        with tracking(progress, label, reader.nbytes) as top.file.advance:
            _export(top, reader, destination, target, losses, shard_size, old_format)
    return edits.lines() + losses.lines()


def _subtree(file: File, path: str) -> Entry:
    """The keys under a step of dotted keys become one dict."""
    found = Entry.top(file).require(path, "`portackpt inspect` lists what there is").referent()
    return found.selected(as_state_dict=True)


def _export(
    top: Entry,
    reader: PieceReader,
    destination: str,
    target: str,
    notes: Notes,
    shard_size: int | None,
    old_format: bool,
) -> None:
    if target == "shards":
        path = _local(destination) or destination
        indexes.write(top, reader, path, shard_size or indexes.SHARD_SIZE, notes)
        return
    with output.replacing(destination) as out:
        if target == "torch":
            torch_files.write(top, reader, out, notes, is_old=old_format)
        else:
            (npz if target == "npz" else safetensors_files).write(top, reader, out, notes)
        reader.check_unread()


def _target_of(destination: str, shard_size: int | None, old_format: bool) -> str:
    name = streams.name_of(destination).lower()
    target = next((kind for kind, ends in _TARGETS.items() if name.endswith(ends)), None)
    if target is None:
        known = ", ".join(end for ends in _TARGETS.values() for end in ends)
        raise UnsupportedError(f"the extension chooses the format; end the name in one of {known}")
    if shard_size is not None and (target != "shards" or shard_size < 1):
        raise UnsupportedError(
            f"shards need a size above zero, and a destination that ends in {indexes.EXTENSION}"
        )
    if old_format and target != "torch":
        raise UnsupportedError("only torch has an old format; end the name in .pt")
    if target == "shards" and _local(destination) is None:
        raise UnsupportedError("shards are written to a local folder; upload them afterwards")
    if target == "torch":
        torch_files.check_can_write()
    return target


def _local(name: str) -> str | None:
    place = streams.locate(name)
    return os.fsdecode(place) if isinstance(place, bytes) else None


def _folder_of(destination: str) -> str | None:
    """Temporary files go there too, since the system's folder for them is often small."""
    path = _local(destination)
    if path is None:
        return None
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "the folder does not exist; create it first", folder)
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "this is a folder; name a file in it", path)
    if os.path.exists(path) and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return folder


def _files_in(source: str) -> list[str]:
    path = _local(source)
    return [each.path for each in os.scandir(path)] if path and os.path.isdir(path) else []


def _open(source: str) -> File | bytes | streams.Source:
    """A checkpoint, or the bytes of a file in one of the other formats."""
    try:
        return File(source, foreign=True)
    except (FormatError, IsADirectoryError):
        if inside := sorted(_files_in(source)):
            for end in (".index.json", ".safetensors", ".bin"):
                if found := next((each for each in inside if each.endswith(end)), None):
                    raise FormatError(f"this is a folder; name a file, such as {found}") from None
            raise
        other = streams.open_source(source)
        if sources.format_of(sources.head_of(other)) is None:
            raise
        return other


def _protect(source: str, parts: list[str], destination: str, *, is_lossless: bool) -> None:
    """The result may replace its source only if it holds all that the source did."""
    if _is_same(source, destination) and not (is_lossless and not parts):
        raise UnsupportedError(
            "the result would replace its source, and might not hold all of it; choose another "
            "destination"
        )
    if any(_is_same(part, destination) for part in parts):
        raise UnsupportedError(
            f"{streams.name_of(destination)} is a part of it; choose another destination"
        )


def _is_same(one: str, other: str) -> bool:
    paths = _local(one), _local(other)
    if paths[0] is None or paths[1] is None:
        return one == other
    return all(map(os.path.exists, map(str, paths))) and os.path.samefile(paths[0], paths[1])
