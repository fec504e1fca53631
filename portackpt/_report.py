from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ._notebook import section
from ._printable import printable

_SHOWN_IN_TEXT = 10
_SHOWN_IN_HTML = 2000


@dataclass(frozen=True)
class Difference:
    """Something that is not the same in the file and in the target, and is no error."""

    path: str
    saved: object
    current: object

    def __str__(self) -> str:
        where = self.path or "the root"
        return printable(f"{where}: {self.saved} in the file, {self.current} in the target")


@dataclass(repr=False)
class RestoreReport:
    """What `restore` did. Paths are the target's, except for what only the file has."""

    restored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # in the target but not in the file
    unexpected: list[str] = field(default_factory=list)  # in the file but not in the target
    mismatched: list[str] = field(default_factory=list)  # in both, but of another shape or kind
    skipped: list[str] = field(default_factory=list)  # top-level entries that the target left out
    renamed: dict[str, str] = field(default_factory=dict)  # from the file's path to the target's
    differences: list[Difference] = field(default_factory=list)
    edited: dict[str, tuple[object, ...]] = field(default_factory=dict)  # with its edits, in order

    def _unusual(self) -> dict[str, Sequence[object]]:
        sections: dict[str, Sequence[object]] = {
            "missing": self.missing,
            "unexpected": self.unexpected,
            "mismatched": self.mismatched,
            "skipped": self.skipped,
            "renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "edited": [f"{p}: {', '.join(map(repr, edits))}" for p, edits in self.edited.items()],
            "differences": self.differences,
        }
        return {title: entries for title, entries in sections.items() if entries}

    def __repr__(self) -> str:
        lines = [f"RestoreReport: {len(self.restored)} restored"]
        for title, entries in self._unusual().items():
            lines.append(f"  {title} ({len(entries)}):")
            lines += [f"    {line}" for line in _first(entries, _SHOWN_IN_TEXT)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        sections = (
            section(
                f"{title} ({len(entries)})",
                _first(entries, _SHOWN_IN_HTML),
                is_open=entries is not self.restored,
            )
            for title, entries in {"restored": self.restored, **self._unusual()}.items()
        )
        return f"<div><strong>RestoreReport</strong>{''.join(sections)}</div>"


def _first(entries: Sequence[object], count: int) -> list[str]:
    lines = [printable(str(entry) or "the root") for entry in entries[:count]]
    return [*lines, f"and {len(entries) - count} more"] if entries[count:] else lines
