"""Tensors that are made of other tensors, by `__tensor_flatten__` or by `register`."""

import h5py
import numpy as np
import pytest
import torch
from support import forging
from support.processes import in_fresh_process, run_python
from support.subclasses import Layout, Packed, Scaled, model, scaled, values_of
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import CorruptError, MismatchError, UntrustedError

portackpt.register(
    Packed,
    lambda t: {n: vars(t)[n] for n in ("codes", "scale", "form")},
    lambda s: Packed(*s.values()),
)

FORMS = pytest.mark.parametrize(
    "form", [{}, {"nested": True}, {"cls": Packed}], ids=["flat", "nested", "registered"]
)
TRUSTED = ["support"]


def assert_alike(actual, expected):
    assert type(actual) is type(expected)
    assert isinstance(actual, nn.Parameter) == isinstance(expected, nn.Parameter)
    assert actual.requires_grad == expected.requires_grad
    assert actual.form == expected.form
    assert torch.equal(values_of(actual).cpu(), values_of(expected))


def test_inner_tensors_are_datasets_under_the_tensors_path(file):
    saved = model(0, nested=True)
    portackpt.save({"model": saved}, file)
    with h5py.File(file) as stored:
        weight = stored["model/0/weight"]
        assert np.array_equal(weight["scale"], saved[0].weight.scale)
        assert np.array_equal(weight["codes/codes"], saved[0].weight.codes.codes)


@FORMS
@pytest.mark.parametrize("save", [portackpt.save, lambda *a: portackpt.save_async(*a).result()])
def test_a_parameter_loads_once_its_package_is_trusted(file, form, save):
    save(saved := model(0, **form), file)
    with pytest.raises(UntrustedError, match=r"support.subclasses"):
        portackpt.load(file)
    assert_alike(portackpt.load(file, trusted=TRUSTED)[0].weight, saved[0].weight)


@pytest.mark.unjudged
def test_a_dense_tensor_cannot_claim_the_class(file):
    tensor = torch.ones(2)
    tensor.note = 1
    root = forging.nodes_of({"w": tensor})
    root.record("w").attrs = {"type": "tensor_object", "class": "support.subclasses.Scaled"}
    forging.write(root, file)
    with pytest.raises(portackpt.FormatError, match="no values of its own"):
        portackpt.load(file, trusted=TRUSTED)


def test_inner_tensors_keep_their_dtype(file):
    portackpt.save({"w": (saved := scaled(0))}, file)
    assert_alike(portackpt.load(file, trusted=TRUSTED, dtype=torch.bfloat16)["w"], saved)


def test_without_its_class_it_is_plain_data(file):
    portackpt.save({"w": (saved := scaled(0))}, file)
    expected = {"codes": saved.codes, "scale": saved.scale, ".context": {"block": 2, "shift": 0.0}}
    assert_same(portackpt.load(file, rebuild=False)["w"], expected)


@FORMS
@pytest.mark.parametrize("saved_as", [lambda m: m, nn.Module.state_dict])
@pytest.mark.parametrize("given_as", [lambda m: m, nn.Module.state_dict])
def test_a_twin_is_restored_in_place_without_trust(file, form, saved_as, given_as):
    saved, twin = model(0, **form), model(1, **form)
    weight = twin[0].weight
    portackpt.save(saved_as(saved), file)
    report = portackpt.restore(given_as(twin), file)
    assert twin[0].weight is weight
    assert_alike(weight, saved[0].weight)
    assert not report.differences


@FORMS
def test_a_hook_that_renames_sees_the_saved_tensor(file, form):
    def rename(module, state, *_):
        state["0.weight"] = state.pop("old")

    saved, twin = model(0, **form), model(1, **form)
    state = saved.state_dict()
    state["old"] = state.pop("0.weight")
    portackpt.save(state, file)
    twin.register_load_state_dict_pre_hook(rename)
    portackpt.restore(twin, file)
    assert_alike(twin[0].weight, saved[0].weight)


@FORMS
def test_the_saved_context_is_restored(file, form):
    portackpt.save(saved := model(0, shift=3.0, **form), file)
    report = portackpt.restore(twin := model(1, **form), file)
    assert_alike(twin[0].weight, saved[0].weight)
    assert "cls" in form or [each.path for each in report.differences] == ["0/weight/.context"]


def test_another_context_is_refused_through_a_state_dict(file):
    portackpt.save(model(0, shift=3.0), file)
    with pytest.raises(MismatchError, match=r"0.weight .*context .*differs.*the module itself"):
        portackpt.restore(model(1).state_dict(), file)


