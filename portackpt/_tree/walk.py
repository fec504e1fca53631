"""The tree walker: every object that a tree holds, with its path."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._format import names, paths
from .kind import Kind, Parts
from .modules import unwrap
from .registry import kind_of


class Visit(NamedTuple):
    path: str
    obj: Any
    kind: Kind | None
    at_home: bool  # False once the way here passed something that merely refers to it


def named_children(kind: Kind, obj: Any) -> list[tuple[str, Any, Any]]:
    """The link name, key and value of each child."""
    children = list(kind.children(obj))
    keys = [key for key, _ in children]
    spelled = map(str, keys) if kind.sequence else names.names_of(keys)
    return [(name, key, child) for name, (key, child) in zip(spelled, children, strict=False)]


def walk(root: Any, path: str = "") -> Iterator[Visit]:
    """Everything at each of its homes first; then, once each, whatever is only referred to."""
    seen: dict[int, Any] = {}
    above: set[int] = set()
    later: deque[tuple[str, Any]] = deque()

    def visit(path: str, obj: Any, at_home: bool) -> Iterator[Visit]:
        if isinstance(obj, torch.nn.Module):
            obj = unwrap(obj)
        kind = kind_of(obj)
        if kind is None and not isinstance(obj, torch.Tensor):
            return
        if id(obj) in above or (id(obj) in seen and not at_home):
            return
        seen[id(obj)] = obj
        yield Visit(path, obj, kind, at_home)
        if kind is None or kind.opaque:
            return
        above.add(id(obj))
        for name, key, child in named_children(kind, obj):
            if kind.owns(obj, key):
                yield from visit(paths.join(path, name), child, at_home)
            else:
                later.append((paths.join(path, name), child))
        above.remove(id(obj))

    try:
        yield from visit(path, root, True)
        while later:
            yield from visit(*later.popleft(), False)
    finally:
        # `visit` refers to itself, so what it holds would live until the collector next runs.
        seen.clear()
        later.clear()


def tensors_in(root: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    return ((v.path, v.obj) for v in walk(root, path) if isinstance(v.obj, torch.Tensor))


def substitute(root: Any, replacements: dict[int, Any]) -> Any:
    """Put new objects, by the id of the old, everywhere in the tree. Tuples are made anew."""
    done = dict(replacements)
    kept = []  # so that no id in `done` is used again

    def visit(obj: Any) -> Any:
        if id(obj) in done:
            return done[id(obj)]
        kind = kind_of(obj)
        if kind is None or kind.opaque:
            return obj
        done[id(obj)] = obj
        kept.append(obj)
        changed = {}
        for key, child in list(kind.children(obj)):
            kept.append(child)
            if (new := visit(child)) is not child:
                changed[key] = new
        if kind.mutable:
            for key, new in changed.items():
                kind.put(obj, key, new)
        elif changed:
            items, extras = kind.split(obj)
            done[id(obj)] = kind.build(type(obj), None, Parts({**items, **changed}, extras))
        return done[id(obj)]

    try:
        return visit(root)
    finally:
        done.clear()  # as in `walk`
        kept.clear()
