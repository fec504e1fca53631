"""What follows a save: deleting the files that no rule keeps and no other file needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from .catalog import Catalog, Identity
from .retention import Retention


def tidy(
    catalog: Catalog, step: int, retention: Retention, complain: Callable[[str], None]
) -> Identity | None:
    """Returns the file of `step`. That is durable by now, so no failure here stops the run."""
    tolerating = functools.partial(_tolerating, step, complain)
    saved = None
    with tolerating(), catalog.folder.changing():
        catalog.refresh()
        saved = catalog.files.get(step)
        catalog.found(step, None)
        with tolerating():
            catalog.write_notes()
        metrics: dict[int, float | None] = {}
        unread = 0
        for each in [] if retention.keeps_all else sorted(s for s in catalog.steps if s <= step):
            last, unread = unread, each
            with tolerating():
                metrics |= catalog.metrics([each])
                unread = last
        surplus = retention.surplus(metrics)
        whole = [each for each in surplus if catalog.info(each).base is None]
        for each in (each for each in surplus if each not in whole):  # first, to free their bases
            with tolerating():
                catalog.remove(each)
        survey = catalog.survey()
        # A step that could not be read may need any step before its own.
        for each in (each for each in whole if each >= unread):
            with tolerating():
                digest = survey.digest_of(catalog.files[each].name)
                if not (digest and survey.needs(digest)):
                    catalog.remove(each)
                elif survey.failure:
                    raise survey.failure
        survey.sweep()
    return saved


@contextlib.contextmanager
def _tolerating(step: int, complain: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        complain(f"step {step} is saved, but older files may be left: {error}")
