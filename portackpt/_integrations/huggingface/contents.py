"""What a checkpoint's file holds, and how each part gets back into a Trainer's objects.

The model, the scheduler and the scaler are saved as their state dicts: the objects lead to
Accelerate's state, and from there to the data.
"""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel

from ..._api.restore import restore
from ..._backends.rng import RNG
from ..._backends.torch.optimizers.state import parameters_of
from ..._errors import MismatchError, warn
from ..._file.names import escape
from ..._tools.checkpoint import Checkpoint
from .folders import FILE


def holds(folder: str, part: str) -> bool:
    with Checkpoint(Path(folder, FILE)) as checkpoint:
        return part in checkpoint


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _path(name: str) -> str:
    return f"model/{escape(name)}"


def _for_optimizer(tensors: dict[str, Any], kept: set[str], optimizer: Any) -> dict[str, Any]:
    """The tensors in `kept`, and the optimizer's frozen ones, which it needs the paths of."""
    optimized = set(map(id, parameters_of(optimizer)))
    return {name: t for name, t in tensors.items() if name in kept or id(t) in optimized}


class Weights:
    """All of a model's state; or, of a peft model, what its base does not bring along."""

    def __init__(self, model: Any) -> None:
        self.model = extract_model_from_parallel(model, keep_torch_compile=False)
        self._adapters = list(getattr(self.model, "peft_config", None) or ())
        self._saved_by_peft: set[str] | None = None

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def _of_adapters(self) -> set[str]:
        """peft is asked only once, since it may ask the hub whether the embeddings have grown."""
        if self._saved_by_peft is None:
            from peft import get_peft_model_state_dict

            state = self.model.state_dict(keep_vars=True)
            chosen = [get_peft_model_state_dict(self.model, state, a) for a in self._adapters]
            ids = {id(tensor) for each in chosen for tensor in each.values()}
            self._saved_by_peft = {name for name, t in self._tensors().items() if id(t) in ids}
        return self._saved_by_peft

    def to_save(self, optimizer: Any) -> tuple[dict[str, Any], list[str]]:
        """The state, and the paths in it to exclude."""
        if not self._adapters:
            return self.model.state_dict(), []
        statistics = {  # a frozen BatchNorm still updates these
            id(buffer)
            for module in self.model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers()
        }
        changed = statistics | {id(p) for p, state in optimizer.state.items() if state}
        tensors = self._tensors()
        kept = {n for n, t in tensors.items() if t.requires_grad or id(t) in changed}
        kept |= self._of_adapters()
        state = _for_optimizer(tensors, kept, optimizer)
        return state, [glob.escape(_path(name)) for name in state if name not in kept]

    def restore(self, folder: str, **parts: Any) -> None:
        """Restore the weights, and each of `parts` that the checkpoint has."""
        file = Path(folder, FILE)
        with Checkpoint(file) as checkpoint:
            target = {k: part for k, part in parts.items() if part is not None and k in checkpoint}
            model, select = self.model, None
            if self._adapters:
                tensors = self._tensors()
                kept = [n for n, t in tensors.items() if t.requires_grad or _path(n) in checkpoint]
                model = _for_optimizer(tensors, set(kept), target.get("optimizer"))
                if len(model) > len(kept):
                    select = [*target, *(glob.escape(_path(name)) for name in kept)]
        try:
            restore({"model": model, **target}, file, select=select)
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nA Trainer resumes only what it saved. To start a changed run from these "
                f"weights, call portackpt.restore({{'model': model}}, {str(file)!r}, strict=False) "
                "and leave out `resume_from_checkpoint`"
            ) from None


def restore_streams(folder: str, rank: int, ranks: int) -> None:
    with Checkpoint(Path(folder, FILE)) as checkpoint:
        saved = checkpoint.load("rng")
    if len(saved) == ranks:
        RNG().load_state_dict(saved[rank])
    else:
        warn(
            f"{folder}: it has random streams for {len(saved)} processes but this run has {ranks}, "
            "so they are not restored"
        )
