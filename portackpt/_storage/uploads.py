"""Replaces a remote file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, Protocol

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from .multipart import MOST_PARTS, MultipartUpload, parts_at_once
from .remote import Remote, is_a


class _Upload(Protocol):
    """Nothing changes at the destination before `commit`."""

    def reserve(self, size: int) -> None: ...
    def write(self, data: bytes) -> int | None: ...
    def commit(self) -> None: ...
    def discard(self) -> None: ...


class _Committed:
    """An object store shows an upload once it is committed, and cannot rename without a copy."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def reserve(self, size: int) -> None:
        if isinstance(self._file, AbstractBufferedFile):
            self._file.blocksize = max(self._file.blocksize, -(-size // MOST_PARTS))

    def write(self, data: bytes) -> int | None:
        return self._file.write(data)  # type: ignore[no-any-return]

    def commit(self) -> None:
        self._file.close()
        if not getattr(self._file, "autocommit", False):  # caches ignore the request
            self._file.commit()

    def discard(self) -> None:
        try:
            self._file.discard()
        finally:
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # or collecting it would send what is left in its buffer


class _Batched(_Committed):
    """adlfs stages blocks in parallel, but only those that come in one write."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._batch = bytearray()

    def write(self, data: bytes) -> int:
        size = self._file.blocksize * parts_at_once(self._file.blocksize)
        taken = memoryview(data)[: size - len(self._batch)]
        self._batch += taken
        if len(self._batch) == size:
            self._file.write(self._batch)
            self._batch.clear()
        return len(taken)

    def commit(self) -> None:
        self._file.write(self._batch)
        super().commit()


class _Renamed:
    """On a file system where opening a file for writing destroys what it held."""

    def __init__(self, place: Remote, temporary: str, file: Any) -> None:
        self._place, self._temporary, self._file = place, temporary, file

    def reserve(self, size: int) -> None:
        pass

    def write(self, data: bytes) -> int | None:
        return self._file.write(data)  # type: ignore[no-any-return]

    def commit(self) -> None:
        system, old, new = self._place.system, self._temporary, self._place.path
        if is_a(self._file, "ZonalFile"):
            self._file.commit()  # which makes the object final, and works only before `close`
        self._file.close()
        if system.isdir(new):
            raise IsADirectoryError(new)
        # The `mv` of gcsfs and that of fsspec itself would take the names for globs. The class
        # cannot tell which it is: sshfs sets its own on the instance, and a cache lends one.
        if is_a(self._file, "ZonalFile"):
            system.mv_file(old, new)
        elif getattr(system.mv, "__func__", None) is AbstractFileSystem.mv:
            system.cp_file(old, new)
            system.rm_file(old)
        else:
            system.mv(old, new)
            system.invalidate_cache(old.rpartition("/")[0])
            if system.exists(old):  # WebHDFS declines without an error
                reason = (
                    "this file system does not replace an existing file, so the old one is kept"
                )
                raise FileExistsError(errno.EEXIST, f"{reason}; save under a new name")
        if is_a(system, "CachingFileSystem"):  # which knows nothing of the rename
            _drop_cached_copy(system, old)
            _drop_cached_copy(system, new)

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._file.close()
        self._place.system.rm_file(self._temporary)


def _drop_cached_copy(cache: Any, path: str) -> None:
    cache.pop_from_cache(path)
    # That misses what it does not list: any file of simplecache, and one that was only written.
    with contextlib.suppress(FileNotFoundError):
        os.remove(os.path.join(cache.storage[-1], cache.hash_name(path)))


def _open_uncommitted(system: Any, path: str) -> Any:
    """Left to itself, fsspec commits a partial file when an exception closes it."""
    file = system.open(path, "wb", autocommit=False)
    # It also lists the file in a transaction, which would hold it for good or commit it again.
    with contextlib.suppress(ValueError):
        vars(system).get("fs", system).transaction.files.remove(file)
    return file


def _start(place: Remote) -> _Upload:
    system, path, temporary = place.system, place.path, f"{place.path}.{os.urandom(6).hex()}.tmp"
    if not place.is_object_store:
        return _Renamed(place, temporary, system.open(temporary, "wb"))
    if type(system).__name__ == "S3FileSystem":  # a subclass may have files of its own
        return MultipartUpload(system, path)
    if is_a(place.back_end, "HfFileSystem"):  # which sends nothing before `close`
        return _Committed(system.open(path, "wb", autocommit=True))
    if is_a(place.back_end, "GCSFileSystem"):
        # A zonal bucket shows bytes as they come. Opening tells, and on others sends nothing.
        trial = _open_uncommitted(system, temporary)
        if is_a(trial, "ZonalFile"):
            return _Renamed(place, temporary, trial)
        _Committed(trial).discard()
    file = _open_uncommitted(system, path)
    return _Batched(file) if is_a(file, "AzureBlobFile") else _Committed(file)


class _Reporting:
    def __init__(self, place: Remote, upload: _Upload) -> None:
        self._place, self._upload, self.reserve = place, upload, upload.reserve

    def write(self, data: bytes) -> int | None:
        with self._place.reporting():
            return self._upload.write(data)


@contextlib.contextmanager
def replacing(place: Remote) -> Iterator[_Reporting]:
    with place.reporting():
        upload = _start(place)
    try:
        yield _Reporting(place, upload)
        with place.reporting():
            upload.commit()
        if is_a(place.system, "CachingFileSystem"):
            # fsspec gives each thread a cache of its own, and this may be a background save.
            for other in list(type(place.system)._cache.values()):
                if other is not place.system:
                    _drop_cached_copy(other, place.path)
    except BaseException:
        with contextlib.suppress(Exception):
            upload.discard()
        raise
    finally:
        place.forget()
