"""Incremental files as h5py sees them, and changes that are hard to notice."""

import io

import h5py
import torch

from support.steps import contents, rewrite

# CRC32C's polynomial. Adding it to a block anywhere keeps the checksum.
_POLYNOMIAL = list((0x82F63B78 << 1 | 1).to_bytes(5, "little"))


def _opened(file):
    return h5py.File(io.BytesIO(contents(str(file))), "r")


def in_base(file):
    """The path in the base of each reference, by its own first path."""
    found = {}

    def visit(name, node):
        if node.attrs.get("type") == b"in_base":
            found[name] = node.attrs["path"].decode()

    with _opened(file) as opened:
        opened.visititems(visit)
    return found


def base_of(file):
    with _opened(file) as opened:
        return opened.attrs.get("base_name", b"").decode() or None


def checksums_of(file):
    with _opened(file) as opened:
        return opened[".checksums"][...].tolist()


def change_keeping_crc(tensor, at):
    tensor.data.view(-1).view(torch.uint8)[at : at + 5] ^= torch.tensor(_POLYNOMIAL).byte()


def flip_in(file, path, at=0):
    """Damages one byte of a dataset."""
    with _opened(file) as opened:
        at += opened[path].id.get_offset()
    rewrite(str(file), lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
