"""A run's `checkpoint-N` folders: which are sound, which to resume from, and which may go.

`trainer_state.json` is written last and deleted first, so it marks a folder as finished. The stock
Trainer writes it last too.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

import safetensors
from accelerate.utils import gather_object

from ..._api.collective import place_in
from ..._errors import CorruptError, Error, naming, warn
from ..._formats import open_file
from ..._printable import listed
from ..._storage.ranks import ALONE
from ..._tools.checkpoint import Checkpoint, verify
from ..._tools.manager.catalog import is_damage
from .lineage import ASIDE, TRAINER_STATE, Lineage

FILE = "state.h5"
ARGUMENTS = "training_args.bin"
OUR_ENDING = "\n\n"

_NAME = re.compile(r"checkpoint-([0-9]+)")
_STOCK_WEIGHTS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "*.index.json")
_SCHEDULER = "scheduler.pt"
_STOCK_OTHERS = ("optimizer.pt", _SCHEDULER, "scaler.pt", "rng_state*.pth", ARGUMENTS)


def is_ours(folder: str | Path) -> bool:
    """Not if the stock Trainer has since saved the same step, and left our file lying there.

    Its weights may also have come from `save_model`, or from a save that was killed. So the folder
    is of whoever wrote the state last, and ours ends in a blank line.
    """
    if not Path(folder, FILE).exists():
        return False
    state = Path(folder, TRAINER_STATE)
    if not (Path(folder, ARGUMENTS).exists() and state.exists()):
        return True
    return state.read_text(errors="replace").endswith(OUR_ENDING)


def holds(folder: str | Path, part: str) -> bool:
    with Checkpoint(Path(folder, FILE)) as checkpoint:
        return part in checkpoint


def has_optimizer(folder: Path) -> bool:
    return (is_ours(folder) and holds(folder, "optimizer")) or (folder / _SCHEDULER).exists()


def _step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match and folder.is_dir() else None


def _by_step(run: Path) -> dict[int, Path]:
    found = {_step_of(folder): folder for folder in run.glob("*")}
    return {step: folder for step, folder in found.items() if step is not None}


def stock_files(folder: Path) -> list[Path]:
    return [file for pattern in _STOCK_WEIGHTS + _STOCK_OTHERS for file in folder.glob(pattern)]


def _is_finished(folder: Path) -> bool:
    return (folder / TRAINER_STATE).exists()


def _fault(folder: Path) -> str | None:
    """Why a run cannot go on from this folder, or None."""
    if not _is_finished(folder):
        return f"it is unfinished, having no {TRAINER_STATE}"
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except ValueError as error:
        return f"its {TRAINER_STATE} is damaged ({error})"
    if not is_ours(folder):
        return next(_stock_faults(folder), None)
    try:
        _verify(folder / FILE)
    except Error as error:
        if not is_damage(error):
            raise
        return str(error)
    return None


def _verify(path: Path) -> None:
    """The ranks that resume from a directory share its disk, so each checks a part of it."""
    rank, count = place_in(ALONE)
    if count == 1 or not path.is_dir():
        verify(path)
        return
    with naming(str(path)), open_file(path) as file:
        file.check([node for node in file.nodes if node.children is None][rank::count])


def _stock_faults(folder: Path) -> Iterator[str]:
    """These formats show only whether a file is whole."""
    if not any(any(folder.rglob(pattern)) for pattern in _STOCK_WEIGHTS):
        yield f"it has neither {FILE} nor a model's weights"
    if any(folder.glob("optimizer*")) != (folder / _SCHEDULER).exists():
        yield "it has only one of the optimizer and the scheduler"  # the Trainer would skip both
    for file in stock_files(folder):
        if file.suffix == ".safetensors":
            try:
                safetensors.safe_open(file, "pt")
            except safetensors.SafetensorError as error:
                yield f"its {file.name} is damaged ({error})"
        elif file.suffix != ".json" and not zipfile.is_zipfile(file):
            yield f"its {file.name} is cut short or damaged"


def _latest_sound(run: Path, last: int, faulty: set[Path]) -> Path | None:
    """The latest folder up to the step `last` that every rank can resume from.

    Those that this rank finds fault with are warned of, and added to `faulty`.
    """
    folders = _by_step(run)
    steps = sorted(step for step in folders if step <= last)
    while True:
        while steps and (fault := _fault(folders[steps[-1]])):
            folder = folders[steps.pop()]
            faulty.add(folder.resolve())
            warn(f"{folder} is skipped: {fault}")
        # Nodes with disks of their own may have been killed at different points of a save.
        proposals = gather_object([steps[-1] if steps else -1])
        if len(set(proposals)) == 1:
            return folders[steps[-1]] if steps else None
        while steps and steps[-1] > min(proposals):
            folder = folders[steps.pop()]
            if (folder / FILE).is_dir():
                faulty.add(folder.resolve())
            warn(f"{folder} is skipped: another process cannot resume from it")


def to_resume(asked: Path | None, output: Path, faulty: set[Path]) -> Path | None:
    """`asked`, or the latest in `output`, or else an earlier one. None means to start afresh."""
    run = asked.parent if asked else output
    last = _step_of(asked) if asked else max(gather_object([max(_by_step(run), default=-1)]))
    if last is None:  # a folder of another name has no earlier ones
        faults = gather_object([_fault(asked) if asked and is_ours(asked) else None])
        if fault := next(filter(None, faults), None):
            raise CorruptError(
                f"{asked} cannot be resumed from: {fault}", "pass another checkpoint"
            )
        return asked
    if last < 0:
        raise ValueError(
            f"No valid checkpoint found in output directory ({output}); leave out "
            "`resume_from_checkpoint` to start afresh"
        )
    if found := _latest_sound(run, last, faulty):
        return found
    if run.resolve() != output.resolve() or any(map(_is_finished, _by_step(run).values())):
        raise CorruptError(
            f"no checkpoint up to step {last} is complete and undamaged",
            "copy one back from a backup, or leave out `resume_from_checkpoint` to start afresh",
            file=str(run),
        )
    warn(f"{run}: no checkpoint here was ever finished, so training starts afresh")
    return None


def set_aside(run: Path, lineage: Lineage, faulty: set[Path]) -> None:
    """Before a run's first save, move another attempt's steps out of its way.

    The latest goes last, so a kill in between leaves that attempt to be resumed at its end.
    """
    others = [f for step, f in sorted(_by_step(run).items()) if not lineage.includes(f, step)]
    if not (moved := [f for f in others if _is_finished(f) and f.resolve() not in faulty]):
        return
    names = (run / f"{ASIDE}{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir(exist_ok=True)
    for folder in moved:
        with contextlib.suppress(FileNotFoundError):  # nodes may share the disk after all
            folder.rename(aside / folder.name)
    warn(
        f"{run}: moved {listed([f.name for f in moved], 5)} to {aside.name}, since this run did "
        "not resume from that earlier attempt; to continue that attempt, pass one of them as "
        "`resume_from_checkpoint`"
    )


def prune(written: Path, limit: int | None, best: str | None, faulty: set[Path]) -> None:
    """Apply `save_total_limit`, now that the folder `written` is durable.

    Folders that cannot be resumed from do not count.
    """
    if limit is None or limit <= 0:
        return
    folders, now = _by_step(written.parent), _step_of(written) or 0
    for step, folder in list(folders.items()):  # training has gone on, and may have begun another
        if step > now and not _is_finished(folder) and folder.resolve() not in faulty:
            del folders[step]
    spared = {written.name, Path(best or "").name}
    others = [folders[step] for step in sorted(folders) if folders[step].name not in spared]
    sound = [each for each in others if _is_finished(each) and each.resolve() not in faulty]
    kept = sound[::-1][: max(0, limit - (len(folders) - len(others)))]
    for folder in others:
        if folder not in kept and not folder.is_symlink():
            with contextlib.suppress(OSError):
                (folder / TRAINER_STATE).unlink()
            shutil.rmtree(folder, ignore_errors=True)
