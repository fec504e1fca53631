"""Files other than checkpoints. They are replaced, and cleared after a kill, as checkpoints are."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, Any

from .. import _core
from . import bases, copies, streams
from .folders import places_of


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: streams.Sink, *, can_seek: bool) -> None:
        self._sink, self._can_seek, self._position = sink, can_seek, 0

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._can_seek

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position}[whence]
        return self._position

    def write(self, data: Any) -> int:
        # Some file objects keep what they are given, so only the core is spared the copy.
        is_core = isinstance(self._sink, _core.AtomicFile)
        written = self._sink.write_at(self._position, data if is_core else bytes(data))
        self._position += written
        return written


@contextlib.contextmanager
def replacing(destination: str) -> Iterator[IO[bytes]]:
    """What is written appears at a path or a URL whole, if the block ends well, or not at all."""
    place = streams.locate(destination)
    can_seek = isinstance(place, bytes) and (os.path.isfile(place) or not os.path.exists(place))
    with (
        bases.replacement(places_of(destination)) as spare_bases,
        copies.atomic_sink(destination) as sink,
        _SinkFile(sink, can_seek=can_seek) as raw,
    ):
        # After a failure `raw` closes first, so what is left in the buffer is dropped.
        yield (file := io.BufferedWriter(raw))
        file.flush()
        spare_bases()
