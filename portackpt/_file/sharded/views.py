"""The tree that one rank restores from a checkpoint in which the ranks had different ones."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .. import atoms, paths
from ..file import File
from ..node import ATTRIBUTES, KEYS, METADATA, OBJECT, PLAIN, TENSORS, Node, is_folded
from .union import Inspector, Union

_DESCRIPTIVE = (KEYS, OBJECT, PLAIN, TENSORS)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # torch's own buffers
_GENERATORS = ("rng", "numpy_random_state")  # besides the types that end in _generator


class Use(enum.Enum):
    """What the file tells about a value."""

    BUFFER = enum.auto()  # a module's, and no parameter
    WEIGHT_OR_BUFFER = enum.auto()  # an item of a module's state dict
    TRAINED = enum.auto()  # a parameter, or an optimizer's
    ATTRIBUTE = enum.auto()  # an optimizer's, which may be a setting that is never restored
    OTHER = enum.auto()


class PerRank(NamedTuple):
    """State that the ranks saved differently. The view has the first rank's."""

    path: str
    unit: str  # the outermost thing around it that is restored whole
    node: Node
    use: Use


class View(NamedTuple):
    root: Node
    undecided: list[PerRank]


def united(file: File, rank: int) -> View:
    """For another number of ranks than saved."""
    return _Comparison(file, rank).view if file.ranks else View(file.united, [])


def own(file: File, rank: int) -> View:
    metadata = {METADATA: found} if (found := file.united.get(METADATA)) else {}
    return View(Node(file.united.attrs, {**(file.ranks[rank].children or {}), **metadata}), [])


def widened(file: File, rank: int, is_wanted: Callable[[str], bool]) -> View:
    """Its own tree, with whole models and optimizers, and with the wanted paths of other ranks."""
    inspector, added = Inspector(file.nodes), list[str]()
    union = Union(lambda node: file.texts(node, ""), inspector, only_models=True)

    def widen(node: Node, whole: Node, path: str) -> Node:
        inspector.look_at([node, whole] if node is not whole else [])
        if node is whole or node.type in ("module", "optimizer"):
            return union.of([node, whole])
        if path and not inspector.are_parts([node, whole]):
            return node
        links = dict(node.children or {})
        for name, child in whole.items():
            if name in links:
                links[name] = widen(links[name], child, paths.join(path, name))
            elif is_wanted(below := paths.logical(paths.join(path, name))):
                links[name] = child
                added.append(f"{below}/")
        for name in (KEYS, TENSORS):
            if links != node.children and (found := whole.get(name)):
                links[name] = union.of([links.get(name, found), found], is_open=True)
        return node if links == node.children else Node(node.attrs, links)

    root = own(file, rank).root
    if (wider := widen(root, file.united, "")) is root:
        return View(root, [])
    # It has more than it saved, so weights that differed would now be mixed.
    borrowed = tuple(added)
    doubtful = (
        p for p in differences(file) if p.use is Use.TRAINED or f"{p.path}/".startswith(borrowed)
    )
    return View(wider, list(doubtful))


def differences(file: File) -> list[PerRank]:
    return _Comparison(file, 0).view.undecided


class _Place(NamedTuple):
    path: str = ""
    unit: str | None = None
    use: Use = Use.OTHER
    is_descriptive: bool = False  # it serves only to rebuild an object, or to name its parts


class _Comparison:
    """Goes through the places at which the ranks' trees differ."""

    def __init__(self, file: File, rank: int) -> None:
        self._inspector = Inspector(file.nodes)
        self._made: dict[Node, Node] = {}
        self._doubtful: set[Node] = set()  # they are, or hold, what is undecided
        self._undecided: list[PerRank] = []
        own = file.ranks[rank] if rank < len(file.ranks) else None
        root = self._adapted(file.united, file.ranks, own, _Place())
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
            each.children is not None and each.type == node.type and not is_folded(each)
            for each in (node, *nodes)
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
        if any(each.use is not Use.BUFFER for each in self._undecided[before:]):
            self._doubtful.add(node)
        made = node if links == node.children else Node(node.attrs, links)
        return self._made.setdefault(node, made)

    def _note(self, node: Node, place: _Place) -> None:
        if not place.is_descriptive:
            use = Use.TRAINED if "parameter" in node.attrs else place.use
            unit = place.path if place.unit is None or use is Use.ATTRIBUTE else place.unit
            self._undecided.append(
                PerRank(paths.logical(place.path), paths.logical(unit), node, use)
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
    use, is_descriptive = place.use, name in _DESCRIPTIVE
    if node.type == "optimizer":
        use, is_descriptive = (
            (Use.ATTRIBUTE, False) if name == OBJECT else (Use.TRAINED, is_descriptive)
        )
    elif use is Use.TRAINED:
        is_descriptive |= name in ("params", "param_names")
    elif use is Use.ATTRIBUTE:
        is_descriptive |= name in ("state", "param_groups", "defaults") or name[0] == "."
    elif node.type == "module":
        use = Use.BUFFER
    elif use is Use.OTHER and node.at(f"{ATTRIBUTES}/_metadata"):
        use = Use.BUFFER if name.endswith(_STATISTICS) else Use.WEIGHT_OR_BUFFER
    return _Place(
        paths.join(place.path, name), place.unit, use, place.is_descriptive or is_descriptive
    )
