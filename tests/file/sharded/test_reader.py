"""A directory of shards, read in one plain process."""

import io
import math
import os
import re
import shutil

import fsspec
import h5py
import numpy as np
import pytest
import torch
from spec.make_vectors import VECTORS
from spec.test_vectors import ERRORS
from support import judge
from support.processes import run_python
from support.sharding import grid, load_box, save_cut, shards_of
from support.trees import assert_same

import portackpt
from portackpt._formats import open_file

pytestmark = pytest.mark.unjudged

ROWS = [row.split("\t") for row in (VECTORS / "directories/verdicts.tsv").read_text().splitlines()]
PINWHEEL = [
    (slice(0, 2), slice(0, 5)),
    (slice(0, 4), slice(5, 7)),
    (slice(4, 6), slice(2, 7)),
    (slice(2, 6), slice(0, 2)),
    (slice(2, 4), slice(2, 5)),
]


@pytest.fixture
def state(directory):
    state = {
        "model": {
            "rows.weight": torch.randn(7, 5),
            "columns.weight": torch.randn(6, 7).bfloat16(),
            "blocks": torch.randint(99, (4, 5, 6), dtype=torch.int16),
            "pinwheel": torch.randn(6, 7, dtype=torch.complex64),
            "whole": torch.randn(3, 4).t().contiguous(),
            "scalar": torch.tensor(2.5),
            "empty": torch.empty(0, 3),
        },
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, {"lr": 0.2}],
        "history": list(range(2000)),
        "step": 7,
    }
    cuts = {
        "model.rows.weight": grid([0, 3, 6, 7], [0, 5]),
        "model.columns.weight": grid([0, 6], [0, 1, 4, 7]),
        "model.blocks": grid([0, 1, 4], [0, 2, 5], [0, 3, 6]),
        "model.pinwheel": PINWHEEL,
    }
    save_cut(state, directory, cuts, count=3)
    return state


@pytest.mark.parametrize("mmap", [False, True])
def test_load_gives_the_nested_state_with_whole_tensors(state, directory, mmap):
    assert_same(portackpt.load(directory, mmap=mmap), state)


def test_load_selects_and_converts(state, directory):
    loaded = portackpt.load(directory, select="model/rows", dtype=torch.float16)
    assert_same(loaded, {"model": {"rows.weight": state["model"]["rows.weight"].half()}})


def test_open_lists_whole_tensors_and_reads_slices(state, directory):
    with portackpt.open(directory) as checkpoint:
        assert checkpoint.paths()[:2] == ["model/rows.weight", "model/columns.weight"]
        info = checkpoint.info("model/blocks")
        assert (info.type, info.dtype, info.shape) == ("tensor", "int16", (4, 5, 6))
        part = checkpoint.tensor("model/blocks", np.s_[::3, 1:4, 2:])
        assert torch.equal(part, state["model"]["blocks"][::3, 1:4, 2:])
        assert checkpoint["step"] == 7


@pytest.mark.parametrize("name", ["rows.weight", "columns.weight", "blocks", "pinwheel"])
def test_any_range_of_bytes_can_be_read(state, directory, name):
    expected = state["model"][name].view(torch.uint8).numpy().tobytes()
    with open_file(directory) as file:
        node = file.root.at(f"model/{name}")
        ends = np.sort(np.random.default_rng(0).integers(len(expected) + 1, size=(150, 2)))
        for begin, end in [(0, len(expected)), *ends.tolist()]:
            assert file.raw(node, begin, end - begin) == expected[begin:end]
        with pytest.raises(IndexError):
            file.raw(node, 1, len(expected))


def test_reading_needs_no_torch(state, directory):
    code = (
        "import sys, portackpt\n"
        "portackpt.verify(sys.argv[1])\n"
        "print(portackpt.open(sys.argv[1]).numpy('model/blocks').sum(), 'torch' in sys.modules)"
    )
    total = state["model"]["blocks"].sum().item()
    assert run_python("-c", code, directory).stdout.split() == [str(total), "False"]


