"""Sparse files, which claim gigabytes of metadata and take a few pages of a disk."""

import struct

from spec.spec_reader import CONSTANT
from spec.spec_writer import head, header, message, seal

LARGEST = 2**31
_GROUP_START = message(0x02, CONSTANT[0x02])


def _write(path, size, inline, first_bytes=b""):
    end = 64 + size
    with open(path, "wb") as file:
        file.write(head(end, 64 + inline))
        file.seek(64 + inline)
        file.write(first_bytes)
        file.seek(end)
        file.write(seal(64, 64 + inline, 1, 0))


def past_the_limit(path):
    _write(path, LARGEST + 1, 0)


def of_inline_values(path):
    _write(path, LARGEST, LARGEST - 1000)


def of_headers(path):
    _write(path, LARGEST, 0)


def of_both(path):
    _write(path, LARGEST, LARGEST - 2**27)


def of_one_header(path):
    _write(path, LARGEST, 0, b"OHDR\2\2" + struct.pack("<I", LARGEST - 14) + _GROUP_START)


def with_sound_headers(path):
    """The costliest: nothing but the checksum of all its inline values gives it away."""
    root = header(_GROUP_START + message(0x0A, CONSTANT[0x0A]))
    _write(path, 2**27 + len(root), 2**27, root)


ALL = [past_the_limit, of_inline_values, of_headers, of_both, of_one_header, with_sound_headers]
