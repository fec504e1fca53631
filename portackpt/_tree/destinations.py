"""Where `device` sends each tensor of a live tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._errors import DeviceError
from .._format import names, paths
from .._tensors import identity
from .._tensors.placement import Placement
from . import modules, optimizers
from .walk import Visit, tensors_in, walk


class Destination(NamedTuple):
    tensor: torch.Tensor
    path: str
    device: torch.device


def _side_attributes(obj: Any) -> dict[str, Any]:
    """Those of a tensor or a container, which have no paths, such as a parameter's `main_grad`."""
    if isinstance(obj, torch.Tensor):
        return identity.attributes_of(obj)
    return getattr(obj, "__dict__", {}) if isinstance(obj, (dict, list, tuple)) else {}


class Destinations:
    """`decided` gives devices by tensor id. A meta tensor that is not in it has nothing to move."""

    def __init__(
        self, tree: Any, placement: Placement, decided: Mapping[int, torch.device] | None = None
    ) -> None:
        self._placement = placement
        self.paths: list[str] = []
        self.objects: list[Visit] = []  # modules, optimizers and dicts
        self.attribute_tables: list[tuple[str, dict[str, Any]]] = []
        homes: defaultdict[int, list[Visit]] = defaultdict(list)
        for visit in walk(tree):
            self.paths.append(visit.path)
            if visit.kind is None:
                homes[id(visit.obj)].append(visit)
            elif visit.kind.stateful or isinstance(visit.obj, dict):
                self.objects.append(visit)
            if attributes := _side_attributes(visit.obj):
                self.attribute_tables.append((visit.path, attributes))
        owned = set(homes)
        for path, attributes in self.attribute_tables:
            for visit in walk(attributes, path):
                if visit.kind is None and id(visit.obj) not in owned:
                    homes[id(visit.obj)].append(visit)
        self.tensors: dict[int, Destination] = {}
        for key, visits in homes.items():
            tensor, path = visits[0].obj, visits[0].path
            device = placement.by_path(visit.path for visit in visits) or tensor.device
            if decided is not None and tensor.is_meta:
                device = decided.get(key, tensor.device)
            elif tensor.is_meta and device.type != "meta":
                raise DeviceError(
                    f"{paths.shown(path)} is a meta tensor, so it has no data to put on {device}; "
                    "fill it with `restore` first"
                )
            self.tensors[key] = Destination(tensor, path, device)
        for visit in self.objects:
            self._place_optimizer_state(visit)

    def _place_optimizer_state(self, visit: Visit) -> None:
        if visit.kind is optimizers.OPTIMIZER:
            states = visit.obj.state
        elif isinstance(visit.obj, dict) and optimizers.is_state_dict(visit.obj):
            states = visit.obj["state"]
        else:
            return
        for owner, state in states.items() if isinstance(states, dict) else ():
            leader = self.tensors.get(id(owner))
            for path, tensor in tensors_in(state):
                own = self.tensors[id(tensor)]
                if path in optimizers.COUNTERS and tensor.is_cpu:
                    self.tensors[id(tensor)] = own._replace(device=tensor.device)
                elif leader is not None and not tensor.is_meta:
                    moves = leader.device != leader.tensor.device
                    device = leader.device if moves else tensor.device
                    self.tensors[id(tensor)] = own._replace(device=device)

    def device_attributes(self) -> Iterator[tuple[torch.nn.Module, str, torch.device]]:
        """Each `torch.device` attribute of a module that `device` covers, with its new value."""
        for path, module, kind, _ in self.objects:
            for name, value in (
                modules.plain_attributes(module).items() if kind is modules.MODULE else ()
            ):
                if isinstance(value, torch.device):
                    new = self._placement.by_path([paths.join(path, names.escape(name))])
                    if new is not None:
                        yield module, name, new

    def optimizers(self) -> dict[str, Any]:
        return {v.path: v.obj for v in self.objects if v.kind is optimizers.OPTIMIZER}
