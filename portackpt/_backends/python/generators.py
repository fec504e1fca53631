"""Random number generators. Their state is restored in place and never leaves the CPU."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from ..._engine.kind import Kind, Parts, Role
from ..._engine.plan import Stage
from ..._file.node import Node
from ..rng import RNG, python_state, set_python_state
from .screening import check_small
from .stateful import HasState


class Generator(HasState):
    opaque = True
    stage, role = Stage.GENERATORS, Role.HOST

    def __init__(
        self,
        name: str,
        base: type,
        state: Callable[[Any], dict[str, Any]],
        load: Callable[[Any, Any], object],
        make: Callable[[Any], Any],
    ) -> None:
        self.name, self.base = name, base
        self._state, self._load, self._make = state, load, make

    def state(self, obj: Any) -> Any:
        return self._state(obj)

    def load_state(self, obj: Any, state: Any) -> None:
        check_small(state)
        self._load(obj, state)

    def split(self, obj: Any) -> Parts:
        return Parts(self._state(obj), {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        check_small(parts.items)
        made = self._make(parts.items)
        if not isinstance(made, RNG):  # loading one would change the process's own streams
            self._load(made, parts.items)
        return made

    def may_lack(self, obj: Any, below: str) -> bool:
        """An RNG's streams are independent, but each is needed whole."""
        return isinstance(obj, RNG) and "/" not in below.removeprefix("devices/")

    def takes(self, obj: Any, node: Node) -> bool:
        return node.type in (self.name, "dict", "ordered_dict")


KINDS: list[Kind] = [
    Generator("rng", RNG, RNG.state_dict, RNG.load_state_dict, RNG._holding),
    Generator(
        "python_generator", random.Random, python_state, set_python_state, lambda _: random.Random()
    ),
]
