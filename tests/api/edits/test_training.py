"""Training itself judges an edit: the edited run has to go on as the unedited one does."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.fusing import CHANGES, Attention, outputs_of, run_of, train
from support.trees import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import portackpt
from portackpt import Concat, MismatchError, Resize, Transpose

OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "Adagrad": lambda p: torch.optim.Adagrad(p, 0.01, initial_accumulator_value=0.5),
    "Rprop": lambda p: torch.optim.Rprop(p, 0.003),
    "NAdam": lambda p: torch.optim.NAdam(p, 0.01),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.001, momentum=0.5, centered=True),
    "Adadelta": torch.optim.Adadelta,
}


def assert_goes_on_alike(old, new):
    train(old, range(3, 7))
    train(new, range(3, 7))
    torch.testing.assert_close(outputs_of(new["model"]), outputs_of(old["model"]))


@pytest.mark.parametrize("optimizer", ["Adam", "SGD", "NAdam"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_edited_run_goes_on_as_the_unedited_one(file, change, optimizer):
    before, after, edits = CHANGES[change]
    portackpt.save(old := train(run_of(before, 0, OPTIMIZERS[optimizer]), range(3)), file)
    report = portackpt.restore(new := run_of(after, 1, OPTIMIZERS[optimizer]), file, edits=edits)
    assert new["model"][1].calls == 3
    assert_goes_on_alike(old, new)
    weight = next(path for path in report.edited if path.startswith("model/1/"))
    assert report.edited[weight] == report.edited[f"optimizer/state/{weight}"]
    assert report.edited[weight][-1] in edits
    assert not any("/out/" in path for path in report.edited)


def as_torch_file(run, folder):
    torch.save({name: each.state_dict() for name, each in run.items()}, folder / "run.pt")
    return folder / "run.pt"


def as_dcp_folder(run, folder):
    dcp.save(
        dict(zip(run, get_state_dict(*run.values()), strict=True)), checkpoint_id=folder / "dcp"
    )
    return folder / "dcp"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("save", [as_torch_file, as_dcp_folder])
@pytest.mark.parametrize("change", CHANGES)
def test_named_state_in_other_formats_follows(tmp_path, change, save):
    before, after, edits = CHANGES[change]
    old = train(run_of(before, 0, is_named=save is as_torch_file), range(3))
    portackpt.restore(new := run_of(after, 1), save(old, tmp_path), edits=edits)
    assert_goes_on_alike(old, new)


def test_state_that_is_known_by_position_follows_only_where_positions_stay(tmp_path):
    file = as_torch_file(old := train(run_of("apart", 0), range(3)), tmp_path)
    fused = run_of("fused", 1)
    with pytest.raises(
        MismatchError, match=r"optimizer cannot follow Concat.*exclude=\['optimizer"
    ):
        portackpt.restore(fused, file, edits=CHANGES["fuse"][2])
    portackpt.restore(fused, file, edits=CHANGES["fuse"][2], exclude=["optimizer"])
    torch.testing.assert_close(outputs_of(fused["model"]), outputs_of(old["model"]))
    with pytest.warns(portackpt.PortackptWarning, match="by position"):
        portackpt.restore(new := run_of("turned", 1), file, edits=CHANGES["transpose"][2])
    assert_goes_on_alike(old, new)


@pytest.mark.parametrize("change", ["fuse", "transpose", "fuse and transpose"])
@pytest.mark.parametrize("name", ["edited.h5", "edited.pt"])
def test_convert_makes_a_run_that_needs_no_edits(file, tmp_path, change, name):
    before, after, edits = CHANGES[change]
    portackpt.save(old := train(run_of(before, 0, is_named=True), range(3)), file)
    portackpt.convert(file, tmp_path / name, edits=edits)
    portackpt.restore(new := run_of(after, 1), tmp_path / name)
    assert_goes_on_alike(old, new)
    if name == "edited.h5":
        with pytest.raises(portackpt.UnsupportedError, match="edited"):
            portackpt.load(tmp_path / name, trusted=Attention)


def test_edits_come_before_rename_select_and_exclude(file):
    before, after, edits = CHANGES["fuse"]
    portackpt.save(old := train(run_of(before, 0), range(3)), file)
    new = run_of(after, 1)
    moved = {"net": new["model"], "optimizer": new["optimizer"]}
    report = portackpt.restore(moved, file, edits=edits, rename={"model": "net"})
    assert report.edited["net/0/qkv/bias"] == report.edited["optimizer/state/net/0/qkv/bias"]
    part, fresh = run_of(after, 2), run_of(after, 2)["model"]
    portackpt.restore(part, file, edits=edits, select="model/*/qkv", exclude="model/1")
    assert_same(part["model"][0].qkv.state_dict(), new["model"][0].qkv.state_dict())
    assert_same(part["model"][1].state_dict(), fresh[1].state_dict())
    assert_goes_on_alike(old, new)


def tied(rows, columns, seed, optimizer):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(rows, columns), nn.Linear(columns, rows))
    model[1].weight = model[0].weight
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](model.parameters())}


def step(run, rows=5):
    tokens = torch.arange(rows)
    nn.functional.cross_entropy(run["model"](tokens)[:, :rows], tokens.roll(1)).backward()
    run["optimizer"].step()
    run["optimizer"].zero_grad()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("shape", [(8, 4), (3, 4), (8, 6), (3, 6), (5, 4)], ids=str)
def test_new_elements_keep_their_values_and_get_fresh_state(file, optimizer, shape):
    step(old := tied(5, 4, 0, optimizer))
    portackpt.save(old, file)
    new, fresh = tied(*shape, 1, optimizer), tied(*shape, 1, optimizer)
    portackpt.restore(new, file, edits=[Resize(["model/0", "model/1/bias"])])
    assert new["model"][1].weight is new["model"][0].weight
    for each in fresh["model"].parameters():  # a step without a gradient only creates the state
        each.grad = torch.zeros_like(each)
    fresh["optimizer"].step()
    for saved, own, blank in zip(
        *(r["model"].parameters() for r in (old, new, fresh)), strict=True
    ):
        box = tuple(slice(min(pair)) for pair in zip(saved.shape, own.shape, strict=True))
        runs = zip((old, new, fresh), (saved, own, blank), strict=True)
        saved, own, blank = ({"weight": p.detach(), **r["optimizer"].state[p]} for r, p in runs)
        for name, value in saved.items():
            expected = blank[name].clone() if value.dim() else value
            expected[box[: value.dim()]] = value[box[: value.dim()]]
            assert_same(own[name], expected)
    step(new, 3)


@pytest.mark.parametrize(
    "own", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16], ids=str)
def test_neither_side_is_rounded_on_the_way(file, saved, own):
    portackpt.save({"w": (old := torch.randn(3, 4).to(saved))}, file)
    expected = (new := torch.randn(5, 4, dtype=own)).clone()
    expected[:3] = old
    portackpt.restore({"w": new}, file, edits=Resize("w"))
    assert_same(new, expected)


def test_factored_state_is_a_mismatch_until_it_is_excluded(file):
    before, after, edits = CHANGES["transpose"]
    portackpt.save(old := train(run_of(before, 0, torch.optim.Adafactor), range(3)), file)
    new = run_of(after, 1, torch.optim.Adafactor)
    untouched = copy.deepcopy(new["model"].state_dict())
    problem = "optimizer/state/model/0/q/weight cannot follow Transpose.*row_var is neither"
    for strict in (True, False):
        with pytest.raises(MismatchError, match=problem) as raised:
            portackpt.restore(new, file, edits=edits, strict=strict)
    assert_same(new["model"].state_dict(), untouched)
    portackpt.restore(new["model"], file, edits=edits, rename={"model": ""}, select="model")
    exclude = eval(str(raised.value).partition("exclude=")[2].partition("]")[0] + "]")
    portackpt.restore(new, file, edits=edits, exclude=exclude)
    torch.testing.assert_close(outputs_of(new["model"]), outputs_of(old["model"]))
    assert new["model"][0].q.weight not in new["optimizer"].state
    assert new["model"][0].q.bias in new["optimizer"].state


def with_another_step(run):
    run["optimizer"].state[run["model"][0].k.weight]["step"] += 1


def without_state(run):
    del run["optimizer"].state[run["model"][0].k.weight]


def in_another_group(run):
    moved = run["optimizer"].param_groups[0]["params"].pop(2)
    run["optimizer"].add_param_group({"params": [moved]})


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (with_another_step, "step differs between"),
        (without_state, "have state that others lack"),
        (in_another_group, "not all in one group"),
    ],
)
def test_what_is_joined_has_to_agree(file, spoil, problem):
    spoil(old := train(run_of("apart", 0), range(3)))
    portackpt.save(old, file)
    with pytest.raises(MismatchError, match=f"model/0/q/weight cannot follow Concat.*{problem}"):
        portackpt.restore(run_of("fused", 1), file, edits=CHANGES["fuse"][2])
    portackpt.restore({"model": run_of("fused", 1)["model"]}, file, edits=CHANGES["fuse"][2])


def test_state_of_an_unknown_start_cannot_grow(file):
    step(old := tied(5, 4, 0, "SGD"))
    old["optimizer"].state[old["model"][0].weight]["master"] = old["model"][0].weight.detach() + 0
    portackpt.save(old, file)
    with pytest.raises(MismatchError, match="which value master has in a fresh optimizer"):
        portackpt.restore(tied(8, 4, 1, "SGD"), file, edits=[Resize("model")])


def test_one_vector_over_all_parameters_cannot_follow(file):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        return {"model": model, "optimizer": torch.optim.LBFGS(model.parameters())}

    def closure():
        (loss := old["model"](torch.ones(3)).square().sum()).backward()
        return loss

    (old := build())["optimizer"].step(closure)
    portackpt.save(old, file)
    with pytest.raises(MismatchError, match="optimizer cannot follow Transpose"):
        portackpt.restore(build(), file, edits=[Transpose("model/1")])


def test_parts_that_are_tied_stay_tied(file):
    def build(layout, seed):
        model = run_of(layout, seed)["model"]
        for name, layer in model[0].named_children():
            getattr(model[1], name).weight = layer.weight
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}

    portackpt.save(old := train(build("apart", 0), range(3)), file)
    edit = Concat([f"model/*/{name}" for name in "qkv"], "model/*/qkv")
    portackpt.restore(new := build("fused", 1), file, edits=[edit])
    assert_goes_on_alike(old, new)


def test_edits_reach_a_target_on_an_accelerator(file, accelerator):
    step(old := tied(5, 4, 0, "Adam"))
    portackpt.save(old, file)
    expected, edits = tied(8, 4, 1, "Adam"), [Resize("model")]
    portackpt.restore(expected, file, edits=edits)
    there, moved = tied(8, 4, 1, "Adam"), tied(8, 4, 1, "Adam")
    portackpt.move(there, accelerator)
    portackpt.restore(there, file, edits=edits)
    portackpt.restore(moved, file, edits=edits, device=accelerator)
    for run in there, moved:
        weight, wanted = run["model"][1].weight, expected["model"][1].weight
        assert weight.device.type == torch.device(accelerator).type
        assert torch.equal(weight.cpu(), wanted)
        moment = run["optimizer"].state[weight]["exp_avg"]
        assert torch.equal(moment.cpu(), expected["optimizer"].state[wanted]["exp_avg"])
