"""The edits of one restore."""

from __future__ import annotations

from typing import Any

from ..._engine.findings import Advice, Refusal, globs
from ..._engine.ledger import Ledger
from ..._engine.planner import Request
from ..._file import paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.renaming import Renaming
from ..._storage.ranks import ALONE, Ranks
from . import suggestions
from .editor import Editor, checked
from .kinds import Concat
from .target import Target


class Edits:
    def __init__(self, edits: Any, target: Any, renaming: Renaming, ranks: Ranks) -> None:
        self._edits, self._target, self._ranks = checked(edits), Target(target, renaming), ranks
        if ranks.count > 1 and any(each._needs_target for each in self._edits):
            self._target.share_forms(ranks)

    @property
    def joins_tensors(self) -> bool:
        """Then one rank's own tree may have the optimizer state of only some of the parts."""
        return any(isinstance(each, Concat) for each in self._edits)

    def apply(self, file: File) -> None:
        self._editor = Editor(file, self._edits, self._target, self._target.may_train)
        if self._ranks.count == 1:  # before the errors that would follow from a typo
            self._editor.check_all_matched(ALONE)

    def account(self, request: Request, ledger: Ledger) -> None:
        """Refuses the state that could not follow, and puts the edits in the report."""
        if not self._edits:
            return
        self._editor.check_all_matched(self._ranks)
        report, made = ledger.report, self._editor.made
        skipped = tuple(f"{path}/" for path in report.skipped)
        stuck = {
            path: problem
            for _, path, problem in self._editor.stuck
            if (not request.selection or request.selection.reaches(path))
            and not f"{path}/".startswith(skipped)
        }
        for number, problem in enumerate(dict.fromkeys(stuck.values())):
            remedy = f"start that state afresh with exclude={globs(list(stuck))!r}"
            if any(each.optimizer in stuck for each in self._editor.stuck):
                remedy += (
                    ", and exclude the scheduler too. If the file holds a plain state dict, you "
                    "can keep "
                )
                remedy += (
                    "the state: restore the run without edits, save it with portackpt, and edit "
                    "that file"
                )
            ledger.add(Refusal(problem, "" if number else remedy))
        sources = {new: old for old, new in report.renamed.items()}
        for path in report.restored:
            if edits := made.get(paths.canonical(sources.get(path, path))):
                report.edited[path] = edits

    def suggest(self, top: Entry, request: Request, ledger: Ledger) -> None:
        report = ledger.report
        for refusal in suggestions.untransposed(top, self._target, report):
            ledger.add(refusal)
        will_fail = request.strict or not report.restored
        if not (will_fail and (report.mismatched or (report.missing and report.unexpected))):
            return
        if text := suggestions.advice(top, self._target, report, self._edits):
            ledger.add(Advice(text))
