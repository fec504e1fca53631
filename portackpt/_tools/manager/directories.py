"""Steps that are directories of shards. One is a checkpoint exactly while it has its index."""

from __future__ import annotations

import contextlib

from ... import _core
from ..._file.sharded.directory import INDEX
from ..._storage import copies
from ..._storage.folders import Folder, Listed, LocalFolder
from . import names


def list_folder(folder: Folder) -> tuple[dict[str, Listed], dict[str, bool]]:
    """Its files and the directories that have a step's name; and those that a kill left unfinished.

    A directory has the version of its index. An unfinished one is marked unless it is empty.
    """
    listing, unfinished = {}, dict[str, bool]()
    for name, listed in folder.files(with_folders=True).items():
        if not listed.is_directory:
            listing[name] = listed
        elif names.step_of(name) is not None or names.of_aside(name) or names.of_incoming(name):
            with contextlib.suppress(FileNotFoundError):  # it is being moved or deleted
                below = folder.below(name)
                if index := below.look_at(INDEX):
                    listing[name] = listed._replace(version=index.version)
                elif all(map(_is_leftover, inside := below.files(with_folders=True))):
                    unfinished.update({} if listed.is_link else {name: bool(inside)})
                else:  # it is somebody else's, and restoring it says so
                    listing[name] = listed
    return listing, unfinished


def _is_leftover(name: str) -> bool:
    return _core.is_shard_name(name) or name.endswith(".tmp")


def remove(folder: Folder, name: str) -> None:
    folder.below(name).remove(INDEX)
    folder.remove_tree(name)


def move(folder: Folder, name: str, free_name: str) -> None:
    """On a URL, a kill may leave it under both names, or a part of it that has no index."""
    folder.remove_tree(free_name)
    if isinstance(folder, LocalFolder):
        folder.move(name, free_name)
        return
    old, new = folder.below(name), folder.below(free_name)
    new.create()
    for each in sorted(old.files(), key=INDEX.__eq__):
        copies.copy(old.at(each), new.at(each))
    remove(folder, name)
