"""Rank 0's part in a save: which name the step gets, and what happens around its writing."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._api.save import checked_metadata
from ..._errors import warn
from ..._file.sharded import directory
from ..._printable import listed
from ..._storage import origins
from . import history, names
from .catalog import Catalog, Identity, signature
from .lineage import descent
from .retention import Retention, tidy


class Place(NamedTuple):
    """What every rank needs to know to write a step."""

    name: str
    base: str | None
    is_directory: bool


class Begun(NamedTuple):
    place: Place
    metadata: dict[str, Any]
    finish: Callable[[], None]  # to be called once the step is durable


class Saver:
    """Knows where in its folder a run stands. While a save is pending, it belongs to its thread."""

    def __init__(self, catalog: Catalog, retention: Retention, incremental: bool) -> None:
        self._catalog, self._retention, self._incremental = catalog, retention, incremental
        self.complaints: list[str] = []
        self._current: Identity | None = None  # the last file to be saved or restored
        self._since = 0  # what the process read before this time no longer matters
        self._begun: tuple[int, Identity | None, int] | None = None  # a step, its old file, a time

    def resume_from(self, file: Identity) -> None:
        self._current, self._since, self._begun = file, time.monotonic_ns(), None
        # It is no going back, whatever another manager would make of the damaged steps.
        folder = self._catalog.folder.name
        last = origins.in_folder(folder)[-1:]
        origins.replace(folder, [each for each in last if each.how == "restored"], [])

    def begin(
        self,
        step: int,
        obj: Any,
        score: float | None,
        metadata: Mapping[str, Any] | None,
        is_collective: bool,
    ) -> Begun:
        catalog, folder = self._catalog, self._catalog.folder.name
        self._recover(step)
        seen = origins.in_folder(folder)
        since = [each for each in seen if each.time > self._since]
        first, same, is_new_run = descent(catalog, step, obj, self._current, since)
        name, attempt = names.of_step(step), history.last_number(catalog.listing)
        if first is None and is_collective and name in catalog.listing:
            # Not every disk can put a directory in a file's place atomically.
            first = None if catalog.is_directory(name) else step
        if first is not None:
            attempt += 1
            name = names.Incoming(attempt, step, first).name
            abandoned = sorted(each for each in catalog.steps if each >= first)
            whose = (
                "of a run that was not resumed" if is_new_run else "that this run does not continue"
            )
            warn(
                f"{folder}: saving step {step} sets aside the steps {whose} "
                f"({listed(list(map(str, abandoned)), 5)}); once step {step} is saved, they have "
                f"names such as {names.aside(attempt, abandoned[-1])}; to return to one of them, "
                "`restore` that file and save it again"
            )
        if same:
            info = catalog.read(same, step)
            score, attempt = info.metric if score is None else score, info.attempt
            metadata = catalog.metadata(same) if metadata is None else metadata
        signed = {**(checked_metadata(metadata) or {}), **signature(step, score, attempt)}
        saved = origins.origin(name, "saved", obj)
        is_directory = is_collective or catalog.is_directory(name)
        base = catalog.base_for(step if first is None else first) if self._incremental else None
        if base and catalog.is_directory(base) != is_directory:
            base = None

        self._begun = step, catalog.files.get(step), saved.time

        def finish() -> None:
            origins.replace(folder, seen, [saved])
            if name != names.of_step(step):
                catalog.refresh()
                catalog.make_way()
            file = tidy(catalog, step, self._retention, self.complaints.append)
            self._current, self._begun = file or Identity(name, None), None

        return Begun(Place(name, base, is_directory), signed, finish)

    def _recover(self, step: int) -> None:
        """Finishes or clears away what a kill, an error or Ctrl-C has left."""
        catalog = self._catalog
        catalog.refresh()
        for name in catalog.unfinished():
            try:
                directory.remove(catalog.folder, name)
            except OSError as error:
                self.complaints.append(
                    f"{name} holds no checkpoint, but could not be removed: {error}"
                )
        catalog.write_notes()
        if self._begun and catalog.files.get(self._begun[0]) not in (None, self._begun[1]):
            # The last save wrote its file, though an error or Ctrl-C then ended it.
            self._current, self._since = Identity("", None), self._begun[2]
        was_current = catalog.files.get(step) == self._current
        catalog.make_way()
        if was_current:  # its name may have changed just now
            self._current = catalog.files.get(step)
