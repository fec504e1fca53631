"""A reader made from spec/ alone, to show that the specification is enough and is true.

It checks more than a reader has to: whatever the specification says that writers do.
"""

import math
import struct
import zlib

from spec.spec_chunks import UNDEFINED

from spec import spec_chunks

MASK = 2**32 - 1


def _crc_of_byte(value):
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = MASK
    for byte in data:
        crc = (crc >> 8) ^ _CRC_TABLE[(crc ^ byte) & 255]
    return crc ^ MASK


def lookup3(data):
    def rot(x, k):
        return (x << k | x >> (32 - k)) & MASK

    v = dict.fromkeys("abc", 0xDEADBEEF + len(data) & MASK)
    for at in range(0, len(data), 12):
        words = struct.unpack("<3I", data[at : at + 12].ljust(12, b"\0"))
        v = {name: v[name] + word & MASK for name, word in zip("abc", words, strict=True)}
        if at + 12 < len(data):
            for (x, y, z), k in zip(["abc", "bca", "cab"] * 2, (4, 6, 8, 16, 19, 4), strict=True):
                v[x] = (v[x] - v[z] & MASK) ^ rot(v[z], k)
                v[z] = v[z] + v[y] & MASK
    pairs = ["cb", "ac", "ba", "cb", "ac", "ba", "cb"]
    for (x, y), k in zip(pairs, (14, 11, 25, 16, 4, 14, 24), strict=True) if data else ():
        v[x] = (v[x] ^ v[y]) - rot(v[y], k) & MASK
    return v["c"]


def _integer(n, signed):
    return struct.pack("<BBxxIxxH", 0x10, 8 * signed, n, 8 * n)


def _float(n, e):
    m = 8 * n - 1 - e
    return struct.pack("<BBBxIxxHBBxBI", 0x11, 0x20, 8 * n - 1, n, 8 * n, m, e, m, 2 ** (e - 1) - 1)


