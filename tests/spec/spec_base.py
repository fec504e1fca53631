"""Reads a file with its base, from spec/incremental.md alone."""

import hashlib
import math
import struct

from spec.spec_values import at

from spec import spec_reader

SEGMENT = 65536


def digest_of(file):
    (metadata,) = struct.unpack_from("<Q", file, len(file) - 32)
    return hashlib.sha256(file[metadata:-40]).hexdigest()


def _changed(tokens, count):
    """The numbers of the elements that these tokens change, in a segment of `count`."""
    tokens, cursor = iter(tokens), 0
    for token in tokens:
        passed, changed = token, token < 254
        if token == 255:
            passed, more = struct.unpack("<2H", bytes(next(tokens) for _ in range(4)))
            changed = more + 1
        cursor += passed + changed
        assert cursor <= count
        yield from range(cursor - changed, cursor)


def _apply(delta, old):
    table, positions, values = map(delta.links.pop, (".segments", ".positions", ".values"))
    assert (table.dtype, table.shape[1:], positions.dtype) == ("uint64", (3,), "uint8")
    assert (values.dtype, old.shape[1:]) == (old.dtype, delta.attrs["shape"][1:])
    size, count = len(old.data) // math.prod(old.shape), math.prod(delta.attrs["shape"])
    assert count * size <= len(old.data) + len(values.data)
    data = bytearray(old.data[: count * size].ljust(count * size, b"\0"))
    last, start, taken = -1, 0, 0
    for segment, end, values_end in struct.iter_unpack("<3Q", table.data):
        assert last < segment < count / SEGMENT
        for number in _changed(positions.data[start:end], min(SEGMENT, count - segment * SEGMENT)):
            offset = (segment * SEGMENT + number) * size
            data[offset : offset + size] = values.data[taken : taken + size]
            taken += size
        assert taken == values_end
        last, start = segment, end
    assert (start, taken) == (len(positions.data), len(values.data))
    return bytes(data)


def read(path, listed=None):
    """The root, with a dataset for each `in_base` and `delta`. A shard's base is `listed`."""
    *nodes, root = spec_reader.read(path.read_bytes(), {"base", "deltas"})
    features = spec_reader.features_of(root)
    if "base" not in features:
        assert "deltas" not in features
        return root
    name = root.attrs.pop("base_name")
    assert listed is None or (name in listed and "deltas" in features)
    file = path.with_name(name).read_bytes()
    assert digest_of(file) == root.attrs.pop("base_sha256")
    base = spec_reader.read(file)[-1]
    kinds = ("in_base", "delta") if "deltas" in features else ("in_base",)
    for node in (node for node in nodes if node.attrs.get("type") in kinds):
        old = at(base, node.attrs.pop("path"))
        assert "first_block" in old.attrs
        if node.attrs.pop("type") == "delta":
            node.data = _apply(node, old)
        else:
            node.data = old.data
            assert node.attrs["shape"] == old.shape
        node.dtype, node.shape = node.attrs.pop("dtype"), node.attrs.pop("shape")
        assert (node.dtype, node.links) == (old.dtype, {})
        if "dataset_type" in node.attrs:
            node.attrs["type"] = node.attrs.pop("dataset_type")
    return root
