"""Names that differ only in their numbers, written once: layers.{0..47}.weight."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

_SHORTEST = 4
_MOST_RUNS = 6
_MOST_NUMBERS = 8
# Not the digits of an escape such as %25, and none too long to be a counter.
_NUMBER = re.compile(r"(?<![0-9%])(?<!%[0-9A-F])([0-9]{1,18})(?![0-9])")
_NO_DIGITS = str.maketrans("", "", "0123456789")

Fold = tuple[str, list[int]]  # a label, and the positions of the names that it stands for
_Split = tuple[list[str], int]  # a name as text, number, text ... text; and its position


def fold(names: Sequence[str], forms: Sequence[object]) -> list[Fold]:
    """Only names of the same form fold together. A fold takes the place of its first name."""
    # This first sorting is rough but cheap, and most names that will not fold end with it.
    rough = list(zip("/".join(names).translate(_NO_DIGITS).split("/"), forms, strict=True))
    counts = Counter(rough)
    folds: list[Fold] = []
    alike: dict[object, list[_Split]] = {}
    for position, key in enumerate(rough):
        name = names[position]
        if counts[key] < _SHORTEST or len(parts := _NUMBER.split(name)) > 2 * _MOST_NUMBERS + 1:
            folds.append((name, [position]))
        else:
            alike.setdefault((key[1], *parts[::2]), []).append((parts, position))
    if not alike:
        return folds
    for members in alike.values():
        folds += _fold_from(members, 0)
    return sorted(folds, key=lambda each: min(each[1]))


def _fold_from(members: list[_Split], start: int) -> list[Fold]:
    """Folds of the names' parts from `start` on. They agree in all that comes before."""
    parts, position = members[0]
    if len(members) == 1:
        return [("".join(parts[start:]), [position])]
    by_number: dict[str, list[_Split]] = {}
    for member in members:
        by_number.setdefault(member[0][start + 1], []).append(member)
    by_rest: dict[str, dict[str, list[int]]] = {}
    for number, some in by_number.items():
        for rest, positions in _fold_from(some, start + 2):
            by_rest.setdefault(rest, {})[number] = positions
    folds: list[Fold] = []
    for rest, found in by_rest.items():
        if len(found) < _SHORTEST:
            folds += [(parts[start] + number + rest, each) for number, each in found.items()]
            continue
        numbers = sorted(found, key=int)
        positions = [position for number in numbers for position in found[number]]
        folds.append((f"{parts[start]}{{{_ranges(numbers)}}}{rest}", positions))
    return folds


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
