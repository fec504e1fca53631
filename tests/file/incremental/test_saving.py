import copy
import io
import os
import re

import h5py
import numpy as np
import pytest
import torch
from support.bases import base_of, change_keeping_crc, checksums_of, flip_in, in_base
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt.__main__ import main
from portackpt._file import comparing
from spec import incremental_files

BLOCK = 256 << 10


def test_the_file_is_as_the_specification_says_and_h5py_cannot_take_it_for_values(tree, base, file):
    with h5py.File(file) as ours, h5py.File(base) as theirs:
        assert ours.attrs["required_features"] == b"base"
        assert ours.attrs["base_name"] == b"base.h5"
        assert ours.attrs["base_sha256"].decode() == incremental_files.digest_of(base.read_bytes())
        with pytest.raises(TypeError):
            ours["frozen"][...]
        assert np.array_equal(theirs[ours["frozen"].attrs["path"]], tree["frozen"])
        assert np.array_equal(ours["adapter"], tree["adapter"])
    assert file.stat().st_size < 12_000


@pytest.mark.parametrize("at", [0, 80_000, -1])
def test_one_element_of_a_frozen_tensor_that_changed_through_data_is_saved(base, file, at):
    model = nn.Sequential(nn.Linear(512, 300), nn.Linear(300, 8)).requires_grad_(False)
    portackpt.save(model, base)
    model[0].weight.data.view(-1)[at] += 1e-6
    portackpt.save(model, file, base=base)
    assert list(in_base(file)) == ["1/weight"]
    assert_same(portackpt.load(file).state_dict(), model.state_dict())


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("at", [0, BLOCK + 7, 300 * 512 * 4 - 5])
def test_a_change_that_keeps_the_checksum_is_saved(
    tree, base, file, tmp_path, monkeypatch, at, is_staged
):
    monkeypatch.setattr(comparing, "PIECE_SIZE", BLOCK)
    change_keeping_crc(tree["frozen"], at)
    if is_staged:
        tree["frozen"] = tree["frozen"].t().contiguous().t()
    tree["adapter"] -= 1
    portackpt.save(tree, tmp_path / "whole.h5")
    assert checksums_of(tmp_path / "whole.h5") == checksums_of(base)
    portackpt.save(tree, file, base=base)
    assert list(in_base(file)) == ["adapter"]
    assert_same(portackpt.load(file), tree)


@pytest.mark.parametrize("at", [0, 2 * BLOCK + 1])
@pytest.mark.parametrize("is_equal", [False, True])
def test_data_that_fails_its_checksum_is_never_referred_to(tree, base, file, at, is_equal):
    flip_in(base, "frozen", at)
    tree["frozen"].view(-1).view(torch.uint8)[at] ^= is_equal
    portackpt.save(tree, file, base=base)
    base.unlink()
    assert_same(portackpt.load(file), tree)


def test_where_nothing_is_unchanged_the_file_is_an_ordinary_one(tree, base, file, tmp_path):
    tree["frozen"] += 1
    portackpt.save(tree, file, base=base)
    portackpt.save(tree, tmp_path / "plain.h5")
    assert file.read_bytes() == (tmp_path / "plain.h5").read_bytes()


def test_only_large_arrays_of_the_same_dtype_and_shape_outside_the_metadata_are_left(base, file):
    raw = torch.randint(256, (8192,), dtype=torch.uint8)
    tree = {"raw": raw, "4096": raw[:4096].clone(), "4097": raw[:4097].clone(), "text": "a" * 9000}
    metadata = {"curve": np.arange(2000)}
    portackpt.save(tree, base, metadata=metadata)
    tree |= {"signed": raw.clone().view(torch.int8), "rows": raw.clone().view(2, -1)}
    tree["renamed"] = tree.pop("raw").numpy()
    portackpt.save(tree, file, base=base, metadata=metadata)
    assert in_base(file) == {"4097": "4097", "renamed": "raw"}
    assert_same(portackpt.load(file), tree)


def test_tensors_that_begin_alike_each_find_their_own(base, file, monkeypatch):
    monkeypatch.setattr(comparing, "PIECE_SIZE", BLOCK)
    tensors = [torch.zeros(300, 300) for _ in range(3)]
    for number, tensor in enumerate(tensors):
        tensor[-1, -1] = number
    portackpt.save(tensors, base)
    tree = [tensors[2], tensors[1].t(), tensors[0], tensors[1] * 7]
    portackpt.save(tree, file, base=base)
    assert in_base(file) == {"0": "2", "1": "1", "2": "0"}
    assert_same(portackpt.load(file), tree)


@pytest.mark.parametrize(("stored", "left"), [(1, 16), (2, 20)])
def test_at_most_sixteen_tensors_share_a_dataset(base, file, stored, left):
    portackpt.save([torch.ones(2000) for _ in range(stored)], base)
    portackpt.save(tree := [torch.ones(2000) for _ in range(20)], file, base=base)
    assert len(in_base(file)) == left
    assert_same(portackpt.load(file), tree)


