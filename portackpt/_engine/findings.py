"""What matching finds: the report, and one error for all that does not fit."""

from __future__ import annotations

import contextlib
import glob
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._errors import MismatchError, warn
from .._file import paths
from .._file.descriptions import with_article
from .._file.entry import Entry
from .._file.selection import Selection
from .._printable import listed
from .._report import Difference, RestoreReport
from . import registry
from .leaf import Leaf

NOTHING = "nothing"
TAKE_SHAPE = "pass attributes=True to take what was saved"
_HINTS = 30  # finding near names is slow, so only the first few missing ones get one


def how_to_replace(path: str) -> str:
    """For a value in a tuple, or at the root, where a container would change its path."""
    return "hold it in a list, or use `load`" if path else "use `load`"


def describe(obj: Any) -> str:
    if isinstance(kind := registry.kind_of(obj), Leaf):
        return kind.describe(obj)
    return "None" if obj is None else with_article(type(obj).__name__)


def _short(value: object) -> str:
    try:
        return textwrap.shorten(str(value)[:1000], 100, placeholder=" ...")
    except ValueError:  # Python does not print an integer of thousands of digits
        return "a huge number"


def _globs(found: list[str]) -> list[str]:
    """For `exclude`. Many layers differ alike, so a long list has a star for each number."""
    exact = list(map(glob.escape, found))
    starred = (re.sub(r"(?<=/)\d+(?=/)", "*", path) for path in exact)
    return list(dict.fromkeys(starred)) if exact[5:] else exact


class _Problem(NamedTuple):
    text: str
    remedy: str = ""  # one that keeps the saved state
    is_refusal: bool = False  # it is an error even with strict=False, and `text` has the remedy


class Findings:
    def __init__(self, file: str, strict: bool, selection: Selection | None) -> None:
        self._file, self.strict, self._selection = file, strict, selection
        self.report = RestoreReport()
        self.advice: set[str] = set()  # for an error about names
        self._problems: list[_Problem] = []
        self._lost: defaultdict[str, list[str]] = defaultdict(list)  # paths, by their remedy

    def excludes(self, path: str) -> bool:
        return self._selection is not None and self._selection.excludes(path)

    def restored(self, path: str, saved_path: str) -> None:
        self.report.restored.append(path)
        if saved_path != path and paths.canonical(saved_path) != paths.canonical(path):
            self.report.renamed[saved_path] = path

    def missing(self, path: str, above: Entry) -> None:
        """`above` is the nearest place that the file has. Outside `select` nothing is missing."""
        if above.is_selected and not self.excludes(path):
            self.report.missing.append(path)

    def mismatched(self, path: str, saved: str, current: str, remedy: str = "") -> None:
        self.report.mismatched.append(path)
        self.misfit(
            f"{paths.shown(path)} is {saved} in the file but {current} in the target", remedy
        )

    def differs(self, path: str, saved: object, current: object) -> None:
        self.report.differences.append(Difference(path, saved, current))

    def lost(self, path: str, saved: object, current: object, remedy: str) -> None:
        """Saved state that has no place in the target, or that may not be meant for it."""
        if not self.excludes(path):
            self.differs(path, saved, current)
            self._lost[remedy].append(path)

    def misfit(self, message: str, remedy: str = "") -> None:
        """An error unless strict=False."""
        self._problems.append(_Problem(message, remedy))

    def refuse(self, message: str) -> None:
        self._problems.append(_Problem(message, is_refusal=True))

    def tied(self, one: str, other: str) -> None:
        self.refuse(
            f"{one} and {other} are tied in the target but differ in the file; untie them, "
            "or restore only one with `select`"
        )

    @contextlib.contextmanager
    def advising(self, remedy: str) -> Iterator[None]:
        """Gives this remedy to the last of what the block finds wrong."""
        before = len(self._problems)
        yield
        if self._problems[before:]:
            self._problems[-1] = self._problems[-1]._replace(remedy=remedy)

    def reordered(self, path: str, remedy: str) -> None:
        self.refuse(
            f"the state of {paths.shown(path)} is known only by position, but the model now has "
            f"its parameters in another order; {remedy}, or leave it alone with "
            f"exclude={_globs([path])!r}"
        )

    def warn_of_positions(self, path: str, remedy: str = "") -> None:
        remedy = remedy or "save the optimizer itself beside its model to have them matched by path"
        warn(
            f"{self._file}: the state of {paths.shown(path)} is matched by position, so the "
            f"parameters must be in the order in which they were saved; {remedy}"
        )

    def _losses(self) -> list[_Problem]:
        shown = {each.path: each for each in self.report.differences}
        problems = []
        for remedy, lost in self._lost.items():
            first, others = shown[lost[0]], list(map(paths.shown, lost[1:]))
            text = (
                f"{paths.shown(first.path)} is {_short(first.saved)} in the file but "
                f"{_short(first.current)} in the target"
            )
            text += f", and likewise {listed(others, 5)}" if others else ""
            them = "them" if others else "it"
            exclude = "`exclude`" if (globs := _globs(lost))[12:] else f"exclude={globs!r}"
            problems.append(_Problem(text, f"{remedy}, or leave {them} alone with {exclude}"))
        return problems

    def advised(self, message: str) -> str:
        return "; ".join([message, *sorted(filter(None, self.advice))])

    def is_blank(self) -> bool:
        return not (self.report.restored or self._problems or self._lost)

    def raise_if_unfit(self) -> None:
        report = self.report
        problems = [each for each in self._problems if each.is_refusal]
        if self.strict or not report.restored:
            problems += [each for each in self._problems if not each.is_refusal] + self._losses()
            for count, path in enumerate(report.missing):
                hint = paths.near(path, report.unexpected) if count < _HINTS else ""
                problems.append(_Problem(f"{paths.shown(path)} is missing from the file{hint}"))
            problems += (
                _Problem(f"{p} is in the file but not in the target") for p in report.unexpected
            )
            if report.missing and report.skipped:
                self.advice.add(f"the file also has {listed(report.skipped, 5)}")
        lines = [f"{text}; {remedy}" if remedy else text for text, remedy, _ in problems]
        if len(problems) == 1 and not (problems[0].remedy or problems[0].is_refusal):
            skip = ", or pass strict=False to skip it" if report.restored else ", or check the file"
            lines[0] += f"; build the target as it was when it was saved{skip}"
        if len(lines) == 1:
            raise MismatchError(self.advised(lines[0]))
        if lines:
            remedy = (
                "; use `rename` for what has moved, and `select` or strict=False to skip the rest"
            )
            remedy = "" if all(each.remedy for each in problems) else remedy
            remedy = self.advised(remedy)
            text = "".join(f"\n  {line}" for line in lines)
            raise MismatchError(f"{len(lines)} mismatches, so nothing was restored{remedy}:{text}")
