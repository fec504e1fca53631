"""Values that are known only by what a file says of them, since making one would need its code."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from .views import View


@dataclasses.dataclass(frozen=True)
class Text:
    """A device, one of torch's constants, or the name of a function or a class."""

    type: str
    text: str


@dataclasses.dataclass(eq=False)
class Group:
    attrs: dict[str, Any]
    items: dict[Any, Any]
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Composite:
    """The values of a sparse, quantized or uninitialised tensor."""

    attrs: dict[str, Any]
    parts: dict[str, Tensor]


@dataclasses.dataclass(eq=False)
class Tensor:
    values: View | Composite
    device: str = "cpu"
    is_parameter: bool = False
    requires_grad: bool = False
    class_name: str | None = None
    attributes: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # For its class's `__setstate__`. It has no bound yet, so the label of a key must leave it out.
    state: Any = dataclasses.field(default=None, compare=False)


class Contents(NamedTuple):
    """What a file holds. The tree may have described values, and a pickle's calls."""

    tree: Any
    metadata: Mapping[str, Any] = MappingProxyType({})
