"""What a kind finds when it compares the target with the file, as data for `Planner.report`.

Each entry of the file has to be accounted for: a step of the plan reads it, or a finding names it.
The ledger makes a mismatch of any that is left.
"""

from __future__ import annotations

import glob
import re
from typing import Any, NamedTuple, TypeAlias

from .._errors import warn
from .._file import paths
from .._file.descriptions import with_article
from .._file.entry import Entry
from .._file.node import Node
from .._report import Difference
from . import registry
from .leaf import Leaf
from .site import Site

NOTHING = "nothing"
TAKE_SHAPE = "pass attributes=True to take what was saved"


class Restored(NamedTuple):
    """The report lists `path` as restored from the file's path `source`."""

    path: str | None  # None if `source` is paired, but holds nothing that the report would list
    source: str


class Matched(NamedTuple):
    """The target has a place for this entry. Its arrays still have to be read by some step."""

    entry: Entry | None


class Kept(NamedTuple):
    """The target keeps its own in place of this entry, and nothing is lost or left unnamed."""

    entry: Entry | None
    path: str | None = None  # if it was reported as `Restored` too early


class Skipped(NamedTuple):
    """The report lists this entry as one that the target does not need."""

    entry: Entry


class Missing(NamedTuple):
    """The file has nothing for `path`. That is no mismatch if `obj` is restored through a tie."""

    path: str
    above: Entry | None = None  # the nearest that the file has; outside `select` nothing is missing
    obj: Any = None


class Unexpected(NamedTuple):
    """The target has nothing for the file's `path`."""

    path: str
    entry: Entry | None = None


class Mismatch(NamedTuple):
    """Both have `path`, in forms that do not fit. `saved` and `current` describe them."""

    path: str
    saved: str
    current: str
    remedy: str = ""  # one that keeps the saved state
    entry: Entry | None = None
    array: Any = None  # the target's, if what depends on it is to be left alone too


class Lost(NamedTuple):
    """Saved state that has no place in the target, or that may not be meant for it."""

    path: str
    saved: object
    current: object
    remedy: str
    entry: Entry | None = None


class MaybeLost(NamedTuple):
    """An attribute that is not restored here. It is `Lost` if it has state that no step reads."""

    site: Site
    remedy: str
    array: Any = None  # as in `Mismatch`


class Refusal(NamedTuple):
    """Any other reason to restore nothing. By default, `strict=False` does not get past it."""

    problem: str
    remedy: str = ""
    entry: Entry | None = None
    only_if_strict: bool = False
    only_if_read: tuple[Node, ...] = ()  # it holds only if the finished plan reads all of these


class Advice(NamedTuple):
    """A remedy for the latest mismatch, if that lies under `path`; or else for the whole error."""

    remedy: str
    path: str | None = None


_Trouble: TypeAlias = Missing | Unexpected | Mismatch | Lost | MaybeLost | Refusal | Advice
Finding: TypeAlias = Restored | Matched | Kept | Skipped | Difference | _Trouble


def describe(obj: Any) -> str:
    if isinstance(kind := registry.kind_of(obj), Leaf):
        return kind.describe(obj)
    return "None" if obj is None else with_article(type(obj).__name__)


def globs(found: list[str]) -> list[str]:
    """For `exclude`. Many layers differ alike, so a long list has a star for each number."""
    exact = list(map(glob.escape, found))
    starred = (re.sub(r"(?<=/)\d+(?=/)", "*", path) for path in exact)
    return list(dict.fromkeys(starred)) if exact[5:] else exact


def mismatch(site: Site, saved: str, current: str | None = None, remedy: str = "") -> Mismatch:
    return Mismatch(site.path, saved, current or describe(site.obj), remedy, site.entry)


def tied(one: str, other: str) -> Refusal:
    return Refusal(
        f"{one} and {other} are tied in the target but differ in the file",
        "untie them, or restore only one with `select`",
    )


def reordered(path: str, remedy: str) -> Refusal:
    return Refusal(
        f"the state of {paths.shown(path)} is matched to parameters only by position, but the "
        "model now has its parameters in another order",
        f"{remedy}; or skip this state with exclude={globs([path])!r}",
    )


def warn_of_positions(file: str, path: str, remedy: str = "") -> None:
    remedy = (
        remedy
        or "save the optimizer itself beside its model, so that the parameters are matched by path"
    )
    warn(
        f"{file}: the state of {paths.shown(path)} is matched by position, so the parameters must "
        f"be in the order in which they were saved; {remedy}"
    )
