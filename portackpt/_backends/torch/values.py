"""torch's small values, and those of its plain objects that need a rule of their own."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..._engine.decode import Decoder, Decodes
from ..._engine.encode import Encoder, Encodes
from ..._engine.kind import Atom, Indivisible, Kind, Parts, Unstorable
from ..._engine.leaf import META
from ..._engine.site import Site
from ..._engine.trust import DEFAULT
from ..._file import atoms, paths
from ..._file.entry import Entry
from ..._file.node import Node
from ..python import validation
from ..python.containers import Sequence
from ..python.generators import Generator
from ..python.objects import Object
from . import rng, torch_private
from .modules.structure import GUARDED

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
# Hooks that assign to the attribute which one of their own names.
ASSIGNING = {prune.BasePruningMethod: "_tensor_name", WeightNorm: "name", SpectralNorm: "name"}


class Device(Atom, Encodes, Decodes):
    name = "device"
    base = torch.device

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        return atoms.text(self.name, str(obj))

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        """In a module it goes where a tensor in its place would."""
        saved, placement = decoder.text(entry), decoder.options.placement
        where = [paths.logical(entry.path)]
        try:
            value = torch.device(saved)
        except RuntimeError:  # without a backend's package, torch cannot even name it
            return torch.device(placement.for_saved(saved, where))
        if not decoder.in_module or value.type == META:
            return value
        new = placement.for_saved(saved, where)
        # Finding out whether a device is available starts it.
        stays = torch.device(new).type == value.type and new == placement.available(saved)
        return value if stays else torch.device(new)


class Constant(Atom, Encodes, Decodes):
    name = "torch_constant"

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        return atoms.text(self.name, str(obj).removeprefix("torch."))

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        name = decoder.text(entry)
        if not isinstance(vars(torch).get(name), CONSTANTS):
            raise Unstorable(f"torch.{name}, which this version of torch does not have")
        return vars(torch)[name]


class Size(Sequence, Indivisible):
    """With None in place of an excluded item, it would be no size."""


class ScriptObject(Object):
    def split(self, obj: Any) -> Parts:
        raise Unstorable(str(torch_private.why_not_rebuildable(obj)))


class Data(Object):
    """A dataset. A run may well go on with other data, of the same shape."""

    def is_borrowed(self, site: Site) -> bool:
        return True


class AssigningHook(Object):
    def validate(self, cls: Any, parts: Parts) -> None:
        super().validate(cls, parts)
        for base, field in ASSIGNING.items():
            name = parts.items.get(field)
            if issubclass(cls, base) and (
                type(name) is not str or name.startswith("__") or name in _guarded_names()
            ):
                raise Unstorable("a hook that would replace a part of torch's own machinery")


@functools.cache
def _guarded_names() -> frozenset[str]:
    """The same for an object of any class, since a hook can be handed any."""
    classes = [each for name in DEFAULT.homes if isinstance(each := DEFAULT.find(name), type)]
    return GUARDED.union(
        *map(validation.library_methods, (torch.Tensor, *classes)), ASSIGNING.values()
    )


CONSTANT = Constant()
# For classes that would otherwise be plain objects.
BY_BASES: dict[tuple[type, ...], Kind] = {
    CONSTANTS: CONSTANT,
    (torch.ScriptObject, torch.fx.Graph): ScriptObject(),
    (torch.utils.data.Dataset,): Data(),
    tuple(ASSIGNING): AssigningHook(),
}
KINDS: list[Kind] = [
    Device(),
    CONSTANT,
    Size("size", torch.Size, mutable=False),
    Generator(
        "torch_generator",
        torch.Generator,
        rng.generator_state,
        rng.set_generator_state,
        rng.new_generator,
    ),
]
