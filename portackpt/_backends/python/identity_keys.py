"""Dicts whose keys are parameters or modules. Their labels in the file say only their position."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ..._engine import registry
from ..._engine.findings import warn_of_positions
from ..._engine.kind import Kind
from ..._engine.leaf import Leaf
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._file import atoms, names
from ..._file.entry import Entry
from ..._file.node import KEYS


def _is_known_by_identity(key: Any) -> bool:
    kind = registry.kind_of(key)
    return isinstance(kind, Leaf) or kind.stateful


def has_identity(key: Any) -> bool:
    return any(map(_is_known_by_identity, key if isinstance(key, tuple) else [key]))


def _own(key: Any) -> tuple[Hashable, ...]:
    parts = key if isinstance(key, tuple) else [key]
    return tuple(
        id(each) if _is_known_by_identity(each) else names.describe_key(each) for each in parts
    )


def _saved(planner: Planner, key: Entry) -> tuple[Hashable, ...]:
    """The same as `_own` gives for the key that this one has become in the target."""
    key = key.referent()
    found: list[Hashable] = []
    for part in [each.referent() for _, each in key.links()] if key.type == "tuple" else [key]:
        node = part.stored
        if node.type in atoms.DECODERS:
            found.append(names.describe_key(planner.read(part)))
        else:
            own = planner.find(node).obj
            found.append(None if own is None else id(own))
    return tuple(found)


def pair(
    planner: Planner, entry: Entry, keys: list[tuple[str, Any]], path: str
) -> list[str | None]:
    """For each of the target's labels and keys, the label under which the file has its value."""
    table = entry.link(KEYS)
    stored = {name: table.link(name) for name, _ in table.stored.items()} if table else {}
    saved = {name: _saved(planner, key) for name, key in stored.items() if key}
    by_key = {key: name for name, key in saved.items() if None not in key}
    unknown = {name for name, key in saved.items() if None in key}
    found = [by_key.get(_own(key)) or (name if name in unknown else None) for name, key in keys]
    if len(unknown.intersection(found)) > 1:
        remedy = "save and restore the model too, so that the parameters are matched by path"
        warn_of_positions(entry.file.name, path, remedy)
    return found


def match(planner: Planner, kind: Kind, site: Site, items: list[tuple[str, Any, Any]]) -> None:
    entry: Any = site.entry
    labels = pair(planner, entry, [(name, key) for name, key, _ in items], site.path)
    for (name, key, child), label in zip(items, labels, strict=True):
        planner.match(site.child(kind, label or name, key, child, entry.children.get(label)))
