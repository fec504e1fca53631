"""Peak memory and time of `portackpt convert`, beside loading and saving with the usual library.

python benchmarks/converting.py [--gib 2] [--rounds 3] [--folder DIR]
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from measuring import interleave, sync

import portackpt
from portackpt import convert

TENSORS = 8


def save_old(tree, path):
    torch.save(tree, path, _use_new_zipfile_serialization=False)


def load_npz(path):
    with np.load(path) as arrays:
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


# The name, the library's way to save and to load, and the options of `convert`.
FORMATS = {
    "torch": ("model.pt", torch.save, torch.load, {}),
    "torch, old": ("model.pth", save_old, torch.load, {"old_format": True}),
    "safetensors": (
        "model.safetensors",
        safetensors.torch.save_file,
        safetensors.torch.load_file,
        {},
    ),
    "npz": ("model.npz", lambda tree, path: np.savez(path, **tree), load_npz, {}),
}


def measure(folder, ours, rounds, name, save, load, options):
    theirs, out = folder / name, folder / "out"
    save(portackpt.load(ours), theirs)

    def empty(_):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    works = {
        ("in", "convert"): lambda: convert(theirs, out / "run.h5"),
        ("in", "library"): lambda: portackpt.save(load(theirs), out / "run.h5"),
        ("out", "convert"): lambda: convert(ours, out / name, **options),
        ("out", "library"): lambda: (save(portackpt.load(ours), out / name), sync(out / name)),
    }
    samples = interleave(works, rounds, before=empty)
    theirs.unlink()
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".")
    arguments = parser.parse_args()
    count = int(arguments.gib * 2**30 / 4 / TENSORS)
    print(f"{arguments.gib} GiB in {TENSORS} float32 tensors; medians of {arguments.rounds}\n")
    print("| Format | Way | Peak, MiB | Peak of load and save, MiB | Time against load and save |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        ours = Path(folder, "run.h5")
        with portackpt.Writer(ours) as writer:
            for number in range(TENSORS):
                writer.add(f"layer{number}", torch.rand(count))
        for label, row in FORMATS.items():
            samples = measure(Path(folder), ours, arguments.rounds, *row)
            for way in "in", "out":
                streamed, whole = samples[way, "convert"], samples[way, "library"]
                print(
                    f"| {label} | {way} | {streamed.peak / 2**20:.0f} | {whole.peak / 2**20:.0f} "
                    f"| {streamed.median / whole.median:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
