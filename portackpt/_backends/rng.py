"""The process's global random streams as one stateful object."""

from __future__ import annotations

import copy
import importlib
import random
import sys
from typing import Any

from .._engine import registry
from .._errors import warn
from .reseeding import Reseeding, note_place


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


def _host_states() -> dict[str, Any]:
    """Nothing has seeded NumPy's stream, or drawn from it, until its module is imported."""
    states = {"python": python_state(random)}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    return states


def note_global_places() -> bytes:
    """The earliest marks of Python's and NumPy's streams in this process."""
    return b"".join(note_place(f".{name}", state) for name, state in _host_states().items())


def set_global_streams(state: dict[str, Any], reseeding: Reseeding | None) -> None:
    import numpy as np

    host = {"python": state["python"], "numpy": checked_numpy_state(state["numpy"])}
    if reseeding:
        own = RNG().state_dict()
        host = {name: reseeding.state(name, own[name], saved) for name, saved in host.items()}
    set_python_state(random, host["python"])
    np.random.set_state(host["numpy"])
    if "torch" in state and registry.lacking("torch"):
        warn("torch's random streams were not restored, since it is not installed")
    elif "torch" in state:
        from .torch import rng

        rng.set_global_state(state, reseeding)


class RNG:
    """Put one in the tree to save and restore Python's, NumPy's, torch's and each device's stream.

    `load` never changes the streams: the RNG that it returns holds the saved state until `apply`.

    Where one rank saves and all restore, each stream that the ranks seeded alike goes on exactly.
    One that they seeded differently goes on exactly on the rank that saved it, and each other rank
    gets a stream of its own, which depends only on the file and the rank. So seed before you
    restore, as in the first run.
    """

    def __init__(self) -> None:
        self._held: dict[str, Any] | None = None
        self._origin: dict[str, Any] = {}  # which rank saved what is held
        note_global_places()

    @classmethod
    def _holding(cls, state: dict[str, Any], origin: dict[str, Any]) -> RNG:
        rng = cls()
        rng._held, rng._origin = state, origin
        return rng

    def apply(self) -> None:
        """Set the streams to the state that was loaded. From then on this RNG follows them."""
        if self._held is not None:
            self.load_state_dict(self)

    def state_dict(self) -> dict[str, Any]:
        if self._held is not None:
            return copy.copy(self._held)
        importlib.import_module("numpy.random")  # not above, since `inspect` has no time for that
        state = _host_states()
        if sys.modules.get("torch"):  # or else nothing has drawn from its streams, or seeded them
            from .torch import rng

            state.update(rng.global_state())
        return state

    def load_state_dict(self, state: dict[str, Any] | RNG) -> None:
        """Set the streams to exactly this dict, on any rank. It also takes what `load` returns."""
        reseeding = None
        if isinstance(state, RNG):  # a stream that was excluded from its file goes on as it is
            reseeding = Reseeding.needed_for(saved := state.state_dict(), state._origin)
            state = RNG().state_dict() | saved
        set_global_streams(state, reseeding)
        self._held = None

    def __repr__(self) -> str:
        return "RNG()" if self._held is None else "<RNG holding a saved state; apply() sets it>"
