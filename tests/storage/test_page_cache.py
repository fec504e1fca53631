"""Which way bytes are read depends on what the page cache holds. The values must not."""

import functools
import io
import os
from pathlib import Path

import pytest
import torch
from support.trees import assert_same

import portackpt

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")

SIZES = [5, 3 << 20, 4097, 300_001, (9 << 20) + 13, *[1000] * 50, 1 << 18, 1, (2 << 20) - 1, 77]


def cache(file, share):
    with open(file, "rb") as raw:
        raw.read()
        os.fsync(raw.fileno())
        start = int(share * file.stat().st_size)
        os.posix_fadvise(raw.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def tensors():
    return [torch.randint(256, (size,), dtype=torch.uint8) for size in SIZES]


def test_direct_and_buffered_writes_give_the_same_bytes(file, tensors):
    tensors.append(torch.randn(1500, 1501).t())
    streamed = io.BytesIO()
    portackpt.save(tensors, streamed)
    for fsync in (True, False):
        portackpt.save(tensors, file, fsync=fsync)
        assert file.read_bytes() == streamed.getvalue()


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_values_do_not_depend_on_how_much_is_cached(file, tensors, share):
    portackpt.save(tensors, file)
    cache(file, share)
    assert_same(portackpt.load(file), tensors)
    cache(file, share)
    unaligned = [torch.zeros(size + 1, dtype=torch.uint8)[1:] for size in SIZES]
    portackpt.restore(unaligned, file, verify=False)
    assert_same(unaligned, tensors)
    cache(file, share)
    with portackpt.open(file) as checkpoint:
        assert torch.equal(checkpoint.tensor("4", slice(3, -5)), tensors[4][3:-5])


def test_damage_is_found_in_a_file_that_is_not_cached(file, tensors):
    portackpt.save(tensors, file)
    damaged = bytearray(file.read_bytes())
    damaged[8 << 20] ^= 1
    file.write_bytes(damaged)
    cache(file, 0)
    with pytest.raises(portackpt.CorruptError, match="the data of 4 fails"):
        portackpt.load(file)


def bytes_from_the_disk(work):
    def so_far():
        return int(Path("/proc/self/io").read_text().split("\nread_bytes:")[1].split()[0])

    before = so_far()
    work()
    return so_far() - before


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}], ids=["direct", "staged"])
@pytest.mark.parametrize(("choice", "is_kept"), [(None, True), (True, True), (False, False)])
def test_cache_says_whether_the_next_load_needs_the_disk(file, options, choice, is_kept):
    portackpt.save(tensor := torch.randn(8 << 20), file)
    cache(file, 0)
    load = functools.partial(portackpt.load, file, cache=choice, **options)
    if not Path("/proc/self/io").exists() or bytes_from_the_disk(load) < tensor.nbytes:
        pytest.skip("this file system's reads are not counted")
    assert round(bytes_from_the_disk(load) / tensor.nbytes) == (0 if is_kept else 1)
    assert_same(load(), tensor.to(options.get("dtype")))
