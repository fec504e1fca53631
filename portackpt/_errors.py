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
    """The base class of portackpt's errors.

    An error prints as "file: problem; remedy", without the parts that are
    empty. Failures of the operating system, such as a missing file or a full
    disk, remain `OSError`s, and an argument of the wrong type or range is a
    `TypeError` or a `ValueError`.

    Each argument is kept as an attribute of the same name.

    Args:
        problem: What is wrong, and at which path.
        remedy: What to do about it. If it starts with a line break, as it does
            after a list of problems, no semicolon is printed before it.
        file: The name of the file that the error concerns.
        code: A tag for portackpt's own use. Its values may change.

    Examples:
        >>> import portackpt
        >>> portackpt.save({"step": 3}, "run.h5")
        >>> try:
        ...     portackpt.load("run.h5", select="model")
        ... except portackpt.Error as error:
        ...     print(type(error).__name__, "in", error.file)
        MismatchError in run.h5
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
    """The file is not in a format that portackpt reads, or breaks its rules.

    An empty file raises this too. So does an HDF5 file that another program
    wrote or edited, unless you pass `foreign=True`.

    Examples:
        >>> import pathlib, portackpt
        >>> pathlib.Path("empty.h5").touch()
        >>> try:
        ...     portackpt.load("empty.h5")
        ... except portackpt.FormatError as error:
        ...     print(error.file, "is not a checkpoint")
        empty.h5 is not a checkpoint
    """


class CorruptError(Error):
    """The file is damaged or cut short, or its shard or base is missing.

    Examples:
        >>> import os, portackpt, torch
        >>> portackpt.save(torch.ones(10_000), "run.h5")
        >>> os.truncate("run.h5", 20_000)
        >>> try:
        ...     portackpt.load("run.h5")
        ... except portackpt.CorruptError as error:
        ...     print(error.file, "is damaged")
        run.h5 is damaged
    """


class MismatchError(Error):
    """The file does not fit the target, or a path that you named is not there.

    Examples:
        >>> import portackpt, torch
        >>> portackpt.save(torch.nn.Linear(4, 2), "model.h5")
        >>> try:
        ...     portackpt.restore(torch.nn.Linear(4, 3), "model.h5")
        ... except portackpt.MismatchError as error:
        ...     print(error.file, "holds another model")
        model.h5 holds another model
    """


class UntrustedError(Error):
    """The file needs classes or functions that you did not pass in `trusted`.

    The message lists them. Read the names before you trust them, because the
    file can then run their code with arguments of its own choice.

    Examples:
        >>> import portackpt, torch
        >>> class Net(torch.nn.Linear):
        ...     pass
        >>> portackpt.save(Net(4, 2), "model.h5")
        >>> try:
        ...     portackpt.load("model.h5")
        ... except portackpt.UntrustedError:
        ...     portackpt.load("model.h5", trusted=[Net])
        Net(in_features=4, out_features=2, bias=True)
    """


class UnsupportedError(Error):
    """A value cannot be stored or rebuilt, or the file needs a newer portackpt.

    It is also raised for a request that portackpt cannot carry out, such as a
    conversion to an unknown format.

    Examples:
        >>> import portackpt, threading
        >>> run = {"step": 3, "lock": threading.Lock()}
        >>> try:
        ...     portackpt.save(run, "run.h5")
        ... except portackpt.UnsupportedError:
        ...     portackpt.save(run, "run.h5", exclude="lock")
        >>> portackpt.load("run.h5")
        {'step': 3}
    """


class DeviceError(Error):
    """A device is not available, or tensors cannot be placed as you asked.

    For example, `device` may send two paths of one tied tensor to different
    devices.

    Examples:
        >>> import portackpt, torch
        >>> portackpt.save(torch.ones(2), "run.h5")
        >>> try:
        ...     portackpt.load("run.h5", device="cuda:99")
        ... except portackpt.DeviceError:
        ...     portackpt.load("run.h5", device="cpu")
        tensor([1., 1.])
    """


class LimitError(Error):
    """The tree or the file exceeds a limit, such as the one on nesting.

    The limits keep a stranger's file from using unbounded time or memory.

    Examples:
        >>> import portackpt
        >>> tree = []
        >>> for _ in range(5000):
        ...     tree = [tree]
        >>> try:
        ...     portackpt.save(tree, "deep.h5")
        ... except portackpt.LimitError:
        ...     print("the tree is too deep")
        the tree is too deep
    """


class PortackptWarning(UserWarning):
    """A call did something other than what was saved or asked for.

    For example, a tensor that was saved from a GPU is loaded on the CPU, or a
    secret is left out of a file. You can turn these warnings into errors.

    Examples:
        >>> import portackpt, torch, warnings
        >>> model = torch.nn.Linear(4, 2)
        >>> model.api_key = "not for the file"
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", portackpt.PortackptWarning)
        ...     try:
        ...         portackpt.save(model, "model.h5")
        ...     except portackpt.PortackptWarning as warning:
        ...         print("api_key" in str(warning))
        True
    """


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
