"""Plain data in the target, such as a list of losses: it takes the saved contents, whatever their
keys, and stays the same object. So does what is mutable inside it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from .._file import atoms, paths
from .._file.entry import Entry
from .._file.node import WITHHELD, Node, item_count
from . import registry, trust
from .agenda import MatchPhase
from .capabilities import Assigns
from .draft import Draft
from .findings import Kept, Matched, Restored
from .kind import Kind, link_names
from .leaf import Leaf
from .ledger import Ledger
from .options import StandIn
from .plan import Replace
from .planner import Planner
from .site import Site
from .slot import contents_of
from .walk import has_identity, walk


class DataMatcher:
    def __init__(
        self,
        planner: Planner,
        draft: Draft,
        ledger: Ledger,
        release: Callable[[Entry | None, Any, str], None],
    ) -> None:
        """`release` is told of each child that a saved value takes the place of."""
        self._planner, self._draft, self._ledger, self._release = planner, draft, ledger, release
        self._assigned: dict[int, Node] = {}  # what each object gets, by its id

    def match(self, kind: Kind, site: Site) -> None:
        planner, entry, obj = self._planner, site.entry, site.obj
        assigns = kind if isinstance(kind, Assigns) else None
        if entry is None or entry.node is None or not entry.is_intact:
            planner.replace(site)
        elif assigns and _may_assign(assigns, site, entry):
            self._assign(assigns, site, entry)
        elif (site.is_given and _is_tuple_to_enter(kind, obj, entry)) or _has_secret(kind, entry):
            planner.enter(kind, site)
        elif assigns and not site.is_given and assigns.is_saved(obj, entry):
            # A copy would only part it from whoever else has it.
            planner.report(Kept(entry), Restored(site.path, entry.path))
        else:
            planner.replace(site)

    def _assign(self, kind: Assigns, site: Site, entry: Entry) -> None:
        planner, draft, obj, node = self._planner, self._draft, site.obj, entry.stored
        if id(obj) in self._assigned:
            if self._assigned[id(obj)] is node:
                planner.report(Matched(entry))
            else:  # it was two objects when it was saved
                planner.replace(site)
            return
        self._assigned[id(obj)], draft.pair_of(obj).is_claimed = node, True
        # What refers to the node gets the target's object, so its contents are made from a copy.
        draft.objects.setdefault(node, obj)
        contents = copy.copy(node)
        if staying := {name: StandIn(value) for name, value in self._staying(kind, site, entry)}:
            contents.children = {**(node.children or {}), **staying}
        if "class" in node.attrs and (cls := kind.class_of(obj)):
            contents.attrs = {**node.attrs, "class": trust.full_name(cls)}
        self._ledger.coverage.mark_named(entry)
        self._ledger.add_restored(site.path, entry.path)
        saved = Entry(entry.file, contents, entry.path)
        draft.replacements.append(
            Replace(site.path, saved, contents_of(obj), bool(site.as_attribute))
        )
        planner.request.trust.allow_like(kind, obj)

    def _staying(self, kind: Assigns, site: Site, entry: Entry) -> Iterator[tuple[str, Any]]:
        """The children that the saved contents leave in their places, to be matched one by one."""
        obj, node = site.obj, entry.stored
        children = {} if kind.opaque else dict(kind.children(obj))
        # The items of a log or a replay buffer are not what they were, and may be views of data.
        is_log = kind.name == "deque" or (kind.sequence and len(children) != item_count(node))
        names = link_names(kind, list(children))
        for name, (key, child) in zip(names, children.items(), strict=True):
            if kind.is_container and type(child) in (bool, int, float):
                continue
            is_position = name.startswith("@=") and any(has_identity(v.kind) for v in walk(key))
            found = None if is_position or is_log else entry.link(name)
            below = site.child(kind, name, key, child, found)._replace(as_attribute=None)
            if not kind.shows_children(obj) or not _is_matched_by_itself(kind, below):
                self._release(found, child, below.path)
                continue
            if found:
                self._planner.later(MatchPhase.TREE, self._planner.match, below)
            # An array that gets new memory is not held on to.
            is_released = found and isinstance(registry.kind_of(child), Leaf) and not below.is_given
            yield name, None if is_released else child
        if kind.is_container and any(name[0] == "." for name in node.children or ()):
            extras = kind.split(obj).extras.items()  # such as a defaultdict's factory
            yield from ((f".{name}", each) for name, each in extras if callable(each))


def _may_assign(kind: Assigns, site: Site, entry: Entry) -> bool:
    return kind.can_assign(site.obj, entry) and (site.is_given or site.may_change(kind))


def _has_secret(kind: Kind, entry: Entry) -> bool:
    """Then it is restored item by item, since the file has none to put in the target's place."""
    return kind.is_container and any(WITHHELD in n.attrs for n in _stored(entry))


def _stored(entry: Entry) -> Iterator[Node]:
    """The nodes that have paths. Columns hold no secrets."""
    return (node for _, node in paths.walk(entry.stored, unfolds=lambda _: False))


def _is_tuple_to_enter(kind: Kind, obj: Any, entry: Entry) -> bool:
    return (
        kind.name == entry.type == "tuple"
        and len(obj) == item_count(entry.stored)
        and any(has_identity(visit.kind) for visit in walk(obj))
    )


def _is_matched_by_itself(kind: Kind, child: Site) -> bool:
    """Or else it comes, or goes, with the saved contents.

    An attribute that the class has gained since the save stays, unless its methods create it.
    """
    if child.entry is None:
        return not kind.is_container and not (child.held_as and child.held_as.is_late)
    is_value = type(child.obj) in atoms.ENCODERS and WITHHELD not in child.entry.stored.attrs
    return child.entry.type != "reference" and not is_value
