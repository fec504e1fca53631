"""Lightning comes as two packages with the same contents, and each accepts only its own classes."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def _installed() -> list[Any]:
    """All of them, since the caller may not have imported the one that it uses yet."""
    found, failure = [], None
    for name in _FABRICS:
        try:
            found.append(importlib.import_module(name))
        except ImportError as error:
            failure = failure or error
    if not found:
        raise ImportError("portackpt.lightning needs Lightning; pip install lightning") from failure
    return found


_PACKAGES = _installed()


def each(name: str) -> tuple[Any, ...]:
    """What every package has under a dotted name, such as "plugins.CheckpointIO"."""
    return tuple(pkgutil.resolve_name(f"{package.__name__}.{name}") for package in _PACKAGES)


def each_of_fabric(name: str) -> tuple[Any, ...]:
    """The same for the Fabric that comes with each package."""
    return tuple(pkgutil.resolve_name(f"{_FABRICS[p.__name__]}.{name}") for p in _PACKAGES)
