"""Carries out a `Plan`. Nothing changes until each checksum is verified and each value fits."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import _core
from .._errors import changing_target
from .._file import paths
from .._file.file import File
from .._file.node import Node
from .._file.overflow import refuse_overflow
from .._storage.progress import Progress, tracking
from .decode import Decoder
from .leaf import Fillable, Trainable
from .options import Options
from .plan import Load, LoadPhase, Plan, Replace
from .slot import keep, put_all
from .walk import substitute

# What needs memory beyond the target's own is read before anything changes, up to this size in all.
# The rest is only verified then, and is read once the old arrays are gone or its turn has come.
SPARE_BYTES = 32 << 20

_Read = tuple[Fillable, Node, Any]  # an array, and what is read into it
_OF_OBJECTS = (LoadPhase.TRAINERS, LoadPhase.STATEFUL)


class _Pending(NamedTuple):
    step: Load
    decoder: Decoder  # with one of its own, the step alone has the memory of its values
    values: dict[Any, Any] | None = None  # if they are read already

    def decoded(self) -> dict[Any, Any]:
        values = {key: self.decoder.decode(entry) for key, entry in self.step.entries.items()}
        self.decoder.finish()
        self.step.action.check(values)
        return values


class Execution:
    """Making one surveys what the plan needs, and reads no array. It can `run` once."""

    def __init__(self, plan: Plan, file: File, options: Options) -> None:
        self._plan, self._file = plan, file
        # It makes whatever the target will hold as it is.
        own = dataclasses.replace(options, existing=plan.existing, vouched=options.trust.vouched)
        self._shared = Decoder(file, own)
        self._shared.arrays.wants = plan.wants
        self._shared.arrays.loaded.update(plan.reused)
        for replacement in plan.replacements:
            self._shared.survey.add(replacement.entry)
        apart = dataclasses.replace(options, existing=plan.existing._replace(parameters={}))
        self._queue: list[_Pending] = []
        self._missing: list[str] = []
        for step in plan.loads:
            decoder = self._shared
            if not step.is_own_code:
                decoder = Decoder(file, apart)
                decoder.arrays.wants = step.wants
            for entry in step.entries.values():
                decoder.survey.add(entry, step.role)
            self._queue.append(_Pending(step, decoder))
        for decoder in self._decoders():
            decoder.survey.finish()

    def _decoders(self) -> list[Decoder]:
        return list(dict.fromkeys([self._shared, *(each.decoder for each in self._queue)]))

    def reads(self) -> set[Node]:
        """The arrays and the groups whose values get into the target."""
        found = {fill.entry.stored for fill in self._plan.fills}
        for decoder in self._decoders():
            found.update(decoder.survey.arrays, decoder.survey.groups)
        return found

    def sharded_reads(self) -> dict[tuple[int, str], Node]:
        """What each sharded array is read from, by the team that holds it and its path."""
        found = {(f.share.team, f.path): f.entry.stored for f in self._plan.fills if f.share}
        for decoder in self._decoders():
            for node, want in decoder.arrays.wants.items():
                if want.share and (path := decoder.survey.arrays.get(node)):
                    found[want.share.team, path] = node
        return found

    def check_trust(self) -> None:
        """One error names all that is not trusted."""
        needed = {k: v for decoder in self._decoders() for k, v in decoder.survey.names.items()}
        self._shared.options.trust.require(needed)

    def run(
        self, move: Callable[[], object] | None, progress: Progress, last_check: Callable[[], None]
    ) -> list[str]:
        """Returns the paths that load code left without a value."""
        plan, file, shared = self._plan, self._file, self._shared
        fills = [
            (f.leaf, file.part(f.entry.stored, f.share), f.array) for f in plan.fills if f.is_read
        ]
        late = {node for _, node, _ in fills}
        for group in [node for node in late if node.children is not None]:
            late.remove(group)
            late.update(paths.datasets(group))
        postponed = self._postponed()
        late |= (postponed_parts := shared.arrays.parts(postponed))
        early, spare = [shared], SPARE_BYTES
        for decoder in self._decoders()[1:]:
            size = _size(parts := decoder.arrays.parts(decoder.survey.datasets()))
            if size <= spare:
                early.append(decoder)
                spare -= size
            else:
                late |= parts
        unread = (d.arrays.parts(set(d.survey.datasets()) - d.arrays.loaded.keys()) for d in early)
        total = sum(map(_size, unread)) if progress else 0
        total += (1 + file.verifies) * _size(late) - _size(postponed_parts)
        scanned = refuse_overflow(file, plan.conversions)
        with tracking(progress, f"Restoring {file.name}", total) as file.advance:
            for decoder in early:
                decoder.read(without=postponed if decoder is shared else ())
            steps = plan.replacements
            made = [None if each.entry.node in postponed else self._value(each) for each in steps]
            self._order_queue(set(early), postponed)
            shared.finish()
            del early[:], decoder  # so that each state is freed once it is loaded
            file.check(late - scanned, keep_cached=True)
            if scanned and file.advance and file.verifies:
                file.advance(_size(late & scanned))
            last_check()
            with changing_target(file.name):
                self._change(fills, made, postponed, move)
        return self._missing

    def _change(
        self,
        fills: list[_Read],
        made: list[Any],
        postponed: set[Node],
        move: Callable[[], object] | None,
    ) -> None:
        plan, steps = self._plan, self._plan.replacements
        waiting = [index for index, step in enumerate(steps) if step.entry.node in postponed]
        self._load(LoadPhase.FIRST)
        put_all((steps[index].slot, None) for index in waiting)
        if move:
            move()
        for fill in plan.fills:
            if not fill.is_like and isinstance(fill.leaf, Trainable):
                fill.leaf.resize(fill.entry.stored, fill.array)
        self._fill(fills)
        if postponed:
            _core.release_freed_memory()  # or the new arrays might not take the old ones' pages
            self._shared.read()
            for index in waiting:
                made[index] = self._value(steps[index])
        # They were built from copies, since their own code may read a tensor before it is filled.
        if copies := self._shared.arrays.loaded.keys() & plan.given.keys():
            substitute(made, {id(self._shared.arrays.loaded[n]): plan.given[n] for n in copies})
        self._put(made)
        if self._queue and self._queue[-1].step.phase is LoadPhase.MODULES:
            put_back = keep(plan.attributes, set(map(id, made)))
            self._load(LoadPhase.MODULES)
            self._fill_attributes_again()
            put_back()
        # Load code may clear a container of the tree, and then refill it from itself.
        has_load_code = any(each.step.phase in _OF_OBJECTS for each in self._queue)
        self._load(LoadPhase.STATEFUL)
        if has_load_code:
            self._put(made)
        self._load(LoadPhase.GENERATORS)

    def _value(self, step: Replace) -> Any:
        saved = self._shared.decode(step.entry)
        return step.converter.convert(saved) if step.converter else saved

    def _put(self, made: list[Any]) -> None:
        """A container gets its contents first, since the other slots may lie among them."""
        changes = [(s.slot, value) for s, value in zip(self._plan.replacements, made, strict=True)]
        for is_contents in (True, False):
            put_all(change for change in changes if (change[0].key is None) == is_contents)

    def _fill(self, fills: Iterable[_Read]) -> None:
        by_leaf = defaultdict(list)
        for leaf, node, array in fills:
            by_leaf[leaf].append((node, array))
        for leaf, pairs in by_leaf.items():
            leaf.fill(self._file, pairs)

    def _postponed(self) -> set[Node]:
        """The arrays that are read only when the old ones are gone, so that no second copy is held.

        One that is shared is not among them, since something else may be built from it before that.
        """
        survey, successors = self._shared.survey, self._plan.successors
        if _size(self._shared.arrays.parts(successors)) <= SPARE_BYTES:
            return set()
        shared = {node for group in survey.shared_groups for node in paths.datasets(group)}
        return {
            node
            for node in successors - shared - survey.more_paths.keys() - self._plan.reused.keys()
            if node in survey.arrays and node.data is None and "storage" not in node.attrs
        }

    def _order_queue(self, early: set[Decoder], postponed: set[Node]) -> None:
        """The last step comes first. Each gets its values now if they are read already."""
        for index, each in enumerate(self._queue):
            needed = (paths.datasets(entry.stored) for entry in each.step.entries.values())
            if each.decoder in early and (not postponed or all(map(postponed.isdisjoint, needed))):
                self._queue[index] = each._replace(values=each.decoded())
        self._queue = sorted(self._queue, key=lambda each: each.step.phase)[::-1]

    def _load(self, until: LoadPhase) -> None:
        while self._queue and self._queue[-1].step.phase <= until:
            each = self._queue.pop()
            if each.values is None:
                each.decoder.read()
            values = each.decoded() if each.values is None else each.values
            self._missing += each.step.action.run(values) or ()
            del values

    def _fill_attributes_again(self) -> None:
        """A module's load code may have changed or resized the arrays in its attributes."""
        arrays, fills = self._shared.arrays, list[_Read]()
        saved = (step.entry.stored for step in self._plan.replacements if step.is_attribute)
        for node in {n for each in saved for n in paths.datasets(each)} & arrays.loaded.keys():
            if isinstance(leaf := arrays.leaf_for(node, ""), Trainable):
                leaf.resize(node, arrays.loaded[node])
            if isinstance(leaf, Fillable):
                fills += ((leaf, part, arrays.loaded[node]) for part in arrays.parts([node]))
        self._fill(fills)


def _size(nodes: Iterable[Node]) -> int:
    return sum(node.nbytes for node in nodes)
