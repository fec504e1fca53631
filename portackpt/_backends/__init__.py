"""Each library's objects, as kinds and leaves of the engine. Importing this enters them."""

from __future__ import annotations

import functools
import importlib.util
import os
import runpy
import sys

from .._engine import registry
from . import allowed, python

__all__ = ["allowed", "python"]

_TORCH_TYPES = """
    sparse quantized uninitialized tensor_object size device torch_constant torch_generator
    hooks hook_id hook_handle load_hook weight_norm_hook optimizer_wrapper tensor_subclass
"""
_NUMPY_TYPES = "ndarray numpy_scalar numpy_dtype numpy_other numpy_generator numpy_random_state"
_OMEGACONF_TYPES = "dict_config list_config tuple_config config_class"
_PANDAS_TYPES = "data_frame series pandas_index pandas_scalar"

registry.add_backend("numpy", f"{__name__}.numpy.kinds", _NUMPY_TYPES.split())
# Loading plain tensors needs nothing of modules and optimizers, which take as long to import.
registry.add_backend("torch", f"{__name__}.torch.tensors", ["tensor"])
registry.add_backend("torch", f"{__name__}.torch.kinds", _TORCH_TYPES.split())
registry.add_backend("jax", f"{__name__}.jax.kinds", ["jax", "pytree"])
registry.add_backend("omegaconf", f"{__name__}.omegaconf.kinds", _OMEGACONF_TYPES.split())
registry.add_backend("pandas", f"{__name__}.pandas", _PANDAS_TYPES.split())
registry.add_backend("transformers", f"{__name__}.transformers")
registry.add_backend("accelerate", f"{__name__}.torch.kinds")  # its loader has no base of torch's
registry.add_backend("torchdata", f"{__name__}.torchdata")


def _torch_version() -> dict[str, str]:
    if registry.lacking("torch"):
        return {}
    loaded = getattr(sys.modules.get("torch"), "__version__", None)
    return {"torch_version": str(loaded or _installed_torch_version())}


@functools.cache
def _installed_torch_version() -> str:
    """Importing torch takes seconds, and a file should not depend on whether that has happened."""
    spec = importlib.util.find_spec("torch")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else ""
    return str(runpy.run_path(os.path.join(folder, "version.py"))["__version__"])


registry.VERSIONS.append(_torch_version)
