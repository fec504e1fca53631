"""One tree with the paths of several, as the stages of a pipeline are one model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .. import atoms
from ..node import KEYS, MEMBER_LISTS, OBJECT, PLAIN, POSITION, TENSORS, Node, nodes_under

_MAPPINGS = ("dict", "ordered_dict", "defaultdict", "stateful", "value")
_STATE = ("module", "optimizer", "scheduler", "scaler", "stateful", "sharded")
_NAME_LISTS = (*MEMBER_LISTS, ".non_persistent", PLAIN)
_DIVIDED = "an optimizer that was divided among ranks, and whose parameters are not in the tree"


def unite(roots: Sequence[Node], texts: Callable[[Node], list[str]]) -> Node:
    """Where they differ at a path, the first counts. `texts` reads a list of names."""
    return _Union(texts).of(roots, is_open=True)


def are_parts(nodes: Sequence[Node]) -> bool:
    """Whether these are parts of one thing. Plain data is not: each rank has its own whole."""
    first = nodes[0]
    if any(each.children is None or each.type != first.type for each in nodes):
        return False
    if first.type in ("module", "optimizer"):
        return True
    if first.type not in _MAPPINGS:
        is_sequence = first.type in ("list", "tuple")
        if not (is_sequence and all(_links(n).keys() == _links(first).keys() for n in nodes)):
            return False
    below = (node for each in nodes for _, item in each.items() for node in nodes_under(item))
    return any(node.is_tensor or node.type in _STATE for node in below)


def _links(node: Node | None) -> dict[str, Node]:
    return (node.children if node else None) or {}


def _in_order(lists: Iterable[Iterable[str]]) -> list[str]:
    """Numbered layers may have been dealt to the ranks in turn."""
    every = [list(each) for each in lists]
    names = list(dict.fromkeys(name for each in every for name in each))
    if whole := next((each for each in every if len(each) == len(names)), None):
        return whole
    numbers = iter(sorted((n for n in names if n.isdecimal()), key=lambda n: (len(n), n)))
    return [next(numbers) if name.isdecimal() else name for name in names]


def _list_of(names: list[str]) -> Node:
    return atoms.pack("list", names) or atoms.list_of(atoms.text("str", each) for each in names)


class _Union:
    def __init__(self, texts: Callable[[Node], list[str]]) -> None:
        self._texts = texts
        self._made: dict[tuple[Node, ...], Node] = {}  # so that a tie stays one node

    def of(self, found: Iterable[Node], *, is_open: bool = False) -> Node:
        """Groups that are `is_open` are united whatever they hold."""
        nodes = tuple(dict.fromkeys(found))
        if len(nodes) > 1 and nodes not in self._made:
            is_open = is_open and all(n.children is not None and n.type in _MAPPINGS for n in nodes)
            self._made[nodes] = self._united(nodes) if is_open or are_parts(nodes) else nodes[0]
        return self._made.get(nodes, nodes[0])

    def _united(self, nodes: Sequence[Node]) -> Node:
        if nodes[0].type == "module":  # a stage may have an Identity in a layer's place
            nodes = sorted(nodes, key=lambda node: not any(node.items()))
        first, links = nodes[0], {}
        for name in _in_order(map(_links, nodes)):
            found = [_links(each)[name] for each in nodes if name in _links(each)]
            if name in _NAME_LISTS and len(set(found)) > 1:
                links[name] = _list_of(_in_order(map(self._texts, dict.fromkeys(found))))
            elif name == OBJECT and first.type == "module":
                links[name] = self._members(found)
            else:
                is_state = name == "state" and first.type == "optimizer"
                links[name] = self.of(found, is_open=is_state or name in (KEYS, TENSORS))
        if first.type == "optimizer" and first.attrs.get("keyed_by") != "own":
            links.update(self._groups(nodes))
        return first if links == first.children else Node(first.attrs, links)

    def _members(self, tables: list[Node]) -> Node:
        """A module's `.object`. A stage may have None in a layer's place."""
        united, made = self.of(tables, is_open=True), {}
        for name, each in _links(united).items():
            if each.type == "none":
                others = (_links(table).get(name, each) for table in tables)
                made[name] = next((n for n in others if n.type == "reference"), each)
        links = _links(united) | made
        return united if links == _links(united) else Node(united.attrs, links)

    def _groups(self, optimizers: Sequence[Node]) -> dict[str, Node]:
        """An optimizer's links that change when each group gets the members of all ranks."""
        # For each group and each member: the optimizer that has it, and its position there.
        members: dict[str, dict[str, tuple[Node, int]]] = {}
        options: dict[str, Node] = {}
        for optimizer in optimizers:
            for number, group in (optimizer.get("param_groups") or Node({}, {})).items():
                options.setdefault(number, optimizer)
                listed = self._texts(names) if (names := group.get("params")) else []
                for position, member in enumerate(listed):
                    members.setdefault(number, {}).setdefault(member, (optimizer, position))
        found = [pair for each in members.values() for pair in each.items()]
        if all(owner is optimizers[0] for _, (owner, _) in found):
            return {}
        if len(dict(found)) < len(found) or any(m.startswith(POSITION) for m, _ in found):
            return {}  # they cannot be told apart, so each rank's optimizer is its own
        visible, hidden = [], []
        for number, owner in options.items():
            own, way = members.get(number, {}), f"param_groups/{number}"
            lists = {"params": _list_of(list(own))}
            if owner.at(f"{way}/param_names"):
                lists["param_names"] = _list_of(self._given_names(own, f"{way}/param_names"))
            visible.append(Node({}, _links(owner.at(way)) | lists))
            kept = [each.at(f"{OBJECT}/{way}/params/{at}") for each, at in own.values()]
            if all(each and each.type in ("reference", "unsupported") for each in kept):
                lists["params"] = atoms.list_of(filter(None, kept))
                hidden.append(Node({}, _links(owner.at(f"{OBJECT}/{way}")) | lists))
        parts = atoms.text("unsupported", _DIVIDED)
        if len(hidden) == len(visible):
            new = {"param_groups": atoms.list_of(hidden), "state": _state_table(optimizers)}
            parts = Node({}, _links(optimizers[0].get(OBJECT)) | new)
        return {"param_groups": atoms.list_of(visible), OBJECT: parts}

    def _given_names(self, members: dict[str, tuple[Node, int]], path: str) -> list[str]:
        owners = {owner: owner.at(path) for owner, _ in members.values()}
        given = {owner: dict(enumerate(self._texts(n))) for owner, n in owners.items() if n}
        return [given.get(owner, {}).get(at, member) for member, (owner, at) in members.items()]


def _state_table(optimizers: Sequence[Node]) -> Node:
    """The attribute `state`. Its keys are references to parameters, under labels of each rank's."""
    tables = [table for each in optimizers if (table := each.at(f"{OBJECT}/state"))]
    links: dict[str, Node] = {}
    keys: dict[str, Node] = {}
    labels: dict[object, str] = {}
    for table in tables:
        for name, value in _links(table).items():
            if key := _links(table.get(KEYS)).get(name):
                name = labels.setdefault(key.data or key, f"@={len(labels)}")
                keys.setdefault(name, key)
            links.setdefault(name, value)
    return Node(tables[0].attrs if tables else {}, links | ({KEYS: Node({}, keys)} if keys else {}))
