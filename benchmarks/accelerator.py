"""Loading, restoring and saving on a GPU, beside torch, safetensors and a bare pinned copy.

Without a GPU it runs on the tests' simulated device. That shows that it works, and no speed.
"""

import argparse
import importlib
import importlib.util
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import workloads
from measuring import Samples, evict, sync, warm

import portackpt

OURS, BARE = "portackpt", "bare pinned copy"


def find_peers():
    """How each saves, reads onto a device, and reads without a copy."""
    peers = {"torch": (torch.save, torch.load, partial(torch.load, mmap=True))}
    if importlib.util.find_spec("safetensors"):
        from safetensors.torch import load_file, save_file

        peers["safetensors"] = save_file, load_file, load_file
    else:
        print("Skipped safetensors, which is not installed")
    return peers


def show(title, samples):
    print(f"\n{title}\n\n| | ms, median (range) | Time / first row |\n|---|--:|--:|")
    first = next(iter(samples.values())).median
    for name, each in samples.items():
        print(f"| {name} | {each} | {each.median / first:.2f} |", flush=True)


class Bench:
    """One workload, on the device and in each library's file."""

    def __init__(self, host, folder, device, peers, options):
        self.host, self.device, self.peers, self.options = host, device, peers, options
        self.is_real = device.type != "sim"
        self.tensors = {name: tensor.to(device) for name, tensor in host.items()}
        self.title = f"{len(host):,} tensors, {workloads.size_of(host) / 1e6:,.0f} MB"
        self.new = str(folder / "new")
        self.paths = {name: str(folder / name) for name in (OURS, *peers)}
        portackpt.save(host, self.paths[OURS], fsync=False)
        for name, (save, _, _) in peers.items():
            save(host, self.paths[name])
        for path in self.paths.values():
            sync(path)
            warm(path)

    def wait(self):
        if self.is_real:
            torch.accelerator.synchronize()

    def compare(self, title, works, after, before=lambda name: None):
        """Interleaved, after one round that is not counted. A time ends when the device is idle.

        There is always one counted round, and no further one that would overrun `--seconds`.
        """
        samples, names = {name: Samples() for name in works}, list(works)
        began = time.perf_counter()
        for number in range(self.options.rounds + 1):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                before(name)
                self.wait()
                start = time.perf_counter()
                result = works[name]()
                self.wait()
                samples[name].seconds += [time.perf_counter() - start] if number else []
                after(name, result, number)
                del result
            spent = time.perf_counter() - began
            if number and spent + spent / (number + 1) > self.options.seconds:
                break
        show(f"{title}: {self.title}, rounds: {number}", samples)

    def check(self, name, loaded, number):
        """Only in the round that is not counted, since it takes longer than the work."""
        if name != BARE and not number:
            got = loaded if isinstance(loaded, dict) else self.tensors
            assert all(torch.equal(got[key].cpu(), value) for key, value in self.host.items()), name

    def finish(self, name, result, number):
        if hasattr(result, "result"):
            result.result()
        Path(self.new).unlink(missing_ok=True)

    def loads(self):
        def directly(read, path):
            """A peer cannot put storages on the simulated device, so there it goes by the host."""
            if self.is_real:
                return read(path, str(self.device))
            return {name: each.to(self.device) for name, each in read(path, "cpu").items()}

        return {OURS: partial(portackpt.load, self.paths[OURS], device=self.device)} | {
            name: partial(directly, read, self.paths[name])
            for name, (_, read, _) in self.peers.items()
        }

    def time_loads(self, bare):
        self.compare("Load, warm, verified", self.loads() | bare, self.check)

    def time_cold_loads(self):
        self.compare(
            "Load, cold, verified", self.loads(), self.check, lambda name: evict(self.paths[name])
        )

    def time_compressed_loads(self):
        portackpt.save(self.tensors, self.new, compress=True)
        paths = {"not compressed": self.paths[OURS], "compress=True": self.new}
        works = {n: partial(portackpt.load, p, device=self.device) for n, p in paths.items()}
        share = os.path.getsize(self.new) / os.path.getsize(self.paths[OURS])
        for state, prepare in (("warm", warm), ("cold", evict)):
            title = f"Load, {state}, compressed to {share:.0%}"
            self.compare(title, works, self.check, lambda n, prepare=prepare: prepare(paths[n]))
        os.unlink(self.new)

    def time_restores(self, bare):
        def copy_in(read, path):
            for name, tensor in read(path).items():
                self.tensors[name].copy_(tensor)

        def clear(name):
            for tensor in self.tensors.values() if name != BARE else ():
                tensor.zero_()

        works = {OURS: partial(portackpt.restore, self.tensors, self.paths[OURS])} | {
            name: partial(copy_in, read, self.paths[name])
            for name, (_, _, read) in self.peers.items()
        }
        self.compare("Restore, verified first", works | bare, self.check, clear)

    def time_saves(self, bare, *, fsync):
        def with_peer(save):
            tensors = self.tensors
            save(tensors if self.is_real else {n: t.cpu() for n, t in tensors.items()}, self.new)
            if fsync:
                sync(self.new)

        works = {OURS: partial(portackpt.save, self.tensors, self.new, fsync=fsync)} | {
            name: partial(with_peer, save) for name, (save, _, _) in self.peers.items()
        }
        self.compare("Save, durable" if fsync else "Save, fsync=False", works | bare, self.finish)

    def time_stalls(self, bare):
        works = {
            OURS: partial(portackpt.save_async, self.tensors, self.new, fsync=False),
            "torch, cpu()": lambda: [tensor.cpu() for tensor in self.tensors.values()],
        }
        self.compare("The background save's stall", works | bare, self.finish)

    def time_forks(self):
        """It has to come before any other background save, whose buffer would still be there."""

        def forks():
            samples = Samples()
            for _ in range(self.options.rounds):
                start = time.perf_counter()
                if (child := os.fork()) == 0:
                    os._exit(0)
                samples.seconds.append(time.perf_counter() - start)
                assert os.waitpid(child, 0)[1] == 0
            return samples

        samples = {"before any background save": forks()}
        self.finish(OURS, portackpt.save_async(self.tensors, self.new, fsync=False), 0)
        samples["after one"] = forks()
        show(f"A fork, as of a DataLoader's worker: {self.title}", samples)


