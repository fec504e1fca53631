"""The files that this process has open.

Closing any descriptor of a file ends all of the process's POSIX locks on it, which a database such
as SQLite relies on. So such a file is looked at through the descriptor that is there already.
"""

from __future__ import annotations

import contextlib
import errno
import os

from . import digests


class Descriptors:
    def __init__(self) -> None:
        self._by_file: dict[tuple[int, int], int] = {}
        with contextlib.suppress(OSError):  # Windows has neither that folder nor such locks
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    status = os.fstat(descriptor)
                    self._by_file[status.st_dev, status.st_ino] = descriptor

    def is_other_open_file(self, path: str) -> bool:
        """Whether it is open here, and is no checkpoint."""
        status = os.stat(path)
        if (descriptor := self._by_file.get((status.st_dev, status.st_ino))) is None:
            return False
        try:
            is_other = digests.root_in(os.pread(descriptor, digests.HEAD_SIZE, 0)) is None
        except OSError as error:
            is_other = error.errno == errno.EBADF  # it is open for writing only, as a log is
        try:  # another thread may have closed it meanwhile
            return is_other and os.path.samestat(status, os.fstat(descriptor))
        except OSError:
            return False
