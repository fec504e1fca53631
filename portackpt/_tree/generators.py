"""Random number generators. Their state is restored in place and never leaves the CPU."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._errors import warn
from .._rng import RNG, checked_numpy_state, python_state, set_python_state
from .fields import check_small
from .kind import Kind, Parts, Unstorable

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Generator(Kind):
    stateful = opaque = True

    def __init__(
        self,
        name: str,
        base: type,
        state: Callable[[Any], dict[str, Any]],
        load: Callable[[Any, Any], object],
        make: Callable[[Any], Any],
    ) -> None:
        self.name, self.base = name, base
        self._state, self._load, self._make = state, load, make

    def state(self, obj: Any) -> Any:
        return self._state(obj)

    def load_state(self, obj: Any, state: Any) -> None:
        check_small(state)
        self._load(obj, state)

    def split(self, obj: Any) -> Parts:
        return Parts(self._state(obj), {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        check_small(parts.items)
        made = self._make(parts.items)
        if not isinstance(made, RNG):  # loading one would change the process's own streams
            self._load(made, parts.items)
        return made


def _torch_state(generator: torch.Generator) -> dict[str, Any]:
    return {
        "device": str(generator.device),
        "seed": generator.initial_seed(),
        "state": generator.get_state(),
    }


def _make_torch(state: dict[str, Any]) -> torch.Generator:
    try:
        return torch.Generator(state["device"])
    except RuntimeError:
        return torch.Generator()


def _load_torch(generator: torch.Generator, state: dict[str, Any]) -> None:
    if state["device"].partition(":")[0] == generator.device.type:
        generator.set_state(state["state"])
        return
    warn(
        f"a generator that was saved on {state['device']} cannot go on with its stream on "
        f"{generator.device}; it starts again from its seed"
    )
    generator.manual_seed(state["seed"])


def _bits(state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise Unstorable(f"a generator on {state['bit_generator']}, which is not NumPy's own")
    return getattr(np.random, state["bit_generator"])()


KINDS: list[Kind] = [
    Generator("rng", RNG, RNG.state_dict, RNG.load_state_dict, RNG._holding),
    Generator("torch_generator", torch.Generator, _torch_state, _load_torch, _make_torch),
    Generator(
        "python_generator", random.Random, python_state, set_python_state, lambda _: random.Random()
    ),
    Generator(
        "numpy_generator",
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(
            generator.bit_generator, "state", checked_numpy_state(state)
        ),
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
