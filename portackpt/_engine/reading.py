"""Decides what each array of a survey becomes, and has its family read it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from .. import _core
from .._file.node import Node, malformed
from . import refusals, registry
from .kind import Role
from .leaf import CPU, META, Leaf, Memory, Spec
from .overflow import Conversion, can_overflow, refuse_overflow
from .placement import Placement
from .survey import Existing, Survey
from .trust import Trust


@dataclasses.dataclass(frozen=True)
class Options:
    """How to turn entries into objects."""

    trust: Trust = dataclasses.field(default_factory=Trust)
    placement: Placement = dataclasses.field(default_factory=Placement)
    rebuild: bool = True
    arrays: Leaf | None = None  # by default, each is of the family that it was saved from
    dtype: str | None = None  # for floating-point tensors
    memory: Memory = Memory.FASTEST
    existing: Existing | None = None

    def converted(self, dtype: str) -> str:
        # One element of a packed dtype is not one number.
        is_float = dtype.startswith(("float", "bfloat")) and not dtype.endswith("_x2")
        return self.dtype if self.dtype and is_float else dtype


class ArrayReader:
    def __init__(self, survey: Survey, options: Options) -> None:
        self._survey, self._options = survey, options
        self.loaded: dict[Node, Any] = {}  # what is put here beforehand is not read
        # What the caller has decided about single arrays: fields of their specs.
        self.overrides: defaultdict[Node, dict[str, Any]] = defaultdict(dict)
        self.families: dict[Node, Leaf] = {}

    def leaf_for(self, node: Node, path: str) -> Leaf:
        wanted = self.families.get(node) or self._options.arrays
        if wanted is not None and self._survey.roles.get(node) is not Role.HOST:
            return wanted
        family = node.attrs.get("family", "")
        family = family if registry.package_for(family) else node.type
        own = registry.named(family)
        if isinstance(own, Leaf):
            return own
        if wanted is None and family != node.type and not self._options.rebuild:
            return registry.leaf("ndarray", "an array")
        if wanted is None:
            raise refusals.unknown_type(family, path)
        return wanted

    def _device(self, node: Node) -> str:
        survey, placement = self._survey, self._options.placement
        if node in self.overrides and "device" in self.overrides[node]:
            return str(self.overrides[node]["device"])
        if survey.roles.get(node) is Role.HOST:
            return CPU
        parameter, move = survey.parameters.get(node), None
        is_placed = parameter in survey.arrays or parameter in self.overrides
        if parameter and is_placed and parameter not in survey.parameters:
            move = parameter.device, self._device(parameter)
        device = placement.for_state(node.device, move, is_counter=node in survey.counters)
        every_path = [survey.arrays[node], *survey.more_paths.get(node, ())]
        device = device or placement.for_saved(node.device, every_path, node.nbytes)
        self.overrides[node]["device"] = device  # a `map_location` function is asked only once
        return device

    def spec(self, node: Node, leaf: Leaf) -> Spec:
        path, attrs = self._survey.arrays[node], node.attrs
        if node.dtype not in _core.DTYPES:
            raise malformed(path, f"a {node.type} cannot hold strings")
        strides, offset = attrs.get("strides"), attrs.get("storage_offset", 0)
        if strides is not None and (len(strides) != len(node.shape) or min(strides, default=0) < 0):
            raise malformed(path, "its strides do not fit its shape")
        if offset < 0:
            raise malformed(path, "its storage offset is not valid")
        is_exact = node in self._survey.roles or not node.is_dense
        dtype = node.dtype if is_exact else self._options.converted(node.dtype)
        device = self._device(node) if leaf.mutable else leaf.default_device
        if not leaf.mutable and device != CPU:
            device = self._options.placement.asked_for(node.device, [path], node.nbytes) or device
        spec = Spec(dtype, node.shape, device, strides, None, offset)
        spec = spec._replace(**self.overrides.get(node, {}))
        if "storage" not in attrs or spec.strides != strides:
            return spec._replace(offset=0)
        # Arrays that are converted from different dtypes no longer overlap.
        origin = None if spec.dtype == node.dtype else node.dtype
        return spec._replace(storage=(attrs["storage"], origin))

    def read(self, without: Collection[Node] = ()) -> None:
        survey, placement = self._survey, self._options.placement
        survey.file.require(survey.arrays)
        batches: defaultdict[Leaf, tuple[list[Node], dict[Node, Spec]]]
        batches = defaultdict(lambda: ([], {}))
        special = {
            *survey.roles,
            *survey.more_paths,
            *survey.parameters,
            *self.overrides,
            *self.families,
            *self.loaded,
            *without,
        }
        # The latest array that was taken as stored for no reason of its own. Most are just like it.
        pattern, as_stored = Node({}), []
        for node, path in survey.arrays.items():
            if node.attrs is pattern.attrs and node.dtype is pattern.dtype and node not in special:
                as_stored.append(node)
            elif node not in self.loaded and node not in without:
                leaf = self.leaf_for(node, path)
                spec = self.spec(node, leaf)
                if spec != Spec(node.dtype, node.shape):
                    batches[leaf][1][node] = spec
                    continue
                batches[leaf][0].append(node)
                if placement.is_uniform and node not in special:
                    pattern, as_stored = node, batches[leaf][0]
        for leaf, (plain, specs) in batches.items():
            self.loaded.update(leaf.read(survey.file, plain, specs, self._options.memory))
            if self._options.dtype:  # a finite result spares a second look at the file
                doubtful = [
                    Conversion(node, spec.dtype, survey.arrays[node])
                    for node, spec in specs.items()
                    if can_overflow(node.dtype, spec.dtype)
                    and spec.device != META
                    and not (spec.dtype == "bfloat16" and node.id in survey.file.fit_bfloat16)
                    and not leaf.is_finite(self.loaded[node])
                ]
                refuse_overflow(survey.file, doubtful, "load it without `dtype`")
