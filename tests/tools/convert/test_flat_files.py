import json
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from support.trees import assert_same, bits
from torch import nn

import portackpt
from portackpt import convert

INDEX = "model.safetensors.index.json"


def weights():
    return {
        "z/last": torch.arange(3, dtype=torch.int8),
        "b.weight": torch.randn(4, 5),
        "größe": torch.randn(3).bfloat16(),
        "f8": torch.randn(3).to(torch.float8_e4m3fn),
        "mask": torch.tensor([True, False]),
        "scalar": torch.tensor(2.0, dtype=torch.float64),
        "empty": torch.empty(0, 2),
    }


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def by_name(tree):
    return dict(sorted(tree.items()))


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def test_safetensors_go_in_and_come_back_out_with_their_metadata():
    tree, metadata = weights(), {"format": "pt", "licence": "MIT"}
    safetensors.torch.save_file(tree, "in.safetensors", metadata)
    assert convert("in.safetensors", "run.h5") == []
    assert_same(by_name(portackpt.load("run.h5")), by_name(tree))
    with portackpt.open("run.h5") as checkpoint:
        assert checkpoint.metadata == metadata
    assert convert("run.h5", "out.safetensors") == []
    assert_same(by_name(safetensors.torch.load_file("out.safetensors")), by_name(tree))
    assert metadata_of("out.safetensors") == metadata


@pytest.mark.parametrize("name", ["out.safetensors", INDEX])
def test_order_survives_safetensors(name):
    portackpt.save(tree := weights(), "run.h5")
    assert convert("run.h5", name) == []
    convert(name, "again.h5")
    assert_same(portackpt.load("again.h5"), tree)


def test_a_module_becomes_its_state_dict_and_every_loss_is_reported():
    model = tied()
    model.wiring = [torch.ones(2)]
    portackpt.save(model, "run.h5", metadata={"step": 3, "name": "a"})
    assert convert("run.h5", "out.safetensors") == [
        "metadata became text: step",
        "left out, as it is not part of its module's state dict: wiring",
        "objects lost their classes and settings: the root, 0, 1",
        "the Parameter class and requires_grad are not kept: 0.weight, 1.weight, 1.bias",
        "tied tensors became copies: 1.weight = 0.weight",
    ]
    fresh = tied()
    fresh.load_state_dict(safetensors.torch.load_file("out.safetensors"))
    assert_same(fresh.state_dict(), model.state_dict())
    assert metadata_of("out.safetensors") == {"format": "pt", "step": "3", "name": "a"}


def test_what_safetensors_cannot_hold_is_reported(monkeypatch):
    pairs = torch.randn(2, dtype=torch.complex128)
    tree = {"step": 3, "n": {"c": pairs, "t": torch.randn(2, 3).t()}, "s": torch.eye(2).to_sparse()}
    pairs.unit = "volt"
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(tree, "in.pt")
    assert convert("in.pt", "out.safetensors") == [
        "nested keys became names joined by dots: n",
        "a tensor's own class or attributes are not kept: n/c",
        "the saved device cuda:0 is not kept: n.c, n.t, s.indices, s.values",
        "strides and shared storage are not kept: n.t",
        "sparse tensors became their dense parts: s",
        "left out, as it is not a tensor: step",
        "complex128 became pairs of float64 in a last dimension: n.c",
    ]
    found = safetensors.torch.load_file("out.safetensors")
    assert torch.equal(torch.view_as_complex(found["n.c"]), pairs)
    assert torch.equal(found["n.t"], tree["n"]["t"])
    assert sorted(os.listdir()) == ["in.pt", "out.safetensors"]


def test_what_save_model_writes_goes_both_ways():
    safetensors.torch.save_model(model := tied(), "in.safetensors")
    convert("in.safetensors", "run.h5")
    assert portackpt.load("run.h5").keys() == safetensors.torch.load_file("in.safetensors").keys()
    portackpt.restore(fresh := tied(), "run.h5")
    assert_same(fresh.state_dict(), model.state_dict())
    assert convert("run.h5", "out.safetensors") == []
    safetensors.torch.load_model(fresh := tied(), "out.safetensors")
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [((1, "1"), "@1 and 1 would both be named '1'"), (("a\0",), "does not allow")],
)
def test_names_that_would_lose_a_tensor_are_refused(name, keys, message):
    portackpt.save({key: torch.ones(1) for key in keys}, "run.h5")
    with pytest.raises(portackpt.UnsupportedError, match=message):
        convert("run.h5", name)
    assert os.listdir() == ["run.h5"]


def test_shards_are_written_in_order_within_their_size():
    tree = {key: torch.randn(size) for key, size in zip("dcba", (10, 10, 50, 1), strict=True)}
    portackpt.save(tree, "run.h5", metadata={"total_parameters": 71})
    assert convert("run.h5", INDEX, shard_size=100) == []
    index = json.loads(pathlib.Path(INDEX).read_text())
    assert index == {
        "metadata": {"total_parameters": 71, "total_size": 284},
        "weight_map": {
            key: f"model-0000{number}-of-00003.safetensors"
            for key, number in zip("dcba", "1123", strict=True)
        },
    }
    for key, shard in index["weight_map"].items():
        assert torch.equal(safetensors.torch.load_file(shard)[key], tree[key])
    with pytest.raises(FileExistsError, match="remove the old ones"):
        convert("run.h5", INDEX, shard_size=100)


