"""Which checkpoint a file is, and which base it needs, from a few small reads.

Any file of a folder is asked, so nothing here parses a tree or trusts a size.
"""

from __future__ import annotations

import hashlib
import re
import struct

from . import copies, streams

# The superblock's root, and the mark; then the seal's start of the metadata.
_HEAD = struct.Struct("<36xQ4x8s8x")
HEAD_SIZE = _HEAD.size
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
    if (root := root_in(copies.read(source, 0, HEAD_SIZE))) is None:
        return None
    found = _PIN.search(copies.read(source, root, root + _LARGEST_ROOT))
    return found[1].decode() if found else None


def root_in(head: bytes | bytearray) -> int | None:
    """Where the root lies, if these are the first bytes of a checkpoint."""
    root, mark = _HEAD.unpack(head.ljust(HEAD_SIZE, b"\0"))
    return root if mark == b"PORTCKPT" else None
