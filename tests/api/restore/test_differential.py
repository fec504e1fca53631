"""Generated runs. `python -m support.differential --seed N` reduces one that fails."""

import pytest
import torch
from support.differential import cases, judge, optimizers

import portackpt

pytestmark = pytest.mark.unjudged

# The later seeds each have one way in which a restore can write memory that it was not given.
SEEDS = [*range(100), 125, 459, 585, 604, 719, 895, 1100, 2533, 2537, 5042, 5093]


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, torch's threads make such small steps many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_twin_gets_the_saved_values_and_goes_on_exactly(seed):
    judge.check(cases.generate(seed))


def test_the_seeds_reach_every_feature():
    reached = {feature for seed in SEEDS for feature in cases.generate(seed).features}
    assert reached == {*cases.PARTS, *cases.CHANGES, *optimizers.WRAPPERS}


def test_the_judge_notices_a_restore_that_does_nothing(monkeypatch):
    monkeypatch.setattr(portackpt, "restore", lambda target, file: None)
    with pytest.raises(judge.Failure, match="wrong values"):
        judge.check(cases.Case(0, ()))
