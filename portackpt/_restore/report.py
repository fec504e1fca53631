from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

_SHOWN = 10


@dataclass(frozen=True)
class Difference:
    """Something that is not the same in the file and in the target, and is no error."""

    path: str
    saved: object
    current: object

    def __str__(self) -> str:
        return f"{self.path or 'the root'}: {self.saved} in the file, {self.current} in the target"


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

    def __repr__(self) -> str:
        sections: dict[str, Sequence[object]] = {
            "missing": self.missing,
            "unexpected": self.unexpected,
            "mismatched": self.mismatched,
            "skipped": self.skipped,
            "renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "differences": self.differences,
        }
        lines = [f"RestoreReport: {len(self.restored)} restored"]
        for title, entries in sections.items():
            if entries:
                lines.append(f"  {title} ({len(entries)}):")
                lines += [f"    {entry}" for entry in entries[:_SHOWN]]
                lines += [f"    and {len(entries) - _SHOWN} more"] if entries[_SHOWN:] else []
        return "\n".join(lines)
