"""Enters JAX's kinds."""

from __future__ import annotations

import jax

from ..._engine import registry
from ..._engine.kind import Kind
from ..python.callables import CALLABLE
from .arrays import ARRAYS
from .pytrees import PYTREE

_FUNCTIONS = (jax.custom_jvp, jax.custom_vjp, jax.numpy.ufunc, type(jax.jit(abs)))


def choose(cls: type, kind: Kind) -> Kind:
    """Containers and objects with a state dict keep their kinds, registered with JAX or not."""
    if kind.name != "object":
        return kind
    if issubclass(cls, (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer)):
        return ARRAYS
    if issubclass(cls, _FUNCTIONS):
        return CALLABLE
    return PYTREE if jax.tree_util.is_tree_node(cls) else kind


registry.add([ARRAYS, PYTREE])
