"""Checkpoints of a LoRA run with and without `incremental`, and its cost where all changes."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from measuring import evict, interleave, row

import portackpt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.s3 import BUCKET, s3_server


class Run:
    """distilgpt2 under AdamW: with adapters on its attention, or with every weight trained."""

    def __init__(self, *, lora):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        if lora:
            config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
            model = peft.get_peft_model(model, config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        self.state = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}
        self.train()

    def train(self):
        model, optimizer = self.state["model"], self.state["optimizer"]
        tokens = torch.randint(50_000, (1, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


class Small:
    """4,000 tensors of 64 KiB, which all change."""

    def __init__(self):
        self.state = {str(n): torch.randn(1 << 14) for n in range(4000)}

    def train(self):
        torch._foreach_add_(list(self.state.values()), 1)


def compare(label, works, run, rounds, before=None):
    """The first of `works` is the plain way."""
    samples = interleave(works, rounds, before=before or (lambda name: run.train()))
    plain, other = samples.values()
    row(label, f"{plain} | {other} | {plain.median / other.median:.2f}")


def saves(label, run, folder, rounds, *, cold=False):
    base, plain, new = (folder / name for name in ("base.h5", "plain.h5", "new.h5"))
    portackpt.save(run.state, base)
    portackpt.save(run.state, new, base=base)

    def before(name):
        run.train()
        (plain if name == "plain" else new).unlink(missing_ok=True)
        os.sync()
        if cold:
            evict(base)

    works = {
        "plain": lambda: portackpt.save(run.state, plain),
        "base": lambda: portackpt.save(run.state, new, base=base),
    }
    compare(label, works, run, rounds, before)
    return new.stat().st_size, base.stat().st_size


def managed(label, run, folder, rounds, *, background):
    """Until the file is durable and the old ones are deleted."""
    steps = itertools.count()

    def saver(incremental):
        directory = f"{folder}/{os.urandom(4).hex()}"
        manager = portackpt.CheckpointManager(
            directory, 2, background=background, incremental=incremental
        )

        def save():
            manager.save(next(steps), run.state)
            manager.wait()

        for _ in range(3):
            save()
            run.train()
        return save

    compare(label, {"plain": saver(False), "incremental": saver(True)}, run, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--url", help="time only the LoRA run's manager, here; its files are left")
    options = parser.parse_args()
    row("Durable save", "Plain, ms | Incremental, ms | Times as fast")
    if options.url:
        managed("LoRA: manager, URL", Run(lora=True), options.url, options.rounds, background=True)
        return
    runs = {
        "LoRA": lambda: Run(lora=True),
        "All trained": lambda: Run(lora=False),
        "4,000 small tensors": Small,
    }
    for name, make in runs.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            common = make(), Path(folder), options.rounds
            new, whole = saves(f"{name}: save", *common)
            saves(f"{name}: save, base not cached", *common, cold=True)
            managed(f"{name}: manager", *common, background=True)
            managed(f"{name}: manager, background=False", *common, background=False)
            row(f"{name}: bytes", f"{whole:,} | {new:,} | {new / whole:.2%}")
    if shutil.which("weed"):
        with (
            tempfile.TemporaryDirectory(dir=options.folder) as data,
            s3_server(Path(data).absolute()),
        ):
            url = f"s3://{BUCKET}"
            managed("LoRA: manager, S3", Run(lora=True), url, options.rounds, background=True)


if __name__ == "__main__":
    main()
