"""The target's arrays: which are filled, which get new memory, and where each one's values are."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from .._file import dtypes, paths
from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.node import Node
from . import registry
from .agenda import MatchPhase
from .findings import TAKE_SHAPE, describe
from .leaf import META, Fill, Leaf
from .overflow import Conversion
from .site import HeldAs, Site, Slot
from .walk import walk

if TYPE_CHECKING:
    from .match import Matcher

_BY_ITSELF = "if it is this run's to change, put it or its optimizer in the target too"


class ArrayMatcher:
    """Arrays are known by their ids."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self.paths: defaultdict[int, list[str]] = defaultdict(list)  # canonical, in the target
        self.sources: dict[int, list[Entry]] = {}  # of those that stay the objects that they are
        self.old: list[
            tuple[Node, Any]
        ] = []  # those that are replaced, with what takes their place
        # For the parameters of a model that has them in another order than the file: which model,
        # and each one's position in the file and in the target.
        self.moved: dict[int, tuple[int, int, int]] = {}
        self.rejected: set[int] = set()
        self.by_node: dict[Node, Any] = {}
        self.parameters: dict[Node, Any] = {}  # those that were trained, by their node or record
        self._by_memory: defaultdict[Any, list[tuple[Node, int]]] = defaultdict(list)
        self._indexed: Counter[Leaf] = Counter()  # how many of each family's fills that has
        self._saved_storages: set[Any] = set()

    def match(self, leaf: Leaf, site: Site) -> None:
        if site.is_given or site.slot is None:
            self._match_in_place(leaf, site)
        elif leaf.mutable or site.as_attribute:
            self._matcher.agenda.add(MatchPhase.HELD_ARRAYS, self._match_held, leaf, site)
        else:
            self._matcher.replace(site)

    def can_take(
        self, leaf: Leaf, node: Node | None, array: Any, held_as: HeldAs | None = None
    ) -> bool:
        """An array that is not trained takes another shape on request, if it is empty, or if its
        holder's methods put others in its place.
        """
        if node is None:
            return False
        if leaf.fits(node, array):
            return True
        may_grow = self._matcher.takes_attributes or 0 in leaf.spec(array).shape
        may_grow = may_grow or bool(held_as and held_as.is_assigned)
        return may_grow and self.could_take(leaf, node, array)

    def could_take(self, leaf: Leaf, node: Node | None, array: Any) -> bool:
        """Whether it would with attributes=True."""
        return bool(node and not leaf.is_trained(array) and leaf.fits(node, array, any_shape=True))

    def reject(self, leaf: Leaf, site: Site) -> None:
        node = site.entry.node if site.entry else None
        self.rejected.add(id(site.obj))
        remedy = TAKE_SHAPE if self.could_take(leaf, node, site.obj) else ""
        if site.as_attribute:
            self._matcher.coverage.leave(site, remedy)
        else:
            self._matcher.mismatched(site, describe_node(node), remedy=remedy)

    def _match_in_place(self, leaf: Leaf, site: Site) -> None:
        matcher, entry, array, path = self._matcher, site.entry, site.obj, site.path
        self.paths[id(array)].append(paths.canonical(path))
        if entry is None:
            matcher.lacks(array, path, site.above)
        elif (is_like := leaf.is_like(entry, array)) or self.can_take(leaf, entry.node, array):
            matcher.coverage.consume(entry)
            matcher.findings.restored(path, entry.path)
            self.fill(leaf, Fill(entry, array, path, is_like=is_like))
            if entry.record is not None:
                leaf.match_record(matcher, site)
        else:
            self.reject(leaf, site)

    def fill(self, leaf: Leaf, fill: Fill) -> None:
        if fill.is_like:
            self._note(leaf, fill.entry, fill.array, fill.path)
            self._matcher.plan.fills[leaf].append(fill)
            return
        self.note_source(leaf, fill.entry, fill.array, fill.path)
        self.compare(leaf, fill.entry, fill.array, fill.path)
        leaf.plan_fill(self._matcher, fill)

    def convert(self, node: Node, dtype: str, path: str) -> None:
        """Note that the saved values will be converted, so that they are checked first."""
        values = node.get("values") if node.type == "sparse" else node
        if values and values.children is None:
            self._matcher.plan.conversions.append(Conversion(values, dtype, path))

    def let_go(self, leaf: Leaf, node: Node, array: Any) -> None:
        self.old.append((node, array))
        self._matcher.plan.fills.setdefault(leaf, [])  # so that its `check_fills` is called

    def note_source(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        """Note that `array` is restored from `entry`, perhaps through load code."""
        matcher, node = self._matcher, entry.node
        leaf.check_target(array, path)
        if leaf.device(array) == META and id(array) not in matcher.plan.meta_devices:
            device = matcher.placement.for_saved(node.device if node else "cpu", [path])
            matcher.plan.meta_devices[id(array)] = device
        if node is not None:
            self.convert(node, leaf.spec(array).dtype, path)
        self._note(leaf, entry, array, path)

    def _note(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        matcher, node = self._matcher, entry.node
        self.sources.setdefault(id(array), []).append(entry)
        if node is not None:
            self.by_node.setdefault(node, array)
            attrs = (identity := entry.record or node).attrs
            if ("parameter" in attrs or "requires_grad" in attrs) and leaf.is_trained(array):
                self.parameters.setdefault(identity, array)
                matcher.plan.values.arrays.overrides[node]["device"] = self.device_of(array, path)

    def compare(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        """Report how an array differs from the saved one, other than in its values."""
        node, differs = entry.stored, self._matcher.findings.differs
        if not node.is_array:
            return
        dtype, shape = leaf.spec(array)[:2]
        if not leaf.mutable and node.children is None:
            if (dtype, shape) != (node.dtype, node.shape):
                differs(path, dtypes.describe(node.dtype, node.shape), leaf.describe(array))
        elif node.is_dense and dtype != node.dtype:
            differs(paths.join(path, "dtype"), node.dtype, dtype)

    def check_tie(self, one: Fill, other: Fill) -> None:
        """Two arrays that are the same memory can only take the same values."""
        if not self._matcher.file.have_same_values(one.entry.stored, other.entry.stored):
            self._matcher.findings.tied(one.path, other.path)

    def is_filled(self, array: Any) -> bool:
        """Also through another object on the same memory."""
        leaf = registry.kind_of(array)
        if id(array) in self.sources or not isinstance(leaf, Leaf):
            return id(array) in self.sources
        shape = leaf.spec(array).shape
        return any(
            node.shape == shape and not distance for node, distance in self._bases(leaf, array)
        )

    def device_of(self, array: Any, path: str) -> str:
        """Where the array will be once the target has been moved."""
        leaf: Any = registry.kind_of(array)
        matcher = self._matcher
        return str(
            matcher.plan.meta_devices.get(id(array))
            or matcher.placement.by_path(self.paths.get(id(array)) or [path])
            or leaf.device(array)
        )

    def put_on(self, entry: Entry, device: str) -> None:
        """Have the new arrays of an entry made on a device."""
        for node in paths.datasets(entry.stored) if device != META else ():
            self._matcher.plan.values.arrays.overrides[node].setdefault("device", device)

    def _bases(self, leaf: Leaf, array: Any) -> list[tuple[Node, int]]:
        """The node of each filled array on the same allocation, and how far this one is past it."""
        for family, fills in self._matcher.plan.fills.items():
            for entry, other, *_ in fills[self._indexed[family] :]:
                node = entry.stored
                self._saved_storages.add(node.attrs.get("storage", node))
                if memory := family.memory_of(other):
                    self._by_memory[memory[0]].append((node, memory[1]))
            self._indexed[family] = len(fills)
        allocation, own = leaf.memory_of(array) or (None, 0)
        return [(node, own - start) for node, start in self._by_memory.get(allocation, ())]

    def _is_view_as_saved(self, leaf: Leaf, node: Node, array: Any, slot: Slot | None) -> bool:
        """Whether it is a view of an array that is filled, as it was when it was saved."""
        bases, storage = self._bases(leaf, array), node.attrs.get("storage", node)
        if not bases or storage not in self._saved_storages or leaf.device(array) == META:
            return False
        same = [(base, at) for base, at in bases if base.attrs.get("storage", base) == storage]
        if not same:  # a list of views follows the order of the layers, which may have changed
            return node in self.by_node and slot is not None and slot.depth > 0
        start = node.attrs.get("storage_offset", 0)
        spec = leaf.spec(array)
        return (spec.shape, spec.strides) == (node.shape, node.attrs.get("strides")) and any(
            at == start - base.attrs.get("storage_offset", 0) for base, at in same
        )

    def _match_held(self, leaf: Leaf, site: Site) -> None:
        """An array that the caller has not given us. Other code may be using its memory."""
        matcher, entry, array = self._matcher, site.entry, site.obj
        is_member = id(array) in self.paths
        if entry is None or entry.node is None:
            if not site.as_attribute:
                matcher.lacks(array, site.path, site.above)
        elif is_member and (entry.node in self.by_node or id(array) not in self.sources):
            self._match_pointer(leaf, site, self.by_node.get(entry.node, array))
        elif leaf.is_trained(array) and leaf.is_parameter(matcher, site):
            self._match_in_place(leaf, site)
        elif entry.is_array and self._is_view_as_saved(leaf, entry.node, array, site.slot):
            matcher.coverage.excuse(entry)
            matcher.findings.restored(site.path, entry.path)
        elif leaf.is_trained(array) and not (site.held_as and site.held_as.is_assigned):
            self.leave_alone(site, _BY_ITSELF)
        elif self.can_take(leaf, entry.node, array, site.held_as):
            self._renew(leaf, site, entry)
        else:
            self.reject(leaf, site)

    def leave_alone(self, site: Site, remedy: str) -> None:
        """For what may be another's. Nothing is lost if it has the saved values already."""
        matcher, entry = self._matcher, site.entry
        matcher.coverage.excuse(entry)
        if entry and not self.has_values(entry, site.obj):
            own = f"another {describe(site.obj).removeprefix('a ').removeprefix('an ')}"
            matcher.findings.lost(site.path, describe_node(entry.node), own, remedy)

    def has_values(self, entry: Entry, obj: Any) -> bool:
        """Whether each array in `obj` has the values that the file has for it, or will get them."""
        for below, array, leaf, _ in walk(obj):
            if isinstance(leaf, Leaf) and id(array) not in self.sources:
                saved = entry.follow(below)
                if saved and not leaf.has_values(self._matcher, saved.referent(), array):
                    return False
        return True

    def _match_pointer(self, leaf: Leaf, site: Site, saved: Any) -> None:
        """It is an array that has a path of its own. When it was saved, it was `saved`."""
        matcher, array = self._matcher, site.obj
        family: Any = registry.kind_of(saved)
        if saved is array or (leaf.memory_of(array) or id(array)) == family.memory_of(saved):
            matcher.coverage.consume(site.entry)
        elif site.slot and not site.slot.depth and not leaf.is_trained(array):
            matcher.replace(site, lambda _: saved)
        else:  # it follows how the model is built, which may have changed
            matcher.coverage.consume(site.entry)
            there, here = (next(iter(self.paths.get(id(a), ())), "") for a in (saved, array))
            matcher.findings.differs(site.path, f"the tensor {there}", f"the tensor {here}")

    def _renew(self, leaf: Leaf, site: Site, entry: Entry) -> None:
        """The new array has the device of the old one, and follows its model to another dtype."""
        matcher, array, node = self._matcher, site.obj, entry.stored
        matcher.replace(site, leaf.converter(node, array))
        if leaf.mutable:
            self.put_on(entry, self.device_of(array, site.path))
            if node.is_dense:
                matcher.plan.values.arrays.families[node] = leaf
            if node.is_dense and not self._has_changed_dtype(site, node):
                matcher.plan.values.arrays.overrides[node]["dtype"] = leaf.spec(array).dtype
                self.convert(node, leaf.spec(array).dtype, site.path)

    def _has_changed_dtype(self, site: Site, node: Node) -> bool:
        """Whether the saved run chose its dtype: methods assign it, and the model is as it was."""
        leaf: Any = registry.kind_of(site.obj)
        if leaf.spec(site.obj).dtype == node.dtype or not site.held_as:
            return False
        beside = [(entry.node, site.beside) for entry in self.sources.get(id(site.beside), ())]
        return site.held_as.is_assigned and all(
            saved and saved.dtype == leaf.spec(weight).dtype for saved, weight in beside
        )
