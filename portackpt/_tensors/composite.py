"""Sparse, quantized and uninitialised tensors as groups of dense ones."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from .._adapters import torch_private
from .._format import dtypes
from .._tree.kind import Unstorable

Components = dict[str, torch.Tensor]

# The compressed layouts, each with the names of its two index tensors.
_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_COMPRESSED = {"csr": _ROWS, "bsr": _ROWS, "csc": _COLUMNS, "bsc": _COLUMNS}
# Each quantized dtype: what holds it, and how many values share one of those.
_QUANTIZED = {
    "qint8": (torch.int8, 1),
    "quint8": (torch.uint8, 1),
    "qint32": (torch.int32, 1),
    "quint4x2": (torch.uint8, 2),
    "quint2x4": (torch.uint8, 4),
}


def is_composite(tensor: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized


def split(tensor: torch.Tensor) -> tuple[dict[str, Any], Components]:
    """The group's attributes and children."""
    attrs = {"device": str(tensor.device), "dtype": str(tensor.dtype).removeprefix("torch.")}
    if nn.parameter.is_lazy(tensor):
        return {"type": "uninitialized", **attrs}, {}
    tensor = tensor.detach()
    more, components = _split_quantized(tensor) if tensor.is_quantized else _split_sparse(tensor)
    return {**more, **attrs, "shape": tuple(tensor.shape)}, components


def _split_sparse(tensor: torch.Tensor) -> tuple[dict[str, Any], Components]:
    layout = str(tensor.layout).removeprefix("torch.sparse_")
    attrs: dict[str, Any] = {"type": "sparse", "layout": layout}
    if layout == "coo":
        attrs["coalesced"] = int(tensor.is_coalesced())
        return attrs, {"indices": tensor._indices(), "values": tensor._values()}
    if layout not in _COMPRESSED:
        raise Unstorable(f"a tensor in the layout {tensor.layout}; call to_dense() on it")
    return attrs, {name: getattr(tensor, name)() for name in (*_COMPRESSED[layout], "values")}


def _integers(tensor: torch.Tensor) -> torch.Tensor:
    """A quantized tensor's own memory, as `int_repr` would copy it."""
    dtype, per_element = _QUANTIZED[str(tensor.dtype).removeprefix("torch.")]
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    if per_element > 1:
        return view.set_(tensor.untyped_storage())
    return view.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _split_quantized(tensor: torch.Tensor) -> tuple[dict[str, Any], Components]:
    attrs: dict[str, Any] = {"type": "quantized"}
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
        zero_point = torch.tensor(tensor.q_zero_point(), device="cpu")
    else:
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        attrs["axis"] = tensor.q_per_channel_axis()
    return attrs, {"values": _integers(tensor), "scale": scale, "zero_point": zero_point}


def join(attrs: dict[str, Any], components: Components, device: torch.device) -> torch.Tensor:
    """Raises what torch raises if the components do not make a valid tensor."""
    if attrs["type"] == "uninitialized":
        cls: Any = nn.UninitializedParameter if attrs.get("parameter") else nn.UninitializedBuffer
        grad = bool(attrs.get("requires_grad"))
        lazy: torch.Tensor = cls(grad, device, dtypes.to_torch(attrs["dtype"]))
        return lazy
    if attrs["type"] == "quantized":
        return _join_quantized(attrs, components).to(device)
    values = components["values"]
    options: dict[str, Any] = {
        "size": attrs["shape"],
        "device": device,
        "check_invariants": device.type != "meta",
    }
    if attrs["layout"] == "coo":
        coalesced = bool(attrs["coalesced"])
        return torch.sparse_coo_tensor(
            components["indices"], values, is_coalesced=coalesced, **options
        )
    compressed, plain = (components[name] for name in _COMPRESSED[attrs["layout"]])
    layout = getattr(torch, f"sparse_{attrs['layout']}")
    return torch.sparse_compressed_tensor(compressed, plain, values, layout=layout, **options)


def _join_quantized(attrs: dict[str, Any], components: Components) -> torch.Tensor:
    values, scale, zero_point = (components[n].cpu() for n in ("values", "scale", "zero_point"))
    holder, per_element = _QUANTIZED[attrs["dtype"]]
    shape = attrs["shape"]
    if values.dtype != holder or values.numel() * per_element < math.prod(shape):
        raise ValueError("its values do not fit its dtype and shape")
    scheme: dict[str, Any] = {"device": "cpu"}
    if "axis" in attrs:
        if not scale.shape == zero_point.shape == (shape[attrs["axis"]],) or attrs["axis"] < 0:
            raise ValueError("it does not have a scale and a zero point for each channel")
        scheme.update(scales=scale, zero_points=zero_point, axis=attrs["axis"])
    else:
        scheme.update(scale=scale.item(), zero_point=zero_point.item())
    if not values.is_contiguous() and values.is_contiguous(memory_format=torch.channels_last):
        scheme["memory_format"] = torch.channels_last
    tensor = torch_private.empty_quantized(shape, dtypes.to_torch(attrs["dtype"]), **scheme)
    _integers(tensor).copy_(values)
    return tensor
