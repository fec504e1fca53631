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
    """Save models, optimizers, tensors and plain values to a checkpoint.

    Pass the objects themselves rather than their state dicts. Optimizer state
    is then stored under its parameter's path, so it can be restored after the
    model's layers have been reordered.

    A save to a path is atomic: if it fails or is killed, the path still holds
    the whole earlier file. When several ranks save together, `f` becomes a
    directory, which they must all be able to reach.

    Args:
        obj: The tree to save, such as a dict with a model, an optimizer and a
            step count.
        f: The destination: a path, an fsspec URL or a binary file object.
        metadata: A mapping of plain values, which `open` can read without
            loading the rest.
        exclude: One or more paths or globs to leave out of the file.
        fsync: If False, the save is faster but may not survive a power cut.
        progress: True for a progress bar, or a function that is called with the
            bytes done and the total.
        storage_options: Options for a URL's back end, such as credentials.
        base: An earlier checkpoint. Large tensors that have not changed are
            stored as references to it, so the new file needs it.
        collective: True, or a process group, if every rank makes this call. By
            default a call is collective only if the tree is sharded.
        compress: If True, tensors are compressed without loss. With `base`, a
            tensor that has changed little is stored as its changes.

    Raises:
        UnsupportedError: The tree holds a value that cannot be stored, such as
            an open file or a meta tensor.
        MismatchError: A path in `exclude` matches nothing.
        LimitError: The tree exceeds a limit of the format, such as its depth.
        OSError: The file cannot be written.

    Examples:
        >>> import portackpt, torch
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> run = {"model": model, "optimizer": optimizer, "step": 3}
        >>> portackpt.save(run, "run.h5", metadata={"loss": 0.4})
        >>> portackpt.load("run.h5")["step"]
        3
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
            raise UnsupportedError(
                f"{path} is a DTensor, which `metadata` cannot hold",
                "pass its full_tensor() instead",
            )
        if named or node.type == "callable":
            raise UnsupportedError(
                f"{path} is an object or a function, but `metadata` holds plain values only",
                "put it in the tree instead",
            )
