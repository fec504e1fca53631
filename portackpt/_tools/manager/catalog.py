"""What a folder holds. Each file carries its own step and metric, so no index can go stale."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ..._errors import OTHER_FORMAT, UNSEALED, CorruptError, Error, FormatError
from ..._file.comparing import Digests
from ..._file.file import File
from ..._file.incremental.referring import Earlier
from ..._file.native import open_sealed, read_directory
from ..._file.reader import Base
from ..._file.sharded import directory
from ..._storage.bases import Survey
from ..._storage.folders import Folder, Listed, RemoteFolder
from ..checkpoint import metadata_of
from . import directories, history, names

_KEY = "checkpoint_manager"  # in a file's metadata
# Below this, a base costs more room than it saves a run that keeps two checkpoints.
_LEAST_SHARE = 0.5


def signature(step: int, metric: float | None, attempt: int) -> dict[str, Any]:
    """The metadata by which a manager knows its own files."""
    return {_KEY: {"step": step, "metric": metric} | ({"attempt": attempt} if attempt else {})}


def is_damage(error: Exception) -> bool:
    """A crash can leave an empty or zeroed file. One that can be converted is somebody's work."""
    if isinstance(error, FormatError):
        return error.code not in (UNSEALED, OTHER_FORMAT)
    return isinstance(error, CorruptError)


class StepInfo(NamedTuple):
    """What the index of a step's file tells."""

    is_own: bool = False
    metric: float | None = None
    is_damaged: bool = False
    base: Base | None = None
    attempt: int = 0  # how often steps had been set aside when it was first saved


class Identity(NamedTuple):
    """Of one file at one time. What was learnt about it says nothing of the next of its name."""

    name: str
    version: object


