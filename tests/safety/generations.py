"""Checkpoints that differ in every block, so that no mixture of two passes for either."""

import os

import torch

import portackpt

MIB = 1 << 20


def generation(number, size=1000):
    """Its tensors hold about `size` bytes."""
    return {
        "number": number,
        "weight": torch.arange(size // 8).add_(number),
        "bias": torch.full((33,), number),
    }


def number_of(tree):
    """Which generation this is. It must be whole."""
    expected = generation(tree["number"], tree["weight"].nbytes)
    assert list(tree) == list(expected)
    assert all(torch.equal(tree[key], expected[key]) for key in ("weight", "bias"))
    return tree["number"]


def only_generation(file):
    """The number of the checkpoint in `file`, beside which nothing may lie."""
    assert os.listdir(file.parent) == [file.name]
    return number_of(portackpt.load(file))


def evict(file):
    """So that the next read has to go to the disk."""
    with open(file, "rb") as raw:
        os.fsync(raw.fileno())
        os.posix_fadvise(raw.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
