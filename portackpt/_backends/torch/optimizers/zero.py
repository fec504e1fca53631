"""`ZeroRedundancyOptimizer`. Each rank saves and restores the optimizer that it has inside.

That one holds a part of the parameters, as a pipeline stage's does, so the checkpoint is that of an
ordinary optimizer over all of them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from ...._engine.capabilities import MayBeSharded
from ...._engine.encode import Encoder
from ...._engine.plan import Action, Load, LoadPhase
from ...._engine.planner import Planner
from ...._engine.site import Site
from ...._errors import UnsupportedError
from ...._file import paths
from ...._file.node import Node
from ...state_dicts import Models
from .. import torch_private
from .kind import OPTIMIZER, Optimizer


class Zero(Optimizer, MayBeSharded):
    def is_sharded(self, obj: Any) -> bool:
        return bool(obj.world_size > 1)

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        inner = _inner(obj, path)
        if self.is_sharded(obj):
            encoder.require_ranks(path)
        _copy_options(obj, inner)  # as each step does first
        return encoder.remember(obj, super().encode(encoder, inner, path), path)

    def match(self, planner: Planner, site: Site) -> None:
        inner, sources = _inner(site.obj, site.path), planner.shared(Models).group_sources
        _copy_options(site.obj, inner)
        OPTIMIZER.match(planner, site._replace(obj=inner))
        # A scheduler knows only the outer one.
        planner.pair(site.obj, site.path, site.entry)
        sources[id(site.obj.param_groups[0])] = sources.setdefault(id(inner.param_groups[0]), [])
        planner.add(Load(site.path, LoadPhase.STATEFUL, _TakeOptions(site.obj), is_own_code=True))


@dataclasses.dataclass(eq=False)
class _TakeOptions(Action):
    optimizer: Any

    def run(self, values: dict[Any, Any]) -> None:
        _copy_options(self.optimizer.optim, self.optimizer)


def _inner(optimizer: Any, path: str) -> Any:
    if torch_private.overlaps_with_ddp(optimizer):
        raise UnsupportedError(
            f"{paths.shown(paths.logical(path))} is a ZeroRedundancyOptimizer with "
            "overlap_with_ddp=True, which cannot hold state until it has taken a step",
            "build it without that option",
        )
    return optimizer.optim


def _copy_options(source: Any, target: Any) -> None:
    for theirs, own in zip(source.param_groups, target.param_groups, strict=True):
        own.update((k, v) for k, v in theirs.items() if k not in ("params", "param_names"))


ZERO = Zero()
