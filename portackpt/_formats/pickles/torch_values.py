"""torch's tensors and small values, from the calls that would rebuild them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..._core import DTYPES
from ..._file import dtypes, strides
from ..blobs import Blob, cut_short
from ..described import Composite, Group, Tensor, Text, View
from .resolver import CONSTANTS, NotKnown, Resolver, handles
from .unpickler import Call, sizes

_HOLDERS = {
    "qint8": "int8",
    "qint32": "int32",
    **dict.fromkeys(("quint8", "quint4x2", "quint2x4"), "uint8"),
}
_STORAGES = {
    **{name: name for name in (*_HOLDERS, "bool", "bfloat16")},
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "complexdouble": "complex128",
    "complexfloat": "complex64",
    "untyped": "uint8",
}
_SPARSE_PARTS = {
    "coo": ("indices", "values"),
    **dict.fromkeys(("csr", "bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("csc", "bsc"), ("ccol_indices", "row_indices", "values")),
}
_CONSTANTS = {*DTYPES, *_HOLDERS, "per_channel_affine_float_qparams"}
_CONSTANTS |= {f"per_{a}_{b}" for a in ("tensor", "channel") for b in ("affine", "symmetric")}
_CONSTANTS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)}
_CONSTANTS |= {"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"}
CONSTANTS.update({f"torch.{name}": Text("torch_constant", name) for name in _CONSTANTS})
_PARAMETER = "torch.nn.parameter.Parameter"
_LONGEST_DEVICE = 64
SUBCLASS = "tensor_subclass"


@dataclasses.dataclass(eq=False)
class Storage(Tensor):
    """In a tree, it stands for a tensor of all its elements."""

    element: str = ""  # which may be a quantized dtype


def typed(cls: Any, count: Any) -> tuple[str, int]:
    """The dtype and the bytes of a storage."""
    dtype = _STORAGES.get(cls.text.rpartition(".")[2].removesuffix("Storage").lower())
    if dtype is None:
        raise cut_short(f"{cls.text} is not one of torch's storage classes")
    return dtype, sizes([count])[0] * dtypes.item_size(_HOLDERS.get(dtype, dtype))


def storage(blob: Blob, start: int, size: int, dtype: str, device: Any, swapped: bool) -> Storage:
    if start + size > blob.size:
        raise cut_short(f"the file lacks the {start + size:,} bytes of {blob.name or 'a storage'}")
    holder = _HOLDERS.get(dtype, dtype)
    view = View(blob, holder, (size // dtypes.item_size(holder),), start, None, swapped)
    return Storage(view, _device(device), element=dtype)


def _device(text: Any) -> str:
    if type(text) is not str or len(text) > _LONGEST_DEVICE:
        raise ValueError("a device is not valid")
    return text


def _constant(resolver: Resolver, obj: Any) -> str:
    return str(resolver.of(obj, Text).text)


def _shape(resolver: Resolver, obj: Any) -> tuple[int, ...]:
    found = resolver.value(obj)
    return sizes(list(found.items.values()) if isinstance(found, Group) else found)


def dense(resolver: Resolver, args: tuple[Any, ...], dtype: str = "", flags: Any = None) -> Tensor:
    base: Storage = resolver.of(args[0], Storage)
    whole: Any = base.values
    [offset], shape, steps = sizes([args[1]]), _shape(resolver, args[2]), _shape(resolver, args[3])
    dtype, flags = dtype or whole.dtype, resolver.of(flags, dict, type(None)) or {}
    if dtype not in DTYPES or len(steps) != len(shape):
        raise ValueError("a tensor's dtype or strides are not valid")
    view = View(
        whole.blob,
        dtype,
        shape,
        whole.start + offset * dtypes.item_size(dtype),
        None if 0 in shape or steps == strides.c_strides(shape) else steps,
        whole.is_swapped,
        bool(flags.get("conj")),
        bool(flags.get("neg")),
    )
    if 0 not in shape and view.end > whole.end:
        raise cut_short(f"a tensor of {dtypes.describe(dtype, shape)} lies outside its storage")
    return Tensor(view, base.device)


@handles(*(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")))
def _tensor(resolver: Resolver, call: Call) -> Tensor:
    more = list(call.args[6:])
    dtype = _constant(resolver, more.pop(0)) if call.name.endswith("_v3") else ""
    tensor = dense(resolver, call.args, dtype, *more)
    tensor.requires_grad = len(call.args) > 4 and bool(call.args[4])
    return tensor


def _like(resolver: Resolver, obj: Any, **changes: Any) -> Tensor:
    tensor = resolver.of(obj, Tensor)
    fields = {field.name: getattr(tensor, field.name) for field in dataclasses.fields(Tensor)}
    return Tensor(**{**fields, **changes})


def _give_state(resolver: Resolver, tensor: Tensor, state: Any) -> Tensor:
    try:
        tensor.attributes = resolver.attributes(state)
    except NotKnown:
        tensor.state = state
    return tensor


@handles(*(f"torch._utils._rebuild_parameter{end}" for end in ("", "_with_state")))
def _parameter(resolver: Resolver, call: Call) -> Tensor:
    data, requires_grad, _, state = (*call.args, None)[:4]
    made = _like(resolver, data, is_parameter=True, requires_grad=bool(requires_grad))
    return _give_state(resolver, made, state)


@handles(_PARAMETER, "torch.autograd.variable.Variable")
def _variable(resolver: Resolver, call: Call) -> Tensor:
    """Before torch 1.0. Before 0.4 the values are in its state."""
    if call.state is None:
        data, requires_grad = call.args
    else:
        data, _, _, requires_grad, _ = resolver.of(call.state, tuple)
    is_parameter = call.name == _PARAMETER
    return _like(resolver, data, is_parameter=is_parameter, requires_grad=bool(requires_grad))


@handles(*(f"torch._tensor._rebuild_from_type{version}" for version in ("", "_v2")))
def _with_class(resolver: Resolver, call: Call) -> Tensor | Group:
    function, cls, args, state = call.args
    name = _constant(resolver, cls)
    if _constant(resolver, function) == "torch._utils._rebuild_wrapper_subclass":
        return _wrapper(resolver, name, args, resolver.attributes(state))
    made = _like(resolver, Call(function, args))
    made.is_parameter = name == _PARAMETER
    made.class_name = None if name in ("torch.Tensor", _PARAMETER) else name
    return _give_state(resolver, made, state)


def _outer(resolver: Resolver, dtype: Any, shape: Any, steps: Any) -> dict[str, Any]:
    """The attributes of a tensor that has no storage."""
    shape, steps = _shape(resolver, shape), _shape(resolver, steps)
    attrs: dict[str, Any] = {"dtype": _constant(resolver, dtype), "shape": shape}
    if attrs["dtype"] not in _CONSTANTS or len(steps) != len(shape):
        raise NotKnown
    return attrs if steps == strides.c_strides(shape) else {**attrs, "strides": steps}


def _wrapper(resolver: Resolver, name: str, args: Any, own: dict[str, Any]) -> Group:
    """A subclass such as torchao's, whose values are in the tensors among its attributes."""
    _, dtype, shape, steps, _, _, device, requires_grad = resolver.of(args, tuple)
    attrs = {"type": SUBCLASS, "class": name, **_outer(resolver, dtype, shape, steps)}
    attrs["device"] = _device(device if type(device) is str else _constant(resolver, device))
    flags = {"parameter": own.pop("_is_param", False), "requires_grad": requires_grad}
    attrs.update({flag: 1 for flag, is_set in flags.items() if is_set})
    inner = {key: each for key, each in own.items() if is_tensor(resolver.value(each))}
    return Group(attrs, inner, {"attributes": {k: v for k, v in own.items() if k not in inner}})


