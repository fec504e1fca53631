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
    """Saves a run's checkpoints, deletes old ones, and resumes the run.

    Use it in a `with` block, whose end waits for the last save. A checkpoint
    stays if any of `keep_last`, `keep_every` and `keep_best` keeps it, and the
    latest always stays. If you pass none of them, nothing is deleted.

    A folder holds one line of history. If a run goes back to an earlier step,
    or starts afresh, its next save sets the abandoned steps aside: it renames
    them, with a warning, and never deletes them.

    Only one process, or one group of ranks, may save to a folder at a time, but
    any number may read it. On many ranks, each rank makes a manager and calls
    `save`, `restore_latest` and `should_stop` in the same order. Each step is
    then a directory.

    Args:
        directory: The path or URL of the folder, which is created if needed.
        keep_last: Keeps this many of the latest steps.
        keep_every: Keeps the steps that are multiples of this number.
        keep_best: Keeps this many of the steps with the best `metric`.
        mode: "min" if a lower metric is better, or "max" if a higher one is.
        background: If True, `save` returns once it has copied the tensors to
            host memory. If False, it blocks but needs no copy.
        stop_signals: Signals such as `[signal.SIGTERM]`. From now until the
            `with` block ends, they only make `should_stop` return True.
        storage_options: Options for a URL's back end, such as credentials.
        incremental: If True, tensors that have not changed stay in an earlier
            file, which is kept for as long as it is needed.
        collective: True, or a process group, if every rank makes the calls. By
            default a call is collective only if the tree is sharded, so pass
            True under DDP.
        compress: If True, tensors are compressed without loss. With
            `incremental`, a tensor that has changed little is stored as its
            changes.

    Raises:
        ValueError: A `keep_` argument is not a positive integer, `mode` is
            unknown, or `stop_signals` cannot be caught in this thread.
        OSError: The folder cannot be created.

    Examples:
        >>> import portackpt, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> rng = portackpt.RNG()
        >>> run = {"model": model, "optimizer": optimizer, "rng": rng}
        >>> with portackpt.CheckpointManager("run", keep_last=2) as manager:
        ...     done = manager.restore_latest(run) or 0
        ...     for step in range(done + 1, 4):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        ...         manager.save(step, run)
        >>> manager.steps()
        [2, 3]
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
        """Catch `stop_signals`, and return the manager itself."""
        self._stop_signals.catch()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait for the last save, and release the signals and the folder."""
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
        """The `RestoreReport` of the last `restore_latest`.

        It is None before that call, and if the call restored no checkpoint.

        Examples:
            >>> import portackpt, torch
            >>> with portackpt.CheckpointManager("checkpoints") as manager:
            ...     manager.save(1, torch.nn.Linear(4, 2))
            ...     step = manager.restore_latest(torch.nn.Linear(4, 2))
            >>> manager.report.restored
            ['weight', 'bias']
        """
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
        """Save a step, and then delete the checkpoints that no rule keeps.

        Nothing is deleted until the new checkpoint is durable. If the folder
        has later steps, they are set aside.

        The call first waits for the previous save. If that one failed, its
        error is raised and this step is not saved, so you can call `save`
        again.

        Args:
            step: The step's number, which is an integer of 0 or more.
            obj: The tree to save, as in `portackpt.save`.
            metric: A number or a one-element tensor, such as the validation
                loss, by which `keep_best` and `best_step` rank the step.
            metadata: A mapping of plain values, which `open` can read without
                loading the rest.
            exclude: One or more paths or globs to leave out of the file.

        Raises:
            BlockingIOError: Another process is saving to the folder.
            TypeError: `step` is not an integer, or `metric` is not a number.
            ValueError: `step` is negative, or differs between the ranks.
            UnsupportedError: The tree holds a value that cannot be stored. The
                other errors of `portackpt.save` apply too.

        Examples:
            >>> import portackpt, torch
            >>> with portackpt.CheckpointManager("checkpoints") as manager:
            ...     manager.save(100, torch.nn.Linear(4, 2), metric=0.4)
            >>> manager.steps()
            [100]
        """
        ranks = ranks_for(self._collective, obj)
        signed = finish = None

        def begin(found: list[tuple[int, float | None]]) -> Place:
            nonlocal signed, finish
            if len(steps := sorted({each for each, _ in found})) > 1:
                raise ValueError(
                    f"the ranks are saving the steps {steps}; pass the same step on every rank"
                )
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
        """Wait until the last save is durable.

        The end of a `with` block does this too.

        Raises:
            OSError: The save could not be written. Any other error of the
                background save is raised here too.

        Examples:
            >>> import portackpt
            >>> with portackpt.CheckpointManager("checkpoints") as manager:
            ...     manager.save(1, {"epoch": 1})
            ...     manager.wait()
            ...     portackpt.verify(manager.path(1))
        """
        while saves := self._running():  # a signal handler may add one
            saves[0].wait()
        if failure := pending.queue.take_failure(self._lock):
            raise failure
        while self._saver.complaints:
            warn(self._saver.complaints.pop(0))

    def should_stop(self) -> bool:
        """Say whether it is time to save and exit, because a signal has come.

        With a process group, every rank must call this at the same step, and
        all ranks get the same answer.

        Returns:
            True if one of `stop_signals` has reached any rank.

        Examples:
            >>> import portackpt, signal
            >>> with portackpt.CheckpointManager(
            ...     "checkpoints", stop_signals=[signal.SIGTERM]
            ... ) as manager:
            ...     for step in range(1, 100):
            ...         if step == 3:  # as a cluster's scheduler would
            ...             signal.raise_signal(signal.SIGTERM)
            ...         if manager.should_stop():
            ...             manager.save(step, {"step": step})
            ...             break
            >>> manager.steps()
            [3]
        """
        return self._stop_signals.reached_any_rank(self._collective)

    def restore_latest(self, target: Any, **options: Any) -> int | None:
        """Restore the latest sound checkpoint into objects that you have built.

        If the latest checkpoint is damaged, the manager warns and tries the one
        before it. Any other error is raised at once. Afterwards, `report` says
        what was restored.

        Args:
            target: The tree to fill, as in `portackpt.restore`.
            **options: Keyword arguments for `portackpt.restore`.

        Returns:
            The step that was restored, or None if the folder has no checkpoint.

        Raises:
            CorruptError: The folder has checkpoints, but all are damaged.
            MismatchError: The checkpoint does not fit the target. The other
                errors of `portackpt.restore` apply too.

        Examples:
            >>> import portackpt, torch
            >>> run = {"model": torch.nn.Linear(4, 2)}
            >>> with portackpt.CheckpointManager("checkpoints") as manager:
            ...     print(manager.restore_latest(run))
            ...     manager.save(100, run)
            ...     print(manager.restore_latest(run))
            None
            100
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
        """List the steps that have a checkpoint.

        The call first waits for the last save. Steps that are known to be
        damaged are left out. Only each file's index is read, so use
        `portackpt.verify` to check the tensors.

        Returns:
            The steps, in ascending order.

        Raises:
            OSError: The folder cannot be listed, or the last save failed, as in
                `wait`.

        Examples:
            >>> import portackpt
            >>> manager = portackpt.CheckpointManager("run", keep_every=2)
            >>> with manager:
            ...     for step in range(1, 6):
            ...         manager.save(step, {"step": step})
            >>> manager.steps()
            [2, 4, 5]
        """
        self.wait()
        steps = self._catalog.refresh()
        for step in list(steps):
            with contextlib.suppress(OSError):  # a file that is out of reach is not damaged
                if not self._catalog.is_sound(step):
                    steps.remove(step)
        return steps

    def best_step(self) -> int | None:
        """Find the step with the best metric, after waiting for the last save.

        A NaN is never the best, and of equal metrics the earlier step wins.

        Returns:
            The step, or None if no checkpoint in the folder has a metric.

        Raises:
            OSError: The folder cannot be read, or the last save failed, as in
                `wait`.

        Examples:
            >>> import portackpt
            >>> with portackpt.CheckpointManager("run", keep_best=1) as manager:
            ...     for step, loss in enumerate([0.9, 0.4, 0.6], 1):
            ...         manager.save(step, {"step": step}, metric=loss)
            >>> manager.best_step()
            2
        """
        ranked = self._retention.ranked(self._catalog.metrics(self.steps()))
        return ranked[0] if ranked else None

    def path(self, step: int) -> str:
        """Locate a step's checkpoint, for `load`, `restore` or `open`.

        The step does not have to exist. The call does not wait for a save that
        is under way.

        Args:
            step: The step's number.

        Returns:
            The path or URL, as a string.

        Raises:
            TypeError: `step` is not an integer, as when `best_step` gave None.
            ValueError: `step` is negative.

        Examples:
            >>> import portackpt
            >>> with portackpt.CheckpointManager("checkpoints") as manager:
            ...     manager.save(100, {"epoch": 2})
            >>> portackpt.load(manager.path(100))
            {'epoch': 2}
        """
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
        raise TypeError(
            f"the step comes first, as in save(step, obj), and must be an integer, not a "
            f"{type(step).__name__}"
        )
    if step < 0:
        raise ValueError(f"a step cannot be negative, but this one is {step}")
    return operator.index(step)


def _checked_metric(metric: Any) -> float | None:
    if metric is not None and not hasattr(metric, "__float__"):
        raise TypeError(f"`metric` takes one number, not a {type(metric).__name__}")
    return None if metric is None else float(metric.item() if hasattr(metric, "item") else metric)
