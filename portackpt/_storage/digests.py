"""Which checkpoint a file is, and which base it needs, from a few small reads.

Any file of a folder is asked, so nothing here parses a tree or trusts a size.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import struct

from . import copies, streams

# The superblock's root, and the mark; then the seal's start of the metadata.
_HEAD = struct.Struct("<36xQ4x8s8x")
_SEAL = struct.Struct("<8sQ24x")
_PIECE = 16 << 20
# An attribute's name, then its datatype and dataspace, then its value.
_PIN = re.compile(rb"base_sha256\0.{0,64}?([0-9a-f]{64})", re.DOTALL)
_LARGEST_ROOT, _LARGEST_METADATA = 64 << 20, 2 << 30


def own(source: streams.Source) -> str | None:
    """The `base_sha256` by which other files would refer to it. None unless it is sealed."""
    end = source.size - _SEAL.size
    if end < _HEAD.size or len(seal := copies.read(source, end, source.size)) < _SEAL.size:
        return None
    magic, start = _SEAL.unpack(seal)
    if magic != b"PORTSEAL" or end - start > _LARGEST_METADATA:
        return None
    digest = hashlib.sha256()
    for at in range(start, end, _PIECE):
        digest.update(copies.read(source, at, min(at + _PIECE, end)))
    return digest.hexdigest()


def of_base(source: streams.Source) -> str | None:
    """The `base_sha256` that it has itself, also after an HDF5 program has edited it.

    The root's header comes last in a file, and an edit only moves attributes further back.
    """
    if (root := _root_in(copies.read(source, 0, _HEAD.size))) is None:
        return None
    found = _PIN.search(copies.read(source, root, root + _LARGEST_ROOT))
    return found[1].decode() if found else None


def _root_in(head: bytes | bytearray) -> int | None:
    """Where the root lies, if these are the first bytes of a checkpoint."""
    root, mark = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
    return root if mark == b"PORTCKPT" else None


class Descriptors:
    """The files that this process has open.

    Closing any descriptor of a file ends all of the process's POSIX locks on it, which a database
    such as SQLite relies on. So such a file is looked at through the descriptor that is there.
    """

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
            is_other = _root_in(os.pread(descriptor, _HEAD.size, 0)) is None
        except OSError as error:
            is_other = error.errno == errno.EBADF  # it is open for writing only, as a log is
        try:  # another thread may have closed it meanwhile
            return is_other and os.path.samestat(status, os.fstat(descriptor))
        except OSError:
            return False
