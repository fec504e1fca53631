"""Destinations in other formats, which appear whole or not at all, as checkpoints do."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from collections.abc import Iterator
from typing import IO, Any

from ..._storage import streams
from ..._storage.folders import sync_folder


class _Appending(io.RawIOBase):
    def __init__(self, sink: streams.Sink) -> None:
        self._sink, self._size = sink, 0

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        rest = whole = bytes(data)
        while rest:
            written = self._sink.write_at(self._size, rest)
            self._size += written
            rest = rest[written:]
        return len(whole)


@contextlib.contextmanager
def replacing(destination: str) -> Iterator[IO[bytes]]:
    with streams.open_sink(destination, True) as sink:
        if isinstance(sink, bytes):
            with _renaming(os.path.realpath(os.fsdecode(sink))) as file:
                yield file
        else:
            yield _Appending(sink)  # type: ignore[misc]


@contextlib.contextmanager
def _renaming(path: str) -> Iterator[IO[bytes]]:
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".portackpt-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise
    sync_folder(folder)