@pytest.mark.parametrize(
    ("target", "shown"),
    [
        (lambda: scaled(1, block=4), r"scale float32\[2, 1\].*scale float32\[1, 1\]"),
        (lambda: torch.ones(4, 4), r"Scaled float32\[4, 4\].*but float32\[4, 4\] in the target"),
    ],
)
def test_other_inner_tensors_are_a_mismatch(file, target, shown):
    portackpt.save({"w": scaled(0), "step": 1}, file)
    tree = {"w": target(), "step": 0}
    with pytest.raises(MismatchError, match=shown):
        portackpt.restore(tree, file)
    assert portackpt.restore(tree, file, strict=False).mismatched == ["w"]
    assert torch.equal(values_of(tree["w"]), values_of(target()))


def test_inner_tensors_that_are_tied_only_in_the_target_are_refused(file):
    portackpt.save([scaled(0), scaled(1)], file)
    with pytest.raises(MismatchError, match="tied in the target but differ"):
        portackpt.restore([own := scaled(2), own.detach()], file)


@pytest.mark.unjudged
def test_a_damaged_inner_tensor_changes_nothing(file):
    portackpt.save([torch.ones(2), saved := scaled(0)], file)
    data = bytearray(file.read_bytes())
    data[data.index(saved.codes.numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptError, match="1/codes"):
        portackpt.restore(target := [torch.zeros(2), scaled(1)], file)
    assert not target[0].any()


def run(seed, order, has_state):
    layers = nn.ModuleDict({name: model(seed + ord(name)) for name in order})
    optimizer = torch.optim.SGD(layers.parameters())
    for name in order if has_state else ():
        optimizer.state[layers[name][0].weight]["moment"] = scaled(seed - ord(name) + 200)
    return {"model": layers, "optimizer": optimizer}


def resumed_moments(file):
    portackpt.restore(twin := run(1, "ba", has_state=False), file)
    return [
        values_of(twin["optimizer"].state[twin["model"][n][0].weight]["moment"]).tolist()
        for n in "ab"
    ]


@pytest.mark.parametrize("saved_as", [lambda m: m, nn.Module.state_dict])
def test_optimizer_state_follows_its_parameter(file, saved_as):
    saved = run(0, "ab", has_state=True)
    portackpt.save({**saved, "model": saved_as(saved["model"])}, file)
    expected = [values_of(each["moment"]).tolist() for each in saved["optimizer"].state.values()]
    assert in_fresh_process(resumed_moments, file) == expected


def test_a_loaded_optimizer_is_bound_to_the_loaded_parameters(file):
    portackpt.save(saved := run(0, "ab", has_state=True), file)
    loaded = portackpt.load(file, trusted=TRUSTED)
    states = [t["optimizer"].state[t["model"]["b"][0].weight]["moment"] for t in (loaded, saved)]
    assert_alike(*states)


def test_an_attribute_gets_a_new_tensor(file):
    saved, twin = nn.Module(), nn.Module()
    saved.table, twin.table = scaled(0, shift=1.0), (held := scaled(1))
    portackpt.save(saved, file)
    portackpt.restore(twin, file)
    assert_alike(twin.table, saved.table)
    assert_alike(held, scaled(1))


@FORMS
def test_a_clone_shares_nothing(form):
    original = model(0, **form)
    weight = portackpt.clone(original)[0].weight
    assert_alike(weight, original[0].weight)
    weight.scale.zero_()
    weight.form.shift = 1.0
    assert_alike(original[0].weight, model(0, **form)[0].weight)


@FORMS
def test_a_move_takes_the_inner_tensors(accelerator, form):
    weight = (moved := model(0, **form))[0].weight
    portackpt.move(moved, accelerator)
    assert moved[0].weight is weight
    assert {str(each.device) for each in (weight, weight.codes, weight.scale)} == {accelerator}
    portackpt.move(moved, "cpu")
    assert_alike(weight, model(0, **form)[0].weight)


def test_a_target_on_the_meta_device_gets_memory(file):
    portackpt.save(saved := model(0), file)
    twin = portackpt.clone(model(1), "meta")
    portackpt.restore(twin, file, device="cpu")
    assert_alike(twin[0].weight, saved[0].weight)


def test_the_command_shows_compares_and_converts_inner_tensors(file, tmp_path):
    changed = Scaled(scaled(0).codes, scaled(1).scale, Layout(2))
    portackpt.save({"w": scaled(0)}, file)
    portackpt.save({"w": changed}, other := tmp_path / "other.h5")
    assert "codes" in run_python("-m", "portackpt", "inspect", file).stdout
    differences = run_python("-m", "portackpt", "diff", file, other, check=False).stdout
    assert "w/scale" in differences
    assert "w/codes" not in differences
