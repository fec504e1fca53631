"""How long `portackpt inspect` takes, from the start of the process to its end.

    python benchmarks/command.py [--tensors 20000] [--rounds 9] [--folder DIR]

It exits with 1 if a median is over the budget. The start of a bare interpreter is shown beside it.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measuring import Samples
from torch import nn

import portackpt

BUDGET = 0.3
OPTIONS = [[], ["--all"], ["--json"]]


def state_dict(count, elements=1024):
    # Each tensor is one number, expanded, so that a large file needs no memory to write.
    return {
        f"model.layers.{n // 10}.{'abcdefghij'[n % 10]}.weight": torch.ones(1).expand(elements)
        for n in range(count)
    }


def nothing_folds(count):
    names = random.Random(0)
    return {
        f"w{names.getrandbits(64):x}": torch.zeros(1 + n % 200, 1 + n // 200, dtype=torch.int8)
        for n in range(count)
    }


def model_and_adam(count):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(count // 8))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": 1}


WORKLOADS = {
    "a state dict": state_dict,
    "the same with 25 times the data": lambda count: state_dict(count, 25 * 1024),
    "no two names or shapes alike": nothing_folds,
    "a model with Adam": model_and_adam,
    "a module for every two tensors": lambda count: nn.ModuleList(
        nn.Linear(4, 4) for _ in range(count // 2)
    ),
}


def timed(arguments, rounds, environment):
    """The first run is left out. It compiles the bytecode, as pip does when it installs."""
    samples = Samples()
    for _ in range(rounds + 1):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], env=environment, check=True, stdout=subprocess.PIPE
        )
        samples.seconds.append(time.perf_counter() - start)
    del samples.seconds[0]
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="where to write; it needs about 2 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(Path(folder, "bytecode"))}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        file, medians = Path(folder, "run.h5"), []
        print(f"Milliseconds for {options.tensors:,} tensors: median (least-most).")
        print(f"Python alone starts in {timed(['-c', ''], options.rounds, environment)}.\n")
        print("| Checkpoint | Size | `inspect` | `--all` | `--json` |\n|---|---|---|---|---|")
        for name, make in WORKLOADS.items():
            portackpt.save(make(options.tensors), file)
            row = [
                timed(["-m", "portackpt", "inspect", file, *each], options.rounds, environment)
                for each in OPTIONS
            ]
            medians += [samples.median for samples in row]
            cells = [name, f"{file.stat().st_size / 1e6:,.0f} MB", *map(str, row)]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nThe slowest median is {max(medians):.2f} s; the budget is {BUDGET} s.")
    return max(medians) >= BUDGET


if __name__ == "__main__":
    raise SystemExit(main())
