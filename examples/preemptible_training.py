"""A run that saves and leaves on SIGTERM, also in the middle of an epoch, and goes on bit for bit.

python examples/preemptible_training.py DIRECTORY [WORKERS]

It needs torchdata.
"""

import multiprocessing
import os
import signal
import sys
import threading

import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import portackpt

EPOCHS, SAVE_EVERY = 4, 100


def obey_only_the_parent(worker):
    """Slurm and torchrun signal the workers too, whose death would end the run before it saves."""

    def watch():
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != multiprocessing.parent_process().pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=watch, daemon=True).start()


def main(directory, workers=0):
    torch.manual_seed(0)
    inputs = torch.randn(1000, 8)
    loader = StatefulDataLoader(
        TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()),
        batch_size=16,
        shuffle=True,
        num_workers=int(workers),
        worker_init_fn=obey_only_the_parent,
    )
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": portackpt.RNG()}
    state["epoch"] = 0

    manager = portackpt.CheckpointManager(directory, keep_last=2, stop_signals=[signal.SIGTERM])
    with manager:
        step = manager.restore_latest(state) or 0
        while state["epoch"] < EPOCHS:
            for x, y in loader:
                loss = (model(x) - y).pow(2).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                print(f"step {step}: loss {loss.item():.6f}", flush=True)
                stopping = manager.should_stop()
                if stopping or step % SAVE_EVERY == 0:
                    manager.save(step, state)
                if stopping:
                    return
            state["epoch"] += 1
        manager.save(step, state)


if __name__ == "__main__":
    main(*sys.argv[1:])
