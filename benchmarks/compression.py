"""`compress=True` on real weights and real training steps, beside ZipNN and our plain file."""

import argparse
import mmap
import os
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import torch
import transformers
import zipnn
from measuring import Samples, interleave, row, warm

import portackpt
from portackpt import _core

GPT2 = "distilbert/distilgpt2"  # the only model that the codec was tuned on
OTHERS = ["google-t5/t5-small", "google/vit-base-patch16-224", "openai/whisper-base"]
RATE = 300e6


def weights(name, dtype):
    """Each stored tensor once."""
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    return {key: value.detach().to(dtype, copy=True) for key, value in model.named_parameters()}


class Training:
    """distilgpt2 learns this project's manual."""

    def __init__(self, dtype, rate):
        torch.manual_seed(0)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=dtype).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, fused=True)
        pages = sorted((Path(__file__).parents[1] / "docs/reference").glob("*.md"))
        text = "".join(page.read_text() for page in pages)
        tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
        self.batches = iter(tokenizer(text, return_tensors="pt").input_ids.split(32, 1))

    def step(self):
        tokens = next(self.batches)
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def moments():
    run = Training(torch.float32, 1e-5)
    for _ in range(5):
        run.step()
    states = enumerate(run.optimizer.state.values())
    return {f"{n}.{key}": state[key] for n, state in states for key in ("exp_avg", "exp_avg_sq")}


def size_of(tensors):
    return sum(each.nbytes for each in tensors.values())


def assert_same(loaded, tensors):
    assert all(torch.equal(loaded[key], value) for key, value in tensors.items())


class ZipNN:
    """Its own bytes for each tensor, back to back, which is faster than its safetensors files."""

    def __init__(self, tensors, path):
        self.tensors, self.path = tensors, path
        self.codec = zipnn.ZipNN("HUFFMAN", "torch", threads=_core.usable_cores())

    def prepare(self):
        """It changes the tensors that it compresses. The copy is not timed."""
        self.copies = [each.clone() for each in self.tensors.values()]

    def save(self):
        with open(self.path, "wb") as file:
            self.sizes = [file.write(self.codec.compress(each)) for each in self.copies]

    def load(self):
        with open(self.path, "rb") as file:
            view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        loaded = {}
        for key, size in zip(self.tensors, self.sizes, strict=True):
            loaded[key], view = self.codec.decompress(view[:size]), view[size:]
        return loaded


def against_zipnn(label, tensors, folder, rounds):
    ours, peer, size = folder / "ours.h5", ZipNN(tensors, folder / "peer.znn"), size_of(tensors)

    def before(name):
        (ours if name == "ours" else peer.path).unlink(missing_ok=True)
        os.sync()
        if name == "peer":
            peer.prepare()

    def save():
        portackpt.save(tensors, ours, compress=True, fsync=False)

    saves = interleave({"ours": save, "peer": peer.save}, rounds, before, needs=2 * size)
    works = {"ours": lambda: portackpt.load(ours), "peer": peer.load}
    loads = interleave(works, rounds, needs=2 * size)
    for work in works.values():
        assert_same(work(), tensors)
    shares = " | ".join(f"{path.stat().st_size / size:.1%}" for path in (ours, peer.path))
    row(label, f"{size / 1e6:.0f} | {shares} | {ratio(saves)} | {ratio(loads)}")
    ours.unlink()
    peer.path.unlink()


def ratio(samples):
    ours, other = (1000 * each.median for each in samples.values())
    return f"{ours:.0f}, {other:.0f} | **{other / ours:.2f}**"


def sizes(folder, rounds):
    row("Data", "MB | Ours | ZipNN | Save, ZipNN's | Times as fast | Load, ZipNN's | Times as fast")
    for name in [GPT2, *OTHERS]:
        for dtype in (torch.bfloat16, torch.float32):
            label = f"{name.partition('/')[2]}, {str(dtype).partition('.')[2]}"
            against_zipnn(label, weights(name, dtype), folder, rounds)
    against_zipnn("distilgpt2's AdamW moments, float32", moments(), folder, rounds)


