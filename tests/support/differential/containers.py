"""Tensors that the caller put in the tree, and dicts that are keyed by parameter."""

from dataclasses import dataclass

import torch

from .part import Part


@dataclass
class Box:
    tensor: torch.Tensor


class TreeTensor(Part):
    """Is filled in place. It is a view, and the memory around it is a canary."""

    def build(self):
        memory = self.random("memory", 4, self.run.width)
        if self.pick("layout", ["rows", "columns"]) == "columns":
            memory = self.random("memory", self.run.width, 4).t()
        self.run.watch(self.name, [memory[0], memory[3]])
        self.tensor = memory[1:3]
        wrap, unwrap = {
            "bare": (lambda t: t, lambda t: t),
            "tuple": (lambda t: (t,), lambda items: items[0]),
            "dataclass": (Box, lambda box: box.tensor),
        }[self.pick("container", ["bare", "tuple", "dataclass"])]
        find = self.run.place(self.name, wrap(self.tensor), self.pick("place", ["tree", "list"]))
        self.run.in_place[self.name] = lambda: unwrap(find())

    def step(self, batch):
        self.tensor += batch.mean(0)

    def values(self):
        return self.tensor

    def take(self, saved):
        self.tensor.copy_(saved.tensor)


class KeyedByParameter(Part):
    def build(self):
        table = {p: self.random(name, *p.shape) for name, p in self.run.parameters.items()}
        where = self.pick("place", ["tree", "tree", "list", "object", "model"])
        self.find = self.run.place(self.name, table, where)

    def step(self, batch):
        for p, tensor in self.find().items():
            tensor += p.detach()

    def values(self):
        return {name: self.find()[p] for name, p in self.run.parameters.items()}

    def take(self, saved):
        for name, tensor in self.values().items():
            tensor.copy_(saved.values()[name])


PARTS = {"tree-tensor": TreeTensor, "keyed-by-parameter": KeyedByParameter}
