"""The plug-in through which a strategy saves, loads and removes checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..._api.load import load
from ..._api.save import save
from ..._engine.placement import MapLocation
from ..._engine.trust import Trusted
from ..._storage import bases, streams
from . import packages
from .directories import Directories, folder_above


class CheckpointIO(*packages.each("plugins.CheckpointIO")):  # type: ignore[misc]
    """Pass one in `Trainer(plugins=[...])` or `Fabric(plugins=[...])`.

    `trusted` is that of `portackpt.load`, for objects among the hyperparameters or other state.
    `storage_options` go to the back end of every URL.
    """

    def __init__(
        self, *, trusted: Trusted = (), storage_options: streams.StorageOptions = None
    ) -> None:
        super().__init__()
        self._options = storage_options
        self._trusted = list(trusted) if isinstance(trusted, Iterator) else trusted
        self._directories = Directories(self._trusted, storage_options)

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`storage_options` holds keyword arguments for `portackpt.save`."""
        arguments = {"storage_options": self._options, **(storage_options or {})}
        folder_above(path, arguments["storage_options"])[0].create()
        save(checkpoint, path, **arguments)

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        map_location: MapLocation = "cpu",
        weights_only: bool | None = None,
    ) -> Any:
        """`weights_only` changes nothing: only `trusted` widens what a file may name."""
        return load(path, map_location, trusted=self._trusted, storage_options=self._options)

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        if not path:  # as `best_model_path` is at first; it must not mean the working directory
            return
        self._directories.remove_when_safe(path, self._remove)

    def _remove(self, path: str) -> None:
        bases.remove(*folder_above(path, self._options))  # a sharded checkpoint is a folder


def directories_of(plugin: Any) -> Directories | None:
    """None for a plug-in of another class."""
    return plugin._directories if isinstance(plugin, CheckpointIO) else None
