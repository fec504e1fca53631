"""The `exclude` argument."""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import MismatchError
from .._file import paths
from .._file.node import Node
from .leaf import Trainable
from .registry import kind_of
from .walk import has_identity, walk


def offer_exclusion(path: str) -> str:
    """The end of an error about a value. Nothing is rebuilt without the format's own names."""
    path = paths.logical(path)
    if not path or paths.is_reserved(path):
        return ""
    return f", or leave it out with exclude=[{glob.escape(path)!r}]"


class Exclusion:
    """Also remembers what it left out, so that no optimizer or scheduler brings it back in."""

    def __init__(self, exclude: str | Iterable[str]) -> None:
        self._patterns = paths.Patterns("exclude", exclude)
        self.active = bool(self._patterns)
        self._left_out: dict[int, tuple[str, Any]] = {}
        self._paths: list[str] = []
        self._named: set[str] = set()

    def leaves_out(self, path: str, obj: Any) -> bool:
        path = paths.logical(path)
        # A glob is not meant for the format's own names, without which nothing can be rebuilt.
        is_meant = not paths.is_reserved(path) or path in self._patterns.entries
        if not (is_meant and self._patterns.matches(path)):
            return False
        if not path:
            raise MismatchError(
                "`exclude` leaves out the whole tree", "name the parts to leave out"
            )
        self._named.add(path)
        for visit in walk(obj, path):
            self._paths.append(visit.path)
            if visit.is_owned and has_identity(visit.kind):
                self._left_out.setdefault(id(visit.obj), (visit.path, visit.obj))
        return True

    def may_reach_into(self, path: str) -> bool:
        return self._patterns.may_match_under(path)

    def ids(self) -> set[int]:
        """Of the objects that it has left out."""
        return set(self._left_out)

    def path_of(self, obj: Any) -> str | None:
        """Where an object was left out, if it was."""
        return self._left_out[id(obj)][0] if id(obj) in self._left_out else None

    def check_ties(self, known: Callable[[Any], tuple[Node, str] | None]) -> None:
        for path, obj in self._left_out.values():
            kind = kind_of(obj)
            is_one = isinstance(kind, Trainable) or (path in self._named and not kind.stateful)
            if is_one and (kept := known(obj)):
                what = "tensor" if isinstance(kind, Trainable) else "object"
                raise MismatchError(
                    f"`exclude` leaves out {path} but not {kept[1]}, which is the same {what}, so "
                    "its data would still be saved",
                    "exclude both or neither",
                )

    def _known(self, root: Node) -> list[str]:
        return [*self._paths, *(path for path, _ in paths.walk(root))] if self.active else []

    def matched(self, root: Node) -> set[str]:
        return self._patterns.matched(self._known(root))

    def check_all_matched(self, root: Node, elsewhere: Iterable[str] = ()) -> None:
        """The patterns in `elsewhere` have matched on another rank."""
        self._patterns.check_all_matched(self._known(root), elsewhere)
