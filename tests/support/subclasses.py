"""Small tensor subclasses that are made of other tensors."""

import dataclasses

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


@dataclasses.dataclass
class Layout:
    block: int
    shift: float = 0.0


class Scaled(torch.Tensor):
    """Its values are `codes * scale + shift`, with one scale for each block of rows."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, layout):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale, layout):
        self.codes, self.scale, self.form = codes, scale, layout

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.form

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, strides):
        return cls(inner["codes"], inner["scale"], context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        first = args[0]
        if function is torch.ops.aten.detach.default:
            return type(first)(first.codes.detach(), first.scale.detach(), first.form)
        if function is torch.ops.aten.copy_.default and type(args[1]) is type(first):
            first.codes.copy_(args[1].codes)
            first.scale.copy_(args[1].scale)
            return first
        args, kwargs = tree_map_only(Scaled, values_of, (args, kwargs or {}))
        return function(*args, **kwargs)


class Packed(Scaled):
    """The tests register this one."""


def values_of(tensor):
    if not isinstance(tensor, Scaled):
        return tensor
    scale = values_of(tensor.scale).repeat_interleave(tensor.form.block, 0)
    return values_of(tensor.codes) * scale + tensor.form.shift


def scaled(seed, block=2, shift=0.0, cls=Scaled, nested=False):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(-99, 99, (4, 4), generator=generator, dtype=torch.int8)
    codes = scaled(seed + 1, block, shift) if nested else codes
    return cls(codes, torch.rand(4 // block, 1, generator=generator), Layout(block, shift))


def model(seed, **settings):
    """The norm has load code, so torch's own `load_state_dict` runs too."""
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    made[0].weight = nn.Parameter(scaled(seed, **settings))
    return made
