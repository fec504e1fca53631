"""Going through a live tree: every object with its path, and putting others in their places."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._file import atoms, paths
from .capabilities import HasSideAttributes, Refers, Unwraps
from .kind import Atom, Kind, link_names
from .leaf import Leaf, Trainable, is_trained
from .registry import kind_of


class Visit(NamedTuple):
    path: str
    obj: Any
    kind: Kind
    is_owned: bool  # False once the way here has passed something that merely refers to it


def walk(root: Any, path: str = "", enters: Callable[[Any], bool] | None = None) -> Iterator[Visit]:
    """Everything but atoms at each path that owns it; then, once each, what is only referred to.

    With `enters`, it looks only inside the objects that this accepts.
    """
    seen: dict[int, Any] = {}
    above: set[int] = set()
    referred: deque[tuple[str | None, Any]] = deque()
    stack: list[tuple[str | None, Any]] = [(path, root)]  # without a path, the object is left
    is_owned = True
    while stack or referred:
        if not stack:
            stack, is_owned = [referred.popleft()], False
        here, obj = stack.pop()
        if here is None:
            above.remove(id(obj))
            continue
        kind = kind_of(obj)
        obj = kind.unwrap(obj) if isinstance(kind, Unwraps) else obj
        if isinstance(kind, Atom) or id(obj) in above or (id(obj) in seen and not is_owned):
            continue
        seen[id(obj)] = obj
        yield Visit(here, obj, kind, is_owned)
        children = [] if kind.opaque or (enters and not enters(obj)) else list(kind.children(obj))
        if all(type(child) in atoms.ENCODERS for _, child in children):
            continue
        owned: list[tuple[str | None, Any]] = []
        names = link_names(kind, [key for key, _ in children])
        for name, (key, child) in zip(names, children, strict=True):
            if type(child) not in atoms.ENCODERS:
                is_referred = isinstance(kind, Refers) and not kind.owns(obj, key)
                (referred if is_referred else owned).append((paths.join(here, name), child))
        above.add(id(obj))
        stack += [(None, obj), *reversed(owned)]


def has_identity(kind: Kind) -> bool:
    """Or else Python may share such an object between places that have nothing in common."""
    return isinstance(kind, Leaf) or kind.mutable or kind.is_shared


def arrays_in(root: Any) -> Iterator[tuple[str, Any]]:
    """Those that are `Trainable`, with their paths."""
    return ((v.path, v.obj) for v in walk(root) if isinstance(v.kind, Trainable))


def distinct_arrays_in(root: Any) -> Iterator[tuple[str, Any]]:
    """The same, entering each container once: a small file can have a million paths."""
    entered: dict[int, Any] = {}

    def is_new(obj: Any) -> bool:
        return id(obj) not in entered and entered.setdefault(id(obj), obj) is obj

    return ((v.path, v.obj) for v in walk(root, "", is_new) if isinstance(v.kind, Trainable))


def arrays_by_leaf(root: Any) -> dict[Leaf, list[Any]]:
    """Each array once, also from side attributes. It is quick because it makes no paths."""
    found: defaultdict[Leaf, list[Any]] = defaultdict(list)
    seen, stack = dict[int, Any](), [root]
    while stack:
        obj = stack.pop()
        if type(obj) in atoms.ENCODERS or id(obj) in seen:
            continue
        if type(obj) in (tuple, list, dict):
            seen[id(obj)] = obj
            stack += reversed(obj.values() if type(obj) is dict else obj)
            continue
        kind = kind_of(obj)
        if isinstance(kind, Unwraps) and id(obj := kind.unwrap(obj)) in seen:
            continue
        seen[id(obj)] = obj
        if isinstance(kind, Leaf):
            found[kind].append(obj)
        if isinstance(kind, HasSideAttributes):
            stack += kind.side_attributes(obj).values()
        if not kind.opaque:
            stack += reversed([child for _, child in kind.children(obj)])
    return found


def holds_state(obj: Any) -> bool:
    """Whether something in it is restored by its path, so that it cannot be replaced whole."""
    return any(visit.kind.stateful or visit.kind.is_matched for visit in walk(obj))


def holds_immutable_state(obj: Any) -> bool:
    return any(visit.kind.is_matched and not visit.kind.mutable for visit in walk(obj))


def holds_only_data(obj: Any) -> bool:
    """Whether it holds nothing that others are bound to, so that it could be made anew."""
    return not any(kind.stateful or is_trained(kind, each) for _, each, kind, _ in walk(obj))


def substitute(root: Any, replacements: dict[int, Any]) -> Any:
    """Put new objects, by the id of the old, everywhere in the tree. Tuples are made anew."""
    return _substituted(root, dict(replacements), [])


def _substituted(obj: Any, done: dict[int, Any], kept: list[Any]) -> Any:
    """`kept` holds the objects whose ids are in `done`."""
    if id(obj) in done:
        return done[id(obj)]
    kind = kind_of(obj)
    if kind.opaque:
        return obj
    done[id(obj)] = obj
    children = list(kind.children(obj))
    kept.append((obj, children))
    new = {key: _substituted(child, done, kept) for key, child in children}
    changed = {key: new[key] for key, child in children if new[key] is not child}
    if changed and kind.mutable:
        kind.update(obj, changed)
    elif changed:
        done[id(obj)] = kind.replaced(obj, changed)
    return done[id(obj)]
