"""What a rank does with a random stream that another rank saved.

If the two were seeded alike, it takes the saved state. Otherwise it seeds its stream from that
state and its rank, or all ranks would draw the same noise. If all ranks saved, the file says which
streams were alike. If one did, each rank compares the saved stream with the one that it has now.
"""

from __future__ import annotations

import functools
import hashlib
import json
import random
import sys
from collections.abc import Callable
from typing import Any

ORIGIN_TYPES = {"rank": int, "marks": bytes, "distinct": str}
# A Mersenne Twister forgets its seed, so the only test is to draw from it until a known place comes
# up. A mark names such a place: two words of a block.
SEARCHED_WORDS = 1 << 25
_BLOCK, _MARK = 624, 8
_CHUNK = 256 * _BLOCK
# A stream's earliest marks are near its seed, however long the run becomes. There are several,
# since the first may be from before the program seeded it.
_EARLY_MARKS = 4


def current_rank() -> int | None:
    """None in a process that is alone."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return int(dist.get_rank())
    return None


@functools.lru_cache(maxsize=1)
def _marks_since(torch_seed: int | None) -> dict[str, dict[bytes, None]]:
    """A program that seeds torch anew seeds the others too, and their old marks would mislead."""
    return {}


def note_place(name: str, state: dict[str, Any]) -> bytes:
    """Remember where a stream is. Returns the earliest marks that it has had in this process."""
    torch = sys.modules.get("torch")
    marks = _marks_since(torch.initial_seed() if torch else None).setdefault(name, {})
    if len(marks) < _EARLY_MARKS and (twister := _twister(state)):
        marks[_mark(twister)] = None
    return b"".join(marks)


def derived_seed(*parts: Any) -> int:
    """The same for the same states, names and numbers, in any process."""
    text = json.dumps(parts, sort_keys=True, default=lambda array: array.tolist())
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


class Reseeding:
    """Gives this rank its state for each stream of one saved object."""

    def __init__(self, saved: dict[str, Any], origin: dict[str, Any], rank: int) -> None:
        self._saved, self._rank, marks = derived_seed(saved), rank, origin.get("marks", b"")
        self._distinct = origin.get("distinct")  # the streams that differed, if all ranks saved
        kept = marks[: 2 * _EARLY_MARKS * _MARK]
        self._marks = [kept[start : start + _MARK] for start in range(0, len(kept), _MARK)]

    @classmethod
    def needed_for(cls, saved: dict[str, Any], origin: dict[str, Any]) -> Reseeding | None:
        """None if the streams are this process's own. Without an origin they are rank 0's."""
        rank = current_rank()
        if rank is None or rank == origin.get("rank", 0):
            return None
        return cls(saved, origin, rank)

    def is_shared(self, name: str, by_seeds: Callable[[], bool]) -> bool:
        return by_seeds() if self._distinct is None else name not in self._distinct.split()

    def seed(self, name: str) -> int:
        # Adding the rank keeps ranks apart even in torch, which uses only the low 32 bits.
        return derived_seed(self._saved, name) + self._rank

    def state(self, name: str, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """For the state dict of a generator of Python's, NumPy's or torch's."""
        if "seed" in own:
            from .torch import rng

            is_shared = self.is_shared(name, lambda: own["seed"] == saved["seed"])
            return saved if is_shared else rng.seeded_state(own["device"], self.seed(name))
        # After a rollback, this rank's stream is ahead of the saved one.
        if self.is_shared(
            name, lambda: _leads_to(own, saved, self._marks) or _leads_to(saved, own, [])
        ):
            return saved
        if "words" in own:
            return {**own, "words": random.Random(self.seed(name)).getstate()[1], "gauss": None}
        fresh: dict[str, Any] = _bit_generator(own, self.seed(name)).state
        return fresh | ({"has_gauss": 0, "gauss": 0.0} if "gauss" in own else {})


def _leads_to(start: dict[str, Any], end: dict[str, Any], marks: list[bytes]) -> bool:
    """Whether drawing from the state `start` reaches the state `end`, or one of the marks."""
    algorithm = start.get("bit_generator")
    if algorithm != end.get("bit_generator"):
        return False
    if (twister := _twister(start)) and (other := _twister(end)):
        marks = [*marks, _mark(other)]
        chunks = (twister.randbytes(4 * _CHUNK) for _ in range(0, SEARCHED_WORDS, _CHUNK))
        return any(mark in chunk for chunk in chunks for mark in marks)
    first, last = start["state"], end["state"]
    if algorithm == "Philox":  # only a jump reaches the upper half of the counter
        return [*first["key"], *first["counter"][2:]] == [*last["key"], *last["counter"][2:]]
    bits = _bit_generator(start, 0)
    bits.state = start
    if algorithm == "SFC64":  # its last word counts the draws
        draws = int(last["state"][3]) - int(first["state"][3])
        bits.random_raw(draws if 0 <= draws <= 16 * SEARCHED_WORDS else 0, output=False)
        return list(bits.state["state"]["state"]) == list(last["state"])
    for bit in range(64):  # in PCG, 2**n draws flip bit n of the state and keep those below it
        if (bits.state["state"]["state"] ^ last["state"]) >> bit & 1:
            bits.advance(1 << bit)
    return bool(bits.state["state"] == last)


def _twister(state: dict[str, Any]) -> random.Random | None:
    """A Mersenne Twister at the start of the block that `state` is in, if it is of that kind."""
    if "words" not in state and state.get("bit_generator") != "MT19937":
        return None
    words = state["words"] if "words" in state else state["state"]["key"]
    twister = random.Random(0)
    twister.setstate((3, (*map(int, words[:_BLOCK]), 0), None))
    return twister


def _mark(twister: random.Random) -> bytes:
    return twister.randbytes(4 + _MARK)[4:]  # seeding gives all streams the same first word


def _bit_generator(state: dict[str, Any], seed: int) -> Any:
    import numpy as np

    return getattr(np.random, state["bit_generator"])(seed)
