"""Strides and overlap: noting them from live tensors, and making new tensors that have them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._engine.leaf import CPU, Memory, Spec
from ..._file.strides import Shape, c_strides, span
from ..._file.strides import overlaps as overlapping_arrays
from . import dtypes, paging, torch_private

_HUGE_PAGE = 2 << 20
_MOST_WASTE, _MOST_WASTE_IN_ALL = 64 << 10, 64 << 20


class Place(NamedTuple):
    """The bytes that a tensor spans, in an address space."""

    space: int
    begin: int
    end: int


def spec_of(tensor: torch.Tensor) -> Spec:
    dtype, device = dtypes.name_of(tensor.dtype), device_of(tensor)
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return Spec(dtype, (), device)
    shape = tuple(tensor.shape)
    has_strides = tensor.layout is torch.strided and tensor.stride() != c_strides(shape)
    return Spec(dtype, shape, device, tensor.stride() if has_strides else None)


def device_of(tensor: torch.Tensor) -> str:
    return paging.home_of(tensor) if tensor.is_cpu else str(tensor.device)


def place_of(tensor: torch.Tensor) -> Place:
    size = tensor.element_size()
    length = size * (
        tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    )
    if (tensor.is_cpu or tensor.is_cuda) and not torch_private.intercepts_operations(type(tensor)):
        return Place(0, tensor.data_ptr(), tensor.data_ptr() + length)
    begin = size * int(tensor.storage_offset())
    return Place(torch_private.storage_identity(tensor), begin, begin + length)


def view_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same values in the same memory."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    if not (is_plain and tensor.numel()):
        return (id(tensor),)
    flags = tensor.is_conj(), tensor.is_neg()
    return place_of(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride(), flags


def overlaps(
    places: Sequence[tuple[int, int, int]], tensor_at: Callable[[int], torch.Tensor]
) -> dict[int, tuple[int, int]]:
    def element_of(index: int) -> tuple[int, bool]:
        tensor = tensor_at(index)
        return tensor.element_size(), tensor.is_conj() or tensor.is_neg()

    return overlapping_arrays(places, element_of)


def wrap(capsule: Any, dtype: str) -> torch.Tensor:
    tensor = torch_private.from_capsule(capsule)
    return tensor.view(dtypes.to_torch(dtype)) if _core.DTYPES[dtype][1] else tensor


def is_tiny(shape: Shape) -> bool:
    """Only torch's own memory can grow, and a tensor this small is often there to be resized."""
    return math.prod(shape) <= 1


def _allocate(specs: list[Spec], memory: Memory) -> list[torch.Tensor]:
    """C-ordered tensors. The fastest on the CPU are the core's, side by side on huge pages."""
    ours = [
        index
        for index, each in enumerate(specs)
        if each.device == CPU
        and memory in (Memory.FASTEST, Memory.MAPPED)
        and each.dtype in _core.DTYPES
        and not is_tiny(each.shape)
    ]
    capsules = _core.allocate([specs[index][:2] for index in ours])
    made = {i: wrap(capsule, specs[i].dtype) for i, capsule in zip(ours, capsules, strict=True)}
    others = {i: _empty(each, memory) for i, each in enumerate(specs) if i not in made}
    on_host = [t for t in others.values() if t.is_cpu and memory is not Memory.PINNED]
    if sum(each.nbytes for each in on_host) >= _HUGE_PAGE:
        _core.prefer_huge_pages([(each.data_ptr(), each.nbytes) for each in on_host])
    made |= others
    return [made[index] for index in range(len(specs))]


def _empty(spec: Spec, memory: Memory) -> torch.Tensor:
    pin = memory is Memory.PINNED and spec.device == CPU
    return torch.empty(
        spec.shape, dtype=dtypes.to_torch(spec.dtype), device=spec.device, pin_memory=pin
    )


def _item_size(spec: Spec) -> int:
    return dtypes.to_torch(spec.dtype).itemsize


