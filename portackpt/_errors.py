"""The errors and the warning. Messages read "file: what is wrong, and where; what to do"."""

from __future__ import annotations

import os
import sys
import warnings

from ._printable import printable

_INSIDE = ("portackpt.", "contextlib")

# The codes of errors. They tell our own code what an error's class does not.
UNSEALED = "unsealed"  # the file is HDF5, and `foreign` reads it
OTHER_FORMAT = "other format"  # it is another library's file, where only a checkpoint will do
DAMAGED_DATA = "damaged data"
EDITED_DATA = "edited data"
PARTLY_RESTORED = "partly restored"


class Error(Exception):
    """The base of every error that portackpt raises. What the system reports stays an OSError.

    `problem` says what is wrong and where, `remedy` what to do about it, and `file` which file it
    concerns. The error prints as "file: problem; remedy", without the parts that are empty. A
    remedy that starts with a line break, as after a list of problems, gets no semicolon.
    """

    def __init__(
        self, problem: str = "", remedy: str = "", *, file: str = "", code: str = ""
    ) -> None:
        self.problem, self.remedy, self.file, self.code = problem, remedy, file, code

    def __str__(self) -> str:
        start = f"{self.file}: " if self.file else ""
        gap = "; " if self.remedy and not self.remedy.startswith("\n") else ""
        return _safe_to_print(f"{start}{self.problem}{gap}{self.remedy}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class FormatError(Error):
    """The file is not a sealed portackpt checkpoint, or breaks the format."""


class CorruptError(Error):
    """The file is damaged or cut short."""


class MismatchError(Error):
    """The file does not fit the target, or a path that was asked for is not there."""


class UntrustedError(Error):
    """The file names classes or functions that were not passed in `trusted`."""


class UnsupportedError(Error):
    """A value cannot be stored or rebuilt, or the file needs a newer portackpt."""


class DeviceError(Error):
    """A device that was asked for is not there, or tensors cannot be placed as asked."""


class LimitError(Error):
    """The tree or the file is past one of the format's limits."""


class PortackptWarning(UserWarning):
    """Something was done differently from how it was saved or asked for."""


def _safe_to_print(message: str) -> str:
    """Messages quote names from the file, and end up on terminals."""
    return "\n".join(map(printable, message.split("\n")))


def warn(message: str) -> None:
    """Warn, blaming the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(_safe_to_print(message), PortackptWarning, stacklevel=level)


class naming:
    """Sets the `file` of any Error that leaves the block.

    If the error names another file already, such as a shard, that name joins its problem.
    """

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RecursionError):
            raise LimitError(
                "the tree is nested too deeply for Python's recursion limit",
                "flatten it or raise sys.setrecursionlimit",
                file=self._file,
            ) from None
        if isinstance(error, Error) and not str(error).startswith(printable(f"{self._file}: ")):
            error.problem = f"{error.file}: {error.problem}" if error.file else error.problem
            error.file = self._file
        if isinstance(error, FileNotFoundError) and "://" not in self._file:
            _blame_missing_folder(error)


def _blame_missing_folder(error: FileNotFoundError) -> None:
    """For a save, "No such file" would send the user looking for the wrong thing."""
    folder = os.path.dirname(error.filename) if isinstance(error.filename, str) else ""
    if folder and not os.path.exists(folder):
        error.strerror = f"the folder {folder!r} does not exist; create it or correct the path"
        error.args = (error.errno, error.strerror)


class changing_target:
    """Makes any error that leaves the block say that the target of a restore has changed."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        notice = "the target is partly restored, so restore it again or build it anew"
        if isinstance(error, Error):
            error.remedy = f"{error.remedy}; {notice}" if error.remedy else notice
            error.code = PARTLY_RESTORED
        elif isinstance(error, Exception):
            failure: Exception = Error(f"{type(error).__name__}: {error}", notice)
            if isinstance(error, OSError) and error.errno is None:
                failure = OSError(f"{self._file}: {error}; {notice}")
            elif isinstance(error, OSError):
                name = error.filename or self._file
                failure = OSError(error.errno, f"{error.strerror}; {notice}", name)
            vars(failure)["code"] = PARTLY_RESTORED
            raise failure from error
