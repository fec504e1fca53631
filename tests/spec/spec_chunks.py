"""Spells chunks and their B-tree, from spec/compression.md and hdf5-subset.md alone.

Bits are a text of 0 and 1, in the order of the stream. A plane's form is "stored", "run", or the
lengths of a code, by symbol.
"""

import itertools
import math
import struct
import zlib

UNDEFINED = 2**64 - 1
END_OF_BLOCK = 256


def field(number, width):
    return f"{number:0{width}b}"[::-1]


_BITS = [field(byte, 8) for byte in range(256)]
_STORED, _FIXED = "0" + field(0, 2), "0" + field(1, 2)
_CODED = "0" + field(2, 2) + field(0, 5) + field(1, 5) + field(15, 4)
_CODED += field(0, 3) * 3 + field(4, 3) * 16


def bits_of(data):
    return "".join(map(_BITS.__getitem__, data))


def bytes_of(bits):
    return int(bits[::-1], 2).to_bytes((len(bits) + 7) // 8, "little")


def _stored(plane, position):
    bits = ""
    for at in range(0, len(plane), 65535):
        part = plane[at : at + 65535]
        bits += _STORED + "0" * (-(position + len(bits) + 3) % 8)
        bits += bits_of(struct.pack("<2H", len(part), len(part) ^ 0xFFFF) + part)
    return bits


def _run(byte, size):
    literal = f"{0x30 + byte:08b}" if byte < 144 else f"{0x100 + byte:09b}"
    longest, left = divmod(size - 1, 258)
    bits = _FIXED + literal + ("11000101" + "00000") * longest
    while left >= 3:
        length = min(left, 10)
        bits += f"{length - 2:07b}" + "00000"
        left -= length
    return bits + literal * left + "0000000"


def _coded(plane, lengths):
    codes, code, width = {}, 0, 0
    for length, symbol in sorted((length, symbol) for symbol, length in lengths.items() if length):
        code, width = code << length - width, length
        codes[symbol], code = f"{code:0{length}b}", code + 1
    bounds = [lane * len(plane) // 4 for lane in range(5)]
    lanes = ["".join(map(codes.__getitem__, plane[a:b])) for a, b in itertools.pairwise(bounds)]
    table = "".join(f"{lengths.get(symbol, 0):04b}" for symbol in range(257)) + "0001" * 2
    return _CODED + table + "".join(lanes) + codes.get(END_OF_BLOCK, ""), map(len, lanes)


def form_at(bits, position):
    """Of the plane that starts there in a sound stream."""
    if form := {_STORED: "stored", _FIXED: "run"}.get(bits[position : position + 3]):
        return form
    assert bits.startswith(_CODED, position), "a stream outside the subset"
    table = bits[position + len(_CODED) : position + len(_CODED) + 4 * 257]
    lengths = {symbol: int(table[4 * symbol : 4 * symbol + 4], 2) for symbol in range(257)}
    assert sum(2 ** (11 - length) for length in lengths.values() if length) == 2**11
    assert max(lengths.values()) <= 11
    return lengths


def spell(elements, item_size, count, form_of):
    """A stored chunk with room for `count` elements. `form_of` gets a plane and its position."""
    bits, table, shuffled = bits_of(b"\x78\x01"), b"", b""
    padding = count - len(elements) // item_size
    for plane in (elements[n::item_size] for n in range(item_size)):
        form, lanes = form_of(plane, len(bits)), (0, 0, 0, 0)
        if form == "stored":
            more = _stored(plane, len(bits))
        elif form == "run":
            more = _run(plane[0], len(plane))
        else:
            more, lanes = _coded(plane, form)
        bits += more + (_run(0, padding) if padding else "")
        table += struct.pack("<4I", *lanes)
        shuffled += plane + bytes(padding)
    last = "1" + field(1, 2) + "0000000"
    return bytes_of(bits + last) + struct.pack(">I", zlib.adler32(shuffled)) + table


def corners(shape, chunk):
    return itertools.product(*map(range, itertools.repeat(0), shape, chunk))


def count_at(corner, shape, chunk):
    """The elements of the chunk that lie within the dataset."""
    return math.prod(map(min, chunk, (n - at for n, at in zip(shape, corner, strict=True))))


def node_size(rank):
    return 24 + 64 * 8 + 65 * (16 + 8 * rank)


def b_tree(address, shape, chunk, item_size, streams):
    """Its bytes, given the address and the size of each stream. The root is its last node."""
    key, size = struct.Struct(f"<I4x{len(shape) + 1}Q"), node_size(len(shape))
    children = []
    for (at, length), corner in zip(streams, corners(shape, chunk), strict=False):
        children.append((key.pack(length, *corner, 0), at))
    last_key = key.pack(0, *map(sum, zip(corner, chunk, strict=True)), item_size)
    tree, level = b"", 0
    while not tree or len(children) > 1:
        parents = []
        for first in range(0, len(children), 64):
            own, later = children[first : first + 64], children[first + 64 : first + 65]
            here = address + len(tree)
            siblings = here - size if first else UNDEFINED, here + size if later else UNDEFINED
            node = struct.pack("<5sBH2Q", b"TREE\1", level, len(own), *siblings)
            node += b"".join(each + struct.pack("<Q", at) for each, at in own)
            tree += (node + (later[0][0] if later else last_key)).ljust(size, b"\0")
            parents.append((own[0][0], here))
        children, level = parents, level + 1
    return tree


def filters(item_size):
    """The body of the filter pipeline message."""
    return struct.pack("<2B3HI3HI", 2, 2, 2, 1, 1, item_size, 1, 1, 1, 1)
