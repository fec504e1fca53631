"""The lines that say what a conversion could not keep."""

from __future__ import annotations

from collections import defaultdict

from .._printable import listed

_MOST_NAMED = 5


class Notes:
    """One line for each kind of loss, however many entries it concerns."""

    def __init__(self) -> None:
        self._names: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.unsaid: tuple[str, ...] = ()  # kinds that are no loss after all

    def add(self, what: str, *names: str) -> None:
        self._names[what].update(dict.fromkeys(names))

    def lines(self) -> list[str]:
        return [
            f"{what}: {listed(list(names), _MOST_NAMED)}" if names else what
            for what, names in self._names.items()
            if what not in self.unsaid
        ]
