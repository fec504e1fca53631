from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._errors import naming
from .._format import streams
from .._format.collector import collector_paused
from .._format.file import File
from .._format.progress import Progress, tracking
from .._tensors.placement import DeviceSpec, MapLocation, Placement
from .._tree.registry import kind_of
from .._tree.trust import Trust, Trusted
from .job import Job
from .selection import prune
from .tensors import TensorLoader


@collector_paused()
def load(
    f: streams.FileLike,
    map_location: MapLocation = None,
    *,
    device: DeviceSpec = None,
    dtype: torch.dtype | None = None,
    select: str | Iterable[str] | None = None,
    mmap: bool = False,
    pin_memory: bool = False,
    verify: bool = True,
    trusted: Trusted = (),
    rebuild: bool = True,
    foreign: bool = False,
    progress: Progress = None,
) -> Any:
    """Make new objects from a checkpoint.

    Each tensor returns to the device it was saved from, or to the CPU if that is not here.
    `map_location` chooses by saved device, as in `torch.load`; `device` chooses by path, as one
    device or a mapping of prefixes, and outranks it. `dtype` converts floating-point tensors, but
    not an optimizer's, scheduler's or scaler's. `select` takes paths or globs.

    Classes and functions beyond torch's own must be in `trusted`. With `rebuild=False`, modules and
    optimizers come back as state dicts and nothing has to be trusted.
    """
    _refuse_target(f, map_location)
    with naming(streams.name_of(f)):
        trust, placement = Trust(trusted), Placement(device, map_location)
        with File(f, verify=verify, foreign=foreign) as file:
            loader = TensorLoader(file, placement, dtype=dtype, mmap=mmap, pin=pin_memory)
            job = Job(file, trust, loader, rebuild=rebuild)
            top, record = file.top()
            if select is not None:
                top = prune(top, select, rebuild=rebuild)
            job.survey.add(top, "", record)
            job.check()
            total = sum(node.nbytes for node in job.datasets()) if progress else 0
            with tracking(progress, f"Loading {file.name}", total) as file.advance:
                return job.decode(top, "", record)


def _refuse_target(f: object, map_location: object) -> None:
    """A model is callable and a tree is a mapping, so either would pass for a `map_location`."""
    devices = map_location.values() if isinstance(map_location, Mapping) else [map_location]
    if isinstance(f, (Mapping, list, tuple)) or any(map(_has_state, [f, *devices])):
        raise TypeError(
            "load(f) makes new objects and takes none to fill; to fill a model or a tree that you "
            "built, call restore(model, f)"
        )


def _has_state(obj: object) -> bool:
    kind = kind_of(obj)
    return isinstance(obj, torch.Tensor) or (kind is not None and kind.stateful)
