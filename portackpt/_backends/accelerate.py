"""Hugging Face Accelerate. Nothing here imports it."""

from __future__ import annotations

from typing import Any


def is_offloaded(module: Any) -> bool:
    """Whether a hook fetches the module's weights from elsewhere for each forward pass."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", None) is True for each in getattr(hook, "hooks", [hook]))
