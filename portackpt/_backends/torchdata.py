"""torchdata's `StatefulDataLoader`: its place in an epoch, without its data. Run with 0.11."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from .._engine import registry
from .._engine.encode import Encoder
from .._engine.findings import mismatch
from .._engine.kind import Kind, Parts
from .._engine.planner import Planner
from .._engine.site import Site
from .._file.entry import Entry
from .._file.node import Node
from .python.generators import undoing_draws
from .python.stateful import STATEFUL
from .torch import loader_parts, loaders, sampler_order
from .torch.loader_parts import Part, unwrapped

_GENERATOR = "loader_generator"  # where files without `.parts` have the loader's generator
_WORKERS = "_snapshot/_main_snapshot/_num_workers"
_ORDER, _PARTS = ".indices", ".parts"


class Loader(loaders.WithoutData):
    def state(self, obj: Any) -> Any:
        """`state_dict` starts a loader that has not begun, which draws a seed and fixes the order.

        So a restored loader gives back the state that it was given: `set_epoch` may be yet to come.
        """
        loader = unwrapped(obj)
        is_plain = type(loader).state_dict is StatefulDataLoader.state_dict
        if is_plain and loader.next_iter_state is not None:
            return loader.next_iter_state
        with torch.random.fork_rng(devices=[]):
            return obj.state_dict()

    def encode_state(self, encoder: Encoder, node: Node, obj: Any, path: str) -> None:
        state, loader = dict(self.state(obj)), unwrapped(obj)
        extras: dict[str, Any] = {"parts": loader_parts.as_tree(_parts(obj))}
        if starter := vars(loader).get("_get_iterator"):
            if (order := starter.keywords["order"]) is not None:
                extras["indices"] = order
        elif sampler_order.is_forgotten(loader) and _is_under_way(loader, state):
            # Accelerate reads a batch ahead, and calls the pass finished after the last one.
            is_over = loader is obj and loader._iterator._num_yielded == len(loader)
            if (order := sampler_order.read(loader, is_over=is_over)) is not None:
                extras["indices"] = order
            else:
                name = type(loader_parts.samplers_of(loader)[-1]).__name__
                extras |= loaders.note_lost_place(path, f"the order of its {name} cannot be read")
        # The ranks may all be at one position, and yet each is in its own part of the data.
        if part := _part_of(loader):  # one rank may also save the place of all
            is_own = encoder.is_collective or part[1] == 1
            extras["part"] = part if is_own else (None, part[1])
        encoder.fill(node, Parts(state, extras), path)

    def match(self, planner: Planner, site: Site) -> None:
        """torchdata would notice another number of workers only when the loop begins."""
        entry: Any = site.entry
        count = planner.read(saved) if (saved := entry.find(_WORKERS)) else 0
        part = planner.read(saved) if (saved := entry.link(".part")) else None
        order = entry.link(_ORDER)
        if count != site.obj.num_workers:
            remedy = f"give it num_workers={count}, or pass strict=False to start the epoch again"
            own = f"for {site.obj.num_workers}"
            planner.report(mismatch(site, f"for {count} workers", own, remedy))
        elif part is not None and not _has_part(site.obj, part):
            remedy = f"divide the data among the ranks as before, or {loaders.starting_over(site)}"
            parts_told = _told(part), _told(_part_of(unwrapped(site.obj)))
            planner.report(mismatch(site, *parts_told, remedy))
        elif order and not sampler_order.fits(site.obj, order.stored.shape):
            remedy = (
                "give the loader the sampler and the dataset that it was saved with, or "
                + loaders.starting_over(site)
            )
            planner.report(
                mismatch(site, "for one kind or length of sampler", "for another", remedy)
            )
        elif entry.link(loaders.LOST_PLACE) or _lacks_order(planner, entry, site.obj):
            loaders.refuse_lost_place(planner, site)
        else:
            super().match(planner, site)
            if parts := entry.link(_PARTS):
                loader_parts.match_parts(planner, site, parts, _parts(site.obj))

    def context(self, planner: Planner, site: Site, current: Any) -> Any:
        entry: Any = site.entry
        order = planner.read(saved) if (saved := entry.link(_ORDER)) else None
        return {"order": order, "has_parts": entry.link(_PARTS) is not None}

    def load_state(self, obj: Any, state: Any, context: Any) -> None:
        loader = unwrapped(obj)
        if (saved := state.pop(_GENERATOR, None)) is not None and loader.generator is not None:
            loader.generator.set_state(saved)
        obj.load_state_dict(state)
        # Not started here, since the loop may yet call `set_epoch` on the sampler or the dataset.
        loader._get_iterator = functools.partial(_start_without_drawing, loader, **context)


def _parts(obj: Any) -> list[Part]:
    """torchdata sees to the state dicts itself."""
    return [part for part in loader_parts.parts_of(obj) if not part.has_state_dict]


def _part_of(loader: Any) -> tuple[int | None, int] | None:
    """Which of how many parts of the data its sampler gives."""
    sampler = loader_parts.samplers_of(loader)[-1]
    count = getattr(sampler, "num_replicas", None)
    return (getattr(sampler, "rank", None), count) if count else None


def _has_part(obj: Any, saved: Any) -> bool:
    rank, count = _part_of(unwrapped(obj)) or (0, 1)
    return saved in ((rank, count), (None, count))


def _told(part: Any) -> str:
    match part:
        case (int(rank), int(count)) if count > 1:
            return f"for the data of rank {rank} of {count}"
        case (None, int(count)) if count > 1:
            return f"for data that is divided among {count} ranks"
    return "for all of the data"


def _is_under_way(loader: Any, state: dict[str, Any]) -> bool:
    has_drawn = loader._iterator is not None and loader._iterator._sampler_iter_yielded > 0
    return has_drawn and not state.get("_iterator_finished")


def _lacks_order(planner: Planner, entry: Entry, loader: Any) -> bool:
    """Whether torchdata's state alone was saved, within an epoch whose order it does not hold."""
    if entry.link(_PARTS) or not sampler_order.is_forgotten(loader):
        return False
    given = entry.find("_num_yielded") or entry.find("_snapshot/_snapshot_step")
    return given is not None and 0 < planner.read(given) < len(loader)


def _start_without_drawing(loader: Any, *, order: torch.Tensor | None, has_parts: bool) -> Any:
    """The saved run had made this iterator already, so the streams have paid for it."""
    del loader._get_iterator
    values = [part.value for part in _parts(loader)] if has_parts else [loader.generator]
    if order is not None:
        sampler_order.replay(loader, order)
    with undoing_draws(filter(loader_parts.is_generator, values)):
        return loader._get_iterator()


_LOADER = Loader(STATEFUL.name)


def _choose(cls: type, kind: Kind) -> Kind:
    return _LOADER if issubclass(cls, StatefulDataLoader) else kind


registry.add([], _choose)
