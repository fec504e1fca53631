"""How each tensor of a parameter's restored state is sharded."""

from __future__ import annotations

from typing import Any

import torch

from ...._engine.findings import Refusal
from ...._engine.placement import COUNTERS
from ...._engine.planner import Planner
from ...._engine.walk import arrays_in
from ...._file import paths
from ...._file.node import PLACEMENTS, Node
from ...._file.share import Share
from ...reseeding import current_rank
from .. import dtensors, torch_private


def shares_of_state(
    planner: Planner, saved: Node, weight: Node | None, parameter: torch.Tensor, own: Any, path: str
) -> dict[Node, Share | None]:
    """`weight` is the saved parameter, and `own` the state that the target has for it now."""
    was, is_sharded = weight and weight.attrs.get(PLACEMENTS), torch_private.is_sharded(parameter)
    if not is_sharded and (was or current_rank() is None):
        return {}
    current, shares = dict(arrays_in(own)), {}
    for below, node in paths.walk(saved):
        if not node.is_dense or below in COUNTERS:  # torch counts in plain tensors
            continue
        text, like = node.attrs.get(PLACEMENTS), current.get(below)
        if like is not None and torch_private.is_sharded(like):
            shares[node] = dtensors.share_like(like, node.shape, path)
        elif is_sharded and text and was == dtensors.placements_text(parameter):
            shares[node] = dtensors.share_as_saved(parameter, node.shape, text, path)
        elif is_sharded and (text or (not was and len(node.shape) == parameter.dim())):
            shares[node] = dtensors.share_like(parameter, node.shape, path)
        elif text and like is None:
            problem = f"{paths.shown(path)} has sharded state for a parameter that is not sharded"
            planner.report(
                Refusal(
                    problem,
                    "have the optimizer create its state, for example with one step, before you "
                    "restore",
                )
            )
    return shares
