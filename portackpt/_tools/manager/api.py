from __future__ import annotations

import contextlib
import operator
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat

from ..._api.background import start_save
from ..._api.collective import Collective, check_may_follow_shards, ranks_for
from ..._api.save import Output, save_now
from ..._errors import warn
from ..._report import RestoreReport
from ..._storage import pending, streams
from ..._storage.folders import LocalFolder, folder_at
from ..._storage.locks import FolderLock
from . import history, names
from .catalog import Catalog
from .directories import list_folder
from .resuming import resume
from .retention import Retention
from .saving import Place, Saver
from .stopping import StopSignals, wait_on_exit


class CheckpointManager:
    """Saves a run's checkpoints to a folder or a URL, deletes old ones, and resumes from the last.

    A checkpoint stays if it is among the `keep_last` latest, if its step is a multiple of
    `keep_every`, or if its metric is among the `keep_best` lowest (highest with `mode="max"`). The
    latest always stays, and so does every one if no rule is given. Leaving a `with` block waits
    for the last save. With `background=False`, saves block but need no copy of the tensors.
    From now until the block is left, each of `stop_signals` only makes `should_stop` true.
    With `incremental`, unchanged tensors stay in an earlier file, kept while it is needed.
    `compress` is as in `save`. With both, a step holds only the elements that have changed.

    A run that goes back, or starts afresh, sets the steps that it abandons aside. One process
    at a time may save to a folder, and any number may read it. With `collective`, which is as in
    `save`, every rank has a manager and makes the same calls, and each step is a directory.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep_last: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        mode: Literal["min", "max"] = "min",
        background: bool = True,
        stop_signals: Iterable[int] = (),
        storage_options: streams.StorageOptions = None,
        incremental: bool = False,
        collective: Collective = None,
        compress: bool = False,
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, mode)
        self._background, self._collective, self._compress = background, collective, compress
        self._folder = folder_at(streams.with_options(directory, storage_options))
        self._folder.create()
        self._lock = FolderLock(self._folder.name)
        weakref.finalize(self, self._lock.release)
        # While a save is pending, these two belong to its thread.
        self._catalog = Catalog(self._folder)
        self._saver = Saver(self._catalog, self._retention, incremental)
        self._report: RestoreReport | None = None
        self._stop_signals = StopSignals(stop_signals)
        self._stop_signals.catch()

    def __enter__(self) -> CheckpointManager:
        self._stop_signals.catch()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            wait_on_exit(self.wait, error)
        finally:
            self._stop_signals.release()
            if not self._running():  # as after Ctrl-C in the wait
                self._lock.release()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self._folder.name!r}>"

    @property
    def report(self) -> RestoreReport | None:
        """What the last `restore_latest` restored and skipped. None if it restored no file."""
        return self._report

    def save(
        self,
        step: int,
        obj: Any,
        *,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, Any] | None = None,
        exclude: str | Iterable[str] = (),
    ) -> None:
        """Save `obj` as `step`, and once that is durable, delete what is no longer to be kept.

        First waits for the save before it, and raises what went wrong there.
        """
        ranks = ranks_for(self._collective, obj)
        signed = finish = None

        def begin(found: list[tuple[int, float | None]]) -> Place:
            nonlocal signed, finish
            if len(steps := sorted({each for each, _ in found})) > 1:
                raise ValueError(f"the ranks save the steps {steps}; pass all of them the same")
            score = next((each for _, each in found if each is not None), None)
            if any(map(self._catalog.is_directory, self._catalog.listing)):
                check_may_follow_shards(ranks)
            if isinstance(self._folder, LocalFolder):
                self._folder.create()  # it may have been removed since
                self._lock.acquire()
            place, signed, finish = self._saver.begin(
                steps[0], obj, score, metadata, len(found) > 1
            )
            return place

        with ranks.call("manager.save"):
            own = _checked_step(step), _checked_metric(metric)
            self.wait()
            name, base, is_directory = ranks.agree(own, begin)
        earlier = self._catalog.earlier(base, is_directory=is_directory) if base else None
        f = self._folder.join(name)
        output = Output(f, True, None, earlier, ranks, finish, is_directory, self._compress)
        if self._background:
            start_save(obj, signed, exclude, output, self._lock)
        else:
            save_now(obj, signed, exclude, output)
            self.wait()

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        while saves := self._running():  # a signal handler may add one
            saves[0].wait()
        if failure := pending.queue.take_failure(self._lock):
            raise failure
        while self._saver.complaints:
            warn(self._saver.complaints.pop(0))

    def should_stop(self) -> bool:
        """Whether one of `stop_signals` has come, so that it is time to save and leave.

        With a process group, every rank must call this at the same step, and all get one answer.
        """
        return self._stop_signals.reached_any_rank(self._collective)

    def restore_latest(self, target: Any, **options: Any) -> int | None:
        """Restore the latest sound checkpoint and return its step, or None if there is none at all.

        `options` are those of `restore`. A damaged file is skipped with a warning; any other error
        is raised, and so is a CorruptError if every file is damaged.
        """
        ranks = ranks_for(options.pop("collective", self._collective), target)
        with ranks.call("manager.restore_latest"):
            self.wait()
            self._report = None
            if not (resumed := resume(self._catalog, target, ranks, options)):
                return None
            self._saver.resume_from(resumed.file)
            self._report = resumed.report
            return resumed.step

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order, without those that were found damaged."""
        self.wait()
        steps = self._catalog.refresh()
        for step in list(steps):
            with contextlib.suppress(OSError):  # a file that is out of reach is not damaged
                if not self._catalog.is_sound(step):
                    steps.remove(step)
        return steps

    def best_step(self) -> int | None:
        """The step with the best metric, or None if none has one."""
        ranked = self._retention.ranked(self._catalog.metrics(self.steps()))
        return ranked[0] if ranked else None

    def path(self, step: int) -> str:
        """The path or URL of a step's file, for `load`, `restore` or `open`."""
        if step is None:
            raise TypeError(
                "expected a step but got None, which best_step() gives until a step is saved "
                "with a `metric`, and restore_latest() while there is no checkpoint"
            )
        step = _checked_step(step)
        name, seen = names.of_step(step), list(self._catalog.listing)
        if not seen or name.removesuffix(".h5") in seen or any(map(names.of_incoming, seen)):
            is_saving = bool(self._running())  # and will give an incoming file its step's name
            with contextlib.suppress(OSError):  # a kill may have left the step as an incoming file
                found = history.steps_in(self._folder, list_folder(self._folder).listing).get(step)
                name = found if found and not (is_saving and names.of_incoming(found)) else name
        return str(self._folder.join(name))  # without the storage's secrets

    def _running(self) -> Sequence[pending.Save]:
        """Those of an earlier manager too, and one whose start Ctrl-C has interrupted."""
        return pending.queue.running_in(self._folder.name, self._lock)


def _checked_step(step: int) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"the step comes first and is an integer, not a {type(step).__name__}")
    if step < 0:
        raise ValueError(f"a step cannot be negative, as {step} is")
    return operator.index(step)


def _checked_metric(metric: Any) -> float | None:
    if metric is not None and not hasattr(metric, "__float__"):
        raise TypeError(f"`metric` takes one number, not a {type(metric).__name__}")
    return None if metric is None else float(metric.item() if hasattr(metric, "item") else metric)
