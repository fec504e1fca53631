"""A .npy, and a file within a gzip file or alone in a zip archive."""

import gc
import gzip
import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import hostile
from support.trees import assert_same

import portackpt

PACKERS = {
    "gzip": gzip.compress,
    "two gzip members": lambda raw: gzip.compress(raw[:99]) + gzip.compress(raw[99:]),
    "zip": lambda raw: hostile.zipped({"model.pt": raw}, zipfile.ZIP_DEFLATED),
    "zip from a Mac": lambda raw: hostile.zipped(
        {"run/": "", "run/model.pt": raw, "__MACOSX/run/._model.pt": "x"}
    ),
}


def torch_bytes(tree, **options):
    torch.save(tree, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_a_packed_torch_file_is_read_and_checked(pack, is_zip):
    tree = {"w": torch.randn(50, 9).t(), "zeros": torch.zeros(1 << 19), "step": 3}
    raw = bytearray(pack(torch_bytes(tree, _use_new_zipfile_serialization=is_zip)))
    Path("in").write_bytes(raw)
    assert_same(portackpt.load("in", mmap=True), tree)
    portackpt.verify("in")
    with pytest.raises(portackpt.CorruptError):
        portackpt.load(io.BytesIO(raw[:-9]))
    raw[len(raw) // 2] ^= 1
    with pytest.raises(portackpt.CorruptError):
        portackpt.load(io.BytesIO(raw))


def test_a_packed_state_dict_of_many_tiny_tensors_is_within_the_limits():
    tree = {f"layers.{number}.bias": torch.zeros(1) for number in range(3000)}
    assert_same(portackpt.load(io.BytesIO(gzip.compress(torch_bytes(tree), 6))), tree)


def test_a_pickle_that_packs_too_well_is_read_once_it_is_unpacked():
    raw = pickle.dumps(labels := [0, 1] * 25_000)
    with pytest.raises(portackpt.LimitError, match="unpack it"):
        portackpt.load(io.BytesIO(gzip.compress(raw)))
    assert portackpt.load(io.BytesIO(raw)) == labels


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts open files")
def test_the_temporary_file_goes_when_the_checkpoint_is_closed():
    Path("in").write_bytes(gzip.compress(torch_bytes(torch.ones(2))))
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    with portackpt.open("in"):
        assert len(os.listdir("/proc/self/fd")) == before + 1
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"arrays": "numpy"}])
@pytest.mark.parametrize("dtype", ["<f4", ">i2"])
def test_a_npy_of_numbers_is_one_tensor(dtype, options):
    np.save("in.npy", np.asfortranarray(np.arange(6000).reshape(3, 2000).astype(dtype)))
    found = np.asarray(portackpt.load("in.npy", **options))
    assert_same(found, np.load("in.npy").astype(dtype[1:]))


@pytest.mark.parametrize("array", [np.array(["a", "bc"]), np.array({"w": np.ones(2)})], ids=repr)
def test_another_npy_is_an_array(array):
    np.save("in.npy", array)
    assert_same(portackpt.load("in.npy"), np.load("in.npy", allow_pickle=True))
    with pytest.raises(portackpt.CorruptError):
        portackpt.load(io.BytesIO(Path("in.npy").read_bytes()[:-1]))
