"""NumPy's arrays, scalars and dtypes. Its own unpickling can take bytes for pointers."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..._backends.numpy import structs
from ..._core import DTYPES
from ..described import Group
from .resolver import NotKnown, Resolver, handles
from .unpickler import Call, Name, sizes

_GENERATORS = {
    "numpy.random._pickle.__generator_ctor": "numpy_generator",
    "numpy.random._pickle.__randomstate_ctor": "numpy_random_state",
}


def _in_core(*names: str) -> list[str]:
    return [f"numpy.{core}.{name}" for core in ("core", "_core") for name in names]


def _description(resolver: Resolver, call: Any) -> Any:
    """Without the file's flags."""
    if type(call) is not Call or call.name != "numpy.dtype":
        raise NotKnown
    resolver.spend(1)
    code = call.args[0]
    if type(code) is Name and code.text.removeprefix("ml_dtypes.") in DTYPES:
        return code.text.removeprefix("ml_dtypes.")
    code, state = resolver.of(code, str), resolver.of(call.state, tuple)
    _, order, subarray, names, fields, size = state[:6]
    if subarray is not None:
        return _description(resolver, subarray[0]), sizes(subarray[1])
    if names is not None:
        names = [resolver.of(name, str) for name in resolver.of(names, tuple)]
        fields = resolver.of(fields, dict)
        return {
            "names": names,
            "formats": [_description(resolver, fields[name][0]) for name in names],
            "offsets": [fields[name][1] for name in names],
            "itemsize": size,
        }
    if code in ("m8", "M8"):
        unit, count = state[8][1][:2]
        code += f"[{sizes([count])[0]}{resolver.raw(unit).decode()}]".replace("[1generic]", "")
    return ("O" if code.startswith("O") else code) if order != ">" else f">{code}"


@handles("numpy.dtype")
def _dtype(resolver: Resolver, call: Call) -> np.dtype[Any]:
    return structs.dtype_of(_description(resolver, call), itertools.count())


def _array(resolver: Resolver, dtype: Any, shape: Any, is_fortran: bool, data: Any) -> Any:
    dtype, shape = resolver.of(dtype, np.dtype), sizes(shape)
    if dtype.hasobject and dtype.kind != "O":
        raise NotKnown
    if dtype.hasobject:  # its items are listed in C order, whatever its own is
        return structs.join(dtype, shape, False, resolver.of(data, list))
    raw, shape = resolver.raw(data), shape[::-1] if is_fortran else shape
    if dtype.kind in "biufc":  # no copy is needed, since the array is only read from
        array = np.frombuffer(raw, dtype).reshape(shape)
    else:
        array = structs.join(dtype, shape, False, raw)
    return array.T if is_fortran else array


@handles(*_in_core("multiarray._reconstruct"))
def _reconstruct(resolver: Resolver, call: Call) -> Any:
    if getattr(call.args[0], "text", "") != "numpy.ndarray":
        raise NotKnown
    shape, dtype, is_fortran, data = resolver.of(call.state, tuple)[-4:]
    array = _array(resolver, dtype, shape, bool(is_fortran), data)
    # As in NumPy, the values take this machine's byte order, unless they are records.
    return array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array


@handles(*_in_core("numeric._frombuffer"))
def _from_buffer(resolver: Resolver, call: Call) -> Any:
    data, dtype, shape, order, *axes = call.args
    array = _array(resolver, dtype, shape, order == "F", data)
    return array.transpose(sizes(axes[0])) if order == "K" and axes else array


@handles(*_in_core("multiarray.scalar"))
def _scalar(resolver: Resolver, call: Call) -> Any:
    dtype, data = call.args
    if resolver.of(dtype, np.dtype).hasobject:
        raise NotKnown
    return _array(resolver, dtype, (), False, data)[()]


@handles(*_GENERATORS)
def _generator(resolver: Resolver, call: Call) -> Group:
    """Since NumPy 2, a Generator's state is with its bit generator, beside the seed."""
    state = call.state
    if state is None:
        state = resolver.of(getattr(call.args[0], "state", None), tuple)[0]
    return Group({"type": _GENERATORS[call.name]}, resolver.of(state, dict))
