"""The paths that `select` and `exclude` leave to be read, and groups that hold only those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from . import names, paths
from .node import ATTRIBUTES, INFO, KEYS, OBJECT, PLAIN, POSITION, SEQUENCES, TENSORS, Node

_OBJECT_STEP = f"/{OBJECT}"


def _add_parents(found: set[str], path: str) -> None:
    while path and (path := path.rpartition("/")[0]) not in found:
        found.add(path)


class Selection:
    def __init__(
        self,
        root: Node,
        select: str | Iterable[str] | None,
        exclude: paths.Patterns | None = None,
        renamed: Callable[[str], str] = str,
        others: Sequence[Node] = (),
    ) -> None:
        """`exclude` may name a path as the file has it, or as `renamed` gives it.

        A pattern may match only in one of the `others`, which are the other ranks' trees.
        """
        self._patterns = None if select is None else paths.Patterns("select", select)
        self._on_the_way: set[str] = set()
        if self._patterns is not None:
            for path, _ in paths.walk(root, unfolds=self._patterns.may_match_under):
                if self._patterns.matches(path):
                    _add_parents(self._on_the_way, path)
            self._patterns.check_all_matched(paths.of_all([root, *others]))
        self.is_empty = self._patterns is not None and not self._patterns
        self._exclude, self._whole = exclude, set[str]()
        self._excluded: set[str] = set()
        self._in_the_target: set[str] = set()
        self._above_excluded: set[str] = set()

        # An object's attributes, which it has beside its state dict, can be excluded too.
        def unfolds(path: str) -> bool:
            """A function may rename anything to what is excluded."""
            below = paths.join(paths.logical(path), "0")
            return renamed(below) != below or bool(exclude and exclude.may_match_under(path))

        for stored, _ in paths.walk(root, reserved=[OBJECT], unfolds=unfolds) if exclude else ():
            path = ("/" + stored).replace(_OBJECT_STEP, "")[1:]
            if exclude and (exclude.matches(path) or exclude.matches(renamed(path))):
                self._excluded.add(path)
                self._in_the_target.add(renamed(path))
                _add_parents(self._above_excluded, path)

    def excludes(self, path: str) -> bool:
        """For a path of the target."""
        if not self._exclude:
            return False
        _add_parents(around := {paths.canonical(path)}, paths.canonical(path))
        return self._exclude.matches(path) or not self._in_the_target.isdisjoint(around)

    def selects(self, path: str) -> bool:
        """Whether it takes this path, though perhaps not all that is under it."""
        is_selected = self._patterns is None or self._patterns.matches(path)
        return is_selected and path not in self._excluded

    def takes(self, path: str) -> bool:
        """Whether it takes all that is at and under a stored path."""
        return path in self._whole or (self.selects(path) and path not in self._above_excluded)

    def take_whole(self, path: str) -> None:
        """For a group from which the caller has removed what is not selected."""
        self._whole.add(path)

    def reaches(self, path: str) -> bool:
        """Whether it takes anything at or under a stored path."""
        return self.selects(path) or (path in self._on_the_way and path not in self._excluded)


class Subset(Node):
    """Some children of the group `whole`, which still decides their dtypes and devices."""

    __slots__ = ("whole",)

    whole: Node


def subset(
    group: Node | None, kept: dict[str, tuple[Node, Node | None]], *, as_state_dict: bool = False
) -> Node:
    """`kept` has nodes and their records. A part of an object cannot be that object, so it is a
    dict, or a state dict. A sequence's indices become its keys.
    """
    whole = group or Node({}, {})
    is_sequence = whole.type in SEQUENCES or whole.type == "hooks"
    is_state_dict = whole.type == "ordered_dict" or (whole.type == "module" and as_state_dict)

    def key(name: str) -> str:
        return f"@{name}" if is_sequence else names.escape(name) if name == POSITION else name

    children = {key(name): node for name, (node, _) in kept.items()}
    if records := {key(name): record for name, (_, record) in kept.items() if record}:
        children[TENSORS] = Node({}, records)
    reserved = (KEYS, ATTRIBUTES, INFO, PLAIN) if is_state_dict else (KEYS,)
    children.update({name: child for name in reserved if (child := whole.get(name))})
    described = ("type", "version") if is_state_dict else ()
    made = Subset({name: whole.attrs[name] for name in described if name in whole.attrs}, children)
    made.whole = whole
    return made
