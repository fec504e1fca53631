"""Opens a base, and makes sure that it is the right one."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator

from ... import _core
from ..._errors import CorruptError, Error, FormatError
from ..._storage import bases, streams
from ..._storage.folders import places_of
from ..collector import collector_paused
from ..node import Node
from . import places, references
from .references import Pin

_REMEDY = "bring it back, or say where a sound copy is with `base` (--base in the command)"
_NO_SUCH_NAME = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


class Base:
    def __init__(self, location: streams.FileLike) -> None:
        self.location, self.name = location, streams.name_of(location)
        self.source = streams.open_source(location)
        self.reader = _core.Reader(self.source, references.FEATURE)
        with collector_paused():
            self.nodes = self.reader.nodes(Node)
        self.root = self.nodes[-1]

    def digest(self) -> str:
        return hashlib.sha256(self.reader.metadata()).hexdigest()

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return _blaming(self.name)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        # The remedies for a file of its own, such as `foreign`, do not apply.
        problem = str(error).partition(";")[0]
        raise CorruptError(f"the base {name} is damaged: {problem}; {_REMEDY}") from None


def find(pin: Pin, f: streams.FileLike, given: streams.FileLike | None = None) -> Base:
    """The base of `f`: beside it, unless the caller has `given` the file or its folder."""
    if given is not None:
        with contextlib.suppress(IsADirectoryError):
            return _open_pinned(pin, given, is_given=True)
    neighbour = f if given is None else places.inside(given, pin.name)
    failures = []
    for location in _candidates(pin, neighbour):
        try:
            if not places.is_same(location, f):
                return _open_pinned(pin, location)
        except CorruptError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    raise CorruptError(
        f"the base {pin.name} cannot lie beside a file object; say where it is with `base` "
        "(--base in the command)"
    )


def _candidates(pin: Pin, neighbour: streams.FileLike) -> Iterator[streams.FileLike]:
    """The name is only a hint. The last resort is to look at each file of the folder."""
    for name in (pin.name, bases.kept_name(pin.digest)):
        yield from places.beside(neighbour, name)[::-1]
    for folder, _ in places_of(neighbour):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if found := bases.Survey(folder, folder.files()).find(pin.digest):
                yield folder.at(found)


def _open_pinned(pin: Pin, location: streams.FileLike, *, is_given: bool = False) -> Base:
    name = streams.name_of(location)
    missing = CorruptError(f"the base {name} is missing; {_REMEDY}")
    # A named pipe would keep us waiting for ever.
    if not is_given and isinstance(location, str) and not _is_regular_file(location):
        raise missing
    try:
        with _blaming(name):
            base = Base(location)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        if is_given and isinstance(error, IsADirectoryError):
            raise
        raise missing from None
    if base.digest() != pin.digest:
        raise CorruptError(
            f"{name} is not the base {pin.name} that this file was saved against, but another "
            f"checkpoint or a replacement; {_REMEDY}"
        )
    if references.has_base(base.root):
        raise references.invalid(f"its base {name} has a base itself")
    return base


def _is_regular_file(path: str) -> bool:
    """`os.path.isfile` would take a disk that does not answer for a base that is lost."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except UnicodeError:
        return False
    except OSError as error:
        if error.errno in _NO_SUCH_NAME:
            return False
        raise


def whole_file_of(earlier: streams.FileLike) -> Base:
    """What a new file may refer to: `earlier`, or else its base, so that there is no chain."""
    name = streams.name_of(earlier)
    try:
        base = Base(earlier)
        if references.has_base(base.root):
            return find(references.take_pin(base.root), earlier)
        return base
    except (FormatError, IsADirectoryError) as error:
        problem = str(error).partition(";")[0] if isinstance(error, Error) else "it is a folder"
        raise FormatError(
            f"a base has to be one sealed checkpoint, and {name} is not ({problem}); make one of "
            "it with `portackpt convert`, or save without `base`"
        ) from None
    except Error as error:
        problem = str(error).partition(";")[0]
        raise type(error)(
            f"{name} cannot serve as a base: {problem}; pass a sound, whole file, or save without "
            "`base`"
        ) from None
