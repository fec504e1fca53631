"""Runs of bytes in a file, a zip archive or memory: fetching them, and summing their CRC-32."""

from __future__ import annotations

import contextlib
import ctypes
import io
import itertools
import math
import threading
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from .. import _core
from .._errors import CorruptError, Error, LimitError, UnsupportedError
from .._file import pools, streaming
from .._storage import archives, streams
from .._storage.progress import Advance
from . import signatures

# Parsing takes far more time and memory for a byte than copying does, so less may be inflated.
FREE_PARSED, PARSED_FOR_A_BYTE = 1 << 18, 32
UNPACK_IT = (
    "if you trust the file, unpack it first (and if it is a zip archive, zip it again without "
    "compression)"
)

_BUFFER = 128 << 10
_SUMMED_AT_ONCE = 4 << 20
_CHECKED_AT_ONCE = 32 << 20
_SEARCHED = 32 << 20  # a download that was cut short must not be read whole to say so
_BRIEF, _REQUESTS_AT_ONCE = 16 << 20, 16


@contextlib.contextmanager
def malformed_as_damage() -> Iterator[None]:
    """Any value of a file can be of any type, so parsing it can raise almost any error."""
    try:
        yield
    except (Error, OSError, RecursionError, MemoryError, ImportError):
        raise
    except Exception as error:
        # An argument may be a value of the file's, which could take for ever to print.
        said = "".join(f": {each[:200]}" for each in error.args[:1] if isinstance(each, str))
        raise cut_short(type(error).__name__ + said) from error


def cut_short(what: str) -> CorruptError:
    return CorruptError(
        f"the file is damaged or cut short ({what})",
        "finish the copy or download, or use another copy",
    )


def expands_too_far() -> LimitError:
    return LimitError("the file expands to far more than its size", UNPACK_IT)


class _Stream(io.RawIOBase):
    def __init__(self, ranges: _core.Ranges) -> None:
        self._ranges, self._position = ranges, 0
        self.allowance = math.inf  # how many more bytes may be read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._ranges.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._ranges.size - self._position))
        self.allowance -= size
        if self.allowance < 0:
            raise expands_too_far()
        if size:
            address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            self._ranges.read([(self._position, size, address)], True, None)
        self._position += size
        return size


