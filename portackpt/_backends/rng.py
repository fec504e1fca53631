"""The process's global random streams as one stateful object."""

from __future__ import annotations

import copy
import random
import sys
from typing import Any

from .._engine import registry
from .._errors import warn


def python_state(generator: Any) -> dict[str, Any]:
    version, words, gauss = generator.getstate()
    return {"version": version, "words": words, "gauss": gauss}


def set_python_state(generator: Any, state: dict[str, Any]) -> None:
    generator.setstate((state["version"], tuple(state["words"]), state["gauss"]))


def checked_numpy_state(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy uses these as array indices without looking at them."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a NumPy generator's position lies outside its state")
    return state


class RNG:
    """Put one in the tree to save and restore Python's, NumPy's, torch's and each device's stream.

    `load` never changes the streams: the RNG that it returns holds the saved state until `apply`.
    """

    def __init__(self) -> None:
        self._held: dict[str, Any] | None = None

    @classmethod
    def _holding(cls, state: dict[str, Any]) -> RNG:
        rng = cls()
        rng._held = state
        return rng

    def apply(self) -> None:
        """Set the streams to the state that was loaded. From then on this RNG follows them."""
        if self._held is not None:
            self.load_state_dict(self)

    def state_dict(self) -> dict[str, Any]:
        if self._held is not None:
            return copy.copy(self._held)
        import numpy as np  # `inspect` loads this module, and has no time for that

        state = {"python": python_state(random), "numpy": np.random.get_state(legacy=False)}
        if sys.modules.get("torch"):  # or else nothing has drawn from its streams, or seeded them
            from .torch import streams

            state.update(streams.global_state())
        return state

    def load_state_dict(self, state: dict[str, Any] | RNG) -> None:
        """It also takes the RNG that `load` returns."""
        import numpy as np

        if isinstance(state, RNG):  # a stream that was excluded from its file goes on as it is
            state = RNG().state_dict() | state.state_dict()
        set_python_state(random, state["python"])
        np.random.set_state(checked_numpy_state(state["numpy"]))
        if "torch" in state and registry.lacking("torch"):
            warn("torch's random streams were not restored, since it is not installed")
        elif "torch" in state:
            from .torch import streams

            streams.set_global_state(state)
        self._held = None

    def __repr__(self) -> str:
        return "RNG()" if self._held is None else "<RNG holding a saved state; apply() sets it>"
