"""With `base` and `compress`, a tensor of which little has changed is stored as its changes."""

import io
import os

import h5py
import numpy as np
import pytest
import torch
from support.bases import change_keeping_crc, flip_in, in_base
from support.trees import assert_same

import portackpt
from portackpt import CorruptError
from portackpt.__main__ import main
from portackpt._file.incremental import deltas


def weights(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * 0.03).to(dtype)


def scatter(tensor, share):
    tensor.view(-1).view(torch.int16)[torch.rand(tensor.nbytes // 2) < share] += 1


def deltas_in(file):
    with h5py.File(file) as opened:
        return {name for name, each in opened.items() if each.attrs.get("type") == b"delta"}


@pytest.fixture(params=[True, False], ids=["compressed base", "plain base"])
def again(request, tmp_path):
    """Saves a tree as the base, lets `change` change it, and returns the file of that."""

    def save(tree, change):
        base, new = tmp_path / "base.h5", tmp_path / "new.h5"
        portackpt.save(tree, base, compress=request.param)
        change()
        portackpt.save(tree, new, base=base, compress=True)
        assert_same(portackpt.load(new), tree, strides=False)
        portackpt.verify(new)
        return new

    return save


def test_a_hundredth_of_the_elements_takes_under_a_fiftieth_of_the_room(again):
    tree = {"a": weights(768, 768), "b": weights(768, 2304)}
    new = again(tree, lambda: [scatter(each, 0.01) for each in tree.values()])
    assert new.stat().st_size <= 0.02 * sum(each.nbytes for each in tree.values())


def test_rows_that_are_rewritten_or_appended_take_about_their_own_room(again):
    tree = {"replay": np.random.default_rng(0).integers(256, size=(4000, 999), dtype=np.uint8)}
    fresh = np.random.default_rng(1).integers(256, size=(300, 999), dtype=np.uint8)

    def change():
        tree["replay"] = np.concatenate([tree["replay"], fresh[:100]])
        tree["replay"][::20][:200] = fresh[100:]

    assert fresh.nbytes * 0.99 < again(tree, change).stat().st_size < fresh.nbytes * 1.06


@pytest.mark.parametrize("small_pieces", [False, True])
def test_each_tensor_takes_its_best_form(again, monkeypatch, small_pieces):
    if small_pieces:
        monkeypatch.setattr(deltas, "PIECE_SIZE", 1 << 20)
        monkeypatch.setattr(deltas, "HELD_IN_MEMORY", 1)
    tree = {
        "same": weights(50_000),
        "dense": weights(600_000),
        "dense and small": weights(50_000),
        "dense in the middle": weights(1_500_000),
        "shrunk": weights(100, 300),
        "wider": weights(100, 300),
        "retyped": weights(50_000),
        "transposed": weights(900, 700).t(),
        "strided": np.arange(200_000.0)[::2],
        "zeros": torch.zeros(50_000),
        "complex": torch.randn(70_000, dtype=torch.complex128),
        "same crc": weights(50_000),
    }

    def change():
        tree["dense"] += 1
        tree["dense and small"] += 1
        tree["dense in the middle"][700_000:900_000] += 1
        tree["shrunk"] = tree["shrunk"][:60].clone()
        tree["wider"] = torch.nn.functional.pad(tree["wider"], (0, 1))
        tree["retyped"] = tree["retyped"].view(torch.float16)
        tree["transposed"][3] = 1
        tree["strided"][-1] = np.nan
        tree["zeros"][7] = -0.0
        tree["complex"][65_535:65_537] += 1j
        change_keeping_crc(tree["same crc"], 100)

    new = again(tree, change)
    assert set(in_base(new)) == {"same"}
    assert set(tree) - deltas_in(new) == {"same", "dense", "dense and small", "wider", "retyped"}


def test_every_way_to_read_applies_the_changes(again, capsys):
    tree = {"w": weights(500, 301, dtype=torch.float32)}

    def change():
        scatter(tree["w"], 0.01)
        tree["w"] = torch.cat([tree["w"].nan_to_num(0), weights(9, 301, dtype=torch.float32)])

    new = again(tree, change)
    assert deltas_in(new) == {"w"}
    assert_same(portackpt.load(new, mmap=True, verify=False), tree)
    assert_same(portackpt.load(io.BytesIO(new.read_bytes()), base=new.with_name("base.h5")), tree)
    assert torch.equal(portackpt.load(new, dtype=torch.bfloat16)["w"], tree["w"].bfloat16())
    portackpt.restore(target := {"w": torch.zeros(509, 301)}, new)
    assert_same(target, tree)
    with portackpt.open(new) as opened:
        for index in (np.s_[217:219], np.s_[499:501], np.s_[505], np.s_[::7, 5:9]):
            assert torch.equal(opened.tensor("w", index), tree["w"][index])
    portackpt.convert(new, whole := new.with_name("whole.h5"))
    main(["inspect", str(new)])
    assert "changed from the base" in capsys.readouterr().out
    new.with_name("base.h5").unlink()
    assert_same(portackpt.load(whole), tree)


def test_a_delta_of_a_delta_refers_to_the_first_base(again):
    tree = {"w": weights(200_000)}
    new = again(tree, lambda: scatter(tree["w"], 0.01))
    scatter(tree["w"], 0.01)
    portackpt.save_async(tree, third := new.with_name("third.h5"), base=new, compress=True).result()
    new.unlink()
    assert deltas_in(third) == {"w"}
    assert_same(portackpt.load(third), tree)


@pytest.mark.parametrize("old", ["module", "state dict", "deeper"])
def test_a_module_its_state_dict_and_a_tree_around_it_are_bases_for_each_other(tmp_path, old):
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 200))
    forms = {"module": model, "state dict": model.state_dict(), "deeper": {"run": {"net": model}}}
    portackpt.save(forms[old], base := tmp_path / "base.h5")
    for layer in model:
        layer.weight.data[5] += 1
    for form in forms.values():
        portackpt.save(form, new := tmp_path / "new.h5", base=base, compress=True)
        assert new.stat().st_size < 20_000
        portackpt.convert(new, whole := tmp_path / "whole.h5")
        portackpt.save(form, plain := tmp_path / "plain.h5")
        assert whole.read_bytes() == plain.read_bytes()


