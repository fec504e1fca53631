"""Data loaders, also as Accelerate wraps them. Their progress is saved, and not their data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from ..._engine import registry
from ..._engine.capabilities import HoldsData
from ..._engine.encode import Encoder, Markers
from ..._engine.findings import Kept, Restored, mismatch
from ..._engine.kind import Kind, Parts
from ..._engine.plan import Action, Load, LoadPhase
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._errors import warn
from ..._file import atoms, paths
from ..._file.node import OBJECT, Node
from ..python.stateful import STATEFUL, Stateful
from . import loader_parts, torch_private
from .loader_parts import Part, unwrapped

LOST_PLACE = ".lost_place"
_SAMPLERS = (data.DistributedSampler, data.RandomSampler, data.SequentialSampler)


class WithoutData(Stateful, HoldsData):
    """A loader with a state dict of its own. It can be restored, but not rebuilt."""

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        with encoder.group(self, obj, path) as node, encoder.allowing(Markers.FUNCTIONS):
            if encoder.needs_state(self, obj, path):
                self.encode_state(encoder, node, obj, path)
            # Without this, `load` would rebuild its holder with a dict in its place.
            why = f"a {type(obj).__name__}, whose data is not saved"
            encoder.attach(node, OBJECT, atoms.text("unsupported", why))
        return node

    def encode_state(self, encoder: Encoder, node: Node, obj: Any, path: str) -> None:
        encoder.add_state(node, self.state(obj), path)


def note_lost_place(path: str, why: str) -> dict[str, Any]:
    """The extras of a loader that is saved within an epoch, and cannot go on from there."""
    warn(
        f"{paths.shown(paths.logical(path))} is saved in the middle of an epoch, but {why}, so "
        "`restore` will refuse it; save between epochs, or use torchdata's StatefulDataLoader "
        "with shuffle=True as in docs/recipes/preemption.md"
    )
    return {LOST_PLACE[1:]: True}


def starting_over(site: Site) -> str:
    """The remedy that works for any loader, with its price."""
    return (
        f"pass exclude={site.path!r} to start the epoch over, which repeats its batches while "
        "your step count and scheduler go on"
    )


def refuse_lost_place(planner: Planner, site: Site) -> None:
    remedy = f"its position in the epoch was not saved, so {starting_over(site)}"
    planner.report(mismatch(site, "in the middle of an epoch", "at the start of one", remedy))


class Sampler(WithoutData):
    """One of torch's that holds the dataset only to know its length."""

    def state(self, obj: Any) -> Any:
        return loader_parts.as_tree(loader_parts.parts_of(obj))

    def match(self, planner: Planner, site: Site) -> None:
        entry: Any = site.entry
        if not (entry.node and entry.type in ("stateful", "object")):
            super().match(planner, site)
            return
        if entry.type == "object":  # it was saved with its data, and the target's stays
            planner.report(Kept(entry))
        planner.pair(site.obj, site.path, entry)
        planner.report(Restored(site.path, entry.path))
        loader_parts.match_parts(planner, site, entry, loader_parts.parts_of(site.obj))

    def takes(self, obj: Any, node: Node) -> bool:
        return False


class Plain(Sampler):
    """torch's own loader. Its place in an epoch is in an iterator that only the loop holds."""

    def encode_state(self, encoder: Encoder, node: Node, obj: Any, path: str) -> None:
        parts, extras = loader_parts.parts_of(obj), {}
        if not _keeps_place(unwrapped(obj), parts) and _is_within_epoch(obj):
            extras = note_lost_place(path, "a plain DataLoader cannot save its position")
        if unwrapped(obj)._iterator is not None or "_get_iterator" in vars(unwrapped(obj)):
            extras["has_workers"] = True
        encoder.fill(node, Parts(loader_parts.as_tree(parts), extras), path)

    def match(self, planner: Planner, site: Site) -> None:
        entry: Any = site.entry
        if entry.link(LOST_PLACE):
            refuse_lost_place(planner, site)
            return
        super().match(planner, site)
        loader = unwrapped(site.obj)
        if entry.link(".has_workers") and loader.persistent_workers:
            planner.add(Load(site.path, LoadPhase.STATEFUL, _SpareASeed(loader), is_own_code=True))


@dataclasses.dataclass(eq=False)
class _SpareASeed(Action):
    loader: Any

    def run(self, values: dict[Any, Any]) -> None:
        if self.loader._iterator is None:
            self.loader._get_iterator = functools.partial(_start_without_drawing, self.loader)


def _start_without_drawing(loader: Any) -> Any:
    """Persistent workers are seeded once, and the saved run's stream has paid for that already."""
    del loader._get_iterator
    own = loader.generator
    loader.generator = torch.Generator().set_state((own or torch.default_generator).get_state())
    try:
        return loader._get_iterator()
    finally:
        loader.generator = own


def _keeps_place(loader: Any, parts: list[Part]) -> bool:
    """Workers read ahead, so with them even a state dict does not say what the loop has had."""
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    steps = ("dataset",) if is_stream else ("sampler",)
    return not loader.num_workers and any(p.steps == steps and p.has_state_dict for p in parts)


def _is_within_epoch(obj: Any) -> bool:
    """Whether a pass has given its first batch, but not its last."""
    loader = unwrapped(obj)
    begun = [each for each in _iterators_of(loader) if each["_num_yielded"]]
    if loader is not obj:  # Accelerate reads one batch ahead, and says when that was the last
        return bool(begun) and not obj.end_of_dataloader
    return not all(_has_ended(loader, each) for each in begun)


def _iterators_of(loader: Any) -> Iterator[dict[str, Any]]:
    """The attributes of each. The loader does not know them, but they refer to its sampler."""
    for holder in gc.get_referrers(loader._index_sampler):
        own = vars(holder) if issubclass(type(holder), torch_private.LoaderIterator) else holder
        if type(own) is dict and {"_index_sampler", "_num_yielded"} <= own.keys():
            yield own


def _has_ended(loader: Any, iterator: dict[str, Any]) -> bool:
    with contextlib.suppress(TypeError):  # a stream may have no length
        if iterator["_num_yielded"] >= len(loader):
            return True
    if loader.num_workers:
        return not iterator["_task_info"]
    return bool(getattr(iterator["_dataset_fetcher"], "ended", False))


class Prepared(WithoutData):
    """Accelerate's wrapper. It has `state_dict` whether or not the loader inside can give one."""

    def narrow(self, obj: Any) -> Kind:
        return registry.kind_of(unwrapped(obj))


_OWN_STATE, _PREPARED = WithoutData(STATEFUL.name), Prepared(STATEFUL.name)
_PLAIN, _SAMPLER = Plain(STATEFUL.name), Sampler(STATEFUL.name)


def choose(cls: type, kind: Kind) -> Kind:
    if any(base.__name__ == "DataLoaderAdapter" for base in cls.__mro__):
        return _PREPARED
    if issubclass(cls, data.DataLoader):
        return _OWN_STATE if kind is STATEFUL else _PLAIN if kind.name == "object" else kind
    return _SAMPLER if cls in _SAMPLERS else kind
