"""The final check of a restore: whatever the file holds under a matched path is restored or named.

It does not rely on what a kind says that it has restored. It looks at what the plan will read.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.node import OBJECT, Node, holds_arrays
from .findings import NOTHING, Finding, Lost, Skipped, Unexpected, describe
from .registry import is_stateful, is_unit
from .site import Site

_MAKE_ROOM = "pass attributes=True to create it"
_OTHER_FORM = "build it in the target as it was saved"


def _has_state(node: Node, is_visible: bool) -> bool:
    """A module may have none, and an inner optimizer may have left all of it to its wrapper."""
    if node.type == "optimizer" and not is_visible:
        return any(map(holds_arrays, filter(None, (node.get("state"), node.at(f"{OBJECT}/state")))))
    return node.type != "module" or holds_arrays(node)


class Coverage:
    def __init__(self) -> None:
        self.attributes: list[Entry] = []  # of the modules, optimizers and arrays that are matched
        self.entered: set[Entry | None] = set()  # matched child by child
        self.covered: set[Node] = set()  # read by the plan, or named by a finding
        self._matched: set[Entry | None] = set()  # as a whole
        self._suspects: dict[Node, tuple[str, str, str]] = {}
        self._paired: Container[Node] = ()
        self._seen: set[Node] = set()
        self._found: list[Finding] = []

    def mark_matched(self, entry: Entry | None) -> None:
        self._matched.add(entry)

    def mark_named(self, entry: Entry | None) -> None:
        self._matched.add(entry)
        if entry is not None:
            self.covered.update(
                [entry.node] if entry.node else (e.stored for _, e in entry.links())
            )

    def suspect(self, site: Site, remedy: str) -> None:
        """Note what the target has in an attribute's place, and what would help if it is lost."""
        if site.entry and site.entry.node:
            current = NOTHING if site.obj is None else describe(site.obj)
            self._suspects.setdefault(site.entry.node, (site.path, current, remedy))

    def unaccounted(
        self, top: Entry, read: set[Node], paired: Container[Node], target: Any
    ) -> list[Finding]:
        """`paired` has the saved objects for which the target has its own."""
        self._paired = paired
        self.covered |= read
        self._check_children(top, may_skip=isinstance(target, Mapping))
        for entry in self.attributes:
            self._check_inside(entry, is_visible=entry.is_attribute)
        return self._found

    def _check_children(self, entry: Entry, *, may_skip: bool = False) -> None:
        """Find what only the file has. Nothing but a root dict may leave things out."""
        if entry in self._matched:
            self._check_inside(entry)
            return
        for child in entry.children.values():
            is_entered = child in self.entered
            if child in self._matched or child.is_attribute:
                self._check_inside(child)
            elif may_skip and child.node and not is_entered and not child.node.is_tensor:
                self._found.append(Skipped(child))
            elif is_entered or (not is_unit(child) and child.children):
                self._check_children(child, may_skip=may_skip and not (child.node or is_entered))
            elif child.type != "module":
                self._found.append(Unexpected(child.path))

    def _check_inside(self, entry: Entry, *, is_visible: bool = True) -> None:
        if entry.node in self.covered and entry.type != "reference":
            return
        if entry.type == "reference" and OBJECT in entry.referent().path.split("/"):
            entry = entry.resolved()  # what has a path of its own is checked there
        node = entry.node
        if node in self.covered or node in self._seen:
            return
        self._seen.update([node] if node else ())
        is_matched = node in self._paired or entry in self._matched
        if node and node.type == "module" and entry in self.entered:
            self._check_children(entry)
        elif node and (node.is_array or (is_stateful(node) and not is_matched)):
            if _has_state(node, is_visible):
                self._lose(entry, node)
        elif node and node in self._suspects and not is_matched and holds_arrays(node):
            self._lose(entry, node)
        else:
            for child in entry.children.values():
                self._check_inside(child, is_visible=is_visible)

    def _lose(self, entry: Entry, node: Node) -> None:
        path, current, remedy = self._suspects.get(node, (entry.path, NOTHING, ""))
        default = _MAKE_ROOM if current == NOTHING else _OTHER_FORM
        default = "build it in the target first" if is_stateful(node) else default
        self._found.append(Lost(path, describe_node(node), current, remedy or default))