def time_large(bench):
    size = workloads.size_of(bench.host)
    pinned = torch.zeros(size, dtype=torch.uint8, pin_memory=bench.is_real)
    block = pinned.to(bench.device)
    up = {BARE: partial(block.copy_, pinned, True)}
    down = {BARE: partial(pinned.copy_, block, True)}
    bench.time_loads(up)
    bench.time_restores(up)
    bench.time_cold_loads()
    bench.time_compressed_loads()
    bench.time_saves(down, fsync=False)
    bench.time_saves({}, fsync=True)
    bench.time_forks()
    bench.time_stalls(down)


def time_small(bench):
    bench.time_loads({})
    bench.time_restores({})
    bench.time_saves({}, fsync=False)
    bench.time_stalls({})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20, help="for each of the 12 comparisons")
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 6 GB")
    parser.add_argument("--shrink", type=int, help="divides the workloads; 64 without a GPU")
    options = parser.parse_args()
    found = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()]
    device = torch.device(found[0], 0) if found else importlib.import_module("simdevice").SIM
    shrink, peers = options.shrink or (1 if found else 64), find_peers()
    print(f"On {torch.get_device_module(device).get_device_name(0) if found else device}")
    for make, measure in ((workloads.large, time_large), (workloads.small, time_small)):
        with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder:
            measure(Bench(make(shrink=shrink), Path(folder), device, peers, options))


if __name__ == "__main__":
    main()
