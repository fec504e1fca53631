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
        warn("torch's random streams were not restored, because torch is not installed")
    elif "torch" in state:
        from .torch import rng

        rng.set_global_state(state, reseeding)


class RNG:
    """The global random streams of Python, NumPy, torch and each device in use.

    Put an `RNG()` in the tree, so that a resumed run draws the same dropout
    masks and shuffles as one that never stopped. `save` stores the streams as
    they are at that moment, and `restore` sets them. `load` never changes the
    streams: the `RNG` that it returns holds the saved state until you call
    `apply`.

    If one rank saves and all ranks restore, seed each rank before the restore,
    as you did in the first run. A stream that all ranks seeded alike then goes
    on exactly. A stream that they seeded differently goes on exactly on the
    rank that saved it, and each other rank gets a new one that depends only on
    the file and the rank.

    Examples:
        >>> import portackpt, torch
        >>> run = {"rng": portackpt.RNG()}
        >>> portackpt.save(run, "run.h5")
        >>> expected = torch.rand(3)
        >>> report = portackpt.restore(run, "run.h5")
        >>> torch.equal(torch.rand(3), expected)
        True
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
        """Set the global streams to the state that `load` has read.

        Afterwards the object stands for the live streams, as a new `RNG()`
        does. On such an object, `apply` does nothing.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"rng": portackpt.RNG()}, "run.h5")
            >>> expected = torch.rand(3)
            >>> portackpt.load("run.h5")["rng"].apply()
            >>> torch.equal(torch.rand(3), expected)
            True
        """
        if self._held is not None:
            self.load_state_dict(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the global streams.

        Returns:
            A dict for `load_state_dict`. If this object came from `load` and
            has not been applied, the dict has the saved state instead.

        Examples:
            >>> import portackpt, torch
            >>> state = portackpt.RNG().state_dict()
            >>> {"python", "numpy", "torch"} <= state.keys()
            True
        """
        if self._held is not None:
            return copy.copy(self._held)
        importlib.import_module("numpy.random")  # not above, since `inspect` has no time for that
        state = _host_states()
        if sys.modules.get("torch"):  # or else nothing has drawn from its streams, or seeded them
            from .torch import rng

            state.update(rng.global_state())
        return state

    def load_state_dict(self, state: dict[str, Any] | RNG) -> None:
        """Set the global streams.

        Args:
            state: A result of `state_dict`, which is set as it is on any rank.
                It may also be an `RNG` from `load`, which is then applied.

        Raises:
            ValueError: The state of a stream is not valid.

        Examples:
            >>> import portackpt, torch
            >>> rng = portackpt.RNG()
            >>> state, expected = rng.state_dict(), torch.rand(3)
            >>> rng.load_state_dict(state)
            >>> torch.equal(torch.rand(3), expected)
            True
        """
        reseeding = None
        if isinstance(state, RNG):  # a stream that was excluded from its file goes on as it is
            reseeding = Reseeding.needed_for(saved := state.state_dict(), state._origin)
            state = RNG().state_dict() | saved
        set_global_streams(state, reseeding)
        self._held = None

    def __repr__(self) -> str:
        return "RNG()" if self._held is None else "<RNG holding a saved state; apply() sets it>"
