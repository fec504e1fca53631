"""The process's global random streams as one stateful object."""

from __future__ import annotations

import copy
import random
from typing import Any

import numpy as np
import torch

from ._errors import warn

_ACCELERATORS = ("cuda", "xpu", "mps")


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


def _devices(*, in_use: bool) -> dict[str, Any]:
    """torch's module for each accelerator here, by device name."""
    devices = {}
    for kind in _ACCELERATORS:
        module = getattr(torch, kind)
        # Asking an idle accelerator for its stream would start it, and take its memory.
        if in_use and not getattr(module, "is_initialized", lambda: True)():
            continue
        devices.update({f"{kind}:{index}": module for index in range(module.device_count())})
    return devices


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
            self.load_state_dict(self._held)

    def state_dict(self) -> dict[str, Any]:
        if self._held is not None:
            return copy.copy(self._held)
        return {
            "python": python_state(random),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "devices": {
                name: module.get_rng_state(name) for name, module in _devices(in_use=True).items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_python_state(random, state["python"])
        np.random.set_state(checked_numpy_state(state["numpy"]))
        torch.set_rng_state(state["torch"].cpu())
        here = _devices(in_use=False) if state["devices"] else {}
        for name, stream in state["devices"].items():
            if name in here:
                here[name].set_rng_state(stream.cpu(), name)
        if absent := [name for name in state["devices"] if name not in here]:
            warn(
                f"the random streams of {', '.join(absent)} were not restored: no such device here"
            )
        self._held = None

    def __repr__(self) -> str:
        return "RNG()" if self._held is None else "<RNG holding a saved state; apply() sets it>"
