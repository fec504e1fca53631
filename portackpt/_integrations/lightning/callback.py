"""Adds to a checkpoint what Lightning leaves out: the random streams, and parameters' names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..._backends.rng import RNG
from ..._errors import naming, warn
from ..._storage import streams
from .. import counters
from ..reseeding import reseed
from . import optimizers, packages, replicas
from .plateaus import Plateaus


class ExactResume(*packages.each("Callback")):  # type: ignore[misc]
    """A Lightning callback that makes a resumed run go on bit for bit.

    It adds to each checkpoint what Lightning leaves out: every rank's random
    streams, and the counters and running values that modules update. It also
    matches optimizer state by parameter name, where Lightning goes by position.

    A run is exact from the end of an epoch. Within an epoch, the data loader
    also needs a `state_dict`. On another number of ranks, or from a checkpoint
    that was saved without the callback, it warns and gives the run new random
    streams.

    Raises:
        MismatchError: When a run resumes, the saved optimizer state does not
            fit the optimizer's parameters.

    Examples:
        >>> import lightning.pytorch as pl
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from portackpt.lightning import CheckpointIO, ExactResume
        >>> for epochs in (1, 2):  # the second run resumes the first
        ...     saver = pl.callbacks.ModelCheckpoint("run", save_last=True)
        ...     trainer = pl.Trainer(
        ...         plugins=[CheckpointIO()],
        ...         callbacks=[saver, ExactResume()],
        ...         max_epochs=epochs,
        ...         devices=1,
        ...         enable_model_summary=False,
        ...         enable_progress_bar=False,
        ...     )
        ...     trainer.fit(BoringModel(), ckpt_path="last")
        >>> trainer.global_step
        128
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_failing = False
        self._forget()

    def _forget(self) -> None:
        self._rng_state: dict[str, Any] | None = None
        self._checkpoint: dict[str, Any] | None = None
        self._names: list[optimizers.Names | None] = []
        self._step_to_seed: int | None = None
        self._plateaus = Plateaus()
        self._replica: dict[str, Any] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_failing = False
        self._forget()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._forget()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._is_failing = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        own = {"rng": RNG().state_dict(), "counters": counters.of(pl_module)}
        ranks = [own]
        # After an exception the other ranks may never get here, and the save must not wait.
        if trainer.world_size > 1 and torch.distributed.is_initialized() and not self._is_failing:
            own["replicas"] = replicas.of(trainer.strategy.model)
            ranks *= trainer.world_size
            torch.distributed.all_gather_object(ranks, own)
        lists = {name: [each[name] for each in ranks] for name in own}
        checkpoint["callbacks"][self.state_key] = {n: v for n, v in lists.items() if any(v)}
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]
        if not self._is_failing and (owed := self._plateaus.to_save(trainer, epochs)):
            checkpoint["callbacks"][self.state_key]["plateaus"] = owed
        checkpoint["optimizer_states"] = [
            optimizers.with_names(state, optimizer, {"": pl_module})
            for state, optimizer in zip(
                checkpoint["optimizer_states"], trainer.optimizers, strict=True
            )
        ]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        own = checkpoint["callbacks"].get(self.state_key, {})
        place = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
        counters.put(pl_module, own.get("counters", []), *place)
        if trainer.state.fn != "fit":
            return
        if own:
            self._take(own, trainer, checkpoint)
        elif trainer.ckpt_path:
            if any(each.get("state") for each in checkpoint.get("optimizer_states", ())):
                with naming(_file(trainer)):
                    optimizers.require_same_order(checkpoint.get("state_dict", {}), pl_module)
            self._step_to_seed = checkpoint["global_step"]
            warn(
                f"{_file(trainer)}: the checkpoint was saved without {self.state_key}, so it has "
                "no RNG state and this run is seeded anew"
            )
        if trainer.strategy.restore_checkpoint_after_setup:
            self.on_fit_start(trainer, pl_module)  # it has been called already

    def _take(self, own: dict[str, Any], trainer: Any, checkpoint: dict[str, Any]) -> None:
        if len(ranks := own["rng"]) == trainer.world_size:
            self._rng_state = ranks[trainer.global_rank]
            self._replica = own["replicas"][trainer.global_rank] if "replicas" in own else {}
        else:
            self._step_to_seed = checkpoint["global_step"]
            warn(
                f"{_file(trainer)}: the checkpoint has RNG states for {len(ranks)} ranks but this "
                f"run has {trainer.world_size}, so each rank is seeded anew"
            )
        if trainer.max_steps != -1:
            _close_finished_epoch(checkpoint["loops"]["fit_loop"])
        self._checkpoint = checkpoint
        self._names = list(map(optimizers.take_names, checkpoint.get("optimizer_states", ())))
        self._plateaus.owed = dict(own.get("plateaus", {}))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None and any(self._names):
            # A generator runs when Lightning loads the state: after every other on_fit_start, in
            # which BaseFinetuning, for one, rebuilds the groups.
            checkpoint["optimizer_states"] = self._matched(checkpoint["optimizer_states"], trainer)
        replicas.put(trainer.strategy.model, self._replica)
        if self._step_to_seed is not None:
            reseed(self._step_to_seed, trainer.strategy.root_device)
        self._set_rng_state()

    def _matched(self, states: list[dict[str, Any]], trainer: Any) -> Iterator[dict[str, Any]]:
        found = zip(states, self._names, trainer.optimizers, strict=False)
        for number, (state, names, optimizer) in enumerate(found):
            if names is not None:
                path, module = f"optimizer_states/{number}", trainer.lightning_module
                with naming(_file(trainer)):
                    state = optimizers.matched(state, names, optimizer, module, path)
            yield state

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        # On resuming, Lightning always starts the training loader, which draws random numbers. The
        # uninterrupted run did so too only if a new epoch is next. So the streams are set before
        # that, and once more here if it turns out that the saved epoch goes on.
        if index > 0:
            self._set_rng_state()
        self._rng_state = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._plateaus.catch_up(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._plateaus.catch_up(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._plateaus.end_epoch(trainer)
        self._set_rng_state()
        self._rng_state = None

    def _set_rng_state(self) -> None:
        if self._rng_state is not None:
            RNG().load_state_dict(self._rng_state)


def _close_finished_epoch(loop: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would go back into that epoch, and add a batch to it."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["ready"]:
        for count in epochs["total"], epochs["current"]:
            count["completed"] = count["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def _file(trainer: Any) -> str:
    return streams.name_of(trainer.ckpt_path or "the checkpoint")
