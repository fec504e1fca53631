"""Random number generators. Their state is restored in place and never leaves the CPU."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from ..._engine import registry
from ..._engine.encode import Encoder, Encodes
from ..._engine.kind import Indivisible, Kind, Parts, Role
from ..._engine.plan import LoadPhase
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._file import paths
from ..._file.node import Node, malformed
from ..reseeding import ORIGIN_TYPES, Reseeding, current_rank, note_place
from ..rng import RNG, note_global_places, python_state, set_global_streams, set_python_state
from .stateful import HasState
from .validation import check_small


def _reseeding(state: dict[str, Any], context: Any) -> Reseeding | None:
    """`context` has the saved state's origin, and those of its keys that come from the file."""
    if context is None:
        return None
    check_small(state)
    origin, stored = context
    return Reseeding.needed_for({key: state[key] for key in state if key in stored}, origin)


class Generator(HasState, Encodes, Indivisible):
    opaque = True
    phase, role = LoadPhase.GENERATORS, Role.HOST
    extra_types = MappingProxyType(ORIGIN_TYPES)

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

    def load_state(self, obj: Any, state: Any, context: Any) -> None:
        if reseeding := _reseeding(state, context):
            state = reseeding.state(self.name, self._state(obj), state)
        self._load(obj, state)

    def split(self, obj: Any) -> Parts:
        return Parts(self._state(obj), {})

    def origin(self, obj: Any, path: str) -> dict[str, Any]:
        """What tells another rank whether it was seeded like this one."""
        rank = current_rank()
        return {} if rank is None else {"rank": rank, "marks": self.marks(obj, path)}

    def marks(self, obj: Any, path: str) -> bytes:
        return note_place(paths.logical(path), self._state(obj))

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        with encoder.group(self, obj, path) as node:
            encoder.fill(node, Parts(self._state(obj), self.origin(obj, path)), path)
        return node

    def context(self, planner: Planner, site: Site, current: Any) -> Any:
        entry: Any = site.entry
        links = {name: entry.link(f".{name}") for name in ORIGIN_TYPES}
        origin = {name: planner.read(link) for name, link in links.items() if link}
        if not all(isinstance(value, ORIGIN_TYPES[name]) for name, value in origin.items()):
            raise malformed(entry.path, "its .rank, .marks or .distinct has the wrong type")
        self.origin(site.obj, site.path)  # a later resume will find the stream where it is now
        return origin, {name for name, _ in entry.links()}

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        check_small(parts.items)
        made = self._make(parts.items)
        self._load(made, parts.items)
        return made

    def takes(self, obj: Any, node: Node) -> bool:
        return node.type in (self.name, "dict", "ordered_dict")


class GlobalStreams(Generator):
    def __init__(self) -> None:
        self.name, self.base, self._state = "rng", RNG, RNG.state_dict

    def load_state(self, obj: Any, state: Any, context: Any) -> None:
        set_global_streams(state, _reseeding(state, context))
        obj._held = None

    def origin(self, obj: Any, path: str) -> dict[str, Any]:
        return super().origin(obj, path) if obj._held is None else dict(obj._origin)

    def marks(self, obj: Any, path: str) -> bytes:
        return note_global_places()

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        """It only holds the state, since a load must not change the process's own streams."""
        check_small(parts.items)
        origin = {name: value for name, value in parts.extras.items() if name in ORIGIN_TYPES}
        return RNG._holding(parts.items, origin)

    def may_lack(self, obj: Any, below: str) -> bool:
        """The streams are independent, but each is needed whole."""
        return "/" not in below.removeprefix("devices/")


@contextlib.contextmanager
def undoing_draws(generators: Iterable[Any]) -> Iterator[None]:
    """Afterwards these generators and the global streams are where they were before."""
    kinds: list[tuple[Any, Any]] = [(registry.kind_of(each), each) for each in (RNG(), *generators)]
    states = [kind.state(each) for kind, each in kinds]
    yield
    for (kind, each), state in zip(kinds, states, strict=True):
        kind.load_state(each, state, None)


KINDS: list[Kind] = [
    GlobalStreams(),
    Generator(
        "python_generator", random.Random, python_state, set_python_state, lambda _: random.Random()
    ),
]
