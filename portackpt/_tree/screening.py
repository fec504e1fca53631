"""Keeps a file from steering the code on the default list.

A file may chain listed callables as it likes, as a Sequential does, so that alone has to be
harmless. It stays so while no listed code hands out, or overwrites, an attribute of the file's
choosing. Each rule here closes one way to make it do that. A function that the caller trusts is
exempt, since the caller answers for it.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import lr_scheduler

from .._adapters import torch_private
from . import allowed
from .fields import check_small
from .kind import Parts, Unstorable
from .modules import MACHINERY

_LIBRARIES = ("argparse", "builtins", "collections", "functools", "torch", "transformers")
# A lazy layer takes the class that it finds under this name.
_NEXT_CLASS = "cls_to_become"
# NumPy and torch read addresses from these, also where only an instance has them.
_ADDRESSES = ("__array_interface__", "__cuda_array_interface__")
# Hooks that assign to the attribute which one of their own names.
_ASSIGNING = {prune.BasePruningMethod: "_tensor_name", WeightNorm: "name", SpectralNorm: "name"}
_TABLE_KEYS = "_keys"  # a ParameterDict hands out its attribute of each of these names
_MODULE_MACHINERY = MACHINERY | {_NEXT_CLASS, _TABLE_KEYS}
_WITH_SCHEDULES = (lr_scheduler.LambdaLR, lr_scheduler.MultiplicativeLR, lr_scheduler.CyclicLR)
_STATE_SCALARS = ("step", "eta", "mu", "mu_product")
_SCALARS = (type(None), bool, int, float, complex, str)


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> frozenset[str]:
    """Those that it has from a library. Hiding `forward` is only one more way to chain."""
    return frozenset(
        name
        for base in cls.__mro__
        if str(base.__module__).partition(".")[0] in _LIBRARIES
        for name, member in vars(base).items()
        if inspect.isroutine(member) and name != "forward"
    )


def is_machinery(cls: type, name: str) -> bool:
    """Whether listed code relies on what a module of this class has under this name."""
    return name.startswith("__") or name in _MODULE_MACHINERY or name in _methods(cls)


@functools.cache
def _guarded_names() -> frozenset[str]:
    methods = [_methods(cls) for cls in (torch.Tensor, *allowed.classes())]
    return _MODULE_MACHINERY.union(*methods, _ASSIGNING.values())


def _is_guarded(name: object) -> bool:
    """The same for an object of any class, since a hook can be handed any."""
    return type(name) is not str or name.startswith("__") or name in _guarded_names()


def _is_trusted_function(value: Any) -> bool:
    while isinstance(value, (functools.partial, types.MethodType)):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    is_named = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
    return is_named and not (allowed.name_of(value) or torch_private.is_weight_norm_hook(value))


def _check_schedules(state: Mapping[Any, Any]) -> None:
    """Each is a function, or its attributes. Torch would take any pairs, and hash their keys."""
    schedules = state.get("lr_lambdas", [])
    if not isinstance(schedules, (list, tuple)) or not all(
        each is None or isinstance(each, dict) or callable(each)
        for each in (*schedules, state.get("_scale_fn_custom"))
    ):
        raise Unstorable("a scheduler whose schedules are not functions")


def check_attributes(cls: type, attributes: Mapping[Any, Any]) -> None:
    if issubclass(cls, _WITH_SCHEDULES):
        _check_schedules(attributes)
    for name, value in attributes.items():
        if name in _ADDRESSES:
            raise Unstorable(f"a {cls.__name__} whose {name!r} would give an address in memory")
        if not callable(value):
            continue
        is_special = name == _NEXT_CLASS or (isinstance(name, str) and name.startswith("__"))
        if (is_special or name in _methods(cls)) and not _is_trusted_function(value):
            raise Unstorable(f"a {cls.__name__} whose attribute {name!r} hides a method")


def _check_module(cls: type, parts: Parts) -> None:
    items, extras = parts
    roles = {"parameters": torch.Tensor, "buffers": torch.Tensor, "modules": nn.Module}
    members = {name: base for role, base in roles.items() for name in extras.get(role, ())}
    for name, base in members.items():
        if not isinstance(items.get(name), (base, type(None))):
            raise Unstorable(f"a module whose {name!r} is not a {base.__name__}")
    attributes = {name: value for name, value in items.items() if name not in members}
    check_attributes(cls, attributes)
    own_tables = (MACHINERY - {torch_private.BACKWARD_HOOK_STYLE}) & attributes.keys()
    if own_tables or not _has_only_hook_tables(parts):
        raise Unstorable("a module that has something else in place of one of torch's tables")
    if issubclass(cls, nn.ParameterDict):
        keys = items.get(_TABLE_KEYS, {})
        if not isinstance(keys, dict) or not all(k in items and not hasattr(cls, k) for k in keys):
            raise Unstorable("a ParameterDict with a key that is not one of its items")
    if issubclass(cls, nn.RNNBase) and not _names_its_weights(items):
        raise Unstorable("a recurrent layer without the names of its weights")
    if extras.get("parametrized"):
        table = items.get("parametrizations")
        if type(table) is not nn.ModuleDict or any(
            name.startswith("__") or name == _NEXT_CLASS for name in table
        ):
            raise Unstorable("a module with parametrizations of something that is not a tensor")


def _names_its_weights(items: dict[Any, Any]) -> bool:
    """Otherwise torch makes up names for as many layers as the file says."""
    by_layer = (
        value
        for name, value in items.items()
        if name in (torch_private.WEIGHT_NAMES_BY_LAYER, "all_weights")
    )
    return (
        _is_list_of(items.get(torch_private.FLAT_WEIGHT_NAMES), str)
        and all(
            _is_list_of(layers, list) and layers and _is_list_of(layers[0], str)
            for layers in by_layer
        )
        and isinstance(items.get(torch_private.WEIGHT_NAMES_BY_LAYER), list)
    )


def _has_only_hook_tables(parts: Parts) -> bool:
    return all(type(name) is str and "_hooks" in name for name in parts.extras.get("hooks", ()))


def _is_list_of(value: Any, base: type) -> bool:
    return isinstance(value, list) and all(isinstance(each, base) for each in value)


def _check_optimizer(cls: type, parts: Parts) -> None:
    items = parts.items
    check_attributes(cls, items)
    groups = items.get("param_groups", [])
    if not (
        _is_list_of(groups, dict)
        and all(_is_list_of(group.get("params"), torch.Tensor) for group in groups)
        and isinstance(items.get("state", {}), dict)
        and isinstance(items.get("defaults", {}), dict)
        and _has_only_hook_tables(parts)
    ):
        raise Unstorable("an optimizer whose groups or state are not as torch keeps them")
    check_optimizer_state(items.get("state", {}))


def check_optimizer_state(state: Mapping[Any, Any]) -> None:
    """Torch makes tensors of these scalars, and would do so of a range of any length too."""
    for entry in state.values():
        if isinstance(entry, nn.Module):
            raise Unstorable("an optimizer with a module as a parameter's state")
        for name in _STATE_SCALARS if isinstance(entry, dict) else ():
            check_small(entry.get(name))


def _check_object(cls: type, parts: Parts) -> None:
    state = parts.extras.get("state", parts.items) if hasattr(cls, "__setstate__") else parts.items
    if isinstance(state, dict):
        check_attributes(cls, state)
    elif issubclass(cls, torch.amp.GradScaler):
        raise Unstorable("a scaler whose state is not a dict")
    for base, field in _ASSIGNING.items():
        if issubclass(cls, base) and _is_guarded(parts.items.get(field)):
            raise Unstorable("a hook that would replace a part of torch's own machinery")


def _is_cheap_factory(factory: Any) -> bool:
    """Torch looks up keys while it loads, so whatever this is could be called then."""
    if isinstance(factory, (type, types.FunctionType, types.BuiltinFunctionType, type(None))):
        return True
    if _is_trusted_function(factory):
        return True
    if not isinstance(factory, functools.partial):
        is_torchs = type(factory).__module__.startswith("torch.")
        return not (is_torchs or isinstance(factory, (types.MethodType, nn.Module)))
    name = allowed.name_of(factory.func) or ""
    return (
        name.startswith(("builtins.", "collections.", "numpy."))
        and factory.func is not bytes
        and all(map(_is_small_argument, (*factory.args, *factory.keywords.values())))
    )


def _is_small_argument(value: Any) -> bool:
    members = value if type(value) in (list, tuple) else [value]
    return all(type(each) in _SCALARS for each in members) or (
        callable(value) and _is_cheap_factory(value)
    )


_BY_TYPE = {
    "module": _check_module,
    "optimizer": _check_optimizer,
    **dict.fromkeys(("object", "stateful", "scheduler", "scaler"), _check_object),
    **dict.fromkeys(("namespace", "simple_namespace"), _check_object),
}


def screen(kind: str, cls: Any, parts: Parts) -> None:
    """Raises Unstorable unless an object of `cls` may be built from these parts."""
    if check := _BY_TYPE.get(kind):
        check(cls, parts)
    elif kind == "load_hook" and isinstance(parts.items["hook"], type):
        # Torch's wrapper would take all of the class's methods as attributes of its own.
        raise Unstorable("a load hook that is a class")
    elif extras := parts.extras:
        check_attributes(cls, extras.get("attributes", {}))
        if extras.get("items_are_attributes"):
            if allowed.name_of(cls):
                raise Unstorable(f"a {cls.__name__} whose items are its attributes")
            check_attributes(cls, parts.items)
        if kind == "defaultdict" and not _is_cheap_factory(extras["factory"]):
            raise Unstorable("a defaultdict whose factory may do any amount of work")
