"""The vectors of spec/compression.md that are single files, made from the specification alone."""

import dataclasses
import hashlib
import math
import struct
import zlib

from spec.spec_chunks import END_OF_BLOCK, bits_of, bytes_of, spell
from spec.spec_writer import Dataset, compressed, floats, integer, write

FEATURE = {"required_features": "compression"}
# A code with every length from 1 to 11.
STEEP = {**{byte: byte + 1 for byte in range(11)}, END_OF_BLOCK: 11}


def noise(dtype, shape, mask=255, **attrs):
    node = Dataset(dtype, shape, b"", attrs)
    data = hashlib.shake_128(dtype.encode()).digest(math.prod(shape) * node.item_size)
    return dataclasses.replace(node, data=bytes(byte & mask for byte in data))


def even_code(plane, _=None):
    symbols = [*sorted(set(plane)), END_OF_BLOCK]
    width = (len(symbols) - 1).bit_length()
    return {each: width - (n < 2**width - len(symbols)) for n, each in enumerate(symbols)}


def fitting(plane, _=None):
    """Each form for the planes that it suits."""
    kinds = len(set(plane))
    return "run" if kinds == 1 else even_code(plane) if kinds <= 8 else "stored"


def compressed_planes():
    """The last chunks of `mixed` and `steep` are padded, and that of `steep` has an empty lane."""
    runs = b"".join(bytes([byte]) * 530 for byte in (0, 143, 144)) + b"\xff" * 270
    steep = bytes(n * n % 23 % 11 for n in range(1003))
    links = {
        "mixed": compressed(floats(*range(300)), (130,), fitting),
        "one_symbol": compressed(Dataset("bool", (9,), b"\1" * 9), (9,), even_code),
        "plain": floats(1, 2),
        "runs": compressed(Dataset("uint8", (len(runs),), runs), (530,), fitting),
        "steep": compressed(Dataset("int8", (1003,), steep), (1000,), lambda *_: STEEP),
        "step": integer(3),
    }
    return write(links, FEATURE, block=1024)


def compressed_shapes():
    """Chunks of whole rows, of parts of a row, and of rows along an inner axis."""
    links = {
        "inner_rows": compressed(noise("float64", (2, 5, 3), 63), (1, 2, 3)),
        "long_rows": compressed(noise("uint16", (2, 70), 7), (1, 24), fitting),
        "rows": compressed(noise("int32", (7, 5), type="ndarray"), (3, 5)),
    }
    return write(links, FEATURE)


def compressed_levels():
    """Its 67 chunks need a B-tree of two levels."""
    return write({"w": compressed(noise("int16", (200,)), (3,))}, FEATURE)


def compressed_complex():
    """Sixteen planes, each with a code of its own or a run."""
    return write({"w": compressed(noise("complex128", (5,), 1), (4,), fitting)}, FEATURE)


VALID = compressed_planes, compressed_shapes, compressed_levels, compressed_complex

_BYTES = Dataset("uint8", (40,), bytes(n % 3 for n in range(40)))
_SOUND = compressed(_BYTES, (40,), even_code)
_STREAM_OF_ZLIB = bytes.fromhex(
    "78016360646220060100"
)  # of those bytes, at level 1, up to Adler-32


def _holding(node=_SOUND, **changes):
    return write({"w": dataclasses.replace(node, **changes)}, FEATURE)


def _huge(chunks):
    """It claims this many chunks of 16 MiB, and has 64 small ones."""
    node = Dataset("uint8", (chunks << 24,), b"\0", chunk=(1 << 24,))
    node.stored = [spell(b"\0", 1, 1, fitting)] * 64
    return write({"w": node}, FEATURE, table={"shape": (128,), "data": bytes(512)}, block=1 << 24)


