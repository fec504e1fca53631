"""Tensors without data, which record how torch code rearranges them as an `Array`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._file.derived.arrays import Array, Joined, Narrowed, Permuted, Reshaped, Zeros
from ..torch import dtypes, torch_private


class Traced(torch.Tensor):
    """An operation that would compute new values raises a NotImplementedError."""

    array: Array

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def of(array: Array) -> Any:
        made = torch_private.without_memory(Traced, array.shape, dtypes.to_torch(array.dtype))
        made.array = array
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if rule := _RULES.get(op.overloadpacket.__name__):
            args = torch_private.map_tensors(lambda each: each.array, Traced, args)
            found = rule(*args, **(kwargs or {}))
            return list(map(Traced.of, found)) if isinstance(found, list) else Traced.of(found)
        if (found := op.decompose(*args, **(kwargs or {}))) is NotImplemented:
            raise NotImplementedError(
                f"Transformers' conversion computes new values with {op.overloadpacket.__name__}"
            )
        return found


def _dim(array: Array, dim: int) -> int:
    return range(len(array.shape))[dim]


def _same(array: Array, **options: Any) -> Array:
    """A change of dtype is left to whoever reads the array."""
    return array


def _view(array: Array, shape: Sequence[int]) -> Array:
    known = math.prod(size for size in shape if size != -1)
    return Reshaped(array, [math.prod(array.shape) // known if n == -1 else n for n in shape])


def _transpose(array: Array, one: int, other: int) -> Array:
    axes = list(range(len(array.shape)))
    axes[one], axes[other] = axes[other], axes[one]
    return Permuted(array, axes)


def _slice(array: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    taken = range(array.shape[dim])[start:end:step]
    if step == 1:
        return Narrowed(array, _dim(array, dim), taken.start, len(taken))
    return _take(array, _dim(array, dim), taken)


def _take(array: Array, dim: int, positions: Sequence[int]) -> Array:
    known = range(array.shape[dim])
    return Joined([Narrowed(array, dim, known[each], 1) for each in positions], dim)


def _index(array: Array, indices: Sequence[Any]) -> Array:
    *skipped, last = indices
    if any(each is not None for each in skipped) or last.dim() != 1 or last.dtype != torch.int64:
        raise NotImplementedError(
            "Transformers' conversion indexes with something other than a list of positions"
        )
    return _take(array, len(skipped), last.tolist())


def _squeeze(array: Array, dim: int | Sequence[int] | None = None) -> Array:
    named = range(len(array.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = {_dim(array, each) for each in named}
    return Reshaped(array, [n for d, n in enumerate(array.shape) if n != 1 or d not in dims])


def _unsqueeze(array: Array, dim: int) -> Array:
    dim = range(len(array.shape) + 1)[dim]
    return Reshaped(array, (*array.shape[:dim], 1, *array.shape[dim:]))


def _select(array: Array, dim: int, index: int) -> Array:
    return _squeeze(Narrowed(array, _dim(array, dim), range(array.shape[dim])[index], 1), dim)


def _split(array: Array, sizes: int | Sequence[int], dim: int = 0) -> list[Array]:
    total = array.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise ValueError(f"{list(array.shape)} cannot be split into {sizes} in dimension {dim}")
    starts = itertools.accumulate(sizes, initial=0)
    return [Narrowed(array, _dim(array, dim), at, n) for at, n in zip(starts, sizes, strict=False)]


def _cat(arrays: Sequence[Array], dim: int = 0) -> Array:
    if not all(isinstance(each, Array) for each in arrays):
        raise NotImplementedError(
            "Transformers' conversion adds values that are not in the weights"
        )
    return Joined(arrays, _dim(arrays[0], dim))


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["alias", "clone", "detach", "_to_copy"], _same),
    **dict.fromkeys(["view", "_unsafe_view"], _view),
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    "t": lambda array: _transpose(array, 0, -1),
    "transpose": _transpose,
    "permute": lambda array, axes: Permuted(array, [_dim(array, axis) for axis in axes]),
    "slice": _slice,
    "select": _select,
    "index": _index,
    "unbind": lambda array, dim=0: [_select(array, dim, n) for n in range(array.shape[dim])],
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "cat": _cat,
    "stack": lambda arrays, dim=0: _cat([_unsqueeze(each, dim) for each in arrays], dim),
    "new_zeros": lambda array, shape, **options: Zeros(array.dtype, shape),
}
