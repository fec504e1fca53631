import datetime
import functools
import random
import threading

import numpy as np
import pytest
import torch
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, UnsupportedError


def saved_paths(tree, file, exclude):
    portackpt.save(tree, file, exclude=exclude)
    with portackpt.open(file) as checkpoint:
        return checkpoint.paths()


def layers():
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in ("layer1", "layer10")})


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        ("model/layer1", ["layer10/weight", "layer10/bias"]),
        (["model/layer1", "model/layer1/bias"], ["layer10/weight", "layer10/bias"]),
        ("**/bias", ["layer1/weight", "layer10/weight"]),
        (iter(["model/*/weight", "/model.layer10.bias"]), ["layer1/bias"]),
    ],
)
def test_exclude_takes_whole_components_and_globs(file, exclude, left):
    assert saved_paths({"model": layers()}, file, exclude) == [f"model/{path}" for path in left]


def test_the_dots_of_a_flat_state_dict_are_boundaries(file):
    assert saved_paths(layers().state_dict(), file, "layer1") == ["layer10.weight", "layer10.bias"]


def test_a_glob_leaves_the_formats_own_names_alone(file):
    state = layers().state_dict()
    portackpt.save({"state": state, "step": 1}, file, exclude="state/*")
    assert portackpt.load(file)["state"]._metadata == state._metadata


def test_an_entry_that_matches_nothing_is_an_error(file):
    with pytest.raises(MismatchError, match=r"nothing matches 'modle' \(did you mean model\?\)"):
        portackpt.save({"model": layers()}, file, exclude="modle")
    assert not file.exists()


def test_the_whole_tree_cannot_be_excluded(file):
    with pytest.raises(MismatchError, match="leaves out the whole tree"):
        portackpt.save({"step": 1}, file, exclude="**")


def test_the_other_items_of_a_list_keep_their_places(file):
    portackpt.save(["a", threading.Lock(), "c"], file, exclude="1")
    assert portackpt.load(file) == ["a", None, "c"]


def test_one_path_of_a_tie_cannot_be_excluded_alone(file):
    model = layers()
    model.layer10.weight = model.layer1.weight
    with pytest.raises(MismatchError, match=r"layer1/weight but not layer10/weight.*or neither"):
        portackpt.save(model, file, exclude="layer1")
    assert saved_paths(model, file, "*/weight") == ["layer1/bias", "layer10/bias"]


def test_an_optimizer_does_not_bring_excluded_weights_back_in(file):
    model = layers()
    tree = {"optimizer": torch.optim.SGD(model.parameters()), "model": model}
    portackpt.save(tree, file, exclude="model/layer1")
    assert model.layer1.weight.detach().numpy().tobytes() not in file.read_bytes()
    with pytest.raises(UnsupportedError, match=r"excluded.*`restore`"):
        portackpt.load(file)
    assert list(portackpt.load(file, rebuild=False)["model"]) == ["layer10.weight", "layer10.bias"]


def test_a_module_without_one_of_its_parameters_is_not_rebuilt(file):
    portackpt.save(layers(), file, exclude="layer1/bias")
    with pytest.raises(UnsupportedError, match="layer1: it is a module whose 'bias' was excluded"):
        portackpt.load(file)


def test_a_module_is_rebuilt_without_an_excluded_attribute(file):
    model = nn.Linear(2, 2)
    model.lock, model.cache = threading.Lock(), torch.ones(2)
    portackpt.save({"model": model}, file, exclude=["model/lock", "model/cache"])
    del model.lock, model.cache
    assert_same(portackpt.load(file)["model"], model)


def test_an_optimizer_whose_state_is_excluded_starts_afresh(file):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    portackpt.save({"model": model, "optimizer": optimizer}, file, exclude="optimizer/state")
    assert_same(
        portackpt.load(file)["optimizer"].state_dict(),
        torch.optim.Adam(model.parameters(), lr=0.5).state_dict(),
    )


NOON = datetime.datetime(2020, 1, 2, 12, tzinfo=datetime.timezone.utc)


@pytest.mark.parametrize(
    ("value", "part"),
    [
        (NOON, "year"),
        (NOON, "hour"),
        (NOON, "tzinfo/offset/days"),
        (range(3), "step"),
        (np.array(["a"]), "data"),
        (torch.Size([1, 2]), "0"),
        (torch.Generator(), "state"),
        (random.Random(), "words"),
        (portackpt.RNG(), "python/words"),
        (functools.partial(torch.softmax, dim=0), "keywords"),
        (nn.ReLU().forward, "owner"),
    ],
)
def test_a_part_of_a_value_cannot_be_excluded_alone(file, value, part):
    tree = {"value": value, "n": 1}
    with pytest.raises(MismatchError, match=f"value/{part}, without which value could not be"):
        portackpt.save(tree, file, exclude=f"value/{part}")
    assert not file.exists()
    portackpt.save(tree, file, exclude="value")
    assert portackpt.load(file) == {"n": 1}


@pytest.mark.parametrize("resume", ["load", "restore"])
@pytest.mark.parametrize("stream", ["python", "numpy", "torch", "devices"])
def test_an_excluded_random_stream_goes_on_as_it_is(file, stream, resume):
    def draw():
        return {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(1).item()}

    portackpt.save({"rng": portackpt.RNG()}, file, exclude=f"rng/{stream}")
    first = draw()
    if resume == "load":
        portackpt.load(file)["rng"].apply()
    else:
        portackpt.restore({"rng": portackpt.RNG()}, file)
    assert {name for name, value in draw().items() if value == first[name]} == set(first) - {stream}


def test_a_part_of_a_value_in_an_attribute_cannot_be_excluded_alone(file):
    model = nn.ReLU()
    model.made = NOON
    with pytest.raises(MismatchError, match="made/year, without which made could not be loaded"):
        portackpt.save(model, file, exclude="**/year")


def test_a_partial_may_lack_a_keyword_but_not_its_function(file):
    portackpt.save({"f": functools.partial(torch.softmax, dim=0)}, file, exclude="f/keywords/dim")
    assert portackpt.load(file)["f"].keywords == {}
    with pytest.raises(UnsupportedError, match=r"f/function is a lambda.*exclude=\['f'\]"):
        portackpt.save({"f": functools.partial(lambda: 0)}, file)
