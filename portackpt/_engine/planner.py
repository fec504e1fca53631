"""`Planner`: all that a kind can ask, and say, while a restore is planned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.file import File
from .._file.node import KEYS, TENSORS, Node
from .._file.overflow import Conversion
from .._file.renaming import Renaming
from .._file.selection import Selection
from .agenda import MatchPhase
from .capabilities import Assigns
from .findings import Finding, Lost, describe, mismatch
from .kind import Kind, link_names
from .leaf import Fillable, Leaf, Trainable
from .plan import NO_WANTS, Attributes, Converter, Fill, Load, Wants
from .registry import is_unit
from .site import Site
from .trust import Trust
from .walk import holds_only_data, holds_state

T = TypeVar("T")
Child: TypeAlias = tuple[str, Any, Any, Entry | None]  # its name, its key, itself, and the file's


class Request(NamedTuple):
    """The arguments of `restore`."""

    file: File
    strict: bool
    takes_attributes: bool  # attributes=True
    keeps_attributes: bool  # attributes=False
    selection: Selection | None
    renaming: Renaming
    trust: Trust
    is_collective: bool = False  # other ranks may restore what this target lacks

    def selects(self, saved_path: str) -> bool:
        return self.selection is None or self.selection.selects(saved_path)

    def excludes(self, path: str) -> bool:
        return self.selection is not None and self.selection.excludes(path)


class Pair:
    """What is known so far of one object of the target. Only the planner changes it."""

    __slots__ = ("entries", "is_claimed", "is_rejected", "obj", "paths")

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.paths: tuple[str, ...] = ()  # of an array that is given or is a module's; canonical
        self.entries: tuple[Entry, ...] = ()  # what such an array is restored from
        self.is_rejected = False  # the file has an array for it that does not fit
        self.is_claimed = False  # it is no array, and is restored at some path already


class Planner(Protocol):
    """A kind hands it steps and findings. Nothing in the target changes until all are in."""

    @property
    def request(self) -> Request: ...

    def match(self, site: Site) -> None:
        """Leave an object to its own kind. `Site.child` makes the site of a child."""

    def enter(self, kind: Kind, site: Site) -> None:
        """Match each of the object's children with what the file has under the same name."""

    def assign(self, kind: Kind, site: Site) -> None:
        """The object takes the saved value whole: in place if it can, or else by `replace`."""

    def replace(
        self, site: Site, converter: Converter | None = None, wants: Wants = NO_WANTS
    ) -> None:
        """A new object, built from the site's entry, takes the place of the target's."""

    def add(self, step: Fill | Load | Conversion | Attributes) -> None:
        """Add a step of the kind's own making to the plan. plan.py describes them."""

    def report(self, *findings: Finding) -> None:
        """Say what does not fit, or needs no step. findings.py describes the choices."""

    def pair(self, obj: Any, path: str, entry: Entry | None) -> bool:
        """Say that the calling kind restores `obj`, as a module does its layers and tensors.

        An array is paired without an entry to give it a path, and with one if load code fills it
        from there. Any other object stands for the entry wherever the file refers to that, and the
        result says whether this is its first pair.
        """

    def find(self, obj_or_node: Any) -> Pair:
        """The pair of one of the target's objects, or of a saved one. It is empty if unknown."""

    def read(self, entry: Entry, arrays: Leaf | None = None) -> Any:
        """A saved value that matching itself needs, with its arrays on the CPU."""

    def later(self, phase: MatchPhase, task: Callable[..., object], *arguments: Any) -> None:
        """Call `task` once the earlier phases have ended, and what it needs is paired."""

    def shared(self, cls: Callable[[], T]) -> T:
        """The one instance of `cls` in this restore, in which a backend's kinds share notes."""


class Matches(Kind):
    """A kind that plans its own restore. The defaults are what any other kind gets."""

    def match(self, planner: Planner, site: Site) -> None:
        """Plan how `site.obj` gets what the file has for it.

        Except for a module, a `stateful` object comes here only once, and only with an entry.
        """
        match_as_usual(planner, self, site)

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """The children that `Planner.enter` matches."""
        return children_by_name(self, site)


class PlansFills(Trainable):
    """A family whose arrays hold more than values, so that filling one may take further steps."""

    def is_parameter(self, planner: Planner, site: Site) -> bool:
        """For a trained array in an attribute: whether it is known to be the target's own."""
        raise NotImplementedError

    def plan_fill(self, planner: Planner, fill: Fill) -> Fill:
        """The fill as the plan gets it. This is not asked if it `is_like`."""
        raise NotImplementedError

    def match_record(self, planner: Planner, site: Site) -> None:
        """Plan how an array that is filled gets what `split` gave for the saved one."""
        raise NotImplementedError

    def converter(self, array: Any) -> Converter | None:
        """What makes a new array fit for this one's place, where its spec is not enough."""
        raise NotImplementedError

    def distinct_fills(self, planner: Planner, fills: list[Fill]) -> list[Fill]:
        """Refuse fills that would overwrite each other, and return the others without repeats."""
        raise NotImplementedError


class FindsViews(Fillable):
    """A family whose views the file does not record, so that they must be found in the target."""

    def find_views(
        self, planner: Planner, fills: Sequence[Fill], replaced: Sequence[tuple[Node, Any]]
    ) -> dict[Node, Any]:
        """Given those of every family: an array to use, unread, for each replaced view."""
        raise NotImplementedError


def children_by_name(kind: Kind, site: Site) -> Iterator[Child]:
    children = list(kind.children(site.obj))
    for name, (key, child) in zip(
        link_names(kind, [k for k, _ in children]), children, strict=True
    ):
        yield name, key, child, site.entry.child(name) if site.entry else None


def _is_intact(entry: Entry | None) -> bool:
    return entry is None or (entry.node is not None and entry.is_intact)


def match_as_usual(planner: Planner, kind: Kind, site: Site) -> None:
    """Restore an object's children one by one. One that holds no state is taken whole."""
    entry = site.entry
    if kind.opaque or (site.path and _is_intact(entry) and not holds_state(site.obj)):
        planner.assign(kind, site)
    elif entry and is_unit(entry):
        saved = describe_node(entry.node)
        if saved == describe(site.obj):
            saved += " of plain values"
        planner.report(mismatch(site, saved))
    elif entry and _has_extras(kind, entry):
        _match_with_extras(planner, kind, site, entry)
    else:
        planner.enter(kind, site)


def _has_extras(kind: Kind, entry: Entry) -> bool:
    """A kind that `Matches` sees to its own."""
    if not kind.is_container or isinstance(kind, Matches) or not _is_intact(entry):
        return False
    return any(
        name[0] == "." and name not in (KEYS, TENSORS) for name in entry.stored.children or ()
    )


def _match_with_extras(planner: Planner, kind: Kind, site: Site, entry: Entry) -> None:
    """Only `assign` brings them, and it would hide that the items have other keys."""
    is_alike = {child[0] for child in children_by_name(kind, site)} == dict(entry.links()).keys()
    is_safe = site.is_given or site.may_change(kind) or holds_only_data(site.obj)
    if is_alike and is_safe and isinstance(kind, Assigns):
        planner.assign(kind, site)
        return
    if is_alike:
        remedy = "give its kind the mixin Assigns" if is_safe else "put it in the tree by itself"
        planner.report(Lost(site.path, "saved with extras", "unable to take them", remedy))
    planner.enter(kind, site)


def match_by_kind(planner: Planner, kind: Kind, site: Site) -> None:
    if isinstance(kind, Matches):
        kind.match(planner, site)
    else:
        match_as_usual(planner, kind, site)
