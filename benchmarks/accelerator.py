"""Loading, restoring and saving on a GPU, beside torch, safetensors and a bare pinned copy.

Without a GPU it runs on the tests' simulated device. That shows that it works, and no speed.
"""

import argparse
import importlib
import tempfile
import time
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import workloads
from measuring import Samples, warm

import portackpt

OURS, BARE = "portackpt", "bare pinned copy"


def compare(title, works, rounds, device, after=lambda name, result: None):
    """Interleaved, after one round that is not counted. Each time ends when the device is idle."""
    samples, names = {name: Samples() for name in works}, list(works)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            start = time.perf_counter()
            result = works[name]()
            if device.type != "sim":
                torch.accelerator.synchronize()
            samples[name].seconds += [time.perf_counter() - start] if number else []
            after(name, result)
            del result
    print(f"\n{title}\n\n| | ms, median (range) | Time / ours |\n|---|--:|--:|")
    for name, each in samples.items():
        print(f"| {name} | {each} | {each.median / samples[OURS].median:.2f} |", flush=True)


def measure(folder, device, rounds):
    is_real = device.type != "sim"
    host = {name: t if is_real else t[:64].clone() for name, t in workloads.large().items()}
    tensors = {name: tensor.to(device) for name, tensor in host.items()}
    pinned = torch.zeros(workloads.size_of(host), dtype=torch.uint8, pin_memory=is_real)
    block = pinned.to(device)
    ours, theirs, safe, new = (str(folder / name) for name in ("a.h5", "a.pt", "a.st", "new"))
    portackpt.save(host, ours)
    torch.save(host, theirs)
    safetensors.torch.save_file(host, safe)
    for path in (ours, theirs, safe):
        warm(path)

    def directly(read):
        """The peers cannot put storages on the simulated device, so there they go by the host."""
        return read(str(device)) if is_real else {n: t.to(device) for n, t in read("cpu").items()}

    def from_device(save):
        save(tensors if is_real else {name: each.cpu() for name, each in tensors.items()}, new)

    def copy_in(read):
        for name, tensor in read().items():
            tensors[name].copy_(tensor)

    def check(name, loaded):
        got = loaded if isinstance(loaded, dict) else tensors
        assert all(torch.equal(got[key].cpu(), value) for key, value in host.items()), name

    def finish(name, result):
        if hasattr(result, "result"):
            result.result()
        Path(new).unlink(missing_ok=True)

    up, down = partial(block.copy_, pinned, True), partial(pinned.copy_, block, True)
    loads = {
        OURS: partial(portackpt.load, ours, device=device),
        "torch": partial(directly, partial(torch.load, theirs)),
        "safetensors": partial(directly, partial(safetensors.torch.load_file, safe)),
    }
    restores = {
        OURS: partial(portackpt.restore, tensors, ours),
        "torch": partial(copy_in, partial(torch.load, theirs, mmap=True)),
        "safetensors": partial(copy_in, partial(safetensors.torch.load_file, safe)),
    }
    saves = {
        OURS: partial(portackpt.save, tensors, new, fsync=False),
        "torch": partial(from_device, torch.save),
        "safetensors": partial(from_device, safetensors.torch.save_file),
    }
    stalls = {
        OURS: partial(portackpt.save_async, tensors, new, fsync=False),
        "torch, cpu()": lambda: [tensor.cpu() for tensor in tensors.values()],
    }
    print(f"{pinned.nbytes / 1e6:,.0f} MB on {device}")
    compare("Load, warm, verified", loads | {BARE: up}, rounds, device, check)
    compare("Restore, verified first", restores | {BARE: up}, rounds, device, check)
    compare("Save, fsync=False", saves | {BARE: down}, rounds, device, finish)
    compare("The background save's stall", stalls | {BARE: down}, rounds, device, finish)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 6 GB")
    options = parser.parse_args()
    found = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()]
    device = torch.device(found[0], 0) if found else importlib.import_module("simdevice").SIM
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder:
        measure(Path(folder), device, options.rounds)


if __name__ == "__main__":
    main()
