"""portackpt as the checkpoint format of a Lightning `Trainer`."""

from ._lightning.callback import ExactResume
from ._lightning.loading import load_from_checkpoint
from ._lightning.plugin import CheckpointIO

__all__ = ["CheckpointIO", "ExactResume", "load_from_checkpoint"]
