"""What a loader holds that changes from one epoch to the next, as opposed to its data."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data

from ..._engine import registry
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._file import names, paths
from ..._file.entry import Entry
from ..python.generators import Generator
from ..python.objects import OBJECT, own_attributes

# These belong to one pass over the data, or to the whole process.
_PASSING = ("_iterator", "base_dataloader", "gradient_state", "multiprocessing_context")


class Part(NamedTuple):
    """A generator, a counter such as a sampler's epoch, or an object with a state dict."""

    steps: tuple[str, ...]
    holder: Any
    value: Any

    @property
    def has_state_dict(self) -> bool:
        return hasattr(self.value, "load_state_dict") and not is_generator(self.value)


def is_generator(value: Any) -> bool:
    return isinstance(registry.kind_of(value), Generator)


def unwrapped(loader: Any) -> Any:
    """Accelerate's loader hands the work to one of torch's or torchdata's."""
    return vars(loader).get("base_dataloader", loader)


def samplers_of(loader: Any) -> list[Any]:
    """Outermost first. The last chooses the order, and the others batch it or share it out."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while isinstance(last := chain[-1], data.BatchSampler) and not hasattr(last, "state_dict"):
        if (inner := getattr(last, "batch_sampler", getattr(last, "sampler", None))) is None:
            break
        chain.append(inner)
    return chain


def parts_of(obj: Any) -> list[Part]:
    """Of a loader or a sampler. They have the same steps after `Accelerator.prepare` as before."""
    seen = {id(obj), id(base := unwrapped(obj))}
    first = {"sampler": samplers_of(base)[-1]} if isinstance(base, data.DataLoader) else {}
    found = [*_below(base, (), first, seen), *_below(base, (), own_attributes(base), seen)]
    return found if base is obj else [*found, *_below(obj, (), own_attributes(obj), seen)]


def _below(
    holder: Any, above: tuple[str, ...], attributes: dict[str, Any], seen: set[int]
) -> Iterator[Part]:
    cls: type = type(holder)
    for key, value in attributes.items():
        part, kind = Part((*above, key), holder, value), registry.kind_of(value)
        if type(value) in (int, float):
            yield from [part] if key in _counters(cls) else ()
        elif value is None:
            yield from [part] if key == "generator" else ()
        elif isinstance(kind, Generator):
            yield part
        elif id(value) in seen or key.endswith(_PASSING):
            continue
        elif kind.name == "stateful" and part.has_state_dict:
            seen.add(id(value))
            yield part
        elif kind.name in ("object", "stateful"):
            seen.add(id(value))
            yield from _below(value, part.steps, own_attributes(value), seen)
        elif type(value) in (list, tuple) and value and _is_stage(value[0]):
            seen.add(id(value))
            yield from _below(value, part.steps, {str(n): v for n, v in enumerate(value)}, seen)


def _is_stage(value: Any) -> bool:
    """Lists of datasets and of transforms are searched, but not the long lists of samples."""
    return callable(value) or isinstance(value, data.Dataset)


@functools.lru_cache(maxsize=256)
def _counters(cls: type) -> frozenset[str]:
    """The attributes that are assigned when an epoch is set, or when a sampler is gone through."""
    methods = ("set_epoch", "__iter__") if issubclass(cls, data.Sampler) else ("set_epoch",)
    functions = (vars(base).get(name) for base in cls.__mro__ for name in methods)
    return frozenset(
        instruction.argval
        for function in filter(inspect.isfunction, functions)
        for instruction in dis.get_instructions(function)
        if instruction.opname == "STORE_ATTR"
    )


def as_tree(parts: list[Part]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for part in parts:
        group = functools.reduce(
            lambda each, step: each.setdefault(step, {}), part.steps[:-1], tree
        )
        group[part.steps[-1]] = part.value.state_dict() if part.has_state_dict else part.value
    return tree


def match_parts(planner: Planner, site: Site, saved: Entry, parts: list[Part]) -> None:
    """Each is restored as it would be anywhere else in the tree."""
    for part in parts:
        *above, name = map(names.escape, part.steps)
        entry: Entry | None = saved
        for step in (*above, name):
            entry = entry and (found := entry.child(step)) and found.resolved()
        if part.value is None and (entry is None or entry.type == "none"):
            continue
        where = functools.reduce(paths.join, above, site.path)
        holder = site._replace(obj=part.holder, path=where, as_attribute=None)
        planner.match(holder.child(OBJECT, name, part.steps[-1], part.value, entry))
