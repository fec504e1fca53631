"""What a checkpoint's file holds, how it is written, and how each part gets back into a Trainer.

The model, the scheduler and the scaler are saved as their state dicts: the objects lead to
Accelerate's state, and from there to the data.
"""

from __future__ import annotations

import functools
import glob
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel, gather_object
from transformers import PreTrainedModel

from ..._api.background import start_save
from ..._api.collective import ranks_for
from ..._api.restore import restore
from ..._api.save import Output, save_now
from ..._backends.hub import publishing
from ..._backends.rng import RNG
from ..._backends.torch import torch_private
from ..._backends.torch.optimizers.state import parameters_of
from ..._backends.transformers import DESCRIPTION
from ..._engine.trust import Trusted
from ..._errors import Error, MismatchError, UntrustedError, warn
from ..._file.names import escape
from ..._storage import output
from ..._tools.checkpoint import Checkpoint
from .. import counters
from ..reseeding import reseed
from .adapters import Adapted
from .folders import ARGUMENTS, FILE, OUR_ENDING, stock_files
from .lineage import TRAINER_STATE


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def bare(model: Any) -> Any:
    return extract_model_from_parallel(model, keep_torch_compile=False)


def is_sharded(model: Any) -> bool:
    """It first has FSDP drop the whole parameters that a forward pass may have left in place."""
    for module in model.modules():
        torch_private.show_shards(module)
    return any(map(torch_private.is_sharded, model.parameters()))


def _path(name: str) -> str:
    return f"model/{escape(name)}"


def _for_optimizer(tensors: dict[str, Any], kept: set[str], optimizer: Any) -> dict[str, Any]:
    """The tensors in `kept`, and the optimizer's frozen ones, which it needs the paths of."""
    optimized = set(map(id, parameters_of(optimizer)))
    return {name: t for name, t in tensors.items() if name in kept or id(t) in optimized}


def outside_of(model: Any, optimizer: Any) -> list[Any]:
    """What the optimizer trains besides the model, such as a temperature of the loss."""
    inside = set(map(id, model.parameters()))
    return [parameter for parameter in parameters_of(optimizer) if id(parameter) not in inside]


class Weights:
    """All of a model's state; or, of a peft model, what its base does not bring along."""

    def __init__(self, model: Any, args: Any) -> None:
        self.model, self._args = bare(model), args
        self._is_sharded = is_sharded(self.model)
        self._adapted = Adapted(self.model) if getattr(self.model, "peft_config", None) else None

    def to_save(self, optimizer: Any) -> tuple[dict[str, Any], list[str]]:
        """The state, and the paths in it to exclude."""
        if not (adapted := self._adapted):
            return self.model.state_dict(), []
        kept = adapted.kept(optimizer)
        if self._is_sharded:  # a frozen parameter may have changed in one rank's part only
            kept = set[str]().union(*gather_object([kept]))
        state = _for_optimizer(adapted.tensors(), kept, optimizer)
        excluded = [glob.escape(_path(name)) for name in state if name not in kept]
        state |= {key: m.get_extra_state() for key, m in adapted.with_extra_state().items()}
        return state, excluded

    def description(self) -> dict[str, str]:
        """What `convert` needs to make a hub folder of the state, if that is a whole model's."""
        if self._adapted or not isinstance(self.model, PreTrainedModel):
            return {}
        try:
            return {DESCRIPTION: publishing.describe(self.model).to_json()}
        except Error:  # a config that JSON cannot hold must not end the run
            return {}

    def restore(self, folder: str, trusted: Trusted, **parts: Any) -> None:
        """Restore the weights, and each of `parts` that the checkpoint has."""
        file, model, select, owners = Path(folder, FILE), self.model, None, {}
        collective = is_sharded(model)
        with Checkpoint(file) as checkpoint:
            target = {k: part for k, part in parts.items() if part is not None and k in checkpoint}
            updated = checkpoint.load("counters") if "counters" in checkpoint else []
            if adapted := self._adapted:
                tensors = adapted.tensors()
                kept = [n for n, t in tensors.items() if t.requires_grad or _path(n) in checkpoint]
                adapted.keep(kept)
                owners = {
                    k: m for k, m in adapted.with_extra_state().items() if _path(k) in checkpoint
                }
                model = _for_optimizer(tensors, set(kept), target.get("optimizer"))
                if len(model) > len(kept):
                    select = [*target, *(glob.escape(_path(name)) for name in (*kept, *owners))]
                model |= {key: module.get_extra_state() for key, module in owners.items()}
        try:
            tree = {"model": model, **target}
            restore(tree, file, select=select, trusted=trusted, collective=collective)
        except UntrustedError as error:
            error.remedy += (
                "\nA Trainer takes that list as a class attribute: write `trusted = [...]` in its "
                "class"
            )
            raise
        except MismatchError as error:
            error.remedy += (
                "\nA Trainer resumes only what it saved. To start a changed run from these "
                f"weights, call portackpt.restore({{'model': model}}, {str(file)!r}, strict=False) "
                "and leave out `resume_from_checkpoint`"
            )
            raise
        args = self._args
        counters.put(self.model, updated, args.process_index, args.world_size, args.device)
        for key, module in owners.items():
            module.set_extra_state(model[key])


def restore_rng(folder: str, args: Any, step: int) -> None:
    with Checkpoint(Path(folder, FILE)) as checkpoint:
        saved = checkpoint.load("rng")
    if len(saved) == args.world_size:
        RNG().load_state_dict(saved[args.process_index])
        return
    reseed(step, args.device)
    warn(
        f"{folder}: the checkpoint has RNG states for {len(saved)} processes but this run has "
        f"{args.world_size}, so each process is seeded anew"
    )


def _text_of(dump_state: Callable[[str], None]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, TRAINER_STATE)
        dump_state(str(path))
        return (path.read_text("utf-8").rstrip() + OUR_ENDING).encode()


class Draft:
    """Collects what the Trainer would have written to several files, and writes it to one.

    If it `is_collective`, every rank has a draft, and they write one directory together.
    """

    def __init__(self, folder: Path, is_collective: bool) -> None:
        self.folder, self.is_collective = folder.absolute(), is_collective
        self.tree: dict[str, Any] = {}
        self.exclude: list[str] = []
        # What the stock Trainer left at this step in an earlier run, and when it was written.
        self._stale = {file: file.stat().st_mtime_ns for file in stock_files(self.folder)}

    def write(self, dump_state: Callable[[str], None]) -> None:
        save_now(self.tree, None, self.exclude, self._output(dump_state, lambda: None))

    def start(self, dump_state: Callable[[str], None], then: Callable[[], None]) -> Future[None]:
        """`then` runs on the save's thread, on one rank, once the folder is durable."""
        return start_save(self.tree, None, self.exclude, self._output(dump_state, then))

    def _output(self, dump_state: Callable[[str], None], then: Callable[[], None]) -> Output:
        finish = functools.partial(self._finish, _text_of(dump_state), then)
        file, ranks = self.folder / FILE, ranks_for(self.is_collective, None)
        return Output(file, ranks=ranks, then=finish, is_directory=file.is_dir())

    def _finish(self, state: bytes, then: Callable[[], None]) -> None:
        (self.folder / ARGUMENTS).unlink(missing_ok=True)  # from here on, `is_ours` holds
        for file in stock_files(self.folder):
            if self._stale.get(file) == file.stat().st_mtime_ns:
                file.unlink()
        with output.replacing(str(self.folder / TRAINER_STATE)) as marker:
            marker.write(state)
        then()
