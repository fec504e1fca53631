"""How long Ctrl-C takes to stop a save or a read, when it comes at a random moment."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from measuring import evict, warm

import portackpt


def delay(work, moment):
    """Seconds from the signal to the exception. None if the work ended first.

    The kernel's timer stands in for the key, since a thread would have to wait for the GIL.
    """
    start = time.perf_counter()
    try:
        signal.setitimer(signal.ITIMER_REAL, moment)
        result = work()  # noqa: F841  freeing it is no part of the work
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return time.perf_counter() - start - moment
    return None


def measure(name, work, prepare, path, rounds):
    prepare()
    start = time.perf_counter()
    work()
    whole, delays = time.perf_counter() - start, []
    while len(delays) < rounds:
        prepare()
        if (seconds := delay(work, random.uniform(0.001, whole))) is not None:
            delays.append(seconds)
        assert os.listdir(path.parent) == [path.name]
    portackpt.verify(path)
    figures = (f"{1000 * each:.0f}" for each in (whole, statistics.median(delays), max(delays)))
    print(f"| {name} | {' | '.join(figures)} |", flush=True)


def measure_tree(label, tree, path, rounds):
    save_old = partial(portackpt.save, "old", path)
    works = {
        "save": (partial(portackpt.save, tree, path), save_old),
        "save, `fsync=False`": (partial(portackpt.save, tree, path, fsync=False), save_old),
    }
    for name, (work, prepare) in works.items():
        measure(f"{label}: {name}", work, prepare, path, rounds)
    portackpt.save(tree, path)
    works = {
        "load, cold": (partial(portackpt.load, path), evict),
        "load, warm": (partial(portackpt.load, path), warm),
        "restore, cold": (partial(portackpt.restore, tree, path), evict),
        "verify, cold": (partial(portackpt.verify, path), evict),
    }
    for name, (work, prepare) in works.items():
        measure(f"{label}: {name}", work, partial(prepare, path), path, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="needs three times this in memory")
    parser.add_argument("--tensors", type=int, default=200_000, help="for a tree of tiny ones")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    random.seed(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    print("| Work | Whole, ms | Stops after: median, ms | Worst, ms |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder:
        path = Path(folder) / "run.h5"
        portackpt.save([torch.ones(2)], path)  # or imports would be timed
        portackpt.restore(portackpt.load(path), path)
        large = [torch.ones(int(options.gib * 2**30) // 16) for _ in range(4)]
        measure_tree(f"{options.gib:g} GiB", large, path, options.rounds)
        del large
        many = {f"t{number}": torch.ones(16) for number in range(options.tensors)}
        measure_tree(f"{options.tensors:,} tensors", many, path, options.rounds)


if __name__ == "__main__":
    main()
