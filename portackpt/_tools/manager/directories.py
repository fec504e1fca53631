"""Steps that are directories of shards. One is a checkpoint exactly while it has its index."""

from __future__ import annotations

from typing import NamedTuple

from ... import _core
from ..._file.sharded.directory import INDEX, is_leftover
from ..._storage.folders import Folder, Listed
from . import names


class Contents(NamedTuple):
    # The files, and the directories that have a step's name. Those have the version of their index.
    listing: dict[str, Listed]
    inside: dict[str, dict[str, object]]  # the version of each file in those directories
    unfinished: dict[str, Listed]  # what a save or a deletion has left, or is still working on


def list_folder(folder: Folder) -> Contents:
    """A saver may commit one step and delete another between two looks, which would miss both."""
    last, found = None, _look(folder)
    while found.unfinished and found.listing.keys() != last:
        last, found = found.listing.keys(), _look(folder)
    return found


def _look(folder: Folder) -> Contents:
    present = folder.files(with_folders=True)
    found = Contents({n: each for n, each in present.items() if not each.is_directory}, {}, {})
    steps = [name for name in present if name not in found.listing and _names_a_step(name)]
    for name, inside in folder.files_below(steps).items():
        if index := inside.get(INDEX):
            found.listing[name] = present[name]._replace(version=index.version)
            found.inside[name] = {each: listed.version for each, listed in inside.items()}
        elif any(map(_core.is_shard_name, inside)) or all(map(is_leftover, inside)):
            found.unfinished[name] = present[name]
        else:  # it is in another format, or holds no checkpoint, and restoring it says so
            found.listing[name] = present[name]
    return found


def _names_a_step(name: str) -> bool:
    return names.step_of(name) is not None or bool(names.of_aside(name) or names.of_incoming(name))
