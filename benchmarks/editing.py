"""An edited, narrowed export of a run, and a restore with edits, beside the same done by hand.

The export fuses q, k and v, transposes the feed-forward weights, leaves out the head and the
optimizer, and rounds to bfloat16. The peer reads only the tensors that it needs. Both sync.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measuring import interleave, sync, warm
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import portackpt

EXPORT = """
import sys, portackpt
from ml_dtypes import bfloat16
EDITS = [
    portackpt.Concat([f"model/*/{name}" for name in "qkv"], "model/*/qkv"),
    portackpt.Transpose(["model/*/up", "model/*/down"]),
]
def export(source, out):
    options = {"select": "model", "exclude": "model/head", "subtree": "model", "dtype": bfloat16}
    portackpt.convert(source, out, edits=EDITS, **options)
"""
PEAK = """
export(*sys.argv[1:])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def run_of(layers, width, *, is_edited=False):
    sizes = dict.fromkeys("qkv", (width, width)) | {"up": (width, 4 * width)}
    sizes |= {"out": (width, width), "down": (4 * width, width)}
    if is_edited:
        sizes = {
            "qkv": (width, 3 * width),
            "up": sizes["down"],
            "out": sizes["out"],
            "down": sizes["up"],
        }
    blocks = {
        str(n): nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        for n in range(layers)
    }
    model = nn.ModuleDict(blocks | {"head": nn.Linear(width, 8 * width)})
    optimizer = torch.optim.Adam(model.parameters())
    for each in model.parameters():
        moments = {name: each.detach().abs() for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[each] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


def flattened(run):
    state = run["optimizer"].state
    return {
        f"{part}.{name}": value.detach()
        for name, each in run["model"].named_parameters()
        for part, value in {"model": each, **state[each]}.items()
    }


def edited(file, part, name, dtype=None):
    def read(name):
        return file.get_tensor(f"{part}.{name}").to(dtype)

    if ".qkv." in name:
        return torch.cat([read(name.replace("qkv", each)) for each in "qkv"])
    return read(name).T if ".up." in name or ".down." in name else read(name)


def time_all(folder, layers, width, rounds):
    ours, theirs, names = folder / "run.h5", folder / "run.safetensors", {}
    portackpt.save(run := run_of(layers, width), ours)
    save_file(flattened(run), theirs)
    sync(theirs)
    del run
    target, size = run_of(layers, width, is_edited=True), ours.stat().st_size
    exec(EXPORT, names)

    def by_hand():
        with safe_open(theirs, "pt") as file:
            kept = (name for name in target["model"].state_dict() if not name.startswith("head"))
            made = {n: edited(file, "model", n, torch.bfloat16).contiguous() for n in kept}
            save_file(made, folder / "by hand.safetensors")
        sync(folder / "by hand.safetensors")

    def restore_by_hand():
        with safe_open(theirs, "pt") as file:
            for key, own in flattened(target).items():
                own.copy_(edited(file, *key.split(".", 1)) if own.dim() else 1)

    def before(name):
        (folder / f"{name}.safetensors").unlink(missing_ok=True)
        warm(theirs if name == "by hand" else ours)

    out = folder / "portackpt.safetensors"
    jobs = {
        "export": {"portackpt": lambda: names["export"](ours, out), "by hand": by_hand},
        "restore": {
            "portackpt": lambda: portackpt.restore(target, ours, edits=names["EDITS"]),
            "by hand": restore_by_hand,
        },
    }
    for job, works in jobs.items():
        found = interleave(works, rounds, before if job == "export" else None, needs=size // 4)
        times = [each.median for each in found.values()]
        shown = " | ".join(f"{1000 * each:.0f}" for each in times)
        print(f"| {job}, {size / 1e6:,.0f} MB | {shown} | {times[1] / times[0]:.2f} |", flush=True)
    torch.testing.assert_close(
        load_file(out), load_file(folder / "by hand.safetensors"), rtol=0, atol=0
    )
    peak = subprocess.check_output([sys.executable, "-c", EXPORT + PEAK, ours, out])
    print(f"A whole process that exports peaks at {int(peak) * 1024 / 1e6:.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 1536])
    options = parser.parse_args()
    print("| Job | portackpt, ms | By hand, ms | Times as fast |")
    for width in options.widths:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            time_all(Path(folder), options.layers, width, options.rounds)


if __name__ == "__main__":
    main()
