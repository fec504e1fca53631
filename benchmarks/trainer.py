"""How long a checkpoint stalls a Hugging Face Trainer that fine-tunes GPT-2 with AdamW.

python benchmarks/trainer.py [--folder build] [--rounds 6] [--model openai-community/gpt2]

One run takes turns at the ways to save, with three steps after each. Those steps are timed too,
since a background save competes with them for the cores.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
import transformers
from measuring import Samples, prime, row

from portackpt.huggingface import TrainerMixin

WAYS = ("no checkpoint", "stock Trainer", "TrainerMixin", "TrainerMixin, blocking")
STEPS = 3


class Timed(TrainerMixin, transformers.Trainer):
    def __init__(self, **options):
        super().__init__(**options)
        self.stalls, self.spans = ({way: Samples() for way in WAYS} for _ in range(2))
        self.last = None

    def _save_checkpoint(self, model, trial):
        if self.last:
            way, start = self.last
            self.spans[way].seconds.append(time.perf_counter() - start)
        if self.state.global_step == self.state.max_steps:
            return
        self.clear()
        number, place = divmod(self.state.global_step // STEPS - 1, len(WAYS))
        way = WAYS[(number + place) % len(WAYS)]
        self.background_saves = way == "TrainerMixin"
        self.last = way, time.perf_counter()
        if way == "stock Trainer":
            transformers.Trainer._save_checkpoint(self, model, trial)
        elif way != "no checkpoint":
            super()._save_checkpoint(model, trial)
        self.stalls[way].seconds.append(time.perf_counter() - self.last[1])

    def clear(self):
        """So that no way pays for the files of the one before."""
        for folder in Path(self.args.output_dir).glob("checkpoint-*"):
            if not (folder / "trainer_state.json").exists():
                raise SystemExit(f"a save takes over {STEPS} steps on this disk; raise STEPS")
            shutil.rmtree(folder)
        os.sync()
        prime(16 * self.model.num_parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--model", default="openai-community/gpt2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        steps = STEPS * (len(WAYS) * options.rounds + 1)
        trainer = Timed(
            model=transformers.AutoModelForCausalLM.from_pretrained(options.model),
            args=transformers.TrainingArguments(
                folder,
                max_steps=steps,
                save_steps=STEPS,
                per_device_train_batch_size=1,
                disable_tqdm=True,
            ),
            train_dataset=[{"input_ids": x, "labels": x} for x in torch.randint(999, (steps, 64))],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    stock, idle = trainer.stalls["stock Trainer"].median, trainer.spans["no checkpoint"]
    row("Way", f"Stall, ms | Of the stock stall | With the next {STEPS} steps, ms")
    row(WAYS[0], f"| | {idle}")
    for way in WAYS[1:]:
        stall = trainer.stalls[way]
        row(way, f"{stall} | {stall.median / stock:.2f} | {trainer.spans[way]}")


if __name__ == "__main__":
    main()
