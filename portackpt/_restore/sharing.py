"""Whether anything else can see a part of the target."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._adapters import torch_private
from .._tensors import copies


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


_ONLY_ITS_HOLDER = _references({0: object()}, 0)


def is_private(holder: Any, key: Any) -> bool:
    """Whether only `holder` leads to its item, and, if that is a tensor, to its memory."""
    if _references(holder, key) > _ONLY_ITS_HOLDER:
        return False
    item = holder[key]
    if not isinstance(item, torch.Tensor):
        return True
    return copies.is_ordinary(item) and torch_private.has_private_memory(item)
