"""A run that is stopped twice ends bit for bit as one that never stopped. `make demo` runs it.

The model counts its steps and anneals a temperature. The loop keeps a list, an object and a NumPy
array under names of its own. Every argument of `save` and `restore` has its default.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from demo import CONTEXT, PRETRAINED, TEXT, fingerprint, pretrained, small_model
from torch import nn

import portackpt

STOPS, STEPS = (2, 4), 6


class Annealed(nn.Module):
    def __init__(self, net, temperature=2.0):
        super().__init__()
        self.net, self.temperature, self.calls = net, temperature, 0

    def forward(self, tokens):
        self.calls += 1
        self.temperature = max(1.0, self.temperature * 0.9)
        tokens = tokens[self.calls :][:10]
        if isinstance(self.net, nn.Sequential):
            logits, targets = self.net(tokens[:-1].unfold(0, CONTEXT, 1)), tokens[CONTEXT:]
        else:
            logits, targets = self.net(tokens[None, :-1]).logits[0], tokens[1:]
        return nn.functional.cross_entropy(logits / self.temperature, targets)


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.best, self.waited = patience, float("inf"), 0

    def should_stop(self, loss):
        self.waited = 0 if loss < self.best else self.waited + 1
        self.best = min(self.best, loss)
        return self.waited >= self.patience


def train(file, until):
    """Goes on from the file if there is one, and prints a digest of all that the run has."""
    torch.manual_seed(0)
    net, tokenizer = pretrained() or (small_model(), None)
    tokens = torch.tensor(tokenizer.encode(TEXT) if tokenizer else list(TEXT.encode()))
    model = Annealed(net).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    history, stopper, norms = [], EarlyStopping(patience=STEPS), np.zeros(STEPS)
    run = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}
    run |= {"history": history, "stopper": stopper, "norms": norms}
    if file.exists():
        portackpt.restore(run, file)

    for step in range(len(history), until):
        loss = model(tokens)
        loss.backward()
        limit = norms[:step].mean() if step else 100.0
        norms[step] = nn.utils.clip_grad_norm_(model.parameters(), limit).item()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
        print(f"  step {model.calls}: loss {history[-1]:.6f}, temperature {model.temperature:.3f}")
        if stopper.should_stop(history[-1]):
            break

    portackpt.save(run, file)
    state = fingerprint(model), model.calls, model.temperature, history, vars(stopper), list(norms)
    name = PRETRAINED if tokenizer else "a small model"
    print(f"  {name} is saved: {hashlib.sha256(repr(state).encode()).hexdigest()}")


def in_a_new_process(file, until):
    printed = subprocess.check_output([sys.executable, __file__, file, str(until)], text=True)
    print(printed, end="", flush=True)
    return printed.split()[-1]


def main():
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]), int(sys.argv[2]))
        return
    with tempfile.TemporaryDirectory() as folder:
        print("A run that never stops", flush=True)
        expected = in_a_new_process(Path(folder, "whole.h5"), STEPS)
        print("The same run, in three processes", flush=True)
        ends = [in_a_new_process(Path(folder, "stopped.h5"), until) for until in (*STOPS, STEPS)]
    if ends[-1] != expected:
        sys.exit("The two runs ended differently")
    print("Both runs ended the same, bit for bit")


if __name__ == "__main__":
    main()
