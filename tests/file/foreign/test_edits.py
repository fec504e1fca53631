"""Our own files, after h5py or h5repack has had them."""

import subprocess

import h5py
import numpy as np
import pytest
import torch
from support.outside import need_program
from support.training import Net, assert_same_training, fresh, train, trained
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import _core
from portackpt._file.node import Node


def replace(group, name, value):
    del group[name]
    group[name] = value


def test_changed_added_deleted_and_replaced_values_load_in_the_saved_order(file):
    tied = torch.rand(3)
    tree = {"z": 1, "gone": 2, "b": tied, "a": tied, "name": "x", "epoch": 1, "w": torch.ones(2)}
    portackpt.save({**tree, 5: [[n] for n in range(12)]}, file, metadata={"run": 7})
    with h5py.File(file, "r+") as edited:
        edited["z"][()] = 10
        del edited["gone"], edited["@5/3"]
        replace(edited, "name", "much longer")
        replace(edited, "epoch", 4)
        replace(edited, "w", np.arange(3, dtype=">i2"))
        edited["added%41"] = 0.5
        edited["b"].attrs.update({"note": "fine", "rates": [0.1, 0.2]})
    with portackpt.open(file, foreign=True) as opened:
        assert opened.metadata == {"run": 7}
        loaded = opened.load("")
    expected = {"z": 10, "b": tied, "a": tied, "name": "much longer", "epoch": 4}
    expected["w"] = torch.arange(3, dtype=torch.int16)
    assert_same(loaded, {**expected, 5: [[n] for n in range(12) if n != 3], "added%41": 0.5})
    assert loaded["a"] is loaded["b"]


def test_an_edited_tensor_fails_its_old_checksum_and_the_others_stay_readable(file):
    tree = {"before": torch.rand(100_000), "w": torch.rand(200_000), "after": torch.rand(9)}
    portackpt.save(tree, file)
    with h5py.File(file, "r+") as edited:
        edited["w"][-1] = 5
        expected = torch.from_numpy(edited["w"][()])
    message = r"run\.h5: the data of w does not match .* edited .*verify=False"
    with portackpt.open(file, foreign=True) as opened:
        assert_same([opened["before"], opened["after"]], [tree["before"], tree["after"]])
        with pytest.raises(portackpt.CorruptError, match=message):
            opened["w"]
        with pytest.raises(portackpt.CorruptError, match=message):
            opened.tensor("w", -1)
    with pytest.raises(portackpt.CorruptError, match=message):
        portackpt.verify(file, foreign=True)
    assert_same(portackpt.load(file, foreign=True, verify=False, mmap=True)["w"], expected)


def test_checksums_are_compared_in_the_block_size_of_the_file(file):
    values = np.arange(100, dtype=np.float32)
    nodes = {name: Node({}, None, "float32", (100,), 400) for name in "ab"}
    writer = _core.Writer(bytes(file), False, 64)
    writer.write([(values.ctypes.data, 400) for _ in writer.add(Node({}, nodes), True)], None)
    writer.commit()
    with h5py.File(file, "r+") as edited:
        edited["b"][50] = -1
    with pytest.raises(portackpt.CorruptError, match="the data of b does not"):
        portackpt.verify(file, foreign=True)


def test_deleting_the_checksums_does_not_pass_for_a_sound_file(file):
    portackpt.save({"w": torch.ones(3)}, file)
    with h5py.File(file, "r+") as edited:
        del edited[".checksums"]
    with pytest.raises(portackpt.CorruptError, match="verify=False"):
        portackpt.load(file, foreign=True)


def test_an_edit_is_not_overwritten_by_a_tensor_that_shared_its_memory(file):
    base = torch.zeros(6)
    portackpt.save({"a": base[:4], "b": base[2:], "c": torch.zeros(1).expand(3)}, file)
    with h5py.File(file, "r+") as edited:
        edited["a"][3] = edited["c"][0] = 7
        expected = {name: edited[name][()].tolist() for name in "abc"}
    loaded = portackpt.load(file, foreign=True, verify=False)
    assert {name: tensor.tolist() for name, tensor in loaded.items()} == expected


