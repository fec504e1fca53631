"""Modules with load code of their own."""

import torch
from torch import nn

from .part import Part, copied


def resets(module, state, prefix):
    module.reset_parameters()


def clears(module, state, prefix):
    for tensor in (module.weight, module.bias, module.total):
        tensor.detach().zero_()


def rebinds(module, state, prefix):
    module.total = state[prefix + "total"]


def copies(module, state, prefix):
    module.total.copy_(state[prefix + "total"])


def rounds(module, state, prefix):
    state[prefix + "weight"] = state[prefix + "weight"].round(decimals=1)


def scales(module, state, prefix):
    state[prefix + "total"].mul_(3)


def blends(module, state, prefix):
    state[prefix + "total"] = state[prefix + "total"] + 0.25 * module.total


ACTIONS = {f.__name__: f for f in (resets, clears, rebinds, copies, rounds, scales, blends)}


class Layer(nn.Linear):
    def __init__(self, width, action):
        super().__init__(width, width)
        self.register_buffer("total", torch.randn(width))
        self.action = action

    def act(self, state, prefix, *_):
        ACTIONS[self.action](self, state, prefix)

    @torch.no_grad()
    def update(self, batch):
        self.total.add_(self(batch).mean(0))
        self.weight.mul_(0.9).add_(batch.mean(0))


class Overrides(Layer):
    def load_state_dict(self, state_dict, *args, **kwargs):
        state = dict(state_dict)
        self.act(state, "")
        return super().load_state_dict(state, *args, **kwargs)


class LoadsFrom(Layer):
    def _load_from_state_dict(self, state, prefix, *args):
        self.act(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)


def _hook(module, state, prefix, *_):
    module.act(state, prefix)


class Hooked(Layer):
    def __init__(self, width, action):
        super().__init__(width, action)
        self.register_load_state_dict_pre_hook(_hook)


class Packs(Layer):
    """Its state dict holds a temporary. Doubling and halving lose no bits."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "total"] = self.total * 2

    def _load_from_state_dict(self, state, prefix, *args):
        state[prefix + "total"] = state[prefix + "total"] / 2
        super()._load_from_state_dict(state, prefix, *args)


class HasExtraState(Layer):
    """Its extra state starts as its weight's memory."""

    def __init__(self, width, action):
        super().__init__(width, action)
        self.best = self.weight.detach()

    def update(self, batch):
        super().update(batch)
        self.best = self.best + batch.mean()

    def get_extra_state(self):
        return {"best": self.best}

    def set_extra_state(self, state):
        self.best = state["best"]


KINDS = {kind.__name__: kind for kind in (Overrides, LoadsFrom, Hooked)}


class Loading(Part):
    def build(self):
        action = self.name.removeprefix("module_")
        self.is_exact = action not in ("rounds", "scales", "blends")
        kind = {"packs": Packs, "extra_state": HasExtraState}.get(action)
        kind = kind or KINDS[self.pick("kind", sorted(KINDS))]
        self.module = kind(self.run.width, action)
        # torch does not call the `load_state_dict` of a child.
        places = ["tree", "list", "object"] + ([] if kind is Overrides else ["model", "model"])
        self.run.place(self.name, self.module, self.pick("place", places))
        self.run.in_place[f"{self.name}.weight"] = lambda: self.module.weight

    def step(self, batch):
        self.module.update(batch)

    def values(self):
        return self.module.state_dict()

    def take(self, saved):
        self.module.load_state_dict(copied(saved.module.state_dict()))


class LateBuffer(Part):
    """A buffer that is None until its first use."""

    def build(self):
        self.module = nn.Module()
        self.module.register_buffer("total", None)
        self.run.place(self.name, self.module, self.pick("place", ["tree", "model"]))

    def step(self, batch):
        if self.module.total is None:
            self.module.total = torch.zeros(self.run.width)
        self.module.total += batch.mean(0)

    def values(self):
        return self.module.state_dict()

    def take(self, saved):
        self.module.total = copied(saved.module.total)


PARTS = {f"module-{action}": Loading for action in (*ACTIONS, "packs", "extra-state")}
PARTS["late-buffer"] = LateBuffer
