"""The header of a safetensors file. Its own library reads only whole files on a local disk."""

from __future__ import annotations

import json
import struct
from typing import Any

from .._errors import LimitError, UnsupportedError
from .._file import dtypes
from .blobs import Blob, Part, cut_short
from .described import Contents, Tensor, View
from .pickles.resolver import Resolver
from .pickles.unpickler import sizes

LENGTH = struct.Struct("<Q")
LARGEST_HEADER = 100_000_000
METADATA = "__metadata__"
PAIRS = "float4_e2m1fn_x2"  # safetensors counts these numbers, and torch their pairs
CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    PAIRS: "F4",
}
DTYPES = {code: name for name, code in CODES.items()}


def read(part: Part, resolver: Resolver) -> Contents:
    [length] = LENGTH.unpack(part.stream.read(LENGTH.size))
    if LENGTH.size + length > part.size:
        raise cut_short("it ends within its header")
    if length > LARGEST_HEADER:
        raise LimitError(
            f"its header has {length:,} bytes, where safetensors allows {LARGEST_HEADER:,}",
            "use another copy",
        )
    resolver.allow(length)
    header = json.loads(part.stream.read(length))
    metadata = dict(header.pop(METADATA, None) or {})
    start = LENGTH.size + length
    views = {key: _view(part, start, key, entry) for key, entry in header.items()}
    for offset, size in sorted((view.blob.offset or 0, view.blob.size) for view in views.values()):
        if offset != start:
            raise cut_short("its tensors overlap, or leave a gap")
        start += size
    if start != part.size:
        part.refuse_another_at(start)
        raise cut_short(f"it has {part.size:,} bytes, where its header needs {start:,}")
    return Contents({key: Tensor(view) for key, view in views.items()}, metadata)


def ties(metadata: dict[str, str]) -> dict[str, str]:
    """`save_model` drops all names of a tied tensor but one, and lists them in the metadata.

    Any other metadata can look the same, so these never become tensors.
    """
    return {dropped: kept for dropped, kept in metadata.items() if "." in dropped}


def _view(part: Part, start: int, key: str, entry: dict[str, Any]) -> View:
    dtype, shape = DTYPES.get(entry["dtype"]), sizes(entry["shape"])
    if dtype is None or (dtype == PAIRS and (not shape or shape[-1] % 2)):
        raise UnsupportedError(
            f"{key} is {dtypes.describe(entry['dtype'], shape)}, which torch cannot hold",
            "save it in another dtype",
        )
    if dtype == PAIRS:
        shape = (*shape[:-1], shape[-1] // 2)
    begin, end = sizes(entry["data_offsets"])
    view = View(Blob(part, start + begin, end - begin), dtype, shape)
    if view.nbytes != end - begin:
        raise cut_short(f"the size of {key} does not fit its shape")
    return view
