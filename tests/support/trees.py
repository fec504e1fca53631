"""Strict comparison of trees: exact types, order, bits, strides and sharing."""

import collections
import dataclasses
import enum
import functools
import io
import struct
import types
import weakref

import numpy as np
import torch

import portackpt


def round_trip(tree, **options):
    """`tree`, saved and then loaded with `options`."""
    file = io.BytesIO()
    portackpt.save(tree, file)
    file.seek(0)
    return portackpt.load(file, **options)


def assert_same(actual, expected, *, strides=True, devices=True):
    """What is one mutable object in either tree must be one object in the other, too."""
    _Comparison(strides, devices).check(actual, expected, "root")


def bits(tensor):
    """The bytes of a dense tensor's values, in C order."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.element_size() <= 2:  # torch cannot copy some of these dtypes
        tensor = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


_BY_IDENTITY = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values", "is_coalesced"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")
    ),
}


def _attributes(obj):
    """Hook ids belong to a process, and a scheduler's wrapper of `step` is a closure."""
    if isinstance(obj, (torch.nn.Module, torch.optim.Optimizer)):
        return {
            name: list(value.values()) if "_hooks" in name else value
            for name, value in sorted(vars(obj).items())
            if name != "step" and ("_hooks" not in name or value)
        }
    if isinstance(obj, torch.utils.hooks.RemovableHandle):
        tables = [reference() or {} for reference in (obj.hooks_dict_ref, *obj.extra_dict_ref)]
        return {"entries": [table[obj.id] for table in tables if obj.id in table]}
    slots = [name for cls in type(obj).__mro__ for name in vars(cls).get("__slots__", ())]
    slots = {name: getattr(obj, name) for name in slots if name[:2] != "__" and hasattr(obj, name)}
    return {**slots, **dict(sorted(getattr(obj, "__dict__", {}).items()))}


class _Comparison:
    def __init__(self, strides, devices):
        self._strides, self._devices = strides, devices
        self._partners = {}, {}

    def _met_before(self, actual, expected, path):
        met = id(expected) in self._partners[0]
        for partners, one, other in zip(
            self._partners, (expected, actual), (actual, expected), strict=True
        ):
            assert partners.setdefault(id(one), (one, other))[1] is other, f"{path}: ties differ"
        return met

    def check(self, actual, expected, path):
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            if not self._met_before(actual, expected, path):
                self._tensor(actual, expected, path)
            return
        classes = type(actual), type(expected)
        if isinstance(expected, torch.nn.Module):  # each parametrized module has a class of its own
            classes = map(
                torch.nn.utils.parametrize.type_before_parametrizations, (actual, expected)
            )
        _equal(*classes, path)
        if isinstance(expected, _BY_IDENTITY):
            assert actual is expected, f"{path}: {actual!r} is not {expected!r}"
        elif isinstance(expected, (np.ndarray, np.generic)):
            self._array(actual, expected, path)
        elif isinstance(expected, (float, complex)):
            _equal(*(struct.pack("dd", z.real, z.imag) for z in (actual, expected)), path)
        elif isinstance(expected, (set, frozenset)):
            self._items(sorted(actual, key=repr), sorted(expected, key=repr), path)
        elif isinstance(expected, tuple):
            self._items(actual, expected, path)
        elif isinstance(expected, weakref.ref):
            self.check(actual(), expected(), path)
        elif isinstance(expected, (dict, list, collections.deque)) or _is_object(expected):
            if not self._met_before(actual, expected, path):
                self._contents(actual, expected, path)
        else:
            self._value(actual, expected, path)

    def _value(self, actual, expected, path):
        for cls, names in [
            (types.MethodType, ("__func__", "__self__")),
            (functools.partial, ("func", "args", "keywords")),
            (slice, ("start", "stop", "step")),
        ]:
            if isinstance(expected, cls):
                self._items(*([getattr(x, n) for n in names] for x in (actual, expected)), path)
                return
        if not isinstance(expected, int):  # a long one has no repr
            _equal(repr(actual), repr(expected), path)
        assert actual == expected, f"{path}: the values differ"

    def _items(self, actual, expected, path):
        _equal(len(actual), len(expected), f"the length of {path}")
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            self.check(*pair, f"{path}/{index}")

    def _mapping(self, actual, expected, path):
        assert len(actual) == len(expected), f"{path}: {list(actual)} != {list(expected)}"
        for (key, value), (wanted_key, wanted) in zip(
            actual.items(), expected.items(), strict=True
        ):
            self.check(key, wanted_key, f"a key of {path}")
            self.check(value, wanted, f"{path}/{key if isinstance(key, str) else '<key>'}")

    def _contents(self, actual, expected, path):
        if isinstance(expected, dict):
            self._mapping(actual, expected, path)
        elif isinstance(expected, (list, collections.deque)):
            self._items(actual, expected, path)
        if isinstance(expected, collections.defaultdict):
            self.check(actual.default_factory, expected.default_factory, f"{path}.default_factory")
        if isinstance(expected, collections.deque):
            _equal(actual.maxlen, expected.maxlen, f"{path}.maxlen")
        self._mapping(_attributes(actual), _attributes(expected), path)

    def _array(self, actual, expected, path):
        _equal((actual.dtype, actual.shape), (expected.dtype, expected.shape), path)
        if expected.dtype.hasobject:
            self._items(list(actual.flat), list(expected.flat), path)
        else:
            assert actual.tobytes() == expected.tobytes(), f"{path}: {actual!r} != {expected!r}"

    def _tensor(self, actual, expected, path):
        both = actual, expected
        _equal(*(isinstance(t, torch.nn.Parameter) for t in both), f"{path} being a Parameter")
        if actual.device == expected.device:  # a simulated device has a class of its own
            _equal(type(actual), type(expected), path)
        for name in ("dtype", "layout", "requires_grad", *(["device"] if self._devices else [])):
            _equal(getattr(actual, name), getattr(expected, name), f"{path}.{name}")
        if torch.nn.parameter.is_lazy(expected):
            return
        _equal(actual.shape, expected.shape, f"{path}.shape")
        if actual.is_cpu and expected.is_cpu:
            self._mapping(vars(actual), vars(expected), path)
        if expected.is_quantized or expected.layout != torch.strided:
            self._items(_parts(actual.detach()), _parts(expected.detach()), path)
            return
        if self._strides and expected.numel():
            _equal(actual.stride(), expected.stride(), f"{path}.stride()")
        assert bits(actual) == bits(expected), f"{path}: the bits differ"


def _parts(tensor):
    if not tensor.is_quantized:
        names = _SPARSE_PARTS[tensor.layout]
    elif tensor.qscheme() == torch.per_tensor_affine:
        names = "qscheme", "int_repr", "q_scale", "q_zero_point"
    else:
        names = "qscheme", "int_repr", "q_per_channel_scales", "q_per_channel_zero_points"
        names += ("q_per_channel_axis",)
    return [getattr(tensor, name)() for name in names]


def _is_object(obj):
    """Whether it is compared by its attributes rather than by a `==` of its own."""
    if isinstance(obj, (str, bytes, int, functools.partial, types.MethodType)):
        return False
    if hasattr(obj, "__dict__") or dataclasses.is_dataclass(obj):
        return True
    return type(obj).__eq__ is object.__eq__ and _attributes(obj)


def _equal(actual, expected, what):
    assert actual == expected, f"{what}: {actual!r} != {expected!r}"