def is_tensor(value: Any) -> bool:
    is_subclass = isinstance(value, Group) and value.attrs.get("type") == SUBCLASS
    return is_subclass or isinstance(value, Tensor)


@handles("torch._utils._rebuild_meta_tensor_no_storage")
def _meta(resolver: Resolver, call: Call) -> Tensor:
    *form, requires_grad = call.args
    values = Composite({"type": "uninitialized", **_outer(resolver, *form)}, {})
    return Tensor(values, "meta", requires_grad=bool(requires_grad))


def in_memory(values: Any, dtype: str) -> Tensor:
    array = np.asarray(values, dtypes.to_numpy(dtype), order="C")
    return Tensor(View(Blob.of(array), array.dtype.name, array.shape))


@handles(
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
)
def _from_device(resolver: Resolver, call: Call) -> Tensor:
    """A device without storages, such as XLA, saves a copy."""
    data, dtype, device, requires_grad = call.args
    data = resolver.of(data, Tensor, np.ndarray)
    if isinstance(data, np.ndarray):
        resolver.spend(data.nbytes // 16)
        data = in_memory(data, _constant(resolver, dtype))
    return _like(resolver, data, device=_device(device), requires_grad=bool(requires_grad))


def _composite(attrs: dict[str, Any], parts: dict[str, Tensor]) -> Tensor:
    if not all(isinstance(part.values, View) for part in parts.values()):
        raise ValueError("a part of a sparse or quantized tensor is not dense")
    return Tensor(Composite(attrs, parts), parts["values"].device)


@handles("torch._utils._rebuild_sparse_tensor")
def _sparse(resolver: Resolver, call: Call) -> Tensor:
    layout = _constant(resolver, call.args[0]).removeprefix("sparse_")
    data, names = resolver.of(call.args[1], tuple), _SPARSE_PARTS[layout]
    parts = {name: _like(resolver, part) for name, part in zip(names, data, strict=False)}
    shape, *flag = data[len(names) :]
    attrs: dict[str, Any] = {"type": "sparse", "layout": layout, "shape": _shape(resolver, shape)}
    attrs.update({"coalesced": int(flag == [True])} if layout == "coo" else {})
    return _composite({**attrs, "dtype": getattr(parts["values"].values, "dtype", "")}, parts)


@handles("torch._utils._rebuild_qtensor")
def _quantized(resolver: Resolver, call: Call) -> Tensor:
    base, shape = resolver.of(call.args[0], Storage), _shape(resolver, call.args[2])
    scheme, scale, zero_point, *axis = resolver.of(call.args[4], tuple)
    attrs = {"type": "quantized", "dtype": base.element, "shape": shape}
    attrs.update({"axis": sizes(axis)[0]} if axis else {})
    is_float = _constant(resolver, scheme).endswith("float_qparams")

    def numbers(obj: Any, dtype: str) -> Tensor:
        found = resolver.of(obj, Tensor, list, int, float)
        if isinstance(found, list) and not all(type(each) in (int, float) for each in found):
            raise NotKnown
        return found if isinstance(found, Tensor) else in_memory(found, dtype)

    parts = {
        "values": base if "x" in base.element else dense(resolver, call.args),
        "scale": numbers(scale, "float32" if is_float else "float64"),
        "zero_point": numbers(zero_point, "float32" if is_float else "int64"),
    }
    return _composite(attrs, parts)


@handles(*(f"torch.nn.parameter.Uninitialized{kind}" for kind in ("Parameter", "Buffer")))
def _uninitialized(resolver: Resolver, call: Call) -> Tensor:
    """Its dtype and its device are not pickled."""
    values = Composite({"type": "uninitialized", "dtype": "float32"}, {})
    return Tensor(values, "cpu", call.name.endswith("Parameter"), bool(call.args[0]))


@handles("torch._C.Generator")
def _generator(resolver: Resolver, call: Call) -> Group:
    seed, _, state = resolver.of(call.state, tuple)
    items = {"device": _constant(resolver, call.args[0]), "seed": seed, "state": state}
    return Group({"type": "torch_generator"}, items)


@handles("torch.serialization._get_layout")
def _layout(resolver: Resolver, call: Call) -> Text:
    return Text("torch_constant", _device(call.args[0]).removeprefix("torch."))


@handles("torch.device")
def _torch_device(resolver: Resolver, call: Call) -> Text:
    return Text("device", ":".join([_device(call.args[0]), *map(str, sizes(call.args[1:]))]))


@handles("torch.Size")
def _size(resolver: Resolver, call: Call) -> Group:
    return Group({"type": "size"}, dict(enumerate(resolver.of(call.args[0], tuple, list))))


@handles("torch.torch_version.TorchVersion")
def _version(resolver: Resolver, call: Call) -> Group:
    return Group({"type": "scalar_subclass", "class": call.name}, {"value": call.args[0]})
