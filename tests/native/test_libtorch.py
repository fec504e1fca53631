import copy

import pytest
import torch
from native import samples
from native.builds import ROOT, build, run
from native.runs import Net, make_run, save_a_divided_run, saved_by_two_ranks
from support import judge
from support.ranks import on_ranks
from torch.testing import assert_close

import portackpt


@pytest.fixture(scope="module")
def programs(installed):
    prefixes = f"{installed};{torch.utils.cmake_prefix_path}"
    source, folder = ROOT / "tests/native/libtorch", ROOT / "build/libtorch"
    targets = ["trainer", "parts", "resume"]
    return build(source, folder, targets=targets, CMAKE_PREFIX_PATH=prefixes)


@pytest.fixture
def result(tmp_path):
    return tmp_path / "result.h5"


def train(tree, steps):
    for _ in range(steps):
        tree["optimizer"].zero_grad()
        (tree["model"](tree["x"]) - tree["x"]).square().mean().backward()
        tree["optimizer"].step()
    return tree


def assert_same_run(actual, expected):
    assert_close(actual["model"].state_dict(), expected["model"].state_dict())
    states = [tree["optimizer"].state_dict()["state"] for tree in (actual, expected)]
    assert_close(*states, atol=1e-6, rtol=1e-4)


def test_the_example_takes_over_from_python_and_hands_back(programs, file, result):
    def fresh():
        model = samples.example.make_model()
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0}

    samples.example.main(file, steps=10)
    run(programs / "examples/resume", file, result, 10)
    judge.judge(result)
    resumed = {**fresh(), "points": torch.zeros(300, 2), "labels": torch.zeros(300).long()}
    portackpt.restore(resumed, result)
    assert resumed["step"] == 20
    samples.example.train(resumed["model"], resumed["optimizer"], 10)

    samples.example.main(file, steps=30)
    assert_same_run(resumed, portackpt.load(file))


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {"weight_decay": 0.2}),
    ],
)
@pytest.mark.parametrize("steps_before", [0, 5])
def test_training_goes_from_python_to_libtorch_and_back(
    programs, file, result, algorithm, options, steps_before
):
    tree = train(make_run(algorithm, **options), steps_before)
    portackpt.save(tree, file)
    run(programs / "trainer", algorithm, file, result, 5)
    judge.judge(result)
    resumed = make_run(algorithm, lr=7)
    portackpt.restore({name: resumed[name] for name in ("model", "optimizer")}, result)
    resumed["x"] = tree["x"]
    assert_same_run(train(resumed, 5), train(tree, 10))


def test_state_that_is_stored_under_a_path_outside_the_model_is_found(programs, file, result):
    tree = train(make_run(), 2)
    portackpt.save({"first": tree["model"].a, **tree}, file)
    run(programs / "trainer", "Adam", file, result, 3)
    resumed = make_run()
    portackpt.restore({name: resumed[name] for name in ("model", "optimizer")}, result)
    assert_same_run(resumed, train(tree, 3))


def test_python_loads_a_libtorch_file_as_state_dicts(programs, file, result):
    tree = train(make_run(), 2)
    portackpt.save(tree, file)
    run(programs / "trainer", "Adam", file, result, 0)
    loaded = portackpt.load(result)
    assert_close(loaded["model"], tree["model"].state_dict(), atol=0, rtol=0)
    assert loaded["model"]["tied"].data_ptr() == loaded["model"]["b.weight"].data_ptr()
    moments = tree["optimizer"].state[tree["model"].tied]
    assert_close(loaded["optimizer"]["state"][0], moments, atol=0, rtol=0)


def test_a_flat_state_dict_of_another_dtype_and_plain_attributes_load(programs, file, result):
    tree = train(make_run(), 2)
    expected = copy.deepcopy(tree["model"].state_dict())
    tree["model"].wiring = torch.arange(3)
    for model in (tree["model"], tree["model"].double().state_dict()):
        portackpt.save({**tree, "model": model}, file)
        run(programs / "trainer", "Adam", file, result, 0)
        assert_close(portackpt.load(result)["model"], expected, atol=0, rtol=0)


