"""The run's optimizer, and further ones with aliases in their state."""

from functools import partial

import torch
from torch import nn, optim

from .part import Part, copied
from .wrappers import Delegating, Forwarding, Mirroring, Sharing

KINDS = {
    "Adam": optim.Adam,
    "AdamW": partial(optim.AdamW, amsgrad=True),
    "SGD": partial(optim.SGD, momentum=0.9),
    "RMSprop": partial(optim.RMSprop, centered=True),
    "Adagrad": optim.Adagrad,  # has state before its first step
}
WRAPPERS = {
    "delegating-wrapper": Delegating,
    "forwarding-wrapper": Forwarding,
    "mirroring-wrapper": Mirroring,
    "sharing-wrapper": Sharing,
}


def by_name(optimizer, parameters):
    """An optimizer's state and options, in a form that does not depend on any order."""
    names = {p: name for name, p in parameters.items()}
    return {
        "state": {names[p]: state for p, state in optimizer.state.items() if state},
        "groups": [
            group | {"params": sorted(names[p] for p in group["params"])}
            for group in optimizer.param_groups
        ],
    }


def load_by_name(optimizer, parameters, saved):
    """Gives torch a state dict that is keyed by names, listed in the target's order."""
    names = {p: name for name, p in parameters.items()}
    groups = [
        options | {"params": [names[p] for p in group["params"]]}
        for options, group in zip(saved["groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict(copied({"state": saved["state"], "param_groups": groups}))


class MainOptimizer(Part):
    def build(self):
        run = self.run
        rate = 0.02 if run.is_twin else 0.01
        if run.has("tensor-lr"):
            rate = torch.tensor(rate)  # every group starts with this one tensor
            if self.pick("rate is the caller's", [False, True]):
                run.watch("rate", rate)
        make = partial(KINDS[self.pick("kind", sorted(KINDS))], lr=rate)
        groups = [
            {"params": [p for name, p in run.parameters.items() if name.endswith(ending)]}
            for ending in self.pick("groups", [[""], ["weight", "bias"], ["weight", "bias"]])
        ]
        wrapper = next((WRAPPERS[name] for name in WRAPPERS if run.has(name)), None)
        if wrapper is Forwarding and not run.is_among(run.pick_sides("forwarding-wrapper")):
            wrapper = None
        optimizer = wrapper(make, groups) if wrapper else make(groups)
        places = ["model", "helper", "object"] if run.has("held-optimizer") else ["tree"]
        self.outer = run.place("optimizer", optimizer, self.pick("place", places))
        self.scheduler = None
        if run.has("scheduler"):
            self.scheduler = run.tree["scheduler"] = optim.lr_scheduler.StepLR(self.inner(), 2, 0.5)

    def inner(self):
        return getattr(self.outer(), "inner", self.outer())

    def step(self, batch):
        self.outer().step()
        # Through the wrapper if it can be, which shows whether the two still share their groups.
        groups = getattr(self.outer(), "param_groups", self.inner().param_groups)
        for number, group in enumerate(groups):
            group["lr"] = group["lr"] * 0.9 ** (number + 1)
        if self.scheduler:
            self.scheduler.step()

    def values(self):
        values = {"inner": by_name(self.inner(), self.run.parameters)}
        if isinstance(self.outer(), Sharing):
            values["outer"] = by_name(self.outer(), self.run.parameters)
        if self.scheduler:
            values["scheduler"] = self.scheduler.state_dict()
        return values

    def take(self, saved):
        values, outer = saved.values(), self.outer()
        load_by_name(self.inner(), self.run.parameters, values["inner"])
        if isinstance(outer, Sharing):
            load_by_name(outer, self.run.parameters, values["outer"])
        if isinstance(outer, Mirroring):
            outer.mirror()
        if self.scheduler:
            self.scheduler.load_state_dict(copied(values["scheduler"]))


class MoreOptimizers(Part):
    """Further optimizers on the model's parameters."""

    def add(self, *optimizers):
        self.optimizers = optimizers
        self.run.place(self.name, list(optimizers), self.pick("place", ["tree", "model"]))

    def values(self):
        return [by_name(optimizer, self.run.parameters) for optimizer in self.optimizers]

    def take(self, saved):
        for optimizer, values in zip(self.optimizers, saved.values(), strict=True):
            load_by_name(optimizer, self.run.parameters, values)

    def step(self, batch):
        for optimizer in self.optimizers:
            optimizer.step()


class SharedState(MoreOptimizers):
    """In the twin, one optimizer has loaded the other's state dict, which copies nothing."""

    def build(self):
        parameters = list(self.run.parameters.values())
        self.add(optim.Adam(parameters), optim.Adam(parameters, betas=(0.5, 0.9)))

    def before_restore(self):
        first, second = self.optimizers
        self.run.backward(self.random("batch", 5, self.run.width))
        first.step()
        second.load_state_dict(first.state_dict())


class Anchored(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"pull": 0.25})
        for p in self.param_groups[0]["params"]:
            self.state[p]["anchor"] = p.detach()

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["anchor"] = 0.5 * self.state[p]["anchor"] + 0.4 * p
            p.lerp_(self.state[p]["anchor"], self.param_groups[0]["pull"])


class StateFromWeights(MoreOptimizers):
    """Until the first step, the state is the weights' own memory."""

    def build(self):
        self.add(Anchored(list(self.run.parameters.values())))


class Temperature(Part):
    """A module that optimizes a plain tensor attribute, as soft actor-critic does."""

    def build(self):
        self.module = module = nn.Module()
        module.log_alpha = self.random("start", 1).requires_grad_()
        module.optimizer = optim.Adam([module.log_alpha], lr=0.1)
        self.run.place(self.name, module, self.pick("place", ["tree", "model"]))

    def step(self, batch):
        self.module.optimizer.zero_grad()
        (self.module.log_alpha - batch.mean()).square().sum().backward()
        self.module.optimizer.step()

    def values(self):
        return {"value": self.module.log_alpha, "optimizer": self.module.optimizer.state_dict()}

    def take(self, saved):
        self.module.log_alpha.detach().copy_(saved.module.log_alpha.detach())
        self.module.optimizer.load_state_dict(copied(saved.module.optimizer.state_dict()))


PARTS = {
    "shared-state": SharedState,
    "state-from-weights": StateFromWeights,
    "temperature": Temperature,
}
