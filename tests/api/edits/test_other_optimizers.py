"""State that looks as if it could follow an edit, and files that do not say whose it is."""

import copy

import pytest
import torch
from support.fusing import CHANGES, outputs_of, run_of, train
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import Concat, MismatchError, Resize, Split, Transpose


def pair(seed=0, rows=4, order="ab"):
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(4, rows) for name in order})
    return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters())}


def stepped(run):
    sum(each(torch.randn(3, 4)).square().sum() for each in run["model"].values()).backward()
    run["optimizer"].step()
    return run


def moment(run, name):
    return run["optimizer"].state[run["model"][name].weight]["exp_avg"]


def state_dicts(run):
    return {name: each.state_dict() for name, each in run.items()}


def test_names_that_fit_an_average_too_follow_the_model_that_is_trained(tmp_path):
    old = stepped(pair())
    torch.save(
        {"ema": copy.deepcopy(old["model"]).state_dict(), **state_dicts(old)},
        file := tmp_path / "a.pt",
    )
    options = {"edits": [Transpose("model/a")], "exclude": "ema"}
    portackpt.restore(new := pair(1, order="ba"), file, **options)
    assert_same(
        [moment(new, "a"), moment(new, "b")], [moment(old, "a").T.contiguous(), moment(old, "b")]
    )
    swap = {"model/a": "model/b", "model/b": "model/a"}
    with pytest.raises(MismatchError, match="`exclude` the model that the optimizer does not"):
        portackpt.convert(file, tmp_path / "b.pt", rename=swap)
    portackpt.convert(file, tmp_path / "b.pt", rename=swap, exclude="ema")
    portackpt.restore(new, tmp_path / "b.pt")
    assert_same(moment(new, "a"), moment(old, "b"))


def test_the_names_of_swapped_layers_are_swapped_in_a_torch_file(file, tmp_path):
    portackpt.save(old := stepped(pair()), file)
    portackpt.convert(file, tmp_path / "b.pt", rename={"model/a": "model/b", "model/b": "model/a"})
    portackpt.restore(new := pair(1), tmp_path / "b.pt")
    assert_same(moment(new, "a"), moment(old, "b"))


@pytest.mark.parametrize("name", ["out.h5", "out.pt"])
@pytest.mark.parametrize("exclude", [["model/a"], ["model/a", "optimizer/state/model/a"]])
def test_an_optimizer_loses_the_layer_that_its_model_loses(file, tmp_path, name, exclude):
    portackpt.save(old := stepped(pair()), file)
    portackpt.convert(file, tmp_path / name, exclude=exclude)
    portackpt.restore(new := pair(1, order="b"), tmp_path / name)
    assert_same(moment(new, "b"), moment(old, "b"))
    assert moment(old, "a").numpy().tobytes() not in (tmp_path / name).read_bytes()


def test_the_rest_of_an_optimizer_is_usable_without_one_layers_state(file, tmp_path):
    portackpt.save(old := stepped(pair()), file)
    portackpt.convert(file, out := tmp_path / "out.h5", exclude="optimizer/state/model/a")
    portackpt.restore(new := pair(1), out)
    assert_same(moment(new, "b"), moment(old, "b"))
    assert new["model"]["a"].weight not in new["optimizer"].state
    with pytest.raises(MismatchError, match="can only be converted whole"):
        portackpt.convert(file, out, exclude="**/exp_avg")


@pytest.mark.parametrize(
    "options", [{}, {"select": "optimizer/state"}, {"subtree": "optimizer/state"}]
)
def test_factored_state_by_position_is_refused_too(tmp_path, options):
    old = train(run_of("apart", 0, torch.optim.Adafactor), range(1))
    torch.save(state_dicts(old), file := tmp_path / "a.pt")
    with pytest.raises(MismatchError, match="optimizer cannot follow Transpose"):
        portackpt.convert(file, tmp_path / "b.pt", edits=Transpose("model/0/k/weight"), **options)


@pytest.mark.filterwarnings("ignore:.*matched by position")
def test_positions_say_nothing_without_the_model(tmp_path):
    torch.save(state_dicts(train(run_of("apart", 0), range(1))), file := tmp_path / "a.pt")
    with pytest.raises(MismatchError, match="optimizer cannot follow Transpose"):
        portackpt.restore(
            {"optimizer": run_of("apart", 1)["optimizer"]}, file, edits=Transpose("model/0/q")
        )


