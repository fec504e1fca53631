"""Replaces a remote file whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from .remote import Remote


class _Upload:
    def __init__(self, place: Remote, file: Any) -> None:
        self._place, self._file = place, file

    def write(self, data: bytes) -> int | None:
        with self._place.reporting():
            written: int | None = self._file.write(data)
        return written


def replacing(place: Remote) -> contextlib.AbstractContextManager[_Upload]:
    return _committing(place) if place.is_object_store else _renaming(place)


@contextlib.contextmanager
def _committing(place: Remote) -> Iterator[_Upload]:
    """An object store shows an upload once it is committed, and cannot rename without a copy."""
    system = place.system
    with place.reporting():
        # Left to itself, fsspec commits a partial file when an exception closes it.
        file = system.open(place.path, "wb", autocommit=False)
    try:
        # It also lists the file in a transaction, which would hold it for good or commit it again.
        with contextlib.suppress(ValueError):
            vars(system).get("fs", system).transaction.files.remove(file)
        yield _Upload(place, file)
        with place.reporting():
            file.close()
            if not getattr(file, "autocommit", False):  # caches ignore the request
                file.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        if isinstance(file, AbstractBufferedFile):
            file.closed = True  # or collecting it would send what is left in its buffer
        raise
    finally:
        system.invalidate_cache(place.path)


@contextlib.contextmanager
def _renaming(place: Remote) -> Iterator[_Upload]:
    """On a file system where opening a file for writing destroys what it held."""
    system, temporary = place.system, f"{place.path}.{os.urandom(6).hex()}.tmp"
    with place.reporting():
        file = system.open(temporary, "wb")
    try:
        yield _Upload(place, file)
        with place.reporting():
            file.close()
            _rename(system, temporary, place.path)
    except BaseException:
        with contextlib.suppress(Exception):
            file.close()
        with contextlib.suppress(Exception):
            system.rm_file(temporary)
        raise


def _rename(system: Any, old: str, new: str) -> None:
    if system.isdir(new):
        raise IsADirectoryError(new)
    if type(system).mv is AbstractFileSystem.mv:  # which would take the names for globs
        system.cp_file(old, new)
        system.rm_file(old)
    else:
        system.mv(old, new)