class Catalog:
    """The folder as of the last `refresh`. Not for two threads at once."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.listing: dict[str, Listed] = {}
        self.files: dict[int, Identity] = {}
        self._contents = directories.Contents({}, {}, {})
        self._infos: dict[Identity, StepInfo] = {}
        self._bases: dict[Base, str | None] = {}
        self._digests: dict[object, dict[str, Digests]] = {}  # of one version of one base
        self._shares: dict[str, list[float]] = {}
        # Damaged data shows only when all of it is read, so a note tells later runs about it.
        self._findings: dict[Identity, str | None] = {}  # not noted yet; None for a sound file

    @property
    def steps(self) -> Collection[int]:
        return self.files.keys()

    def refresh(self) -> list[int]:
        """Every step that has a file, in order."""
        before, after = self._contents.inside, directories.list_folder(self.folder)
        steps = history.steps_in(self.folder, listing := after.listing)
        files = {step: Identity(name, listing[name].version) for step, name in steps.items()}
        same = {f for f in files.values() if before.get(f.name) == after.inside.get(f.name)}
        self._infos = {file: info for file, info in self._infos.items() if file in same}
        self._contents, self.listing, self.files, self._bases = after, listing, files, {}
        return sorted(files)

    def unfinished(self) -> list[str]:
        """The directories without an index that a manager may have left. It leaves no others."""
        found = self._contents.unfinished
        return [name for name in found if name.endswith(".h5") and not found[name].is_link]

    def remove_strays(self, step: int) -> None:
        """A kill while a directory is being replaced leaves shards that its index does not list."""
        name = self.files[step].name
        if name in self._contents.inside and self.info(step).is_own:
            with contextlib.suppress(Error):  # its index may have gone since
                directory.remove_strays(self.folder.below(name), self._contents.inside[name])

    def make_way(self) -> None:
        if history.incoming_in(self.folder, self.listing):
            history.make_way(self.folder, self.listing)
            self.refresh()

    def is_directory(self, name: str) -> bool:
        return name in self.listing and self.listing[name].is_directory

    def others(self) -> list[str]:
        """What looks like a checkpoint, for a folder that has no steps."""
        found = self.folder.files(with_folders=True)
        return sorted(
            name
            for name, listed in found.items()
            if name not in self._contents.unfinished
            and (
                any(map(self.folder.below(name).has, (directory.INDEX, ".metadata")))
                if listed.is_directory
                else name.lower().endswith(names.ENDINGS)
            )
        )

    def survey(self) -> Survey:
        return Survey(self.folder, dict(self.listing))

    def remove(self, step: int) -> None:
        if self.is_directory(name := self.files[step].name):
            directory.remove(self.folder, name)
        else:
            self.folder.remove(name)
        del self.listing[self.files.pop(step).name]

    def found(self, file: Identity, damage: str | None) -> None:
        self._findings[file] = damage

    def write_notes(self) -> None:
        """Also removes those of files that are gone or sound."""
        current = {file.name: file for file in self.files.values()}
        for note in [name for name in self.listing if name.endswith(names.NOTE)]:
            name = note.removesuffix(names.NOTE)
            is_void = name not in current or self._findings.get(current[name], "") is None
            if is_void and names.step_of(name) is not None:
                self.folder.remove(note)
                del self.listing[note]
        findings = {f: damage for f in current.values() if (damage := self._findings.get(f))}
        for file, damage in findings.items():
            self.folder.write(file.name + names.NOTE, f"{damage}\n".encode(errors="replace"))
        self._findings = {}
        if findings:
            self.refresh()

    def is_sound(self, step: int) -> bool:
        """As far as its index, its base's and the notes tell."""
        file = self.files[step]
        if self._findings.get(file, file.name + names.NOTE in self.listing):
            return False
        info = self.info(step)
        return not info.is_damaged and (info.base is None or bool(self.base_of(step)))

    def base_of(self, step: int) -> str | None:
        """The name that the step's base has now, if it has one and that is not lost."""
        base = self.info(step).base
        if base is not None and base not in self._bases:
            self._bases[base] = self.survey().find(base.digest, base.name)
        return base and self._bases[base]

    def base_for(self, step: int) -> str | None:
        """What a new step may refer to: the latest sound step before it, or that one's base."""
        with contextlib.suppress(OSError):  # a whole file is always right
            for each in sorted((each for each in self.steps if each < step), reverse=True):
                if self.metrics([each]):
                    name = self.base_of(each) or self.files[each].name
                    is_unfit = name == names.of_step(step) or name + names.NOTE in self.listing
                    return None if is_unfit else name
        return None

    def earlier(self, name: str, *, is_directory: bool) -> Earlier:
        """Digests spare a download at each save. A local base is faster compared than hashed."""
        # Each rank knows its own shard's version, and minds that itself.
        version = None if is_directory else (name, self.listing[name].version)
        self._digests = {version: self._digests.get(version, {})}
        digests = self._digests[version] if isinstance(self.folder, RemoteFolder) else None
        location = self.folder.join(name) if is_directory else self.folder.at(name)
        return Earlier(location, _LEAST_SHARE, digests, self._shares)

    def metrics(self, steps: Iterable[int]) -> dict[int, float | None]:
        """Of those steps whose files are sound, and were written by a manager."""
        own = (step for step in steps if self.is_sound(step) and self.info(step).is_own)
        return {step: self.info(step).metric for step in own}

    def info(self, step: int) -> StepInfo:
        if (file := self.files[step]) not in self._infos:
            try:
                self._infos[file] = self.read(file.name, step)
            except FileNotFoundError:  # deleted since it was listed
                return StepInfo()
        return self._infos[file]

    def _open(self, name: str) -> File:
        if not self.is_directory(name):
            return open_sealed(self.folder.join(name), only_lists=True)
        if (reader := read_directory(self.folder.below(name))) is None:
            raise FormatError("it holds no checkpoint", code=OTHER_FORMAT)
        return File(self.folder.join(name), reader)

    def metadata(self, name: str) -> dict[str, Any]:
        with self._open(name) as opened:
            return metadata_of(opened)

    def read(self, name: str, step: int) -> StepInfo:
        if self.listing[name].is_link:  # into what may be another run
            return StepInfo()
        try:
            with self._open(name) as opened:
                signed = metadata_of(opened).get(_KEY)
                base = opened.facts.base
        except Error as error:
            return StepInfo(is_damaged=is_damage(error))
        if not isinstance(signed, dict) or signed.get("step") != step:
            return StepInfo(base=base)
        metric, attempt = signed.get("metric"), signed.get("attempt")
        metric = metric if isinstance(metric, float) else None
        return StepInfo(True, metric, base=base, attempt=attempt if isinstance(attempt, int) else 0)
