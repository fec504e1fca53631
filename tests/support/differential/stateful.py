"""Objects with `state_dict` and `load_state_dict`."""

import torch

from .part import Part, copied


class Rebinds:
    def __init__(self, tensors):
        self.tensors, self.count = tensors, 0

    def update(self, news):
        self.tensors = {k: 0.5 * t + 0.4 * news[k] for k, t in self.tensors.items()}
        self.count += 1

    def state_dict(self):
        return {"tensors": self.tensors, "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.load(state["tensors"])

    def load(self, tensors):
        self.tensors = dict(tensors)


class Copies(Rebinds):
    def update(self, news):
        for key, tensor in self.tensors.items():
            tensor.mul_(0.5).add_(news[key])
        self.count += 1

    def load(self, tensors):
        for key, tensor in self.tensors.items():
            tensor.copy_(tensors[key])


class Clears(Copies):
    def load(self, tensors):
        for tensor in self.tensors.values():
            tensor.zero_()
        super().load(tensors)


class Packs(Copies):
    """Its state dict holds temporaries. Doubling and halving lose no bits."""

    def state_dict(self):
        return {"tensors": {k: t * 2 for k, t in self.tensors.items()}, "count": self.count}

    def load(self, tensors):
        super().load({key: tensor / 2 for key, tensor in tensors.items()})


class Blends(Copies):
    """The result depends on what it held before."""

    def load(self, tensors):
        for key, tensor in self.tensors.items():
            tensor.mul_(0.25).add_(tensors[key])


class Stateful(Part):
    kind = Rebinds

    def build(self):
        where = self.pick("place", ["tree", "tree", "list", "model", "object", "helper"])
        self.find = self.run.place(self.name, self.kind(self.start()), where)

    def start(self):
        return {key: self.random(key, 3, self.run.width) for key in ("mean", "var")}

    def step(self, batch):
        self.find().update({"mean": batch.mean(0), "var": batch.var(0)})

    def values(self):
        return vars(self.find())

    def take(self, saved):
        self.find().load_state_dict(copied(saved.find().state_dict()))


# State that starts as an alias goes only with load code that rebinds. Code that copies would
# write through the alias under torch too.
class AverageFromWeights(Stateful):
    def start(self):
        return {name: p.detach() for name, p in self.run.parameters.items()}

    def step(self, batch):
        self.find().update(self.start())


class SharedZeros(Stateful):
    def start(self):
        return dict.fromkeys(("mean", "var"), torch.zeros(self.run.width))


class StateFromData(Stateful):
    def start(self):
        return self.run.watch(self.name, super().start())


def _loading(kind):
    return type(kind.__name__, (Stateful,), {"kind": kind, "is_exact": kind is not Blends})


PARTS = {
    "average-from-weights": AverageFromWeights,
    "object-shares-zeros": SharedZeros,
    "object-from-data": StateFromData,
} | {
    f"object-{kind.__name__.lower()}": _loading(kind)
    for kind in (Rebinds, Copies, Clears, Packs, Blends)
}
