"""Where a base lies. A name from a file is never parsed as a path or a URL."""

from __future__ import annotations

import os
import posixpath
import urllib.parse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._storage import streams

if TYPE_CHECKING:
    from .._storage.remote import Remote


def beside(f: streams.FileLike, name: str) -> list[streams.FileLike]:
    """A symlink has two neighbourhoods, and a file object has none."""
    place = streams.locate(f)
    if not isinstance(place, bytes):
        return [] if place is None else [_on(place, posixpath.dirname(_path(place)), name)]
    path = os.fsdecode(place)
    both = [path, os.path.realpath(path)] if os.path.islink(path) else [path]
    return [os.path.join(os.path.dirname(each) or os.curdir, name) for each in both]


def inside(folder: streams.FileLike, name: str) -> streams.FileLike:
    place = streams.locate(folder)
    assert place is not None
    if isinstance(place, bytes):
        return os.path.join(os.fsdecode(place), name)
    return _on(place, _path(place), name)


def bare_name(f: streams.FileLike) -> str:
    """A symlink such as latest.h5 will soon lead elsewhere, so its target's name is better."""
    place = streams.locate(f)
    if place is None:
        return os.path.basename(streams.name_of(f))
    if not isinstance(place, bytes):
        name = posixpath.basename(_path(place))
        return urllib.parse.unquote(name) if place.is_http else name
    folder, name = os.path.split(os.fsdecode(place))
    real_folder, real_name = os.path.split(os.path.realpath(os.fsdecode(place)))
    return real_name if real_folder == os.path.realpath(folder) else name


def is_stream(f: streams.FileLike) -> bool:
    """Whether it is a pipe or a device, whose bytes end up in no folder that we know."""
    place = streams.locate(f)
    return isinstance(place, bytes) and os.path.exists(place) and not os.path.isfile(place)


def is_same(one: streams.FileLike, other: streams.FileLike) -> bool:
    """Whether these are one file, be they paths, URLs behind a cache or file objects."""
    return _identity(one) == _identity(other)


def _identity(f: Any) -> object:
    place = streams.locate(f)
    if place is not None and not isinstance(place, bytes):
        return type(getattr(place.system, "fs", place.system)), place.path
    try:
        status = os.stat(f.fileno() if place is None else place)
    except (AttributeError, OSError):
        return (type(f.fs), f.path) if hasattr(f, "fs") and hasattr(f, "path") else id(f)
    return status.st_dev, status.st_ino


def _path(place: Remote) -> str:
    return place.path.partition("?")[0]


def _on(place: Remote, folder: str, name: str) -> streams.FileLike:
    if place.is_http:  # the query may hold a token for the whole folder
        name = urllib.parse.quote(name) + place.path.removeprefix(_path(place))
    opened: streams.FileLike = replace(place, path=posixpath.join(folder, name)).unopened()
    return opened
