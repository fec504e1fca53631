"""The saved types that have a kind, with every backend loaded."""

from portackpt._backends.numpy import kinds as numpy_kinds  # noqa: F401
from portackpt._backends.torch import kinds as torch_kinds  # noqa: F401
from portackpt._engine import registry

TYPES = {kind.name for kind in registry.BY_NAME.values()} - {"tensor"}  # which has no `type`
