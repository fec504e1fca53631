"""Parses the items of the data files: a chunk of a tensor, or any other value.

A folder may have a million archives, nearly all of which are like an earlier one but for their
data. Such an archive is known by the bytes around its data, and is not parsed again.
"""

from __future__ import annotations

import copy
import ctypes
import json
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core import DTYPES
from ..._errors import naming
from ..._file import dtypes
from .. import blobs, safetensors_files, torch_files
from ..blobs import Blob, Part, Range, cut_short
from ..described import Tensor, View
from ..pickles.resolver import Resolver
from .files import DataFile
from .metadata import SavedTensor

_EDGE = 1024  # more than torch writes before the data of a plain tensor, or after it
_AT_ONCE = 4096
_CRC = struct.Struct("<I")
_MARK_SIZE = 4  # a member's data is followed by a mark, and then by its CRC
_SERIAL = ".data/serialization_id"  # a hash of the other members' CRCs
_ATOMS = frozenset({type(None), bool, int, float, str})


class _Window:
    """A source with the bytes of an item. Parsing seldom needs more than its `edges`."""

    def __init__(self, item: Blob, edges: bytes = b"") -> None:
        self._item, self._edges, self.size = item, edges, item.size

    def read_into(self, offset: int, into: memoryview) -> int:
        size = min(len(into), self.size - offset)
        left_out = self.size - len(self._edges)
        if self._edges and (not left_out or offset + size <= _EDGE):
            into[:size] = self._edges[offset : offset + size]
        elif self._edges and offset >= self.size - _EDGE:
            into[:size] = self._edges[offset - left_out :][:size]
        else:
            address = ctypes.addressof(ctypes.c_char.from_buffer(into))
            blobs.fetch([Range(self._item, offset, size, address)], True, None)
        return size


class _Frame(NamedTuple):
    """The archive of a plain tensor, without its data."""

    view: View
    head: bytes
    tail: bytes  # as `_blanked` gives it
    serial: slice  # of the tail

    @classmethod
    def of(cls, item: Blob, edges: bytes, value: Any, members: dict[str, Blob]) -> _Frame | None:
        if not (is_plain(value) and (data := value.values.blob).home is item.home):
            return None
        start, end = _within(item, data)
        if start > _EDGE or not _MARK_SIZE + _CRC.size <= item.size - end <= _EDGE:
            return None
        found = (_within(item, blob) for name, blob in members.items() if name.endswith(_SERIAL))
        serial = slice(*(max(0, at - end) for at in next(found, (0, 0))))
        tail, crc = _blanked(edges[end - item.size :], serial)
        return cls(value.values, edges[:start], tail, serial) if crc == (data.crc or 0) else None

    def fit(self, item: Blob, edges: bytes) -> Tensor | None:
        """The tensor of an item of the same size, if only its data differs."""
        view, head, tail, serial = self
        found, crc = _blanked(edges[-len(tail) :], serial)
        if found != tail or not edges.startswith(head):
            return None
        known = None if view.blob.crc is None else crc
        data = Blob(item.home, (item.offset or 0) + len(head), view.blob.size, known)
        return Tensor(View(data, *view[1:]))


def _within(item: Blob, member: Blob) -> tuple[int, int]:
    start = (member.offset or 0) - (item.offset or 0)
    return start, start + member.size


def _blanked(tail: bytes, serial: slice) -> tuple[bytes, int]:
    """The end of an archive with zeros for all that depends on the data, and the data's CRC."""
    crc, text = tail[_MARK_SIZE : _MARK_SIZE + _CRC.size], tail[serial]
    for varying in (text, crc, _CRC.pack(zlib.crc32(text))):
        tail = tail.replace(varying, bytes(len(varying)))
    return tail, _CRC.unpack(crc)[0]


def is_plain(value: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(value.values, View)):
        return False
    return not (value.class_name or value.attributes) and value.state is None


