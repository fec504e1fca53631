import dataclasses

import jax
from spec.vector_libraries import jax_arrays

from . import samples

SURVIVES_A_FORK = False
IMPORTS = ["flax", "jaxlib", "ml_dtypes"]
TEXTS = ["jax", "pytree", "threefry2x32", "rbg", "unsafe_rbg", "int4", "float6_e2m3fn"]


@dataclasses.dataclass(frozen=True)
class State:
    params: dict
    moments: tuple
    power: int


jax.tree_util.register_dataclass(State, ["params", "moments"], ["power"])
samples.TRUSTED.append(State)


def state():
    weight = jax.numpy.ones(2)
    return [State({"a": weight, "b": weight}, (jax.numpy.zeros((1, 2)), 3), 2)]


def check(obj):
    return isinstance(obj, jax.Array)


SAMPLES = [jax_arrays, state]
