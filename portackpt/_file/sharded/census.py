"""What the coordinator knows of the ranks' trees before it sees any value.

Its work is in proportion to the distinct structures and the ways to shard, and not to their product
with the ranks.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from ..share import Point
from .outline import WHOLE, ArrayForm, Cut, Row
from .tables import Box


class Structure:
    """The rows that some ranks have in common."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.ranks: list[int] = []
        self.cut_at = {path: form.cut for path, _, form in rows if type(form) is ArrayForm}
        self.contested: list[int] = []  # arrays that several teams have, and that are compared

    @functools.cached_property
    def parents(self) -> dict[int, list[int]]:
        found: defaultdict[int, list[int]] = defaultdict(list)
        for number, (_, _, form) in enumerate(self.rows):
            for _, child in form if type(form) is list else ():
                found[child].append(number)
        return found


class Census:
    def __init__(self, structures: Sequence[Structure], cuts: Sequence[list[Cut]]) -> None:
        """Both have an item for each rank. Ranks with equal rows have the same `Structure`."""
        self.structure_of, self.cuts = structures, cuts
        self.structures = list(dict.fromkeys(structures))
        self._members: defaultdict[int, dict[Structure, list[int]]] = defaultdict(dict)
        for rank, structure in enumerate(structures):
            structure.ranks.append(rank)
            for team in {cut.team for cut in cuts[rank]}:
                self._members[team].setdefault(structure, []).append(rank)
        self._find_contested()

    def _find_contested(self) -> None:
        first: dict[str, set[int]] = {}
        contested = set()
        for structure in self.structures:
            by_cut = zip(*(self.cuts[rank] for rank in structure.ranks), strict=True)
            teams = [{cut.team for cut in cuts} for cuts in by_cut]
            for path, cut in structure.cut_at.items():
                if len(teams[cut]) > 1 or first.setdefault(path, teams[cut]) != teams[cut]:
                    contested.add(path)
        for structure in self.structures if contested else ():
            structure.contested = [
                number
                for number, (path, _, form) in enumerate(structure.rows)
                if path in contested and type(form) is ArrayForm
            ]

    def cutting(self, team: int, path: str) -> tuple[int | None, ...]:
        """It is equal for two arrays if the team has cut them alike."""
        return tuple([structure.cut_at.get(path) for structure in self._members[team]])

    def chunks(self, team: int, path: str, shape: Point) -> list[tuple[Box, int]]:
        """Each chunk of the team's array, and the rank that writes it."""
        found = []
        for structure, ranks in self._members[team].items():
            for rank in ranks if path in structure.cut_at else ():
                owner, box = self.cuts[rank][structure.cut_at[path]]
                if owner == team and box:
                    found.append((((0,) * len(shape), shape) if box == WHOLE else box, rank))
        return sorted(found)
