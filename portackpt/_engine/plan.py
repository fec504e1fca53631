"""`Plan`: all that a restore will do, as data; and the one executor that does it."""

from __future__ import annotations

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _core
from .._errors import changing_target
from .._file import paths
from .._file.entry import Entry
from .._file.node import Node
from .._storage.progress import Progress, tracking
from . import keeping
from .decode import Decoder
from .leaf import Fill, Leaf
from .overflow import Conversion, refuse_overflow
from .site import Slot, put_all

# What needs memory beyond the target's own is read before anything changes, up to this size in all.
# The rest is only verified then, and is read once the old arrays are gone or its turn has come.
SPARE_BYTES = 32 << 20


class Replace(NamedTuple):
    """A slot of the target that gets a new value."""

    entry: Entry
    slot: Slot
    is_attribute: bool
    convert: Callable[[Any], Any] | None = None

    def value(self, decoder: Decoder) -> Any:
        saved = decoder.decode(self.entry)
        return self.convert(saved) if self.convert else saved


class LoadPhase(enum.IntEnum):
    """When load code runs. Random streams are last, since the others may draw from them."""

    FIRST = enum.auto()  # before arrays are moved and filled
    MODULES = enum.auto()
    TRAINERS = enum.auto()  # they load optimizers by position, which must not have the last word
    OPTIMIZERS = enum.auto()
    STATEFUL = enum.auto()
    GENERATORS = enum.auto()


_OF_OBJECTS = (LoadPhase.TRAINERS, LoadPhase.STATEFUL)


class LoadState(NamedTuple):
    """Code that is given values. With a decoder of its own, it alone has their memory."""

    stage: LoadPhase
    entries: dict[Any, Entry]
    decoder: Decoder
    load: Callable[[dict[Any, Any]], object]
    check: Callable[[dict[Any, Any]], object] | None = None


@dataclasses.dataclass
class Plan:
    values: Decoder  # makes whatever the target will hold as it is
    fills: defaultdict[Leaf, list[Fill]] = dataclasses.field(
        default_factory=lambda: defaultdict(list)
    )
    replacements: list[Replace] = dataclasses.field(default_factory=list)
    loads: list[LoadState] = dataclasses.field(default_factory=list)
    # Datasets that take the place of old arrays, which can be let go of first.
    successors: set[Node] = dataclasses.field(default_factory=set)
    conversions: list[Conversion] = dataclasses.field(default_factory=list)
    attributes: list[Slot] = dataclasses.field(default_factory=list)
    meta_devices: dict[int, str] = dataclasses.field(default_factory=dict)  # by the array's id

    def decoders(self) -> list[Decoder]:
        return list(dict.fromkeys([self.values, *(step.decoder for step in self.loads)]))

    def check(self) -> None:
        """Raises if something cannot or may not be made, naming all that is not trusted."""
        needed = {}
        for decoder in self.decoders():
            decoder.survey.finish()
            needed.update(decoder.survey.names)
        self.values.options.trust.require(needed)