def _complex(n, e):
    members = [struct.pack("<8sI28x", *m) + _float(n // 2, e) for m in ((b"r", 0), (b"i", n // 2))]
    return struct.pack("<BBxxI", 0x16, 2, n) + b"".join(members)


_FLOATS = ((2, 5), (4, 8), (8, 11))
PLAIN_DTYPES = {
    b"\x18\2\0\0\1\0\0\0" + _integer(1, True) + b"FALSE\0\0\0TRUE\0\0\0\0\0\1": "bool",
    **{_integer(n, True): f"int{8 * n}" for n in (1, 2, 4, 8)},
    **{_integer(n, False): f"uint{8 * n}" for n in (1, 2, 4, 8)},
    **{_float(n, e): f"float{8 * n}" for n, e in _FLOATS},
    **{_complex(2 * n, e): f"complex{16 * n}" for n, e in _FLOATS},
}
_NAMED = {"bfloat16": _float(2, 8), "float8_e5m2": _float(1, 5), "bits16": _integer(2, False)}
_NAMED["bcomplex32"] = _integer(4, False)
STRING = b"\x13\x11\0\0"
_NOT_DENSE = b"\0\0" + b"\xff" * 16
CONSTANT = {0x02: _NOT_DENSE, 0x15: _NOT_DENSE, 0x05: b"\3\x0a", 0x0A: b"\0\1\xff\xff\6\0"}


class Node:
    def __init__(self):
        self.attrs, self.links, self.links_to_it, self.counted = {}, {}, 0, 1
        self.dtype = self.shape = self.data = self.address = None
        self.chunk, self.stored, self.b_tree = (), [], range(0)  # of a compressed dataset


def _checked(data, checksum=crc32c):
    assert struct.unpack("<I", data[-4:])[0] == checksum(data[:-4]), "a checksum fails"
    return data[:-4]


def _dataspace(body):
    assert body[:4] == bytes([2, body[1], 0, min(body[1], 1)])
    return struct.unpack(f"<{body[1]}Q", body[4:])


def _attribute(body):
    start, name_size, type_size, space_size, encoding = struct.unpack_from("<2s3HB", body)
    assert (start, encoding) == (b"\3\0", 1)
    layout = f"{name_size}s{type_size}s{space_size}s"
    name, datatype, space = struct.unpack_from(layout, body, 9)
    name, value = name[:-1].decode(), body[9 + struct.calcsize(layout) :]
    if datatype.startswith(STRING):
        return name, value.rstrip(b"\0").decode()
    assert datatype == _integer(8, True)
    numbers = struct.unpack(f"<{len(value) // 8}q", value)
    return name, numbers if _dataspace(space) else numbers[0]


def _streams(file, address, rank):
    """The address and the size of each stream below this node of a B-tree."""
    level, count = struct.unpack_from("<5xBH", file, address)
    entry = struct.Struct(f"<I{12 + 8 * rank}xQ")
    for size, child in entry.iter_unpack(file[address + 24 : address + 24 + count * entry.size]):
        yield from _streams(file, child, rank) if level else [(child, size)]


def _decode(stored, item_size, used, count):
    planes, elements = zlib.decompress(stored[: -16 * item_size]), bytearray(used * item_size)
    for n in range(item_size):
        elements[n::item_size] = planes[n * count : n * count + used]
    bits = spec_chunks.bits_of(stored)
    spelled = spec_chunks.spell(
        bytes(elements), item_size, count, lambda _, at: spec_chunks.form_at(bits, at)
    )
    assert stored == spelled, "a stream outside the subset"
    return elements


def _read_chunks(file, node, layout, item_size):
    rank = len(node.shape)
    start, root, *node.chunk, last = struct.unpack(f"<3sQ{rank + 1}I", layout)
    assert (start, last) == (bytes([3, 2, rank + 1]), item_size)
    axis = max((n for n in range(rank) if node.chunk[n] != node.shape[n]), default=0)
    assert node.chunk[:axis] == [1] * axis
    assert 1 <= node.chunk[axis] <= node.shape[axis]
    streams, count = list(_streams(file, root, rank)), math.prod(node.chunk)
    end = root + spec_chunks.node_size(rank)
    start = end - len(spec_chunks.b_tree(end, node.shape, node.chunk, item_size, streams))
    assert file[start:end] == spec_chunks.b_tree(start, node.shape, node.chunk, item_size, streams)
    node.b_tree, node.address, decoded = range(start, end), streams[0][0], []
    at, corners = node.address, spec_chunks.corners(node.shape, node.chunk)
    for (address, size), corner in zip(streams, corners, strict=True):
        assert address == at
        assert count * item_size / 160 <= size <= 2 * count * item_size + 4096
        at += size + 16 * item_size
        node.stored.append(file[address:at])
        used = spec_chunks.count_at(corner, node.shape, node.chunk)
        decoded.append(_decode(node.stored[-1], item_size, used, count))
    node.data = b"".join(decoded)


def _node(file, messages, earlier):
    node, kinds = Node(), []
    while messages:
        kind, size, flags = struct.unpack_from("<BHB", messages)
        body, messages = messages[4 : 4 + size], messages[4 + size :]
        assert flags == 0
        kinds.append(kind)
        if kind == 0x01:
            node.shape = _dataspace(body)
        elif kind == 0x03:
            datatype, (item_size,) = body, struct.unpack_from("<I", body, 4)
        elif kind == 0x06:
            assert body[:5] == b"\1\x11\1" + struct.pack("<H", size - 13)
            child = node.links[body[5:-8].decode()] = earlier[struct.unpack("<Q", body[-8:])[0]]
            child.links_to_it += 1
        elif kind == 0x0B:
            assert body == spec_chunks.filters(item_size)
        elif kind == 0x08 and 0x0B in kinds:
            _read_chunks(file, node, body, item_size)
        elif kind == 0x08:
            start, node.address, length = struct.unpack("<2sQQ", body)
            assert (start, node.address == UNDEFINED) == (b"\3\1", length == 0)
            node.data = file[node.address : node.address + length]
        elif kind == 0x0C:
            node.attrs.update([_attribute(body)])
        elif kind == 0x16:
            node.counted = struct.unpack("<xI", body)[0]
        else:
            assert body == CONSTANT[kind]
    dataset = [0x01, 0x03, 0x05] + [0x0B] * bool(node.chunk) + [0x08]
    own = [0x02, 0x0A] + [0x06] * len(node.links) if node.data is None else dataset
    attributes = [0x15] * bool(node.attrs) + [0x0C] * len(node.attrs)
    assert kinds == own + attributes + [0x16] * (node.counted > 1)
    if node.data is not None:
        node.shape = node.attrs.get("shape", node.shape)
        if "dtype" in node.attrs:
            node.dtype = node.attrs["dtype"]
            assert datatype == _NAMED.get(node.dtype, _integer(1, False))
        else:
            node.dtype = "string" if datatype.startswith(STRING) else PLAIN_DTYPES[datatype]
    return node


def _check_order(group):
    names = [name for name in group.links if not name.startswith(".")]
    numbers = [str(i) for i in range(len(names))]
    default = numbers if set(names) == set(numbers) else sorted(names, key=str.encode)
    stated = group.links[".order"].data.decode().split("/") if ".order" in group.links else None
    assert stated == (None if names == default else names)


def _check_data(nodes, metadata, headers):
    table = nodes[-1].links[".checksums"]
    block, sums = table.attrs["block_size"], []
    used, limit = {True: 64, False: metadata}, {True: metadata, False: headers}
    for node in (node for node in nodes if node.data):
        in_data = "first_block" in node.attrs
        size = sum(map(len, node.stored)) or len(node.data)
        assert used[in_data] <= node.address <= limit[in_data] - size
        used[in_data] = node.address + size
        if in_data:
            assert node.address % (4096 if size >= 256 << 10 and not node.chunk else 64) == 0
            assert node.attrs["first_block"] == len(sums)
            sums += [crc32c(node.data[at : at + block]) for at in range(0, len(node.data), block)]
            sums += map(crc32c, node.stored)
    assert table.data == struct.pack(f"<{len(sums)}I", *sums), "a checksum fails"
    for node in (node for node in nodes if node.chunk):
        assert "compression" in features_of(nodes[-1])
        assert "first_block" in node.attrs
        assert math.prod(node.chunk) * len(node.data) <= block * math.prod(node.shape)
        assert used[False] <= node.b_tree.start < node.b_tree.stop <= headers
        used[False] = node.b_tree.stop


def features_of(root):
    return set(root.attrs.get("required_features", "").split())


def read(file, features=()):
    """Every node of these bytes, with the root last. The caller implements further `features`."""
    assert _checked(file[48:64]) == b"PORTCKPT\1\0\0\0"
    start, end, root = struct.unpack("<28sQQ", _checked(file[:48], lookup3))
    assert start == b"\x89HDF\r\n\x1a\n\2\x08\x08\0" + bytes(8) + b"\xff" * 8
    magic, metadata, headers, count, crc = struct.unpack("<8sQQQI", _checked(file[end:]))
    assert magic == b"PORTSEAL"
    assert crc32c(file[metadata:end]) == crc, "a checksum fails"
    by_address, at = {}, headers
    while at < end:
        start, size = struct.unpack_from("<6sI", file, at)
        assert start == b"OHDR\2\2"
        by_address[at] = _node(file, _checked(file[at : at + size + 14], lookup3)[10:], by_address)
        at += size + 14
    nodes = list(by_address.values())
    assert (len(nodes), nodes[-1]) == (count, by_address[root])
    assert features_of(nodes[-1]) <= {"compression", *features}
    assert all(node.links_to_it == node.counted for node in nodes[:-1])
    for node in nodes:
        _check_order(node)
    _check_data(nodes, metadata, headers)
    return nodes
