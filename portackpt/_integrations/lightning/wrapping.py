"""How a strategy's sharded state gets to the plug-in, on every rank.

Lightning calls a plug-in on rank 0 only, and not at all under `ModelParallelStrategy`, and never
tells it the strategy. So the strategies' methods are wrapped. A strategy that has another plug-in,
or none, runs its own code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import packages
from .directories import Directories
from .plugin import directories_of


class Call(NamedTuple):
    strategy: Any
    directories: Directories
    stock: Callable[[], Any]  # makes the same call of Lightning's own method

    def save(self, tree: Any, path: Any, options: Any) -> None:
        wrappers = packages.each("plugins.AsyncCheckpointIO")
        is_wrapped = any(isinstance(each, wrappers) for each in plugins_of(self.strategy))
        self.directories.save(
            tree, self.strategy.broadcast(path), options, in_background=is_wrapped
        )


def plugins_of(strategy: Any) -> Iterator[Any]:
    plugin = getattr(strategy, "_checkpoint_io", None)
    while plugin is not None:
        yield plugin
        plugin = getattr(plugin, "checkpoint_io", None)


def wraps(name: str, classes: tuple[Any, ...]) -> Callable[[Any], Any]:
    """The decorated function takes the method's place for a strategy that has our plug-in."""

    def wrap(cls: Any, function: Any) -> None:
        own = vars(cls).get(name)

        @functools.wraps(getattr(cls, name))
        def method(strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = own.__get__(strategy) if own else getattr(super(cls, strategy), name)
            stock = functools.partial(bound, *args, **kwargs)
            if directories := next(filter(None, map(directories_of, plugins_of(strategy))), None):
                return function(Call(strategy, directories, stock), *args, **kwargs)
            return stock()

        setattr(cls, name, method)

    def decorate(function: Any) -> Any:
        for cls in classes:
            wrap(cls, function)
        return function

    return decorate
