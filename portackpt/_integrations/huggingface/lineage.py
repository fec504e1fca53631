"""Which folders are a run's own past. A name does not tell, since attempts use the same names."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

TRAINER_STATE = "trainer_state.json"
# The Trainer does not upload a name that starts with an underscore.
ASIDE = "_set-aside-"


def _state_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / TRAINER_STATE).read_bytes(), parse_constant=str))
    except (OSError, ValueError):
        return {}


class Lineage:
    """That of the folder which a run resumes from. Without one, the run has no past."""

    def __init__(self, resumed: Path | None = None) -> None:
        self.resumed = resumed
        self._state = _state_in(resumed) if resumed else {}
        self._named_best = Path(self._state.get("best_model_checkpoint") or "")

    def _continues(self, folder: Path) -> bool:
        log = _state_in(folder).get("log_history", [])
        return bool(self._state.get("log_history", [])[: len(log)] == log)

    def includes(self, folder: Path, step: int) -> bool:
        if self.resumed is None or step > self._state.get("global_step", -1):
            return False
        return folder.parent.samefile(self.resumed.parent) or self._continues(folder)

    @property
    def best_step(self) -> int | None:
        """The step of the best model so far, if that was saved."""
        step = self._state.get("best_global_step")
        return step if self._named_best.name == f"checkpoint-{step}" else None

    def find_best(self, run: Path) -> Path | None:
        """Where that model is now: the folder of its step which has the same best metric."""
        if self.resumed is None or self.best_step is None:
            return None
        runs = [run, self._named_best.parent, self.resumed.parent]
        runs += [aside for each in runs for aside in sorted(each.glob(f"{ASIDE}*"))]
        folders = [each / self._named_best.name for each in runs]
        metric = self._state["best_metric"]
        found = [each for each in folders if _state_in(each).get("best_metric", ()) == metric]
        return max(found, key=self._continues, default=None)
