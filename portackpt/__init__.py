"""Exact, safe and fast PyTorch checkpoints in HDF5, stored by path."""

from __future__ import annotations

import importlib

from ._errors import (
    CorruptError,
    DeviceError,
    Error,
    FormatError,
    LimitError,
    MismatchError,
    PortackptWarning,
    UnsupportedError,
    UntrustedError,
)

# Importing typing alone would take longer than the rest of this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._checkpoint import Checkpoint, Info, open, verify
    from ._clone import clone
    from ._core import VERSION as __version__  # noqa: F401
    from ._load.api import load
    from ._manager.api import CheckpointManager
    from ._move import move
    from ._restore.api import restore
    from ._restore.report import Difference, RestoreReport
    from ._rng import RNG
    from ._save.api import save
    from ._save.background import save_async
    from ._save.writer import Writer
    from ._tree.registry import register

# Most of these import torch, so each is loaded on first use.
_HOMES = {
    "Checkpoint": "_checkpoint",
    "CheckpointManager": "_manager.api",
    "Difference": "_restore.report",
    "Info": "_checkpoint",
    "RNG": "_rng",
    "RestoreReport": "_restore.report",
    "Writer": "_save.writer",
    "clone": "_clone",
    "load": "_load.api",
    "move": "_move",
    "open": "_checkpoint",
    "register": "_tree.registry",
    "restore": "_restore.api",
    "save": "_save.api",
    "save_async": "_save.background",
    "verify": "_checkpoint",
}

__all__ = [
    "RNG",
    "Checkpoint",
    "CheckpointManager",
    "CorruptError",
    "DeviceError",
    "Difference",
    "Error",
    "FormatError",
    "Info",
    "LimitError",
    "MismatchError",
    "PortackptWarning",
    "RestoreReport",
    "UnsupportedError",
    "UntrustedError",
    "Writer",
    "clone",
    "load",
    "move",
    "open",
    "register",
    "restore",
    "save",
    "save_async",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("._core", __name__).VERSION
        if name in ("distributed", "lightning"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f".{_HOMES[name]}", __name__), name
        )
        return value

    def __dir__() -> list[str]:
        return __all__
