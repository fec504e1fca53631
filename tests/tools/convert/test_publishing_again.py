"""Publishing to a folder again. These copy a folder, which needs no Transformers."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.faults import interrupted, killed
from support.trees import assert_same

import portackpt

OTHERS = {"tokenizer.json": b"{}", "README.md": b"mine", "model.fp16.safetensors": b"variant"}
SWAP = ("_tools/convert/hub_folders.py",)


def state(value):
    return {f"w{number}": torch.full((4,), float(value)) for number in range(3)}


@pytest.fixture(autouse=True)
def _two_versions(_in_an_empty_folder):
    for value, name in enumerate(["one", "two"]):
        os.mkdir(name)
        safetensors.torch.save_file(state(value), f"{name}/model.safetensors")
        Path(name, "config.json").write_text(json.dumps({"version": value}))
    Path("one/generation_config.json").write_text("{}")


def contents(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir() if each.is_file()}


def first_version(shard_size):
    shutil.rmtree("hub", ignore_errors=True)
    portackpt.convert("one", "hub/", shard_size=shard_size)
    for name, data in OTHERS.items():
        Path("hub", name).write_bytes(data)
    return contents("hub")


@pytest.mark.parametrize(("before", "after"), list(itertools.product([None, 16, 32], [None, 16])))
def test_the_model_is_replaced_and_other_files_stay(before, after):
    first_version(before)
    torch.save(state(9), "hub/pytorch_model.bin")
    portackpt.convert("two", "hub/", shard_size=after)
    portackpt.convert("two", "fresh/", shard_size=after)
    assert contents("hub") == contents("fresh") | OTHERS
    assert sorted(os.listdir("hub")) == sorted(contents("hub"))
    assert_same(portackpt.load("hub"), state(1))


def test_a_model_of_another_library_is_replaced_too():
    first_version(16)
    os.rename("two/model.safetensors", "two/diffusion_pytorch_model.safetensors")
    for value, source in (1, "two"), (0, "one"):
        portackpt.convert(source, "hub/")
        assert contents("hub").keys() == contents(source).keys() | OTHERS.keys()
        assert_same(portackpt.load("hub"), state(value))


def test_a_model_does_not_go_beside_an_adapter_that_would_be_applied_to_it():
    os.rename("two/model.safetensors", "two/adapter_model.safetensors")
    os.rename("two/config.json", "two/adapter_config.json")
    portackpt.convert("two", "hub/")
    before = contents("hub")
    with pytest.raises(portackpt.UnsupportedError, match=r"holds an adapter.*move adapter_config"):
        portackpt.convert("one", "hub/")
    assert contents("hub") == before
    for name in before:
        os.rename(f"hub/{name}", name)
    portackpt.convert("one", "hub/")
    assert_same(portackpt.load("hub"), state(0))


@pytest.mark.filterwarnings("ignore:.*single process")
def test_a_file_with_the_trainers_name_does_not_stand_for_a_sharded_checkpoint():
    from torch.distributed import checkpoint as dcp

    dcp.save(state(1), checkpoint_id="run")
    portackpt.save(state(0), "run/state.h5")
    portackpt.convert("run", "run.h5")
    assert_same(portackpt.load("run.h5"), state(1))


def test_shards_with_names_of_their_own_go_with_their_index():
    os.mkdir("hub")
    safetensors.torch.save_file(state(0), "hub/part_a.safetensors")
    homes = dict.fromkeys(state(0), "part_a.safetensors") | {"x": "../one/model.safetensors"}
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    portackpt.convert("two", "hub/")
    assert sorted(os.listdir("hub")) == ["config.json", "model.safetensors"]
    assert_same(portackpt.load("one"), state(0))


@pytest.mark.parametrize("failing", range(11))
def test_a_rename_that_fails_leaves_the_old_model(monkeypatch, failing):
    before, count, replace = first_version(16), itertools.count(), os.replace

    def replace_or_fail(*paths):
        if next(count) == failing:
            raise PermissionError
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with pytest.raises(PermissionError):
        portackpt.convert("two", "hub/", shard_size=16)
    assert contents("hub") == before
    assert sorted(os.listdir("hub")) == sorted(before)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [interrupted, killed])
def test_a_stop_at_any_moment_leaves_no_mixture_and_loses_nothing(stop):
    portackpt.convert("two", "fresh/", shard_size=32)
    for number in itertools.count(0, 4):
        before, after = first_version(32), contents("fresh") | OTHERS
        if not stop(lambda: portackpt.convert("two", "hub/", shard_size=32), number, SWAP):
            break
        found = {k: v for k, v in contents("hub").items() if not k.startswith(".")}
        if stop is interrupted or "model.safetensors.index.json" in found:
            assert found in (before, after)
        else:
            assert found | contents("hub/.portackpt.old") == before
        portackpt.convert("two", "hub/", shard_size=32)
        assert contents("hub") == after
        assert sorted(os.listdir("hub")) == sorted(after)
    assert number > 40


def test_a_damaged_source_changes_nothing_and_makes_no_folder():
    before = first_version(16)
    os.remove("two/model.safetensors")
    torch.save(state(7), source := Path("two/pytorch_model.bin"))
    data = bytearray(source.read_bytes())
    data[data.rindex(state(7)["w0"].numpy().tobytes())] ^= 1
    source.write_bytes(data)
    for folder in "hub/", "new/":
        with pytest.raises(portackpt.CorruptError):
            portackpt.convert("two", folder, shard_size=16)
    assert (contents("hub"), os.path.exists("new")) == (before, False)


def test_what_lies_beside_the_weights_of_a_trainers_folder_is_noted():
    torch.save({"state": {}}, "one/optimizer.pt")
    Path("one/trainer_state.json").write_text("{}")
    for destination in "run.h5", "hub/":
        [note] = portackpt.convert("one", destination)
        assert note.endswith("its own path: optimizer.pt, trainer_state.json")
    assert portackpt.convert("one/optimizer.pt", "optimizer.h5") == []


def test_only_a_folder_takes_a_config():
    with pytest.raises(portackpt.UnsupportedError, match="only a folder has a config"):
        portackpt.convert("one", "run.h5", config="one")
