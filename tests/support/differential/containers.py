"""What the caller put in the tree and has names for, and dicts that are keyed by parameter."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from .part import Helper, Part, copied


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


class OwnNames(Part):
    """Is used and judged through the caller's references, which the tree has to keep too."""

    def build(self):
        self.history, self.recent, self.seen = [], deque(maxlen=2), set()
        self.by_sign, self.best = {"plus": []}, Helper()
        self.best.loss, self.plus = None, self.by_sign["plus"]
        self.replay = self.random("replay", 4, 2).numpy().copy()
        self.column = self.replay[:, 1]
        self.own = [self.history, self.recent, self.seen, self.by_sign, self.best, self.replay]
        around = {"list": list, "tuple": tuple, "dict": lambda items: dict(enumerate(items))}
        items = [*self.own, *[torch.zeros(1)] * self.pick("beside a tensor", [0, 1])]
        items += [self.column] * self.pick("has the view too", [0, 1])
        container = around[self.pick("container", sorted(around))](items)
        self.find = self.run.place(self.name, container, self.pick("place", ["tree", "list"]))

    def step(self, batch):
        mean, step = batch.mean().item(), len(self.history)
        self.history.append({"step": step, "mean": mean})
        self.recent.append(np.full(step % 3, mean))
        self.seen.add(round(mean, 3))
        self.plus.extend([mean] * (mean > 0))
        self.by_sign[f"at {mean}"] = mean
        self.best.loss = min(mean, self.best.loss or 0)
        self.column[step % 4] += mean

    def values(self):
        assert all(self.find()[index] is own for index, own in enumerate(self.own))
        assert self.by_sign["plus"] is self.plus
        plain = self.history, list(self.recent), sorted(self.seen), self.by_sign, self.best.loss
        return [*plain, self.replay, self.column]

    def take(self, saved):
        history, recent, seen, by_sign, self.best.loss, self.replay[:], _ = copied(saved.values())
        self.history[:], self.plus[:] = history, by_sign["plus"]
        for own in (self.recent, self.seen, self.by_sign):
            own.clear()
        self.recent.extend(recent)
        self.seen.update(seen)
        self.by_sign.update(by_sign, plus=self.plus)


PARTS = {"own-names": OwnNames, "tree-tensor": TreeTensor, "keyed-by-parameter": KeyedByParameter}
