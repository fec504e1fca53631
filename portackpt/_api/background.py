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
    """Like `save`, but returns as soon as the tensors are copied; training can go on at once.

    The future's `result()` waits for the file and raises what went wrong. An error that nobody
    asked for is raised by the next `save_async`, or else is printed and makes the exit status 1.
    The program does not exit before the file is written. The copy's memory is kept for reuse.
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
