"""The tree that one rank restores from a checkpoint in which the ranks had different ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .. import atoms, paths
from ..file import File
from ..node import ATTRIBUTES, METADATA, OBJECT, PLAIN, TENSORS, Node
from .union import are_parts, unite

_DESCRIPTIVE = (OBJECT, PLAIN, TENSORS)


class PerRank(NamedTuple):
    """State that the ranks saved differently. The view has the first rank's."""

    path: str
    unit: str  # the outermost thing around it that is restored whole
    node: Node
    is_trained: bool  # it is a parameter, or an optimizer's
    is_buffer: bool  # it is a module's and no parameter, as far as the file tells


class View(NamedTuple):
    root: Node
    undecided: list[PerRank]


def views_for(file: File, rank: int, count: int) -> Iterator[View]:
    """A rank takes the first that lacks none of its paths, or else the last.

    On as many ranks as saved, that is exactly its own tree, and then that with the paths of all.
    """
    united = file.root
    if len(file.ranks) != count:
        yield _Comparison(file, rank).view if file.ranks else View(united, [])
        return
    metadata = {METADATA: found} if (found := united.get(METADATA)) else {}
    own = Node(united.attrs, {**(file.ranks[rank].children or {}), **metadata})
    yield View(own, [])
    file.root = united
    if (wider := unite([own, united], lambda node: file.texts(node, ""))) is not own:
        # Each rank has more than it saved, so weights that differed would now be mixed.
        yield View(wider, [p for p in differences(file) if p.is_trained])


def differences(file: File) -> list[PerRank]:
    return _Comparison(file, 0).view.undecided


class _Place(NamedTuple):
    path: str = ""
    unit: str | None = None
    in_module: bool = False
    in_optimizer: bool = False
    is_descriptive: bool = False  # it serves only to rebuild an object, or to name its parts


class _Comparison:
    """Goes through the places at which the ranks' trees differ."""

    def __init__(self, file: File, rank: int) -> None:
        self._rank = rank
        self._made: dict[Node, Node] = {}
        self._doubtful: set[Node] = set()  # they are, or hold, what is undecided
        self._undecided: list[PerRank] = []
        root = self._adapted(file.root, dict(enumerate(file.ranks)), _Place())
        self.view = View(root, self._undecided)

    def _adapted(self, node: Node, by_rank: dict[int, Node], place: _Place) -> Node:
        nodes = list(dict.fromkeys(by_rank.values()))
        if len(nodes) < 2:
            return node
        if node in self._made:  # a tie, of which `select` may take this path alone
            if node in self._doubtful:
                self._note(node, place)
            return self._made[node]
        is_alike = all(
            each.children is not None and each.type == node.type for each in (node, *nodes)
        )
        if is_alike and (node.type == "rng" or node.type.endswith("_generator")):
            return self._made.setdefault(node, self._streams(node, by_rank))
        is_united = is_alike and (not place.path or are_parts(nodes))
        is_flat = node.type in ("list", "tuple") and all(n.is_leaf for _, n in node.items())
        if not is_united or is_flat or node.type in ("optimizer", "stateful"):
            place = place._replace(unit=place.path if place.unit is None else place.unit)
        forms = {(str(each.attrs), *(each.children or ())) for each in nodes}
        if not (is_united or (is_alike and len(forms) == 1 and not node.is_array)):
            self._note(node, place)
            self._doubtful.add(node)
            return self._made.setdefault(node, node)
        links, before = {}, len(self._undecided)
        for name, child in (node.children or {}).items():
            below = {r: found for r, each in by_rank.items() if (found := each.get(name))}
            links[name] = self._adapted(child, below, _below(place, node, name))
        if any(not each.is_buffer for each in self._undecided[before:]):
            self._doubtful.add(node)
        made = node if links == node.children else Node(node.attrs, links)
        return self._made.setdefault(node, made)

    def _note(self, node: Node, place: _Place) -> None:
        if not place.is_descriptive:
            is_trained = place.in_optimizer or "parameter" in node.attrs
            path, unit = (
                paths.logical(place.path),
                paths.logical(place.path if place.unit is None else place.unit),
            )
            self._undecided.append(
                PerRank(path, unit, node, is_trained, place.in_module and not is_trained)
            )

    def _streams(self, node: Node, by_rank: dict[int, Node]) -> Node:
        """A rank that saved goes on with its own. A new one is told which streams differed."""
        if self._rank in by_rank:
            return by_rank[self._rank]
        distinct = [n for n, _ in node.items() if len({e.get(n) for e in by_rank.values()}) > 1]
        names = distinct if node.type == "rng" else [node.type] * bool(distinct)
        note = {".distinct": atoms.text("str", " ".join(names))}
        return Node(node.attrs, {**(node.children or {}), **note})


def _below(place: _Place, node: Node, name: str) -> _Place:
    is_module = node.type == "module" or node.at(f"{ATTRIBUTES}/_metadata") is not None
    is_member_list = place.in_optimizer and name in ("params", "param_names")
    return _Place(
        paths.join(place.path, name),
        place.unit,
        place.in_module or is_module,
        place.in_optimizer or node.type == "optimizer",
        place.is_descriptive or is_member_list or name in _DESCRIPTIVE,
    )
