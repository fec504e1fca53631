"""The steps of `ReduceLROnPlateau` that Lightning drops when it resumes.

It takes an epoch's step after that epoch's checkpoint is saved, and takes none at the end of an
epoch that it counts as restarted. So a run that is resumed often would never lower its rate.
"""

from __future__ import annotations

from typing import Any


def _schedulers(trainer: Any) -> list[Any]:
    configs = (
        trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    )
    return [each for each in configs if each.reduce_on_plateau and each.interval == "epoch"]


def _monitored(trainer: Any) -> dict[str, Any]:
    return {c.monitor: trainer.callback_metrics.get(c.monitor) for c in _schedulers(trainer)}


class Plateaus:
    def __init__(self) -> None:
        self.owed: dict[int, dict[str, float]] = {}  # the monitored values, by epoch
        self._skipped: int | None = None
        self._earlier: dict[str, Any] = {}

    def _of_this_epoch(self, trainer: Any) -> dict[str, float]:
        """Lightning keeps showing a value until it is logged again."""
        found = _monitored(trainer).items()
        return {name: float(value) for name, value in found if value is not self._earlier.get(name)}

    def to_save(self, trainer: Any, epochs: dict[str, int]) -> dict[int, dict[str, float]]:
        if not (trainer.is_last_batch and epochs["completed"] < epochs["ready"]):
            return {}
        epoch = trainer.current_epoch
        values = self.owed.get(epoch, {}) | self._of_this_epoch(trainer)
        return {epoch: values} if values else {}

    def end_epoch(self, trainer: Any) -> None:
        if not trainer.fit_loop.restarting:
            self.owed.pop(trainer.current_epoch, None)
        elif trainer.is_last_batch:
            self._skipped = trainer.current_epoch

    def catch_up(self, trainer: Any) -> None:
        """Call it between epochs."""
        if (skipped := self._skipped) is not None:
            self.owed[skipped] = self.owed.get(skipped, {}) | self._of_this_epoch(trainer)
        for epoch in sorted(each for each in self.owed if each < trainer.current_epoch):
            values = self.owed.pop(epoch)
            for each in _schedulers(trainer):
                if each.monitor in values and (epoch + 1) % each.frequency == 0:
                    trainer.lightning_module.lr_scheduler_step(each.scheduler, values[each.monitor])
        self._skipped, self._earlier = None, _monitored(trainer)
