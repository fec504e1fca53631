"""What a newcomer tries first either works, or is answered with advice that works."""

import collections
import dataclasses
import enum
import re

import pytest
import torch
from support.training import Net, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, PortackptWarning, UntrustedError


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    mode: object = Mode.FAST


def test_classes_that_the_replaced_part_holds_need_no_trust(file):
    portackpt.save({"configs": [Config(0.5, Mode.SLOW)]}, file)
    target = {"configs": [Config()]}
    portackpt.restore(target, file)
    assert target == {"configs": [Config(0.5, Mode.SLOW)]}


@pytest.mark.parametrize(("saved", "own"), [(Config(mode=Config), Config()), (Config(), None)])
def test_other_classes_and_classes_as_callables_still_need_trust(file, saved, own):
    portackpt.save({"config": saved}, file)
    with pytest.raises(UntrustedError, match=r"pass trusted=\['.*Config'"):
        portackpt.restore({"config": own}, file)


def numbered(count, size=2):
    return [(torch.full((size,), float(n)), n) for n in range(count)]


@pytest.mark.parametrize("container", [list, collections.deque])
@pytest.mark.parametrize("at_root", [False, True])
@pytest.mark.parametrize(("saved", "own"), [(5, 2), (2, 5), (0, 1)])
def test_a_buffer_of_another_length_is_one_mismatch(file, container, at_root, saved, own):
    def tree(items):
        return items if at_root else {"replay": items}

    portackpt.save(tree(container(numbered(saved))), file)
    target = tree(items := container(numbered(own)))
    message = f"has {saved} items in the file but {own} in the target; empty it in the target first"
    with pytest.raises(MismatchError, match=f"h5: (replay|the root) {message}, .* saved items$"):
        portackpt.restore(target, file)
    items.clear()
    portackpt.restore(target, file)
    assert_same(target, tree(container(numbered(saved))))


def test_a_buffer_of_like_items_is_filled(file):
    portackpt.save(saved := {"replay": numbered(4)[2:]}, file)
    portackpt.restore(target := {"replay": numbered(2)}, file)
    assert_same(target, saved)


@pytest.mark.parametrize("saved", [numbered(2, size=3), [0.5] * 100])
def test_a_buffer_of_other_items_gets_the_same_advice(file, saved):
    portackpt.save({"replay": saved}, file)
    with pytest.raises(
        MismatchError, match="replay is filled item by item, so empty it in the target first"
    ):
        portackpt.restore({"replay": numbered(2)}, file)


def test_stale_items_are_not_left_in_silence(file):
    portackpt.save({"replay": [torch.ones(2)]}, file)
    with pytest.warns(PortackptWarning, match="keeps its length; empty it in the target first"):
        portackpt.restore({"replay": list(torch.zeros(3, 2))}, file, strict=False)


def test_nobody_is_told_to_empty_a_list_of_models(file):
    portackpt.save([Net(), Net()], file)
    with pytest.raises(MismatchError) as raised:
        portackpt.restore([Net()], file)
    assert "empty it" not in str(raised.value)


@pytest.mark.parametrize(
    ("wrap", "options", "call"),
    [
        (lambda m: trained(m), {}, "restore({'model': model}, f)"),
        (lambda m: trained(m), {"select": "model"}, "restore({'model': model}, f, select='model')"),
        (lambda m: {"net": m.state_dict(), "x": torch.ones(1)}, {}, "restore({'net': model}, f, s"),
        (lambda m: {"gan": nn.ModuleDict({"g": m})}, {}, "restore(model, f, select='gan/g', r"),
        (lambda m: [m], {}, "restore(model, f, select='0', rename={'0': ''})"),
    ],
)
def test_a_bare_model_is_given_the_call_that_works(file, wrap, options, call):
    saved, model = Net(), Net(seed=9)
    portackpt.save(wrap(saved), file)
    with pytest.raises(MismatchError, match=f"target has a/weight.*{re.escape(call)}") as raised:
        portackpt.restore(model, file, **options)
    advice = str(raised.value).rpartition("so call ")[2]
    eval(advice, {"restore": portackpt.restore, "model": model, "f": file})
    assert_same(weights(model), weights(saved))


def test_a_tree_is_told_that_the_file_has_a_bare_model(file):
    portackpt.save(Net(), file)
    with pytest.raises(MismatchError, match=re.escape("call restore(target['model'], f)")):
        portackpt.restore({"model": Net()}, file)


