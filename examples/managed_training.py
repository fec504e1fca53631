"""A run that can be killed at any moment: start it again, and it ends with the same bits.

python examples/managed_training.py DIRECTORY_OR_URL
"""

import random
import sys

import numpy as np
import torch
from torch import nn

import portackpt

STEPS, SAVE_EVERY = 300, 5


def main(directory):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": portackpt.RNG()}

    with portackpt.CheckpointManager(directory, keep_last=2, keep_best=1) as manager:
        done = manager.restore_latest(state) or 0
        print(f"starting after step {done}", flush=True)
        for step in range(done + 1, STEPS + 1):
            x = torch.randn(64, 8)
            loss = (model(x) - x.sum(1, keepdim=True).sin()).pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % SAVE_EVERY == 0:
                manager.save(step, state, metric=loss)
                print(f"step {step}: loss {loss.item():.6f}", flush=True)
        print(f"kept {manager.steps()}; the best is {manager.best_step()}")


if __name__ == "__main__":
    main(sys.argv[1])
