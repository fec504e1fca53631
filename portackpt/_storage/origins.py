"""Which files this process has read or restored, so that a manager knows where a state is from."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from . import pending, streams

How = Literal["read", "restored", "saved"]
_MOST_FOLDERS, _MOST_IN_A_FOLDER, _MOST_MEMBERS = 4096, 64, 256


class Origin(NamedTuple):
    name: str
    how: How
    time: int
    members: list[weakref.ref[Any]]  # of the tree that was restored or saved

    def shares_objects_with(self, tree: Any) -> bool:
        alive = {id(member): member for ref in self.members if (member := ref()) is not None}
        return any(id(member) in alive for member in _members(tree))


# By folder. It is changed in place, as a save's thread does so too.
_seen: dict[object, list[Origin]] = {}


def _members(tree: Any) -> Iterator[Any]:
    """The first of the modules, arrays and other objects in its plain containers."""
    left, room = [tree], _MOST_MEMBERS
    for each in left:
        if isinstance(each, (dict, list, tuple)):
            items = each.values() if isinstance(each, dict) else each
            left += (item for _, item in zip(range(room - len(left)), items, strict=False))
        elif type(each).__weakrefoffset__ and not isinstance(each, type):
            yield each


def origin(f: streams.FileLike, how: How, tree: Any = None) -> Origin:
    members = [weakref.ref(member) for member in _members(tree)]
    return Origin(os.path.basename(streams.name_of(f)), how, time.monotonic_ns(), members)


def note(f: streams.FileLike, how: How, tree: Any = None) -> None:
    name = streams.name_of(f)
    real = str(pending.destination_of(name))
    folder = pending.destination_of(os.path.dirname(name))
    for place, new in {os.path.dirname(real): real, folder: name}.items():  # two for a symlink
        last, entries = origin(new, how, tree), _seen.setdefault(place, [])
        repeated = [each for each in list(entries) if how == "read" and each[:2] == last[:2]]
        entries.append(last)
        _drop(entries, repeated)
        del entries[:-_MOST_IN_A_FOLDER]
    if len(_seen) > _MOST_FOLDERS:
        _seen.pop(next(iter(_seen)), None)


def in_folder(folder: str) -> list[Origin]:
    return list(_seen.get(pending.destination_of(folder), []))


def replace(folder: str, old: list[Origin], new: list[Origin]) -> None:
    entries = _seen.setdefault(pending.destination_of(folder), [])
    entries += new
    _drop(entries, old)


def _drop(entries: list[Origin], old: list[Origin]) -> None:
    for each in old:
        with contextlib.suppress(ValueError):
            entries.remove(each)