def test_a_model_and_its_optimizer_rebuild_around_edits(file):
    portackpt.save(trained(), file)
    with h5py.File(file, "r+") as edited:
        replace(edited, "model/a/weight", np.eye(4, dtype=np.float32))
        replace(edited, "optimizer/param_groups/0/lr", 0.25)
        replace(edited, "optimizer/state/model/a/bias/step", 8.0)
        del edited["optimizer/state/model/b/bias"]
        edited["model/b/count"] = 3
    model, optimizer = portackpt.load(file, foreign=True, trusted=[Net]).values()
    assert_same(model.a.weight, nn.Parameter(torch.eye(4)))
    assert_same(model.state_dict()["b.count"], torch.tensor(3))
    assert_same(optimizer.param_groups[0]["lr"], 0.25)
    assert optimizer.param_groups[0]["params"][0] is model.a.weight
    train(model, optimizer, steps=[3])
    assert [optimizer.state[p]["step"].item() for p in model.parameters()] == [4, 9, 4, 1]


def test_a_model_rebuilds_without_what_was_deleted_and_after_a_move(file):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    model[1].weight = model[0].weight
    model[3].weight = model[0].weight
    portackpt.save({"model": model}, file)
    with h5py.File(file, "r+") as edited:
        del edited["model/0"], edited["model/2/bias"]
        edited.move("model", "net")
    loaded = portackpt.load(file, foreign=True)["net"]
    del model[0]
    model[1].bias = None
    assert_same(list(loaded.parameters()), list(model.parameters()))
    assert loaded[0].weight is loaded[2].weight
    assert torch.equal(loaded(torch.ones(2)), model(torch.ones(2)))


def test_replacing_one_of_two_tied_weights_unties_them(file):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    portackpt.save(model, file)
    with h5py.File(file, "r+") as edited:
        replace(edited, "0/weight", np.eye(2, dtype=np.float32))
    loaded = portackpt.load(file, foreign=True)
    assert_same([loaded[0].weight, loaded[1].weight], [nn.Parameter(torch.eye(2)), model[1].weight])


def test_an_optimizer_whose_parameter_was_deleted_says_so(file):
    portackpt.save(trained(), file)
    with h5py.File(file, "r+") as edited:
        del edited["model/b"]
    with pytest.raises(portackpt.UnsupportedError, match=r"model/b/\w+, which an edit removed"):
        portackpt.load(file, foreign=True)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("options", [[], ["-m", "1", "-f", "SHUF", "-f", "GZIP=4"]])
def test_a_repacked_file_loads_and_restores_exactly(file, tmp_path, options):
    shared = torch.rand(300, 300)
    dtypes = [torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn, torch.bool, torch.complex64]
    values = {
        "z": shared,
        "a": shared,
        "view": shared.t(),
        "dtypes": [torch.randn(40).to(dtype) for dtype in dtypes],
        "complex32": torch.randn(8).half().view(torch.complex32),
        "odd": [torch.empty(0, 3), torch.ones([1] * 33), torch.eye(3).to_sparse()],
        "keys": {(1, 2): None, "a/b": "", ".x": b"\0", 3: 2**70},
        "long": ["é" * 5000, list(range(2000)), [str(n) for n in range(20)], np.ones(3)],
    }
    tree = {**trained(), "values": values}
    portackpt.save(tree, file)
    repacked = tmp_path / "repacked.h5"
    subprocess.run([need_program("h5repack"), *options, file, repacked], check=True)
    with h5py.File(repacked) as theirs:
        assert theirs["values/z"].compression == ("gzip" if options else None)
    loaded = portackpt.load(repacked, foreign=True, trusted=[Net])
    assert_same(loaded, tree)
    assert loaded["values"]["a"] is loaded["values"]["z"]
    target = fresh()
    portackpt.restore(target, repacked, foreign=True)
    assert_same_training(target, tree)


@pytest.mark.unjudged
@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [("format_version", 2, "version 2"), ("required_features", "shards", "shards")],
)
def test_an_edited_file_of_a_later_release_is_refused(file, attribute, value, message):
    portackpt.save({"step": 1}, file)
    with h5py.File(file, "r+") as edited:
        edited.attrs[attribute] = value
    with pytest.raises(portackpt.UnsupportedError, match=message):
        portackpt.load(file, foreign=True)
