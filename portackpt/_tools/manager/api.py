from __future__ import annotations

import contextlib
import errno
import functools
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, SupportsFloat

from ..._api.background import start_save
from ..._api.restore import restore
from ..._api.save import checked_metadata, save_now
from ..._errors import PARTLY_RESTORED, CorruptError, Error, tag_of, warn
from ..._printable import listed
from ..._report import RestoreReport
from ..._storage import streams
from ..._storage.folders import folder_at
from .bases import Bases
from .catalog import Catalog, file_name, is_damage, signature
from .retention import Retention
from .stopping import StopSignals, wait_on_exit


class CheckpointManager:
    """Saves a run's checkpoints to a folder or a URL, deletes old ones, and resumes from the last.

    A checkpoint stays if it is among the `keep_last` latest, if its step is a multiple of
    `keep_every`, or if its metric is among the `keep_best` lowest (highest with `mode="max"`). The
    latest always stays, and so does every one if no rule is given. Leaving a `with` block waits
    for the last save. With `background=False`, saves block but need no copy of the tensors.
    From now until the block is left, each of `stop_signals` only makes `should_stop` true.
    With `incremental`, unchanged tensors stay in an earlier file, kept while it is needed.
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
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, mode)
        self._background = background
        self._folder = folder_at(streams.with_options(directory, storage_options))
        self._folder.create()
        # While a save is pending, the catalog and the complaints belong to its thread.
        self._pending: Future[None] | None = None
        self._catalog = Catalog(self._folder)
        self._bases = Bases(self._catalog, is_incremental=incremental)
        self._complaints: list[str] = []
        self._step: int | None = None  # the last to be saved or restored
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
        step, score = _checked_step(step), _checked_metric(metric)
        self.wait()
        self._prepare_for(step)
        if score is None and step == self._step:
            score = self._catalog.metrics([step]).get(step)
        signed = {**(checked_metadata(metadata) or {}), **signature(step, score)}
        path, tidy = self._catalog.path(step), functools.partial(self._tidy, step)
        earlier = self._bases.choose(step)
        if self._background:
            self._pending = start_save(obj, path, signed, exclude, True, None, tidy, earlier)
        else:
            save_now(obj, path, signed, exclude, True, None, earlier)
            tidy()
            self.wait()
        self._step = step

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        while (pending := self._pending) is not None:
            failure = pending.exception()
            if self._pending is pending:  # or else a signal handler has started another save
                self._pending = None
                if failure is not None:
                    raise failure
        while self._complaints:
            warn(self._complaints.pop(0))

    def should_stop(self) -> bool:
        """Whether one of `stop_signals` has come, so that it is time to save and leave.

        With a process group, every rank must call this at the same step, and all get one answer.
        """
        return self._stop_signals.reached_any_rank()

    def restore_latest(self, target: Any, **options: Any) -> int | None:
        """Restore the latest sound checkpoint and return its step, or None if there is none at all.

        `options` are those of `restore`. A damaged file is skipped with a warning; any other error
        is raised, and so is a CorruptError if every file is damaged.
        """
        self.wait()
        self._report = None
        steps = self._catalog.refresh()
        for step in reversed(steps):
            try:
                self._report = restore(target, self._catalog.path(step), **options)
            except FileNotFoundError as error:
                # A run that is still going may have saved a later step and deleted this one.
                if tag_of(error) == PARTLY_RESTORED or step in self._catalog.refresh():
                    raise
                return self.restore_latest(target, **options)
            except Error as error:
                if tag_of(error) == PARTLY_RESTORED or not is_damage(error):
                    raise
                if step not in self._catalog.refresh():  # as above, and its base went with it
                    return self.restore_latest(target, **options)
                self._catalog.found(step, str(error))
                if step == steps[0]:
                    raise CorruptError(
                        f"{self._folder.name}: every checkpoint here is damaged ({len(steps)} in "
                        f"all); bring back a copy, or move them away to start afresh. {error}"
                    ) from error
                warn(f"step {step} is damaged, so an earlier one is tried: {error}")
            else:
                if options.get("verify", True) and options.get("select") is None:
                    self._catalog.found(step, None)
                self._step = step
                return step
        if others := self._catalog.misnamed():
            warn(
                f"{self._folder.name}: nothing is restored, since a manager reads only names such "
                f"as {file_name(500)}, and not {listed(others, 3)}; to resume from one, copy it "
                "to manager.path(step) with `portackpt convert`"
            )
        return None

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order, without those that were found damaged."""
        self.wait()
        return [s for s in self._catalog.refresh() if not self._catalog.is_known_damaged(s)]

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
        return str(self._catalog.path(_checked_step(step)))  # without the storage's secrets

    def _prepare_for(self, step: int) -> None:
        later = [each for each in self.steps() if each > step]
        if not self._catalog.may_replace(step):
            reason = "a file that no manager wrote is in the way; move it, or save another step"
            raise FileExistsError(errno.EEXIST, reason, streams.name_of(self.path(step)))
        if later and (self._step is None or step < self._step):
            warn(
                f"{self._folder.name}: step {step} is being saved, but step {later[-1]} is there "
                "already, and restore_latest takes the highest; to go back for good, delete the "
                "later files or use another directory"
            )
        self._bases.release(step)
        self._catalog.write_notes()

    def _tidy(self, step: int) -> None:
        """Later steps are another attempt's, so they neither count nor go."""
        self._catalog.found(step, None)
        with self._tolerating(step):
            self._catalog.write_notes()
        if self._retention.keeps_all:
            return
        metrics: dict[int, float | None] = {}
        with self._tolerating(step):
            for each in self._catalog.refresh():
                with self._tolerating(step):
                    metrics |= self._catalog.metrics([each] if each <= step else [])
        with self._tolerating(step):
            for each in self._bases.unneeded(self._retention.surplus(metrics)):
                with self._tolerating(step):
                    self._catalog.remove(each)

    @contextlib.contextmanager
    def _tolerating(self, step: int) -> Iterator[None]:
        """`step` is durable by now, so a failure is no reason to stop the run."""
        try:
            yield
        except OSError as error:
            self._complaints.append(f"step {step} is saved, but older files may be left: {error}")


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
