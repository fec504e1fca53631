"""The command line, on a directory of shards."""

import json
import resource

import pytest
import safetensors.torch
import torch
from support import judge
from support.processes import in_fresh_process
from support.sharding import grid, save_cut, shards_of
from support.trees import assert_same

import portackpt
from portackpt.__main__ import main

pytestmark = pytest.mark.unjudged


def command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def state(directory):
    state = {"model": {"a.weight": torch.randn(5, 4), "a.bias": torch.randn(5)}, "step": 3}
    save_cut(state, directory, {"model.a.weight": grid([0, 3, 5], [0, 1, 4])})
    return state


def test_inspect_shows_what_it_shows_for_one_file(state, directory, file, capsys):
    portackpt.save(state, file)
    listings = []
    for source in (directory, file):
        assert command("inspect", source) == 0
        summary, *lines = capsys.readouterr().out.splitlines()
        assert command("inspect", "--json", source) == 0
        listing = json.dumps(json.loads(capsys.readouterr().out))
        listings.append((summary.replace(str(source), ""), lines, listing.replace(str(source), "")))
    assert listings[0] == listings[1]


def test_verify_names_a_damaged_shard(state, directory, capsys):
    assert command("verify", directory) == 0
    shard = shards_of(directory)[1]
    data = bytearray(shard.read_bytes())
    data[64] ^= 1
    shard.write_bytes(data)
    assert command("verify", directory) == 1
    assert shard.name in "".join(capsys.readouterr())


def test_diff_compares_whole_tensors(state, directory, tmp_path, capsys):
    cuts = {"model.a.weight": grid([0, 1, 2, 5], [0, 4])}
    assert command("diff", directory, save_cut(state, tmp_path / "same", cuts, count=3)) == 0
    state["model"]["a.weight"][4, 3] += 1
    assert command("diff", directory, save_cut(state, tmp_path / "changed", cuts)) == 1
    assert "a.weight" in capsys.readouterr().out


def test_convert_merges_the_shards(state, directory, file):
    for target in (file, file.with_suffix(".pt"), file.with_suffix(".safetensors")):
        assert command("convert", directory, target) == 0
    judge.judge(file)
    assert_same(portackpt.load(file), state)
    assert_same(torch.load(file.with_suffix(".pt")), state)
    flat = safetensors.torch.load_file(file.with_suffix(".safetensors"))
    assert torch.equal(flat["model.a.weight"], state["model"]["a.weight"])


def growth_of_memory_while_converting(small, large, file):
    command("convert", small, file.with_name("small.h5"))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert command("convert", large, file) == 0
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10


@pytest.mark.slow
def test_convert_does_not_hold_a_tensor_in_memory(state, directory, file):
    tensor = torch.arange(64 << 20, dtype=torch.int32).view(8192, 8192)  # 256 MiB
    cuts = {"w": grid([0, 5000, 8192], [0, 3000, 8192])}
    large = save_cut({"w": tensor}, directory.with_name("large"), cuts)
    assert in_fresh_process(growth_of_memory_while_converting, directory, large, file) < 80 << 20
    assert torch.equal(portackpt.load(file, mmap=True)["w"], tensor)
