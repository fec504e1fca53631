"""Keeps a file from steering the code on the default list.

A file may chain listed callables as it likes, as a Sequential does, so that alone has to be
harmless. It stays so while no listed code hands out, or overwrites, an attribute of the file's
choosing. Each rule here closes one way to make it do that. A function that the caller trusts is
exempt, since the caller answers for it.
"""

from __future__ import annotations

import functools
import gc
import inspect
import types
from collections.abc import Mapping
from typing import Any

from ..._engine import registry
from ..._engine.kind import Unstorable
from ..._engine.leaf import Trainable
from ..._engine.trust import DEFAULT

MOST_VALUES = 1 << 12
_LIBRARIES = ("argparse", "builtins", "collections", "functools", "torch", "transformers")
# A lazy layer takes the class that it finds under this name.
NEXT_CLASS = "cls_to_become"
# NumPy and torch read addresses from these, also where only an instance has them.
_ADDRESSES = ("__array_interface__", "__cuda_array_interface__")
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_SCALARS = (type(None), bool, int, float, complex, str)


@functools.lru_cache(maxsize=1024)
def library_methods(cls: type) -> frozenset[str]:
    """Those that it has from a library. Hiding `forward` is only one more way to chain."""
    return frozenset(
        name
        for base in cls.__mro__
        if str(base.__module__).partition(".")[0] in _LIBRARIES
        for name, member in vars(base).items()
        if inspect.isroutine(member) and name != "forward"
    )


def _is_trusted_function(value: Any) -> bool:
    while isinstance(value, (functools.partial, types.MethodType)):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    is_named = isinstance(value, _NAMED) and registry.kind_of(value).name == "callable"
    return is_named and not DEFAULT.name_of(value)


def could_hide(cls: type, name: Any) -> bool:
    """Whether a callable under this name would take the place of a method."""
    is_special = name == NEXT_CLASS or (isinstance(name, str) and name.startswith("__"))
    return is_special or name in library_methods(cls)


def check_attributes(cls: type, attributes: Mapping[Any, Any]) -> None:
    for name, value in attributes.items():
        if name in _ADDRESSES:
            raise Unstorable(f"a {cls.__name__} whose {name!r} would expose a memory address")
        if callable(value) and could_hide(cls, name) and not _is_trusted_function(value):
            raise Unstorable(f"a {cls.__name__} whose attribute {name!r} hides a method")


def check_small(value: Any) -> None:
    """For what goes to code that may print it or go through it, however often a part repeats."""
    pending, left = [value], MOST_VALUES
    while pending:
        value = pending.pop()
        left -= 1 + (len(value[:MOST_VALUES]) if type(value) is range else 0)
        kind = registry.kind_of(value)
        if left < 0 or (kind.name == "numpy_other" and value.dtype.hasobject):
            raise Unstorable(f"a value that expands to more than {MOST_VALUES:,} values")
        if not (isinstance(value, _NAMED) or isinstance(kind, Trainable)):
            pending += gc.get_referents(value)[: left + 1]


def is_cheap_factory(factory: Any) -> bool:
    """Torch looks up keys while it loads, so whatever this is could be called then."""
    if isinstance(factory, (*_NAMED, type(None))):
        return True
    if _is_trusted_function(factory):
        return True
    if not isinstance(factory, functools.partial):
        is_torchs = type(factory).__module__.startswith("torch.")
        return not (is_torchs or registry.kind_of(factory).name in ("method", "module"))
    name = DEFAULT.name_of(factory.func) or ""
    return (
        name.startswith(("builtins.", "collections.", "numpy."))
        and factory.func is not bytes
        and all(map(_is_small_argument, (*factory.args, *factory.keywords.values())))
    )


def _is_small_argument(value: Any) -> bool:
    members = value if type(value) in (list, tuple) else [value]
    return all(type(each) in _SCALARS for each in members) or (
        callable(value) and is_cheap_factory(value)
    )


def is_list_of(value: Any, base: type) -> bool:
    return isinstance(value, list) and all(isinstance(each, base) for each in value)
