"""Keeps each base in its folder for as long as a file there refers to it: spec/incremental.md.

A base is known by its digest. When its name is taken from it, it stays under a name that is made
of that digest, and goes with the last file that needs it. Only the files themselves tell who needs
what. A *mark* says that looking is worth it, where a folder is too large to look at each save.
A *reservation* stands for a file that needs the base and is still being written.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping

from . import copies, digests, streams
from .digests import Descriptors
from .folders import Folder, Listed

_MARK_OR_KEPT = re.compile(r"\.portackpt\.base-([0-9a-f]{32})|base-([0-9a-f]{32})\.h5")
_RESERVATION = re.compile(r"\.portackpt\.writing-([0-9a-f]{32})-([0-9]+)-[0-9a-f]+")
_LONGEST_SAVE = 24 * 60 * 60  # in seconds; a reservation that is older was left by a kill
_CLOSED = (errno.EACCES, errno.EPERM, errno.ENOTSUP)  # such as a drop box, which takes only writes
_MOST_REMEMBERED = 100_000

_remembered: dict[object, str | None] = {}


def kept_name(digest: str) -> str:
    return f"base-{digest[:32]}.h5"


def _mark(digest: str) -> str:
    return f".portackpt.base-{digest[:32]}"


class Survey:
    """What the files of one listing are and need. A file is read when that is first asked."""

    def __init__(self, folder: Folder, listing: Mapping[str, Listed]) -> None:
        self._folder, self._listing = folder, listing
        self._needed: set[str] | None = None
        self._descriptors: Descriptors | None = None
        self.failure: OSError | None = None  # of a file that could not be read

    def _ask(self, question: Callable[[streams.Source], str | None], name: str) -> str | None:
        file = self._listing[name]
        if not file.size or name.startswith(".portackpt."):
            return None
        key = question, self._folder.name, name, file.version
        try:
            return _remembered[key]
        except KeyError:
            if isinstance(place := self._folder.at(name), str):
                if self._descriptors is None or not file.is_settled:  # a thread may be using it
                    self._descriptors = Descriptors()
                if self._descriptors.is_other_open_file(place):
                    return None
            with copies.reading(place) as source:
                answer = question(source)
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        if file.is_settled:
            _remembered[key] = answer
        return answer

    def find(self, digest: str, hint: str = "") -> str | None:
        """The name of a file that can serve as this base."""
        failure = None
        for name in sorted(self._listing, key=lambda n: (n != hint, n != kept_name(digest), n)):
            try:
                if self.digest_of(name) == digest and not self._ask(digests.of_base, name):
                    return name
            except (FileNotFoundError, PermissionError):
                pass
            except OSError as error:  # a disk that does not answer has lost no base
                failure = error
        if failure:
            raise failure
        return None

    def needs(self, digest: str) -> bool:
        """A file that cannot be read may need any base that was ever referred to."""
        if self._needed is None:
            self._needed = {found[1] for found in self._reservations() if not _is_old(found)}
            for name in self._listing:
                try:
                    self._needed.add((self._ask(digests.of_base, name) or "")[:32])
                except OSError as error:
                    self.failure = error
        is_known = _mark(digest) in self._listing or kept_name(digest) in self._listing
        return digest[:32] in self._needed or (is_known and self.failure is not None)

    def _reservations(self) -> Iterator[re.Match[str]]:
        return filter(None, map(_RESERVATION.fullmatch, self._listing))

    def digest_of(self, name: str) -> str | None:
        return self._ask(digests.own, name) if name in self._listing else None

    def sweep(self) -> None:
        """Removes the marks and the kept bases that no file needs any more."""
        for found in filter(_is_old, self._reservations()):
            self._folder.remove(found[0])
        for found in filter(None, map(_MARK_OR_KEPT.fullmatch, self._listing)):
            name, short = found[0], found[1] or found[2]
            # Only its digest tells a base that was kept from a file that somebody named alike.
            is_ours = found[1] or (self.digest_of(name) or "").startswith(short)
            if is_ours and not self.needs(short):
                self._folder.remove(name)


def _is_old(reservation: re.Match[str]) -> bool:
    return abs(time.time() - int(reservation[2][:20])) > _LONGEST_SAVE


@contextlib.contextmanager
def reserved(folder: Folder, digest: str) -> Iterator[None]:
    """Spans the writing of a file that needs this base, so that others count that need already."""
    name = f".portackpt.writing-{digest[:32]}-{int(time.time())}-{os.urandom(8).hex()}"
    try:
        folder.write(name, b"")
        yield
    finally:
        with contextlib.suppress(OSError):  # it expires
            folder.remove(name)


@contextlib.contextmanager
def replacement(places: list[tuple[Folder, str]]) -> Iterator[Callable[[], None]]:
    """Spans whatever replaces or deletes a file. The block calls what it gets just before that."""
    existing: list[tuple[Folder, str]] = []
    untidy: list[Folder] = []
    for folder, name in places:
        with _unless_closed():
            if folder.has(name):
                existing.append((folder, name))

    def spare() -> None:
        for folder, name in existing:
            stack.enter_context(folder.changing())
            with _unless_closed(), contextlib.suppress(FileNotFoundError):
                if _spare(folder, name):
                    untidy.append(folder)

    with contextlib.ExitStack() as stack:
        yield spare
        for folder in untidy:
            with contextlib.suppress(OSError):  # the work is done, and the next sweep tries again
                Survey(folder, folder.files()).sweep()


def remove(folder: Folder, name: str) -> None:
    """Delete a file or a folder. A file that is still needed as a base stays under another name."""
    with replacement([(folder, name)]) as spare_bases:
        spare_bases()
        folder.remove_tree(name)


def _spare(folder: Folder, name: str) -> bool:
    """Keeps the file if it is a base. Tells whether the folder may then need a sweep."""
    file = folder.at(name)
    if folder.is_large() and not _is_involved(folder, file):
        return False
    listing = folder.files()
    survey = Survey(folder, listing)
    digest = survey.digest_of(name)
    if digest and name == kept_name(digest):
        if survey.needs(digest):
            reason = "other files need this one as their base; use another name"
            raise FileExistsError(errno.EEXIST, reason, streams.name_of(file))
    # A mark is enough, since another machine may be writing the file that needs it.
    elif digest and (_mark(digest) in listing or survey.needs(digest)):
        with copies.reading(file) as held:
            if digests.own(held) == digest:  # or else another save has been quicker
                _keep(folder, digest, file, held)
        return True
    return any(map(_MARK_OR_KEPT.fullmatch, listing))


def _is_involved(folder: Folder, file: streams.FileLike) -> bool:
    """Whether it is marked as a base, or may be the last file to need one."""
    with copies.reading(file) as source:
        digest = digests.own(source)
        return bool((digest and folder.has(_mark(digest))) or digests.of_base(source))


@contextlib.contextmanager
def _unless_closed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _CLOSED:
            raise


def name_in(folder: Folder, digest: str, hint: str | None) -> str | None:
    """Where a reader would find this base without a search."""
    names = filter(None, (hint, kept_name(digest)))
    return next((name for name in names if _holds(folder, name, digest)), None)


def claim(
    folder: Folder, digest: str, hint: str | None, origin: streams.FileLike, held: streams.Source
) -> str:
    """Makes sure that a base is in the folder, and marked. Returns its name there.

    It was opened at `origin`, as `held`. If the folder lacks it, a link or a copy is made.
    """
    folder.wait_for_changes()  # they may have seen neither the mark nor the file that needs it
    if not folder.has(_mark(digest)):
        folder.write(_mark(digest), b"")
        folder.wait_for_changes()
    return name_in(folder, digest, hint) or _keep(folder, digest, origin, held)


def _keep(folder: Folder, digest: str, origin: streams.FileLike, held: streams.Source) -> str:
    """By now another file may lie at `origin`, or none."""
    name = kept_name(digest)
    if folder.is_link(name):
        folder.remove(name)
    if not folder.has(name):
        with contextlib.suppress(FileNotFoundError):
            copies.clone(origin, folder.at(name))
    if not _holds(folder, name, digest):
        copies.write(held, folder.at(name))
    return name


def _holds(folder: Folder, name: str, digest: str) -> bool:
    """A symlink does not count, since whoever deletes its target does not look in this folder."""
    with contextlib.suppress(FileNotFoundError):
        if folder.has(name) and not folder.is_link(name):  # opening a pipe would wait for ever
            with copies.reading(folder.at(name)) as source:
                return digests.own(source) == digest
    return False
