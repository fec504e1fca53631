"""The tar archives of torch's first releases, in which torchvision's early weights still travel."""

from __future__ import annotations

import itertools
import struct
import tarfile
from typing import Any

from .._errors import FormatError
from .blobs import Blob, Part, cut_short
from .described import Contents
from .pickles import torch_values
from .pickles.resolver import Resolver
from .pickles.unpickler import sizes

_MEMBERS = ("storages", "tensors", "pickle")
_MOST_MEMBERS = 16  # tarfile can be sent round in a circle by a size below zero


def read(part: Part, resolver: Resolver) -> Contents:
    file, found = part.stream, dict[int, Any]()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = itertools.islice(archive, _MOST_MEMBERS)
        starts = {member.name: member.offset_data for member in members}
    if not starts.keys() >= set(_MEMBERS):
        raise FormatError(
            "this tar archive is no torch file",
            "unpack it, and open the file in it that holds the weights",
        )

    def numbers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", file.read(8 * count))

    file.seek(starts["storages"])
    whole = {}
    for _ in range(resolver.unpickle(file)):
        key, device, cls = resolver.unpickle(file)
        dtype, size = torch_values.typed(cls, *numbers(1))
        blob = Blob(part, file.tell(), size)
        if file.seek(size, 1) > part.size:
            raise cut_short("it ends within a storage")
        found[sizes([key])[0]] = torch_values.storage(blob, 0, size, dtype, device, False)
        whole[key] = blob, cls, device
    for key, owner, *window in map(sizes, resolver.unpickle(file)):
        blob, cls, device = whole[owner]
        (_, start), (dtype, size) = (torch_values.typed(cls, count) for count in window)
        found[key] = torch_values.storage(blob, start, size, dtype, device, False)

    file.seek(starts["tensors"])
    for _ in range(resolver.unpickle(file)):
        key, owner = sizes(resolver.unpickle(file)[:2])
        [rank] = struct.unpack("<I4x", file.read(8))
        shape, strides, [offset] = numbers(rank), numbers(rank), numbers(1)
        found[key] = torch_values.dense(resolver, (found[owner], offset, shape, strides))

    file.seek(starts["pickle"])
    tree = resolver.unpickle(file, lambda id: id[0] if type(id) is tuple else found[int(id)])
    return Contents(tree)
