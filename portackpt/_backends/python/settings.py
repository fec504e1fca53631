"""Settings: plain numbers, strings and flags, and the built-in containers of them."""

from __future__ import annotations

import itertools
from typing import Any

from ..._engine import registry
from ..._engine.kind import Kind
from ..._engine.planner import Planner
from ..._engine.walk import walk
from ..._errors import FormatError, UnsupportedError
from ..._file import atoms, paths
from ..._file.entry import Entry
from ..._file.node import WITHHELD, Node

OTHER = object()  # what the file has is no setting


def _is_plain(kind: Kind | None) -> bool:
    return kind is not None and (kind.is_container or kind.name == "numpy_scalar")


def is_setting(value: Any) -> bool:
    return all(_is_plain(visit.kind) for visit in walk(value))


def is_vacant(value: Any) -> bool:
    """None, or a container of nothing else: a place for state that is made late."""
    return _holds_only(value, type(None))


def is_text(value: Any) -> bool:
    """Whether it has nothing but strings and None."""
    return _holds_only(value, (str, type(None)))


def _holds_only(value: Any, classes: Any) -> bool:
    inside = (each for visit in walk(value) for each in visit.kind.split(visit.obj).items.values())
    return all(
        isinstance(each, classes) or registry.kind_of(each).is_container
        for each in itertools.chain([value], inside)
    )


def is_disposable(entry: Entry) -> bool:
    """Whether it is an object that is made whenever it is needed, and carries nothing over."""
    name = entry.class_name or ""
    return name.endswith("Logger") or name.startswith("torch.distributions.")


def is_saved(entry: Entry, value: Any) -> bool:
    """A quick look at a scalar, since nearly all are as they were saved."""
    own, node = atoms.ENCODERS[type(value)](value), entry.stored
    return node.data == own.data and node.attrs == own.attrs


def _holds_a_setting(node: Node) -> bool:
    is_bare = node.attrs.keys().isdisjoint(("class", WITHHELD)) and all(
        n[0] != "." or n == ".maxlen" for n in node.children or ()
    )
    return is_bare and (
        node.type in atoms.DECODERS or (not node.is_array and _is_plain(registry.named(node.type)))
    )


def read(planner: Planner, entry: Entry) -> Any:
    if not all(_holds_a_setting(node) for _, node in paths.walk(entry.stored)):
        return OTHER
    try:
        return planner.read(entry)
    except (FormatError, UnsupportedError):
        return OTHER  # `load` would refuse it, but it is no part of the state


def differ(saved: Any, current: Any) -> bool:
    """NaN is like NaN."""
    try:
        return bool(saved != current and repr(saved) != repr(current))
    except ValueError:  # Python does not print an integer of thousands of digits
        return True
