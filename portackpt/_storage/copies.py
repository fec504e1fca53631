"""Whole files as plain bytes: reading one, writing one atomically, and copying one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from .. import _core
from .._errors import CorruptError
from . import streams
from .remote import Remote

_PIECE = 16 << 20


@contextlib.contextmanager
def opened(source: bytes | streams.Source) -> Iterator[streams.Source]:
    """Takes what `open_source` returns. A local file stays readable if its name goes meanwhile."""
    if not isinstance(source, bytes):
        yield source
        return
    with open(os.fsdecode(source), "rb", buffering=0) as file:
        yield streams.FileSource(file)


def reading(f: streams.FileLike) -> contextlib.AbstractContextManager[streams.Source]:
    return opened(streams.open_source(f))


def contents(f: streams.FileLike) -> bytes:
    with reading(f) as source:
        return b"".join(bytes(piece) for _, piece in pieces_of(source))


def pieces_of(source: streams.Source) -> Iterator[tuple[int, memoryview]]:
    """Each piece comes with its offset, and is valid until the next is asked for."""
    buffer, offset = memoryview(bytearray(min(source.size, _PIECE))), 0
    while offset < source.size:
        count = source.read_into(offset, buffer[: source.size - offset])
        if not count:
            raise CorruptError(
                f"the file ended after {offset} of its {source.size} bytes while it was being read",
                "try again, or use another copy",
            )
        yield offset, buffer[:count]
        offset += count


def read(source: streams.Source, start: int, end: int) -> bytearray:
    """Fewer bytes if the source ends first."""
    data, done = bytearray(max(0, min(end, source.size) - start)), 0
    while done < len(data) and (count := source.read_into(start + done, memoryview(data)[done:])):
        done += count
    return data if done == len(data) else data[:done]


@contextlib.contextmanager
def atomic_sink(destination: streams.FileLike) -> Iterator[streams.Sink]:
    """What is written appears at a path or a URL whole, if the block ends well, or not at all."""
    with streams.open_sink(destination, True) as sink:
        if not isinstance(sink, bytes):
            yield sink
            return
        with contextlib.closing(_core.AtomicFile(sink)) as atomic:
            yield atomic
            atomic.commit()


def write(source: streams.Source, destination: streams.FileLike) -> None:
    with atomic_sink(destination) as sink:
        for offset, piece in pieces_of(source):
            while piece:
                written = sink.write_at(offset, bytes(piece))
                offset, piece = offset + written, piece[written:]


def clone(origin: streams.FileLike, free_name: streams.FileLike) -> bool:
    """A hard link, or a copy that an object store makes by itself. False if there can be none."""
    old, new = streams.locate(origin), streams.locate(free_name)
    if isinstance(old, bytes) and isinstance(new, bytes):
        try:
            os.link(os.path.realpath(old), new)
        except OSError:  # it is another disk, or one without hard links
            return False
        sync_folder(os.path.dirname(new))
        return True
    return isinstance(old, Remote) and isinstance(new, Remote) and old.copy_to(new)


def copy(origin: streams.FileLike, free_name: streams.FileLike) -> None:
    if not clone(origin, free_name):
        with reading(origin) as source:
            write(source, free_name)


def sync_folder(path: str | bytes | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