def test_h5py_alone_puts_a_tensor_together_as_the_spec_says(state, directory):
    with h5py.File(directory / "index.h5") as index:
        assert index.attrs["required_features"] == b"shards"
        files, keys, paths = (
            index[".shards"][name][()].decode().split("\n") for name in ("files", "keys", "paths")
        )
        tensor, key = index["model/blocks"], keys[paths.index("model/blocks")]
        whole = np.zeros(tensor.attrs["shape"], tensor.attrs["dtype"].decode())
        for (start, size), number in zip(tensor["boxes"], tensor["shards"], strict=True):
            with h5py.File(directory / files[number]) as shard:
                assert shard.attrs["shard"].decode() == files[number]
                box = tuple(map(slice, start, start + size))
                whole[box] = shard[f"{key}@{','.join(map(str, start))}"]
    assert np.array_equal(whole, state["model"]["blocks"].numpy())


def test_a_shard_is_an_ordinary_checkpoint(state, directory):
    chunks = {}
    for shard in shards_of(directory):
        judge.judge(shard)
        chunks.update(portackpt.load(shard))
    assert torch.equal(chunks["model.rows.weight@3,0"], state["model"]["rows.weight"][3:6])


def test_the_index_alone_is_refused(state, directory):
    for f in (directory / "index.h5", io.BytesIO((directory / "index.h5").read_bytes())):
        with pytest.raises(portackpt.UnsupportedError, match=r"shards.*directory"):
            portackpt.load(f)


def test_a_url_serves_as_the_directory(tmp_path):
    url, tensor = f"memory://{tmp_path.name}/run", torch.randn(4, 6)
    for _ in range(2):
        save_cut({"w": tensor.add_(1)}, url, {"w": grid([0, 4], [0, 2, 6])})
    assert_same(portackpt.load(url), {"w": tensor})
    assert torch.equal(load_box(url, "w", np.s_[1:3, 1:5], torch.empty(2, 4)), tensor[1:3, 1:5])


def test_a_directory_is_read_from_inside_an_archive(tmp_path):
    tensor = torch.randn(4, 6)
    save_cut({"w": tensor}, tmp_path / "run", {"w": grid([0, 4], [0, 2, 6])})
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "run")
    assert_same(portackpt.load(f"zip://run::{archive}"), {"w": tensor})


def test_columns_of_more_than_fits_in_the_cores_buffer_are_put_together(directory):
    tensor = torch.randn(3000, 2000)
    save_cut({"w": tensor}, directory, {"w": grid([0, 3000], [0, 3, 2000])})
    assert torch.equal(portackpt.load(directory)["w"], tensor)


@pytest.mark.parametrize("mmap", [False, True])
def test_many_shards_do_not_use_up_the_open_files(directory, mmap):
    state = {"w": torch.randn(200, 3), "whole": torch.randn(5)}
    save_cut(state, directory, {"w": grid(range(201), [0, 3])}, count=200)
    assert_same(portackpt.load(directory, mmap=mmap), state)
    before = len(os.listdir("/dev/fd"))
    with portackpt.open(directory) as checkpoint:
        assert torch.equal(checkpoint["w"], state["w"])
        assert len(os.listdir("/dev/fd")) <= before + 1 + 128
    assert len(os.listdir("/dev/fd")) <= before


def test_a_shard_that_leaves_its_url_between_two_reads_is_named(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    save_cut({"w": torch.randn(4, 6)}, url, {"w": grid([0, 4], [0, 2, 6])})
    system = fsspec.filesystem("memory")
    with portackpt.open(url) as checkpoint:
        checkpoint["w"]
        system.rm(shard := system.glob(f"{url}/shard-00001-*")[0])
        with pytest.raises(portackpt.CorruptError, match=f"lacks the shard {shard.split('/')[-1]}"):
            checkpoint["w"]


def test_the_valid_vector_holds_what_its_page_says():
    shapes = {"pinwheel": (6, 7), "rows": (4, 3), "whole": (20,)}
    model = {name: torch.arange(float(math.prod(n))).view(n) for name, n in shapes.items()}
    expected = {"empty": torch.ones(0, 3), "model": model, "scalar": torch.tensor(0.0), "step": 3}
    assert_same(portackpt.load(VECTORS / "directories/valid"), expected)


@pytest.mark.parametrize(("name", "verdict", "words"), ROWS, ids=[row[0] for row in ROWS])
def test_a_refused_vector_gets_its_verdict(name, verdict, words):
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(ERRORS[verdict], match=f"{name}: .*{re.escape(words)}"):
            read(VECTORS / "directories" / name)


def test_a_relative_directory_survives_a_change_of_the_working_one(state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with portackpt.open("run") as checkpoint:
        monkeypatch.chdir("/")
        assert_same(checkpoint["model"], state["model"])
