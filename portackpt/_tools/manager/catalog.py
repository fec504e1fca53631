"""What a folder holds. Each file carries its own step and metric, so no index can go stale."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ..._errors import OTHER_FORMAT, UNSEALED, CorruptError, Error, FormatError, tag_of
from ..._file.file import File
from ..._storage.folders import Folder, Listed
from ..checkpoint import metadata_of

_KEY = "checkpoint_manager"  # in a file's metadata
_DIGITS = 9
_NOTE = ".damaged"
ENDINGS = (".h5", ".hdf5", ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
_NAME = re.compile(r"step-x*([0-9]+)\.h5")


def file_name(step: int) -> str:
    """An x for each digit past the padding keeps the names in order, as letters follow digits."""
    digits = f"{step:0{_DIGITS}}"
    return f"step-{'x' * (len(digits) - _DIGITS)}{digits}.h5"


def step_of(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match and file_name(int(match[1])) == name else None


def signature(step: int, metric: float | None) -> dict[str, Any]:
    """The metadata by which a manager knows its own files."""
    return {_KEY: {"step": step, "metric": metric}}


def is_damage(error: Exception) -> bool:
    """A crash can leave an empty or zeroed file. One that can be converted is somebody's work."""
    if isinstance(error, FormatError):
        return tag_of(error) not in (UNSEALED, OTHER_FORMAT)
    return isinstance(error, CorruptError)


class Record(NamedTuple):
    version: object
    is_own: bool = False
    metric: float | None = None
    is_damaged: bool = False
    base: str | None = None  # the name of the file that it needs
    is_unread: bool = False  # it may be sound and need a base, as after an edit with h5py


class Catalog:
    """The folder as of the last `refresh`. Not for two threads at once."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.listing: dict[str, Listed] = {}
        self._files: dict[int, Listed] = {}
        self._records: dict[int, Record] = {}
        # Damaged data shows only when all of it is read, so a note tells later runs about it.
        self._noted: set[int] = set()
        self._findings: dict[int, str | None] = {}  # not noted yet; None for a sound file

    @property
    def steps(self) -> Collection[int]:
        return self._files.keys()

    def path(self, step: int) -> str:
        return self.folder.join(file_name(step))

    def refresh(self) -> list[int]:
        """Every step that has a file, in order."""
        files = self.listing = self.folder.files()
        self._files = {s: file for name, file in files.items() if (s := step_of(name)) is not None}
        notes = (step_of(name.removesuffix(_NOTE)) for name in files if name.endswith(_NOTE))
        self._noted = {step for step in notes if step is not None}
        self._records = {
            step: record
            for step, record in self._records.items()
            if step in self._files and self._files[step].version == record.version
        }
        return sorted(self._files)

    def misnamed(self) -> list[str]:
        """The files that look like checkpoints, but do not have a step's name."""
        names = (name for name in self.folder.files() if step_of(name) is None)
        return sorted(name for name in names if name.lower().endswith(ENDINGS))

    def remove(self, step: int) -> None:
        self.folder.remove(file_name(step))
        del self._files[step], self.listing[file_name(step)]

    def found(self, step: int, damage: str | None) -> None:
        self._findings[step] = damage

    def write_notes(self) -> None:
        for step in self._noted - self._files.keys():
            self._findings[step] = None
        for step, damage in list(self._findings.items()):
            if damage is not None and step in self._files:
                self.folder.write(file_name(step) + _NOTE, f"{damage}\n".encode(errors="replace"))
                self._noted.add(step)
            elif step in self._noted:
                self.folder.remove(file_name(step) + _NOTE)
                self._noted.remove(step)
            del self._findings[step]

    def is_known_damaged(self, step: int) -> bool:
        record = self._records.get(step)
        if record and (record.is_damaged or (record.base and record.base not in self.listing)):
            return True
        return self._findings[step] is not None if step in self._findings else step in self._noted

    def may_replace(self, step: int) -> bool:
        if step not in self._files:
            return True
        record = self.record(step)
        return record.is_own or record.is_damaged

    def metrics(self, steps: Iterable[int]) -> dict[int, float | None]:
        """Of those steps whose files a manager wrote, and that are not known to be damaged."""
        found = {}
        for step in steps:
            if step in self._files and not self.is_known_damaged(step):
                record = self.record(step)
                if record.is_own and not self.is_known_damaged(step):
                    found[step] = record.metric
        return found

    def record(self, step: int) -> Record:
        if step not in self._records:
            self._records[step] = self._read(step, self._files[step])
        return self._records[step]

    def _read(self, step: int, file: Listed) -> Record:
        if file.is_link:  # saving would follow it, into what may be another run
            return Record(file.version)
        try:
            with File(self.path(step), only_lists=True) as opened:
                signed = metadata_of(opened).get(_KEY)
                base = opened.incremental.pin.name if opened.incremental else None
        except FileNotFoundError:  # deleted since it was listed
            return Record(None, is_unread=True)
        except Error as error:
            if is_damage(error):
                return Record(file.version, is_damaged=True)
            return Record(file.version, is_unread=tag_of(error) != OTHER_FORMAT)
        if not isinstance(signed, dict) or signed.get("step") != step:
            return Record(file.version, base=base)
        metric = signed.get("metric")
        return Record(file.version, True, metric if isinstance(metric, float) else None, base=base)
