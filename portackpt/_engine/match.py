"""Goes through the target and the file side by side, and plans what to do with each part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._file import paths
from .._file.entry import Entry
from .._file.node import WITHHELD, Node
from .._file.overflow import Conversion
from . import registry
from .agenda import Agenda, MatchPhase
from .capabilities import Unwraps
from .decode import Decoder
from .draft import UNKNOWN, Draft
from .findings import Finding, Kept, MaybeLost, Mismatch, Missing, Refusal, describe, mismatch, tied
from .in_place import DataMatcher
from .kind import Kind
from .leaf import Leaf
from .ledger import Ledger
from .match_arrays import ArrayMatcher
from .options import Options
from .placement import Placement
from .plan import NO_WANTS, Attributes, Converter, Fill, Load, Plan, Replace, Wants
from .planner import Matches, Pair, Request, children_by_name, match_by_kind
from .site import Site
from .slot import Slot
from .walk import holds_immutable_state, holds_only_data, holds_state, walk

T = TypeVar("T")

_DEEP = 64


def make_plan(
    target: Any, top: Entry, request: Request, placement: Placement, ledger: Ledger
) -> Plan:
    """What does not fit is left out of the plan, and is in the ledger."""
    matcher = _Matcher(request, placement, ledger)
    try:
        matcher.match(Site(target, "", None, top, top))
        return matcher._finish(target)
    finally:
        vars(matcher).clear()  # or its cycles would keep the target's old arrays alive


def _was_none(site: Site) -> bool:
    """Whether methods have set it since the save, as they do the best weights so far."""
    is_none = site.entry is not None and site.entry.type == "none" and site.obj is not None
    return bool(is_none and site.held_as and site.held_as.is_assigned and holds_only_data(site.obj))


class _Matcher:
    """The `Planner`, which documents the methods."""

    def __init__(self, request: Request, placement: Placement, ledger: Ledger) -> None:
        self.request = request
        self._ledger, self._coverage, self._draft = ledger, ledger.coverage, Draft(placement)
        self._arrays = ArrayMatcher(self, self._draft, ledger)
        self._data = DataMatcher(self, self._draft, ledger, self._release)
        self._agenda = Agenda[MatchPhase]()
        self._shared: dict[Any, Any] = {}
        self._above: set[int] = set()
        self._entered: set[int] = set()
        self._replaced: dict[Any, tuple[str, Node]] = {}
        self._slots: dict[tuple[int, Node | None], Slot | None] = {}

    def _finish(self, target: Any) -> Plan:
        self._agenda.run()
        missing = self._ledger.take_missing(
            lambda obj: self.find(obj).is_claimed or self._arrays.is_filled(obj)
        )
        reused, is_model = self._arrays.finish(), registry.kind_of(target).name == "module"
        for path, obj in missing.items():
            if self.request.excludes(path) and (entries := self.find(obj).entries):
                other = entries[0]
                # Under another key, the path may only lead to the same model again.
                if is_model or other.path.partition("/")[0] == path.partition("/")[0]:
                    problem = (
                        f"`exclude` names {path} but not {other.path}, which is the same tensor"
                    )
                    self.report(Refusal(problem, "exclude both or neither"))
        return self._draft.finished(reused)

    def match(self, site: Site) -> None:
        kind = registry.kind_of(site.obj)
        if isinstance(kind, Unwraps):
            site = site._replace(obj=kind.unwrap(site.obj), wrapped=site.obj)
        entry, is_whole = site.entry, site.as_attribute or isinstance(kind, Leaf) or kind.stateful
        attrs = entry.node.attrs if entry and entry.node else {}
        if entry and is_whole and attrs.get("type") == "reference":
            self._coverage.mark_matched(entry)
            site = site._replace(entry=entry.resolved())
        if self.request.excludes(site.path) or (WITHHELD in attrs and not holds_state(site.obj)):
            self.report(Kept(site.entry))
        elif id(site.obj) in self._above or self._is_alias(kind, site):
            self._coverage.mark_matched(site.entry)
        elif site.as_attribute:
            site.as_attribute(self, kind, site)
        elif site.held_as and _was_none(site):
            self.replace(site)
        elif isinstance(kind, Leaf) and not isinstance(kind, Matches):
            self._arrays.match(kind, site)  # the usual case, without three calls on the way
        elif not kind.stateful or self._begin_stateful(kind, site):
            match_by_kind(self, kind, site)

    def _is_alias(self, kind: Kind, site: Site) -> bool:
        """Whether this container is matched with this node already. Then it shares the outcome."""
        if kind.opaque or kind.stateful or not (site.entry and site.entry.node):
            return False
        key = id(site.obj), site.entry.node
        if key not in self._slots or site.is_given:
            self._slots.setdefault(key, site.slot)
            return False
        if (first := self._slots[key]) and site.slot:
            first.aliases.append(site.slot)
        return True

    def _begin_stateful(self, kind: Kind, site: Site) -> bool:
        """Whether its kind has work to do. A module's tensors have to get each of their paths."""
        if kind.name == "module":
            self._coverage.entered.add(site.entry)
            return True
        if site.entry is None:
            self.report(Missing(site.path, site.above, site.obj))
            return False
        self._coverage.mark_matched(site.entry)
        return self.pair(site.obj, site.path, None)

    def enter(self, kind: Kind, site: Site) -> None:
        if len(self._above) % _DEEP == _DEEP - 1:  # go on from the agenda, to spare the stack
            self.later(MatchPhase.TREE, self._enter_below, kind, site, set(self._above))
        else:
            self._enter(kind, site)

    def _enter_below(self, kind: Kind, site: Site, above: set[int]) -> None:
        self._above = above
        self._enter(kind, site)
        self._above = set()

    def _enter(self, kind: Kind, site: Site) -> None:
        # Immutable arrays are shared freely, and so are their containers: `average = weights`.
        may_be_shared = not kind.mutable or id(site.obj) in self._entered
        if may_be_shared and not site.is_value and holds_immutable_state(site.obj):
            site = site._replace(is_value=True)
        self._coverage.entered.add(site.entry)
        self._entered.add(id(site.obj))
        self._above.add(id(site.obj))
        if isinstance(kind, Matches):
            children = kind.pair_children(self, site)
        else:
            children = children_by_name(kind, site)
        for name, key, child, entry in children:
            # A function that the file lacks was never state.
            if entry or not site.entry or not callable(child) or holds_state(child):
                self.match(site.child(kind, name, key, child, entry))
        self._above.remove(id(site.obj))

    def assign(self, kind: Kind, site: Site) -> None:
        if isinstance(kind, Leaf):
            self._arrays.match(kind, site)
        else:
            self._data.match(kind, site)

    def replace(
        self, site: Site, converter: Converter | None = None, wants: Wants = NO_WANTS
    ) -> None:
        entry, obj, slot = site.entry, site.obj, site.slot or site.last_resort
        is_empty = site.slot is None and isinstance(obj, tuple) and not obj
        if entry is None:
            self.report(Missing(site.path, site.above))
        elif entry.node is None:
            self.report(mismatch(site, "a dict"))
        elif is_empty and not (registry.is_unit(entry) or entry.children):
            self._coverage.mark_matched(entry)
        elif slot is None:
            # At the root, a container around it would change its path.
            where, remedy = (" inside a tuple", "put it in a list, or ") if site.path else ("", "")
            problem = (
                f"{paths.shown(site.path)} is {describe(obj)}{where}, so `restore` cannot replace "
                "it"
            )
            self.report(Refusal(problem, f"{remedy}use `load`", entry))
        else:
            self._coverage.mark_matched(entry)
            self._ledger.add_restored(site.path, entry.path)
            step = Replace(site.path, entry, slot, bool(site.as_attribute), converter)
            self._draft.replacements.append(step)
            self._draft.want(wants)
            if entry.is_array:
                if entry.node.is_leaf and not (entry.record or converter or obj is None):
                    self._draft.successors.add(entry.node)
                path, other = self._replaced.setdefault(slot.place, (site.path, entry.node))
                if not entry.file.have_same_values(other, entry.node):
                    self.report(tied(path, site.path))
            self._release(entry, obj, site.path)

    def _release(self, entry: Entry | None, obj: Any, path: str) -> None:
        """The saved value takes the place of `obj`, and may need its classes."""
        for below, each, kind, _ in walk(obj):
            self.request.trust.allow_like(kind, each)
            if isinstance(kind, Leaf) and entry and (saved := entry.find(below, exact=True)):
                self._arrays.release(kind, saved, each, paths.join(path, below).rstrip("/"))

    def add(self, step: Fill | Load | Conversion | Attributes) -> None:
        if isinstance(step, Fill):
            self._arrays.fill(step)
        elif isinstance(step, Load):
            self._draft.add_load(step)
        elif isinstance(step, Conversion):
            self._draft.conversions.append(step)
        else:
            self._draft.attributes += step.slots
            self._coverage.attributes += step.entries

    def report(self, *findings: Finding) -> None:
        for finding in findings:
            self._ledger.add(finding)
            if isinstance(finding, (Mismatch, MaybeLost)) and finding.array is not None:
                self._draft.pair_of(finding.array).is_rejected = True

    def pair(self, obj: Any, path: str, entry: Entry | None) -> bool:
        kind, pair = registry.kind_of(obj), self._draft.pair_of(obj)
        if not isinstance(kind, Leaf):
            node = entry.node if entry and registry.is_stateful(entry.node) else None
            if node and (node.type == "module") == (kind.name == "module"):
                self._draft.objects[node] = obj
            is_first, pair.is_claimed = not pair.is_claimed, True
            return is_first
        if entry is None:
            pair.paths += (paths.canonical(path),)
        else:
            self._arrays.pair(kind, entry, obj, path)
        return False

    def find(self, obj_or_node: Any) -> Pair:
        draft, obj = self._draft, obj_or_node
        if isinstance(obj, Node):
            obj = draft.arrays.get(obj, draft.objects.get(obj))
        return draft.pairs.get(id(obj), UNKNOWN)

    def read(self, entry: Entry, arrays: Leaf | None = None) -> Any:
        options = Options(self.request.trust, Placement("cpu"), arrays=arrays)
        return Decoder(entry.file, options).load(entry)[0]

    def later(self, phase: MatchPhase, task: Callable[..., object], *arguments: Any) -> None:
        self._agenda.add(phase, task, *arguments)

    def shared(self, cls: Callable[[], T]) -> T:
        if cls not in self._shared:
            self._shared[cls] = cls()
        return self._shared[cls]  # type: ignore[no-any-return]
