"""Sparse, quantized and uninitialised tensors as groups of dense ones."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from ..._engine.kind import Unstorable
from ..._file.strides import c_strides
from . import dtypes, sparse, torch_private

Components = dict[str, torch.Tensor]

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
    attrs: dict[str, Any] = {
        "device": str(tensor.device),
        "dtype": dtypes.name_of(tensor.dtype),
    }
    if nn.parameter.is_lazy(tensor):
        return {"type": "uninitialized", **attrs}, {}
    tensor = tensor.detach()
    more, components = _split_quantized(tensor) if tensor.is_quantized else _split_sparse(tensor)
    attrs = {**more, **attrs, "shape": tuple(tensor.shape)}
    try:
        (_check_quantized if tensor.is_quantized else sparse.check)(attrs, components)
    except (ValueError, RuntimeError) as error:
        raise Unstorable(
            f"a {attrs['type']} tensor that is not valid ({error})",
            "correct the tensors that it was built from",
        ) from error
    return attrs, components


def _split_sparse(tensor: torch.Tensor) -> tuple[dict[str, Any], Components]:
    form = str(tensor.layout).removeprefix("torch.sparse_")
    attrs: dict[str, Any] = {"type": "sparse", "layout": form}
    if form == "coo":
        attrs["coalesced"] = int(tensor.is_coalesced())
        return attrs, torch_private.coo_parts(tensor)
    if form not in sparse.COMPRESSED:
        raise Unstorable(f"a tensor in the layout {tensor.layout}", "call to_dense() on it")
    return attrs, {name: getattr(tensor, name)() for name in (*sparse.COMPRESSED[form], "values")}


def _integers(tensor: torch.Tensor) -> torch.Tensor:
    """A quantized tensor's own memory, as `int_repr` would copy it."""
    dtype, per_element = _QUANTIZED[dtypes.name_of(tensor.dtype)]
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    if per_element > 1:
        if tensor.storage_offset() or not tensor.is_contiguous():
            raise Unstorable(
                f"a view of a {tensor.dtype} tensor, whose elements share bytes",
                "store the tensor that it is a view of",
            )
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


def join(attrs: dict[str, Any], components: Components, device: str | torch.device) -> torch.Tensor:
    """Raises what torch raises if the components do not make a valid tensor."""
    if attrs["type"] == "uninitialized" and "shape" in attrs:
        steps, dtype = attrs.get("strides") or c_strides(attrs["shape"]), attrs["dtype"]
        return torch.empty_strided(
            attrs["shape"], steps, dtype=dtypes.to_torch(dtype), device="meta"
        )
    if attrs["type"] == "uninitialized":
        cls: Any = nn.UninitializedParameter if attrs.get("parameter") else nn.UninitializedBuffer
        grad = bool(attrs.get("requires_grad"))
        lazy: torch.Tensor = cls(grad, device, dtypes.to_torch(attrs["dtype"]))
        return lazy
    if attrs["type"] == "quantized":
        return _join_quantized(attrs, components).to(device)
    return sparse.join(attrs, components)


def _check_quantized(attrs: dict[str, Any], components: Components) -> None:
    values, scale, zero_point = (components[name] for name in ("values", "scale", "zero_point"))
    holder, per_element = _QUANTIZED[attrs["dtype"]]
    shape, axis = attrs["shape"], attrs.get("axis")
    if per_element == 1:
        fits = values.shape == shape
    else:  # each row starts at a byte of its own
        needed = math.prod(shape[:-1]) * -(-math.prod(shape[-1:]) // per_element)
        fits = values.dim() == 1 and values.numel() >= needed
    if values.dtype != holder or not fits:
        raise ValueError("its values do not fit its dtype and shape")
    if axis is not None and not 0 <= axis < len(shape):
        raise ValueError("its axis is not one of its dimensions")
    if not scale.shape == zero_point.shape == (() if axis is None else (shape[axis],)):
        raise ValueError("it does not have one scale and one zero point, or one for each channel")
    is_float = axis is not None and zero_point.dtype == torch.float32
    if scale.dtype not in (torch.float32, torch.float64) or not (
        is_float or zero_point.dtype in (torch.int32, torch.int64)
    ):
        raise ValueError("its scale or its zero point has the wrong dtype")
    bounds = torch.iinfo(holder)
    if not is_float and ((zero_point < bounds.min) | (zero_point > bounds.max)).any():
        raise ValueError("its zero point is outside the range of its dtype")


def _join_quantized(attrs: dict[str, Any], components: Components) -> torch.Tensor:
    """It uses the memory of `values`, so a file cannot have one dataset copied over and over."""
    components = {name: each.cpu() for name, each in components.items()}
    _check_quantized(attrs, components)
    values, scale, zero_point = (components[name] for name in ("values", "scale", "zero_point"))
    shape, scheme = attrs["shape"], dict[str, Any](device="cpu")
    if "axis" in attrs:
        scheme.update(scales=scale, zero_points=zero_point, axis=attrs["axis"])
    else:
        scheme.update(scale=scale.item(), zero_point=zero_point.item())
    if _QUANTIZED[attrs["dtype"]][1] == 1:
        strides = values.stride()
    else:
        strides = c_strides(shape)
        if values.storage_offset() or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
    empty = (0,) * len(shape) or (0,)
    tensor = torch_private.empty_quantized(empty, dtypes.to_torch(attrs["dtype"]), **scheme)
    return tensor.set_(values.untyped_storage(), values.storage_offset(), shape, strides)
