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
    """A Lightning plug-in that saves and loads checkpoints with portackpt.

    Pass it in the `plugins` of a `Trainer` or a `Fabric`. It stores Lightning's
    usual checkpoint dict, and also resumes from files in torch's format. Add
    the callback `ExactResume` to make a resumed run exact.

    Args:
        trusted: The classes and functions that objects among the
            hyperparameters or other state may use, as in `portackpt.load`.
        storage_options: Options for a URL's back end, such as credentials.

    Raises:
        UntrustedError: A checkpoint that is being loaded needs a class or
            function that is not in `trusted`. The other errors of
            `portackpt.save` and `portackpt.load` apply too.

    Examples:
        >>> import lightning.pytorch as pl, portackpt
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from portackpt.lightning import CheckpointIO
        >>> trainer = pl.Trainer(
        ...     plugins=[CheckpointIO()],
        ...     max_epochs=1,
        ...     devices=1,
        ...     enable_model_summary=False,
        ...     enable_progress_bar=False,
        ... )
        >>> trainer.fit(BoringModel())
        >>> trainer.save_checkpoint("run.ckpt")
        >>> portackpt.load("run.ckpt", select="global_step")
        {'global_step': 64}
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
