from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._engine.encode import Encoder
from .._errors import UnsupportedError, naming
from .._file import paths
from .._file.collector import collector_paused
from .._file.incremental.referring import Earlier, referring
from .._file.node import METADATA, Node
from .._file.writer import check_suffix, write_tree
from .._storage import pending, streams
from .._storage.progress import Progress


def save(
    obj: Any,
    f: streams.FileLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    exclude: str | Iterable[str] = (),
    fsync: bool = True,
    progress: Progress = None,
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
) -> None:
    """Save a tree of tensors, modules, optimizers and plain values.

    `f` is a path, an fsspec URL or a binary file object. A path is replaced atomically: after any
    failure it holds the old file, whole. `metadata` is a mapping of plain values, which `open`
    reads without the rest. `exclude` takes paths or globs to leave out. With `fsync=False` the
    save is faster but may not survive a power cut. `storage_options` go to a URL's back end.

    A large tensor whose bytes are those of one in `base`, an earlier checkpoint, is stored as a
    reference to it. The base then stays in the new file's folder for as long as that needs it.
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    save_now(obj, f, metadata, exclude, fsync, progress, None if base is None else Earlier(base))


def save_now(
    obj: Any,
    f: streams.FileLike,
    metadata: Mapping[str, Any] | None,
    exclude: str | Iterable[str],
    fsync: bool,
    progress: Progress,
    earlier: Earlier | None,
) -> None:
    check_suffix(streams.name_of(f))
    pending.queue.wait_for(f)
    if earlier:
        pending.queue.wait_for(earlier.location, as_base=True)
    with naming(streams.name_of(f)), collector_paused():
        root = encode(obj, metadata, exclude)
        with referring(root, f, earlier) as check:
            write_tree(root, f, fsync, progress, check)


def encode(obj: Any, metadata: Mapping[str, Any] | None, exclude: str | Iterable[str]) -> Node:
    root = Encoder(exclude).encode(obj, checked_metadata(metadata))
    refuse_objects_in_metadata(root)
    return root


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` takes a mapping, not a {type(metadata).__name__}")
    return dict(metadata) if metadata else None


def refuse_objects_in_metadata(root: Node) -> None:
    """Anyone must be able to read it, whatever they trust."""
    stored = root.get(METADATA)
    for path, node in paths.walk(stored, "metadata") if stored else ():
        named = "class" in node.attrs and node.type != "scalar_subclass"
        if named or node.type == "callable":
            raise UnsupportedError(
                f"{path} is an object or a function, but `metadata` holds plain values only",
                "put it in the tree instead",
            )
