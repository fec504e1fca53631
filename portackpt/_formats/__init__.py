"""Other libraries' files, read as they are. Nothing here imports torch or runs a file's code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .._file.file import File
from .._storage import origins, streams

if TYPE_CHECKING:
    from .reader import FormatReader


class Growth(NamedTuple):
    """How many bytes of tensors a file may stand for, by compression or by expanded views."""

    factor: int
    free: int
    remedy: str


IN_MEMORY = Growth(100, 128 << 20, "make a checkpoint of it with `portackpt convert` first")
STREAMED = Growth(1100, 256 << 20, "read it with its own library and pass that to portackpt.save")


def open_file(f: streams.FileLike, growth: Growth = IN_MEMORY, **options: Any) -> File:
    """A checkpoint, or a file or a folder in any other format that can be read."""

    def read(f: streams.FileLike, source: bytes | streams.Source | None) -> FormatReader | None:
        from .recognition import reader_for

        return reader_for(f, source, growth)

    file = File(f, otherwise=read, **options)
    origins.note(f, "read")
    return file
