from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._backends.python.objects import Registered
from .._engine import registry
from .._engine.kind import Atom

T = TypeVar("T")


def register(cls: type[T], to_state: Callable[[T], Any], from_state: Callable[[Any], T]) -> None:
    """Tell portackpt how to save and rebuild the instances of a class.

    Use it for a class whose attributes cannot be stored as they are, such as
    one that holds a lock. The process that loads the file must register the
    class too, and pass it in `trusted`.

    Args:
        cls: The class. Its subclasses have to be registered separately.
        to_state: Takes an instance, and returns anything that `save` can store.
            A dict is best, because its keys become paths.
        from_state: Takes what `to_state` returned, and returns a new instance.

    Raises:
        TypeError: `cls` is not a class, or one of the functions is not
            callable.
        ValueError: `cls` is a type that portackpt stores in its own way, such
            as `dict` or `torch.Tensor`.

    Examples:
        >>> import portackpt, threading
        >>> class Counter:
        ...     def __init__(self, count):
        ...         self.count, self.lock = count, threading.Lock()
        >>> portackpt.register(
        ...     Counter,
        ...     lambda counter: {"count": counter.count},
        ...     lambda state: Counter(state["count"]),
        ... )
        >>> portackpt.save(Counter(5), "counter.h5")
        >>> portackpt.load("counter.h5", trusted=[Counter]).count
        5
    """
    if not isinstance(cls, type) or not callable(to_state) or not callable(from_state):
        raise TypeError("register takes a class and two functions: to_state and from_state")
    kind = registry.kind_of_class(cls)  # type: ignore[arg-type]
    is_base = cls in registry.BY_CLASS or (kind.name == "tensor" and cls.__name__ == "Tensor")
    if is_base or (isinstance(kind, Atom) and cls.__module__ in ("builtins", "torch")):
        raise ValueError(
            f"{cls.__name__} is built in, so it cannot be registered; portackpt saves it already, "
            "and you can register a subclass of your own"
        )
    registry.REGISTERED[cls] = Registered(to_state, from_state)
    registry.kind_of_class.cache_clear()
