from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ._notebook import section
from ._printable import printable

_SHOWN_IN_TEXT = 10
_SHOWN_IN_HTML = 2000


@dataclass(frozen=True)
class Difference:
    """A harmless difference between the file and the target.

    `restore` lists these in its report's `differences`. The target has kept its
    own value, such as a dropout rate that you changed. The exception is a
    setting of a tensor subclass, such as its layout, which comes from the file.

    Attributes:
        path: The value's path.
        saved: The value in the file, or a description of it.
        current: The value in the target, or a description of it.

    Examples:
        >>> import portackpt, torch
        >>> def build(rate):
        ...     layers = torch.nn.Linear(4, 2), torch.nn.Dropout(rate)
        ...     return torch.nn.Sequential(*layers)
        >>> portackpt.save(build(0.5), "model.h5")
        >>> portackpt.restore(build(0.1), "model.h5").differences
        [Difference(path='1/p', saved=0.5, current=0.1)]
    """

    path: str
    saved: object
    current: object

    def __str__(self) -> str:
        where = self.path or "the root"
        return printable(f"{where}: {self.saved} in the file, {self.current} in the target")


@dataclass(repr=False)
class RestoreReport:
    """What `restore` did with each path. Print it to see a summary.

    Paths are the target's, except for what only the file has. Anything that
    would be `missing`, `unexpected` or `mismatched` is an error unless you pass
    `strict=False`.

    Attributes:
        restored: The paths that were filled from the file.
        missing: The paths that the target has and the file lacks.
        unexpected: The paths that the file has and the target lacks.
        mismatched: The paths that both have, but with another shape or type.
        skipped: The file's top-level entries that the target left out.
        renamed: A dict from each renamed path of the file to the target's path.
        differences: A `Difference` for each value that the target has kept
            although the file has another, such as a dropout rate or a dtype.
        edited: A dict from each edited path to the edits that made it, in
            order.

    Examples:
        >>> import portackpt, torch
        >>> portackpt.save(torch.nn.Linear(4, 2, bias=False), "model.h5")
        >>> model = torch.nn.Linear(4, 2)
        >>> report = portackpt.restore(model, "model.h5", strict=False)
        >>> report.restored, report.missing
        (['weight'], ['bias'])
    """

    restored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    edited: dict[str, tuple[object, ...]] = field(default_factory=dict)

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
