"""Files to refuse. Each has its verdict, and the words by which portackpt gives the reason."""

import struct
import zipfile

from spec.spec_writer import Dataset, Group, floats, head, integer, message, seal, text, write
from support import hostile


def _sound(**options):
    return write({"step": integer(3), "w": floats(*range(20))}, **options)


def _flipped(offset):
    file = bytearray(_sound())
    file[offset] ^= 4
    return bytes(file)


def _ends(file):
    return struct.unpack_from("<QQ", file, 28)


def _chain(levels, names):
    links = {}
    for _ in range(levels):
        links = dict.fromkeys(names, Group(links))
    return write(links)


def _cycle():
    _, root = _ends(write({"a": Group({"up": 0})}))
    return write({"a": Group({"up": root})})


def _holding(node):
    return write({"x": node})


def _numbered(count):
    return {f"a{i}": i for i in range(count)}


def _ordered(order):
    return write({"b": integer(1), "a": integer(2), **order})


def not_checkpoints():
    sound = _sound()
    return {
        "empty": ("other", "an empty file", b""),
        "zip": ("other", "zip archive", hostile.zipped({zipfile.ZipInfo("notes"): ""})),
        "no-mark": ("unsealed", "no portackpt seal", sound[:48] + bytes(16) + sound[64:-40]),
        "no-seal": ("unsealed", "lost its seal", sound[:-40]),
        "user-block": ("unsealed", "user block", bytes(512) + sound[:-40]),
    }


def damaged():
    sound = _sound()
    files = {
        "cut-in-head": ("cut short", sound[:20]),
        "cut-in-data": ("cut short", sound[:100]),
        "cut-in-seal": ("cut short", sound[:-1]),
        "byte-too-many": ("too many", sound + b"\n"),
        "flip-in-superblock": ("header fails", _flipped(30)),
        "flip-in-mark": ("header fails", _flipped(57)),
        "flip-in-first-block": ("data of w fails", _flipped(64)),
        "flip-in-last-block": ("data of w fails", _flipped(143)),
        "flip-in-inline-value": ("metadata fails", _flipped(144)),
        "flip-in-header": ("metadata fails", _flipped(-60)),
        "flip-in-seal": ("seal fails", _flipped(-20)),
        "terabyte-file": ("cut short", head(2**40, _ends(sound)[1]) + sound[64:]),
    }
    return {name: ("damaged", *rest) for name, rest in files.items()}


def unsupported():
    sound = _sound()
    files = {
        "later-version": ("version 4000000000", head(*_ends(sound), 4 * 10**9) + sound[64:]),
        "unknown-second-feature": (
            "lacks: x-unknown;",
            _sound(attrs={"required_features": "base x-unknown"}),
        ),
        "unknown-feature": ("x-unknown", _sound(attrs={"required_features": "x-unknown"})),
    }
    return {name: ("unsupported", *rest) for name, rest in files.items()}


def invalid():
    sound, one = _sound(), integer(1)
    end, _ = _ends(sound)
    terabyte = Dataset("uint8", (2**40,), b"1", place=(64, 2**40))
    soft_link = message(0x06, b"\1\x08\1\1a\1\0b")
    metadata, headers, count, crc = struct.unpack_from("<8xQQQI", sound, end)
    files = {
        "seal-out-of-order": ("out of order", sound[:end] + seal(headers, metadata, count, crc)),
        "root-not-last": ("not the last", head(end, headers) + sound[64:]),
        "nodes-miscounted": ("more nodes", _sound(count=2)),
        "cycle": ("cycle", _cycle()),
        "link-into-data": ("earlier node", write({"w": floats(1), "x": 64})),
        "unlinked-node": ("no group links", _sound(unlinked=[Group()])),
        "soft-link": ("hard link", _sound(more=soft_link)),
        "external-storage": ("type 7", _holding(floats(1, more=message(0x07, bytes(8))))),
        "filter": ("runs past its end", _holding(floats(1, more=message(0x0B, b"\2\0")))),
        "continuation": ("type 16", _sound(more=message(0x10, bytes(16)))),
        "message-too-long": ("to spare", _sound(more=message(0x16, b"\0\1\0\0\0\0"))),
        "terabyte-tensor": ("exceeds", _holding(terabyte)),
        "overlap": ("overlaps", write({"a": floats(1), "b": floats(2, place=(64, 4))})),
        "misaligned": ("aligned", write({"a": floats(1, place=(68, 4)), "b": floats(2)})),
        "size-against-shape": ("contradicts", _holding(Dataset("int16", (3,), b"1234"))),
        "dtype-against-datatype": ("contradicts", _holding(floats(1, attrs={"dtype": "bits8"}))),
        "dtype-not-text": ("wrong kind", _holding(floats(1, attrs={"dtype": 8}))),
        "needless-shape": ("would do", _holding(floats(1, 2, attrs={"shape": (2, 1)}))),
        "nul-in-attribute": ("not UTF-8", _holding(floats(1, attrs={"device": "cpu\0x"}))),
        "name-with-slash": ("name that is not", write({"a/b": one})),
        "name-not-utf8": ("name that is not", write({"\udcff": one})),
        "name-repeated": ("one name", write([("a", one), ("a", one)])),
        "order-missing": (".order", _ordered({})),
        "order-wrong": (".order", _ordered({".order": text("a/b")})),
        "order-not-text": (
            ".order",
            _ordered({".order": Dataset("uint8", (3,), b"b/a", {}, True)}),
        ),
        "checksums-missing": ("number of checksums", _sound(table={"shape": (0,), "data": b""})),
        "checksums-in-rows": ("table of checksums", _sound(table={"shape": (1, 2)})),
        "block-size": ("table of checksums", _sound(table={"attrs": {"block_size": 100}})),
        "first-block": ("out of order", _holding(floats(1, attrs={"first_block": 1}))),
    }
    return {name: ("invalid", *rest) for name, rest in files.items()}


def past_limits():
    files = {
        "too-deep": ("levels of nesting", _chain(251, "a")),
        "too-many-nodes": ("nodes", _sound(count=2**24 + 1)),
        "name-too-long": ("bytes in a name", write({"a" * 4097: integer(1)})),
        "path-too-long": ("bytes in one path", _chain(16, ["a" * 4096])),
        "too-many-dimensions": ("dimensions", _holding(floats(1, attrs={"shape": (1,) * 65}))),
        "dataset-too-large": ("elements", _holding(Dataset("uint8", (0, 2**56 + 1), b""))),
        "too-many-attributes": ("attributes", _holding(Group({}, _numbered(65)))),
        "attribute-too-large": ("one attribute", _holding(Group({}, {"a": "a" * 64_000}))),
        "too-many-paths": ("paths, counting", _chain(60, "abc")),
        "paths-too-long": ("bytes in all paths", _chain(15, ["a" * 100, "b" * 100])),
    }
    return {name: ("limit", *rest) for name, rest in files.items()}


def all_files():
    return not_checkpoints() | damaged() | unsupported() | invalid() | past_limits()