def test_a_reversed_rename_is_told_which_way_it_goes(file):
    portackpt.save({"old": Net()}, file)
    with pytest.raises(
        MismatchError, match=r"'new'.* `rename`.*keys of `rename` are paths in the file"
    ):
        portackpt.restore({"new": Net()}, file, rename={"new": "old"})


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("own", [torch.int64, torch.uint8, torch.bool])
def test_fractions_are_not_cut_off(file, saved, own):
    portackpt.save({"x": torch.full((2,), 1.5, dtype=saved)}, file)
    with pytest.raises(MismatchError, match=r"x is \w+\[2\] in the file but \w+\[2\]"):
        portackpt.restore({"x": torch.zeros(2, dtype=own)}, file)


def test_fractions_are_not_cut_off_behind_load_code(file):
    state = nn.BatchNorm1d(2).state_dict()
    state["num_batches_tracked"] = torch.tensor(1.5)
    portackpt.save(state, file)
    with pytest.raises(MismatchError, match=r"tracked is float32\[\] in the file but int64\[\]"):
        portackpt.restore(nn.BatchNorm1d(2), file)


@pytest.mark.parametrize("target", [nn.ReLU(), {"model": nn.ReLU(), "step": 0}])
def test_load_points_to_restore_when_it_is_given_a_target(file, target):
    portackpt.save(torch.ones(1), file)
    for arguments in ((target, file), (file, target)):
        with pytest.raises(TypeError, match=re.escape("restore(model, f)")):
            portackpt.load(*arguments)


@pytest.mark.parametrize("name", ["w.safetensors", "w.NPZ"])
def test_the_name_of_another_format_is_refused(tmp_path, name):
    with pytest.raises(portackpt.UnsupportedError, match=f"{name}: .* HDF5.*`portackpt convert`"):
        portackpt.save(torch.ones(1), tmp_path / name)
    with pytest.raises(portackpt.UnsupportedError, match=f"{name}: .* HDF5"):
        portackpt.save_async(torch.ones(1), tmp_path / name).result()


def test_the_error_for_untrusted_classes_names_no_argument_that_restore_lacks(file):
    portackpt.save({"config": Config()}, file)
    with pytest.raises(UntrustedError, match=r"\], or leave it out with `select`$"):
        portackpt.restore({"config": None}, file)


@pytest.mark.parametrize("name", ["optimizer", "scheduler", "scaler"])
def test_a_state_dict_in_the_target_that_is_only_a_copy_is_refused(file, name):
    run = trained()
    run["scheduler"] = torch.optim.lr_scheduler.StepLR(run["optimizer"], 2)
    run["scaler"] = torch.amp.GradScaler("cpu")
    tree = {key: run[key].state_dict() for key in ("model", name)}
    portackpt.save(tree, file)
    with pytest.raises(MismatchError, match=f"{name} is the state dict .*the object itself"):
        portackpt.restore(tree, file, strict=False)


def test_the_class_rng_is_refused_in_place_of_an_instance(file):
    with pytest.raises(portackpt.UnsupportedError, match=r"rng is the class RNG.*write RNG\(\)"):
        portackpt.save({"rng": portackpt.RNG}, file)
    portackpt.save({"rng": portackpt.RNG()}, file)
    with pytest.raises(MismatchError, match=r"rng is the class RNG, not an .*; write RNG\(\)$"):
        portackpt.restore({"rng": portackpt.RNG}, file)


def test_a_key_of_another_name_is_pointed_out(file):
    portackpt.save({"model_state_dict": (saved := Net(seed=1)).state_dict(), "step": 1}, file)
    target = {"model": Net(seed=2), "step": 0}
    with pytest.raises(MismatchError, match="root of the tree, which has model_state_dict, step"):
        portackpt.restore(target, file, select="model")
    with pytest.raises(MismatchError, match=r"`rename`.*the file also has model_state_dict"):
        portackpt.restore(target, file)
    portackpt.restore(target, file, rename={"model_state_dict": "model"})
    assert_same(target["model"].state_dict(), saved.state_dict())


def test_an_empty_file_is_called_so(file):
    portackpt.Writer(file).commit()
    with pytest.raises(MismatchError, match="the file has no state"):
        portackpt.restore(Net(), file)
