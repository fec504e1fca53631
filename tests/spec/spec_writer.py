"""A writer made from spec/ alone. It checks nothing, so it also makes invalid files."""

import dataclasses
import math
import struct

from spec.spec_reader import UNDEFINED, crc32c, lookup3

from spec import spec_chunks, spec_reader

DATATYPES = {name: datatype for datatype, name in spec_reader.PLAIN_DTYPES.items()}
BLOCK_SIZE = 64


@dataclasses.dataclass(eq=False)
class Group:
    links: object = ()  # a dict or pairs, of a name and a node or an address
    attrs: dict = dataclasses.field(default_factory=dict)
    more: bytes = b""  # further header messages

    def pairs(self):
        return list(self.links.items() if isinstance(self.links, dict) else self.links)


@dataclasses.dataclass(eq=False)
class Dataset:
    dtype: str
    shape: tuple
    data: bytes
    attrs: dict = dataclasses.field(default_factory=dict)
    inline: bool = False
    more: bytes = b""
    place: tuple = ()  # the address and size to claim, instead of the true ones
    chunk: tuple = ()  # the shape of a chunk, if it is compressed
    stored: list = ()  # and then the bytes of each
    patch: tuple = (b"", b"")  # bytes of its B-tree or its messages, and what replaces them

    @property
    def item_size(self):
        return struct.unpack_from("<I", DATATYPES.get(self.dtype) or _string_type(1), 4)[0]


def text(value, kind="str", width=0):
    raw = value.encode().ljust(max(width, 1), b"\0")
    return Dataset("string", (), raw, {"type": kind}, inline=True)


def integer(value, inline=True):
    return Dataset("int64", (), struct.pack("<q", value), {"type": "int"}, inline)


def floats(*values, **options):
    return Dataset("float32", (len(values),), struct.pack(f"<{len(values)}f", *values), **options)


def compressed(node, chunk, form_of=lambda *_: "stored", **changes):
    stored, at = [], 0
    for corner in spec_chunks.corners(node.shape, chunk):
        end = at + spec_chunks.count_at(corner, node.shape, chunk) * node.item_size
        elements, at = node.data[at:end], end
        stored.append(spec_chunks.spell(elements, node.item_size, math.prod(chunk), form_of))
    return dataclasses.replace(node, **{"chunk": chunk, "stored": stored, **changes})


def message(kind, body):
    return struct.pack("<BHx", kind, len(body)) + body


def _summed(data, checksum=crc32c):
    return data + struct.pack("<I", checksum(data))


def _dataspace(shape):
    return struct.pack(f"<BBxB{len(shape)}Q", 2, len(shape), min(len(shape), 1), *shape)


def _string_type(size):
    return spec_reader.STRING + struct.pack("<I", size)


def _attribute(name, value):
    datatype, shape = DATATYPES["int64"], (len(value),) if isinstance(value, tuple) else ()
    if isinstance(value, str):
        raw = value.encode() or b"\0"
        datatype = _string_type(len(raw))
    else:
        raw = struct.pack(f"<{math.prod(shape)}q", *(value if shape else [value]))
    parts = name.encode() + b"\0", datatype, _dataspace(shape)
    return message(0x0C, struct.pack("<Bx3HB", 3, *map(len, parts), 1) + b"".join(parts) + raw)


def _constant(kind):
    return message(kind, spec_reader.CONSTANT[kind])


def _link(name, address):
    raw = name.encode("utf-8", "surrogateescape")
    return message(0x06, struct.pack(f"<3sH{len(raw)}sQ", b"\1\x11\1", len(raw), raw, address))


def _layout(node, address):
    if not node.chunk:
        place = node.place or (address if node.data else UNDEFINED, len(node.data))
        return message(0x08, struct.pack("<2sQQ", b"\3\1", *place))
    sizes = (*node.chunk, node.item_size)
    body = struct.pack(f"<2sBQ{len(sizes)}I", b"\3\2", len(sizes), address, *sizes)
    return message(0x0B, spec_chunks.filters(node.item_size)) + message(0x08, body)


