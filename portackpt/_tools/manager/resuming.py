"""Finds the latest step that can be restored. Rank 0's listing decides which are tried."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._api.restore import restore
from ..._errors import PARTLY_RESTORED, CorruptError, Error, warn
from ..._printable import listed
from ..._report import RestoreReport
from ..._storage.ranks import Ranks
from . import names
from .catalog import Catalog, Identity, is_damage

_GONE = (FileNotFoundError, IsADirectoryError)  # a directory loses its index first


class Resumed(NamedTuple):
    step: int
    file: Identity
    report: RestoreReport


def resume(catalog: Catalog, target: Any, ranks: Ranks, options: dict[str, Any]) -> Resumed | None:
    """The caller is in a `call` of these ranks, so they all get the same error from a step."""

    def listing(_: object) -> dict[int, Identity]:
        catalog.refresh()
        return dict(catalog.files)

    files = ranks.agree(None, listing)
    for step, file in sorted(files.items(), reverse=True):
        try:
            report = restore(target, catalog.folder.join(file.name), collective=ranks, **options)
        except (Error, *_GONE) as error:
            has_changed = getattr(error, "code", "") == PARTLY_RESTORED
            if has_changed or not (isinstance(error, _GONE) or is_damage(error)):
                raise
            # A run that is still going may have moved or deleted this step, or its base.
            if ranks.agree(None, listing) != files:
                return resume(catalog, target, ranks, options)
            if isinstance(error, _GONE):
                raise
            # Any other damage shows again at each look.
            if ranks.agree(step, lambda steps: catalog.is_sound(steps[0])):
                catalog.found(file, str(error))
            if step == min(files):
                raise CorruptError(
                    f"every checkpoint here is damaged ({len(files)} in all)",
                    "copy one back from a backup, or move the damaged ones away to start afresh. "
                    f"{error}",
                    file=catalog.folder.name,
                ) from error
            warn(f"step {step} is damaged, so an earlier one is tried: {error}")
        else:
            if options.get("verify", True) and options.get("select") is None:
                catalog.found(file, None)
            return Resumed(step, file, report)
    if ranks.rank == 0 and (others := catalog.others()):
        warn(
            f"{catalog.folder.name}: nothing is restored, since a manager reads only names such "
            f"as {names.of_step(500)}, and not {listed(others, 3)}; to resume from one, copy "
            "it to manager.path(step) with `portackpt convert`"
        )
    return None
