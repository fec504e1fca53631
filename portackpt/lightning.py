"""portackpt as the checkpoint format of a Lightning `Trainer`."""

from ._integrations.lightning import fabric as _fabric  # noqa: F401
from ._integrations.lightning import strategies as _strategies  # noqa: F401
from ._integrations.lightning.callback import ExactResume
from ._integrations.lightning.loading import load_from_checkpoint
from ._integrations.lightning.plugin import CheckpointIO

__all__ = ["CheckpointIO", "ExactResume", "load_from_checkpoint"]