@pytest.mark.slow
def test_deltas_outlast_an_hdf5_program_and_an_edit_of_them_is_noticed(tmp_path):
    tree = {"w": torch.randint(1 << 15, (1_000_000,), dtype=torch.int16)}
    portackpt.save(tree, tmp_path / "base.h5")
    scatter(tree["w"], 0.005)
    portackpt.save(tree, new := tmp_path / "new.h5", base=tmp_path / "base.h5", compress=True)
    with h5py.File(new, "r+") as opened:
        opened.attrs["note"] = "seen"
    assert_same(portackpt.load(new, foreign=True), tree)
    with h5py.File(new, "r+") as opened:
        opened["w/.values"][3] += 1
    with pytest.raises(CorruptError, match=r"the data of w .* edited"):
        portackpt.load(new, foreign=True)


def test_without_compress_a_changed_tensor_is_whole(tmp_path):
    tree = {"same": weights(50_000), "w": weights(50_000)}
    portackpt.save(tree, base := tmp_path / "base.h5", compress=True)
    tree["w"][0] += 1
    portackpt.save(tree, new := tmp_path / "new.h5", base=base)
    assert (set(in_base(new)), deltas_in(new)) == ({"same"}, set())
    assert_same(portackpt.load(new, mmap=True), tree)


def test_a_device_saves_deltas(accelerator, tmp_path):
    tree = {"few": weights(600_000), "all": weights(600_000)}
    portackpt.save(tree, base := tmp_path / "base.h5")
    scatter(tree["few"], 0.01)
    tree["all"] += 1
    moved = {key: each.to(accelerator) for key, each in tree.items()}
    portackpt.save(moved, new := tmp_path / "new.h5", base=base, compress=True)
    assert deltas_in(new) == {"few"}
    assert all(torch.equal(each.cpu(), tree[key]) for key, each in portackpt.load(new).items())


@pytest.mark.parametrize(
    ("name", "path", "where"),
    [
        ("new.h5", "w/.positions", ""),
        ("new.h5", "w/.values", ""),
        ("base.h5", "w", " in the base .*base.h5"),
    ],
)
def test_damage_to_either_file_is_named_and_changes_no_target(tmp_path, name, path, where):
    tree = {"first": weights(100), "w": torch.randint(1 << 15, (1_000_000,), dtype=torch.int16)}
    portackpt.save(tree, tmp_path / "base.h5")
    scatter(tree["w"], 0.005)
    portackpt.save(tree, new := tmp_path / "new.h5", base=tmp_path / "base.h5", compress=True)
    flip_in(tmp_path / name, path, 99)
    target = {key: torch.zeros_like(each) for key, each in tree.items()}
    for call in (portackpt.verify, lambda file: portackpt.restore(target, file)):
        with pytest.raises(
            CorruptError, match=rf"new\.h5: the data of w{where} fails its checksum"
        ):
            call(new)
    assert not any(each.any() for each in target.values())


def test_a_tensor_that_is_damaged_in_the_base_is_saved_whole(tmp_path):
    tree = {"w": weights(400_000), "sound": weights(50_000)}
    portackpt.save(tree, base := tmp_path / "base.h5")
    flip_in(base, "w", 700_000)
    for each in tree.values():
        each[0] += 1
    portackpt.save(tree, new := tmp_path / "new.h5", base=base, compress=True)
    assert deltas_in(new) == {"sound"}
    assert_same(portackpt.load(new), tree)


def test_a_base_serves_no_more_tensors_than_a_reader_allows(again):
    first = weights(10_000)
    tree = {"changed": first.clone()}

    def change():
        tree.update({str(n): first.clone() for n in range(16)})
        tree["changed"][0] += 1

    new = again(tree, change)
    assert len(in_base(new)) + len(deltas_in(new)) == 16


def sizes_in_a_manager(folder, train, steps):
    tree, sizes = {"w": weights(200_000), "v": weights(100_000)}, []
    manager = portackpt.CheckpointManager(folder, 1, incremental=True, compress=True)
    for step in range(steps):
        train(tree)
        manager.save(step, tree)
        manager.wait()
        assert_same(portackpt.load(manager.path(step)), tree)
        sizes.append(os.path.getsize(manager.path(step)))
    return sizes


def test_a_manager_takes_a_new_base_once_the_changes_have_added_up(tmp_path):
    """Each step adds 1.5% of the size, so 12 steps to a base cost the least."""
    sizes = sizes_in_a_manager(tmp_path, lambda tree: [scatter(t, 0.01) for t in tree.values()], 28)
    bases = [step for step, size in enumerate(sizes) if size > sizes[0] / 2]
    assert len(bases) == 3
    assert set(np.diff(bases)) <= {11, 12, 13}
    assert len(list(tmp_path.glob("*.h5"))) == 2


def test_a_manager_keeps_its_base_while_the_same_elements_change(tmp_path):
    sizes = sizes_in_a_manager(tmp_path, lambda tree: tree["w"][:30_000].normal_(), 15)
    assert max(sizes[1:]) < 0.15 * sizes[0]
