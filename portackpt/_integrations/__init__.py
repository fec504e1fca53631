"""portackpt inside other frameworks' own checkpointing."""

from .. import _backends  # noqa: F401  it tells the registry of torch
from .._engine import registry

if registry.lacking("torch"):
    _error = registry.not_installed("this portackpt integration", "torch")
    raise ModuleNotFoundError(str(_error), name="torch")
