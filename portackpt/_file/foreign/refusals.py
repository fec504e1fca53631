"""What is refused even with `foreign=True`. All of it shows before any data is read."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from h5py import h5d, h5t, h5z

from ..._errors import CorruptError, Error, FormatError, LimitError, UnsupportedError
from .. import paths

# Deflate reaches 1,032 to 1.
_GREATEST_RATIO = 1100
# What a file's datasets may take beyond that, together. One that was never written stores nothing.
_ALLOWANCE = 256 << 20
_LARGEST_CHUNK = 1 << 30
# A string becomes a Python object, however short it is.
_SMALLEST_STRING = 64
_BUILT_IN_FILTERS = {
    h5z.FILTER_DEFLATE,
    h5z.FILTER_SHUFFLE,
    h5z.FILTER_FLETCHER32,
    h5z.FILTER_SZIP,
    h5z.FILTER_NBIT,
    h5z.FILTER_SCALEOFFSET,
    h5z.FILTER_LZF,
}


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """h5py reports a damaged file with almost any exception."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        if "memory allocation failed" in str(error).lower():
            raise MemoryError from error
        if isinstance(error, OSError) and error.errno:
            raise
        raise CorruptError(
            f"h5py cannot read {path or 'the file'} ({error})",
            "the file is damaged, so use another copy",
        ) from error


def cycle(path: str) -> FormatError:
    return FormatError(f"{path} is part of a cycle of links", "remove that link with h5py")


def outside(path: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{paths.shown(path)} {what}, and other files are never opened",
        "if you trust the file, copy the values into it with h5py",
    )


def check_storage(dataset: Any, path: str) -> None:
    """Comes first, since even asking a virtual dataset for its shape can open other files."""
    properties = dataset.get_create_plist()
    if properties.get_layout() == h5d.VIRTUAL:
        raise outside(path, "is a virtual dataset")
    if properties.get_external_count():
        raise outside(path, "has external storage")
    for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
        if code not in _BUILT_IN_FILTERS or not h5z.filter_avail(code):
            raise UnsupportedError(
                f"{path} needs the filter plug-in {code}, and plug-ins are never loaded",
                "if you trust the file, rewrite it with `h5repack -f NONE`",
            )
    if properties.get_layout() == h5d.CHUNKED:
        size = math.prod(properties.get_chunk()) * dataset.get_type().get_size()
        if size > _LARGEST_CHUNK:
            raise LimitError(
                f"{path} has chunks of {size:,} bytes, where the limit is {_LARGEST_CHUNK:,}",
                "if you trust the file, rewrite it with `h5repack -l CONTI`",
            )


class SizeLimit:
    """Keeps what the datasets declare in proportion to the file."""

    def __init__(self, file_size: int) -> None:
        self._unclaimed, self._allowance = file_size, _ALLOWANCE

    def charge(self, dataset: Any, path: str) -> None:
        datatype = dataset.get_type()
        declared = cost = math.prod(dataset.shape) * datatype.get_size()
        if datatype.get_class() == h5t.STRING:
            cost = max(declared, math.prod(dataset.shape) * _SMALLEST_STRING)
        # The size of the storage is only the file's word, too.
        stored = min(dataset.get_storage_size(), self._unclaimed)
        self._unclaimed -= stored
        self._allowance -= max(0, cost - _GREATEST_RATIO * stored)
        if self._allowance < 0:
            raise LimitError(
                f"{path} declares {declared:,} bytes but stores {stored:,}, so the file would "
                "expand to far more than its size",
                "if you trust the file, read that dataset with h5py",
            )
