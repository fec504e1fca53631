"""Readers with nothing of ours read a compressed file. tests/release has an old libhdf5 too."""

import math
import subprocess
import zlib
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from support.outside import need_program

import portackpt
from portackpt import _core

# Each block size, with the number of chunks that it gives `long`: two levels of nodes, and three.
CHUNKS = {_core.BLOCK_SIZE: 65, 256: 4100}

pytestmark = pytest.mark.unjudged


def save_compressed(path, block_size):
    """Returns the tensors. At the edge of most, a chunk is padded."""
    draw = {"generator": torch.Generator().manual_seed(0)}
    long = torch.zeros(CHUNKS[block_size] * block_size - 7, dtype=torch.uint8)
    long[::5] = torch.randint(4, long[::5].shape, **draw)
    tensors = {
        "bfloat16": torch.randn(701, 301, **draw).bfloat16(),
        "bool": torch.rand(3, 7, 5003, **draw) < 0.1,
        "complex128": torch.randn(20_001, dtype=torch.complex64, **draw).to(torch.complex128),
        "float16": torch.randn(50_000, **draw).round().half(),
        "float32": torch.randn(2, 70_001, **draw).half().float(),
        "int64": torch.randint(1000, (2, 3, 131, 257), **draw),
        "long": long,
    }
    with mock.patch.object(_core, "BLOCK_SIZE", block_size):
        portackpt.save(tensors, path, compress=True, fsync=False)
    return tensors


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def assert_h5dump_reads(program, path, tensors):
    for name, tensor in tensors.items():
        command = [program, "-d", name, "-b", "FILE", "-o", out := path.with_name("dumped"), path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        assert out.read_bytes() == bytes_of(tensor), name


@pytest.fixture(scope="module", params=CHUNKS)
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("compressed") / "run.h5"
    tensors = save_compressed(path, request.param)
    with h5py.File(path, "r") as file:
        assert all(file[name].compression == "gzip" and file[name].shuffle for name in tensors)
        assert file["long"].id.get_num_chunks() == CHUNKS[request.param]
    return path, tensors


def test_h5py_reads_the_values_and_finds_a_single_chunk(saved):
    path, tensors = saved
    with h5py.File(path, "r") as file:
        for name, tensor in tensors.items():
            is_narrow = tensor.dtype == torch.bfloat16
            dataset = file[name].astype("f4") if is_narrow else file[name]
            expected = (tensor.float() if is_narrow else tensor).numpy()
            last = (-1,) * tensor.ndim
            assert dataset[last] == expected[last], name
            np.testing.assert_array_equal(dataset[...], expected, name, strict=True)


def test_h5dump_reads_the_values(saved):
    assert_h5dump_reads(need_program("h5dump"), *saved)


def test_zlib_inflates_each_stream_to_its_chunk_with_nothing_left_over(saved):
    path, tensors = saved
    with h5py.File(path, "r") as file:
        for name, tensor in tensors.items():
            dataset, size = file[name], tensor.element_size()
            elements = np.frombuffer(bytes_of(tensor), np.uint8).reshape(*tensor.shape, size)
            for box in dataset.iter_chunks():
                mask, stream = dataset.id.read_direct_chunk([each.start for each in box])
                planes = np.zeros((size, math.prod(dataset.chunks)), np.uint8)
                used = elements[box].reshape(-1, size).T
                planes[:, : used.shape[1]] = used
                inflater = zlib.decompressobj()
                assert inflater.decompress(stream) == planes.tobytes(), name
                assert (mask, inflater.eof, inflater.unused_data) == (0, True, b"")


@pytest.mark.slow
def test_pyfive_which_is_not_libhdf5_reads_the_values(saved):
    import pyfive

    path, tensors = saved
    with pyfive.File(str(path)) as file:
        for name, tensor in tensors.items():
            array = file[name][...]
            assert (array.shape, array.tobytes()) == (tensor.shape, bytes_of(tensor)), name
