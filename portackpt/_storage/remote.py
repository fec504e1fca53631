"""What reading, writing and listing an fsspec file system have in common."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from .._errors import Error
from .redaction import secrets_of, shows_secrets, without_secrets

# fsspec's own `ukey` will not do: it is constant over HTTP, and holds the access time over SFTP.
_VERSION_KEYS = (
    "size",
    "ETag",
    "etag",
    "generation",
    "Last-Modified",
    "mtime",
    "created",
    "blob_id",
)
_CODES = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    FileExistsError: errno.EEXIST,
    TimeoutError: errno.ETIMEDOUT,
    NotImplementedError: errno.ENOTSUP,
}


def version_of(info: Mapping[str, Any]) -> tuple[object, ...]:
    """What changes in a file's `info` when the file is replaced."""
    return tuple(info.get(key) for key in _VERSION_KEYS)


def has_tag(info: Mapping[str, Any]) -> bool:
    """Whether even two changes within one tick of the clock give two versions."""
    return any(info.get(key) for key in ("ETag", "etag", "generation", "blob_id"))


def replaced() -> OSError:
    return OSError(errno.ESTALE, "the file was replaced while it was open; read it again")


def is_a(obj: object, name: str) -> bool:
    """`isinstance`, for a class of a package that may not be installed."""
    return any(cls.__name__ == name for cls in type(obj).__mro__)


@dataclass(frozen=True)
class Remote:
    """A path on a file system other than the local one. `name` is for messages."""

    system: Any
    path: str
    name: str

    @property
    def back_end(self) -> Any:
        """The file system itself, behind any caches."""
        system = self.system
        while (wrapped := vars(system).get("fs")) is not None:
            system = wrapped
        return system

    @property
    def is_http(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def is_object_store(self) -> bool:
        """Whether it has no folders, and shows an object only once its upload is committed."""
        if is_a(self.back_end, "SSHFileSystem"):  # asynchronous, but it empties what it opens
            return False
        return bool(self.back_end.async_impl) or is_a(self.back_end, "HfFileSystem")

    def forget(self) -> None:
        """Drops the listings that would answer for this path in place of the server."""
        path = self.path.rstrip("/")
        self.system.invalidate_cache(path)
        if self.back_end.async_impl:  # adlfs drops only the very name that it is given
            self.system.invalidate_cache(path.rpartition("/")[0])

    def info(self) -> dict[str, Any]:
        self.forget()
        return dict(self.system.info(self.path))

    def unopened(self) -> IO[bytes]:
        """As `fsspec.open` would give it, for whatever takes a file."""
        from fsspec.core import OpenFile

        file: IO[bytes] = OpenFile(self.system, self.path)
        return file

    def copy_to(self, other: Remote) -> bool:
        """Has an object store copy the file by itself. False if it cannot."""
        if not (self.system is other.system and self.is_object_store):
            return False
        if not type(self.system).async_impl:  # a cache in front would miss the change
            return False
        with self.reporting(), contextlib.suppress(NotImplementedError):
            self.system.cp_file(self.path, other.path)
            other.forget()
            return True
        return False

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Each back end has exceptions of its own, and few say which file they are about."""
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            code, text = self._explain(error)
            secrets = secrets_of(self.path, self.system.storage_options)
            cause = None if shows_secrets(error, secrets) else error
            raise OSError(code, without_secrets(text, secrets), self.name) from cause

    def _explain(self, error: BaseException) -> tuple[int, str]:
        # Over HTTP, fsspec calls a file missing whatever went wrong, a refused connection too.
        status = getattr(error.__cause__, "status", None)
        if self.is_http and error.__cause__ and status != 404:
            error = error.__cause__
        is_refusal = getattr(error, "status", None) in (401, 403)
        code = errno.EACCES if is_refusal else getattr(error, "errno", None)
        if not isinstance(code, int) or code <= 0:
            code = next((c for kind, c in _CODES.items() if isinstance(error, kind)), errno.EIO)
        text = getattr(error, "strerror", None) or str(error)
        if not text or text.strip("/") == self.path.strip("/"):
            text = os.strerror(code)
        return code, text
