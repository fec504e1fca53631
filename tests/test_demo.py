from pathlib import Path

import pytest
from support.outside import missing
from support.processes import run_python

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_offline_the_demo_says_so_and_repeats_the_step_of_a_small_model(tmp_path):
    done = run_python(DEMO, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)})
    assert "could not be downloaded" in done.stdout
    assert "the same weights, bit for bit" in done.stdout
    assert "torch.load" in done.stdout


@pytest.mark.slow
@pytest.mark.unjudged
def test_distilgpt2_that_is_stopped_twice_ends_as_a_run_that_never_stopped():
    printed = run_python(DEMO.with_name("resume.py")).stdout
    if "distilgpt2 is saved" not in printed:
        missing("the model distilbert/distilgpt2")
    assert "Both runs ended the same, bit for bit" in printed
