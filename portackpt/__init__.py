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
    from ._api.background import save_async
    from ._api.clone import clone
    from ._api.load import load
    from ._api.move import move
    from ._api.register import register
    from ._api.restore import restore
    from ._api.save import save
    from ._api.writer import Writer
    from ._backends.rng import RNG
    from ._core import VERSION as __version__  # noqa: F401
    from ._report import Difference, RestoreReport
    from ._tools.checkpoint import Checkpoint, Info, open, verify
    from ._tools.convert.api import convert
    from ._tools.manager.api import CheckpointManager
    from ._tools.stats.api import Stats

# So that importing the package is quick, each is loaded on first use.
_HOMES = {
    "Checkpoint": "_tools.checkpoint",
    "CheckpointManager": "_tools.manager.api",
    "Difference": "_report",
    "Info": "_tools.checkpoint",
    "RNG": "_backends.rng",
    "RestoreReport": "_report",
    "Stats": "_tools.stats.api",
    "Writer": "_api.writer",
    "clone": "_api.clone",
    "convert": "_tools.convert.api",
    "load": "_api.load",
    "move": "_api.move",
    "open": "_tools.checkpoint",
    "register": "_api.register",
    "restore": "_api.restore",
    "save": "_api.save",
    "save_async": "_api.background",
    "verify": "_tools.checkpoint",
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
    "Stats",
    "UnsupportedError",
    "UntrustedError",
    "Writer",
    "clone",
    "convert",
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
        if name in ("distributed", "huggingface", "lightning", "testing"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f".{_HOMES[name]}", __name__), name
        )
        return value

    def __dir__() -> list[str]:
        return __all__
