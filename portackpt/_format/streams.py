"""Paths, URLs and file objects as something that the core can read or write."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import threading
from collections.abc import Iterator
from typing import IO, Any, Protocol, TypeAlias

FileLike: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")


class Source(Protocol):
    size: int

    def read_into(self, offset: int, into: memoryview) -> int: ...


class Sink(Protocol):
    def write_at(self, offset: int, data: bytes) -> int: ...


class _FileSource:
    """The checkpoint runs from the file object's position to its end."""

    def __init__(self, file: Any) -> None:
        if not (hasattr(file, "seekable") and file.seekable()):
            file = io.BytesIO(file.read())  # the index is at the end
        self._file = file
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size: int = file.tell() - self._start
        self._lock = threading.Lock()

    def read_into(self, offset: int, into: memoryview) -> int:
        with self._lock:
            self._file.seek(self._start + offset)
            if hasattr(self._file, "readinto"):
                return int(self._file.readinto(into))
            return _copy(self._file.read(len(into)), into)


class _UrlSource:
    def __init__(self, system: Any, path: str) -> None:
        self._system, self._path = system, path
        system.invalidate_cache(path)
        self.size: int = system.size(path)

    def read_into(self, offset: int, into: memoryview) -> int:
        data = self._system.cat_file(self._path, start=offset, end=offset + len(into))
        return _copy(data, into)


def _copy(data: bytes, into: memoryview) -> int:
    into[: len(data)] = data
    return len(data)


class _FileSink:
    def __init__(self, file: Any) -> None:
        self._file = file
        self._position = self._end = 0

    def write_at(self, offset: int, data: bytes) -> int:
        self._seek(offset)
        written = self._file.write(data)
        if written is None and not isinstance(self._file, io.RawIOBase):
            written = len(data)
        if not written:
            raise BlockingIOError(errno.EAGAIN, "the file object took no bytes")
        self._position += written
        self._end = max(self._end, self._position)
        return int(written)

    def _seek(self, offset: int) -> None:
        if offset != self._position:
            self._file.seek(offset - self._position, os.SEEK_CUR)
            self._position = offset

    def finish(self, durable: bool) -> None:
        self._seek(self._end)
        if hasattr(self._file, "flush"):
            self._file.flush()
        raw = getattr(self._file, "raw", self._file)
        if durable and isinstance(raw, io.FileIO) and raw.seekable():
            try:
                os.fsync(raw.fileno())
            except OSError as error:
                if error.errno != errno.EINVAL:  # a device that has nothing to sync
                    raise


def name_of(f: FileLike) -> str:
    if isinstance(f, (str, bytes, os.PathLike)):
        # A URL's password or signature does not belong in a message.
        name = os.fsdecode(f)
        return re.sub(r"(?<=://)[^/@]*@|\?.*", "", name) if _URL.match(name) else name
    given = getattr(f, "name", None)
    return given if isinstance(given, str) else f"<{type(f).__name__}>"


def _locate(f: str | bytes | os.PathLike[str]) -> bytes | tuple[Any, str]:
    """A local path, or a file system and a path on it."""
    path = os.fsdecode(f)
    if "://" in path and _URL.match(path):
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        system, path = fsspec.core.url_to_fs(path)
        if not isinstance(system, LocalFileSystem):
            return system, path
    if "\0" in path:
        raise ValueError(f"the path {path!r} holds a NUL")
    return os.fsencode(os.path.expanduser(path))


def _require_binary(f: object, method: str) -> None:
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise TypeError(
            f"expected a path, a URL or a binary file object that can {method}, "
            f"but got {type(f).__name__}"
        )


def open_source(f: FileLike) -> bytes | Source:
    if not isinstance(f, (str, bytes, os.PathLike)):
        _require_binary(f, "read")
        return _FileSource(f)
    place = _locate(f)
    return place if isinstance(place, bytes) else _UrlSource(*place)


@contextlib.contextmanager
def open_sink(f: FileLike, durable: bool) -> Iterator[bytes | Sink]:
    if not isinstance(f, (str, bytes, os.PathLike)):
        _require_binary(f, "write")
        sink = _FileSink(f)
        yield sink
        sink.finish(durable)
        return
    place = _locate(f)
    if isinstance(place, bytes):
        yield place
        return
    system, path = place
    with (_uploading if system.async_impl else _renaming)(system, path) as file:
        yield _FileSink(file)


@contextlib.contextmanager
def _renaming(system: Any, path: str) -> Iterator[Any]:
    """On a file system where opening a file for writing destroys what it held."""
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with system.open(temporary, "wb") as file:
            yield file
        system.mv(temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            system.rm_file(temporary)
        raise


@contextlib.contextmanager
def _uploading(system: Any, path: str) -> Iterator[Any]:
    """An object store shows an upload once it is committed, and cannot rename without a copy."""
    # Left to itself, fsspec commits a partial file when an exception closes it.
    upload = system.open(path, "wb", autocommit=False)
    try:
        yield upload
        upload.close()
    except BaseException:
        with contextlib.suppress(Exception):
            upload.discard()
        raise
    upload.commit()
