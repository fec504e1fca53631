"""Makes and fills the tensors and arrays that a survey found."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .. import _core
from .._adapters import torch_private
from .._errors import DeviceError, warn
from .._format import dtypes, paths
from .._format.file import File
from .._format.node import Node, malformed
from .._tensors import composite, layout, reading
from .._tensors.layout import CPU, Blueprint
from .._tensors.placement import Placement
from .._tree import arrays
from .survey import Role, Survey


def can_pin() -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False


def saved_device(node: Node) -> str:
    return str(node.attrs.get("device", "cpu"))


def check_dense(node: Node, path: str) -> None:
    if node.dtype not in _core.DTYPES:
        raise malformed(path, "a tensor cannot hold strings")


class TensorLoader:
    def __init__(
        self,
        file: File,
        placement: Placement,
        *,
        dtype: torch.dtype | None = None,
        mmap: bool = False,
        pin: bool = False,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"`dtype` takes a floating-point torch.dtype, not {dtype!r}")
        if mmap and pin:
            raise ValueError("mapped memory cannot be pinned; pass either mmap or pin_memory")
        if pin and not can_pin():
            warn(f"{file.name}: pin_memory needs an accelerator, so ordinary memory is used")
            pin = False
        self._file, self.placement = file, placement
        self._dtype, self._mmap, self._pin = dtype, mmap, pin
        # What the caller has decided about single tensors.
        self.into: dict[Node, torch.Tensor] = {}
        self.blueprints: dict[Node, Blueprint] = {}
        self.devices: dict[Node, torch.device] = {}

    def converted(self, dtype: torch.dtype) -> torch.dtype:
        # One element of a packed dtype is not one number.
        convertible = dtype.is_floating_point and not str(dtype).endswith("_x2")
        return self._dtype if self._dtype is not None and convertible else dtype

    def _device(self, node: Node, survey: Survey) -> torch.device:
        if node not in self.devices:
            saved = saved_device(node)
            leader = survey.follows.get(node)
            if survey.roles.get(node) is Role.HOST or (node in survey.counters and saved == "cpu"):
                device = CPU
            elif leader is not None and leader in survey.tensors and leader not in survey.follows:
                device = self._device(leader, survey)
            else:
                every_path = [survey.tensors[node], *survey.more_paths.get(node, ())]
                device = self.placement.device_for(saved, every_path, node.nbytes)
            self.devices[node] = device
        return self.devices[node]

    def _blueprint(self, node: Node, survey: Survey) -> Blueprint:
        path = survey.tensors[node]
        check_dense(node, path)
        stored = dtypes.to_torch(node.dtype)
        dtype = stored if node in survey.roles else self.converted(stored)
        strides, offset = node.attrs.get("strides"), node.attrs.get("storage_offset", 0)
        if strides is not None and not (
            type(strides) is tuple
            and len(strides) == len(node.shape)
            and min(strides, default=0) >= 0
        ):
            raise malformed(path, "its strides do not fit its shape")
        if type(offset) is not int or offset < 0:
            raise malformed(path, "its storage offset is not valid")
        storage = node.attrs.get("storage")
        if storage is not None:
            # Tensors that are converted from different dtypes no longer overlap.
            storage = storage, None if dtype is stored else stored
        return Blueprint(dtype, node.shape, self._device(node, survey), strides, storage, offset)

    def _is_as_stored(self, node: Node, plan: Blueprint) -> bool:
        """Whether the bytes of the file, in CPU memory of the core's, are the tensor."""
        return (
            plan.device == CPU
            and plan.strides is None
            and plan.storage is None
            and plan.dtype is dtypes.to_torch(node.dtype)
            and not self._pin
            and not layout.stays_resizable(node.shape)
        )

    def _sort(self, survey: Survey) -> tuple[list[Node], dict[Node, Blueprint]]:
        """The tensors to take as they are stored, and blueprints for the others."""
        as_stored, planned = [], {}
        special = {
            *survey.roles,
            *survey.more_paths,
            *survey.follows,
            *self.into,
            *self.blueprints,
            *self.devices,
        }
        uniform = not (self.placement.depends_on_path or self.placement.depends_on_size)
        last: Any = None  # the latest tensor that was taken as stored for no reason of its own
        for node in survey.tensors:
            if (
                last is not None
                and node.attrs is last.attrs
                and node.dtype is last.dtype
                and node.nbytes > 16
                and node not in special
            ):
                as_stored.append(node)
            elif node not in self.into:
                plan = self.blueprints.get(node) or self._blueprint(node, survey)
                if self._is_as_stored(node, plan):
                    as_stored.append(node)
                    last = node if uniform and node not in special else last
                else:
                    planned[node] = plan
        return as_stored, planned

    def _read_as_stored(self, nodes: list[Node]) -> dict[Node, Any]:
        capsules = self._file.read_new(nodes, self._mmap)
        loaded = dict(zip(nodes, map(torch_private.from_capsule, capsules), strict=True))
        if exotic := {dtype for dtype in {node.dtype for node in nodes} if _core.DTYPES[dtype][1]}:
            for node in nodes:
                if node.dtype in exotic:
                    loaded[node] = loaded[node].view(dtypes.to_torch(node.dtype))
        return loaded

    def load(self, survey: Survey) -> dict[Node, Any]:
        """A tensor for each dense node, and an array for each other dataset that is not inline."""
        as_stored, planned = self._sort(survey)
        self.placement.check_all_matched(path for path, _ in paths.walk(self._file.root))
        loaded = self._read_as_stored(as_stored)
        made = layout.arrange(list(planned.values()), pin=self._pin)
        targets = dict(zip(planned, made, strict=True))
        targets.update({node: into for node, into in self.into.items() if node in survey.tensors})
        reading.fill(self._file, targets.items())
        loaded.update(targets)
        buffers = {node: _buffer_for(node) for node in survey.values}
        self._file.read_into(
            [(n.id, 0, n.nbytes, array.ctypes.data) for n, array in buffers.items()]
        )
        loaded.update(buffers)
        return loaded

    def joined(self, node: Node, path: str, loaded: dict[Node, Any]) -> torch.Tensor:
        """A sparse, quantized or uninitialised tensor, from the parts that `load` gave."""
        components = {name: loaded[child].detach() for name, child in node.items()}
        attrs = node.attrs
        if node.type == "quantized" and any(each.is_meta for each in components.values()):
            raise DeviceError(
                f"{paths.shown(paths.logical(path))} is quantized, which the meta device cannot "
                "hold; send it to 'cpu' with `device`"
            )
        if "values" in components:
            return composite.join(attrs, components, components["values"].device)
        dtype = dtypes.torch_names()[self.converted(dtypes.to_torch(attrs["dtype"]))]
        device = self.placement.named(saved_device(node), paths.logical(path), remap=True)
        return composite.join({**attrs, "dtype": dtype}, components, device)


def _buffer_for(node: Node) -> np.ndarray[Any, Any]:
    is_array = node.type in ("ndarray", "numpy_scalar") and dtypes.to_numpy(node.dtype) is not None
    return arrays.empty_for(node) if is_array else np.empty(node.nbytes, np.uint8)