def test_every_kind_of_array_comes_back_with_its_ties_and_layout(base, file, monkeypatch):
    monkeypatch.setattr(comparing, "PIECE_SIZE", BLOCK)
    weight, storage = nn.Parameter(torch.randn(70, 70)), torch.randn(4000)
    model = nn.Linear(70, 70, bias=False)
    model.register_buffer("mask", torch.randn(2000), persistent=False)
    tree = {
        "tied": [weight, weight, weight.detach()],
        "overlapping": [storage[:3000], storage[1000:]],
        "transposed": torch.randn(301, 777).t(),
        "bfloat16": torch.randn(3000).bfloat16(),
        "conjugate": torch.randn(1000, dtype=torch.complex64).conj(),
        "sparse": torch.randn(40, 40).to_sparse(),
        "arrays": [np.random.rand(999), np.asfortranarray(np.random.rand(301, 333))],
        "model": model,
    }
    portackpt.save(tree, base)
    portackpt.save(tree, file, base=base)
    assert checksums_of(file) == []
    loaded, expected = portackpt.load(file), portackpt.load(base)
    assert_same(vars(loaded.pop("model"))["_buffers"], vars(expected.pop("model"))["_buffers"])
    assert_same(loaded, expected)
    assert loaded["overlapping"][1].data_ptr() == loaded["overlapping"][0][1000:].data_ptr()


def test_tensors_on_an_accelerator_are_compared(accelerator, base, file):
    tree = {name: torch.randn(300, 512) for name in ("same", "changed")}
    portackpt.save(tree, base)
    tree["changed"][-1, -1] += 1
    portackpt.save({name: each.to(accelerator) for name, each in tree.items()}, file, base=base)
    assert list(in_base(file)) == ["same"]
    loaded = portackpt.load(file)
    assert str(loaded["same"].device) == accelerator
    assert_same({name: each.cpu() for name, each in loaded.items()}, tree)


def test_a_base_from_another_writer_may_have_other_blocks(base, file):
    tensor = torch.arange(2000.0)
    base.write_bytes(incremental_files.write({"w": incremental_files.floats(*tensor.tolist())}))
    portackpt.save(tensor, file, base=base)
    assert in_base(file) == {".value": "w"}
    assert_same(portackpt.load(file), tensor)


def test_an_incremental_base_stands_for_its_own_so_there_is_no_chain(tree, file, tmp_path):
    portackpt.save(tree, tmp_path / "third.h5", base=file)
    portackpt.save(tree, file, base=file)
    assert base_of(file) == base_of(tmp_path / "third.h5") == "base.h5"
    file.unlink()
    assert_same(portackpt.load(tmp_path / "third.h5"), tree)


def test_a_base_behind_a_symlink_is_known_by_its_own_name(tree, file, tmp_path):
    (tmp_path / "latest.h5").symlink_to("base.h5")
    portackpt.save(tree, file, base=tmp_path / "latest.h5")
    assert base_of(file) == "base.h5"


def test_a_save_never_writes_into_its_own_base(tree, base, file):
    stream = io.BytesIO(base.read_bytes())
    with base.open("r+b") as opened:
        for f, earlier in [(opened, base), (opened, file), (stream, stream)]:
            with pytest.raises(ValueError, match="would overwrite the base"):
                portackpt.save(tree, f, base=earlier)
    assert_same(portackpt.load(file), tree)


@pytest.mark.unjudged
def test_a_file_that_cannot_be_a_base_is_refused_and_nothing_is_lost(tree, base, file, tmp_path):
    before = file.read_bytes()
    torch.save(tree, tmp_path / "old.pt")
    (tmp_path / "short.h5").write_bytes(base.read_bytes()[:999])
    (tmp_path / "what?.h5").write_bytes(base.read_bytes())
    h5py.File(tmp_path / "plain.h5", "w").close()
    for name, error, remedy in [
        ("old.pt", portackpt.FormatError, "portackpt convert"),
        ("plain.h5", portackpt.FormatError, "portackpt convert"),
        ("", portackpt.FormatError, "it is a folder"),
        ("short.h5", portackpt.CorruptError, "save without `base`"),
        ("what?.h5", ValueError, "rename"),
        ("none.h5", FileNotFoundError, ""),
    ]:
        with pytest.raises(error, match=re.escape(name or tmp_path.name)) as refusal:
            portackpt.save(tree, file, base=tmp_path / name)
        assert remedy in str(refusal.value)
    assert file.read_bytes() == before
    assert main(["convert", str(tmp_path / "old.pt"), str(tmp_path / "old.h5")]) == 0
    portackpt.save(tree, file, base=tmp_path / "old.h5")
    assert list(in_base(file)) == ["adapter", "frozen"]


def test_a_background_save_waits_for_its_base_and_keeps_its_snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree = {"frozen": torch.randn(1 << 20), "adapter": torch.zeros(2000)}
    portackpt.save_async(tree, "base.h5")
    tree["adapter"] += 1
    saving, expected = portackpt.save_async(tree, "a.h5", base="base.h5"), copy.deepcopy(tree)
    portackpt.save(tree, "b.h5", base="a.h5")
    os.chdir("..")
    tree["frozen"] += 1
    saving.result()
    for name in ("a.h5", "b.h5"):
        assert list(in_base(tmp_path / name)) == ["frozen"]
        assert_same(portackpt.load(tmp_path / name), expected)


def test_both_may_be_file_objects(tree, base):
    earlier, stream = io.BytesIO(base.read_bytes()), io.BytesIO()
    portackpt.save(tree, stream, base=earlier)
    assert stream.tell() < 12_000
    stream.seek(0)
    earlier.seek(0)
    assert_same(portackpt.load(stream, base=earlier), tree)
