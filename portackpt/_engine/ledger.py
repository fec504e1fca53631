"""The one account of a restore: what becomes of each entry, the report, and one error for all."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from .._errors import MismatchError
from .._file import paths
from .._file.entry import Entry
from .._file.node import Node
from .._printable import listed
from .._report import Difference, RestoreReport
from . import findings
from .coverage import Coverage
from .planner import Request

_HINTS = 30  # finding near names is slow, so only the first few missing ones get one


def _short(value: object) -> str:
    try:
        return textwrap.shorten(str(value)[:1000], 100, placeholder=" ...")
    except ValueError:  # Python does not print an integer of thousands of digits
        return "a huge number"


class _Problem(NamedTuple):
    text: str
    remedy: str = ""  # one that keeps the saved state
    path: str | None = None


class Stray(NamedTuple):
    """What the file has and this rank's target has no place for."""

    path: str
    origin: object  # of its node, since the ranks may each have their own at one path


class Ledger:
    _top: Entry  # these two are known once it is closed
    _read: set[Node]

    def __init__(self, request: Request) -> None:
        self._request = request
        self.report, self.coverage = RestoreReport(), Coverage()
        self._advice: set[str] = set()  # for an error about names
        self._refusals: list[findings.Refusal] = []
        self._problems: list[_Problem] = []  # errors unless strict=False
        self._lost: defaultdict[str, list[str]] = defaultdict(list)  # paths, by their remedy
        self._sources: set[str] = set()  # the file's paths that are restored
        self._missing: dict[str, Any] = {}  # the target's objects, also at excluded paths

    def add(self, finding: findings.Finding) -> None:
        report, coverage = self.report, self.coverage
        match finding:
            case findings.Restored():
                self.add_restored(*finding)
            case findings.Matched(entry):
                coverage.mark_matched(entry)
            case findings.Kept(entry, path):
                coverage.mark_named(entry)
                if path is not None:
                    report.restored.remove(path)
            case Difference():
                report.differences.append(finding)
            case findings.Skipped(entry):
                coverage.mark_named(entry)
                report.skipped.append(entry.path)
            case findings.Missing(path, above, obj) if above is None or above.is_selected:
                self._missing[path] = obj
                report.missing += [] if self._request.excludes(path) else [path]
            case findings.Unexpected(path, entry):
                coverage.mark_named(entry)
                report.unexpected.append(path)
            case findings.Mismatch(path, saved, current, remedy, entry):
                coverage.mark_named(entry)
                report.mismatched.append(path)
                text = f"{paths.shown(path)} is {saved} in the file but {current} in the target"
                self._problems.append(_Problem(text, remedy, path))
            case findings.Lost(path, saved, current, remedy, entry):
                coverage.mark_named(entry)
                if not self._request.excludes(path):
                    report.differences.append(Difference(path, saved, current))
                    self._lost[remedy].append(path)
            case findings.MaybeLost(site, remedy):
                coverage.suspect(site, remedy)
            case findings.Refusal(problem, remedy, entry):
                coverage.mark_named(entry)
                if finding.only_if_strict:
                    self._problems.append(_Problem(problem, remedy))
                else:
                    self._refusals.append(finding)
            case findings.Advice(remedy, None):
                self._advice.add(remedy)
            case findings.Advice(remedy, str(above)):
                latest = self._problems[-1].path if self._problems else None
                if latest is not None and f"{latest}/".startswith(paths.join(above, "")):
                    self._problems[-1] = self._problems[-1]._replace(remedy=remedy)

    def add_restored(self, path: str | None, source: str) -> None:
        self._sources.add(source)
        if path is None:
            return
        self.report.restored.append(path)
        if source != path and paths.canonical(source) != paths.canonical(path):
            self.report.renamed[source] = path

    def take_missing(self, is_restored: Callable[[Any], bool]) -> dict[str, Any]:
        """The objects that the file lacks, by path. Those that are restored are not reported."""
        missing, self._missing = self._missing, {}
        tied = {path for path, obj in missing.items() if obj is not None and is_restored(obj)}
        self.report.missing = [path for path in self.report.missing if path not in tied]
        return missing

    def close(self, top: Entry, read: set[Node], paired: Container[Node], target: Any) -> None:
        """Account for the entries that no finding has named, given what the plan will `read`."""
        self._top, self._read = top, read
        self._refusals = [each for each in self._refusals if read.issuperset(each.only_if_read)]
        for finding in self.coverage.unaccounted(top, read, paired, target):
            self.add(finding)

    def _stray(self, path: str) -> tuple[Stray, Node | None]:
        file = self._top.file
        found = Entry(file, file.root).find(path)
        node = found.node if found else None
        return Stray(path, file.origin(node)), node

    def strays(self) -> list[Stray]:
        absent = {d.path for d in self.report.differences if d.current is findings.NOTHING}
        lost = (path for each in self._lost.values() for path in each if path in absent)
        return [self._stray(path)[0] for path in (*self.report.unexpected, *lost)]

    def claimed(self, strays: Iterable[Stray]) -> set[Stray]:
        """Those of other ranks that this one restores."""
        sources, found = set(map(paths.canonical, self._sources)), set()
        for stray in strays:
            own, node = self._stray(stray.path)
            steps = paths.canonical(stray.path).split("/")
            is_taken = any("/".join(steps[:n]) in sources for n in range(len(steps), 0, -1))
            if own == stray and (is_taken or node in self._read):
                found.add(stray)
        return found

    def drop_strays(self, strays: set[Stray]) -> None:
        """Other ranks restore these."""
        report, gone = self.report, {s.path for s in self.strays() if s in strays}
        report.unexpected = [path for path in report.unexpected if path not in gone]
        report.differences = [each for each in report.differences if each.path not in gone]
        left = {remedy: [p for p in lost if p not in gone] for remedy, lost in self._lost.items()}
        self._lost = defaultdict(list, {remedy: lost for remedy, lost in left.items() if lost})

    def advised(self, remedy: str) -> str:
        return "; ".join(filter(None, [remedy, *sorted(self._advice)]))

    def is_blank(self) -> bool:
        return not (self.report.restored or self._problems or self._refusals or self._lost)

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
            exclude = "`exclude`" if (found := findings.globs(lost))[12:] else f"exclude={found!r}"
            problems.append(_Problem(text, f"{remedy}, or skip {them} with {exclude}"))
        return problems

    def raise_if_unfit(self) -> None:
        report = self.report
        problems = [_Problem(each.problem, each.remedy) for each in self._refusals]
        if self._request.strict or not report.restored:
            problems += self._problems + self._losses()
            for count, path in enumerate(report.missing):
                hint = paths.near(path, report.unexpected) if count < _HINTS else ""
                problems.append(_Problem(f"{paths.shown(path)} is missing from the file{hint}"))
            problems += (
                _Problem(f"{p} is in the file but not in the target") for p in report.unexpected
            )
            if report.missing and report.skipped:
                self._advice.add(f"the file also has {listed(report.skipped, 5)}")
        if len(problems) == 1:
            skip = "pass strict=False to skip it" if report.restored else "check the file"
            usual = f"build the target as it was when it was saved, or {skip}"
            raise MismatchError(problems[0].text, self.advised(problems[0].remedy or usual))
        if problems:
            rest = "`select` or strict=False to skip the rest"
            rest = rest if report.restored else "check that it is the right file"
            usual = f"use `rename` for what has moved, and {rest}"
            remedy = self.advised("" if all(each.remedy for each in problems) else usual)
            lines = "".join(f"\n  {'; '.join(filter(None, each[:2]))}" for each in problems)
            problem = f"{len(problems)} mismatches, so nothing was restored:{lines}"
            raise MismatchError(problem, remedy and f"\n{remedy}")
