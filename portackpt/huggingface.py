"""portackpt as the checkpoint format of a Hugging Face `Trainer`."""

from ._integrations.huggingface.hooks import TrainerMixin

__all__ = ["TrainerMixin"]
