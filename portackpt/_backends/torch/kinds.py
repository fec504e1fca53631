"""Enters torch's kinds."""

from __future__ import annotations

import torch

from ..._engine import registry
from ..._engine.kind import Kind
from ..._file.node import TENSOR_GROUPS
from ..python.objects import OBJECT
from ..python.stateful import STATEFUL
from . import hooks, loaders, schedulers, subclasses, torch_private, values
from .modules.kind import MODULE
from .optimizers.kind import OPTIMIZER, WRAPPER
from .optimizers.zero import ZERO
from .tensors import TENSOR


def _choose(cls: type, kind: Kind) -> Kind:
    if issubclass(cls, torch.Tensor):
        return TENSOR
    if issubclass(cls, torch.nn.Module):
        return MODULE
    if torch_private.is_zero(cls):
        return ZERO
    if kind is STATEFUL:
        # A wrapper that poses as an optimizer, to get past a scheduler, is rebuilt as an object.
        if issubclass(cls, torch.optim.Optimizer) and not hasattr(cls, "param_groups"):
            return OPTIMIZER
        if issubclass(cls, schedulers.CLASSES):
            return schedulers.SCHEDULER
        return schedulers.SCALER if issubclass(cls, torch.amp.GradScaler) else kind
    special = (each for bases, each in values.BY_BASES.items() if issubclass(cls, bases))
    return next(special, kind) if kind is OBJECT else kind


registry.BY_NAME.update(dict.fromkeys((*TENSOR_GROUPS, "tensor_object"), TENSOR))
registry.BY_NAME["optimizer_wrapper"] = WRAPPER
registry.add([subclasses.SUBCLASS, *values.KINDS, *hooks.KINDS], _choose)
registry.add([], loaders.choose)
