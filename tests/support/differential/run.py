"""A small training run, built from a case."""

import zlib

import torch
from torch import nn

import portackpt

from . import optimizers
from .cases import PARTS
from .part import Helper, copied

LAYERS = ("a", "b", "c", "norm")


class Net(nn.Module):
    """Its layers have one shape, so only their names tell them apart."""

    def __init__(self, layers, dropout):
        super().__init__()
        self.layers = nn.ModuleDict(layers)
        self.dropout = nn.Dropout(dropout)

    def layer(self, name):
        return self.layers[name if name in self.layers else f"new_{name}"]

    def forward(self, x):
        for name in LAYERS:
            x = torch.tanh(self.layer(name)(x))
        return self.dropout(x)


class Run:
    """The run that is saved, or its twin: the same code with other values."""

    def __init__(self, case, folder, *, is_twin):
        self.case, self.folder, self.is_twin = case, folder, is_twin
        self.side = "twin" if is_twin else "saved"
        self.choices = {}
        self.canaries = {}  # by name: something of the caller's, and a copy of it
        self.in_place = {}  # by name: a function that finds a tensor which must keep its memory
        self.rename = {}
        self.unexplained = []  # globs for what restore has to refuse until it is excluded
        self.width = self.pick("width", [2, 3, 4, 8, 48])
        self.tree = {"step": 0}
        self._build_model()
        self.optimizer = optimizers.MainOptimizer(self, "optimizer")
        self.parts = [self.optimizer]
        self.parts += [PARTS[name](self, name) for name in case.features if name in PARTS]
        if self.has("dropout"):
            self.tree["rng"] = portackpt.RNG()
        if is_twin and self.has("reorder"):
            self.tree = dict(reversed(self.tree.items()))

    def has(self, feature):
        return feature in self.case.features

    def pick(self, question, options):
        self.choices[question] = self.case.pick(question, options)
        return self.choices[question]

    def random(self, label, *shape, side=None):
        seed = zlib.crc32(f"{self.case.seed}/{side or self.side}/{label}".encode())
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    def _build_model(self):
        torch.manual_seed(2 * self.case.seed + self.is_twin)
        layers = {name: nn.Linear(self.width, self.width) for name in LAYERS[:-1]}
        layers["norm"] = nn.BatchNorm1d(self.width)
        if self.has("tie"):
            layers["c"].weight = layers["a"].weight
        if self.has("frozen"):
            layers["b"].bias.requires_grad_(False)
        key = "net" if self.is_twin and self.has("rename-model") else "model"
        if key != "model":
            self.rename["model"] = key
        names = {name: name for name in LAYERS}
        if self.is_twin and self.has("rename-layer"):
            old = self.pick("renamed layer", LAYERS)
            names[old] = f"new_{old}"
            self.rename[f"model/layers/{old}"] = f"{key}/layers/new_{old}"
        order = LAYERS
        if self.is_twin and self.has("reorder"):
            order = self.pick("order", ["b a c norm", "c b a norm", "norm b c a"]).split()
        dropout = 0.25 if self.has("dropout") else 0.0
        self.model = Net({names[name]: layers[name] for name in order}, dropout)
        wraps = self.has("data-parallel") and self.is_among(self.pick_sides("data-parallel"))
        self.tree[key] = nn.DataParallel(self.model).cpu() if wraps else self.model
        # In the order of declaration, under names that are the same on both sides.
        known = {p: f"{n}_{k}" for n in LAYERS for k, p in layers[n].named_parameters()}
        self.parameters = {known[p]: p for p in self.model.parameters()}
        for name in LAYERS:
            for entry in layers[name].state_dict():
                self.in_place[f"{name}.{entry}"] = lambda n=name, e=entry: getattr(layers[n], e)

    def pick_sides(self, feature):
        return self.pick(f"{feature} in", ["saved", "twin", "both"])

    def is_among(self, sides):
        return sides in (self.side, "both")

    def place(self, name, obj, where):
        """Puts `obj` in the tree, and returns a function that reads it back."""
        if where == "tree":
            self.tree[name] = obj
            return lambda: self.tree[name]
        if where == "list":
            self.tree[name] = {"items": [obj]}
            return lambda: self.tree[name]["items"][0]
        if where == "model":
            setattr(self.model, name, obj)
            return lambda: getattr(self.model, name)
        helper = Helper()
        helper.item = obj
        find = self.place(name, helper, {"object": "tree", "helper": "model"}[where])
        return lambda: find().item

    def watch(self, name, value):
        """`value` is the caller's and is not in the tree, so it must never change."""
        self.canaries[name] = value, copied(value)
        return value

    def backward(self, batch):
        for p in self.parameters.values():
            p.grad = None
        (self.model(batch) - batch.flip(1)).square().mean().backward()

    def train(self, steps, side=None):
        """`side` names the data, which is the run's own by default."""
        for _ in range(steps):
            batch = self.random(f"batch {self.tree['step']}", 5, self.width, side=side)
            self.backward(self.watch(f"batch {len(self.canaries)}", batch))
            for part in self.parts:
                part.step(batch)
            self.tree["step"] += 1

    def values(self):
        """A copy of all the state. It keeps no reference to the run's memory."""
        values = {"step": self.tree["step"]}
        values["model"] = {name: self.model.layer(name).state_dict() for name in LAYERS}
        return copied(values | {part.name: part.values() for part in self.parts})

    def take(self, saved):
        """The reference: restores from the saved run with torch and assignments alone."""
        self.tree["step"] = saved.tree["step"]
        for name in LAYERS:
            self.model.layer(name).load_state_dict(copied(saved.model.layer(name).state_dict()))
        for part, saved_part in zip(self.parts, saved.parts, strict=True):
            part.take(saved_part)
