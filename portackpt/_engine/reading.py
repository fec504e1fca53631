"""Decides what each array of a survey becomes, and has its family read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .. import _core
from .._file.columns.rows import Cell
from .._file.dtype_ranges import can_overflow
from .._file.node import Node, malformed
from .._file.overflow import Conversion, refuse_overflow
from . import refusals, registry
from .kind import Role
from .leaf import CPU, META, Leaf, Spec
from .placement import Want
from .survey import Survey

_AS_SAVED = Want()


class ArrayReader:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._options = survey, survey.options
        self.loaded: dict[Node, Any] = {}  # what is put here beforehand is not read
        self.wants: Mapping[Node, Want] = {}  # what the caller has decided about single arrays
        self._devices: dict[Node, str] = {}  # a `map_location` function is asked only once

    def leaf_for(self, node: Node, path: str) -> Leaf:
        wanted = self.wants.get(node, _AS_SAVED).family or self._options.arrays
        if wanted is not None and self._survey.roles.get(node) is not Role.HOST:
            return wanted
        family = node.attrs.get("family", "")
        is_known = isinstance(registry.BY_NAME.get(family), Leaf) or registry.package_for(family)
        family = family if is_known else node.type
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
        if known := self.wants.get(node, _AS_SAVED).device or self._devices.get(node):
            return known
        if survey.roles.get(node) is Role.HOST:
            return CPU
        parameter, move = survey.parameters.get(node), None
        is_placed = parameter in survey.arrays or parameter in self.wants
        if parameter and is_placed and parameter not in survey.parameters:
            move = parameter.device, self._device(parameter)
        device = placement.for_state(node.device, move, is_counter=node in survey.counters)
        every_path = [survey.arrays[node], *survey.more_paths.get(node, ())]
        device = device or placement.for_saved(node.device, every_path, node.nbytes)
        return self._devices.setdefault(node, device)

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
        want = self.wants.get(node, _AS_SAVED)
        if share := want.share:
            return Spec(want.dtype or dtype, share.size, want.device or device, share=share)
        own = strides if want.strides is None else want.strides or None
        spec = Spec(want.dtype or dtype, node.shape, want.device or device, own, None, offset)
        if "storage" not in attrs or spec.strides != strides:
            return spec._replace(offset=0)
        # Arrays that are converted from different dtypes no longer overlap.
        origin = None if spec.dtype == node.dtype else node.dtype
        return spec._replace(storage=(attrs["storage"], origin))

    def parts(self, nodes: Iterable[Node]) -> set[Node]:
        """What this rank reads of these datasets."""
        part, wants = self._survey.file.part, self.wants
        return {part(node, wants[node].share) if node in wants else node for node in nodes}

    def read(self, without: Collection[Node] = ()) -> None:
        survey, placement = self._survey, self._options.placement
        survey.file.require(survey.arrays)
        if survey.file.columns:  # what is wanted of a column is wanted of its cells
            cells = (n for n in survey.arrays if isinstance(n, Cell) and n.column in self.wants)
            self.wants = {**{cell: self.wants[cell.column] for cell in cells}, **self.wants}
        batches: defaultdict[Leaf, tuple[list[Node], dict[Node, Spec]]]
        batches = defaultdict(lambda: ([], {}))
        special = {
            *survey.roles,
            *survey.more_paths,
            *survey.parameters,
            *self.wants,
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
                    and (node.id, spec.dtype) not in survey.file.fitting
                    and not leaf.is_finite(self.loaded[node])
                ]
                refuse_overflow(survey.file, doubtful, "load it without `dtype`")
