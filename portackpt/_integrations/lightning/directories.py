"""The checkpoints that all ranks save together.

Each is Lightning's usual dict, with sharded tensors in it, so one process can also `load` it.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import threading
from collections import UserDict
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from ..._api.background import save_async
from ..._api.collective import ranks_for
from ..._api.load import load_entry
from ..._api.restore import restore
from ..._api.save import save
from ..._engine.trust import Trusted
from ..._errors import MismatchError
from ..._file import names
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.sharded.directory import INDEX
from ..._formats import open_file
from ..._printable import listed
from ..._storage import streams
from ..._storage.folders import Folder, folder_at
from ..._storage.ranks import Ranks

# What `ModelParallelStrategy` writes without the plug-in. The first marks a folder as its own.
_STOCK_FILES = ("meta.pt", ".metadata", "*.distcp")
_LIST = "optimizer_states"  # where a `Trainer` keeps them; Fabric has a key for each


def is_stock(path: Any) -> bool:
    return isinstance(path, (str, os.PathLike)) and os.path.isfile(Path(path, _STOCK_FILES[0]))


def _remove_stock_files(path: str) -> None:
    for file in [file for pattern in _STOCK_FILES for file in Path(path).glob(pattern)]:
        file.unlink()


def folder_above(path: str | os.PathLike[str], options: Any) -> tuple[Folder, str]:
    """With the name in it. Unlike os.path.split, this keeps the slashes of "memory://name"."""
    name = os.path.basename(path)
    folder = os.fspath(path).removesuffix(name) or "."
    return folder_at(streams.with_options(folder, options)), name


def _is_divided(file: File, path: str) -> bool:
    """Whether each rank saved its `own_part` of an optimizer there."""
    last = file.ranks[-1].at(path) if file.ranks else None
    return last is not None and list(last.children or ()) == ["state"]


class Unread(UserDict[Any, Any]):
    """One parameter's optimizer state. It is read when it is first used, so by one rank only."""

    def __init__(self, read: Callable[[], dict[Any, Any]]) -> None:
        self._read = read

    @functools.cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._read()


class Directories:
    def __init__(self, trusted: Trusted, options: streams.StorageOptions) -> None:
        self._trusted, self._options = trusted, options
        self._saving: Any = None  # the latest save in the background
        self._removals: dict[str, threading.Thread] = {}

    def has(self, path: Any) -> bool:
        if isinstance(path, (str, os.PathLike)):
            with contextlib.suppress(PermissionError):  # a bucket may allow reading only one file
                return folder_at(streams.with_options(path, self._options)).has(INDEX)
        return False

    def save(
        self, tree: Any, path: Any, given: Mapping[str, Any] | None, *, in_background: bool
    ) -> None:
        arguments = {"storage_options": self._options, **(given or {}), "collective": True}
        if removal := self._removals.pop(os.fspath(path), None):  # the name is used again
            removal.join()
        folder_above(path, arguments["storage_options"])[0].create()
        if in_background:
            self._saving = save_async(tree, path, **arguments)
        else:
            save(tree, path, **arguments)
        if ranks_for(True, None).rank == 0 and is_stock(path):
            self.remove_when_safe(path, _remove_stock_files)

    def remove_when_safe(self, path: Any, remove: Callable[[str], None]) -> None:
        """An old checkpoint goes only once the save that takes its place is durable."""
        path, saving = os.fspath(path), self._saving
        if saving is None:
            remove(path)
            return
        earlier = self._removals.get(path)

        def wait_and_remove() -> None:
            saving.wait()
            if earlier:
                earlier.join()
            if saving.failure is None:
                remove(path)

        self._removals[path] = threading.Thread(target=wait_and_remove)
        self._removals[path].start()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        while self._removals:
            self._removals.popitem()[1].join()
        if saving is not None:
            saving.result()

    def read(self, path: Any, unread: Container[Any] = ()) -> dict[Any, Any]:
        """The top-level items that this rank saved, or rank 0's on another number of ranks.

        Those whose keys are in `unread` are None.
        """
        ranks = ranks_for(True, None)
        with ranks.call("load", streams.name_of(path)):
            file = open_file(streams.with_options(path, self._options))  # `Unread` keeps it open
            united = Entry.top(file)
            if len(file.ranks) == ranks.count:
                file.root = file.ranks[ranks.rank]
            found = [(names.key_of(name), name, each) for name, each in Entry.top(file).links()]
            return {
                key: None if key in unread else self._value(entry, united.link(name))
                for key, name, entry in found
            }

    def _value(self, own: Entry, united: Any) -> Any:
        """An optimizer that was divided among the ranks may be divided differently now."""
        if own.path == _LIST:
            return [self._value(each, united.link(name)) for name, each in own.links()]
        if not (_is_divided(own.file, own.path) and united.link("param_groups")):
            return self._load(own)
        state = {
            names.key_of(name): Unread(functools.partial(self._load, each))
            for name, each in united.link("state").links()
        }
        return {"state": state, "param_groups": self._load(united.link("param_groups"))}

    def _load(self, entry: Entry) -> Any:
        return load_entry(entry, "cpu", self._trusted, rebuild=True)

    def restore(self, path: Any, modules: Any, optimizers: dict[Any, Any], strict: bool) -> None:
        """As in torch, `strict=False` excuses only the weights that one side lacks."""
        path, ranks = streams.with_options(path, self._options), ranks_for(True, None)
        keys = [names.name_of(key) or "" for key in optimizers]
        places = [*keys, *(f"{_LIST}/{n}" for n in range(len(optimizers.get(_LIST, ()))))]
        target = {**modules, **optimizers} if optimizers else modules
        fill = functools.partial(restore, f=path, trusted=self._trusted, collective=ranks)
        with ranks.call("restore", streams.name_of(path)):
            with open_file(path) as file:
                is_divided = any(_is_divided(file, each) for each in places)
            if strict and not is_divided:
                fill(target)
                return
            if mismatched := fill(modules, strict=strict).mismatched:
                raise MismatchError(
                    f"{listed(mismatched, 5)} cannot take the saved values",
                    "build the module with the saved shapes",
                )
            if optimizers:  # a rank that restores as if it were alone sees the parts of all
                select = list(map(glob.escape, keys))
                fill(target, select=select, collective=Ranks() if is_divided else ranks)
