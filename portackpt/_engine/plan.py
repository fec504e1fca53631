"""`Plan`: all that a restore will do, as data. It holds no closure, and `print` shows its steps."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from .._file import paths
from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.node import Node
from .._file.overflow import Conversion
from .._file.share import Share
from .kind import Role
from .leaf import Fillable
from .options import Existing
from .placement import Want
from .slot import Slot

Wants: TypeAlias = Mapping[Node, Want]
NO_WANTS: Wants = MappingProxyType({})


class Fill(NamedTuple):
    """An array of the target that gets saved values in place."""

    path: str
    entry: Entry
    leaf: Fillable
    array: Any
    is_read: bool = True  # or else load code copies them in
    is_like: bool = False  # see `Trainable.is_like`
    share: Share | None = None  # the planner sets it, if the array is sharded


class Converter:
    """Makes a saved value fit for its place. A subclass is a dataclass of what that takes."""

    def convert(self, saved: Any) -> Any:
        raise NotImplementedError


class Replace(NamedTuple):
    """A slot of the target that gets a new value."""

    path: str
    entry: Entry
    slot: Slot
    is_attribute: bool
    converter: Converter | None = None


class LoadPhase(enum.IntEnum):
    """When load code runs. Generators are last, since the others may draw from them."""

    FIRST = enum.auto()  # before arrays are moved and filled
    MODULES = enum.auto()
    TRAINERS = enum.auto()  # they load optimizers by position, which must not have the last word
    OPTIMIZERS = enum.auto()
    STATEFUL = enum.auto()
    GENERATORS = enum.auto()


class Action:
    """Hands values to an object of the target. A subclass is a dataclass of what that takes."""

    def check(self, values: dict[Any, Any]) -> None:
        """Raises if a stranger's values are not fit for `run`. It changes nothing."""

    def run(self, values: dict[Any, Any]) -> Sequence[str] | None:
        """Returns the paths, if any, that turned out to be missing after all."""
        raise NotImplementedError


class Load(NamedTuple):
    """An action, and the entries whose values it gets, under the same keys."""

    path: str
    phase: LoadPhase
    action: Action
    entries: Mapping[Any, Entry] = MappingProxyType({})
    wants: Wants = NO_WANTS
    role: Role = Role.EXACT
    is_own_code: bool = False  # any other code gets values that share no memory with the target
    frees: Sequence[Entry] = ()  # those whose old arrays an action of the first phase lets go of


class Attributes(NamedTuple):
    """An object's attributes: its slots keep their new values through load code, and whatever
    state the file's entries hold has to be accounted for.
    """

    slots: Sequence[Slot]
    entries: Sequence[Entry]


class Plan(NamedTuple):
    """Its text depends only on the target and the file, so ranks can compare theirs."""

    fills: tuple[Fill, ...]
    replacements: tuple[Replace, ...]
    loads: tuple[Load, ...]
    conversions: tuple[Conversion, ...]  # their values are scanned first, in case one overflows
    attributes: tuple[Slot, ...]
    existing: Existing
    wants: Wants  # for the replacements, and for the loads that are our own code
    reused: Mapping[Node, Any]  # arrays that get these values without being read
    given: Mapping[Node, Any]  # tensors of the tree, which new values are to hold again
    successors: frozenset[Node]  # datasets that take the place of arrays which can be freed first
    meta_devices: Mapping[int, str]  # by the id of each meta array that gets memory

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for fill in self.fills:
            device = self.meta_devices.get(id(fill.array))
            how = (f" on {device}" if device else "") + ("" if fill.is_read else " by load code")
            yield f"fill {paths.shown(fill.path)}{how} from {_source(fill.entry, NO_WANTS)}"
        for step in self.replacements:
            what = "the contents of " if step.slot.key is None else ""
            yield f"replace {what}{paths.shown(step.path)} from {_source(step.entry, self.wants)}"
        for load in sorted(self.loads, key=lambda load: load.phase):
            name, phase = type(load.action).__name__.lstrip("_"), load.phase.name.lower()
            yield f"run {name} on {paths.shown(load.path)} (phase: {phase})"
            wants = self.wants if load.is_own_code else load.wants
            yield from (f"  with {_source(entry, wants)}" for entry in load.entries.values())


def _source(entry: Entry, wants: Wants) -> str:
    found = [wants[node] for node in paths.datasets(entry.stored) if node in wants]
    dtypes = sorted({f", as {want.dtype}" for want in found if want.dtype})
    devices = sorted({f", on {want.device}" for want in found if want.device})
    return f"{paths.shown(entry.path)} ({describe_node(entry.node)}{''.join(dtypes + devices)})"
