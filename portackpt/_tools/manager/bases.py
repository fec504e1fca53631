"""Which files of a folder need which. Any manager may meet the files of an incremental one."""

from __future__ import annotations

import errno
from collections import defaultdict
from collections.abc import Iterator

from ..._errors import CorruptError, Error, naming
from ..._file.file import File
from ..._file.incremental.base import name_of_base
from ..._file.incremental.comparing import Digests
from ..._file.incremental.referring import Earlier, refer
from ..._file.writer import write_tree
from ..._storage import streams
from ..._storage.folders import RemoteFolder
from ..convert.checkpoints import copy_of
from .catalog import ENDINGS, Catalog, file_name, step_of

# Below this, a base costs more room than it saves a run that keeps two checkpoints.
_LEAST_SHARE = 0.5


class Bases:
    """Chooses a base for each save, and guards those in use, as of the catalog's last listing."""

    def __init__(self, catalog: Catalog, *, is_incremental: bool) -> None:
        self._catalog, self._is_incremental = catalog, is_incremental
        self._others: dict[tuple[str, object], str | None] = {}  # by name and version
        self._digests: dict[object, dict[str, Digests]] = {}  # of one version of one step

    def choose(self, step: int) -> Earlier | None:
        """The base of the latest sound step before this one, or that step itself."""
        catalog = self._catalog
        if not self._is_incremental:
            return None
        try:
            for each in sorted((each for each in catalog.steps if each < step), reverse=True):
                if catalog.metrics([each]):
                    base = step_of(catalog.record(each).base or file_name(each))
                    if base is None or base >= step or not catalog.metrics([base]):
                        return None
                    return self._earlier(base)
        except OSError:
            pass  # a whole file is always right
        return None

    def _earlier(self, step: int) -> Earlier:
        """Digests spare a download at each save. A local base is faster compared than hashed."""
        version = step, self._catalog.record(step).version
        self._digests = {version: self._digests.get(version, {})}
        is_remote = isinstance(self._catalog.folder, RemoteFolder)
        digests = self._digests[version] if is_remote else None
        return Earlier(self._catalog.path(step), _LEAST_SHARE, digests)

    def unneeded(self, surplus: list[int]) -> Iterator[int]:
        """The caller removes each before it asks for the next, so bases outlast dependents."""
        whole = [step for step in surplus if self._catalog.record(step).base is None]
        yield from (step for step in surplus if step not in whole)
        if not whole:
            return
        dependents, failures = self._dependents()
        self._raise_for_copies(failures)
        # A step that cannot be read may need any step before its own.
        unread = max((step_of(name) or 0 for name in failures), default=0)
        yield from (step for step in whole if step >= unread and file_name(step) not in dependents)

    def release(self, step: int) -> None:
        """Lets the files that need this step do without it, since it is about to be replaced.

        If it is lost already, they are noted as damaged, or the new file would pass for their base.
        """
        catalog = self._catalog
        if step > max(catalog.steps, default=-1):
            return
        dependents, failures = self._dependents()
        names = dependents.get(file_name(step), [])
        own = {n: s for n in names if (s := step_of(n)) is not None and catalog.record(s).is_own}
        if step in catalog.steps:
            self._raise_for_copies(failures)
            for name, failure in failures.items():
                if (step_of(name) or 0) > step:
                    raise failure
            if others := [name for name in names if name not in own]:
                reason = (
                    f"{others[0]} needs this file as its base; make that whole with "
                    "`portackpt convert`, or save another step"
                )
                raise FileExistsError(errno.EEXIST, reason, streams.name_of(catalog.path(step)))
        earlier = None
        for each in sorted(own.values()):
            try:
                _rewrite(catalog.path(each), earlier)
            except CorruptError as error:
                catalog.found(each, str(error))
            else:
                earlier = earlier or Earlier(catalog.path(each), _LEAST_SHARE)
        if own:
            catalog.refresh()

    def _raise_for_copies(self, failures: dict[str, OSError]) -> None:
        """A file without a step's name that cannot be read may need any step."""
        for name, failure in failures.items():
            if self._is_incremental and step_of(name) is None:
                raise failure

    def _dependents(self) -> tuple[dict[str, list[str]], dict[str, OSError]]:
        """The names that need each name, and the files that could not be read."""
        dependents: defaultdict[str, list[str]] = defaultdict(list)
        failures = {}
        current = {(name, file.version) for name, file in self._catalog.listing.items()}
        self._others = {key: base for key, base in self._others.items() if key in current}
        for name in self._catalog.listing:
            try:
                if base := self._base_of(name):
                    dependents[base].append(name)
            except OSError as error:
                failures[name] = error
        return dependents, failures

    def _base_of(self, name: str) -> str | None:
        """A copy that somebody keeps here under another name counts too."""
        step, file = step_of(name), self._catalog.listing[name]
        if step is not None and not file.is_link:
            record = self._catalog.record(step)
            if record.is_unread and self._is_incremental:
                reason = (
                    "this step does not open as a sealed file, and may need an earlier one as its "
                    "base; seal it with `portackpt convert`, or move it away"
                )
                raise OSError(errno.EINVAL, reason, streams.name_of(self._catalog.path(step)))
            return record.base
        if not (file.size and name.lower().endswith(ENDINGS)):
            return None
        if (name, file.version) not in self._others:
            try:
                base = name_of_base(self._catalog.folder.join(name))
            except (Error, FileNotFoundError):
                base = None
            self._others[name, file.version] = base
        return self._others[name, file.version]


def _rewrite(path: str, earlier: Earlier | None) -> None:
    with naming(streams.name_of(path)), File(path) as file:
        refer(root := copy_of(file, file.root), path, earlier)
        write_tree(root, path, True, None)