class SlowStore(fsspec.AbstractFileSystem):
    """An object store in memory, all of whose requests share one line of `RATE` bytes a second."""

    protocol, async_impl, mirror_sync_methods = "slow", True, False

    def __init__(self, **options):
        super().__init__(**options)
        self.objects, self._free_at, self._lock = {}, 0.0, threading.Lock()

    def wait(self, size):
        with self._lock:
            self._free_at = done = max(self._free_at, time.perf_counter()) + size / RATE
        time.sleep(max(0, done - time.perf_counter()))

    def _open(self, path, mode, **options):
        return SlowUpload(self, path)

    def ls(self, path, detail=True, **options):
        names = [name for name in self.objects if f"{name}/".startswith(f"{path.rstrip('/')}/")]
        sizes = {name: sum(map(len, self.objects[name])) for name in names}
        infos = [{"name": name, "size": sizes[name], "type": "file"} for name in names]
        return infos if detail else names

    def joined(self, path):
        """Not while it is written, since that would be no part of the line's time."""
        with self._lock:
            self.objects[path] = [b"".join(self.objects[path])]
        return self.objects[path][0]

    def cat_file(self, path, start=None, end=None):
        self.wait(len(data := memoryview(self.joined(path))[start:end]))
        return data


class SlowUpload:
    def __init__(self, store, path):
        self.store, self.path, self.parts = store, path, []

    def write(self, data):
        self.store.wait(len(data))
        self.parts.append(data)
        return len(data)

    def close(self):
        pass

    def commit(self):
        self.store.objects[self.path] = self.parts


def against_plain(label, tensors, place, rounds, **options):
    names = {compress: f"{place}/{compress}.h5" for compress in (True, False)}

    def before(compress):
        Path(names[compress]).unlink(missing_ok=True)
        os.sync()

    def saver(compress):
        return lambda: portackpt.save(tensors, names[compress], compress=compress, **options)

    needs = 2 * size_of(tensors)
    saves = interleave({each: saver(each) for each in names}, rounds, before, needs=needs)
    works = {each: lambda name=name: portackpt.load(name) for each, name in names.items()}
    for work in works.values():
        assert_same(work(), tensors)
    loads = interleave(works, rounds, needs=needs)
    ours, plain = (fsspec.url_to_fs(name)[0].size(name) for name in names.values())
    more = (f"{(each[True].peak - each[False].peak) / 1e6:.0f}" for each in (saves, loads))
    more = ", ".join(more) if isinstance(place, Path) else ""  # the store's own would count
    row(label, f"{ours / plain:.2%} | {ratio(saves)} | {ratio(loads)} | {more}")
    for each in names:
        before(each)


def plain(folder, rounds):
    row("Data", "Size | Save, plain | Times as fast | Load, plain | Times as fast | More MB")
    fsspec.register_implementation("slow", SlowStore)
    half = weights(OTHERS[1], torch.bfloat16)
    against_plain("ViT in bfloat16, at 300 MB/s", half, "slow://bucket", min(rounds, 3))
    against_plain("The same on the disk, durable", half, folder, rounds)
    copies = {f"{n}.{key}": each.clone() for n in range(12) for key, each in half.items()}
    against_plain("Twelve copies of it, durable", copies, folder, min(rounds, 3))
    del copies
    noise = {str(n): torch.randint(1 << 62, (1 << 19,)) * 5 for n in range(128)}
    against_plain("Random bits, durable", noise, folder, rounds)
    against_plain("Random bits, `fsync=False`", noise, folder, rounds, fsync=False)
    small = {str(n): torch.randn(1 << 15).bfloat16() for n in range(4000)}
    against_plain("4,000 tensors of 64 KiB, durable", small, folder, rounds)


