"""portackpt beside its peers and a bare loop, interleaved in one run. Prints Markdown tables."""

import argparse
import functools
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import bare
import safetensors.torch
import torch
import workloads
from measuring import evict, interleave, sync, warm
from peers import LOADERS, SAVERS

import portackpt

OURS, BARE = "portackpt", "bare loop"
# torch reads this once, so the jobs that it speeds up for the peers need a run of their own.
SETTING = ", torch on huge pages" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else ""


class Bench:
    """One workload, with a file in each format."""

    def __init__(self, workload, folder, loop, rounds, only):
        self.tensors = getattr(workloads, workload)()
        self._size = workloads.size_of(self.tensors)
        self.bare = bare.Bare(loop, self.tensors)
        self._folder, self._rounds, self._only = folder / workload, rounds, only
        self._folder.mkdir()

    @functools.cache  # noqa: B019
    def file(self, saver):
        path = str(self._folder / f"{saver}.saved")
        self._savers(durable=True)[saver](path)
        return path

    def _savers(self, durable):
        def peer(save, path):
            save(self.tensors, path)
            if durable:
                sync(path)

        return {
            OURS: partial(portackpt.save, self.tensors, fsync=durable),
            BARE: partial(self.bare.save, durable=durable),
            **{name: partial(peer, save) for name, save in SAVERS.items()},
        }

    def _chosen(self, works):
        wanted = (OURS, BARE, *(self._only or works))
        # Its index overflows with the small workload.
        unable = ("tensorizer",) if len(self.tensors) >= 20_000 else ()
        chosen = (n for n in works if n.startswith(wanted) and not n.startswith(unable))
        return {name: works[name] for name in chosen}

    def _reading(self, works, prepare, rounds=1, target=None, needs=3):
        """Each work takes its own format's path. The first round also checks what came back."""
        works = self._chosen(works)
        files = {
            name: self.file(LOADERS[name].saver if name in LOADERS else name) for name in works
        }
        # How a file entered the page cache changes how fast it maps, so all enter it the same way.
        for path in set(files.values()):
            evict(path)

        def before(name):
            prepare(files[name])
            for tensor in (target or {}).values():
                tensor.view(-1)[-1] = 0

        def check(name, result, number):
            got = target or result
            if number == 0 and name != BARE:
                assert all(torch.equal(got[k].cpu(), v) for k, v in self.tensors.items()), name

        calls = {name: partial(work, files[name]) for name, work in works.items()}
        return interleave(calls, self._rounds * rounds, before, check, needs * self._size)

    def load(self, cold):
        works = {OURS: portackpt.load, BARE: partial(self.bare.load, cold=cold)}
        works |= {name: loader.load for name, loader in LOADERS.items()}
        return self._reading(works, evict if cold else warm)

    def map(self):
        works = {OURS: partial(portackpt.load, mmap=True, verify=False)}
        works |= {name: loader.read for name, loader in LOADERS.items() if loader.maps}
        return self._reading(works, functools.cache(warm), rounds=3, needs=0)

    def restore(self, verify):
        target = {name: torch.zeros_like(tensor) for name, tensor in self.tensors.items()}
        works = {
            OURS: partial(portackpt.restore, target, verify=verify),
            BARE: partial(self.bare.restore, verify=verify),
            **{name: partial(loader.restore, target) for name, loader in LOADERS.items()},
        }
        return self._reading(works, warm, target=target, needs=2)

    def save(self, durable, works=None):
        path = self._folder / "new"

        def remove(*_):
            path.unlink()
            os.sync()

        works = self._chosen(works or self._savers(durable))
        calls = {name: partial(work, str(path)) for name, work in works.items()}
        return interleave(calls, self._rounds, after=remove, needs=3 * self._size)

    def load_to_gpu(self):
        def waited(load, path):
            tensors = load(path)
            torch.cuda.synchronize()
            return tensors

        loads = {
            OURS: partial(portackpt.load, device="cuda"),
            "torch": partial(torch.load, map_location="cuda"),
            "safetensors, mmap": partial(safetensors.torch.load_file, device="cuda"),
            "safetensors, pread": partial(
                safetensors.torch.load_file, device="cuda", backend="pread"
            ),
        }
        return self._reading({name: partial(waited, load) for name, load in loads.items()}, warm)

    def save_from_gpu(self):
        tensors = {name: tensor.cuda() for name, tensor in self.tensors.items()}
        saves = {OURS: partial(portackpt.save, fsync=False)}
        saves |= {name: SAVERS[name] for name in ("torch", "torch, no CRC", "safetensors")}
        return self.save(False, {name: partial(save, tensors) for name, save in saves.items()})


