"""bitsandbytes' paged tensors, which lie in an accelerator's managed memory.

torch takes such a tensor for one on the CPU, and only two attributes say otherwise. A copy is in
ordinary memory, so it must not have them, and kernels reach it only if it is on that accelerator.
"""

from __future__ import annotations

from typing import Any

import torch

from ..._engine.leaf import CPU

_MARKS = _IS_PAGED, _INDEX = "is_paged", "page_deviceid"


def _has_marks(attributes: dict[str, Any]) -> bool:
    return attributes.get(_IS_PAGED) is True and type(attributes.get(_INDEX)) is int


def without_marks(attributes: dict[str, Any]) -> dict[str, Any]:
    """The same dict if it has none."""
    if not _has_marks(attributes):
        return attributes
    return {name: value for name, value in attributes.items() if name not in _MARKS}


def home_of(tensor: torch.Tensor) -> str:
    """The device that a tensor which seems to be on the CPU belongs to."""
    if not _has_marks(vars(tensor)):
        return CPU
    kind = getattr(torch.accelerator.current_accelerator(), "type", CPU)
    return CPU if kind == CPU else f"{kind}:{vars(tensor)[_INDEX]}"
