"""What can be assumed of a planner."""

from __future__ import annotations

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.planner import LoadPlanner, SavePlanner

_SAVING = ("resolve_data", "lookup_object", "transform_object")
_LOADING = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def gives_views(planner: SavePlanner | LoadPlanner) -> bool:
    """Whether its tensors are the state dict's own memory, so that all can be held at once.

    Code other than torch's may copy each tensor, or lend one buffer to each in turn.
    """
    saves = isinstance(planner, SavePlanner)
    default, methods = (DefaultSavePlanner, _SAVING) if saves else (DefaultLoadPlanner, _LOADING)
    return all(
        getattr(getattr(planner, name, None), "__func__", None) is getattr(default, name)
        for name in methods
    )
