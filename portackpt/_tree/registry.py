"""Which kind each class is, and `register` for classes that need a kind of their own."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from .._adapters import torch_private, transformers
from . import arrays, containers, generators, hooks, objects, values
from .kind import Kind, Parts
from .modules import MODULE
from .optimizers import OPTIMIZER

T = TypeVar("T")

_ALL = [
    *containers.KINDS,
    *values.KINDS,
    *arrays.KINDS,
    *generators.KINDS,
    *hooks.KINDS,
    *objects.KINDS,
    MODULE,
    OPTIMIZER,
]
BY_NAME = {kind.name: kind for kind in _ALL}
_BY_CLASS = {kind.base: kind for kind in _ALL if kind.base}

TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)

# Stored as one dataset, or by name.
_NO_PARTS = (
    type(None),
    type(...),
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    torch.Tensor,
    torch.device,
    *TORCH_CONSTANTS,
)
_SCHEDULERS = (torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


class Registered(Kind):
    name = "registered"
    mutable = False
    keeps_identity = True

    def __init__(self, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any]) -> None:
        self._to_state, self._from_state = to_state, from_state

    def split(self, obj: Any) -> Parts:
        state = self._to_state(obj)
        return Parts(state, {}) if type(state) is dict else Parts({}, {"state": state})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return self._from_state(parts.extras.get("state", parts.items))


class Config(objects.Object):
    def vet(self, obj: Any) -> None:
        transformers.vet_config(obj)


REGISTERED: dict[type, Registered] = {}
_CONFIG = Config()


def register(cls: type[T], to_state: Callable[[T], Any], from_state: Callable[[Any], T]) -> None:
    """Say how to take apart and rebuild instances of exactly `cls`.

    `to_state` returns anything that `save` can store, best a dict; `from_state` is given it back.
    The process that loads must register the class too, and pass it in `trusted`.
    """
    if not isinstance(cls, type) or not callable(to_state) or not callable(from_state):
        raise TypeError("register takes a class and two functions: to_state and from_state")
    if cls in _BY_CLASS or cls in (*_NO_PARTS, bool, *objects.ScalarSubclass.BASES):
        raise ValueError(f"{cls.__name__} is built in, so it cannot be registered")
    REGISTERED[cls] = Registered(to_state, from_state)
    kind_of_class.cache_clear()


def _stateful_kind(cls: type) -> Kind | None:
    if issubclass(cls, torch.nn.Module):
        return MODULE
    if not all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return None
    # A wrapper that only poses as an optimizer, to get past a scheduler, keeps its state elsewhere.
    if issubclass(cls, torch.optim.Optimizer) and not hasattr(cls, "param_groups"):
        return OPTIMIZER
    if issubclass(cls, _SCHEDULERS):
        return objects.SCHEDULER
    return objects.SCALER if issubclass(cls, torch.amp.GradScaler) else objects.STATEFUL


@functools.lru_cache(maxsize=4096)
def kind_of_class(cls: type) -> Kind | None:
    """None for what has no parts: scalars, tensors, functions and classes."""
    if kind := _BY_CLASS.get(cls) or _stateful_kind(cls) or REGISTERED.get(cls):
        return kind
    if issubclass(cls, _NO_PARTS) or cls is bool or cls in objects.ScalarSubclass.BASES:
        return None
    if issubclass(cls, enum.Enum):
        return objects.ENUM
    if cls is np.ndarray or issubclass(cls, np.generic):
        return arrays.OTHER
    if issubclass(cls, np.dtype):
        return arrays.DTYPE
    if issubclass(cls, objects.ScalarSubclass.BASES):
        return objects.SCALAR_SUBCLASS
    for kind in containers.KINDS:
        if kind.base and issubclass(cls, kind.base):
            return kind
    return _CONFIG if transformers.is_config(cls) else objects.OBJECT


def kind_of(obj: Any) -> Kind | None:
    if type(obj) is types.FunctionType and torch_private.is_weight_norm_hook(obj):
        return hooks.WEIGHT_NORM_HOOK
    return kind_of_class(type(obj))  # type: ignore[arg-type]
