"""Ranged reads of a remote file, all from the version that was there when it was opened."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import errno
import os
import threading
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from . import web
from .remote import Remote, is_a


class _Connection(NamedTuple):
    info: dict[str, Any]
    fetch: Callable[[int, int], bytes]
    watch: bool = True  # whether to ask if the file has been replaced


def _is_thread_safe(system: Any) -> bool:
    """Others may have one socket. A cache answers `async_impl` for what it wraps."""
    is_known = isinstance(system, MemoryFileSystem) or is_a(system, "HfFileSystem")
    return is_known or bool(type(system).async_impl)


def _sends_etag(system: Any) -> bool:
    """An open file of s3fs does with every request, though its `cat_file` does not."""
    return "s3a" in system.protocol


def _connect(place: Remote, file: Any = None) -> _Connection | web.WebFile:
    """`file` is `place` as the caller opened it, maybe with headers that `info` would lack."""
    system, path = place.system, place.path
    if type(system).__module__ == "fsspec.implementations.http":  # a subclass may read otherwise
        return web.on_server(system, path, file)
    if is_a(system, "HfFileSystem"):
        if place.info()["type"] == "directory":
            raise IsADirectoryError(path)
        return web.on_hub(system, path)
    if file is not None:
        return _through(file, watch=_sends_etag(system))
    if _is_thread_safe(system) and not _sends_etag(system):
        info = place.info()
        if info["size"] is None and info["type"] != "directory":  # it is sent as it is made
            whole = system.cat_file(path)
            return _Connection({**info, "size": len(whole)}, lambda a, b: whole[a:b], watch=False)
        return _Connection(info, lambda start, end: system.cat_file(path, start=start, end=end))
    place.forget()
    try:
        file = system.open(path, "rb")
    except (OSError, KeyError) as error:
        if not _sends_etag(system) and system.isdir(path):
            raise IsADirectoryError(path) from error
        raise
    return _through(file, watch=True) if isinstance(file, AbstractBufferedFile) else _holding(file)


def _through(file: Any, *, watch: bool) -> _Connection:
    """fsspec asks every back end for `_fetch_range`. `read` fetches far ahead, in one thread."""
    return _Connection(file.details, file._fetch_range, watch)


def _holding(file: IO[bytes]) -> _Connection:
    """A handle on one file, such as an archive's member or a cached copy."""

    def fetch(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    file.seek(0, os.SEEK_END)
    return _Connection({"type": "file", "size": file.tell()}, fetch, watch=False)


def is_at_start_of_remote_file(file: Any) -> bool:
    is_readable = isinstance(file, AbstractBufferedFile) and file.readable()
    return is_readable and file.size is not None and not file.tell()


class RangedSource:
    request_size = 8 << 20

    def __init__(self, place: Remote, file: Any = None) -> None:
        with place.reporting():
            self._connection = _connect(place, file)
            if self._connection.info["type"] == "directory":
                raise IsADirectoryError(place.path)
        self._place, self._process = place, os.getpid()
        self._whole: bytes | None = None
        self.size: int = self._connection.info["size"]
        self.parallelism = 16 if _is_thread_safe(place.system) else 1
        self._turn = contextlib.nullcontext() if self.parallelism > 1 else threading.Lock()

    def read_into(self, offset: int, into: memoryview) -> int:
        end = min(offset + len(into), self.size)
        if offset >= end:
            return 0
        with self._turn, self._place.reporting():
            if self._process != os.getpid():
                self._reconnect()
            data = self._whole[offset:end] if self._whole else self._read(offset, end)
        into[: len(data)] = data
        return len(data)

    def _reconnect(self) -> None:
        """A forked child, such as a DataLoader's worker, cannot use its parent's sockets."""
        place = dataclasses.replace(self._place, system=copy.copy(self._place.system))
        connection = _connect(place)
        web.require_same(self._connection.info, connection.info)
        self._place, self._connection, self._process = place, connection, os.getpid()

    def _read(self, start: int, end: int) -> bytes:
        try:
            data = self._connection.fetch(start, end)
        except Exception:
            if self._connection.watch:
                web.require_same(self._connection.info, self._place.info())
            raise
        if self._connection.watch and not _sends_etag(self._place.system):
            web.require_same(self._connection.info, self._place.info())
        if len(data) == self.size:  # some web servers ignore ranges
            self._whole = data
            return data[start:end]
        # The size is known, so this is the connection's fault, and must not pass for damage.
        if not 0 < len(data) <= end - start:
            raise OSError(
                errno.EIO, f"asked for {end - start} bytes but got {len(data)}; try again"
            )
        return data
