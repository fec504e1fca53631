"""The tree that one rank restores from a checkpoint in which the ranks had different ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .. import atoms, paths
from ..file import File
from ..node import ATTRIBUTES, KEYS, METADATA, OBJECT, PLAIN, TENSORS, Node
from .union import Inspector, unite

_DESCRIPTIVE = (KEYS, OBJECT, PLAIN, TENSORS)
_GENERATORS = ("rng", "numpy_random_state")  # besides the types that end in _generator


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
    wider = unite([own, united], lambda node: file.texts(node, ""), Inspector(file.nodes))
    if wider is not own:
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
        self._inspector = Inspector(file.nodes)
        self._made: dict[Node, Node] = {}
        self._doubtful: set[Node] = set()  # they are, or hold, what is undecided
        self._undecided: list[PerRank] = []
        own = file.ranks[rank] if rank < len(file.ranks) else None
        root = self._adapted(file.root, file.ranks, own, _Place())
        self.view = View(root, self._undecided)

    def _adapted(self, node: Node, found: list[Node], own: Node | None, place: _Place) -> Node:
        """`found` is what the ranks have at this place, and `own` what this rank has."""
        nodes = list(dict.fromkeys(found))
        if len(nodes) < 2:
            return node
        if node in self._made:  # a tie, of which `select` may take this path alone
            if node in self._doubtful:
                self._note(node, place)
            return self._made[node]
        self._inspector.look_at([node, *nodes])
        is_alike = all(
            each.children is not None and each.type == node.type for each in (node, *nodes)
        )
        if is_alike and (node.type in _GENERATORS or node.type.endswith("_generator")):
            return self._made.setdefault(node, own or _with_distinct(node, nodes))
        is_united = is_alike and (not place.path or self._inspector.are_parts(nodes))
        is_flat = node.type in ("list", "tuple") and all(n.is_leaf for _, n in node.items())
        if not is_united or is_flat or node.type in ("optimizer", "stateful"):
            place = place._replace(unit=place.path if place.unit is None else place.unit)
        forms = {(str(each.attrs), *(each.children or ())) for each in nodes}
        if not (is_united or (is_alike and len(forms) == 1 and not node.is_array)):
            self._note(node, place)
            self._doubtful.add(node)
            return self._made.setdefault(node, node)
        links, before = {}, len(self._undecided)
        below = _by_name(nodes)
        for name, child in (node.children or {}).items():
            within = _below(place, node, name)
            links[name] = self._adapted(child, below[name], own and own.get(name), within)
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


def _by_name(groups: list[Node]) -> defaultdict[str, list[Node]]:
    found: defaultdict[str, list[Node]] = defaultdict(list)
    for group in groups:
        for name, child in (group.children or {}).items():
            found[name].append(child)
    return found


def _with_distinct(node: Node, saved: list[Node]) -> Node:
    """A generator for a rank that saved none, which is told which streams differed."""
    below = _by_name(saved)
    distinct = [n for n, _ in node.items() if len(set(below[n])) > 1 or len(below[n]) < len(saved)]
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
