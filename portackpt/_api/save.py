from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .._engine.encode import Encoder
from .._errors import UnsupportedError
from .._file import paths
from .._file.collector import collector_paused
from .._file.incremental.referring import Earlier, referring
from .._file.node import METADATA, Node
from .._file.sharded.destination import Destination, holds_shards
from .._file.share import LocalPart
from .._file.writer import check_suffix, write_tree
from .._storage import pending, streams
from .._storage.progress import Progress
from .._storage.ranks import ALONE, Ranks
from .collective import Collective, check_is_only_writer, check_may_follow_shards, ranks_for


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
    collective: Collective = None,
    compress: bool = False,
) -> None:
    """Save a tree of tensors, modules, optimizers and plain values.

    `f` is a path, an fsspec URL or a binary file object. A path is replaced atomically: after any
    failure it holds the old file, whole. `metadata` is a mapping of plain values, which `open`
    reads without the rest. `exclude` takes paths or globs to leave out. With `fsync=False` the
    save is faster but may not survive a power cut. `storage_options` go to a URL's back end.

    A large tensor whose bytes are those of one in `base`, an earlier checkpoint, is stored as a
    reference to it. The base then stays in the new file's folder for as long as that needs it.

    `compress=True` stores tensors in fewer bytes, without loss. With a `base`, a tensor of which
    few elements have changed is then stored as those changes. Such tensors cannot be mapped.

    With `collective=True`, or a process group, every rank makes the call, and `f` becomes a
    directory that they share. By default that is so only for a tree with sharded state.
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    earlier = None if base is None else Earlier(base)
    output = Output(f, fsync, progress, earlier, ranks_for(collective, obj), compress=compress)
    save_now(obj, metadata, exclude, output)


class Output(NamedTuple):
    """Where a tree goes, and how."""

    f: streams.FileLike
    fsync: bool = True
    progress: Progress = None
    earlier: Earlier | None = None
    ranks: Ranks = ALONE
    then: Callable[[], None] | None = None  # it runs on rank 0, once the checkpoint is in place
    is_directory: bool = False  # one process is replacing what several saved at a URL
    compress: bool = False

    def write(self, root: Node) -> None:
        f, ranks, compress = self.f, self.ranks, self.compress
        earlier = self.earlier and self.earlier._replace(allows_deltas=compress)
        if ranks.count > 1 or self.is_directory or holds_shards(f):
            from .._file.sharded.saving import write_shards

            check_may_follow_shards(ranks)
            ranks = ranks if ranks.count > 1 else Ranks()  # nothing is kept for the next save
            write_shards(
                root, ranks, Destination(f), self.fsync, self.progress, earlier, self.then, compress
            )
            return
        with referring(root, f, earlier) as check:
            write_tree(root, f, self.fsync, self.progress, check, compress=compress)
        if self.then:
            self.then()


def save_now(
    obj: Any, metadata: Mapping[str, Any] | None, exclude: str | Iterable[str], output: Output
) -> None:
    name, ranks = streams.name_of(output.f), output.ranks
    with ranks.call("save", name), collector_paused():
        check_suffix(name)
        check_is_only_writer(ranks, output.f)
        pending.queue.wait_for(output.f)
        if output.earlier:
            pending.queue.wait_for(output.earlier.location, as_base=True)
        output.write(encode(obj, metadata, exclude, ranks))


def encode(
    obj: Any, metadata: Mapping[str, Any] | None, exclude: str | Iterable[str], ranks: Ranks = ALONE
) -> Node:
    encoder = Encoder(exclude, is_collective=ranks.count > 1, folds=True)
    root = encoder.encode(obj, checked_metadata(metadata))
    if encoder.is_collective:  # a pattern may be meant for another stage of a pipeline
        matched = ranks.agree(
            encoder.exclusion.matched(root), lambda found: set[str]().union(*found)
        )
        encoder.exclusion.check_all_matched(root, matched)
    refuse_objects_in_metadata(root)
    return root


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` takes a mapping, not a {type(metadata).__name__}")
    return dict(metadata) if metadata else None


def refuse_objects_in_metadata(root: Node) -> None:
    """Anyone must be able to read it, whatever they trust."""
    stored = root.get(METADATA)
    for path, node in paths.walk(stored, "metadata", True) if stored else ():
        named = "class" in node.attrs and node.type != "scalar_subclass"
        if type(node.data) is LocalPart:
            raise UnsupportedError(f"{path} is a DTensor", "pass its full_tensor() as `metadata`")
        if named or node.type == "callable":
            raise UnsupportedError(
                f"{path} is an object or a function, but `metadata` holds plain values only",
                "put it in the tree instead",
            )
