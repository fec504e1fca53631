"""`Planner`: what a kind can ask of the engine, and tell it, while a restore is planned."""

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
    """What is known so far about one object of the target. Only the planner changes it."""

    __slots__ = ("entries", "is_claimed", "is_rejected", "obj", "paths")

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.paths: tuple[str, ...] = ()  # of an array that is given or is a module's; canonical
        self.entries: tuple[Entry, ...] = ()  # what such an array is restored from
        self.is_rejected = False  # the file has an array for it that does not fit
        self.is_claimed = False  # it is no array, and is restored at some path already


class Planner(Protocol):
    """The interface through which a kind plans the restore of its objects.

    A kind with the mixin `Matches` gets a planner and a `Site`, which holds one object of the
    target and the file's entry for it. The kind tells the planner which steps would restore the
    object, and reports what does not fit. It must not change the object: the steps run only once
    the whole tree has been planned and found to fit.
    """

    @property
    def request(self) -> Request:
        """The arguments that `restore` was called with."""

    def match(self, site: Site) -> None:
        """Have the object's own kind plan its restore. `Site.child` makes a child's site."""

    def enter(self, kind: Kind, site: Site) -> None:
        """Match each of the object's children with the file's entry of the same name."""

    def assign(self, kind: Kind, site: Site) -> None:
        """Plan to give the object the whole saved value: in place if possible, or by `replace`."""

    def replace(
        self, site: Site, converter: Converter | None = None, wants: Wants = NO_WANTS
    ) -> None:
        """Plan to build a new object from the site's entry, and to put it in the target."""

    def add(self, step: Fill | Load | Conversion | Attributes) -> None:
        """Add a step that the kind has made itself. plan.py describes the types of step."""

    def report(self, *findings: Finding) -> None:
        """Report what does not fit, or needs no step. findings.py describes the findings."""

    def pair(self, obj: Any, path: str, entry: Entry | None) -> bool:
        """Declare that the calling kind restores `obj`, as a module does its layers and tensors.

        For an array, pass no entry if you only give it a path, and pass its entry if the object's
        load code will fill it from there. Any other object is used wherever the file refers to the
        entry. For such an object, the result says whether it is paired for the first time.
        """

    def find(self, obj_or_node: Any) -> Pair:
        """Return the pair of a target's object or of a saved node. An unknown one's is empty."""

    def read(self, entry: Entry, arrays: Leaf | None = None) -> Any:
        """Read a saved value now, because planning depends on it. Its arrays are on the CPU."""

    def later(self, phase: MatchPhase, task: Callable[..., object], *arguments: Any) -> None:
        """Call `task` in a later phase, when the objects that it depends on have been paired."""

    def shared(self, cls: Callable[[], T]) -> T:
        """Return this restore's one instance of `cls`, in which a backend's kinds share notes."""


class Matches(Kind):
    """A kind that plans its own restore. The default methods do what is done for other kinds."""

    def match(self, planner: Planner, site: Site) -> None:
        """Plan how `site.obj` gets what the file has for it.

        For a `stateful` object other than a module, this is called only once, and only if the file
        has an entry for it.
        """
        match_as_usual(planner, self, site)

    def pair_children(self, planner: Planner, site: Site) -> Iterator[Child]:
        """Yield the children that `Planner.enter` matches, each with its entry in the file."""
        return children_by_name(self, site)


class PlansFills(Trainable):
    """A family whose arrays hold more than values, so that filling one may take further steps."""

    def is_parameter(self, planner: Planner, site: Site) -> bool:
        """Whether a trained array in an attribute is known to be the target's own parameter."""
        raise NotImplementedError

    def plan_fill(self, planner: Planner, fill: Fill) -> Fill:
        """Return the step to plan for `fill`. It is not called if `is_like` returned True."""
        raise NotImplementedError

    def match_record(self, planner: Planner, site: Site) -> None:
        """Plan how an array that is filled gets the saved array's `split` parts."""
        raise NotImplementedError

    def converter(self, array: Any) -> Converter | None:
        """Return what adapts a new array to replace `array`, or None if its spec is enough."""
        raise NotImplementedError

    def distinct_fills(self, planner: Planner, fills: list[Fill]) -> list[Fill]:
        """Refuse fills that would overwrite each other, and return the others without repeats."""
        raise NotImplementedError


class FindsViews(Fillable):
    """A family whose views are not recorded in the file, and have to be found in the target."""

    def find_views(
        self, planner: Planner, fills: Sequence[Fill], replaced: Sequence[tuple[Node, Any]]
    ) -> dict[Node, Any]:
        """Find the arrays that would be replaced but are views of an array that is filled.

        `fills` and `replaced` hold the arrays of every family. For the node of each such view,
        return the array to use instead of reading it.
        """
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
        saved = "a container with more state than its items"
        planner.report(Lost(site.path, saved, "one that can take only its items", remedy))
    planner.enter(kind, site)


def match_by_kind(planner: Planner, kind: Kind, site: Site) -> None:
    if isinstance(kind, Matches):
        kind.match(planner, site)
    else:
        match_as_usual(planner, kind, site)