def execute(plan: Plan, move: Callable[[], object] | None, progress: Progress) -> None:
    """Nothing changes until each checksum is verified and each value is known to fit.

    It uses the plan up, so that each state is freed once it is loaded.
    """
    file, values = plan.values.file, plan.values
    filled = {
        leaf: [(fill.entry.stored, fill.array) for fill in fills if fill.is_read]
        for leaf, fills in plan.fills.items()
    }
    late = {node for pairs in filled.values() for node, _ in pairs}
    for group in [node for node in late if node.children is not None]:
        late.remove(group)
        late.update(paths.datasets(group))
    postponed = _postponed(plan)
    late |= postponed
    early, spare = [values], SPARE_BYTES
    for decoder in plan.decoders()[1:]:
        size = _size(decoder.survey.datasets())
        if size <= spare:
            early.append(decoder)
            spare -= size
        else:
            late.update(decoder.survey.datasets())
    total = sum(_size(set(each.survey.datasets()) - each.arrays.loaded.keys()) for each in early)
    total += (1 + file.verifies) * _size(late) - _size(postponed)
    scanned = refuse_overflow(file, plan.conversions)
    with tracking(progress, f"Restoring {file.name}", total) as file.advance:
        for decoder in early:
            decoder.read(without=postponed if decoder is values else ())
        waiting = [step for step in plan.replacements if step.entry.node in postponed]
        made = {
            step: step.value(values)
            for step in plan.replacements
            if step.entry.node not in postponed
        }
        queue = _queue(plan.loads, set(early), postponed)
        values.finish()
        del plan.loads[:], early[:]
        file.check(late - scanned, keep_cached=True)
        if scanned and file.advance and file.verifies:
            file.advance(_size(late & scanned))
        with changing_target(file.name):
            _load(queue, LoadPhase.FIRST)
            put_all((step.slot, None) for step in waiting)
            if move:
                move()
            for leaf, fills in plan.fills.items():
                leaf.prepare(fills)
            for leaf, pairs in filled.items():
                leaf.fill(file, pairs)
            if postponed:
                _core.release_freed_memory()  # or the new arrays might not take the old ones' pages
                values.read()
                made.update((step, step.value(values)) for step in waiting)
            _put(plan.replacements, made)
            if queue and queue[-1][0].stage is LoadPhase.MODULES:
                put_back = keeping.keep(plan.attributes, set(map(id, made.values())))
                _load(queue, LoadPhase.MODULES)
                _fill_attributes_again(plan)
                put_back()
            # Load code may clear a container of the tree, and then refill it from itself.
            has_load_code = any(step.stage in _OF_OBJECTS for step, _ in queue)
            _load(queue, LoadPhase.STATEFUL)
            if has_load_code:
                _put(plan.replacements, made)
            _load(queue, LoadPhase.GENERATORS)


def _put(steps: list[Replace], made: dict[Replace, Any]) -> None:
    """A container gets its contents first, since the other slots may lie among them."""
    for is_contents in (True, False):
        put_all((step.slot, made[step]) for step in steps if (step.slot.key is None) == is_contents)


def _postponed(plan: Plan) -> set[Node]:
    """The arrays that are read only when the old ones are gone, so that no second copy is held.

    One that is shared is not among them, since something else may be built from it before that.
    """
    survey, loaded = plan.values.survey, plan.values.arrays.loaded
    if _size(plan.successors) <= SPARE_BYTES:
        return set()
    shared = {node for group in survey.shared_groups for node in paths.datasets(group)}
    return {
        node
        for node in plan.successors - shared - survey.more_paths.keys() - loaded.keys()
        if node in survey.arrays and node.data is None and "storage" not in node.attrs
    }


def _queue(
    loads: list[LoadState], early: set[Decoder], postponed: set[Node]
) -> list[tuple[LoadState, Any]]:
    """The last step comes first. Each has its state if that is read already."""

    def is_read(step: LoadState) -> bool:
        needed = (paths.datasets(entry.stored) for entry in step.entries.values())
        return step.decoder in early and (not postponed or all(map(postponed.isdisjoint, needed)))

    queue = [(step, _state(step) if is_read(step) else None) for step in loads]
    return sorted(queue, key=lambda each: each[0].stage)[::-1]


def _size(nodes: Any) -> int:
    return sum(node.nbytes for node in nodes)


def _state(step: LoadState) -> dict[Any, Any]:
    state = {key: step.decoder.decode(entry) for key, entry in step.entries.items()}
    step.decoder.finish()
    if step.check:
        step.check(state)
    return state


def _load(queue: list[tuple[LoadState, Any]], until: LoadPhase) -> None:
    """Run the steps at the end of the queue."""
    while queue and queue[-1][0].stage <= until:
        step, state = queue.pop()
        if state is None:
            step.decoder.read()
            state = _state(step)
        step.load(state)


def _fill_attributes_again(plan: Plan) -> None:
    """A module's load code may have changed or resized the arrays in its attributes."""
    arrays, by_leaf = plan.values.arrays, defaultdict(list)
    saved = (step.entry.stored for step in plan.replacements if step.is_attribute)
    for node in {node for each in saved for node in paths.datasets(each)} & arrays.loaded.keys():
        fill = Fill(Entry(plan.values.file, node), arrays.loaded[node], "")
        by_leaf[arrays.leaf_for(node, "")].append(fill)
    for leaf, fills in by_leaf.items():
        leaf.prepare(fills)
        leaf.fill(plan.values.file, [(fill.entry.stored, fill.array) for fill in fills])
