"""The plug-in through which a strategy saves, loads and removes checkpoints."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..._api.load import load
from ..._api.save import save
from ..._engine.placement import MapLocation
from ..._engine.trust import Trusted
from ..._errors import UnsupportedError
from ..._storage import bases, streams
from ..._storage.folders import Folder, folder_at
from . import packages

# The argument with which a strategy writes shards by itself. It keeps that in a private attribute.
_SHARDING = {
    "FSDPStrategy": ("state_dict_type", "sharded"),
    "ModelParallelStrategy": ("save_distributed_checkpoint", True),
}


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

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`storage_options` holds keyword arguments for `portackpt.save`."""
        arguments = {"storage_options": self._options, **(storage_options or {})}
        _split(path, arguments["storage_options"])[0].create()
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
        bases.remove(*_split(path, self._options))  # a sharded checkpoint is a folder


def _split(path: str | os.PathLike[str], options: Any) -> tuple[Folder, str]:
    """Unlike os.path.split, this keeps the slashes of "memory://name"."""
    name = os.path.basename(path)
    folder = os.fspath(path).removesuffix(name) or "."
    return folder_at(streams.with_options(folder, options)), name


def _refusing(cls: Any, argument: str, value: object) -> Any:
    """The `connect` of a strategy that would save through the plug-in, and then load with torch.

    Lightning tells a plug-in nothing before the first save, and nothing of the strategy even then.
    So the check is put in front of `connect`, with which each run begins. It does nothing to a
    strategy that has another plug-in.
    """
    connect = cls.connect

    @functools.wraps(connect)
    def checked(strategy: Any, model: Any) -> Any:
        plugin = strategy.checkpoint_io
        while hasattr(plugin, "checkpoint_io"):  # such as AsyncCheckpointIO
            plugin = plugin.checkpoint_io
        loads_with_torch = type(strategy).load_checkpoint is cls.load_checkpoint
        is_sharded = getattr(strategy, f"_{argument}", None) == value
        if isinstance(plugin, CheckpointIO) and loads_with_torch and not is_sharded:
            raise UnsupportedError(
                f"{cls.__name__} loads with torch whatever the plug-in, so it could not resume "
                "from what portackpt's CheckpointIO saves",
                f"leave the plug-in out, or pass {argument}={value!r} to the strategy",
            )
        return connect(strategy, model)

    return checked


for _name, _sharding in _SHARDING.items():
    for _strategy in packages.each(f"strategies.{_name}"):
        _strategy.connect = _refusing(_strategy, *_sharding)
