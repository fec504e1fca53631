from pathlib import Path

from support.processes import run_python

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_offline_the_demo_says_so_and_repeats_the_step_of_a_small_model(tmp_path):
    done = run_python(DEMO, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)})
    assert "could not be downloaded" in done.stdout
    assert "the same weights, bit for bit" in done.stdout
    assert "torch.load" in done.stdout
