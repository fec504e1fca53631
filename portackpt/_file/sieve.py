"""`Sieve`: which of many patterns could match a path, found without trying each of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class Sieve:
    """A pattern is known by its pieces, which are the texts between its wildcards.

    It can match only a text that starts with its first piece and has the others in their order. The
    sieve is a tree with one level for each piece.
    """

    __slots__ = ("_below", "_lengths", "_patterns")

    def __init__(self) -> None:
        self._patterns: list[str] = []  # those that have no further piece
        self._below: dict[str, Sieve] = {}
        self._lengths: set[int] = set()  # of the keys of `_below`

    def add(self, pattern: str, pieces: Sequence[str]) -> None:
        level = self
        for piece in pieces:
            if piece not in level._below:
                level._below[piece] = Sieve()
                level._lengths.add(len(piece))
            level = level._below[piece]
        level._patterns.append(pattern)

    def candidates(self, text: str) -> list[str]:
        found, pending = [], []
        for length in self._lengths:
            if length <= len(text) and (first := self._below.get(text[:length])):
                pending.append((first, length))
        for level, start in pending:  # it grows on the way
            found += level._patterns
            for piece in level._pieces_for(text, start) if level._below else ():
                if (at := text.find(piece, start)) >= 0:
                    pending.append((level._below[piece], at + len(piece)))
        return found

    def _pieces_for(self, text: str, start: int) -> Iterable[str]:
        """Where the pieces outnumber the text's own parts, those are looked up instead."""
        if len(self._below) <= len(self._lengths) * (len(text) - start):
            return self._below
        parts = {text[at : at + n] for n in self._lengths for at in range(start, len(text) - n + 1)}
        return filter(self._below.__contains__, parts)