class _Storage:
    """The memory under one tensor with strides, or under several that overlap."""

    def __init__(self, members: dict[int, Spec]) -> None:
        self.members = members
        extents = [self._extent(member) for member in members.values()]
        widest = max(_item_size(member) for member in members.values())
        self.begin = min(begin for begin, _ in extents) // widest * widest
        self.size = -(-(max(end for _, end in extents) - self.begin) // widest) * widest
        sizes = [math.prod(m.shape) * _item_size(m) for m in members.values()]
        self.waste = max(0, self.size - 16 * sum(sizes))
        first = next(iter(members.values()))
        uniform = all(member.dtype == first.dtype for member in members.values())
        dtype = first.dtype if uniform else "uint8"
        self.spec = Spec(dtype, (self.size // dtypes.to_torch(dtype).itemsize,), first.device)
        self._is_covered = any(
            size == self.size and is_dense(member.shape, member.strides)
            for size, member in zip(sizes, members.values(), strict=True)
        )

    @staticmethod
    def _extent(member: Spec) -> tuple[int, int]:
        length = span(member.shape, member.strides or c_strides(member.shape))
        size = _item_size(member)
        return member.offset * size, (member.offset + length) * size

    def views(self, memory: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        if not self._is_covered:
            as_integers(memory).zero_()  # or the gaps would hold whatever was there before
        for index, member in self.members.items():
            dtype = dtypes.to_torch(member.dtype)
            typed = memory if memory.dtype == dtype else memory.view(dtype)
            offset = member.offset - self.begin // _item_size(member)
            strides = member.strides or c_strides(member.shape)
            yield index, typed.as_strided(member.shape, strides, offset).detach()


def _worthwhile(storages: Iterable[_Storage]) -> Iterator[_Storage]:
    """A few elements strewn over a large storage are not worth its memory."""
    spare = _MOST_WASTE_IN_ALL
    for storage in storages:
        if storage.waste <= min(_MOST_WASTE, spare):
            spare -= storage.waste
            yield storage


def is_dense(shape: Shape, strides: Shape | None) -> bool:
    """Whether the elements fill their span, each once."""
    expected = 1
    for stride, size in sorted(zip(strides or c_strides(shape), shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def arrange(specs: Sequence[Spec], memory: Memory = Memory.FASTEST) -> list[torch.Tensor]:
    """Uninitialised tensors with these strides, sharing memory as described."""
    grouped: defaultdict[Any, dict[int, Spec]] = defaultdict(dict)
    for index, each in enumerate(specs):
        if each.storage is not None and 0 not in each.shape:
            grouped[each.storage, each.device][index] = each
        elif each.strides is not None:
            grouped[index][index] = each
    storages = list(_worthwhile(map(_Storage, grouped.values())))
    placed = {index for storage in storages for index in storage.members}
    plain = [index for index in range(len(specs)) if index not in placed]
    blocks = _allocate([specs[i] for i in plain] + [s.spec for s in storages], memory)
    made = dict(zip(plain, blocks, strict=False))
    for storage, block in zip(storages, blocks[len(plain) :], strict=True):
        made.update(storage.views(block))
    return [made[index] for index in range(len(specs))]


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view that torch can copy and fill; it has no kernels for some of its dtypes."""
    if tensor.dtype not in dtypes.WITHOUT_KERNELS:
        return tensor
    return tensor.view(dtypes.to_torch(f"int{8 * tensor.element_size()}"))


def copy_values(target: torch.Tensor, source: torch.Tensor, *, non_blocking: bool = False) -> None:
    """`copy_`, also into an expanded tensor and for every dtype."""
    for dim, stride in enumerate(target.stride()) if not target.is_contiguous() else ():
        if stride == 0 and target.shape[dim] > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    if target.dtype in dtypes.WITHOUT_KERNELS and target.dtype == source.dtype:
        target, source = as_integers(target), as_integers(source)
    if target.is_neg():  # torch drops the sign where it also converts between float16 and float32
        source = source.to(target.dtype)
    target.copy_(source, non_blocking=non_blocking)


def is_in_order(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the bytes at `data_ptr()` are the tensor's values in C order."""
    return (
        tensor.is_cpu
        and is_in_order(tensor)
        and not torch_private.intercepts_operations(type(tensor))
    )
