import contextlib
import doctest
import itertools
import random
import tempfile

import numpy as np
import pytest
import torch
from torch import nn

import portackpt
from portackpt.testing import assert_resumes

pytestmark = pytest.mark.unjudged


def build():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
    model.register_forward_hook(lambda *_: None)  # its id comes from a counter of the process
    optimizer = torch.optim.Adafactor(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": portackpt.RNG()}


def step(run, scale=1.0):
    run["optimizer"].zero_grad()
    loss = run["model"](scale * torch.ones(8, 4)).square().mean()
    loss.backward()
    run["optimizer"].step()
    run["schedule"].step()
    return loss


def test_a_run_whose_state_is_all_in_the_tree_passes_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stepped = []
    portackpt.testing.assert_resumes(build, lambda run: stepped.append(id(run)) or step(run), 2)
    assert [len(list(same)) for _, same in itertools.groupby(stepped)] == [4, 2]
    assert not list(tmp_path.glob("portackpt*"))


def test_the_example_in_the_docstring_runs():
    [example] = doctest.DocTestFinder().find(assert_resumes)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_a_counter_in_a_closure_is_found_and_the_first_paths_are_named():
    counters = []

    def counted():
        counters.append(itertools.count(1))
        return build()

    with pytest.raises(AssertionError, match=r"(?s)in step 1 .*model/0/weight.*and \d+ more"):
        assert_resumes(counted, lambda run: step(run, next(counters[-1])))


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_a_global_stream_is_found_though_both_builds_are_seeded_alike(draw):
    def seeded(**more):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return {"total": 0.0, **more}

    def add(run):
        run["total"] += draw()

    with pytest.raises(AssertionError, match=r"(?s)total: .*RNG\(\)"):
        assert_resumes(seeded, add)
    assert_resumes(lambda: seeded(rng=portackpt.RNG()), add)


def test_each_result_is_compared_as_it_was_when_its_step_returned():
    results, metrics = iter([0, 0, 0, 1, 2, 3, 1, 9, 3]), {}

    def report(run):
        run["step"] += 1
        metrics["loss"] = next(results)
        return metrics

    with pytest.raises(AssertionError, match=r"(?s)in step 2 .*step\(\)/loss: 2 -> 9"):
        assert_resumes(lambda: {"step": 0}, report)


def test_an_attribute_that_no_state_dict_has_is_compared():
    def stamp(run):
        run["model"].note = next(notes)
        step(run)

    notes = map(str, itertools.count())
    with pytest.raises(AssertionError, match="changed  model/note"):
        assert_resumes(build, stamp)


@pytest.mark.parametrize("other", [[1], [2]])
def test_an_attribute_that_is_another_object_counts_only_by_its_value(other):
    def pointing():
        run = {**build(), "first": [1], "second": list(other)}
        names[id(run)] = "second" if names else "first"
        return run

    def point(run):
        run["model"].sizes = run[names[id(run)]]
        step(run)

    names, differs = {}, pytest.raises(AssertionError, match="model/sizes/0: 1 -> 2")
    with contextlib.nullcontext() if other == [1] else differs:
        assert_resumes(pointing, point)


def test_a_nan_equals_itself():
    assert_resumes(build, lambda run: step(run, torch.nan))


def test_a_check_that_would_prove_nothing_fails():
    shared = build()
    with pytest.raises(AssertionError, match="same object at model/0/weight"):
        assert_resumes(lambda: dict(shared), step)
    with pytest.raises(AssertionError, match="changed nothing"):
        assert_resumes(build, lambda run: 1)
    with pytest.raises(ValueError, match="at least 1"):
        assert_resumes(build, step, steps=0)


def test_builds_may_share_what_does_not_change():
    data = torch.randn(8, 4)
    assert_resumes(lambda: {**build(), "data": data}, step)


def test_a_refusal_passes_through():
    sizes = itertools.count(1)
    with pytest.raises(portackpt.MismatchError):
        assert_resumes(lambda: {"x": torch.zeros(next(sizes))}, lambda run: run["x"].add_(1))