def write_index(homes, path=INDEX):
    pathlib.Path(path).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": homes}))


def test_torch_shards_with_an_index_become_one_state_dict():
    state = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).state_dict()
    homes = {key: f"part{key[0]}.bin" for key in state}
    for name in set(homes.values()):
        shard = type(state)((key, state[key]) for key in state if homes[key] == name)
        shard._metadata = state._metadata
        torch.save(shard, name)
    write_index(homes, "pytorch_model.bin.index.json")
    assert convert("pytorch_model.bin.index.json", "run.h5") == []
    assert_same(portackpt.load("run.h5"), state)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "..\\outside", "C:x", None])
def test_a_shard_outside_the_folder_is_refused(name):
    safetensors.torch.save_file({"w": torch.ones(1)}, "outside")
    os.makedirs("model/a")
    write_index({"w": name or os.path.abspath("outside")}, f"model/{INDEX}")
    with pytest.raises(portackpt.FormatError, match="leads outside the index's folder"):
        convert(f"model/{INDEX}", "run.h5")


def test_shards_that_do_not_fit_their_index_are_named():
    write_index({"w": "one.safetensors", "v": "one.safetensors"})
    with pytest.raises(FileNotFoundError, match=r"download it too.*one\.safetensors"):
        convert(INDEX, "run.h5")
    pathlib.Path("one.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(portackpt.FormatError, match=r"one\.safetensors: .*git lfs pull"):
        convert(INDEX, "run.h5")
    safetensors.torch.save_file({"w": torch.ones(1)}, "one.safetensors")
    with pytest.raises(portackpt.CorruptError, match=r"puts v in one\.safetensors, which lacks it"):
        convert(INDEX, "run.h5")
    write_index({"w": "one.safetensors"})
    with pytest.raises(portackpt.UnsupportedError, match="is a part of it"):
        convert(INDEX, "one.safetensors")
    with pytest.raises(portackpt.UnsupportedError, match="is a part of it"):
        convert(".", "one.safetensors")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_goes_in_and_comes_back_out(save):
    numbers = np.arange(6, dtype="f4").reshape(2, 3)
    arrays = {
        "z": numbers,
        "a/b": numbers > 2,
        "big endian": (numbers * 1j).astype(">c8"),
        "fortran": np.asfortranarray(numbers),
        "scalar": np.array(3, "u2"),
        "empty": np.empty((0, 2)),
        "text": np.array(["a", "bc"]),
        "records": np.array([(1, 2.0)], [("a", "i2"), ("b", "f4")]),
    }
    save("in.npz", **arrays)
    assert convert("in.npz", "run.h5") == []
    found = portackpt.load("run.h5")
    assert_same(found["z"], torch.from_numpy(numbers))
    assert found["fortran"].stride() == (1, 2)
    convert("run.h5", "out.npz")
    with np.load("out.npz") as back:
        assert list(back) == list(found) == list(arrays)
        for key, array in arrays.items():
            assert back[key].dtype == array.dtype.newbyteorder("=")
            assert np.array_equal(back[key], array)


def test_what_npz_cannot_hold_is_reported():
    half, odd = torch.randn(5).bfloat16(), torch.arange(3, dtype=torch.uint8).view(torch.bits8)
    tree = {"half": half, "odd": odd, "step": 3, "name": "run", "none": None}
    portackpt.save(tree, "run.h5", metadata={"loss": 1.0})
    assert convert("run.h5", "out.npz") == [
        "metadata is not kept: loss",
        "bfloat16 became float32 with the same values: half",
        "bits8 became uint8 with the same bits: odd",
        "plain values became arrays: step, name",
        "left out, as it is not an array: none",
    ]
    with np.load("out.npz") as found:
        assert found["half"].tobytes() == bits(half.float())
        assert [found[key].tolist() for key in ("odd", "step", "name")] == [[0, 1, 2], 3, "run"]


def test_pickled_objects_in_an_npz_are_read_as_data():
    np.savez("in.npz", config=np.array({"a": 1}), function=np.array([os.mkdir]))
    assert convert("in.npz", "run.h5") == []
    found = portackpt.load("run.h5", rebuild=False)
    assert found["config"].item() == {"a": 1}
    assert found["function"].tolist() == [f"{os.name}.mkdir"]


def test_a_flipped_bit_in_an_npz_is_an_error():
    np.savez("in.npz", w=np.zeros(5000))
    raw = bytearray(pathlib.Path("in.npz").read_bytes())
    raw[20_000] ^= 1
    pathlib.Path("in.npz").write_bytes(raw)
    with pytest.raises(portackpt.CorruptError, match=r"in\.npz: .*w\.npy"):
        convert("in.npz", "run.h5")
    assert os.listdir() == ["in.npz"]


def test_damage_that_hides_an_array_from_numpy_is_an_error():
    np.savez("in.npz", a=np.zeros(1), b=np.zeros(1))
    raw = bytearray(pathlib.Path("in.npz").read_bytes())
    raw[raw.index(b"PK\1\2") + 33] ^= 1  # the length of the first entry's comment
    pathlib.Path("in.npz").write_bytes(raw)
    with pytest.raises(portackpt.CorruptError, match="damaged"):
        convert("in.npz", "run.h5")
