"""Zip archives, which torch's files and .npz files both are."""

from __future__ import annotations

import contextlib
import errno
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from .._errors import CorruptError, UnsupportedError

ALIGNMENT = 64
TORCH_PICKLE = "data.pkl"

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the name and the extra fields
_EXTRA_FIELD = struct.Struct("<2sH")
_ZIP64_FIELD_SIZE = 20
_DIRECTORY_ENTRY = b"PK\1\2"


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
            f"the zip archive is damaged or cut short ({error or 'it ends too early'}); finish the "
            "copy or download, or use another copy"
        ) from error


def check_directory(archive: zipfile.ZipFile) -> None:
    for member in archive.infolist():
        # No checksum covers the directory, and zipfile does not count its entries.
        if _DIRECTORY_ENTRY in member.comment:
            raise zipfile.BadZipFile(f"the entry of {member.filename} hides the next one")
        # Other methods can inflate a small file without bound.
        is_usual = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if member.flag_bits & 1 or not is_usual:
            raise UnsupportedError(
                f"{member.filename} is encrypted, or compressed otherwise than by deflate; unpack "
                "the archive and zip it again"
            )


def data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset)
    sizes: tuple[int, int] = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + sum(sizes)


def add_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Uncompressed and aligned, so that readers can map it, and undated, so that output repeats."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    header = _LOCAL_HEADER.size + len(name.encode()) + _EXTRA_FIELD.size + _ZIP64_FIELD_SIZE
    padding = -(archive.start_dir + header) % ALIGNMENT
    member.extra = _EXTRA_FIELD.pack(b"FB", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=True)
