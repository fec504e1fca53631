"""What a library keeps beside an object's arrays in order to rebuild it, such as a block size."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from ..._engine.encode import Encoder, Markers, SavePhase
from ..._file import atoms, paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import CONTEXT, VALUE, Node, datasets_under


def add_later(encoder: Encoder, node: Node, context: Any, path: str) -> None:
    """What cannot be stored leaves a marker, since `restore` can do without it."""
    encoder.agenda.add(
        SavePhase.PARTS, encoder.link, node, CONTEXT, context, paths.join(path, CONTEXT)
    )


def _encoded(value: Any) -> Node:
    encoder, holder = Encoder(), Node({}, {})
    encoder.is_hidden = True
    with encoder.allowing(Markers.ANY):
        encoder.link(holder, VALUE, value, "")
        encoder.agenda.run()
    return holder


def types_in(value: Any) -> set[str]:
    """The saved types of the datasets that it would be stored as."""
    return {node.type for node in datasets_under(_encoded(value))}


def is_saved(entry: Entry | None, value: Any) -> bool:
    """Whether saving `value` would give this entry. It builds nothing, and so needs no trust."""
    return entry is not None and not any(differences(entry, value, ""))


def differences(entry: Entry, value: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Each path at which they differ, with what the file and `value` have there."""
    own: Any = _encoded(value).get(VALUE)
    return _differences(entry, own, path)


def _differences(entry: Entry, own: Node, path: str) -> Iterator[tuple[str, Any, Any]]:
    if own.type in ("reference", "device"):  # compared at its first place; or the process's own
        return
    entry = entry.referent()
    saved = entry.stored
    if arguments := _arguments_for(entry, own):
        for argument, (name, child) in zip(arguments, own.items(), strict=True):
            yield from _differences(argument, child, paths.join(path, name))
        return
    if _form(saved) != _form(own) or (own.children is None and entry.file.raw(saved) != _raw(own)):
        yield path, _shown(saved), _shown(own)
        return
    for name, child in (own.children or {}).items():
        below: Any = entry.link(name)
        yield from _differences(below, child, paths.join(path, name))


def _arguments_for(entry: Entry, own: Node) -> list[Entry]:
    """A pickle has an enum's member or a named tuple as a call of its class, with its items."""
    function, arguments = entry.link("function"), entry.link("args")
    if entry.type != "call" or own.type not in ("enum", "tuple") or not (function and arguments):
        return []
    found = [each for _, each in arguments.referent().links()]
    is_its_class = _shown(function.stored) == own.attrs.get("class")
    return found if is_its_class and len(found) == len(list(own.items())) else []


def _form(node: Node) -> tuple[Any, ...]:
    names = None if node.children is None else node.children.keys() - {".order"}
    return node.type, node.attrs.get("class"), names, node.dtype, node.shape, node.nbytes


def _raw(node: Node) -> Any:
    has_address = hasattr(node.data, "address")
    return ctypes.string_at(node.data.address, node.nbytes) if has_address else node.data


def _shown(node: Node) -> Any:
    if isinstance(node.data, bytes) and node.type in ("bool", "int", "float", "none"):
        with contextlib.suppress(Exception):  # a stranger's may be malformed
            return atoms.DECODERS[node.type](node, node.data)
    if isinstance(node.data, bytes) and node.dtype == "string" and not node.shape:
        return node.data.rstrip(b"\0").decode(errors="replace")
    return node.attrs.get("class") or describe_node(node)
