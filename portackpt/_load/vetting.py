"""The checks on each object that a file has built, before and after it is built."""

from __future__ import annotations

import itertools
from typing import Any

from .._errors import LimitError
from .._format import paths
from .._format.node import Node
from .._tree import fields, screening
from .._tree.kind import Kind, Parts, Unstorable
from . import refusals

# References can nest values further than links can, and Python frees some types recursively, in C.
MOST_LEVELS = 10_000


class Vetter:
    def __init__(self) -> None:
        self._levels: dict[int, int] = {}  # by id; the decoder keeps the objects alive
        self._built: list[tuple[Node, str, Kind, Any, Parts, Any]] = []

    def build(self, node: Node, path: str, kind: Kind, cls: Any, blank: Any, parts: Parts) -> Any:
        if kind.name == "dict" and not parts.extras:
            return kind.build(cls, blank, parts)
        fields.check(kind.name, parts)
        screening.screen(kind.name, cls, parts)
        made = kind.build(cls, blank, parts)
        kind.vet(made)
        self._built.append((node, path, kind, cls, parts, made))
        if not kind.has_state_view:
            self._count_levels(made, parts, path)
        return made

    def _count_levels(self, made: Any, parts: Parts, path: str) -> None:
        inside = map(id, itertools.chain(parts.items.values(), parts.extras.values()))
        levels = self._levels[id(made)] = 1 + max(
            filter(None, map(self._levels.get, inside)), default=0
        )
        if levels > MOST_LEVELS:
            raise LimitError(
                f"{paths.shown(paths.logical(path))} is nested more than {MOST_LEVELS:,} levels "
                "deep through references; flatten the tree"
            )

    def finish(self) -> None:
        """In a cycle, an object is built from parts that are only filled later."""
        built, self._built = self._built, []
        for node, path, kind, cls, parts, made in built:
            try:
                screening.screen(kind.name, cls, parts)
                kind.vet(made)
            except Unstorable as error:
                raise refusals.failed(node, path, error) from error
