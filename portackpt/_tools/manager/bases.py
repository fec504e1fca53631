"""Which file an incremental manager's next step refers to."""

from __future__ import annotations

import contextlib

from ..._file.incremental.comparing import Digests
from ..._file.incremental.referring import Earlier
from ..._storage.folders import RemoteFolder
from . import names
from .catalog import Catalog

# Below this, a base costs more room than it saves a run that keeps two checkpoints.
_LEAST_SHARE = 0.5


class BaseChooser:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._digests: dict[object, dict[str, Digests]] = {}  # of one version of one file

    def choose(self, step: int) -> Earlier | None:
        """The base of the latest sound step before this one, or that step itself."""
        catalog = self._catalog
        with contextlib.suppress(OSError):  # a whole file is always right
            for each in sorted((each for each in catalog.steps if each < step), reverse=True):
                if catalog.metrics([each]):
                    name = catalog.base_of(each) or catalog.files[each].name
                    is_unfit = name == names.of_step(step) or name + names.NOTE in catalog.listing
                    return None if is_unfit else self._earlier(name)
        return None

    def _earlier(self, name: str) -> Earlier:
        """Digests spare a download at each save. A local base is faster compared than hashed."""
        version = name, self._catalog.listing[name].version
        self._digests = {version: self._digests.get(version, {})}
        is_remote = isinstance(self._catalog.folder, RemoteFolder)
        digests = self._digests[version] if is_remote else None
        return Earlier(self._catalog.folder.at(name), _LEAST_SHARE, digests)
