"""Zip archives, which torch's files and .npz files both are."""

from __future__ import annotations

import contextlib
import errno
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from .._errors import CorruptError, UnsupportedError

ALIGNMENT = 64
TORCH_PICKLE = "data.pkl"

LOCAL_HEADER = struct.Struct("<4s22xHH")  # a mark, and the sizes of the name and the extra fields
_EXTRA_FIELD = struct.Struct("<2sH")
_ZIP64_FIELD_SIZE = 20
_DIRECTORY_ENTRY = b"PK\1\2"
_END_MARK, _END_SIZE = b"PK\5\6", 22
# The end record of a zip64 archive comes after a locator, which has the offset of a longer record.
_END = re.compile(_END_MARK + rb".{8}(.{4})(.{4})(..)", re.S)
_LOCATOR, _ZIP64_END_SIZE = struct.Struct("<4s4xQ4x"), 56


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """zipfile has many ways to say that an archive is damaged."""
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        UnicodeDecodeError,
        struct.error,
        OSError,
    ) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # an offset below zero
            raise
        raise CorruptError(
            f"the zip archive is damaged or cut short ({error or 'it ends too early'})",
            "finish the copy or download, or use another copy",
        ) from error


def check_directory(archive: zipfile.ZipFile, size: int) -> None:
    members = archive.infolist()
    if sum(member.compress_size for member in members) > size:
        raise zipfile.BadZipFile("its members are larger than the file")
    if len(set(archive.namelist())) < len(members):
        raise zipfile.BadZipFile("two members have one name")
    for member in members:
        if not 0 <= member.header_offset < size:
            raise zipfile.BadZipFile(f"{member.filename} lies outside the file")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        if is_stored and member.file_size != member.compress_size:
            raise zipfile.BadZipFile(f"{member.filename} has two sizes")
        # No checksum covers the directory, and zipfile does not count its entries.
        if _DIRECTORY_ENTRY in member.comment:
            raise zipfile.BadZipFile(f"the entry of {member.filename} hides the next one")
        # Other methods can inflate a small file without bound.
        is_usual = is_stored or member.compress_type == zipfile.ZIP_DEFLATED
        if member.flag_bits & 1 or not is_usual:
            raise UnsupportedError(
                f"{member.filename} is encrypted, or compressed with a method other than deflate",
                "unpack the archive and zip it again",
            )


def extent(archive: zipfile.ZipFile, file: IO[bytes]) -> tuple[int, int]:
    """Where the archive starts and ends. zipfile reads the last in a file, and ignores the rest."""
    start = min((member.header_offset for member in archive.infolist()), default=archive.start_dir)
    if start:
        file.seek(max(0, start - (_END_SIZE + 0xFFFF)))
        if _END_MARK not in file.read(start - file.tell()):
            raise zipfile.BadZipFile(f"its first {start:,} bytes belong to no member")
    tail = file.seek(max(archive.start_dir, file.seek(0, 2) - (_END_SIZE + 0x10000)))
    return start, tail + file.read().rfind(_END_MARK) + _END_SIZE + len(archive.comment)


def end_within(data: bytes, start: int) -> int:
    """Where the archive that starts a file ends, or 0. `data` is the file from `start` on."""
    for found in _END.finditer(data, _LOCATOR.size):
        size, offset, comment = (int.from_bytes(each, "little") for each in found.groups())
        mark, longer = _LOCATOR.unpack_from(data, found.start() - _LOCATOR.size)
        due = longer + _ZIP64_END_SIZE + _LOCATOR.size if mark == b"PK\6\7" else offset + size
        if due == start + found.start():
            return start + found.end() + comment
    return 0


def is_content(member: zipfile.ZipInfo) -> bool:
    """Archivers also list folders, and macOS adds a member of its own for each file."""
    return not member.filename.endswith("/") and not member.filename.startswith("__MACOSX/")


def data_offset(member: zipfile.ZipInfo, header: bytes) -> int:
    mark, name_size, extra_size = LOCAL_HEADER.unpack(header)
    if mark != b"PK\3\4":
        raise zipfile.BadZipFile(f"{member.filename} has no header")
    return int(member.header_offset + LOCAL_HEADER.size + name_size + extra_size)


def add_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Uncompressed and aligned, so that readers can map it, and undated, so that output repeats."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    header = LOCAL_HEADER.size + len(name.encode()) + _EXTRA_FIELD.size + _ZIP64_FIELD_SIZE
    padding = -(archive.start_dir + header) % ALIGNMENT
    member.extra = _EXTRA_FIELD.pack(b"FB", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=True)
