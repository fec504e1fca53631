"""Enters NumPy's kinds."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._engine import registry
from ..._engine.kind import Kind, Unstorable
from ..python.generators import Generator
from ..rng import checked_numpy_state
from .arrays import ARRAYS, SCALAR
from .structs import DTYPE, OTHER

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _bits(state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise Unstorable(
            f"a generator that uses {state['bit_generator']}, which is not one of NumPy's bit "
            "generators"
        )
    return getattr(np.random, state["bit_generator"])()


def _choose(cls: type, kind: Kind) -> Kind:
    if kind.name in ("object", "scalar_subclass") and issubclass(cls, (np.generic, np.dtype)):
        return SCALAR if issubclass(cls, np.generic) else DTYPE
    return kind


_GENERATORS = [
    Generator(
        "numpy_generator",
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda rng, state: setattr(rng.bit_generator, "state", checked_numpy_state(state)),
        lambda state: np.random.Generator(_bits(state)),
    ),
    Generator(
        "numpy_random_state",
        np.random.RandomState,
        lambda generator: generator.get_state(legacy=False),
        lambda generator, state: generator.set_state(checked_numpy_state(state)),
        lambda state: np.random.RandomState(_bits(state)),
    ),
]

registry.add([ARRAYS, SCALAR, DTYPE, OTHER, *_GENERATORS], _choose)
