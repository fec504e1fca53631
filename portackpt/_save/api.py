from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import _core
from .._errors import UnsupportedError, naming, warn
from .._format import paths, streams
from .._format.collector import collector_paused
from .._format.node import METADATA, Node
from .._format.progress import Progress, tracking
from .._tensors import writing
from . import pending
from .encoder import Encoder


def save(
    obj: Any,
    f: streams.FileLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    exclude: str | Iterable[str] = (),
    fsync: bool = True,
    progress: Progress = None,
) -> None:
    """Save a tree of tensors, modules, optimizers and plain values.

    `f` is a path, an fsspec URL or a binary file object. A path is replaced atomically: after any
    failure it holds the old file, whole. `metadata` is a mapping of plain values, which `open`
    reads without the rest. `exclude` takes paths or globs to leave out. With `fsync=False` the
    save is faster but may not survive a power cut.
    """
    pending.queue.wait_for(f)
    with naming(streams.name_of(f)), collector_paused():
        write_tree(encode(obj, metadata, exclude), f, fsync, progress)


def _warn_of_suffix(name: str) -> None:
    """Not for .pt or .ckpt, which scripts and frameworks keep whatever writes them."""
    if name.lower().endswith((".safetensors", ".npz")):
        warn(
            f"{name}: this is written as HDF5, whatever its name; save to a name that ends in .h5, "
            "and make the other format from that with `portackpt convert`"
        )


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
                f"{path} is an object or a function, but `metadata` holds plain values only; "
                "put it in the tree instead"
            )


@contextlib.contextmanager
def core_writer(f: streams.FileLike, fsync: bool) -> Iterator[_core.Writer]:
    """Commits if the block ends well."""
    with streams.open_sink(f, fsync) as sink:
        writer = _core.Writer(sink, fsync, _core.BLOCK_SIZE)
        try:
            yield writer
            writer.commit()
        finally:
            writer.close()


def write_tree(root: Node, f: streams.FileLike, fsync: bool, progress: Progress) -> None:
    _warn_of_suffix(streams.name_of(f))
    with core_writer(f, fsync) as writer:
        awaited = writer.add(root, True)
        total = sum(node.nbytes for node in awaited) if progress else 0
        with tracking(progress, f"Saving {streams.name_of(f)}", total) as advance:
            writing.drain(writer, awaited, advance)
