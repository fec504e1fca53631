"""The long run: PYTHONPATH=tests python -m support.differential --seconds 1200

Odd seeds run with every size threshold at zero. Each failure is reduced to the features that it
needs, and failures are grouped by their kind and those features.
"""

import argparse
import itertools
import sys
import textwrap
import time
from collections import defaultdict

import torch

import portackpt

from .cases import generate
from .judge import describe
from .worker import Worker


def main():
    parser = argparse.ArgumentParser(prog="support.differential", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="run only this seed")
    args = parser.parse_args()
    seeds = itertools.count(args.first) if args.seed is None else [args.seed]

    torch.set_num_threads(1)
    # Lazy imports happen here, and not again in each child.
    describe(generate(0))
    _ = portackpt.save, portackpt.restore
    worker, groups, count = Worker(), defaultdict(list), 0
    end = time.monotonic() + args.seconds
    for seed in seeds:
        case, zero = generate(seed), seed % 2 == 1
        if failure := worker.verdict(case, zero):
            case, (kind, detail) = worker.shrink(case, zero, failure)
            groups[kind, " ".join(sorted(case.features))].append((case, detail))
        count += 1
        if time.monotonic() > end:
            break

    for (kind, features), found in sorted(groups.items()):
        case, detail = found[0]
        print(f"{kind}, with {features or 'no feature'}: {len(found)}")
        print("    seeds", *(case.seed for case, _ in found))
        if kind != "bad case":  # which may not even build
            print(f"    {case.seed} is {describe(case)}")
        print(textwrap.indent(detail, "    "))
    failures = sum(map(len, groups.values()))
    print(f"{count} cases, {failures} failures in {len(groups)} groups")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
