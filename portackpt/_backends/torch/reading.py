"""Reads datasets into new or existing tensors, whatever their device, dtype and strides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from ... import _core
from ..._engine.leaf import Memory, Spec
from ..._errors import DeviceError
from ..._file.file import File
from ..._file.node import Node
from ..._file.reader import Request
from ..._file.share import Part
from . import dtensors, dtypes, layout, staged_reading, torch_private

_ROUNDED = "float32", torch.bfloat16  # by the core's readers, which spares the buffers


def read(
    file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
) -> dict[Node, torch.Tensor]:
    """Where it can, the core makes the tensors itself, which spares a call into torch for each."""
    exotic = {
        name
        for name in {node.dtype for node in as_stored}
        if dtypes.to_torch(name) and _core.DTYPES[name][1]
    }
    others = as_stored
    if memory in (Memory.FASTEST, Memory.MAPPED):
        others = [node for node in as_stored if node.nbytes <= 16 and layout.is_tiny(node.shape)]
    specs = {**specs, **{node: Spec(node.dtype, node.shape) for node in others}}
    ours = [node for node in as_stored if node not in specs] if others else as_stored
    capsules = file.read_new(ours, memory is Memory.MAPPED)
    made = dict(zip(ours, map(torch_private.from_capsule, capsules), strict=True))
    for node in ours if exotic else ():
        if node.dtype in exotic:
            made[node] = made[node].view(dtypes.to_torch(node.dtype))
    _check_devices(file, specs)
    arranged = list(zip(specs, layout.arrange(list(specs.values()), memory), strict=True))
    fill(file, ((file.part(node, specs[node].share), tensor) for node, tensor in arranged))
    for node, tensor in arranged:
        share = specs[node].share
        made[node] = dtensors.around(tensor, share) if share else tensor
    return made


def _check_devices(file: File, specs: Mapping[Node, Spec]) -> None:
    """MPS, for one, has no float64."""
    first = {(spec.device, spec.dtype): node for node, spec in reversed(list(specs.items()))}
    for (device, dtype), node in first.items():
        try:
            torch.empty(0, dtype=dtypes.to_torch(dtype), device=device)
        except TypeError as error:
            raise DeviceError(
                f"{file.paths_of([node.id or 0])[0]} is {dtype}, which {device} cannot hold",
                "send it to 'cpu' with `device`, or convert it with `dtype`",
            ) from error


def fill(file: File, targets: Iterable[tuple[Node, torch.Tensor]]) -> None:
    """Each tensor has its node's shape."""
    direct: list[Request] = []
    rounded: list[Request] = []
    staged = []
    for node, tensor in targets:
        if not node.nbytes or tensor.is_meta:
            continue
        if tensor.shape != node.shape:
            raise AssertionError("a tensor was resized while it was waiting to be filled")
        is_alike = tensor.dtype is dtypes.to_torch(node.dtype)
        permuted = file.permuted.get(node.id) if is_alike else None
        if is_alike and layout.is_addressable(tensor):
            direct.append((node.id, 0, node.nbytes, tensor.data_ptr()))
        elif permuted and layout.is_addressable(torch_private.bare(tensor).permute(permuted.axes)):
            direct.append((permuted.id, 0, node.nbytes, tensor.data_ptr()))
        elif (
            (node.dtype, tensor.dtype) == _ROUNDED
            and file.can_round
            and not isinstance(node, Part)
            and layout.is_addressable(tensor)
        ):
            rounded.append((node.id, 0, node.nbytes, tensor.data_ptr()))
        else:
            staged.append((node, torch_private.bare(tensor)))
    file.read_into(direct)
    if rounded:
        file.read_as_bfloat16(rounded)
    if staged:
        staged_reading.fill(file, staged)
