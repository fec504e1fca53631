"""What `foreign=True` does not admit."""

import os

import h5py
import numpy as np
import pytest

import portackpt
from portackpt import CorruptError, FormatError, LimitError, UnsupportedError
from portackpt._file.foreign import refusals

pytestmark = pytest.mark.unjudged


def external_link(group, other):
    group["x"] = h5py.ExternalLink(other, "/w")
    group.file["a"] = h5py.SoftLink("/in/x")


def external_link_alone(group, other):
    group["x"] = h5py.ExternalLink(other, "/w")


def external_storage(group, other):
    group.create_dataset("x", (4,), "u1", external=[(other, 0, 4)])


def virtual(group, other):
    layout = h5py.VirtualLayout((4,), "f4", maxshape=(None,))
    source = h5py.VirtualSource(other, "w", (4,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    group.create_virtual_dataset("x", layout)


def plug_in(group, other):
    group.create_dataset("x", (4,), "f4", compression=32015, allow_unknown_filter=True)


def terabyte(group, other):
    group.create_dataset("x", (2**20, 2**20), "u1", chunks=(64, 64))[0, 0] = 1


def many_unwritten(group, other):
    for name in "wxyz":
        group.create_dataset(name, (200 << 20,), "u1")


def many_strings(group, other):
    group.create_dataset("x", (100 << 20,), "S1")


def huge_chunk(group, other):
    group.create_dataset("x", (1,), "u1", maxshape=(None,), chunks=(2**31,), compression="gzip")


def hard_cycle(group, other):
    group["x"] = group.file["/"]


def soft_cycle(group, other):
    group["x"] = h5py.SoftLink("/in")


def soft_loop(group, other):
    group["x"] = h5py.SoftLink("/in/x")


def deep(group, other):
    group.create_group("/".join("x" * 300))


def doubling(group, other):
    for _ in range(60):
        group["y"] = group.create_group("x")
        group = group["x"]


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (external_link, UnsupportedError, "in/x is an external link"),
        (external_link_alone, UnsupportedError, "in/x is an external link"),
        (external_storage, UnsupportedError, "in/x has external storage"),
        (virtual, UnsupportedError, "in/x is a virtual dataset"),
        (plug_in, UnsupportedError, "in/x needs the filter plug-in 32015"),
        (terabyte, LimitError, "in/x declares 1,099,511,627,776 bytes but stores 4,096"),
        (many_unwritten, LimitError, "in/x declares"),
        (many_strings, LimitError, "in/x declares"),
        (huge_chunk, LimitError, "in/x has chunks of"),
        (hard_cycle, FormatError, "in/x is part of a cycle"),
        (soft_cycle, FormatError, "in/x is part of a cycle"),
        (soft_loop, FormatError, "in/x is part of a cycle"),
        (deep, LimitError, "in/x/x.* is nested more than 250"),
        (doubling, LimitError, r"\d+ or more paths"),
    ],
)
def test_a_refusal_names_the_file_and_the_path(file, tmp_path, write, error, message):
    other = tmp_path / "other"
    with h5py.File(file, "w") as out:
        write(out.create_group("in"), str(other))
    os.mkfifo(other)  # opening it would block the child, and the error would be another
    with pytest.raises(error, match=rf"run\.h5: {message}"):
        portackpt.load(file, foreign=True)


def test_zeros_may_be_compressed_as_far_as_deflate_goes(file, monkeypatch):
    monkeypatch.setattr(refusals, "_ALLOWANCE", 0)
    with h5py.File(file, "w") as out:
        options = {"chunks": (4 << 20,), "compression": 9}
        zeros = out.create_dataset("zeros", data=np.zeros(4 << 20, "u1"), **options)
        assert zeros.nbytes > 1000 * zeros.id.get_storage_size()
        refusals.SizeLimit(zeros.id.get_storage_size()).charge(zeros.id, "zeros")
        with pytest.raises(LimitError, match="stores 100,"):
            refusals.SizeLimit(100).charge(zeros.id, "zeros")


def test_damage_that_libhdf5_notices_is_a_corrupt_error(file):
    with h5py.File(file, "w") as out:
        dataset = out.create_dataset("in/x", data=np.arange(1000), fletcher32=True)
        offset = dataset.id.get_chunk_info(0).byte_offset
    raw = bytearray(file.read_bytes())
    raw[offset] ^= 1
    file.write_bytes(raw)
    with pytest.raises(CorruptError, match=r"run\.h5: h5py cannot read in/x"):
        portackpt.load(file, foreign=True)
    file.write_bytes(raw[:-100])
    with pytest.raises(CorruptError, match=r"run\.h5: h5py cannot read the file.*truncated"):
        portackpt.load(file, foreign=True)
