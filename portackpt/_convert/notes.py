"""The lines that say what a conversion could not keep."""

from __future__ import annotations

from collections import defaultdict

_MOST_NAMED = 5


class Notes:
    """One line for each kind of loss, however many entries it concerns."""

    def __init__(self) -> None:
        self._names: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def add(self, what: str, *names: str) -> None:
        self._names[what].update(dict.fromkeys(names))

    def lines(self) -> list[str]:
        return [
            f"{what}: {listed(list(names))}" if names else what
            for what, names in self._names.items()
        ]


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
