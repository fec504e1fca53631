"""`Plan`: all that a restore will do, as data; and the one executor that does it."""

from __future__ import annotations

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import changing_target
from .._file import paths
from .._file.entry import Entry
from .._file.node import Node
from .._storage.progress import Progress, tracking
from . import keeping, registry
from .decode import Decoder
from .leaf import Fill, Leaf
from .site import Slot, put_all

# State for load code is read before anything changes, up to this size in all. The rest is read for
# one object at a time, when its turn has come. That decides only when a bad state is found.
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


class Stage(enum.IntEnum):
    """When load code runs. Random streams are last, since the others may draw from them."""

    FIRST = enum.auto()  # before arrays are moved and filled
    MODULES = enum.auto()
    TRAINERS = enum.auto()  # they load optimizers by position, which must not have the last word
    OPTIMIZERS = enum.auto()
    STATEFUL = enum.auto()
    GENERATORS = enum.auto()


class LoadState(NamedTuple):
    """Code that is given values. With a decoder of its own, it alone has their memory."""

    stage: Stage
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
    # Slots whose old arrays are let go of, and so may take the values of these entries.
    reusable: list[tuple[Entry, Slot]] = dataclasses.field(default_factory=list)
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
    """Nothing changes until each checksum is verified and each new value is made.

    It uses the plan up. The plan must not hold old values, or they would count as shared.
    """
    file, values = plan.values.file, plan.values
    filled = {
        leaf: [(fill.entry.stored, fill.array) for fill in fills if fill.is_read]
        for leaf, fills in plan.fills.items()
    }
    _reuse_memory(plan, filled)
    early, spare = [values], SPARE_BYTES
    late = {node for pairs in filled.values() for node, _ in pairs}
    for group in [node for node in late if node.children is not None]:
        late.remove(group)
        late.update(paths.datasets(group))
    for decoder in plan.decoders()[1:]:
        size = _size(decoder.survey.datasets())
        if size <= spare:
            early.append(decoder)
            spare -= size
        else:
            late.update(decoder.survey.datasets())
    total = sum(_size(set(each.survey.datasets()) - each.arrays.loaded.keys()) for each in early)
    with tracking(
        progress, f"Restoring {file.name}", total + (1 + file.verifies) * _size(late)
    ) as file.advance:
        for decoder in early:
            decoder.read()
        changes = [(step.slot, step.value(values)) for step in plan.replacements]
        is_early = set(early)
        queue = [(step, _state(step) if step.decoder in is_early else None) for step in plan.loads]
        queue.sort(key=lambda each: each[0].stage)
        queue.reverse()
        values.finish()
        del plan.loads[:], early[:], is_early  # so that each state is freed once it is loaded
        file.check(late, keep_cached=True)
        with changing_target(file.name):
            _load(queue, Stage.FIRST)
            if move:
                move()
            for leaf, fills in plan.fills.items():
                leaf.prepare(fills)
            for leaf, pairs in filled.items():
                leaf.fill(file, pairs)
            put_all(changes)
            if queue and queue[-1][0].stage is Stage.MODULES:
                put_back = keeping.keep(plan.attributes, {id(value) for _, value in changes})
                _load(queue, Stage.MODULES)
                _fill_attributes_again(plan)
                put_back()
            _load(queue, Stage.GENERATORS)


def _size(nodes: Any) -> int:
    return sum(node.nbytes for node in nodes)


def _state(step: LoadState) -> dict[Any, Any]:
    state = {key: step.decoder.decode(entry) for key, entry in step.entries.items()}
    step.decoder.finish()
    if step.check:
        step.check(state)
    return state


def _load(queue: list[tuple[LoadState, Any]], until: Stage) -> None:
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


def _reuse_memory(plan: Plan, filled: dict[Leaf, list[tuple[Node, Any]]]) -> None:
    """Fill an old array instead of making a new one, where nobody could tell the difference.

    That goes only through plain containers, since anything else is built before the filling.
    """
    survey, arrays = plan.values.survey, plan.values.arrays
    pending = (
        [(entry.node, entry.record, slot) for entry, slot in plan.reusable] if survey.arrays else []
    )
    while pending:
        node, record, slot = pending.pop()
        if node is None or record or node in survey.more_paths or node in survey.shared_groups:
            continue
        if not (node.children or node in survey.arrays) or not slot.is_private():
            continue
        kind = registry.kind_of(slot.get())
        if not isinstance(kind, Leaf):
            if (
                kind.name == node.type
                and kind.name in ("dict", "list", "tuple")
                and "class" not in node.attrs
            ):
                keys = [key for key, _ in kind.children(slot.get())]
                for name, key in zip(kind.names(keys), keys, strict=True):
                    pending.append(
                        (node.get(name), node.record(name), Slot(kind, key, parent=slot))
                    )
        elif (
            node in survey.arrays
            and node.attrs.keys() <= {"type", "device", "strides"}
            and kind is arrays.leaf_for(node, "")
            and kind.is_reusable(slot.get())
            and kind.spec(slot.get()) == arrays.spec(node, kind)
        ):
            arrays.loaded[node] = slot.get()
            filled.setdefault(kind, []).append((node, slot.get()))