def test_training_goes_on_on_a_gpu(programs, file, result, cuda):
    tree = train(make_run(), 2)
    portackpt.save(tree, file)
    run(programs / "trainer", "Adam", file, result, 2, cuda)
    model = portackpt.load(result)["model"]
    assert model["tied"].device == torch.device(cuda)
    assert_close(model, train(tree, 2)["model"].state_dict(), check_device=False)


def test_a_model_and_a_box_load_from_each_layout(programs, tmp_path, result):
    tree, places = samples.in_each_layout(tmp_path)
    expected = {"model": tree["model"], "box": tree["model"]["weight"][15:25, 5:35]}
    for place in places:
        run(programs / "parts", place, result, 15, 5, 10, 30)
        loaded = portackpt.load(result)
        assert_close(loaded, expected, atol=0, rtol=0)
        for box in ((45, 0, 10, 1), (0, 0, 2**40, 1), (0, 0, -1, 1)):
            assert "was read as a box" in run(programs / "parts", place, result, *box, status=1)


def test_a_model_and_a_box_load_from_what_two_ranks_saved(programs, tmp_path, result):
    state = saved_by_two_ranks(tmp_path / "ranks")
    run(programs / "parts", tmp_path / "ranks", result, 15, 5, 10, 30)
    expected = {"model": state, "box": state["weight"][15:25, 5:35]}
    assert_close(portackpt.load(result), expected, atol=0, rtol=0)


@pytest.mark.parametrize("layout", ["fsdp", "zero", "pipeline"])
def test_training_goes_on_from_what_two_ranks_saved(programs, file, result, tmp_path, layout):
    portackpt.save(tree := train(make_run(), 3), file)
    on_ranks(2, save_a_divided_run, layout, file, tmp_path / "ranks")
    run(programs / "trainer", "Adam", tmp_path / "ranks", result, 4)
    resumed = make_run()
    portackpt.restore({name: resumed[name] for name in ("model", "optimizer")}, result)
    assert_same_run(resumed, train(tree, 4))


def test_without_strict_what_only_one_side_has_is_left_alone(programs, file, result):
    tree = make_run()
    tree["model"].register_buffer("extra", torch.ones(1))
    del tree["model"].norm.running_mean
    portackpt.save(tree, file)
    run(programs / "trainer", "Adam", file, result, 0, "cpu", "lenient")
    assert_close(portackpt.load(result)["model"]["a.weight"], tree["model"].a.weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("a.weight"), "there is no model/a/weight"),
        (lambda state: state.update({"a.weight": 1}), "model/a/weight is of type int"),
        (lambda state: state.update({"a.weight": torch.ones(5, 4)}), "float32[5, 4] in the file"),
        (lambda state: state.update(extra=torch.ones(1)), "model/extra is in the file but not"),
        (lambda state: state.update(tied=torch.ones(4, 4)), "tied in the target but differ"),
        (lambda state: None, "the data of model/a.weight fails its checksum"),
    ],
)
def test_a_model_that_does_not_fit_is_named_and_left_unchanged(
    programs, file, result, change, message
):
    state = Net().state_dict()
    change(state)
    portackpt.save({"model": state}, file)
    if "checksum" in message:
        samples.damage(file, state["a.weight"])
    assert message in run(programs / "trainer", "Adam", file, result, 0, status=1)
    loaded = portackpt.load(result)
    assert_close(loaded["after"], loaded["before"], atol=0, rtol=0)


def test_an_optimizer_that_does_not_fit_is_named(programs, file, result):
    def refusal(tree):
        portackpt.save(tree, file)
        return run(programs / "trainer", "Adam", file, result, 0, status=1)

    assert "torch.optim.RAdam in the file but a torch.optim.Adam" in refusal(make_run("RAdam"))
    assert "param_groups/0/maximize is true" in refusal(make_run(maximize=True))
    decoupled = make_run(weight_decay=0.1, decoupled_weight_decay=True)
    assert "decoupled_weight_decay is true" in refusal(decoupled)
    tree = make_run()
    assert "its state_dict()" in refusal({**tree, "optimizer": tree["optimizer"].state_dict()})
    tree["optimizer"].param_groups.reverse()
    assert "is a member of optimizer/param_groups/0 only in the target" in refusal(tree)
    tree["optimizer"].param_groups.pop()
    assert "1 groups in the file but 2 in the target" in refusal(tree)
