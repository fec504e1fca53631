"""What a library keeps beside an object's arrays in order to rebuild it, such as a block size."""

from __future__ import annotations

import ctypes
from typing import Any

from ..._engine.encode import Encoder, Markers, Pass
from ..._file import paths
from ..._file.entry import Entry
from ..._file.node import CONTEXT, VALUE, Node


def add_later(encoder: Encoder, node: Node, context: Any, path: str) -> None:
    """What cannot be stored leaves a marker, since `restore` can do without it."""
    encoder.agenda.add(Pass.PARTS, encoder.link, node, CONTEXT, context, paths.join(path, CONTEXT))


def is_saved(entry: Entry | None, value: Any) -> bool:
    """Whether saving `value` would give this entry. It builds nothing, and so needs no trust."""
    encoder, holder = Encoder(), Node({}, {})
    encoder.is_hidden = True
    with encoder.allowing(Markers.ANY):
        encoder.link(holder, VALUE, value, "")
        encoder.agenda.run()
    return _is_same(holder.get(VALUE), entry)


def _is_same(own: Node | None, entry: Entry | None) -> bool:
    if own is None or entry is None:
        return False
    if own.type in ("reference", "device"):  # compared at its first place; or the process's own
        return True
    entry = entry.referent()
    saved = entry.stored
    if (own.type, own.attrs.get("class")) != (saved.type, saved.attrs.get("class")):
        return False
    if own.children is not None:
        return own.children.keys() == (saved.children or {}).keys() - {".order"} and all(
            _is_same(child, entry.link(name)) for name, child in own.children.items()
        )
    if (own.dtype, own.shape, own.nbytes) != (saved.dtype, saved.shape, saved.nbytes):
        return False
    data = (
        ctypes.string_at(own.data.address, own.nbytes) if hasattr(own.data, "address") else own.data
    )
    return bool(data == entry.file.raw(saved))
