"""Adds to a checkpoint what Lightning leaves out: the random streams, and parameters' names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..._backends.rng import RNG
from ..._errors import naming, warn
from ..._storage import streams
from . import optimizers, packages


class ExactResume(*packages.each("Callback")):  # type: ignore[misc]
    """Saves `RNG()` for each rank, and has optimizer state follow its parameter's name.

    On resuming, Lightning always starts the training loader, which draws from the streams. The
    uninterrupted run did so too only if a new epoch is next. So the streams are set before that,
    and once more if it turns out that the saved epoch goes on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_failing = False
        self._forget()

    def _forget(self) -> None:
        self._streams: dict[str, Any] | None = None
        self._checkpoint: dict[str, Any] | None = None
        self._names: list[optimizers.Names | None] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_failing = False
        self._forget()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._forget()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._is_failing = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        own = RNG().state_dict()
        ranks: list[Any] = [own]
        # After an exception the other ranks may never get here, and the save must not wait.
        if trainer.world_size > 1 and torch.distributed.is_initialized() and not self._is_failing:
            ranks *= trainer.world_size
            torch.distributed.all_gather_object(ranks, own)
        checkpoint["callbacks"][self.state_key] = {"rng": ranks}
        checkpoint["optimizer_states"] = [
            optimizers.with_names(state, optimizer, pl_module)
            for state, optimizer in zip(
                checkpoint["optimizer_states"], trainer.optimizers, strict=True
            )
        ]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if self.state_key not in checkpoint["callbacks"]:
            if trainer.ckpt_path:
                warn(
                    f"{_file(trainer)}: it was saved without {self.state_key}, so the random "
                    "streams are not restored and optimizer state is matched by position"
                )
            return
        ranks = checkpoint["callbacks"][self.state_key]["rng"]
        if len(ranks) == trainer.world_size:
            self._streams = ranks[trainer.global_rank]
        else:
            warn(
                f"{_file(trainer)}: it has random streams for {len(ranks)} ranks but this run has "
                f"{trainer.world_size}, so they are not restored"
            )
        if trainer.max_steps != -1:
            _close_finished_epoch(checkpoint["loops"]["fit_loop"])
        self._checkpoint = checkpoint
        self._names = list(map(optimizers.take_names, checkpoint.get("optimizer_states", ())))
        if trainer.strategy.restore_checkpoint_after_setup:
            self.on_fit_start(trainer, pl_module)  # it has been called already

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None and any(self._names):
            # A generator runs when Lightning loads the state: after every other on_fit_start, in
            # which BaseFinetuning, for one, rebuilds the groups.
            checkpoint["optimizer_states"] = self._matched(checkpoint["optimizer_states"], trainer)
        self._set_streams()

    def _matched(self, states: list[dict[str, Any]], trainer: Any) -> Iterator[dict[str, Any]]:
        found = zip(states, self._names, trainer.optimizers, strict=False)
        for number, (state, names, optimizer) in enumerate(found):
            if names is not None:
                path, module = f"optimizer_states/{number}", trainer.lightning_module
                with naming(_file(trainer)):
                    state = optimizers.matched(state, names, optimizer, module, path)
            yield state

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if index > 0:
            self._set_streams()
        self._streams = None

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._set_streams()
        self._streams = None

    def _set_streams(self) -> None:
        if self._streams is not None:
            RNG().load_state_dict(self._streams)


def _close_finished_epoch(loop: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would go back into that epoch, and add a batch to it."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["ready"]:
        for count in epochs["total"], epochs["current"]:
            count["completed"] = count["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def _file(trainer: Any) -> str:
    return streams.name_of(trainer.ckpt_path or "the checkpoint")
