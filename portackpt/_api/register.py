from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._backends.python.objects import Registered
from .._engine import registry
from .._engine.kind import Atom

T = TypeVar("T")


def register(cls: type[T], to_state: Callable[[T], Any], from_state: Callable[[Any], T]) -> None:
    """Say how to take apart and rebuild instances of exactly `cls`.

    `to_state` returns anything that `save` can store, best a dict; `from_state` is given it back.
    The process that loads must register the class too, and pass it in `trusted`.
    """
    if not isinstance(cls, type) or not callable(to_state) or not callable(from_state):
        raise TypeError("register takes a class and two functions: to_state and from_state")
    kind = registry.kind_of_class(cls)  # type: ignore[arg-type]
    is_base = cls in registry.BY_CLASS or (kind.name == "tensor" and cls.__name__ == "Tensor")
    if is_base or (isinstance(kind, Atom) and cls.__module__ in ("builtins", "torch")):
        raise ValueError(f"{cls.__name__} is built in, so it cannot be registered")
    registry.REGISTERED[cls] = Registered(to_state, from_state)
    registry.kind_of_class.cache_clear()
