"""The inputs of wide.py: two runs in training, and their files in each format."""

import os
import shutil
from functools import cached_property

import h5py
import safetensors.torch
import torch
from torch import nn

import portackpt


def convolutions(blocks):
    """Many modules with tensors of a few bytes, under RMSprop."""
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Conv1d(6, 6, 3), nn.BatchNorm1d(6), nn.PReLU(), nn.Dropout(0.1))
            for _ in range(blocks)
        )
    )
    return model, torch.optim.RMSprop(model.parameters(), momentum=0.9)


def recurrent(blocks):
    """Few modules with large tensors whose sizes are not round, under SGD with momentum."""
    model = nn.Sequential(
        *(nn.Sequential(nn.GRUCell(301, 347), nn.Linear(347, 301)) for _ in range(blocks))
    )
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


INPUTS = {"Small": (convolutions, 12, 120), "Large": (recurrent, 3, 30)}


def write_hdf5(tensors, path):
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            file[name] = tensor.numpy()


class Case:
    """One input at one size. `run` has its objects, and `flat` their tensors by name."""

    def __init__(self, make, blocks, folder, programs):
        torch.manual_seed(0)
        self.model, self.optimizer = model, optimizer = make(blocks)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        self.run = {"model": model, "optimizer": optimizer, "step": 1}
        self.flat = dict(model.state_dict()) | {
            f"{name}_{key}": value
            for name, parameter in model.named_parameters()
            for key, value in optimizer.state[parameter].items()
        }
        self.largest = max(self.flat, key=lambda name: self.flat[name].nbytes)
        self.nbytes = sum(tensor.nbytes for tensor in self.flat.values())
        self.folder, self.out, self.programs = folder, folder / "out", programs
        self.out.mkdir(parents=True)

    def __str__(self):
        return f"{len(self.flat):,} tensors of {self.nbytes / 1e6:.2f} MB in all"

    def states(self):
        model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        return {"model": model, "optimizer": optimizer, "step": 1}

    def load_states(self, states):
        self.model.load_state_dict(states["model"])
        self.optimizer.load_state_dict(states["optimizer"])

    def tidy(self):
        """No work pays for what an earlier one left to be deleted or written."""
        if any(self.out.iterdir()):
            shutil.rmtree(self.out)
            self.out.mkdir()
        os.sync()

    def _written(self, name, save, tree, **options):
        save(tree, path := self.folder / name, **options)
        return path

    @cached_property
    def run_h5(self):
        return self._written("run.h5", portackpt.save, self.run)

    @cached_property
    def flat_h5(self):
        return self._written("flat.h5", portackpt.save, self.flat, metadata={"run": "a"})

    @cached_property
    def changed_h5(self):
        changed = self.flat | {self.largest: self.flat[self.largest] + 1}
        return self._written("changed.h5", portackpt.save, changed, metadata={"run": "a"})

    @cached_property
    def run_pt(self):
        return self._written("run.pt", torch.save, self.run)

    @cached_property
    def states_pt(self):
        return self._written("states.pt", torch.save, self.states())

    @cached_property
    def safetensors(self):
        save = safetensors.torch.save_file
        return self._written("flat.safetensors", save, self.flat, metadata={"run": "a"})

    @cached_property
    def plain_h5(self):
        return self._written("plain.h5", write_hdf5, self.flat)
