"""What reading, writing and listing an fsspec file system have in common."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import Error

# fsspec's own `ukey` will not do: it is constant over HTTP, and holds the access time over SFTP.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "Last-Modified", "mtime", "created")
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")
_CODES = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    FileExistsError: errno.EEXIST,
    TimeoutError: errno.ETIMEDOUT,
    NotImplementedError: errno.ENOTSUP,
}


def without_secrets(text: str) -> str:
    """A URL's password or signature does not belong in a message."""
    return _QUERY.sub(r"\1", _SECRETS.sub("", text))


def version_of(info: Mapping[str, Any]) -> tuple[object, ...]:
    """What changes in a file's `info` when the file is replaced."""
    return tuple(info.get(key) for key in _VERSION_KEYS)


@dataclass(frozen=True)
class Remote:
    """A path on a file system other than the local one. `name` is for messages."""

    system: Any
    path: str
    name: str

    @property
    def is_object_store(self) -> bool:
        """Whether it has no folders, and shows an object only once its upload is committed."""
        system = self.system
        while (wrapped := vars(system).get("fs")) is not None:
            system = wrapped
        return bool(system.async_impl)

    def info(self) -> dict[str, Any]:
        self.system.invalidate_cache(self.path)
        return dict(self.system.info(self.path))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Each back end has exceptions of its own, and few say which file they are about."""
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise OSError(*self._explain(error), self.name) from error

    def _explain(self, error: BaseException) -> tuple[int, str]:
        # Over HTTP, fsspec calls a file missing whatever went wrong, a refused connection too.
        status = getattr(error.__cause__, "status", None)
        if self.path.startswith(("http://", "https://")) and error.__cause__ and status != 404:
            error = error.__cause__
        code = getattr(error, "errno", None)
        if not isinstance(code, int) or code <= 0:
            code = next((c for kind, c in _CODES.items() if isinstance(error, kind)), errno.EIO)
        text = getattr(error, "strerror", None) or str(error)
        if not text or text.strip("/") == self.path.strip("/"):
            text = os.strerror(code)
        return code, without_secrets(text)
