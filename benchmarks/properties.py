"""What is promised besides the comparison: memory, scaling, snapshots, cloning and import time."""

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import bare
import torch
import workloads
from measuring import Samples, evict, interleave, row, warm

import portackpt

MB = 1e6


def once(work):
    samples = Samples()
    samples.take(work)
    return samples


def import_time(path, rounds):
    code = "import time; t = time.perf_counter(); import portackpt; print(time.perf_counter() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(rounds)]
    row("`import portackpt`", f"{1000 * statistics.median(runs):.1f} ms")


def memory(path, rounds):
    for name in ("large", "small"):
        tensors = getattr(workloads, name)()
        size = workloads.size_of(tensors)
        turned = {key: tensor.t() for key, tensor in tensors.items()}
        peaks = [
            once(partial(portackpt.save, tree, path, fsync=fsync)).peak
            for tree, fsync in [(turned, True), (tensors, False), (tensors, True)]
        ]
        row(
            f"{name} save adds (strided, `fsync=False`, durable)",
            ", ".join(f"{p / MB:.0f} MB" for p in peaks),
        )
        ratios = []
        for prepare in (evict, warm):
            prepare(path)
            ratios.append(once(partial(portackpt.load, path)).peak / size)
        row(f"{name} load's peak / data (cold, warm)", ", ".join(f"{r:.3f}" for r in ratios))


def whole_model(path, rounds):
    tree = workloads.gpt2(trained=True)
    works = {"clone": partial(portackpt.clone, tree), "deepcopy": partial(copy.deepcopy, tree)}
    times = interleave(works, rounds, needs=2 << 30)
    ratio = times["deepcopy"].median / times["clone"].median
    row(
        "GPT-2 with Adam: `deepcopy` / `clone`",
        f"{times['deepcopy']} / {times['clone']} ms = {ratio:.2f}",
    )

    portackpt.save(tree, path)
    used = once(partial(portackpt.restore, tree, path)).peak
    target = workloads.gpt2(trained=False)
    peaks = []
    for has_hook in (False, True):
        if has_hook:
            target["model"].register_load_state_dict_pre_hook(lambda *_: None)
        target["optimizer"].state.clear()
        peak = once(partial(portackpt.restore, target, path)).peak
        states = target["optimizer"].state.values()
        peaks.append(peak - sum(tensor.nbytes for state in states for tensor in state.values()))
    row(
        "`restore` beyond what the target then holds (in use; fresh; with a load hook on the root)",
        ", ".join(f"{each / MB:.0f} MB" for each in (used, *peaks)),
    )


def snapshots(path, rounds):
    for name in ("large", "small"):
        tensors = getattr(workloads, name)()
        room = {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
        portackpt.save_async(tensors, path).result()
        works = {
            "save_async": partial(portackpt.save_async, tensors, path),
            "copy_": lambda t=tensors, room=room: [room[k].copy_(v) for k, v in t.items()],
            "clone": lambda t=tensors: [v.clone() for v in t.values()],
        }
        times = interleave(
            works,
            rounds,
            after=lambda key, result, _: result.result() if key == "save_async" else None,
            needs=workloads.size_of(tensors),
        )
        row(
            f"{name}: `save_async` blocks; `copy_` into used memory; `clone`",
            "; ".join(map(str, times.values())) + " ms",
        )


def _times(name, scale, path, rounds, loop):
    """The large workload bypasses the page cache, since ten of it and a cached copy fit nowhere."""
    on_disk = name == "large"
    tensors = getattr(workloads, name)(scale)
    size = workloads.size_of(tensors)
    save = {"save": partial(portackpt.save, tensors, path, fsync=on_disk)}
    saving = interleave(save, rounds, before=lambda _: path.unlink(missing_ok=True))
    del tensors, save
    prepare = evict if on_disk else warm
    whole_pages = size // 4096 * 4096
    loads = {
        "load": partial(portackpt.load, path),
        "bare": partial(bare.read, loop, path, whole_pages, cold=on_disk),
    }
    loading = interleave(loads, rounds, lambda _: prepare(path), needs=size)
    return saving["save"].median, loading["load"].median, loading["bare"].median


def scaling(path, rounds):
    loop = bare.build(path.parent)
    for name in ("large", "small"):
        one, ten = (_times(name, scale, path, rounds, loop) for scale in (1, 10))
        ratios = ", ".join(f"{big / 10 / base:.2f}" for base, big in zip(one, ten, strict=True))
        row(f"ten times {name}: time per byte, against once (save, load, bare read)", ratios)


CHECKS = {f.__name__: f for f in (import_time, memory, whole_model, snapshots, scaling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="scaling needs 15 GB here, and in memory")
    options = parser.parse_args()
    print("| What | Measured |\n|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder:
        path = Path(folder) / "run.h5"
        # The code's own pages, on first use, are no part of what is measured.
        portackpt.save([torch.ones(2, 2).t(), torch.ones(2)], path)
        portackpt.restore(portackpt.load(path), path)
        for name in options.checks or CHECKS:
            CHECKS[name](path, options.rounds)


if __name__ == "__main__":
    main()
