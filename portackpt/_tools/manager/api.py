from __future__ import annotations

import contextlib
import operator
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat

from ..._api.background import start_save
from ..._api.collective import Collective, ranks_for
from ..._api.restore import restore
from ..._api.save import Output, checked_metadata, save_now
from ..._errors import PARTLY_RESTORED, CorruptError, Error, warn
from ..._printable import listed
from ..._report import RestoreReport
from ..._storage import origins, pending, streams
from ..._storage.folders import LocalFolder, folder_at
from ..._storage.locks import FolderLock
from ..._storage.ranks import Ranks
from . import history, names
from .catalog import Catalog, Identity, is_damage, signature
from .directories import list_folder
from .lineage import descent
from .retention import Retention, tidy
from .stopping import StopSignals, wait_on_exit


class CheckpointManager:
    """Saves a run's checkpoints to a folder or a URL, deletes old ones, and resumes from the last.

    A checkpoint stays if it is among the `keep_last` latest, if its step is a multiple of
    `keep_every`, or if its metric is among the `keep_best` lowest (highest with `mode="max"`). The
    latest always stays, and so does every one if no rule is given. Leaving a `with` block waits
    for the last save. With `background=False`, saves block but need no copy of the tensors.
    From now until the block is left, each of `stop_signals` only makes `should_stop` true.
    With `incremental`, unchanged tensors stay in an earlier file, kept while it is needed.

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
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, mode)
        self._background, self._incremental = background, incremental
        self._collective = collective
        self._folder = folder_at(streams.with_options(directory, storage_options))
        self._folder.create()
        self._lock = FolderLock(self._folder.name)
        weakref.finalize(self, self._lock.release)
        # While a save is pending, these three belong to its thread.
        self._catalog = Catalog(self._folder)
        self._complaints: list[str] = []
        self._current: Identity | None = None  # the last file to be saved or restored
        self._since = 0  # what the process read before this time no longer matters
        self._begun: tuple[int, Identity | None, int] | None = None  # a step, its old file, a time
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

        def begin(found: list[tuple[int, float | None]]) -> tuple[str, str | None, bool]:
            nonlocal signed, finish
            steps, scores = zip(*found, strict=True)
            if len(set(steps)) > 1:
                raise ValueError(
                    f"the ranks save the steps {sorted(set(steps))}; pass all the same"
                )
            score = next((each for each in scores if each is not None), None)
            name, base, signed, finish = self._begin(steps[0], obj, score, metadata)
            is_directory = ranks.count > 1 or self._catalog.is_directory(name)
            fits = base and self._catalog.is_directory(base) == is_directory
            return name, base if fits else None, is_directory

        with ranks.call("manager.save"):
            own = _checked_step(step), _checked_metric(metric)
            self.wait()
            name, base, is_directory = ranks.agree(own, begin)
        earlier = self._catalog.earlier(base, is_directory=is_directory) if base else None
        output = Output(self._folder.join(name), True, None, earlier, ranks, finish, is_directory)
        if self._background:
            start_save(obj, signed, exclude, output, self._lock)
        else:
            save_now(obj, signed, exclude, output)
            self.wait()

    def _begin(
        self, step: int, obj: Any, score: float | None, metadata: Mapping[str, Any] | None
    ) -> tuple[str, str | None, dict[str, Any], Callable[[], None]]:
        """On rank 0: the step's name, its base, its metadata, and what to do once it is saved."""
        catalog = self._catalog
        if isinstance(self._folder, LocalFolder):
            self._folder.create()  # it may have been removed since
            self._lock.acquire()
        catalog.refresh()
        catalog.clear_unfinished(step)
        catalog.write_notes()
        if self._begun and catalog.files.get(self._begun[0]) not in (None, self._begun[1]):
            # The last save wrote its file, though an error or Ctrl-C then ended it.
            self._current, self._since = Identity("", None), self._begun[2]
        seen = origins.in_folder(self._folder.name)
        since = [each for each in seen if each.time > self._since]
        was_current = catalog.files.get(step) == self._current
        catalog.make_way()  # if a kill stopped that
        if was_current:  # its name may have changed just now
            self._current = catalog.files.get(step)
        first, same, is_new_run = descent(catalog, step, obj, self._current, since)
        name, attempt = names.of_step(step), history.last_number(catalog.listing)
        if first is not None:
            attempt += 1
            name = names.Incoming(attempt, step, first).name
            abandoned = sorted(each for each in catalog.steps if each >= first)
            warn(
                f"{self._folder.name}: saving step {step} sets aside the steps "
                f"{'of a run that was not resumed' if is_new_run else 'that it does not follow'} "
                f"({listed(list(map(str, abandoned)), 5)}); once it is saved, they have names such "
                f"as {names.aside(attempt, abandoned[-1])}; to return to one, `restore` it and "
                "save it"
            )
        if same:
            info = catalog.read(same, step)
            score, attempt = info.metric if score is None else score, info.attempt
            metadata = catalog.metadata(same) if metadata is None else metadata
        signed = {**(checked_metadata(metadata) or {}), **signature(step, score, attempt)}
        saved = origins.origin(name, "saved", obj)
        base = catalog.base_for(step if first is None else first) if self._incremental else None

        self._begun = step, catalog.files.get(step), saved.time

        def finish() -> None:
            origins.replace(self._folder.name, seen, [saved])
            if name != names.of_step(step):
                catalog.refresh()
                catalog.make_way()
            file = tidy(catalog, step, self._retention, self._complaints.append)
            self._current, self._begun = file or Identity(name, None), None

        return name, base, signed, finish

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        while saves := self._running():  # a signal handler may add one
            saves[0].wait()
        if failure := pending.queue.take_failure(self._lock):
            raise failure
        while self._complaints:
            warn(self._complaints.pop(0))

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
            return self._restore_latest(target, ranks, options)

    def _listed(self, ranks: Ranks) -> dict[int, Identity]:
        """The steps as rank 0 sees them, so that all ranks try the same ones."""
        self._catalog.refresh()
        return ranks.agree(None, lambda _: dict(self._catalog.files))

    def _restore_latest(self, target: Any, ranks: Ranks, options: dict[str, Any]) -> int | None:
        catalog, files = self._catalog, self._listed(ranks)
        steps = sorted(files)
        for step in reversed(steps):
            try:
                path = self._folder.join(files[step].name)
                self._report = restore(target, path, collective=ranks, **options)
            except (Error, FileNotFoundError) as error:
                is_missing = isinstance(error, FileNotFoundError)
                has_changed = getattr(error, "code", "") == PARTLY_RESTORED
                if has_changed or not (is_missing or is_damage(error)):
                    raise
                # A run that is still going may have moved or deleted this step, or its base.
                if self._listed(ranks) != files:
                    return self._restore_latest(target, ranks, options)
                if is_missing:
                    raise
                if step in catalog.files and catalog.is_sound(
                    step
                ):  # anything else shows again at each look
                    catalog.found(step, str(error))
                if step == steps[0]:
                    raise CorruptError(
                        f"every checkpoint here is damaged ({len(steps)} in all)",
                        f"bring back a copy, or move them away to start afresh. {error}",
                        file=self._folder.name,
                    ) from error
                warn(f"step {step} is damaged, so an earlier one is tried: {error}")
            else:
                if options.get("verify", True) and options.get("select") is None:
                    catalog.found(step, None)
                self._current, self._since, self._begun = files[step], time.monotonic_ns(), None
                # It is no going back, whatever another manager would make of the damaged steps.
                last = origins.in_folder(self._folder.name)[-1:]
                origins.replace(self._folder.name, [o for o in last if o.how == "restored"], [])
                return step
        if others := catalog.others():
            warn(
                f"{self._folder.name}: nothing is restored, since a manager reads only names such "
                f"as {names.of_step(500)}, and not {listed(others, 3)}; to resume from one, copy "
                "it to manager.path(step) with `portackpt convert`"
            )
        return None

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
        if (
            not seen or name[:-3] in seen or any(map(names.of_incoming, seen))
        ) and not self._running():
            with contextlib.suppress(OSError):  # a kill may have left the step as an incoming file
                name = history.steps_in(self._folder, list_folder(self._folder)[0]).get(step, name)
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
