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
import torch
import workloads
from measuring import evict, interleave, sync, warm
from peers import LOADERS, SAVERS

import portackpt

OURS, DIRECT, BARE = "portackpt", "portackpt, cache=False", "bare loop"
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

    def _reading(self, works, prepare, target=None, needs=3):
        """Each work takes its own format's path. The first round also checks what came back."""
        works = self._chosen(works)
        files = {
            name: self.file(LOADERS[name].saver if name in LOADERS else name.partition(",")[0])
            for name in works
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
        return interleave(calls, self._rounds, before, check, needs * self._size)

    def load(self, cold):
        works = {OURS: portackpt.load, BARE: partial(self.bare.load, cold=cold)}
        works |= {DIRECT: partial(portackpt.load, cache=False)} if cold else {}
        works |= {name: loader.load for name, loader in LOADERS.items()}
        return self._reading(works, evict if cold else warm)

    def map(self, verify):
        works = {OURS: partial(portackpt.load, mmap=True, verify=verify)}
        works |= {BARE: self.bare.check} if verify else {}
        works |= {name: loader.read for name, loader in LOADERS.items() if loader.maps}
        return self._reading(works, functools.cache(warm), needs=0)

    def resume(self):
        """The real model and a fresh AdamW, against `torch.load` and `load_state_dict`."""
        with torch.enable_grad():
            saved, run = workloads.gpt2(trained=True), workloads.gpt2(trained=False)
        ours, theirs = self._folder / "resume.h5", self._folder / "resume.pt"
        portackpt.save(saved, ours)
        torch.save({name: each.state_dict() for name, each in saved.items()}, theirs)

        def with_torch(mmap):
            states = torch.load(theirs, mmap=mmap)
            for name, each in run.items():
                each.load_state_dict(states[name])
            for state in run["optimizer"].state.values() if mmap else ():
                state.update({key: value.clone() for key, value in state.items()})
            return states

        def before(name):
            warm(ours if name == OURS else theirs)
            run["optimizer"].state.clear()

        def check(name, _, number):
            for key in saved if number == 0 else ():
                states = [each[key].state_dict() for each in (run, saved)]
                torch.testing.assert_close(*(s.get("state", s) for s in states), rtol=0, atol=0)

        works = {OURS: partial(portackpt.restore, run, ours)}
        works |= {"torch": partial(with_torch, False), "torch, mmap": partial(with_torch, True)}
        for path in (ours, theirs):
            evict(path)
        return interleave(works, self._rounds, before, check, 2 * self._size)

    def restore(self, verify):
        target = {name: torch.zeros_like(tensor) for name, tensor in self.tensors.items()}
        works = {
            OURS: partial(portackpt.restore, target, verify=verify),
            BARE: partial(self.bare.restore, verify=verify),
            **{name: partial(loader.restore, target) for name, loader in LOADERS.items()},
        }
        return self._reading(works, warm, target=target, needs=2)

    def save(self, durable):
        path = self._folder / "new"

        def remove(*_):
            path.unlink()
            os.sync()

        works = self._chosen(self._savers(durable))
        calls = {name: partial(work, str(path)) for name, work in works.items()}
        return interleave(calls, self._rounds, after=remove, needs=3 * self._size)


@dataclass
class Job:
    title: str
    run: object

    def __post_init__(self):
        self.title += SETTING


JOBS = {
    "large-load": Job("large load, warm, verified", lambda b: b.load(cold=False)),
    "large-cold": Job("large load, cold cache, verified", lambda b: b.load(cold=True)),
    "large-durable": Job("large save, durable", lambda b: b.save(durable=True)),
    "large-save": Job("large save, fsync=False", lambda b: b.save(durable=False)),
    "large-map": Job("large load, mmap=True, verify=False", lambda b: b.map(verify=False)),
    "large-checked-map": Job("large load, mmap=True, verified", lambda b: b.map(verify=True)),
    "large-restore": Job("large restore, verified first", lambda b: b.restore(verify=True)),
    "large-fill": Job("large restore, verify=False", lambda b: b.restore(verify=False)),
    "large-resume": Job("resuming GPT-2 into a fresh AdamW, verified", Bench.resume),
    "small-load": Job("small load, verified", lambda b: b.load(cold=False)),
    "small-save": Job("small save, fsync=False", lambda b: b.save(durable=False)),
}


def print_details(job, samples):
    print(f"\n{job.title}\n\n| | ms, median (range) | Peak MB | Time / ours |\n|---|--:|--:|--:|")
    for name, each in sorted(samples.items(), key=lambda item: item[1].median):
        ratio = each.median / samples[OURS].median
        print(f"| {name} | {each} | {each.peak / 1e6:.0f} | {ratio:.2f} |", flush=True)


def print_summary(results):
    print("\n| Job | Ours, ms | Fastest peer, ms | Peer / ours | Bare loop, ms |")
    print("|---|--:|---|--:|--:|")
    for key, samples in results.items():
        peer = min(samples.keys() - {OURS, BARE, DIRECT}, key=lambda name: samples[name].median)
        best = samples[peer].median
        limit = samples.get(BARE, "")
        print(
            f"| {JOBS[key].title} | {samples[OURS]} | {peer}: {samples[peer]} "
            f"| **{best / samples[OURS].median:.2f}** | {limit} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="+", help="only those whose names start like this")
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 14 GB")
    parser.add_argument("--json", type=Path, help="where to write every sample, for chart.py")
    options = parser.parse_args()
    keys = options.jobs or list(JOBS)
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
