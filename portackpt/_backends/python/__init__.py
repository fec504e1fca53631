"""Python's own values, containers and objects, and whatever has a state dict."""

from __future__ import annotations

import enum
import importlib
import sys

from ..._engine import registry
from ..._engine.kind import Kind
from .. import state_dicts
from . import callables, containers, generators, objects, stateful, values


def _choose(cls: type, kind: Kind) -> Kind:
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return stateful.STATEFUL
    if cls in registry.REGISTERED:
        return registry.REGISTERED[cls]
    if issubclass(cls, callables.CLASSES):
        return callables.CALLABLE
    if issubclass(cls, enum.Enum):
        return objects.ENUM
    if issubclass(cls, objects.ScalarSubclass.BASES):
        return objects.SCALAR_SUBCLASS
    kind = containers.kind_for(cls) or objects.kind_for(cls)
    if sys.modules.get("jax"):  # a class of any package may be one of its pytrees
        return importlib.import_module("..jax.kinds", __name__).choose(cls, kind)  # type: ignore[no-any-return]
    return kind


registry.add(
    [
        *(*objects.KINDS, *containers.KINDS, *values.KINDS, *callables.KINDS),
        *(*generators.KINDS, *stateful.KINDS, *state_dicts.KINDS),
    ],
    _choose,
)
registry.BY_CLASS.update(dict.fromkeys(values.PLAIN_CLASSES, values.PLAIN))