def test_a_preconditioner_of_a_square_weight_is_not_taken_for_a_moment(file):
    for parameter, state in (old := stepped(pair()))["optimizer"].state.items():
        state["left"] = torch.eye(len(parameter))
    portackpt.save(old, file)
    with pytest.raises(MismatchError, match="left is neither"):
        portackpt.restore(pair(1), file, edits=Transpose("model/a"))


class FromWeights(torch.optim.SGD):
    """It might start its momentum anywhere."""


def test_another_librarys_momentum_is_not_assumed_to_start_at_zero(file):
    def build(rows):
        model = pair(0, rows)["model"]
        return {"model": model, "optimizer": FromWeights(model.parameters(), momentum=0.9)}

    portackpt.save(stepped(build(4)), file)
    with pytest.raises(MismatchError, match="which value momentum_buffer has"):
        portackpt.restore(build(6), file, edits=Resize("model"))


@pytest.mark.parametrize("rows", [4, 6])
def test_a_tie_that_the_target_lacks_does_not_mix_their_new_rows(file, rows):
    old = pair()["model"]
    old["b"].weight = old["a"].weight
    portackpt.save(old, file)
    new = nn.ModuleDict({"a": nn.Linear(4, rows), "b": nn.Linear(4, 6)})
    with pytest.raises(MismatchError, match="are tied in the file, but differ in the target"):
        portackpt.restore(new, file, edits=Resize(""))


def test_a_part_that_is_tied_to_another_layer_keeps_the_state_from_following(file):
    old = pair(order="abc")["model"]
    old["c"].weight = old["a"].weight
    portackpt.save(stepped({"model": old, "optimizer": torch.optim.Adam(old.parameters())}), file)
    with pytest.raises(MismatchError, match="tied to one that the edit does not name"):
        portackpt.convert(file, f"{file}.pt", edits=Concat(["model/a", "model/b"], "model/ab"))


def test_the_exclude_after_a_chain_of_edits_names_the_last_paths(file):
    portackpt.save(old := train(run_of("fused, turned", 0, torch.optim.Adafactor), [0]), file)
    new, edits = run_of("apart", 1, torch.optim.Adafactor), CHANGES["transpose and split"][2]
    with pytest.raises(MismatchError) as raised:
        portackpt.restore(new, file, edits=edits)
    exclude = eval(str(raised.value).partition("exclude=")[2].partition("]")[0] + "]")
    portackpt.restore(new, file, edits=edits, exclude=exclude)
    torch.testing.assert_close(outputs_of(new["model"]), outputs_of(old["model"]))


def test_a_state_dict_with_a_wrappers_prefix_is_resized(file):
    old, new = pair()["model"], pair(1, 6)["model"]
    portackpt.save({f"module.{key}": each for key, each in old.state_dict().items()}, file)
    portackpt.restore(new, file, edits=Resize("module"))
    assert torch.equal(new["b"].weight[:4], old["b"].weight)


@pytest.mark.parametrize("options", [{"sizes": [3.0, 3.0]}, {"sizes": 3}, {"dim": "0"}])
def test_sizes_and_dimensions_are_integers(options):
    with pytest.raises(TypeError, match="needs an integer"):
        Split("a", ["b", "c"], **options)


@pytest.mark.filterwarnings("ignore:.*by position")
def test_the_state_of_master_copies_outside_the_tree_cannot_follow(file):
    def build():
        (master := torch.ones(4, 4, requires_grad=True)).grad = torch.randn(4, 4)
        return {"model": nn.Linear(4, 4), "optimizer": torch.optim.Adam([master])}

    (old := build())["optimizer"].step()
    portackpt.save(old, file)
    with pytest.raises(MismatchError, match="optimizer cannot follow Transpose"):
        portackpt.restore(build(), file, edits=Transpose("model"))


def test_an_optimizers_attribute_can_be_excluded(file, tmp_path):
    old = stepped(pair())
    old["optimizer"].history = torch.randn(2000)
    portackpt.save(old, file)
    portackpt.convert(file, out := tmp_path / "out.h5", exclude="optimizer/history")
    history = old["optimizer"].history.numpy().tobytes()
    assert (history in file.read_bytes(), history in out.read_bytes()) == (True, False)
    portackpt.restore(new := pair(1), out)
    assert_same(moment(new, "a"), moment(old, "a"))
    assert not hasattr(new["optimizer"], "history")
