"""Restoring one tensor of the target."""

from __future__ import annotations

from typing import Any

import torch

from .._format import paths
from .._tensors.layout import CPU
from .fills import fits
from .plan import Plan, Stage
from .source import Branch


def match_tensor(plan: Plan, branch: Branch, tensor: torch.Tensor, path: str) -> None:
    plan.consumed.add(branch)
    if not fits(branch.node, tensor):
        plan.fills.reject(branch, tensor, path)
        return
    plan.findings.restored(path, branch.path)
    plan.fills.note_settings(branch, tensor, path, live=False)
    schedule(plan, branch, tensor, path)


def schedule(plan: Plan, branch: Branch, tensor: torch.Tensor, path: str) -> None:
    node: Any = branch.node
    if not plan.fills.claim(branch, tensor, path) or node.type == "uninitialized":
        return
    if plan.fills.is_direct(node, tensor):
        plan.fills.direct.append((node, tensor))
        return
    plan.put_on(plan.early, paths.datasets(node), CPU)
    value = plan.value(plan.early, node, branch.path)
    plan.actions[Stage.MODULES].append(lambda: _assign(tensor, value()))


def _assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            tensor.resize_as_sparse_(value.to(tensor.device))  # copy_ wants as many entries
        tensor.copy_(value)
