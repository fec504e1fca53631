"""The locks on a local folder. Readers take none, and a disk without locks does without."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator

NAME = ".portackpt.lock"
# In seconds. Another program may lock the folder for its own ends, and a process may be suspended.
_MOMENT, _LONGEST_CHANGE = 0.02, 30

_holders: dict[str, FolderLock] = {}  # in this process, by the lock file's real path


class FolderLock:
    """Lets one process at a time save a run to a folder.

    It is a `flock`, which ends with its process. A POSIX lock would also end whenever the process
    closed any descriptor of the file, as it does when it copies the folder.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, ""
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[type[FolderLock], tuple[str]]:
        """A descriptor's number means another file in another process."""
        return FolderLock, (self._folder,)

    def acquire(self) -> None:
        """Takes over from another holder in this process. Does nothing on a disk without locks."""
        if sys.platform == "win32":
            return
        self._path = os.path.join(os.path.realpath(self._folder), NAME)
        if (holder := _holders.get(self._path, self)) is not self:
            holder.release()
        _holders[self._path] = self
        try:
            while not self._lock():
                self._close()
        except BlockingIOError:
            self._close()
            reason = (
                "another process is saving checkpoints to this folder; stop that process or give "
                "this run another folder, or, if both are ranks of one run, pass collective=True"
            )
            raise BlockingIOError(errno.EAGAIN, reason, self._folder) from None
        except OSError:  # if the folder takes no file either, the save says so
            pass

    def _lock(self) -> bool:
        """False if the last holder removed the file before this one had locked it."""
        import fcntl

        if self._descriptor is None:
            flags = os.O_NOFOLLOW | os.O_NONBLOCK
            try:
                self._descriptor = os.open(self._path, flags | os.O_RDWR | os.O_CREAT, 0o666)
            except PermissionError:  # another user made it; only NFS needs it open for writing
                self._descriptor = os.open(self._path, flags | os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return self._is_current(self._descriptor)

    def _is_current(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        if _holders.get(self._path) is self:
            del _holders[self._path]
        with contextlib.suppress(OSError):
            if self._descriptor is not None and self._is_current(self._descriptor):
                os.unlink(self._path)
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _leave_locks_to_parent() -> None:
    """Or else a worker that outlives a killed saver would keep the folder locked."""
    while _holders:
        _holders.popitem()[1]._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_locks_to_parent)


@contextlib.contextmanager
def changing(folder: str) -> Iterator[int | None]:
    """Spans a look at which files need which, and what is replaced or deleted on that ground.

    Any number of processes may be in such a block. It yields the descriptor that it has locked.
    """
    descriptor = None
    try:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield descriptor if _flock(descriptor, "LOCK_SH", _MOMENT) else None
        finally:
            _flock(descriptor, "LOCK_UN", 0)  # a forked worker may have it open too
    finally:  # either ends the lock, should Ctrl-C hit the other
        if descriptor is not None:
            os.close(descriptor)


def wait_for_changes(folder: str) -> None:
    """Returns once the `changing` blocks that had begun on this machine have ended."""
    with changing(folder) as descriptor:
        _flock(descriptor, "LOCK_EX", _LONGEST_CHANGE)


def _flock(descriptor: int | None, operation: str, seconds: float) -> bool:
    if descriptor is None or sys.platform == "win32":
        return False
    import fcntl

    end = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, getattr(fcntl, operation) | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if not isinstance(error, BlockingIOError) or time.monotonic() > end:
                return False
        time.sleep(0.001)
