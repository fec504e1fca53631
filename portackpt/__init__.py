"""Exact, safe and fast PyTorch checkpoints in HDF5, stored by path.

A checkpoint holds a tree: a model, an optimizer, tensors and plain values,
usually in a dict. Each of them is stored under its path in that tree, such as
"model/head/weight".

- `save` and `save_async` write a tree.
- `restore` fills objects that you have built, which is how a run resumes.
- `load` makes new objects from the file alone.
- `CheckpointManager` saves a run to a folder and resumes from the latest step.
- `open`, `verify` and `convert` look into, check and convert a file.

Each name has its own help with an example, as in `help(portackpt.restore)`.

Examples:
    >>> import portackpt, torch
    >>> saved = {"model": torch.nn.Linear(4, 2), "step": 3}
    >>> portackpt.save(saved, "run.h5")
    >>> run = {"model": torch.nn.Linear(4, 2), "step": 0}
    >>> report = portackpt.restore(run, "run.h5")
    >>> run["step"]
    3
"""

from __future__ import annotations

import importlib

from ._errors import CorruptError as CorruptError
from ._errors import DeviceError as DeviceError
from ._errors import Error as Error
from ._errors import FormatError as FormatError
from ._errors import LimitError as LimitError
from ._errors import MismatchError as MismatchError
from ._errors import PortackptWarning as PortackptWarning
from ._errors import UnsupportedError as UnsupportedError
from ._errors import UntrustedError as UntrustedError

# Importing typing alone would take longer than the rest of this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api.background import save_async as save_async
    from ._api.clone import clone as clone
    from ._api.edits.kinds import Concat as Concat
    from ._api.edits.kinds import Resize as Resize
    from ._api.edits.kinds import Split as Split
    from ._api.edits.kinds import Transpose as Transpose
    from ._api.load import load as load
    from ._api.move import move as move
    from ._api.register import register as register
    from ._api.restore import restore as restore
    from ._api.save import save as save
    from ._api.writer import Writer as Writer
    from ._backends.rng import RNG as RNG
    from ._core import VERSION as __version__  # noqa: F401
    from ._report import Difference as Difference
    from ._report import RestoreReport as RestoreReport
    from ._tools.checkpoint import Checkpoint as Checkpoint
    from ._tools.checkpoint import Info as Info
    from ._tools.checkpoint import open as open
    from ._tools.checkpoint import verify as verify
    from ._tools.convert.api import convert as convert
    from ._tools.manager.api import CheckpointManager as CheckpointManager
    from ._tools.stats.api import Stats as Stats

# So that importing the package is quick, each is loaded on first use.
_HOMES = {
    "Checkpoint": "_tools.checkpoint",
    "CheckpointManager": "_tools.manager.api",
    "Concat": "_api.edits.kinds",
    "Difference": "_report",
    "Info": "_tools.checkpoint",
    "RNG": "_backends.rng",
    "Resize": "_api.edits.kinds",
    "RestoreReport": "_report",
    "Split": "_api.edits.kinds",
    "Stats": "_tools.stats.api",
    "Transpose": "_api.edits.kinds",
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

if not TYPE_CHECKING:
    __all__ = sorted(
        [*_HOMES, *(name for name in globals() if name.endswith(("Error", "Warning")))]
    )

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("._core", __name__).VERSION
        if name in ("distributed", "huggingface", "lightning", "testing"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f".{_HOMES[name]}", __name__)
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return __all__
