"""Names that differ only in their numbers, written once: layers.{0..47}.weight."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

_SHORTEST = 4
_MOST_RUNS = 6
_MOST_NUMBERS = 8
# The digits of an escape such as %25 are no number.
_NUMBER = re.compile(r"([0-9](?<!%.)(?<!%..)[0-9]{0,17})")
_NUMERAL = re.compile(r"[0-9]{1,18}")
_NO_DIGITS = str.maketrans("", "", "0123456789")

Fold = tuple[str, list[int]]  # a label, and the positions of the names that it stands for
_Split = tuple[list[str], int]  # a name as text, number, text ... text; and its position


def unfolded(names: Sequence[str]) -> list[Fold]:
    return [(name, [position]) for position, name in enumerate(names)]


def fold(names: Sequence[str], forms: Sequence[object]) -> list[Fold]:
    """Only names of the same form fold together. A fold takes the place of its first name."""
    if len(names) < _SHORTEST:
        return unfolded(names)
    if len(set(forms)) == 1 and all(map(_NUMERAL.fullmatch, names)):  # as in a long ModuleList
        return _folded("", {name: [position] for position, name in enumerate(names)}, "")
    # This first sorting is rough but cheap, and most names that will not fold end with it.
    rough = list(zip("/".join(names).translate(_NO_DIGITS).split("/"), forms, strict=True))
    counts = Counter(rough)
    if max(counts.values()) < _SHORTEST:
        return unfolded(names)
    folds: list[Fold] = []
    alike: dict[object, list[_Split]] = {}
    for position, key in enumerate(rough):
        name = names[position]
        if counts[key] < _SHORTEST or len(parts := _NUMBER.split(name)) > 2 * _MOST_NUMBERS + 1:
            folds.append((name, [position]))
        else:
            alike.setdefault((key[1], *parts[::2]), []).append((parts, position))
    for members in alike.values():
        folds += _fold_from(members, 0)
    return sorted(folds, key=lambda each: min(each[1]))


def _fold_from(members: list[_Split], start: int) -> list[Fold]:
    """Folds of the names' parts from `start` on. They agree in all that comes before."""
    parts, position = members[0]
    if len(members) == 1:
        return [("".join(parts[start:]), [position])]
    if start + 3 == len(parts):  # the last number, which each member has to itself
        return _folded(parts[start], {each[-2]: [at] for each, at in members}, parts[-1])
    by_number: dict[str, list[_Split]] = {}
    for member in members:
        by_number.setdefault(member[0][start + 1], []).append(member)
    by_rest: dict[str, dict[str, list[int]]] = {}
    for number, some in by_number.items():
        for rest, positions in _fold_from(some, start + 2):
            by_rest.setdefault(rest, {})[number] = positions
    return [each for rest, found in by_rest.items() for each in _folded(parts[start], found, rest)]


def _folded(before: str, found: dict[str, list[int]], after: str) -> list[Fold]:
    """`found` has the positions for each number that stands between the two texts."""
    if len(found) < _SHORTEST:
        return [(before + number + after, positions) for number, positions in found.items()]
    numbers = sorted(found, key=int)
    positions = [position for number in numbers for position in found[number]]
    return [(f"{before}{{{_ranges(numbers)}}}{after}", positions)]


def _ranges(numbers: list[str]) -> str:
    """As a shell spells them: 0..47, 0..46..2 or 0,1,5..9."""
    values = list(map(int, numbers))
    runs = []
    first = 0
    while first < len(values):
        last = min(first + 1, len(values) - 1)
        step = values[last] - values[first]
        while last + 1 < len(values) and values[last + 1] - values[last] == step:
            last += 1
        if step and last - first >= 2:
            runs.append(f"{numbers[first]}..{numbers[last]}" + (f"..{step}" if step > 1 else ""))
            first = last + 1
        else:
            runs.append(numbers[first])
            first += 1
    return ",".join(runs if len(runs) <= _MOST_RUNS else [*runs[:3], "...", runs[-1]])
