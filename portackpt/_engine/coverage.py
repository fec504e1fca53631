"""The final check of a restore: whatever the file holds under a matched path is restored or named.

It does not rely on what a kind says that it has restored. It looks at what the plan will read.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.node import OBJECT, Node, holds_arrays
from . import registry
from .findings import NOTHING, Findings, describe
from .kind import Value
from .plan import Plan
from .site import Site

_MAKE_ROOM = "pass attributes=True to create it"
_OTHER_FORM = "build it in the target as it was saved"


def is_stateful(node: Node | None) -> bool:
    kind = registry.named(node.type) if node and node.children is not None else None
    return kind is not None and kind.stateful


def is_unit(entry: Entry) -> bool:
    """Whether it is matched, and renamed, only as a whole."""
    node = entry.contents.node if entry.type == "stateful" else entry.node
    if node is None or node.is_leaf:
        return node is not None
    kind = registry.named(node.type)
    return (
        kind is None
        or kind.opaque
        or isinstance(kind, Value)
        or (kind.stateful and kind.name not in ("module", "stateful"))
    )


def _has_state(node: Node, is_visible: bool) -> bool:
    """A module may have none, and an inner optimizer may have left all of it to its wrapper."""
    if node.type == "optimizer" and not is_visible:
        return any(map(holds_arrays, filter(None, (node.get("state"), node.at(f"{OBJECT}/state")))))
    return node.type != "module" or holds_arrays(node)


class Coverage:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.attributes: list[Entry] = []  # of the modules, optimizers and arrays that are matched
        self._entered: set[Entry] = set()  # matched child by child
        self._consumed: set[Entry] = set()  # matched as a whole
        self._covered: set[Node] = set()
        self._left: dict[Node, tuple[str, str, str]] = {}
        self._objects: Container[Node] = ()
        self._seen: set[Node] = set()

    def enter(self, entry: Entry | None) -> None:
        self._entered.update([entry] if entry else ())

    def consume(self, entry: Entry | None) -> None:
        if entry is not None:
            self._consumed.add(entry)

    def excuse(self, entry: Entry | None) -> None:
        """It is named in the report already, or gets into the target without being read."""
        self.consume(entry)
        if entry is not None:
            self._covered.update(
                [entry.node] if entry.node else (e.stored for _, e in entry.links())
            )

    def cover(self, node: Node) -> None:
        """The plan reads a copy of this node."""
        self._covered.add(node)

    def leave(self, site: Site, remedy: str) -> None:
        """Say what the target has in an attribute's place, and what would help if it is lost."""
        if site.entry and site.entry.node:
            current = NOTHING if site.obj is None else describe(site.obj)
            self._left.setdefault(site.entry.node, (site.path, current, remedy))

    def check(self, top: Entry, plan: Plan, objects: Mapping[Node, Any], target: Any) -> None:
        self._objects = objects
        self._covered.update(fill.entry.stored for fills in plan.fills.values() for fill in fills)
        for decoder in plan.decoders():
            decoder.survey.finish()
            self._covered.update(decoder.survey.arrays, decoder.survey.groups)
        self._check_matched(top, may_skip=isinstance(target, Mapping))
        for entry in self.attributes:
            self._check_inside(entry, is_visible=entry.is_attribute)

    def _check_matched(self, entry: Entry, *, may_skip: bool = False) -> None:
        """Report what only the file has. Nothing but a root dict may leave things out."""
        report = self._findings.report
        if entry in self._consumed:
            self._check_inside(entry)
            return
        for child in entry.children.values():
            is_entered = child in self._entered
            if child in self._consumed or child.is_attribute:
                self._check_inside(child)
            elif may_skip and child.node and not is_entered and not child.node.is_tensor:
                report.skipped.append(child.path)
            elif is_entered or (not is_unit(child) and child.children):
                self._check_matched(child, may_skip=may_skip and not child.node and not is_entered)
            elif child.type != "module":
                report.unexpected.append(child.path)

    def _check_inside(self, entry: Entry, *, is_visible: bool = True) -> None:
        if entry.node in self._covered and entry.type != "reference":
            return
        if entry.type == "reference" and OBJECT in entry.referent().path.split("/"):
            entry = entry.resolved()  # what has a path of its own is checked there
        node = entry.node
        if node in self._covered or node in self._seen:
            return
        self._seen.update([node] if node else ())
        is_matched = node in self._objects or entry in self._consumed
        if node and node.type == "module" and entry in self._entered:
            self._check_matched(entry)
        elif node and (node.is_array or (is_stateful(node) and not is_matched)):
            if _has_state(node, is_visible):
                self._name(entry, node)
        elif node and node in self._left and not is_matched and holds_arrays(node):
            self._name(entry, node)
        else:
            for child in entry.children.values():
                self._check_inside(child, is_visible=is_visible)

    def _name(self, entry: Entry, node: Node) -> None:
        path, current, remedy = self._left.get(node, (entry.path, NOTHING, ""))
        default = _MAKE_ROOM if current == NOTHING else _OTHER_FORM
        default = "build it in the target first" if is_stateful(node) else default
        self._findings.lost(path, describe_node(node), current, remedy or default)
