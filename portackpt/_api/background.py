"""`save_async`: a snapshot now, and the file from another thread."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import naming
from .._file.collector import collector_paused
from .._file.incremental.referring import Earlier
from .._file.snapshot import take_snapshot
from .._file.writer import check_suffix
from .._storage import pending, streams
from .._storage.progress import Progress
from .collective import Collective, check_is_only_writer, ranks_for
from .save import Output, encode


def save_async(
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
) -> concurrent.futures.Future[None]:
    """Save a checkpoint in the background, so that training can go on.

    The call returns once it has copied the tensors to host memory, so later
    changes to them do not reach the file. That memory is kept for the next
    save. Saves finish in the order in which they were started, and the program
    does not exit before they have.

    If a save fails and you never ask its future for the result, the next
    `save_async` raises the error. If there is no next call, the error is
    printed at exit, and the exit status is 1.

    Args:
        obj: The tree to save, as in `save`.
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

    Returns:
        A future. Its `result()` waits until the file is written, and raises any
        error from writing it.

    Raises:
        UnsupportedError: The tree holds a value that cannot be stored. The
            other errors of `save` are raised by this call or by the future.

    Examples:
        >>> import portackpt, torch
        >>> weights = torch.zeros(3)
        >>> future = portackpt.save_async({"weights": weights}, "run.h5")
        >>> weights += 1  # this change does not reach the file
        >>> future.result()
        >>> portackpt.load("run.h5")
        {'weights': tensor([0., 0., 0.])}
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    earlier = None if base is None else Earlier(_anchored(base))
    output = Output(f, fsync, progress, earlier, ranks_for(collective, obj), compress=compress)
    return start_save(obj, metadata, exclude, output)


def start_save(
    obj: Any,
    metadata: Mapping[str, Any] | None,
    exclude: str | Iterable[str],
    output: Output,
    owner: object = None,
) -> concurrent.futures.Future[None]:
    """The queue gives a failure to the save's `owner`, who need not hold the future."""
    queue, name, ranks = pending.queue, streams.name_of(output.f), output.ranks
    output = output._replace(f=_anchored(output.f))
    with queue.lock:
        with ranks.call("save_async"):  # so that all ranks start the save, or none
            check_suffix(name)
            queue.wait_for_room()
            if failure := queue.take_failure():
                raise failure
            with naming(name), collector_paused():
                check_is_only_writer(ranks, output.f)
                root = encode(obj, metadata, exclude, ranks)
                buffer = take_snapshot(root, queue.buffers)

        def write() -> None:
            with ranks.background.call("save_async", name):
                output._replace(ranks=ranks.background).write(root)

        return queue.start(write, output.f, buffer, output.earlier is not None, owner)


def _anchored(f: streams.FileLike) -> streams.FileLike:
    """The working directory may have changed by the time the file is opened."""
    if isinstance(f, (str, bytes, os.PathLike)) and not streams.is_url(f):
        path = os.path.expanduser(os.fsdecode(f))
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    return f