def _invalid():
    cube, size = noise("uint8", (4, 4, 4)), struct.pack("<I", len(_SOUND.stored[0]) - 16)
    words = Dataset("string", (4,), b"abcd")
    pair = compressed(_BYTES, (20,))
    second = struct.pack("<Q", 64 + len(pair.stored[0]))
    wide = compressed(floats(1, 2), (2,))
    return {
        "b-tree-filter-mask": ("index of chunks", _holding(patch=(size + b"\0", size + b"\1"))),
        "b-tree-gap": ("index of chunks", _holding(pair, patch=(second, struct.pack("<Q", 65)))),
        "b-tree-sibling": ("index of chunks", _holding(patch=(b"\xff" * 8, bytes(8)))),
        "chunk-checksum-missing": (
            "wrong number of checksums",
            write({"w": _SOUND}, FEATURE, table={"shape": (1,), "data": bytes(4)}),
        ),
        "chunk-empty": ("chunks that are empty", _holding(patch=(b"(\0\0\0\1", b"\0\0\0\0\1"))),
        "chunk-not-consecutive": ("not consecutive", _holding(compressed(cube, (2, 2, 4)))),
        "chunk-over-block": ("than a block", _holding(compressed(floats(*range(17)), (17,)))),
        "chunk-over-dataset": ("exceed their dataset", _holding(compressed(_BYTES, (41,)))),
        "chunks-inline": ("chunks without checksums", _holding(inline=True)),
        "chunks-misaligned": (
            "not aligned",
            write({"w": dataclasses.replace(_SOUND, place=(65,)), "x": floats(1)}, FEATURE),
        ),
        "chunks-of-strings": ("cannot have chunks", _holding(compressed(words, (4,)))),
        "chunks-of-32-dimensions": (
            "cannot have chunks",
            _holding(compressed(noise("uint8", (1,) * 32), (1,) * 32)),
        ),
        "chunks-overlap": (
            "overlaps another",
            write({"v": floats(1), "w": dataclasses.replace(_SOUND, place=(64,))}, FEATURE),
        ),
        "chunks-without-feature": ("without the feature", write({"w": _SOUND})),
        "expands-hugely": ("claims to expand", _huge(64)),
        "expands-past-its-b-tree": ("runs past its end", _huge(1 << 20)),
        "filter-other": (
            "filters other than",
            _holding(patch=(b"\2\2\2\0\1\0", b"\2\2\3\0\1\0")),
        ),
        "shuffle-other-size": (
            "elements of another size",
            _holding(wide, patch=(b"\1\0\1\0\4\0", b"\1\0\1\0\2\0")),
        ),
        "stream-too-large": ("larger than any can be", _holding(stored=[bytes(4177 + 16)])),
    }


def _damaged():
    """All but the first have sound checksums of their chunks. zlib takes some of the streams."""
    stream, lanes = _SOUND.stored[0][:-16], _SOUND.stored[0][-16:]
    first, second, *others = struct.unpack("<4I", lanes)
    [short] = compressed(Dataset("uint8", (39,), _BYTES.data[:39]), (39,)).stored
    bits = bits_of(compressed(_BYTES, (40,)).stored[0])
    flipped = bytearray(_holding())
    flipped[64 + len(stream) - 1] ^= 1
    padded = compressed(Dataset("uint8", (3,), b"\7\7\7"), (2,), fitting)

    def coded(*lengths):
        code = dict(zip([END_OF_BLOCK, *range(len(lengths) - 1)], lengths, strict=True))
        return _holding(compressed(_BYTES, (40,), lambda *_: code))

    return {
        "flip-in-chunk": bytes(flipped),
        "chunk-of-other-values": _holding(data=bytes(40)),
        "code-incomplete": coded(3, 2, 2, 2),
        "code-oversubscribed": coded(2, 1, 2, 2),
        "code-too-long": coded(12, *range(1, 13)),
        "code-without-end": coded(0, 1, 2, 2),
        "lanes-wrong": _holding(
            stored=[stream + struct.pack("<4I", first + 2, second - 2, *others)]
        ),
        "padding-not-zero": _holding(padded, stored=[padded.stored[0]] * 2),
        "stream-cut": _holding(stored=[stream[:-5] + lanes]),
        "stream-of-zlib": _holding(
            stored=[_STREAM_OF_ZLIB + struct.pack(">I", zlib.adler32(_BYTES.data)) + bytes(16)]
        ),
        "stream-spare-bit": _holding(stored=[bytes_of(bits[:19] + "1" + bits[20:])]),
        "stream-spare-byte": _holding(stored=[stream + b"\0" + lanes]),
        "stream-too-short": _holding(stored=[short]),
    }


def refused():
    """Each has its verdict, words of portackpt's message, and its bytes."""
    invalid = {name: ("invalid", *row) for name, row in _invalid().items()}
    return invalid | {name: ("damaged", "w fails", file) for name, file in _damaged().items()}
