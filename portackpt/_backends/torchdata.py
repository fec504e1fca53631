"""torchdata's `StatefulDataLoader`: its place in an epoch, without its data. Run with 0.11."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from .._engine import registry
from .._engine.encode import Encoder, Markers
from .._engine.kind import Kind, Parts
from .._engine.match import Matcher
from .._engine.site import Site
from .._errors import warn
from .._file import atoms, paths
from .._file.node import OBJECT, Node
from .python.stateful import STATEFUL, Stateful
from .rng import RNG

_GENERATOR = "loader_generator"  # our addition to the state, which torchdata passes over
_WORKERS = "_snapshot/_main_snapshot/_num_workers"
_FORGETFUL = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Loader(Stateful):
    def state(self, obj: Any) -> Any:
        """`state_dict` starts a loader that has not begun, which draws a seed and fixes the order.

        So a restored loader gives back the state that it was given: `set_epoch` may be yet to come.
        """
        is_plain = type(obj).state_dict is StatefulDataLoader.state_dict
        if is_plain and obj.next_iter_state is not None:
            return obj.next_iter_state
        with torch.random.fork_rng(devices=[]):
            return obj.state_dict()

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        with encoder.group(self, obj, path) as node, encoder.allowing(Markers.FUNCTIONS):
            if encoder.needs_state(self, obj, path):
                encoder.fill(node, Parts(self._to_save(obj, path), {}), path)
            # Without this, `load` would rebuild its holder with a dict in its place.
            why = "a StatefulDataLoader, whose data is not saved"
            encoder.attach(node, OBJECT, atoms.text("unsupported", why))
        return node

    def _to_save(self, obj: Any, path: str) -> dict[str, Any]:
        sampler = getattr(obj.batch_sampler, "sampler", obj.sampler)
        if type(sampler) in _FORGETFUL:
            warn(
                f"{paths.shown(paths.logical(path))} has torch's {type(sampler).__name__}, whose "
                "order is not saved, so a resumed epoch gets other batches; use shuffle=True, or "
                "a sampler with `state_dict` and `load_state_dict`"
            )
        state = dict(self.state(obj))
        if obj.generator is not None:
            state[_GENERATOR] = obj.generator.get_state()
        return state

    def match_state(self, matcher: Matcher, site: Site) -> None:
        """torchdata would notice another number of workers only when the loop begins."""
        saved = site.entry.find(_WORKERS) if site.entry else None
        count = matcher.read_now(saved) if saved else 0
        if count == site.obj.num_workers:
            super().match_state(matcher, site)
        else:
            remedy = f"give it num_workers={count}, or pass strict=False to start the epoch again"
            matcher.mismatched(site, f"for {count} workers", f"for {site.obj.num_workers}", remedy)

    def load_state(self, obj: Any, state: Any) -> None:
        saved = state.pop(_GENERATOR, None)
        generator = None if saved is None else obj.generator
        if generator is not None:
            generator.set_state(saved)
        obj.load_state_dict(state)
        # Not started here, since the loop may yet call `set_epoch` on the sampler or the dataset.
        obj._get_iterator = functools.partial(_start_without_drawing, obj, generator)


def _start_without_drawing(loader: Any, generator: torch.Generator | None) -> Any:
    """The saved run had made this iterator already, so the streams have paid for it."""
    del loader._get_iterator
    streams, own = RNG().state_dict(), None if generator is None else generator.get_state()
    iterator = loader._get_iterator()
    RNG().load_state_dict(streams)
    if generator is not None and own is not None:
        generator.set_state(own)
    return iterator


_LOADER = Loader(STATEFUL.name)


def _choose(cls: type, kind: Kind) -> Kind:
    return _LOADER if kind is STATEFUL and issubclass(cls, StatefulDataLoader) else kind


registry.add([], _choose)
