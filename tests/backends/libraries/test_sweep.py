"""A sample of the sweep. `python -m support.sweep`, from tests/, runs all of it."""

import importlib.util

import pytest
import torch
from support.processes import in_fresh_process
from support.sweep import judge

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

SAMPLE = {
    "torch": "Adafactor LBFGS Muon SparseAdam",
    "pytorch_optimizer": "galore_low_rank lookahead lorarite nero prodigy sam scion soap spam",
    "transformers": "gpt2 mixtral",
    "timm": "test_resnet",
    "diffusers": "unet_ema",
    "peft": "adalora vera",
    "vq": "inner_optimizer kmeans residual",
    "sb3": "DQN PPO SAC",
}
PACKAGES = {"vq": "vector_quantize_pytorch", "sb3": "stable_baselines3"}


def verdicts(family, names):
    cases = judge.all_cases(family.__eq__)
    return {name: judge.judge(cases[f"{family}/{name}"]) for name in names}


@pytest.mark.parametrize("family", SAMPLE)
def test_other_peoples_code_resumes_exactly_under_default_settings(family):
    if importlib.util.find_spec(PACKAGES.get(family, family)) is None:
        pytest.skip(f"{family} is not installed")
    found = in_fresh_process(verdicts, family, SAMPLE[family].split())
    assert {name: each for name, each in found.items() if each[0] != "exact"} == {}


def test_the_sweep_tells_a_fault_of_the_resume_from_a_fault_of_the_case():
    def verdict(make_step):
        return judge.judge(lambda: ({"x": torch.zeros(())}, make_step()))[0]

    def counting(numbers):
        return lambda tree: tree["x"].add_(next(numbers))

    shared = iter(range(100))
    assert verdict(lambda: lambda tree: tree["x"].add_(torch.rand(()))) == "exact"
    assert verdict(lambda: counting(iter(range(100)))) == "wrong"
    assert verdict(lambda: counting(shared)) == "nondeterministic"
    assert verdict(lambda: counting(iter(()))) == "untrainable"
    assert verdict(lambda: lambda tree: tree.update(x=torch.zeros(2))) == "refused"
