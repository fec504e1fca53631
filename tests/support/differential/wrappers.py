"""Optimizers that keep their state in another optimizer, which each calls `inner`."""

from torch.optim import Optimizer


class Delegating(Optimizer):
    """Skips `super().__init__`, and has no groups or state of its own."""

    def __init__(self, make, groups):
        self.inner = make(groups)

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def _forwarded(name):
    return property(
        lambda self: getattr(self.inner, name), lambda self, value: setattr(self.inner, name, value)
    )


class Forwarding(Delegating):
    """Shows the inner optimizer through properties, as Accelerate's wrapper does."""

    state = _forwarded("state")
    param_groups = _forwarded("param_groups")
    defaults = _forwarded("defaults")


class Mirroring(Delegating):
    """Keeps references to the inner optimizer's groups and state, and renews them on loading."""

    def __init__(self, make, groups):
        super().__init__(make, groups)
        self.mirror()

    def mirror(self):
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.defaults = self.inner.defaults

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.mirror()


class Sharing(Optimizer):
    """Like SAM: it has state of its own, and the moments are in an optimizer on the same groups."""

    def __init__(self, make, groups):
        super().__init__(groups, {"rho": 0.05})
        self.inner = make(self.param_groups)
        self.param_groups = self.inner.param_groups
        self.defaults.update(self.inner.defaults)

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.grad.add_(self.state[p].get("previous", 0.0), alpha=group["rho"])
                    self.state[p]["previous"] = p.grad.clone()
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups
