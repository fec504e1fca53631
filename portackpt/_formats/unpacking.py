"""A file within a gzip file, or alone in a zip archive. It is inflated to a temporary file."""

from __future__ import annotations

import contextlib
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from typing import IO

from .._storage import archives, streams
from . import npz, signatures
from .blobs import Part, cut_short

_PIECE_SIZE = 1 << 20


def unpacked(part: Part, check_size: Callable[[int], None]) -> Part:
    """The file within `part`, or else `part` itself. Only one layer is taken off."""
    signature = signatures.of(part.head(signatures.HEAD_SIZE))
    if signature is signatures.GZIP:
        with _gunzipped(part) as file:
            return _copy(part, file, check_size, "a gzip file", "gunzip")
    if signature is signatures.ZIP and (name := _lone_member(part)):
        with (
            archives.reading(),
            zipfile.ZipFile(part.stream) as archive,
            archive.open(name) as file,
        ):
            return _copy(part, file, check_size, "a zip archive", "unzip")
    return part


@contextlib.contextmanager
def _gunzipped(part: Part) -> Iterator[IO[bytes]]:
    from zlib_ng import gzip_ng

    try:
        with gzip_ng.open(part.stream) as file:  # type: ignore[no-untyped-call]
            yield file
    except gzip_ng.BadGzipFile as error:  # an OSError, which would pass for the system's
        raise cut_short(str(error)) from error


def _lone_member(part: Part) -> str | None:
    part.unzip()
    names = list(part.members)
    is_own = len(names) != 1 or names[0].endswith((npz.EXTENSION, f"/{archives.TORCH_PICKLE}"))
    return None if is_own else names[0]


def _copy(
    part: Part, file: IO[bytes], check_size: Callable[[int], None], wrapper: str, tool: str
) -> Part:
    piece = file.read(signatures.HEAD_SIZE)
    inner = signatures.of(piece)
    if inner is None or inner.remedy:
        name, remedy = inner.name if inner else "a file of an unknown kind", "open the result"
        unread = signatures.Signature(name, b"", f"unpack it with `{tool}`, and {remedy}")
        raise unread.refusal(f" inside {wrapper}")
    with contextlib.ExitStack() as cleanup:
        copy = cleanup.enter_context(tempfile.TemporaryFile())
        while piece:
            check_size(copy.tell() + len(piece))
            copy.write(piece)
            piece = file.read(_PIECE_SIZE)
        copy.seek(0)
        source = streams.FileSource(copy)
        weakref.finalize(source, cleanup.pop_all().close).atexit = False
    return Part(source, part.name, part.location, packed_size=part.size)
