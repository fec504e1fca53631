"""One call of `train`: when its saves block, and what it knows of its folders."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from ..._errors import warn
from ..._storage.folders import LocalFolder
from ..._tools.manager.stopping import wait_on_exit
from .. import counters
from . import folders
from .contents import Draft, Weights, is_sharded
from .lineage import TRAINER_STATE, Lineage


def why_unsupported(trainer: Any) -> str | None:
    """What this Trainer runs under, if the mixin cannot save all the state there."""
    accelerator = trainer.accelerator
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled:
        return "FSDP"
    if accelerator.distributed_type not in ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU"):
        return str(accelerator.distributed_type.value)
    if accelerator.device.type not in ("cpu", "cuda", "xpu", "mps"):  # whose streams RNG knows
        return f"the device {accelerator.device.type}"
    if getattr(accelerator.parallelism_config, "tp_enabled", False):
        return "tensor parallelism"
    if (getattr(layout, "pp_size", None) or 1) > 1:
        return "pipeline parallelism"
    if trainer.args.save_on_each_node and is_sharded(trainer.model):
        return "`save_on_each_node` with a sharded model"
    return None


def uploads_checkpoints(args: Any) -> bool:
    return bool(args.push_to_hub and args.hub_strategy != "end")


class Run:
    """Leaving a `with` block waits for the last save."""

    def __init__(self, trainer: Any, weights: Callable[[], Weights]) -> None:
        self._weights = weights
        self._trainer = trainer
        self._draft: Draft | None = None
        self._faulty: set[Path] = set()
        self._is_starting = False  # `train` has begun, and has not saved yet
        self._lineage = Lineage()
        self._best: Path | None = None  # of the steps before this call
        self._pending: Future[None] | None = None

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        wait_on_exit(self.wait, error)

    def add_weights(self, draft: Draft) -> None:
        weights = self._weights()
        draft.tree["model"], draft.exclude = weights.to_save(self._trainer.optimizer)
        draft.tree |= weights.description()

    def to_resume(self, asked: Any) -> str | None:
        self._is_starting = True
        if not asked:
            return None
        path, output = None if asked is True else Path(asked), Path(self._trainer.args.output_dir)
        found = folders.to_resume(path, output, self._faulty)
        if found is None:
            return None
        self._lineage = Lineage(found)
        self._best = self._lineage.find_best(output)
        if (step := self._lineage.best_step) and not self._best and self._trainer.args.should_save:
            warn(
                f"{found}: the best model, of step {step}, no longer exists and will not be loaded"
            )
        if not (self._trainer.args.save_only_model or folders.has_optimizer(found)):
            warn(f"{found} holds only a model, so the optimizer and the schedule start afresh")
        return str(found)

    def _make_way(self, run: Path) -> None:
        if self._trainer.args.should_save:
            folders.set_aside(run, self._lineage, self._faulty)
        self._trainer.accelerator.wait_for_everyone()
        self._best = self._lineage.find_best(run)
        self._is_starting = False

    def point_at_best(self) -> None:
        """The Trainer takes any folder with the best step's name, also another attempt's."""
        state = self._trainer.state
        if state.best_global_step and state.best_global_step == self._lineage.best_step:
            state.best_model_checkpoint = str(self._best) if self._best else None

    def finish(self) -> None:
        """The Trainer is about to load the best folder, and with a limit of one deletes others."""
        self.wait()
        args = self._trainer.args
        if self._is_starting and self._lineage.resumed and args.save_total_limit == 1:
            self._make_way(Path(args.output_dir))
        self.point_at_best()
        self._trainer.accelerator.wait_for_everyone()

    def _saves_in_background(self) -> bool:
        """Only if nothing is about to read the folder."""
        trainer = self._trainer
        if uploads_checkpoints(trainer.args) or trainer.args.save_on_each_node:
            return False
        if trainer.background_saves is not None:
            return bool(trainer.background_saves)
        hooks = [
            getattr(each.on_save, "__func__", None) for each in trainer.callback_handler.callbacks
        ]
        return all(hook is TrainerCallback.on_save for hook in hooks)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def draft_for(self, folder: str | None) -> Draft | None:
        """The checkpoint that is being collected for this folder, if there is one."""
        draft = self._draft
        return draft if draft and folder and Path(folder).absolute() == draft.folder else None

    @contextlib.contextmanager
    def drafting(self, run_folder: str) -> Iterator[None]:
        """Wraps the Trainer's saving, which ends by writing its state and deleting old folders.

        Writing the state now writes the whole draft, and deleting waits until that is durable. The
        ranks of a sharded model write together afterwards, since only rank 0 writes the state.
        """
        self.wait()
        args, state = self._trainer.args, self._trainer.state
        if self._is_starting:
            self._make_way(Path(run_folder))
        model = self._weights().model
        draft = Draft(Path(run_folder, f"checkpoint-{state.global_step}"), is_sharded(model))
        updated, in_background = gather_object([counters.of(model)]), self._saves_in_background()
        if draft.is_collective:
            in_background = all(gather_object([in_background]))  # callbacks may differ by rank
        marker = draft.folder / TRAINER_STATE
        limit, dump_state = args.save_total_limit, state.save_to_json
        if args.should_save:
            LocalFolder(str(draft.folder)).create()

        def save_state(json_path: str) -> None:
            is_bypassed = draft.is_collective and not draft.tree  # a subclass has saved it all
            if not self._draft or Path(json_path).absolute() != marker or is_bypassed:
                dump_state(json_path)
            elif not draft.is_collective or uploads_checkpoints(args):
                write()

        def write() -> None:
            self._draft = None
            if "model" not in draft.tree:  # a subclass has a `save_model` of its own
                self.add_weights(draft)
            if any(updated):
                draft.tree["counters"] = updated
            self.point_at_best()
            if in_background:
                best = state.best_model_checkpoint
                self._pending = draft.start(dump_state, lambda: self._prune(draft, limit, best))
            else:
                draft.write(dump_state)

        self._draft, args.save_total_limit, state.save_to_json = draft, None, save_state
        try:
            yield
            if self._draft and draft.tree and (args.should_save or draft.is_collective):
                write()  # also if a subclass wrote no state
        finally:
            self._draft, args.save_total_limit = None, limit
            del state.save_to_json
        self.point_at_best()
        if args.save_on_each_node:  # or a node might delete the last step that all of them have
            self._trainer.accelerator.wait_for_everyone()
        if args.should_save and draft.tree and self._pending is None:
            self._prune(draft, limit, state.best_model_checkpoint)

    def _prune(self, draft: Draft, limit: int | None, best: str | None) -> None:
        self._faulty.discard(draft.folder.resolve())
        folders.prune(draft.folder, limit, best, self._faulty)