@dataclass
class Job:
    title: str
    goal: float | None  # the fastest peer's time divided by ours
    run: object

    def __post_init__(self):
        self.title += SETTING


JOBS = {
    "large-load": Job("large load, warm, verified", 2.5, lambda b: b.load(cold=False)),
    "large-cold": Job("large load, cold cache, verified", 1.3, lambda b: b.load(cold=True)),
    "large-durable": Job("large save, durable", 1.3, lambda b: b.save(durable=True)),
    "large-save": Job("large save, fsync=False", 0.95, lambda b: b.save(durable=False)),
    "large-map": Job("large load, mmap=True, verify=False", 1.2, Bench.map),
    "large-restore": Job("large restore, verified first", 0.5, lambda b: b.restore(verify=True)),
    "large-fill": Job("large restore, verify=False", 0.95, lambda b: b.restore(verify=False)),
    "large-gpu-load": Job("large load to a GPU, warm, verified", None, Bench.load_to_gpu),
    "large-gpu-save": Job("large save from a GPU, fsync=False", None, Bench.save_from_gpu),
    "small-load": Job("small load, verified", 1.5, lambda b: b.load(cold=False)),
    "small-save": Job("small save, fsync=False", 1.5, lambda b: b.save(durable=False)),
}


def print_details(job, samples):
    print(f"\n{job.title}\n\n| | ms, median (range) | Peak MB | Time / ours |\n|---|--:|--:|--:|")
    for name, each in sorted(samples.items(), key=lambda item: item[1].median):
        ratio = each.median / samples[OURS].median
        print(f"| {name} | {each} | {each.peak / 1e6:.0f} | {ratio:.2f} |", flush=True)


def print_summary(results):
    print("\n| Job | Ours, ms | Fastest peer, ms | Peer / ours | Goal | Peer / bare loop |")
    print("|---|--:|---|--:|--:|--:|")
    for key, samples in results.items():
        peer = min(samples.keys() - {OURS, BARE}, key=lambda name: samples[name].median)
        best = samples[peer].median
        limit = f"{best / samples[BARE].median:.2f}" if BARE in samples else ""
        print(
            f"| {JOBS[key].title} | {samples[OURS]} | {peer}: {samples[peer]} "
            f"| **{best / samples[OURS].median:.2f}** | {JOBS[key].goal or ''} | {limit} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", help="only those whose names start like this")
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 14 GB")
    parser.add_argument("--json", type=Path, help="where to write every sample, for chart.py")
    options = parser.parse_args()
    keys = options.jobs or [key for key in JOBS if "gpu" not in key or torch.cuda.is_available()]
    results = {}
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as temporary:
        folder = Path(temporary).resolve()
        loop = bare.build(folder)
        for workload in ("large", "small"):
            chosen = [key for key in keys if key.startswith(workload)]
            bench = Bench(workload, folder, loop, options.rounds, options.peers) if chosen else None
            for key in chosen:
                results[key] = JOBS[key].run(bench)
                print_details(JOBS[key], results[key])
    print_summary(results)
    if options.json:
        raw = {
            JOBS[k].title: {n: asdict(s) for n, s in each.items()} for k, each in results.items()
        }
        options.json.write_text(json.dumps(raw))


if __name__ == "__main__":
    main()