class Items:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._frames: dict[tuple[Any, ...], _Frame | None] = {}
        self._constants: dict[bytes, Any] = {}
        self._safetensors: dict[tuple[Any, int | None], dict[str, tuple[Tensor, Any]]] = {}

    def values(self, items: Sequence[Blob]) -> Iterator[Any]:
        """Those that are no tensors. A flat optimizer has the same few for each parameter."""
        for item, edges in zip(items, _edges(items), strict=True):
            if edges in self._constants:
                yield copy.copy(self._constants[edges])
                continue
            value, _ = self._parse(item, edges)
            atoms = value if type(value) in (tuple, list) else [value]
            if len(edges) == item.size and _ATOMS.issuperset(map(type, atoms)):
                self._constants[edges] = value
            yield value

    def chunks(self, wanted: Sequence[tuple[SavedTensor, int]]) -> Iterator[Any]:
        """What is stored for each tensor's chunk of that number."""
        items = [tensor.items[number] for tensor, number in wanted]
        for (tensor, number), item, edges in zip(wanted, items, _edges(items), strict=True):
            start, shape = tensor.tiling.boxes[number]
            frame = self._frames.get(key := (tensor.dtype, shape, item.size))
            if frame and (found := frame.fit(item, edges)):
                yield found
            elif tensor.dtype in DTYPES and item.size == math.prod(shape) * dtypes.item_size(
                key[0]
            ):
                yield self._in_safetensors(item, tensor.key, start)
            else:
                value, members = self._parse(item, edges)
                self._frames[key] = _Frame.of(item, edges, value, members) or frame
                yield value

    def _parse(self, item: Blob, edges: bytes) -> tuple[Any, dict[str, Blob]]:
        """An archive's value, and its members."""
        file: Any = item.home
        with naming(f"{file.name}, at byte {item.offset:,}"), blobs.malformed_as_damage():
            part = Part(_Window(item, edges))
            part.unzip()
            value = self._resolver.value(torch_files.read(part, self._resolver).tree)
            part.locate(part.members.values())
            for name, member in part.members.items():
                _move_to_file(member, item)
                file.members[f"{item.offset}/{name}"] = member
        return value, part.members

    def _in_safetensors(self, item: Blob, key: str, start: Sequence[int]) -> Tensor:
        """All of a file's chunks are then said to be where one safetensors file starts."""
        file: Any = item.home
        with naming(file.name), blobs.malformed_as_damage():
            if (file, item.offset) not in self._safetensors:
                rest = Blob(file, item.offset, file.size - item.offset)
                tree, metadata = safetensors_files.read(Part(_Window(rest)), self._resolver)
                found = json.loads(metadata["DCP_SHARDING_INFO"])
                tensors = {
                    name: (tree[name], each["saved_offsets"]) for name, each in found.items()
                }
                for tensor, _ in tensors.values():
                    _move_to_file(tensor.values.blob, rest)
                self._safetensors[file, item.offset] = tensors
            tensor, saved_start = self._safetensors[file, item.offset].get(key, (None, None))
            if tensor is None or saved_start != list(start):
                raise cut_short(f"it lacks the chunk of {key} at {list(start)}")
        return tensor


def _move_to_file(blob: Blob, item: Blob) -> None:
    """From the window on an item to its file, which the core reads without calling Python."""
    if blob.is_compressed or (blob.offset or 0) + blob.size > item.size:
        raise cut_short("a member is compressed, or lies outside its archive")
    assert isinstance(item.home, DataFile)
    blob.home, blob.member = item.home, None
    blob.offset = (item.offset or 0) + (blob.offset or 0)


def _edges(items: Sequence[Blob]) -> Iterator[bytes]:
    """The first and last bytes of each, joined. They are all of a small one."""
    room = np.empty((min(len(items), _AT_ONCE), 2 * _EDGE), np.uint8)
    for first in range(0, len(items), _AT_ONCE):
        some, wanted, address = items[first : first + _AT_ONCE], [], room.ctypes.data
        for item in some:
            if item.size <= 2 * _EDGE:
                wanted.append(Range(item, 0, item.size, address))
            else:
                wanted.append(Range(item, 0, _EDGE, address))
                wanted.append(Range(item, item.size - _EDGE, _EDGE, address + _EDGE))
            address += 2 * _EDGE
        blobs.fetch(wanted, True, None)
        yield from (row.tobytes()[: item.size] for item, row in zip(some, room, strict=False))