def against_base(label, tensors, change, folder, rounds):
    """`change` returns the bytes that it has changed."""
    base, whole, new = (folder / name for name in ("base.h5", "whole.h5", "new.h5"))
    portackpt.save(tensors, base, compress=True)
    changed = change()
    works = {
        new: lambda: portackpt.save(tensors, new, base=base, compress=True),
        whole: lambda: portackpt.save(tensors, whole),
    }
    warm(base)
    saves = interleave(works, rounds, lambda path: path.unlink(missing_ok=True))
    assert_same(portackpt.load(new), tensors)
    warm(whole)
    works = {path: lambda path=path: portackpt.load(path) for path in works}
    loads = interleave(works, rounds, needs=2 * size_of(tensors))
    shares = (f"{each / whole.stat().st_size:.2%}" for each in (changed, new.stat().st_size))
    more = (saves[new].peak - saves[whole].peak) / 1e6
    row(label, f"{' | '.join(shares)} | {ratio(saves)} | {ratio(loads)} | {more:.0f}")
    for path in (new, whole, base):
        path.unlink()


def scatter(tensors, share):
    changed = 0
    for each in tensors.values():
        chosen = torch.rand(each.numel()) < share
        each.view(-1).view(torch.int16)[chosen] += 1
        changed += 2 * int(chosen.sum())
    return changed


def deltas(folder, rounds):
    row("Change", "Changed | File | Save, whole | Times as fast | Load, whole | Times as fast | MB")
    half = weights(OTHERS[1], torch.bfloat16)
    against_base("1% of ViT's bfloat16", half, lambda: scatter(half, 0.01), folder, rounds)
    many = {f"{n}.{key}": each.clone() for n in range(6) for key, each in half.items()}
    against_base("20% of six copies", many, lambda: scatter(many, 0.2), folder, min(rounds, 3))
    many.clear()
    table = {"embedding": weights(GPT2, torch.float32)["wte.weight"]}

    def rewrite():
        rows = torch.randperm(len(table["embedding"]))[:500]
        table["embedding"][rows] += 0.01 * torch.randn(500, 768)
        return table["embedding"][rows].nbytes

    against_base("500 rows of an embedding", table, rewrite, folder, rounds)
    replay = {"frames": torch.randint(256, (40_000, 84, 84), dtype=torch.uint8)}

    def append():
        frames = torch.randint(256, (2000, 84, 84), dtype=torch.uint8)
        replay["frames"] = torch.cat([replay["frames"], frames[:1000]])
        replay["frames"][7000:8000] = frames[1000:]
        return frames.nbytes

    against_base("A replay array, rewritten and grown", replay, append, folder, rounds)


def fine_tune(folder, rounds, steps=100):
    """Every step is saved, loaded and compared."""
    run, written, bases, saves = Training(torch.bfloat16, 1e-6), 0, [], Samples()
    portackpt.save(run.model, folder / "whole.h5")
    whole = (folder / "whole.h5").stat().st_size
    options = {"incremental": True, "compress": True, "background": False}
    with portackpt.CheckpointManager(folder / "run", 2, **options) as manager:
        for step in range(steps):
            run.step()
            saves.take(lambda step=step: manager.save(step, run.model))
            written += (size := os.path.getsize(manager.path(step)))
            bases += [step] * (size > whole / 2)
            loaded = portackpt.load(manager.path(step), trusted=["transformers"])
            assert_same(loaded.state_dict(), run.model.state_dict())
    row(f"{steps} steps in bfloat16 at a rate of 1e-6", f"{written / 1e6:.0f} MB")
    row("As whole saves", f"{steps * whole / 1e6:.0f} MB, {steps * whole / written:.1f} times that")
    row("Steps that became a base", bases)
    row("A save, ms", saves)


PARTS = {each.__name__: each for each in (sizes, plain, deltas, fine_tune)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--folder", default=".")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            PARTS[name](Path(folder).absolute(), options.rounds)


if __name__ == "__main__":
    main()
