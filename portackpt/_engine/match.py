"""Goes through the target and the file side by side, and plans what to do with each part."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from .._file import paths
from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.node import WITHHELD, Node
from .._file.renaming import Renaming
from .._file.selection import Selection
from . import in_place, registry
from .agenda import Agenda, MatchPhase
from .coverage import Coverage, is_unit
from .decode import Decoder
from .findings import Findings, describe, how_to_replace
from .kind import Kind, Role
from .leaf import Leaf
from .match_arrays import ArrayMatcher
from .placement import Placement
from .plan import LoadPhase, LoadState, Plan, Replace
from .reading import Options
from .site import Site, Slot
from .survey import Existing
from .walk import holds_immutable_state, holds_only_data, holds_state, walk

_DEEP = 64


def _was_none(site: Site) -> bool:
    """Whether methods have set it since the save, as they do the best weights so far."""
    is_none = site.entry is not None and site.entry.type == "none" and site.obj is not None
    return bool(is_none and site.held_as and site.held_as.is_assigned and holds_only_data(site.obj))


class Matcher:
    """Each kind plans its own restore, with what it finds here."""

    def __init__(
        self,
        top: Entry,
        selection: Selection | None,
        renaming: Renaming,
        options: Options,
        *,
        strict: bool,
        attributes: bool | None,
    ) -> None:
        self.file, self.selection, self.renaming = top.file, top.selection, renaming
        self.top = renaming.rearranged(top, is_unit)
        self.placement, self.trust = options.placement, options.trust
        self.takes_attributes, self.keeps_attributes = attributes is True, attributes is False
        self.objects: dict[Node, Any] = {}  # saved ones, and the target's that they are restored to
        self.findings = Findings(self.file.name, strict, selection)
        self.coverage = Coverage(self.findings)
        self.agenda = Agenda[MatchPhase]()
        self.arrays = ArrayMatcher(self)
        self.done: set[int] = set()  # the ids of the stateful objects that are restored
        self.kept: dict[int, Node] = {}  # what each object that is filled in place gets, by its id
        self.notes: dict[Any, Any] = {}  # what kinds tell each other
        existing = Existing(self.objects, self.arrays.by_node, self.arrays.parameters)
        self.plan = Plan(Decoder(self.file, dataclasses.replace(options, existing=existing)))
        self._for_load_code = dataclasses.replace(
            options, existing=existing._replace(parameters={})
        )
        self._above: set[int] = set()
        self._replaced: dict[Any, tuple[str, Node]] = {}
        self._entered: set[int] = set()
        self._slots: dict[tuple[int, Node | None], Slot | None] = {}
        self._lacking: dict[str, Any] = {}

    def run(self, target: Any) -> Plan:
        """Afterwards only `findings` and the plan are of use, and no cycle holds the target."""
        try:
            self.match(Site(target, "", None, self.top, self.top))
            self.agenda.run()
            self.plan.fills.update(
                {leaf: leaf.check_fills(self, f) for leaf, f in self.plan.fills.items()}
            )
            report = self.findings.report
            excused = {path for path, obj in self._lacking.items() if self._is_restored(obj)}
            for path, obj in self._lacking.items():
                if self.findings.excludes(path) and id(obj) in self.arrays.sources:
                    self._refuse_excluded_tie(path, obj)
            report.missing = [path for path in report.missing if path not in excused]
            self.coverage.check(self.top, self.plan, self.objects, target)
            return self.plan
        finally:
            for name in vars(self).keys() - {"findings", "top"}:
                delattr(self, name)

    def _refuse_excluded_tie(self, path: str, array: Any) -> None:
        """Unless the path only leads to the same model again, as an average's may."""
        other = self.arrays.sources[id(array)][0].path
        if other.partition("/")[0] == path.partition("/")[0] or "" in self.notes.get("models", ()):
            self.findings.refuse(
                f"`exclude` names {path} but not {other}, which is the same tensor; exclude both "
                "or neither"
            )

    def _is_restored(self, obj: Any) -> bool:
        return id(obj) in self.done or self.arrays.is_filled(obj)

    def selects(self, path: str) -> bool:
        return self.selection is None or self.selection.selects(path)

    def match(self, site: Site) -> None:
        kind = registry.kind_of(site.obj)
        if (inner := kind.unwrap(site.obj)) is not site.obj:
            site = site._replace(obj=inner)
        entry, is_whole = site.entry, site.as_attribute or isinstance(kind, Leaf) or kind.stateful
        if entry and is_whole and entry.type == "reference":
            self.coverage.consume(entry)
            site = site._replace(entry=entry.resolved())
        if self.findings.excludes(site.path):
            self.coverage.excuse(site.entry)
        elif entry and entry.node and WITHHELD in entry.node.attrs and not holds_state(site.obj):
            self.coverage.excuse(site.entry)  # the target keeps its own secret
        elif id(site.obj) in self._above or self._is_alias(kind, site):
            self.coverage.consume(site.entry)
        elif site.as_attribute:
            site.as_attribute(self, kind, site)
        elif _was_none(site):
            self.replace(site)
        else:
            kind.match(self, site)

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

    def match_children(self, kind: Kind, site: Site) -> None:
        """Restore an object's children one by one. One that holds no state is taken whole."""
        entry = site.entry
        is_intact = entry is None or (entry.node and entry.is_intact)
        if kind.opaque or (site.path and is_intact and not holds_state(site.obj)):
            in_place.match(self, kind, site)
        elif entry and is_unit(entry):
            saved = describe_node(entry.node)
            self.mismatched(
                site, saved + (" of plain values" if saved == describe(site.obj) else "")
            )
        else:
            self.enter(kind, site)

    def enter(self, kind: Kind, site: Site) -> None:
        if len(self._above) % _DEEP == _DEEP - 1:  # go on from the agenda, to spare the stack
            self.agenda.add(MatchPhase.TREE, self._enter_below, kind, site, set(self._above))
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
        self.coverage.enter(site.entry)
        self._entered.add(id(site.obj))
        self._above.add(id(site.obj))
        for name, key, child, entry in kind.pair_children(self, site):
            # A function that the file lacks was never state.
            if entry or not site.entry or not callable(child) or holds_state(child):
                self.match(site.child(kind, name, key, child, entry))
        self._above.remove(id(site.obj))

    def replace(self, site: Site, convert: Callable[[Any], Any] | None = None) -> None:
        """The slot gets the saved value, or what `convert` makes of it."""
        entry, obj = site.entry, site.obj
        if entry is None:
            self.findings.missing(site.path, site.above)
        elif entry.node is None:
            self.mismatched(site, "a dict")
        elif (
            site.slot is None
            and isinstance(obj, tuple)
            and not (obj or is_unit(entry) or entry.children)
        ):
            self.coverage.consume(entry)  # both are empty
        elif site.slot is None and site.last_resort:
            self.replace(site._replace(slot=site.last_resort), convert)
        elif site.slot is None:
            where = " inside a tuple" if site.path else ""
            self.coverage.excuse(entry)
            self.findings.refuse(
                f"{paths.shown(site.path)} is {describe(obj)}{where}, "
                f"so it cannot be replaced; {how_to_replace(site.path)}"
            )
        else:
            self.coverage.consume(entry)
            self.findings.restored(site.path, entry.path)
            self.plan.values.survey.add(entry)
            self.plan.replacements.append(
                Replace(entry, site.slot, bool(site.as_attribute), convert)
            )
            if entry.is_array:
                if entry.node.is_leaf and entry.record is None and not convert and obj is not None:
                    self.plan.successors.add(entry.node)
                path, other = self._replaced.setdefault(site.slot.place, (site.path, entry.node))
                if not self.file.have_same_values(other, entry.node):
                    self.findings.tied(path, site.path)
            self.let_go(entry, obj, site.path)

    def let_go(self, entry: Entry | None, obj: Any, path: str) -> None:
        """The saved value takes the place of `obj`, and may need its classes."""
        for below, each, kind, _ in walk(obj):
            kind.admit(self.trust, each)
            if isinstance(kind, Leaf) and entry and (saved := entry.follow(below)):
                if "family" in saved.stored.attrs:
                    self.plan.values.arrays.families.setdefault(saved.stored, kind)
                self.arrays.let_go(kind, saved.stored, each)
                self.arrays.compare(kind, saved, each, paths.join(path, below).rstrip("/"))

    def stand_in(self, value: Any) -> Node:
        """A node that stands for a value of the target, in a copy of a saved group."""
        node = Node({"type": "unsupported"})
        self.objects[node] = value
        return node

    def load(
        self,
        stage: LoadPhase,
        entries: dict[Any, Entry],
        load: Callable[[dict[Any, Any]], object],
        check: Callable[[dict[Any, Any]], object] | None = None,
        role: Role = Role.EXACT,
        *,
        is_own_code: bool = False,
    ) -> Decoder:
        """Have `load` called with the entries' values. Only our own code may share memory."""
        decoder = self.plan.values if is_own_code else Decoder(self.file, self._for_load_code)
        for entry in entries.values():
            decoder.survey.add(entry, role)
        self.plan.loads.append(LoadState(stage, entries, decoder, load, check))
        return decoder

    def read_now(self, entry: Entry, arrays: Leaf | None = None) -> Any:
        """A value that matching itself needs, with its arrays on the CPU."""
        options = Options(self.trust, Placement("cpu"), arrays=arrays)
        return Decoder(self.file, options).load(entry)[0]

    def mismatched(
        self, site: Site, saved: str, current: str | None = None, remedy: str = ""
    ) -> None:
        self.coverage.excuse(site.entry)
        self.findings.mismatched(site.path, saved, current or describe(site.obj), remedy)

    def lacks(self, obj: Any, path: str, above: Entry) -> None:
        """The file has nothing for `obj` at `path`. It may yet be restored through a tie."""
        if above.is_selected:
            self.findings.missing(path, above)
            self._lacking[path] = obj

    def begin_stateful(self, site: Site) -> bool:
        """Whether the file has something for a stateful object, which is not restored already."""
        if site.entry is None:
            self.lacks(site.obj, site.path, site.above)
            return False
        self.coverage.consume(site.entry)
        if id(site.obj) in self.done:
            return False
        self.done.add(id(site.obj))
        return True
