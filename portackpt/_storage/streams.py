"""Paths, URLs and file objects as something that the core can read or write."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from .remote import Remote

FileLike: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")

_F = TypeVar("_F")


class _Url(str):
    """Carries its back end's options to `locate`. They may be secrets, so users never get one."""

    options: dict[str, Any]


class Source(Protocol):
    size: int

    def read_into(self, offset: int, into: memoryview) -> int: ...


class Sink(Protocol):
    def write_at(self, offset: int, data: bytes) -> int: ...


class FileSource:
    """The checkpoint runs from the file object's position to its end."""

    def __init__(self, file: Any) -> None:
        # fsspec's streams claim that they can seek, but have no size.
        if not (hasattr(file, "seekable") and file.seekable()) or getattr(file, "size", 0) is None:
            file = io.BytesIO(file.read())  # the index is at the end
        self._file = file
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size: int = file.tell() - self._start
        self._lock = threading.Lock()
        raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
        # A forked child shares the file's position, so it is best not used.
        self._is_positional = type(raw) is io.FileIO and hasattr(os, "preadv")
        if not self._is_positional and not isinstance(file, io.BytesIO):
            self.parallelism = 1  # a compressed file starts over to go backwards

    def read_into(self, offset: int, into: memoryview) -> int:
        if self._is_positional:
            return os.preadv(self._file.fileno(), [into], self._start + offset)
        with self._lock:
            self._file.seek(self._start + offset)
            if hasattr(self._file, "readinto"):
                return int(self._file.readinto(into))
            data = self._file.read(len(into))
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


class _UploadSink(_FileSink):
    def reserve(self, size: int) -> None:
        """The core tells the size of the whole file before it writes."""
        self._file.reserve(size)


def is_url(f: object) -> bool:
    if not isinstance(f, (str, bytes, os.PathLike)):
        return False
    path = os.fsdecode(f)
    return "://" in path and bool(_URL.match(path))


def with_options(f: _F, storage_options: StorageOptions) -> _F | str:
    """`f`, to be opened with these options if it is a URL. Nothing else has any use for them."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"`storage_options` takes a dict, not a {type(storage_options).__name__}")
    if not storage_options or not is_url(f):
        return f
    url = _Url(os.fsdecode(f))  # type: ignore[arg-type]
    url.options = dict(storage_options)
    return url


def options_of(f: object) -> dict[str, Any]:
    """To pass on to `with_options`, for a URL that is made from `f`."""
    return f.options if isinstance(f, _Url) else {}


def name_of(f: FileLike) -> str:
    if isinstance(f, (str, bytes, os.PathLike)):
        name = os.fsdecode(f)
    else:
        given = getattr(f, "full_name", None) or getattr(f, "name", None)
        name = given if isinstance(given, str) else f"<{type(f).__name__}>"
    if not is_url(name):
        return name
    from .redaction import without_secrets

    return without_secrets(str(name).partition("?")[0])


def locate(f: FileLike) -> bytes | Remote | None:
    """A local path, or a place on another file system. None for a file object."""
    if not isinstance(f, (str, bytes, os.PathLike)):
        return _place_of_unopened(f) if hasattr(f, "fs") else None
    path = os.fsdecode(f)
    if not is_url(path):
        return _local(path)
    import fsspec

    from .redaction import secrets_of, shows_secrets, without_secrets

    options = options_of(path)
    try:
        system, inner = fsspec.core.url_to_fs(str(path), **options)
    except Exception as error:
        secrets = secrets_of(path, options)
        if not shows_secrets(error, secrets):
            raise
        text = without_secrets(f"{type(error).__name__}: {error}", secrets)
        raise OSError(getattr(error, "errno", None) or errno.EINVAL, text, name_of(f)) from None
    return _place_on(system, inner, name_of(f))


def _place_of_unopened(f: Any) -> bytes | Remote | None:
    """What `fsspec.open` returns is a URL with options of its own, such as credentials."""
    from fsspec.core import OpenFile

    if not isinstance(f, OpenFile):
        return None
    if f.compression:
        raise ValueError(
            f"{name_of(f)}: a compressed fsspec file has to be open already; open it in a `with` "
            "block and pass the result"
        )
    return _place_on(f.fs, f.path, name_of(f))


def _place_on(system: Any, path: str, name: str) -> bytes | Remote:
    from fsspec.implementations.local import LocalFileSystem

    from .remote import Remote

    return _local(path) if isinstance(system, LocalFileSystem) else Remote(system, path, name)


def _local(path: str) -> bytes:
    if "\0" in path:
        raise ValueError(f"the path {path!r} holds a NUL")
    return os.fsencode(os.path.expanduser(path))


def _require_binary(f: object, method: str) -> None:
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise TypeError(
            f"expected a path, a URL or a binary file object that can {method}, "
            f"but got {type(f).__name__}; in `save` and `restore`, the file comes second"
        )


def open_source(f: FileLike) -> bytes | Source:
    place = locate(f)
    if isinstance(place, bytes):
        return place
    if place is None:
        _require_binary(f, "read")
        if not hasattr(f, "fs"):
            return FileSource(f)
    from .downloads import RangedSource, is_at_start_of_remote_file
    from .remote import Remote

    if place is not None:
        return RangedSource(place)
    file: Any = f
    if is_at_start_of_remote_file(file):
        return RangedSource(Remote(file.fs, file.path, name_of(f)), file)
    return FileSource(file)


def is_sequential(source: bytes | Source) -> bool:
    """Whether reading it out of order is slow."""
    return getattr(source, "parallelism", 0) == 1


@contextlib.contextmanager
def open_sink(f: FileLike, durable: bool) -> Iterator[bytes | Sink]:
    place = locate(f)
    if isinstance(place, bytes):
        yield place
    elif place is None:
        _require_binary(f, "write")
        sink = _FileSink(f)
        yield sink
        sink.finish(durable)
    else:
        from .uploads import replacing

        with replacing(place) as upload:
            yield _UploadSink(upload)
