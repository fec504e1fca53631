"""What the nodes of spec_reader stand for, again from spec/ alone.

Tensors and arrays stay nodes. A type with no plain counterpart is a pair of its name and items.
"""

import struct

_CODES = {"bool": "?", "int64": "q", "float64": "d"}
_CONSTANTS = {"@None": None, "@True": True, "@False": False}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = ("dict", "ordered_dict", "counter", "defaultdict")


def _utf8(data):
    return data.decode("utf-8", "surrogatepass")


def unescape(name):
    if name == "%":
        return ""
    first, *rest = name.encode().split(b"%")
    return _utf8(first + b"".join(bytes([int(part[:2], 16)]) + part[2:] for part in rest))


def _key(group, name):
    if name.startswith("@="):
        return value_of(group.links[".keys"].links[name])
    if name.startswith("@"):
        return _CONSTANTS[name] if name in _CONSTANTS else int(name[1:])
    return unescape(name)


def _elements(node):
    if node.dtype == "string":
        width = len(node.data) // (node.shape[0] if node.shape else 1)
        return [_utf8(s.rstrip(b"\0")) for (s,) in struct.iter_unpack(f"{width}s", node.data)]
    if node.dtype == "complex128":
        return [complex(*pair) for pair in struct.iter_unpack("<dd", node.data)]
    return [number for (number,) in struct.iter_unpack("<" + _CODES[node.dtype], node.data)]


def _dataset(node, kind):
    if kind in (None, "ndarray", "numpy_scalar"):
        return node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_elements(node))
    if kind in ("none", "ellipsis", "bytes"):
        return {"none": None, "ellipsis": ..., "bytes": node.data}[kind]
    scalar = _utf8(node.data) if node.dtype == "uint8" else _elements(node)[0]
    if kind == "int" and node.dtype == "string":
        return int(scalar, 16)
    return scalar if kind in ("bool", "int", "float", "complex", "str") else (kind, scalar)


def items_of(group):
    return {name: child for name, child in group.links.items() if not name.startswith(".")}


def value_of(node):
    if node.data is not None:
        return _dataset(node, node.attrs.get("type"))
    kind = node.attrs.get("type", "dict")
    if kind == "value":
        return value_of(node.links[".value"])
    items = {_key(node, name): value_of(child) for name, child in items_of(node).items()}
    if kind in _SEQUENCES:
        assert list(items) == [str(i) for i in range(len(items))]
        return _SEQUENCES[kind](items.values())
    return items if kind in _MAPPINGS else (kind, items)


def at(node, path):
    for name in path.split("/"):
        node = node.links[name]
    return node


def state_dict_of(module, prefix=""):
    plain = value_of(module.links[".plain"]) if ".plain" in module.links else []
    entries = {}
    for name, child in items_of(module).items():
        if child.attrs.get("type") == "module":
            entries.update(state_dict_of(child, f"{prefix}{unescape(name)}."))
        elif name not in plain:
            entries[prefix + unescape(name)] = value_of(child)
    return entries
