"""Reads a directory of shards, and unites ranks' trees, from spec/sharded.md and ranks.md alone."""

import re

import numpy as np
from spec.spec_values import at, items_of, value_of

from spec import spec_base, spec_reader

_LOCATORS = ("type", "dtype", "shape", "key", "dataset_type")
_MAPPINGS = ("dict", "ordered_dict", "defaultdict", "stateful", "value")
_STATE = ("tensor", "sparse", "quantized", "uninitialized")
_STATE += ("module", "optimizer", "scheduler", "scaler", "stateful")


def _lines(table, name):
    return joined.split("\n") if (joined := value_of(table.links[name])) else []


def type_of(node):
    return node.attrs.get("type", "dict" if node.data is None else "tensor")


def _assemble(node, key, shards, used):
    """Turns a `sharded` into the dataset that it stands for."""
    dtype, shape = node.attrs["dtype"], node.attrs["shape"]
    boxes, numbers = node.links["boxes"], node.links["shards"]
    corners = np.frombuffer(boxes.data, "<i8").reshape(boxes.shape)
    counts, whole = np.zeros(shape, int), None
    for (start, size), number in zip(corners, np.frombuffer(numbers.data, "<u4"), strict=True):
        assert used.setdefault((key, number), node) is node
        chunk = shards[number].links[f"{key}@{','.join(map(str, start))}"]
        assert (chunk.dtype, chunk.shape) == (dtype, tuple(size))
        elements = np.frombuffer(chunk.data, np.uint8).reshape(*size, -1)
        whole = np.empty((*shape, elements.shape[-1]), np.uint8) if whole is None else whole
        box = tuple(map(slice, start, start + size))
        whole[box] = elements
        counts[box] += 1
    assert (counts == 1).all()
    attrs = {name: value for name, value in node.attrs.items() if name not in _LOCATORS}
    if "dataset_type" in node.attrs:
        assert node.attrs["dataset_type"] == "ndarray"
        attrs["type"] = "ndarray"
    node.attrs, node.links, node.dtype, node.shape = attrs, {}, dtype, shape
    node.data = b"" if whole is None else whole.tobytes()


def read(folder):
    """The root of the checkpoint in this directory, with whole tensors."""
    nodes = spec_reader.read((folder / "index.h5").read_bytes(), {"shards", "ranks"})
    root, shards = nodes[-1], []
    table, features = root.links.pop(".shards"), root.attrs.pop("required_features").split()
    assert "shards" in features
    for name in (names := _lines(table, "files")):
        assert re.fullmatch(r"shard-\d{1,10}-[0-9a-f]{32}\.h5", name)
        if "compression" in features:
            shards.append(spec_base.read(folder / name, names))
        else:
            shards.append(spec_reader.read((folder / name).read_bytes())[-1])
            assert not spec_reader.features_of(shards[-1])
        assert shards[-1].attrs["shard"] == name
    if "ranks" in features:
        keys = {node: node.attrs["key"] for node in nodes if type_of(node) == "sharded"}
    else:
        entries = zip(_lines(table, "paths"), _lines(table, "keys"), strict=True)
        keys = {at(root, path): key for path, key in entries}
    used = {}
    for node in nodes:
        if type_of(node) == "sharded":
            _assemble(node, keys[node], shards, used)
    return root


def own_roots(root):
    """Each rank's, or nothing if all had the root's own tree."""
    links = root.links[".ranks"].links if ".ranks" in root.links else {}
    assert list(links) == [f".{rank}" for rank in range(len(links))]
    return list(links.values())


def _holds_state(node):
    return type_of(node) in _STATE or any(map(_holds_state, node.links.values()))


def _are_parts(nodes):
    [kind, *others] = {type_of(node) if node.data is None else None for node in nodes}
    if others or kind in ("module", "optimizer"):
        return not others
    is_sequence = kind in ("list", "tuple") and len({frozenset(n.links) for n in nodes}) == 1
    below = (child for node in nodes for child in items_of(node).values())
    return (is_sequence or kind in _MAPPINGS) and any(map(_holds_state, below))


def _in_order(lists):
    names = list(dict.fromkeys(name for each in lists for name in each))
    numbers = iter(sorted(filter(str.isdecimal, names), key=int))
    merged = [next(numbers) if name.isdecimal() else name for name in names]
    return next((list(each) for each in lists if len(each) == len(names)), merged)


def unite(nodes, is_open=True):
    """The items of the united tree as nested dicts. What is taken whole is a node."""
    nodes = list(dict.fromkeys(nodes))
    is_open = is_open and all(n.data is None and type_of(n) in _MAPPINGS for n in nodes)
    if len(nodes) == 1 or not (is_open or _are_parts(nodes)):
        return nodes[0]
    kind = type_of(nodes[0])
    if kind == "module":
        nodes.sort(key=lambda node: node.attrs.get("class") == "torch.nn.Identity")
    united = {
        name: unite(
            [node.links[name] for node in nodes if name in node.links],
            (kind, name) == ("optimizer", "state"),
        )
        for name in _in_order([items_of(node) for node in nodes])
    }
    if kind == "optimizer":
        united["param_groups"] = groups = []
        for node in nodes:
            for number, group in enumerate(value_of(node.links["param_groups"])):
                groups += [group] * (number == len(groups))
                members = [*groups[number]["params"], *group["params"]]
                groups[number]["params"] = list(dict.fromkeys(members))
    return united
