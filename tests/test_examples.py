import importlib.util
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments):
    """The lines that the example prints."""
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    sys.modules[name] = example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    lines = []
    example.print = lambda *words: lines.append(" ".join(map(str, words)))
    example.main(*arguments)
    return lines


def test_training_goes_on_from_a_gpu_on_the_cpu(accelerator, file):
    before, after, rebuilt = run("gpu_to_cpu", accelerator, file)
    assert float(after.split()[-1]) < float(before.split()[-1])
    assert rebuilt == "rebuilt on cpu"


def test_a_clone_at_the_same_rate_ends_like_the_original():
    losses = [line.split()[-1] for line in run("warm_start")]
    assert losses[1] == losses[3]
    assert len(set(losses)) == 3


def test_the_large_table_stays_on_the_cpu(accelerator, file):
    assert run("large_tensor_on_cpu", accelerator, file) == [
        "table.weight on cpu, its moments on cpu",
        f"head.weight on {accelerator}, its moments on {accelerator}",
        f"head.bias on {accelerator}, its moments on {accelerator}",
    ]
