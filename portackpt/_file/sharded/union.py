"""One tree with the paths of several, as the stages of a pipeline are one model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from ..._errors import LimitError
from .. import atoms
from ..node import KEYS, MEMBER_LISTS, OBJECT, PLAIN, POSITION, TENSORS, Node, as_stored, is_folded

_MAPPINGS = ("dict", "ordered_dict", "defaultdict", "stateful", "value")
_STATE = ("module", "optimizer", "scheduler", "scaler", "stateful")
_MODELS = ("module", "optimizer")
_PLACEHOLDER, _SEQUENTIAL = "torch.nn.Identity", "torch.nn.Sequential"
_NAME_LISTS = (*MEMBER_LISTS, ".non_persistent", PLAIN)
_LOOKS = 8  # at each node of a file, on average
_DIVIDED = "an optimizer that was divided among ranks, and whose parameters are not in the tree"


class Inspector:
    """Looks at several trees side by side, for a bounded time.

    An honest file's nodes are each looked at a few times, but a stranger's graphs can pair each
    node with every other.
    """

    def __init__(self, nodes: Iterable[Node] | None = None) -> None:
        """`nodes` are those of the file. A writer's own trees need no bound."""
        self._left = math.inf if nodes is None else _LOOKS * sum(map(_size, nodes))
        self._holds_state: dict[Node, bool] = {}

    def look_at(self, nodes: Iterable[Node | None]) -> None:
        self._left -= sum(map(_size, filter(None, nodes)))
        if self._left < 0:
            raise LimitError(
                "the ranks' trees share their nodes in too many ways to be compared",
                "use another checkpoint",
            )

    def are_parts(self, nodes: Sequence[Node]) -> bool:
        """Whether these are parts of one thing. Plain data is not: each rank has its own whole."""
        first = nodes[0]
        if any(each.children is None or each.type != first.type for each in nodes):
            return False
        if first.type in ("module", "optimizer") or any(map(is_folded, nodes)):
            return first.type in _MODELS
        if first.type not in _MAPPINGS:
            is_sequence = first.type in ("list", "tuple")
            if not (is_sequence and all(_links(n).keys() == _links(first).keys() for n in nodes)):
                return False
        return any(self._has_state(item) for each in nodes for _, item in each.items())

    def _has_state(self, node: Node) -> bool:
        if (found := self._holds_state.get(node)) is None:
            is_sharded = node.type == "sharded" and "dataset_type" not in node.attrs
            found = node.is_tensor or is_sharded or node.type in _STATE
            for child in _links(node).values():
                found = found or self._has_state(child)
            self._holds_state[node] = found
        return found


def _size(node: Node) -> int:
    is_text = node.dtype == "string" or node.attrs.get("type") == "str"
    return 1 + len(_links(node)) + (node.nbytes // 16 if is_text else 0)


def _links(node: Node | None) -> dict[str, Node]:
    return (as_stored(node).children if node else None) or {}


def _in_order(lists: Iterable[Iterable[str]]) -> list[str]:
    """Numbered layers may have been dealt to the ranks in turn."""
    every = [list(each) for each in lists]
    names = list(dict.fromkeys(name for each in every for name in each))
    if whole := next((each for each in every if len(each) == len(names)), None):
        return whole
    numbers = iter(sorted((n for n in names if n.isdecimal()), key=lambda n: (len(n), n)))
    return [next(numbers) if name.isdecimal() else name for name in names]


def _why_not_rebuildable(modules: Sequence[Node]) -> str | None:
    """Its state can be restored all the same."""
    classes = {str(each.attrs.get("class")) for each in modules} - {_PLACEHOLDER}
    if len(classes) > 1:
        return "a module whose class differs between ranks"
    layers = [{name for name, _ in each.items()} for each in modules]
    every = set().union(*layers)
    if classes == {_SEQUENTIAL} and every not in layers and not all(map(str.isdecimal, every)):
        return "a Sequential whose layers were divided among ranks, in an order that is not known"
    return None


def _list_of(names: list[str]) -> Node:
    return atoms.pack("list", names) or atoms.list_of(atoms.text("str", each) for each in names)


class Union:
    """Where the nodes differ at a path, the first counts. `texts` reads a list of names.

    With `only_models`, what a module holds besides layers and optimizers stays the first node's.
    """

    def __init__(
        self, texts: Callable[[Node], list[str]], inspector: Inspector, *, only_models: bool = False
    ) -> None:
        self._only_models = only_models
        self._read, self._inspector = texts, inspector
        self._made: dict[tuple[Node, ...], Node] = {}  # so that a tie stays one node

    def _texts(self, names: Node) -> list[str]:
        self._inspector.look_at([names, *_links(names).values()])
        return self._read(names)

    def of(self, found: Iterable[Node], *, is_open: bool = False) -> Node:
        """Groups that are `is_open` are united whatever they hold."""
        nodes = tuple(dict.fromkeys(found))
        if len(nodes) > 1 and nodes not in self._made:
            is_open = is_open and all(n.children is not None and n.type in _MAPPINGS for n in nodes)
            self._inspector.look_at(nodes)
            is_open = is_open or self._inspector.are_parts(nodes)
            self._made[nodes] = self._united(nodes) if is_open else nodes[0]
        return self._made.get(nodes, nodes[0])

    def _united(self, nodes: Sequence[Node]) -> Node:
        if nodes[0].type == "module":  # a stage may have an Identity in a layer's place
            nodes = sorted(nodes, key=lambda node: node.attrs.get("class") == _PLACEHOLDER)
        first, links = nodes[0], {}
        for name in _in_order(map(_links, nodes)):
            found = [_links(each)[name] for each in nodes if name in _links(each)]
            if name in _NAME_LISTS and len(set(found)) > 1:
                links[name] = _list_of(_in_order(map(self._texts, dict.fromkeys(found))))
            elif name == OBJECT and first.type == "module":
                links[name] = self._members(found, _why_not_rebuildable(nodes))
            elif self._only_models and first.type == "module" and found[0].type not in _MODELS:
                links[name] = found[0]
            else:
                is_state = name == "state" and first.type == "optimizer"
                links[name] = self.of(found, is_open=is_state or name in (KEYS, TENSORS))
        if first.type == "optimizer" and first.attrs.get("keyed_by") != "own":
            links.update(self._groups(nodes))
        return first if links == first.children else Node(first.attrs, links)

    def _members(self, tables: list[Node], doubt: str | None) -> Node:
        """A module's `.object`. A stage may have None in a layer's place."""
        self._inspector.look_at(dict.fromkeys(tables))
        united, made = self.of(tables, is_open=True), {}
        for name, each in _links(united).items():
            if each.type == "none":
                others = (_links(table).get(name, each) for table in tables)
                made[name] = next((n for n in others if n.type == "reference"), each)
        if doubt and united.children is not None:
            made[".united"] = atoms.text("unsupported", doubt)
        links = _links(united) | made
        return united if links == _links(united) else Node(united.attrs, links)

    def _groups(self, optimizers: Sequence[Node]) -> dict[str, Node]:
        """An optimizer's links that change when each group gets the members of all ranks."""
        # For each group and each member: the optimizer that has it, and its position there.
        members: dict[str, dict[str, tuple[Node, int]]] = {}
        options: dict[str, Node] = {}
        for optimizer in optimizers:
            self._inspector.look_at(map(optimizer.at, ("param_groups", f"{OBJECT}/state", OBJECT)))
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
            self._inspector.look_at([owner.at(way), owner.at(f"{OBJECT}/{way}")])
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
