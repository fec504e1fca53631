"""What it costs to refuse a file, and with --large, that real trees stay within the limits."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from measuring import Samples

import portackpt

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))


def measure(what, work):
    samples, started = Samples(), time.process_time()
    result = samples.take(work)
    cpu = time.process_time() - started
    print(f"| {what} | {samples} | {1000 * cpu:.0f} | {samples.peak / 1e6:.0f} |", flush=True)
    return result


def refuse(path):
    try:
        portackpt.load(path)
    except portackpt.Error:
        return
    raise SystemExit(f"{path} was not refused")


def refusals(folder):
    from support import hollow_files, hostile

    vectors = sorted((ROOT / "spec/vectors/invalid").glob("*.h5"))
    torch.save(torch.ones(2), folder / "sound.pt")
    portackpt.load(folder / "sound.pt")  # the imports are not the file's cost
    measure(f"all {len(vectors)} invalid vectors together", lambda: list(map(refuse, vectors)))
    for make in hollow_files.ALL:
        path = folder / f"{make.__name__}.h5"
        make(path)
        measure(f"a sparse file {make.__name__.replace('_', ' ')}", partial(refuse, path))
    for name, make in hostile.BOMBS.items():
        path.write_bytes(make())
        measure(f"{name}, in {path.stat().st_size:,} bytes", partial(refuse, path))


def round_trip(what, tree, path):
    measure(f"save {what}", lambda: portackpt.save(tree, path, fsync=False))
    return measure(f"load {what}", lambda: portackpt.load(path))


def large(folder):
    values = torch.arange(1_000_000)
    tree = {f"model.layers.{i}.weight": each.clone() for i, each in enumerate(values)}
    loaded = round_trip("a million tensors", tree, folder / "many.h5")
    assert list(loaded) == list(tree)
    assert torch.equal(torch.stack(list(loaded.values())), values)
    del tree, loaded

    # More than 2^32 elements, and no stretch of them like another.
    tensor = torch.arange(2**29 + 2**20).view(torch.uint8)
    loaded = round_trip("one tensor over 4 GiB", tensor, folder / "large.h5")
    assert torch.equal(loaded.view(torch.int64), tensor.view(torch.int64))
    with portackpt.open(folder / "large.h5") as checkpoint:
        assert torch.equal(checkpoint.tensor("", slice(-99, None)), tensor[-99:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write the files")
    parser.add_argument("--large", action="store_true", help="needs 9 GiB of memory and 5 of disk")
    options = parser.parse_args()
    print("| File | ms | CPU ms, with setting up | Added memory, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        refusals(Path(name))
        if options.large:
            large(Path(name))
