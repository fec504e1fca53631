"""Files that portackpt never touched."""

import h5py
import numpy as np
import pytest
import torch
from support.trees import assert_same

import portackpt
from portackpt._file.foreign import datasets


def as_h5py_reads(group):
    if isinstance(group, h5py.Group):
        return {name: as_h5py_reads(child) for name, child in group.items()}
    return torch.from_numpy(np.array(group[()], group.dtype.newbyteorder("=").str))


def assert_loads_as_in_h5py(file):
    with h5py.File(file) as theirs:  # in h5py 3.11, the File itself ignores the creation order
        assert_same(portackpt.load(file, foreign=True), as_h5py_reads(theirs["/"]))


def test_numbers_become_tensors_however_they_are_stored(file):
    values = np.random.default_rng(0).uniform(0, 100, (13, 7))
    with h5py.File(file, "w", track_order=True) as out:
        for code in ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]:
            for order in "<>":
                array = values * (1 + 2j) if code[0] == "c" else values
                out[f"dtypes/{order}{code}"] = array.astype(order + code)
        out.create_dataset("gzip", data=values, chunks=(4, 3), compression="gzip", shuffle=True)
        out.create_dataset("lzf", data=values, compression="lzf", fletcher32=True)
        out.create_dataset("scaled", data=values.astype("i4"), scaleoffset=0)
        out.create_dataset("unwritten", (5, 5), "f4", chunks=(2, 2), fillvalue=3)[0] = 1
        out.create_dataset("enum", data=[1, 0], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i2"))
        out.update({"mask": values > 50, "int": 3, "float": 0.5, "flag": True, "complex": 1j})
        out["empty"] = np.ones((0, 2))
        out.create_group("nothing")
    assert_loads_as_in_h5py(file)


@pytest.mark.parametrize(("user_block", "mmap"), [(0, True), (1024, False)])
def test_datasets_are_found_where_they_lie(file, user_block, mmap):
    with h5py.File(file, "w", userblock_size=user_block) as out:
        out["aligned"] = np.arange(3000.0).reshape(3, -1)
        out["odd"] = np.arange(3001).astype("u1")
        out["unaligned"] = np.arange(3000.0)
        out["swapped"] = np.arange(3000, dtype=">i4")
        out.create_dataset("unwritten", (50,), "f4", fillvalue=3)
        assert (out["aligned"].id.get_offset() % 8, out["unaligned"].id.get_offset() % 8) == (0, 1)
    before, counts = file.read_bytes(), []
    loaded = portackpt.load(file, foreign=True, mmap=mmap, progress=lambda *n: counts.append(n))
    with h5py.File(file) as theirs:
        assert_same(loaded, as_h5py_reads(theirs["/"]))
    assert counts[-1] == (sum(each.nbytes for each in loaded.values()),) * 2
    assert loaded["unaligned"].data_ptr() % 8 == 0
    loaded["aligned"].zero_()
    assert file.read_bytes() == before


def test_datasets_larger_than_a_piece_arrive_whole(file):
    values = np.arange(2 * 4_300_000, dtype=">i4").reshape(2, -1)
    with h5py.File(file, "w") as out:
        out["contiguous"] = values
        out.create_dataset("chunked", data=values[:, :20_000], chunks=(1, 2))
    assert_loads_as_in_h5py(file)


@pytest.mark.parametrize("chunk", [None, (1, 1, 1), (2, 3, 2), (5, 1, 3)])
@pytest.mark.parametrize("size", [1, 2, 7, 20, 50, 1000])
def test_pieces_cover_a_dataset_in_c_order(monkeypatch, chunk, size):
    monkeypatch.setattr(datasets, "_PIECE", size)
    monkeypatch.setattr(datasets, "_LARGEST_PIECE", 2 * size)
    values = np.arange(105).reshape(5, 7, 3)
    pieces = [
        values[tuple(slice(at, at + n) for at, n in zip(start, count, strict=True))].ravel()
        for start, count in datasets._slabs(values.shape, chunk, 1)
    ]
    assert np.concatenate(pieces).tolist() == list(range(105))
    assert max(map(len, pieces)) <= 2 * size


def test_strings_become_strings_and_lists(file):
    expected = {
        "blank": "",
        "fixed": ["a", "bcd"],
        "none": None,
        "raw": b"\xff\xfe",
        "table": [["a", "é"], ["", "d" * 5000]],
        "text": "größe" * 1000,
    }
    with h5py.File(file, "w") as out:
        out.update(expected | {"fixed": np.array([b"a", b"bcd"]), "none": h5py.Empty("f4")})
    assert_same(portackpt.load(file, foreign=True), expected)


def test_names_and_attributes_have_no_meaning_of_ours(file):
    keys = [".order", ".checksums", ".value", ".metadata", "@1", "@None", "%", "a%2Fb", "\n", "é"]
    with h5py.File(file, "w") as out:
        out.attrs["type"] = "list"
        for number, key in enumerate(keys):
            out[key] = [number]
            out[key].attrs.update({"type": "callable", "device": "cuda:7", "first_block": 9})
    assert_loads_as_in_h5py(file)


def test_soft_and_hard_links_are_ties(file):
    with h5py.File(file, "w") as out:
        out["group/w"] = [1.0, 2.0]
        out["hard"] = out["group/w"]
        out["absolute"] = h5py.SoftLink("/group/w")
        out["group/relative"] = h5py.SoftLink("w")
        out["alias"] = h5py.SoftLink("/group")
    loaded = portackpt.load(file, foreign=True)
    assert loaded["hard"].tolist() == [1.0, 2.0]
    assert loaded["hard"] is loaded["absolute"] is loaded["group"]["relative"]
    assert loaded["alias"] is loaded["group"]


def test_what_has_no_counterpart_is_named_and_leaves_the_rest_readable(file):
    with h5py.File(file, "w") as out:
        out["w"] = [1]
        out["records"] = np.zeros(2, [("a", "i4"), ("b", "f8")])
        out.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        out["dangling"] = h5py.SoftLink("/no/where")
        out["datatype"] = np.dtype("f4")
    with portackpt.open(file, foreign=True) as opened:
        assert opened.paths() == ["dangling", "ragged", "records", "w"]
        assert opened["w"].tolist() == [1]
        for path, why in [("records", "datatype"), ("ragged", "datatype"), ("dangling", "nowhere")]:
            with pytest.raises(portackpt.UnsupportedError, match=f"{path}: .*{why}"):
                opened[path]


def test_what_has_no_counterpart_is_never_passed_off_as_none(file):
    with h5py.File(file, "w") as out:
        out["in/records"] = np.zeros(2, [("a", "i4"), ("b", "f8")])
    with pytest.raises(portackpt.UnsupportedError, match=r"records: .*datatype.*select"):
        portackpt.load(file, foreign=True, rebuild=False)


@pytest.mark.parametrize(("size", "text"), [(512, b"MATLAB 7.3 MAT-file"), (8192, b"<notes/>")])
def test_a_user_block_is_skipped(file, size, text):
    with h5py.File(file, "w", userblock_size=size) as out:
        out["group/w"] = np.arange(5.0)
        out["alias"] = h5py.SoftLink("/group")
    with open(file, "r+b") as raw:
        raw.write(text)
    with pytest.raises(portackpt.FormatError, match="foreign=True"):
        portackpt.load(file)
    loaded = portackpt.load(file, foreign=True)
    assert_same(loaded["group"], {"w": torch.arange(5.0).double()})
    assert loaded["alias"] is loaded["group"]


def test_keras_bfloat16_is_opaque_with_an_attribute(file):
    expected = torch.randn(2, 3).bfloat16()
    with h5py.File(file, "w") as out:
        out["vars/0"] = expected.view(torch.int16).numpy().view("V2")
        out["vars/0"].attrs["dtype"] = "bfloat16"
    assert_same(portackpt.load(file, foreign=True), {"vars": {"0": expected}})