def _b_tree(node, data, address):
    streams = []
    for chunk in node.stored:
        streams.append((data, len(chunk) - 16 * node.item_size))
        data += len(chunk)
    tree = spec_chunks.b_tree(address, node.shape, node.chunk, node.item_size, streams)
    return tree.replace(*node.patch, 1)


def _dataset(node, address):
    width = len(node.data) // max(math.prod(node.shape), 1)
    return [
        message(0x01, _dataspace(node.shape)),
        message(0x03, DATATYPES.get(node.dtype) or _string_type(width)),
        _constant(0x05),
        _layout(node, address).replace(*node.patch, 1),
    ]


def _count_links(node, counts):
    """Fills `counts` with children before their parents."""
    if node not in counts:
        for _, child in node.pairs() if isinstance(node, Group) else ():
            if not isinstance(child, int):
                _count_links(child, counts)
    counts[node] = counts.get(node, 0) + 1


def header(messages):
    return _summed(b"OHDR\2\2" + struct.pack("<I", len(messages)) + messages, lookup3)


def head(end, root, version=1):
    start = b"\x89HDF\r\n\x1a\n\2\x08\x08\0" + struct.pack("<4Q", 0, UNDEFINED, end, root)
    return _summed(start, lookup3) + _summed(b"PORTCKPT" + struct.pack("<I", version))


def seal(metadata, headers, count, crc):
    return _summed(struct.pack("<8sQQQI", b"PORTSEAL", metadata, headers, count, crc))


def write(links, attrs=(), *, more=b"", table=None, count=None, unlinked=(), block=BLOCK_SIZE):
    """The file whose root has these links. `table` changes fields of `.checksums`."""
    checksums = Dataset("uint32", (), b"", {"block_size": block}, inline=True)
    root = Group(
        [*Group(links).pairs(), (".checksums", checksums)],
        {"format": "portackpt", "format_version": 1, **dict(attrs)},
        more,
    )
    counts = dict.fromkeys(unlinked, 0)
    _count_links(root, counts)
    datasets = [node for node in counts if isinstance(node, Dataset)]
    file, places, first_blocks = bytearray(64), {}, {}
    for node in (node for node in datasets if not node.inline and node.data):
        file += bytes(-len(file) % 64)
        places[node], first_blocks[node] = len(file), {"first_block": len(checksums.data) // 4}
        file += b"".join(node.stored) or node.data
        blocks = [node.data[at : at + block] for at in range(0, len(node.data), block)]
        for summed in (*blocks, *node.stored):
            checksums.data += struct.pack("<I", crc32c(summed))
    vars(checksums).update({"shape": (len(checksums.data) // 4,), **(table or {})})
    metadata = len(file)
    for node in (node for node in datasets if node not in places):
        places[node] = len(file)
        file += node.data
    for node in (node for node in datasets if node.chunk):
        file += _b_tree(node, node.place[0] if node.place else places[node], len(file))
        places[node] = len(file) - spec_chunks.node_size(len(node.shape))

    headers, addresses = len(file), {}
    for node, references in counts.items():
        if isinstance(node, Dataset):
            messages = _dataset(node, places[node])
        else:
            messages = [_constant(0x02), _constant(0x0A)]
            messages += [_link(name, addresses.get(child, child)) for name, child in node.pairs()]
        if attributes := {**first_blocks.get(node, {}), **node.attrs}:
            messages += [_constant(0x15), *(_attribute(*item) for item in attributes.items())]
        if references > 1:
            messages.append(message(0x16, struct.pack("<xI", references)))
        addresses[node] = len(file)
        file += header(b"".join(messages) + node.more)
    file[:64] = head(len(file), addresses[root])
    return bytes(file) + seal(metadata, headers, count or len(counts), crc32c(file[metadata:]))