class _Buffered(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        """BufferedReader allocates `size` bytes first, and a file may declare any size."""
        raw: Any = self.raw
        return super().read(size and min(size, raw._ranges.size))


class Part:
    """One of the files that are read together.

    One that was unpacked from another has that file's size as `packed_size`, which sets its limits.
    """

    is_remote = False  # it is known to be at a URL that takes several requests at once
    _packed_size = 0

    def __init__(
        self,
        source: bytes | streams.Source,
        name: str = "",
        location: str = "",
        *,
        packed_size: int = 0,
    ) -> None:
        self.name, self.location = name, location  # of a shard, or a file in a folder
        self.ranges = _core.Ranges(source)
        self.size = self.ranges.size
        self.is_sequential = streams.is_sequential(source)
        self._packed_size = packed_size
        self._raw = _Stream(self.ranges)
        buffer = io.DEFAULT_BUFFER_SIZE if packed_size else _BUFFER
        self.stream: IO[bytes] = _Buffered(self._raw, buffer)
        self.members: dict[str, Blob] = {}  # if it is a zip archive
        self._lock = threading.Lock()
        self._inflating: tuple[Blob, IO[bytes], int] | None = None

    @property
    def was_packed(self) -> bool:
        return bool(self._packed_size)

    @property
    def packed_size(self) -> int:
        return self._packed_size or self.size

    def close(self) -> None:
        """Its members and a pickle's calls are in cycles, which would keep the file open."""
        vars(self).clear()

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Limits how much of an unpacked file may be read through `stream`."""
        if self.size > (limit := FREE_PARSED + PARSED_FOR_A_BYTE * self.packed_size):
            self._raw.allowance = limit
        yield
        self._raw.allowance = math.inf

    def refuse_another_at(self, end: int) -> None:
        """A program can save several times to one open file, and its library reads only one."""
        if end < self.size:
            [rest] = self.read_at([end], min(self.size - end, signatures.HEAD_SIZE))
            if signatures.of(rest):
                raise self._several_files(end)

    def _several_files(self, second: int) -> UnsupportedError:
        first = (
            "unpack it, "
            if self.was_packed
            else "if it is a .distcp file, pass its folder; or else "
        )
        return UnsupportedError(
            f"this file holds several files, one after another, and one starts at byte {second}",
            f"{first}split it at that byte, and open each part",
        )

    def head(self, size: int) -> bytes:
        """Its first bytes. The stream is left at the start."""
        self.stream.seek(0)
        head = self.stream.read(size)
        self.stream.seek(0)
        return head

    def read_at(self, offsets: Sequence[int], size: int) -> list[bytes]:
        """A few bytes at each offset, fetched in parallel."""
        room = np.empty((len(offsets), size), np.uint8)
        addresses = itertools.count(room.ctypes.data, size)
        self.ranges.read(list(zip(offsets, itertools.repeat(size), addresses)), True, None)
        return [row.tobytes() for row in room]

    def unzip(self) -> None:
        if self.members:
            return
        with archives.reading():
            try:
                self._archive = zipfile.ZipFile(self.stream)
            except zipfile.BadZipFile:
                if end := self._end_of_first_archive():
                    raise self._several_files(end) from None
                raise
            archives.check_directory(self._archive, self.size)
            start, end = archives.extent(self._archive, self.stream)
        if start:
            raise self._several_files(start)
        self.refuse_another_at(end)
        members = [each for each in self._archive.infolist() if archives.is_content(each)]
        has_sums = any(member.CRC for member in members)  # torch can be told not to compute them
        for member in members:
            crc = member.CRC if has_sums else None
            self.members[member.filename] = Blob(self, None, member.file_size, crc, member)
            del member.CRC  # or zipfile would check it, whatever `verify` says
            self.is_sequential |= self.members[member.filename].is_compressed

    def _end_of_first_archive(self) -> int:
        """0 if none is found. zipfile looks for the end only in a file's last 64 KiB."""
        start = max(0, self.size - _SEARCHED)
        end = archives.end_within(self.read_at([start], self.size - start)[0], start)
        return end if end < self.size else 0

    def locate(self, blobs: Iterable[Blob]) -> None:
        """Where a member's bytes start is known only to its own header."""
        members = {blob: blob.member for blob in blobs if blob.offset is None and blob.member}
        if not members:
            return
        starts = [member.header_offset for member in members.values()]
        headers = self.read_at(starts, archives.LOCAL_HEADER.size)
        for (blob, member), header in zip(members.items(), headers, strict=True):
            with archives.reading():
                blob.offset = archives.data_offset(member, header)

    def inflate(self, request: Range) -> None:
        """A request that goes on from the one before does not start the member again."""
        blob, start, size, address = request
        with self._lock, archives.reading():
            last, self._inflating = self._inflating, None
            if last is None or last[0] is not blob or last[2] > start:
                last = blob, self._archive.open(blob.member or ""), 0
            _, file, position = last
            deque(streaming.read_pieces(file, start - position), 0)
            for piece in streaming.read_pieces(file, size):
                ctypes.memmove(address, piece, len(piece))
                address += len(piece)
            self._inflating = blob, file, start + size


class Blob:
    """`home` is a file, or an array of the bytes. `offset` is None until a member is located."""

    __slots__ = ("crc", "home", "is_sound", "member", "offset", "size")

    def __init__(
        self,
        home: Part | np.ndarray[Any, Any],
        offset: int | None,
        size: int,
        crc: int | None = None,
        member: zipfile.ZipInfo | None = None,
    ) -> None:
        self.home, self.offset, self.size, self.crc, self.member = home, offset, size, crc, member
        self.is_sound = crc is None  # nothing is left to check

    @classmethod
    def of(cls, data: Any) -> Blob:
        """Bytes, or an array in C order."""
        is_array = isinstance(data, np.ndarray)
        array = data.reshape(-1).view(np.uint8) if is_array else np.frombuffer(data, np.uint8)
        return cls(array, 0, array.size)

    @property
    def is_compressed(self) -> bool:
        return self.member is not None and self.member.compress_type != zipfile.ZIP_STORED

    @property
    def name(self) -> str:
        shard = self.home.name if isinstance(self.home, Part) else ""
        return "/".join(filter(None, (shard, self.member.filename if self.member else "")))

    def read(self) -> np.ndarray[Any, Any]:
        room = np.empty(self.size, np.uint8)
        fetch([Range(self, 0, room.size, room.ctypes.data)], True, None)
        return room

    def contents(self) -> bytes:
        """Always checked."""
        room = self.read()
        if failing([Range(self, 0, self.size, room.ctypes.data)]):
            raise cut_short(f"{self.name} fails its checksum")
        return room.tobytes()


class Range(NamedTuple):
    blob: Blob
    start: int
    size: int
    address: int


def fetch(requests: Iterable[Range], keep_cached: bool | None, progress: Advance) -> None:
    stored: defaultdict[Part, list[Range]] = defaultdict(list)
    for request in requests:
        blob, start, size, address = request
        if isinstance(blob.home, Part) and not blob.is_compressed:
            stored[blob.home].append(request)
            continue
        if isinstance(blob.home, Part):
            blob.home.inflate(request)
        else:
            ctypes.memmove(address, blob.home.ctypes.data + (blob.offset or 0) + start, size)
        if progress:
            progress(size)

    def read(part: Part, progress: Advance) -> int:
        part.locate(request.blob for request in stored[part])
        ranges = [((blob.offset or 0) + start, size, at) for blob, start, size, at in stored[part]]
        part.ranges.read(ranges, keep_cached, progress)
        return sum(size for _, size, _ in ranges)

    # A little of each of many remote files would take a round trip for each.
    brief = {p for p, some in stored.items() if p.is_remote and sum(r.size for r in some) < _BRIEF}
    if len(brief) > 1:
        with pools.joined(_REQUESTS_AT_ONCE) as pool:
            for wait in [pools.begin(pool, read, part, None) for part in brief]:
                size = wait()
                if progress:
                    progress(size)
    for part in stored:
        if len(brief) == 1 or part not in brief:
            read(part, progress)


def heads(blobs: Iterable[Blob], size: int) -> list[bytes]:
    """The start of each, fetched in parallel."""
    rooms = {blob: np.empty(min(size, blob.size), np.uint8) for blob in blobs}
    fetch([Range(blob, 0, room.size, room.ctypes.data) for blob, room in rooms.items()], True, None)
    return [room.tobytes() for room in rooms.values()]


def failing(requests: Sequence[Range]) -> set[Blob]:
    """Of blobs that have just been read whole."""
    return _judge(_add_sums({}, requests))


def check(blobs: Iterable[Blob], keep_cached: bool | None, progress: Advance = None) -> set[Blob]:
    """Reads them only for their checksums. Returns those that fail."""
    summed = [blob for blob in blobs if blob.crc is not None]
    room = np.empty(min(_CHECKED_AT_ONCE, sum(blob.size for blob in summed)), np.uint8)
    sums = dict.fromkeys(summed, 0)
    for requests in _windows(summed, room.ctypes.data, room.size):
        fetch(requests, keep_cached, progress)
        _add_sums(sums, requests)
    return _judge(sums)


def _windows(blobs: list[Blob], address: int, room: int) -> Iterator[list[Range]]:
    requests: list[Range] = []
    used = 0
    for blob in blobs:
        start = 0
        while size := min(blob.size - start, room - used):
            requests.append(Range(blob, start, size, address + used))
            start, used = start + size, used + size
            if used == room:
                yield requests
                requests, used = [], 0
    yield requests


def _add_sums(sums: dict[Blob, int], requests: Sequence[Range]) -> dict[Blob, int]:
    """Each request goes on from the one before it of the same blob."""
    pieces = [
        Range(blob, start + at, min(_SUMMED_AT_ONCE, size - at), address + at)
        for blob, start, size, address in requests
        if blob.crc is not None
        for at in range(0, size, _SUMMED_AT_ONCE)
    ]
    if not pieces:
        return sums
    from zlib_ng import zlib_ng  # five times as fast as zlib, and it can join sums

    def sum_of(share: list[Range]) -> list[int]:
        return [zlib_ng.crc32(_at(each.address)[: each.size]) for each in share]

    total = sum(piece.size for piece in pieces)
    count = min(_core.usable_cores(), 1 + total // _SUMMED_AT_ONCE)
    shares = [pieces[number::count] for number in range(count)]
    with pools.joined(count) as pool:
        others = [pools.begin(pool, sum_of, share) for share in shares[1:]]
        found = [sum_of(shares[0]), *(result() for result in others)]
    for index, (blob, _, size, _) in enumerate(pieces):
        more = found[index % count][index // count]
        sums[blob] = zlib_ng.crc32_combine(sums[blob], more, size) if blob in sums else more
    return sums


def _at(address: int) -> memoryview:
    return memoryview((ctypes.c_char * _SUMMED_AT_ONCE).from_address(address))


def _judge(sums: dict[Blob, int]) -> set[Blob]:
    for blob, found in sums.items():
        blob.is_sound = found == blob.crc
    return {blob for blob in sums if not blob.is_sound}
