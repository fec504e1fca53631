"""What DistributedDataParallel adds to a model: equal weights, and when it equalizes buffers."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...._engine.findings import Refusal
from ...._engine.plan import Action, Load, LoadPhase
from ...._engine.planner import Planner
from ...._file import paths
from ...._file.entry import Entry
from ...._file.node import Node
from ...._file.sharded import views
from .. import torch_private

_SYNCS_BUFFERS = "syncs_buffers"


def note(node: Node, wrapped: Any) -> None:
    """After a pass without gradients, DDP lets each rank use its own buffers for one more."""
    if ddp := torch_private.ddp_around(wrapped):
        node.attrs[_SYNCS_BUFFERS] = int(getattr(ddp, torch_private.SYNCS_BUFFERS))


def match(planner: Planner, wrapped: Any, path: str, entry: Entry) -> None:
    ddp, request = torch_private.ddp_around(wrapped), planner.request
    if not (ddp and entry.node and request.is_collective and request.selects(entry.path)):
        return
    if (syncs := entry.node.attrs.get(_SYNCS_BUFFERS)) is not None:
        planner.add(Load(path, LoadPhase.STATEFUL, _SetSync(ddp, bool(syncs)), is_own_code=True))
    elif len(request.file.ranks) == ddp.process_group.size():
        below = paths.join(entry.path, "")
        for each in views.differences(request.file):
            if "parameter" in each.node.attrs and each.path.startswith(below):
                problem = (
                    f"{each.path} differed between the ranks that saved it, but "
                    "DistributedDataParallel needs the same weights on all"
                )
                remedy = (
                    "restore the model first, and wrap it afterwards, which gives every rank the "
                    "weights of rank 0"
                )
                planner.report(Refusal(problem, remedy, only_if_read=(each.node,)))
                return


@dataclasses.dataclass(eq=False)
class _SetSync(Action):
    ddp: Any
    syncs: bool

    def run(self, values: dict[Any, Any]) -> None:
        setattr(self.ddp, torch_private.SYNCS_BUFFERS, self.syncs)
