"""Loading 1.5 GB from other libraries' files, beside those libraries. The page cache is warm."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import workloads
from measuring import evict, interleave, warm
from peers import LOADERS, SAVERS

import portackpt

SAVE_OLD = partial(torch.save, _use_new_zipfile_serialization=False)
# How to write each, and its library's ways to get tensors in memory of their own.
FILES = {
    "torch": (SAVERS["torch"], ["torch"]),
    "torch, old": (SAVE_OLD, ["torch"]),
    "safetensors": (SAVERS["safetensors"], ["safetensors, pread", "safetensors, mmap"]),
}


def measure(tensors, path, loaders, rounds):
    def check(name, found, number):
        assert number or all(torch.equal(found[key], each) for key, each in tensors.items()), name

    works = {name: partial(LOADERS[name].load, path) for name in loaders}
    works["portackpt"] = partial(portackpt.load, path)
    evict(path)
    warm(path)
    return interleave(works, rounds, after=check, needs=2 * workloads.size_of(tensors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".")
    arguments = parser.parse_args()
    tensors = workloads.large()
    print("| File | portackpt, ms | Its library, ms | Times as fast |\n|---|---|---|---|")
    for label, (save, loaders) in FILES.items():
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            save(tensors, path := Path(folder, "weights"))
            samples = measure(tensors, path, loaders, arguments.rounds)
        ours, best = samples["portackpt"], min(loaders, key=lambda name: samples[name].median)
        ratio = samples[best].median / ours.median
        print(f"| {label} | {ours} | {best}: {samples[best]} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
