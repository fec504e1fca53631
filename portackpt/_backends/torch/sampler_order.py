"""The order of an epoch under torch's own random samplers, which have no state dict.

Each draws the order as one list, and goes through it in a Python generator. The list is kept
nowhere else, so it is read from that generator, and written into the one of the resumed run.
"""

from __future__ import annotations

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from ..python.generators import undoing_draws
from .loader_parts import samplers_of

_FORGETFUL = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_LIST_ITERATOR: Any = type(iter([]))
_LINKS = (types.GeneratorType, types.FrameType, itertools.islice, enumerate, _LIST_ITERATOR)


def is_forgotten(loader: Any) -> bool:
    go_through = type(samplers_of(loader)[-1]).__iter__
    return any(go_through is cls.__iter__ for cls in (*_FORGETFUL, _Replay))


def fits(loader: Any, shape: tuple[int, ...]) -> bool:
    """Whether `replay` can give it an order of this shape."""
    *batchers, sampler = samplers_of(loader)
    return bool(batchers) and is_forgotten(loader) and shape in [(0,), (len(sampler),)]


def read(loader: Any, *, is_over: bool) -> torch.Tensor | None:
    """The order of a loader that is under way, or None. After the last batch it is left empty."""
    draws = loader._iterator._sampler_iter
    order = [] if is_over else _list_in(getattr(draws, "sampler_iter", draws))
    if order is None or not fits(loader, (len(order),)):
        return None
    return torch.tensor(order, dtype=torch.int64, device="cpu")


def _list_in(draws: Any) -> list[int] | None:
    """The list that the innermost of a chain of iterators is going through, until it has ended."""
    found: Any = None
    pending = [draws]
    for each in pending:
        if type(each) is _LIST_ITERATOR:
            found = each.__reduce__()[1][0] or None
        elif isinstance(each, _LINKS):
            pending += [x for x in gc.get_referents(each) if isinstance(x, _LINKS)]
    return found  # type: ignore[no-any-return]


def replay(loader: Any, order: torch.Tensor) -> None:
    """The loader's next pass has this order, and does not pay for drawing one."""
    *_, batcher, sampler = samplers_of(loader)
    batcher.sampler = _Replay(batcher, sampler, order.tolist())


class _Replay:
    """Stands for a sampler until the first draw. The sampler itself still ends the epoch."""

    def __init__(self, batcher: Any, sampler: Any, order: list[int]) -> None:
        self._batcher, self._sampler, self._order = batcher, sampler, order

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        sampler = self._batcher.sampler = self._sampler
        with undoing_draws([] if sampler.generator is None else [sampler.generator]):
            first = next(draws := iter(sampler))
        if self._order:
            drawn: Any = _list_in(draws)
            drawn[:] = self._order
            first = sampler.indices[drawn[0]] if hasattr(sampler, "indices") else drawn[0]
        yield first
        yield from draws
