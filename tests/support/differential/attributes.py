"""Tensors, arrays and numbers as plain attributes of modules, optimizers and other objects."""

import inspect
import tempfile
import warnings

import numpy as np
import torch
from torch import nn

import portackpt

from .part import Helper, Part, copied

HOLDERS = ["module", "module", "child", "helper", "object", "optimizer"]


def takes_attributes(case):
    known = "attributes" in inspect.signature(portackpt.restore).parameters
    return known and "take-attributes" in case.features


class Descent(torch.optim.SGD):
    """A subclass, as an optimizer with attributes of its own would be."""


class Attributes(Part):
    """The attributes that `start` gives, on one of `holders`."""

    holders = HOLDERS

    def build(self):
        self.kind = self.pick("holder", self.holders)
        if self.kind == "optimizer":
            holder = Descent(list(self.run.parameters.values()))
        else:
            holder = nn.Module() if self.kind in ("module", "child") else Helper()
        if isinstance(holder, nn.Module):
            holder.register_buffer("unused", torch.zeros(1))
        start = self.start()
        self.keys = list(start)
        for key, value in start.items():
            setattr(holder, key, value)
        where = "model" if self.kind in ("child", "helper") else "tree"
        self.holder = self.run.place(self.name, holder, where)

    def values(self):
        return {key: getattr(self.holder(), key) for key in self.keys}

    def take(self, saved):
        for key, value in copied(saved.values()).items():
            setattr(self.holder(), key, value)


class OwnTensors(Attributes):
    def start(self):
        return {"total": self.random("total", 3, self.run.width), "items": [self.random("0", 2)]}

    def step(self, batch):
        self.holder().total += batch.mean(0)
        self.holder().items[0] += batch.mean()


class OwnArrays(Attributes):
    def start(self):
        total = self.random("total", self.run.width).double().numpy().copy()
        return {"total": total, "counts": {"signs": np.zeros(2, np.int64)}}

    def step(self, batch):
        self.holder().total += batch.mean(0).numpy()
        self.holder().counts["signs"] += [int((batch < 0).sum()), int((batch > 0).sum())]


class SharedZeros(Attributes):
    def start(self):
        library = {"torch": torch, "numpy": np}[self.pick("library", ["torch", "numpy"])]
        return dict.fromkeys(("mean", "var"), library.zeros(self.run.width))

    def step(self, batch):
        self.holder().mean = self.holder().mean + batch.mean().item()
        self.holder().var = self.holder().var + batch.var().item()


class FromWeight(Attributes):
    """Starts as a weight's memory, and leaves it at the first step."""

    def start(self):
        weight = self.run.parameters["b_weight"].detach()
        forms = {"whole": lambda: weight, "row": lambda: weight[1], "array": weight.numpy}
        return {"best": forms[self.pick("form", sorted(forms))]()}

    def step(self, batch):
        self.holder().best = self.holder().best + batch.mean().item()


class ViewOfWeight(Attributes):
    """Is a view of a weight on both sides, and has to go on following it."""

    holders = ("module", "child", "helper", "object")

    def start(self):
        return {"transposed": self.run.parameters["b_weight"].detach().t()}

    def take(self, saved):
        pass


class KeptBatch(Attributes):
    """`self.last = x`, where x is the caller's."""

    def start(self):
        self.form = self.pick("form", ["tensor", "tensor", "slice", "array", "list", "dict"])
        starts_empty = self.kind in ("module", "child") and self.pick("empty", [False, True])
        first = self.random("first", 5, self.run.width)
        return {"last": None if starts_empty else self.batch_of(first)}

    def batch_of(self, x):
        x = self.run.watch(f"{self.name} {len(self.run.canaries)}", torch.cat([x, x + 1]))
        batch = {
            "tensor": x.clone,
            "slice": lambda: x[2:7],
            "array": x.numpy,
            "list": lambda: [x.clone(), x.sum(1)],
            "dict": lambda: {"input": x.clone(), "label": x.sum(1)},
        }[self.form]()
        return self.run.watch(f"{self.name} {len(self.run.canaries)}", batch)

    def step(self, batch):
        self.holder().last = self.batch_of(batch)

    def before_restore(self):
        if self.pick("validates", [False, True]):
            self.step(self.random("validation", 5, self.run.width))


class Mapped(Attributes):
    """A table in a file that is mapped read-only, so a write to it ends the process."""

    def start(self):
        with tempfile.NamedTemporaryFile(dir=self.run.folder, delete=False) as file:
            np.save(file, self.random("table", 4, self.run.width).numpy())
        table = np.asarray(np.load(file.name, mmap_mode="r"))
        if self.pick("the caller keeps it", [False, True]):
            self.run.watch(self.name, table)
        if self.pick("library", ["torch", "torch", "numpy"]) == "numpy":
            return {"table": table}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return {"table": torch.from_numpy(table)}


class Tally:
    """Its methods say which numbers are state, and its constructor which are settings."""

    def __init__(self, rate, start):
        super().__init__()
        self.rate, self.label = rate, f"at {rate}"
        self.seen, self.decay, self.is_odd, self.means, self.sum = 0, rate, False, [], start
        self.phase = 0

    def count(self, batch):
        self.seen += len(batch)
        self.decay = max(0.1, self.decay * 0.9)
        self.is_odd = not self.is_odd
        self.means.append(batch.mean().item())
        self.sum += batch.mean()


class TallyModule(Tally, nn.Module):
    pass


class Numbers(Part):
    """Counters and flags go on. The twin may differ in a setting, or in a number from outside."""

    STATE = "seen", "decay", "is_odd", "means", "sum"

    def build(self):
        kind = self.pick("holder", ["module", "child", "helper", "object"])
        is_changed = self.pick("changes a setting", [False, True])
        cls = TallyModule if kind in ("module", "child") else Tally
        holder = cls(0.25 if is_changed and self.run.is_twin else 0.5, self.random("sum", 2))
        self.takes_all = kind == "object" or takes_attributes(self.run.case)
        self.has_phase = self.pick("sets a number from outside", [False, False, True])
        self.is_exact = self.takes_all or not (is_changed or self.has_phase)
        holder.phase = int(self.has_phase and not self.run.is_twin)
        self.own, self.means = holder, holder.means
        where = "model" if kind in ("child", "helper") else "tree"
        self.holder = self.run.place(self.name, holder, where)
        if self.has_phase and not self.takes_all:
            self.run.unexplained.append(f"**/{self.name}/phase")

    def step(self, batch):
        self.own.count(batch)

    def values(self):
        assert self.holder() is self.own
        assert self.own.means is self.means
        return {key: getattr(self.own, key) for key in (*self.STATE, "rate", "label", "phase")}

    def take(self, saved):
        for key, value in copied(saved.values()).items():
            if key == "means":
                self.means[:] = value
            elif self.takes_all or key in self.STATE:
                setattr(self.own, key, value)


PARTS = {
    "own-tensors": OwnTensors,
    "own-arrays": OwnArrays,
    "attributes-share-zeros": SharedZeros,
    "attribute-from-weight": FromWeight,
    "view-of-weight": ViewOfWeight,
    "kept-batch": KeptBatch,
    "mapped": Mapped,
    "numbers": Numbers,
}
