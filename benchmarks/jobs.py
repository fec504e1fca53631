"""Everyday jobs, most as a ratio to the plain verified load of the same bytes, on Linux."""

import argparse
import collections
import compileall
import copy
import dataclasses
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import workloads
from measuring import evict, interleave, row, warm

import portackpt
from portackpt._backends.torch import staging

HERE = Path(__file__).parent


def beside_plain(what, work, path, rounds, before=None):
    works = {"plain": partial(portackpt.load, path), "job": work}
    plain, job = interleave(works, rounds, before, needs=3 << 30).values()
    ratio = statistics.median(b / a for a, b in zip(plain.seconds, job.seconds, strict=True))
    row(what, f"{job} / {plain} ms = {ratio:.2f}")


def in_new_process(code, path):
    command = [
        sys.executable,
        "-c",
        f"import sys, torch, portackpt\npath = sys.argv[1]\n{code}",
        path,
    ]
    return subprocess.Popen(
        command, cwd=HERE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def resume(path, rounds):
    run, whole = workloads.gpt2(trained=True), path.with_name("resume.h5")
    portackpt.save(run, whole)
    warm(whole)
    work = partial(portackpt.restore, run, whole)
    beside_plain("Resuming into a used AdamW", work, path, rounds)
    beside_plain(
        "Resuming into a fresh AdamW", work, path, rounds, lambda _: run["optimizer"].state.clear()
    )


def staged(path, rounds):
    """The core rounds to bfloat16 by itself. float16 goes through the buffers, as to a GPU."""
    half = partial(portackpt.load, path, dtype=torch.float16)
    beside_plain("`dtype=torch.float16`", half, path, rounds)
    idle = staging.Copier()  # like a GPU's, it stays on the calling thread
    idle.copy = lambda target, source: None
    with mock.patch.object(staging, "copier_for", return_value=idle):
        beside_plain("The same without its copies, which a GPU makes by itself", half, path, rounds)
    beside_plain(
        "`dtype=torch.bfloat16`", partial(portackpt.load, path, dtype=torch.bfloat16), path, rounds
    )


_READ_FROM_THE_DISK = """
print(flush=True), input()
def read(): return int(open("/proc/self/io").read().split("\\nread_bytes:")[1].split()[0])
before = read()
for _ in range({}): portackpt.load(path)
print(read() - before)
"""


def traffic(path, rounds):
    ratios = []
    for processes, loads in ((1, 4), (4, 1)):
        children = [
            in_new_process(_READ_FROM_THE_DISK.format(loads), path) for _ in range(processes)
        ]
        for child in children:
            child.stdout.readline()
        evict(path)
        for child in children:
            print(file=child.stdin, flush=True)
        ratios.append(sum(int(child.communicate()[0]) for child in children) / path.stat().st_size)
    row(
        "Disk traffic / the file: four loads; four processes", "; ".join(f"{r:.2f}" for r in ratios)
    )


# Ballast leaves room for half of the file in the page cache. If memory runs out, this process ends.
_CROWDED = """
import mmap, workloads
from pathlib import Path
from measuring import Samples, evict
def number(file, name): return int(Path(file).read_text().split("\\n" + name)[1].split()[0])
Path("/proc/self/oom_score_adj").write_text("1000")
target = workloads.large(scale=2)
portackpt.save(target, path)
size = Path(path).stat().st_size
room = max(4096, 1024 * number("/proc/meminfo", "MemAvailable:") - size // 2)
ballast = mmap.mmap(-1, room, mmap.MAP_PRIVATE)
ballast.madvise(mmap.MADV_HUGEPAGE)
torch.frombuffer(ballast, dtype=torch.uint8)[::4096] = 1
for _ in range({}):
    samples, target = Samples(), None
    evict(path)
    target = samples.take(lambda: portackpt.load(path), size)
    evict(path)
    before = number("/proc/self/io", "read_bytes:")
    samples.take(lambda: portackpt.restore(target, path))
    print(*samples.seconds, (number("/proc/self/io", "read_bytes:") - before) / size)
"""


def crowded(path, rounds):
    """`restore` checks the whole file first, so it reads again what the cache could not keep."""
    large = path.with_name("crowded.h5")
    lines = in_new_process(_CROWDED.format(rounds), large).communicate()[0].splitlines()
    large.unlink()
    runs = [[*map(float, line.split())] for line in lines]
    load, restore, read = map(statistics.median, zip(*runs, strict=True))
    ratio = statistics.median(b / a for a, b, _ in runs)
    what = "A cold `restore` of a file twice the size of the free cache"
    row(f"{what}: disk traffic / the file", f"{read:.2f}")
    row("The same / a cold load", f"{1000 * restore:.0f} / {1000 * load:.0f} ms = {ratio:.2f}")


_TWO_LOADS = """
from measuring import Samples
samples = Samples()
for _ in range(2): samples.take(lambda: portackpt.load(path), 3 << 30)
print(*samples.seconds)
"""


def first_load(path, rounds):
    compileall.compile_dir(Path(portackpt.__file__).parent, quiet=1)  # as an install does
    runs = [
        [*map(float, in_new_process(_TWO_LOADS, path).communicate()[0].split())]
        for _ in range(rounds)
    ]
    first, second = (1000 * statistics.median(each) for each in zip(*runs, strict=True))
    ratio = statistics.median(a / b for a, b in runs)
    row("A process's first load / its second", f"{first:.0f} / {second:.0f} ms = {ratio:.2f}")


# A huge page that is partly unmapped still takes its room, but no longer counts as resident.
_KEEPING = """
from pathlib import Path
def held():
    status = Path("/proc/self/status").read_text()
    pages = Path("/sys/kernel/mm/transparent_hugepage")
    size = lambda name: 1024 * int(status.split(name)[1].split()[0])
    split = sum(int(p.read_text()) for p in pages.glob("*-2048kB/stats/nr_anon_partially_mapped"))
    return size("RssAnon:") + (split << 21), size("VmSize:")
portackpt.load(path)
before = held()
kept = [[t for t in portackpt.load(path).values() if t.nbytes < 256 << 10] for _ in range(5)]
print(sum(t.nbytes for each in kept for t in each), *(b - a for a, b in zip(before, held())))
"""


def keeping(path, rounds):
    sizes = in_new_process(_KEEPING, path).communicate()[0].split()
    row(
        "Small tensors kept from five loads; memory held; addresses held",
        "; ".join(f"{int(n) / 1e6:.0f} MB" for n in sizes),
    )


Transition = collections.namedtuple("Transition", "seen action reward following")


@dataclasses.dataclass
class Record:
    step: int
    loss: float
    phase: str


def plain_data(path, rounds):
    """Logs and a replay buffer of 100,000 rows, against pickle in torch's zip. Neither syncs."""
    steps = range(100_000)
    seen = [np.full(8, n, np.float32) for n in range(len(steps) + 1)]
    logs = {
        "dicts": [{"step": n, "loss": 1 / (n + 1), "done": n % 7 == 0} for n in steps],
        "tuples": [(n, 1 / (n + 1), f"sample {n}") for n in steps],
        "dataclasses": [Record(n, 1 / (n + 1), "train") for n in steps],
        "named tuples of arrays": [Transition(seen[n], n % 4, 1.0, seen[n + 1]) for n in steps],
    }
    ours, theirs = path.with_name("log.h5"), path.with_name("log.pt")
    for name, log in logs.items():
        works = {
            "save": partial(portackpt.save, log, ours, fsync=False),
            "torch.save": partial(torch.save, log, theirs),
            "load": partial(portackpt.load, ours, trusted=[Transition, Record]),
            "torch.load": partial(torch.load, theirs, weights_only=False),
        }
        samples = interleave(works, rounds)
        assert repr(works["load"]()[::999]) == repr(log[::999])
        for job in ("save", "load"):
            a, b = samples[job], samples[f"torch.{job}"]
            row(f"100,000 {name}: {job} / torch's", f"{a} / {b} ms = {a.median / b.median:.2f}")
        a, b = (file.stat().st_size / 1e6 for file in (ours, theirs))
        row(f"100,000 {name}: size / torch's", f"{a:.1f} / {b:.1f} MB = {a / b:.2f}")


def growth(what, prepare, size, rounds):
    """Linear work gives 10, and quadratic work 100."""
    works = {n: prepare(n) for n in (10 * size, size)}
    works[size]()  # imports
    large, small = interleave(works, rounds).values()
    ratio = large.median / small.median
    row(f"{what}: {10 * size:,} / {size:,}", f"{large} / {small} ms = {ratio:.1f}")


def many_paths(path, rounds):
    def calls(size):
        tree = {f"layer{n}": {"w": torch.ones(2), "b": torch.ones(2)} for n in range(size)}
        file, named = path.with_name(f"layers{size}.h5"), [f"{layer}/w" for layer in tree]
        portackpt.save(tree, file)
        select = partial(portackpt.load, file, select=named)
        return select, partial(portackpt.restore, tree, file, exclude=named)

    growth("`load`, paths in `select`", lambda size: calls(size)[0], 400, rounds)
    growth("`restore`, paths in `exclude`", lambda size: calls(size)[1], 400, rounds)


def pytree(path, rounds):
    import jax

    class Layers:
        def __init__(self, arrays):
            self.arrays = list(arrays)

    jax.tree_util.register_pytree_node(
        Layers, lambda layers: (layers.arrays, None), lambda _, arrays: Layers(arrays)
    )

    def prepare(size):
        tree = {"layers": Layers(jax.device_put(np.ones(2, np.float32)) for _ in range(size))}
        portackpt.save(tree, file := path.with_name(f"pytree{size}.h5"))
        return partial(portackpt.restore, tree, file)

    growth("`restore`, children of a JAX pytree", prepare, 100, rounds)


def cloning(path, rounds):
    """A replay buffer of observations, actions and rewards."""
    steps = [(np.ones(4), np.ones(2), float(n), np.ones(4)) for n in range(5000)]
    works = {call: partial(call, steps) for call in (portackpt.clone, copy.deepcopy)}
    a, b = interleave(works, rounds).values()
    ratio = a.median / b.median
    row("5,000 tuples of small arrays: `clone` / `deepcopy`", f"{a} / {b} ms = {ratio:.2f}")


JOBS = {job.__name__: job for job in (resume, staged, traffic, first_load, keeping, plain_data)}
JOBS |= {job.__name__: job for job in (many_paths, cloning, pytree, crowded)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 6 GB")
    options = parser.parse_args()
    print("| What | Measured |\n|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder:
        path = Path(folder).resolve() / "flat.h5"
        portackpt.save(workloads.large(), path)
        for name in options.jobs or JOBS:
            warm(path)
            JOBS[name](path, options.rounds)


if __name__ == "__main__":
    main()
