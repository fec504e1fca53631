"""Train a few steps and save; rebuild in a second process, from the file alone, and go on.

Run it with `make demo`. It needs about 2 GB of temporary disk space.
"""

import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import portackpt

PRETRAINED = "distilbert/distilgpt2"
TEXT = "A checkpoint should outlive the process that wrote it, and the device that it ran on."
PROMPT = "A checkpoint should"
CONTEXT = 4  # bytes that the small model looks back


def pretrained():
    """The model and its tokenizer, or None if they cannot be had."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
        return AutoModelForCausalLM.from_pretrained(PRETRAINED, use_kernels=False), tokenizer
    except (ImportError, OSError):
        return None


def small_model():
    """Predicts a byte from the ones before it."""
    return nn.Sequential(
        nn.Embedding(128, 64),
        nn.Flatten(),
        nn.Linear(CONTEXT * 64, 1024),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(1024, 128),
    )


def train_step(model, optimizer, tokens):
    model.train()
    if isinstance(model, nn.Sequential):
        logits, targets = model(tokens[:-1].unfold(0, CONTEXT, 1)), tokens[CONTEXT:]
    else:
        logits, targets = model(tokens[None, :-1]).logits[0], tokens[1:]
    loss = nn.functional.cross_entropy(logits, targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def generate(model):
    model.eval()
    if isinstance(model, nn.Sequential):
        text = list(PROMPT.encode())
        for _ in range(40):
            text.append(int(model(torch.tensor([text[-CONTEXT:]])).argmax()))
        return bytes(text).decode()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


def fingerprint(model):
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy())
    return digest.hexdigest()


def load_time(load, path):
    """The best of three. A durable save bypasses the page cache, so the file is read once first."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    times = []
    for _ in range(3):
        start = time.perf_counter()
        loaded = load(path)
        times.append(time.perf_counter() - start)
        del loaded
    return min(times)


def load_run(path):
    return portackpt.load(path, trusted=["transformers"])


def train_and_save(folder):
    """Returns the fingerprint of the weights one step after the save."""
    torch.manual_seed(0)
    if found := pretrained():
        model, tokenizer = found
        tokens, rate = torch.tensor(tokenizer.encode(TEXT)), 1e-4
        print(f"Training {PRETRAINED}")
    else:
        model, tokens, rate = small_model(), torch.tensor(list(TEXT.encode())), 2e-3
        print(f"{PRETRAINED} could not be downloaded (offline?); training a small torch.nn model")
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for step in range(1, 5):
        print(f"  step {step}: loss {train_step(model, optimizer, tokens):.6f}")

    run = {"model": model, "optimizer": optimizer, "tokens": tokens, "rng": portackpt.RNG()}
    portackpt.save(run, folder / "run.h5")
    print(f"Saved run.h5, {(folder / 'run.h5').stat().st_size / 1e6:,.0f} MB")
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "run.pt")
    print(f"  next step: loss {train_step(model, optimizer, tokens):.6f}")
    return fingerprint(model)


def rebuild_and_continue(folder, expected):
    run = load_run(folder / "run.h5")
    model, optimizer = run["model"], run["optimizer"]
    print(f"A second process rebuilt {type(model).__name__} and {type(optimizer).__name__}")
    print(f"  generated: {generate(model)!r}")
    run["rng"].apply()  # so that dropout draws what it drew in the first process
    print(f"  next step: loss {train_step(model, optimizer, run['tokens']):.6f}")
    if fingerprint(model) != expected:
        sys.exit("The two processes ended with different weights")
    print("Both processes ended with the same weights, bit for bit")
    del run, model, optimizer

    ours, theirs = load_time(load_run, folder / "run.h5"), load_time(torch.load, folder / "run.pt")
    print("Load time, with both files in the page cache:")
    print(f"  portackpt.load {ours:7.3f} s  (objects rebuilt, checksums verified)")
    print(f"  torch.load     {theirs:7.3f} s  (state dicts only)")


def main():
    if len(sys.argv) > 1:
        rebuild_and_continue(Path(sys.argv[1]), sys.argv[2])
        return
    with tempfile.TemporaryDirectory() as folder:
        expected = train_and_save(Path(folder))
        sys.stdout.flush()
        sys.exit(subprocess.run([sys.executable, __file__, folder, expected]).returncode)


if __name__ == "__main__":
    main()
