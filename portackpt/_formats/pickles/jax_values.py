"""JAX's arrays, each of which is pickled as the parts of a NumPy array."""

from __future__ import annotations

import numpy as np

from ..._core import DTYPES
from ..described import Tensor
from .resolver import NotKnown, Resolver, handles
from .torch_values import in_memory
from .unpickler import Call


@handles(
    "jax._src.array._reconstruct_array",
    "jax._src.device_array.reconstruct_device_array",  # before JAX 0.4
)
def _array(resolver: Resolver, call: Call) -> Tensor:
    function, args, state, abstract = call.args
    values = Call(function, args)
    values.state = state
    array = resolver.of(values, np.ndarray)
    if array.dtype.name not in DTYPES:
        raise NotKnown
    tensor = in_memory(array, array.dtype.name)
    is_weak = resolver.of(abstract, dict).get("weak_type") is True
    tensor.family = {"family": "jax", **({"weak_type": 1} if is_weak else {})}
    return tensor
