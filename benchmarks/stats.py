"""Time and memory of statistics and of `diff`, beside loading the file and asking torch.

python benchmarks/stats.py [--megabytes 512] [--rounds 5] [--folder DIR]
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import torch
from measuring import interleave

import portackpt
from portackpt.__main__ import main as command


def by_torch(file):
    return [
        (*t.aminmax(), t.mean(), t.norm(), t.isnan().sum(), t.isinf().sum())
        for t in portackpt.load(file).values()
    ]


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert command([*map(str, arguments), "--no-progress"]) < 2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write two files of that size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        old, new = Path(folder, "old.h5"), Path(folder, "new.h5")
        for file in old, new:
            portackpt.save({n: torch.randn(options.megabytes * 31_250) for n in "abcdefgh"}, file)
        works = {
            "`load`, then torch in float32": lambda: by_torch(old),
            "`inspect --stats`": lambda: run("inspect", "--stats", old),
            "`diff`, all equal": lambda: run("diff", old, old),
            "`diff`, all different": lambda: run("diff", old, new),
        }
        results = interleave(works, options.rounds, needs=options.megabytes * 1_500_000)
    first = next(iter(results.values())).median
    print(
        f"| {options.megabytes} MB of float32 | Milliseconds | Ratio | Peak MB |\n|---|---|---|---|"
    )
    for name, samples in results.items():
        print(f"| {name} | {samples} | {samples.median / first:.2f} | {samples.peak / 1e6:.0f} |")


if __name__ == "__main__":
    main()
