"""Reading other libraries' files, beside those libraries. The page cache is warm.

The files hold 1.5 GB. A folder of torch.distributed.checkpoint is also timed with small tensors.
"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import workloads
from measuring import evict, interleave, warm
from peers import LOADERS, SAVERS

import portackpt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.sharding import save_stock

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


def time_files(arguments):
    tensors = workloads.large()
    print("| File | portackpt, ms | Its library, ms | Times as fast |\n|---|---|---|---|")
    for label, (save, loaders) in FILES.items():
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            save(tensors, path := Path(folder, "weights"))
            samples = measure(tensors, path, loaders, arguments.rounds)
        ours, best = samples["portackpt"], min(loaders, key=lambda name: samples[name].median)
        ratio = samples[best].median / ours.median
        print(f"| {label} | {ours} | {best}: {samples[best]} | {ratio:.2f} |", flush=True)


def rows_of(tensor, ranks):
    """The boxes that FSDP2 would give the ranks."""
    count, rest = -(-len(tensor) // ranks), [slice(0, n) for n in tensor.shape[1:]]
    starts = range(0, len(tensor), count)
    return [(slice(start, min(start + count, len(tensor))), *rest) for start in starts]


def measure_dcp(tensors, folder, rounds):
    """`dcp.load` only fills, so for new tensors it is given empty ones, whose shapes it is told."""
    target = {key: torch.zeros_like(each) for key, each in tensors.items()}

    def dcp_load(state):
        dcp.load(state, checkpoint_id=folder)
        return state

    def check(name, found, number):
        found = found if isinstance(found, dict) else target
        assert number or all(torch.equal(found[key], each) for key, each in tensors.items()), name
        for each in () if number else target.values():
            each.zero_()

    works = {
        "load": partial(portackpt.load, folder),
        "dcp load": lambda: dcp_load({key: torch.empty_like(t) for key, t in tensors.items()}),
        "restore": partial(portackpt.restore, target, folder),
        "dcp restore": partial(dcp_load, target),
    }
    for path in Path(folder).iterdir():
        evict(path)
        warm(path)
    return interleave(works, rounds, after=check, needs=2 * workloads.size_of(tensors))


def time_dcp(arguments):
    warnings.filterwarnings("ignore", "torch.distributed is")
    print("| Tensors | Saved by | Call | portackpt, ms | dcp.load, ms | Times as fast |")
    print("|---|---|---|---|---|---|")
    for size in arguments.sizes:
        tensors = (
            workloads.large() if size == "large" else dict([*workloads.small().items()][:5000])
        )
        for ranks in arguments.ranks:
            cuts = {key: rows_of(each, ranks) for key, each in tensors.items() if ranks > 1}
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                save_stock(tensors, folder, cuts, ranks)
                samples = measure_dcp(tensors, folder, arguments.rounds)
            for call in ("load", "restore"):
                ours, theirs = samples[call], samples[f"dcp {call}"]
                cells = f"{len(tensors):,} {size}", f"{ranks} ranks", call, ours, theirs
                print("|", *(f"{c} |" for c in cells), f"{theirs.median / ours.median:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--only", choices=["files", "dcp"])
    parser.add_argument(
        "--sizes", nargs="+", choices=["large", "small"], default=["large", "small"]
    )
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 4], help="that saved with DCP")
    arguments = parser.parse_args()
    for name, work in {"files": time_files, "dcp": time_dcp}.items():
        if arguments.only in (None, name):
            work(arguments)


if __name__ == "__main__":
    main()
