"""Lists a group in one pass, and opens its objects by address.

libhdf5 finds a name in a checkpoint's group by reading link after link, so opening every entry by
name takes quadratic time.
"""

from __future__ import annotations

import functools
import io
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5g, h5l, h5p, h5r, h5s, h5t

from .. import paths
from . import refusals


class Link(NamedTuple):
    name: bytes
    path: str
    address: int | None  # a soft link has none
    reference: Any


def listed(group: Any, path: str) -> list[Link]:
    """In h5py's order. A link that leaves the file is refused."""
    found: list[tuple[bytes, int, int]] = []
    is_tracked = group.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED
    group.links.iterate(
        lambda name, info: found.append((name, info.type, info.u)),
        info=True,
        idx_type=h5.INDEX_CRT_ORDER if is_tracked else h5.INDEX_NAME,
    )
    links = []
    for (name, kind, address), reference in zip(found, _references(found), strict=True):
        below = paths.join(path, name.decode(errors="replace"))
        if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            raise refusals.outside(below, "is an external link")
        links.append(Link(name, below, address if kind == h5l.TYPE_HARD else None, reference))
    return links


def _references(found: list[tuple[bytes, int, int]]) -> list[Any]:
    """A reference is an address, but h5py makes one only from a name or by reading a dataset."""
    if not found:
        return []
    addresses = np.array([address for _, _, address in found], np.uint64)
    table = _scratch().create_dataset(None, addresses.shape, h5py.ref_dtype)
    table.id.write(h5s.ALL, h5s.ALL, addresses, mtype=h5t.STD_REF_OBJ)
    return list(table[...])


@functools.cache
def _scratch() -> Any:
    return h5py.File(io.BytesIO(), "w")


def refuse_external(root: Any) -> None:
    """Follows only hard links. After this, no soft link can lead out of the file."""
    waiting, seen = listed(root, ""), set()
    while waiting:
        link = waiting.pop()
        if link.address is not None and link.address not in seen:
            seen.add(link.address)
            obj = h5r.dereference(link.reference, root)
            if isinstance(obj, h5g.GroupID):
                waiting += listed(obj, link.path)
