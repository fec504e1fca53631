"""The target's arrays: which are filled, which get new memory, and where each one's values are."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

from .._file import dtypes, paths
from .._file.entry import Entry
from .._file.node import PLACEMENTS, Node
from .._file.overflow import Conversion
from .._report import Difference
from . import registry
from .agenda import MatchPhase
from .draft import Draft
from .findings import Kept, Matched, Missing, Refusal, Restored
from .fitting import can_take, conversion, left_alone, rejection
from .leaf import META, Fillable, Leaf, Trainable, is_trained, memory_of
from .ledger import Ledger
from .placement import Want
from .plan import Converter, Fill
from .planner import FindsViews, Planner, PlansFills
from .site import Site
from .slot import Slot

_BY_ITSELF = (
    "this tensor may belong to another model, so to restore it, put it or its optimizer in the "
    "target too"
)


@dataclasses.dataclass(eq=False)
class _PointTo(Converter):
    array: Any

    def convert(self, saved: Any) -> Any:
        return self.array


def _is_as_saved(leaf: Leaf, entry: Entry, array: Any) -> bool:
    """Whether it is mere data of the saved dtype, and so can stand wherever the saved array did."""
    is_data = entry.record is None and not _was_trained(entry.stored)
    return is_data and not is_trained(leaf, array) and leaf.spec(array).dtype == entry.stored.dtype


def _was_trained(node: Node) -> bool:
    return "parameter" in node.attrs or "requires_grad" in node.attrs


class ArrayMatcher:
    def __init__(self, planner: Planner, draft: Draft, ledger: Ledger) -> None:
        self._planner, self._draft, self._ledger = planner, draft, ledger
        self._replaced: list[tuple[Node, Any]] = []  # old arrays, and what takes their places
        self._by_memory: defaultdict[Any, list[tuple[Node, int]]] = defaultdict(list)
        self._indexed = 0  # how many of the fills that has
        self._saved_storages: set[Any] = set()

    def match(self, leaf: Leaf, site: Site) -> None:
        if not isinstance(leaf, Fillable):
            self._match_held(leaf, site)
        elif site.is_given or site.slot is None:
            self._match_in_place(leaf, site)
        elif leaf.is_matched or site.as_attribute:
            self._planner.later(MatchPhase.HELD_ARRAYS, self._match_held, leaf, site)
        else:
            self._planner.replace(site)

    def _match_in_place(self, leaf: Fillable, site: Site) -> None:
        entry, array, path = site.entry, site.obj, site.path
        self._draft.pair_of(array).paths += (paths.canonical(path),)
        if entry is None:
            self._ledger.add(Missing(path, site.above, array))
            return
        is_like = isinstance(leaf, Trainable) and leaf.is_like(entry, array)
        if not (is_like or can_take(self._planner, leaf, entry.node, array)):
            self._planner.report(rejection(leaf, site))
            return
        if not (leaf.mutable or leaf.fits(entry.stored, array)):  # it cannot be resized
            self._renew(leaf, site, entry.stored)
            return
        self._ledger.add_restored(path, entry.path)
        self.fill(Fill(path, entry, leaf, array, True, is_like))
        if entry.record is not None and isinstance(leaf, PlansFills):
            leaf.match_record(self._planner, site)
        if site.is_given and not leaf.mutable:
            self._draft.parameters.setdefault(entry.stored, array)
        elif site.is_given and _is_as_saved(leaf, entry, array):
            self._draft.given.setdefault(entry.stored, array)

    def fill(self, fill: Fill) -> None:
        path, entry, leaf, array, is_read, is_like, _ = fill
        if share := leaf.share_of(array, path):
            fill = Fill(path, entry, leaf, array, is_read, is_like, share)
        self._ledger.coverage.mark_matched(entry)
        if is_like:
            self._pair(leaf, entry, array, path)
        else:
            self.pair(leaf, entry, array, path)
            self._compare(leaf, entry, array, path)
            fill = leaf.plan_fill(self._planner, fill) if isinstance(leaf, PlansFills) else fill
        self._draft.fills.append(fill)

    def pair(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        """Note that `array` is restored from `entry`, perhaps through load code."""
        draft, node = self._draft, entry.node
        if isinstance(leaf, Trainable):
            leaf.check_target(array, path)
        if leaf.device(array) == META and id(array) not in draft.meta_devices:
            saved = leaf.device_for_meta(array) if isinstance(leaf, Trainable) else None
            saved = saved or (node.device if node else "cpu")
            draft.meta_devices[id(array)] = draft.placement.for_saved(saved, [path])
        if node is not None:
            draft.conversions.append(conversion(self._planner, leaf, node, array, path))
        self._pair(leaf, entry, array, path)

    def _pair(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        draft, node = self._draft, entry.node
        draft.pair_of(array).entries += (entry,)
        if node is not None:
            draft.arrays.setdefault(node, array)
            if _was_trained(identity := entry.record or node) and is_trained(leaf, array):
                draft.parameters.setdefault(identity, array)
                draft.want({node: Want(device=draft.device_of(array, path))})

    def release(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        """Note that a new array from `entry` takes the place of `array`."""
        node, wants = entry.stored, self._draft.wants
        if "family" in node.attrs and not (node in wants and wants[node].family):
            self._draft.want({node: Want(family=leaf)})
        self._replaced.append((node, array))
        self._compare(leaf, entry, array, path)

    def _compare(self, leaf: Leaf, entry: Entry, array: Any, path: str) -> None:
        """Report how an array differs from the saved one, other than in its values."""
        if not (node := entry.stored).is_array:
            return
        dtype, shape = leaf.spec(array)[:2]
        if not leaf.mutable and node.children is None:
            if (dtype, shape) != (node.dtype, node.shape):
                saved = dtypes.describe(node.dtype, node.shape)
                self._ledger.add(Difference(path, saved, leaf.describe(array)))
        elif node.is_dense and dtype != node.dtype:
            self._ledger.add(Difference(paths.join(path, "dtype"), node.dtype, dtype))

    def finish(self) -> dict[Node, Any]:
        """Lets each family look at its fills together. Returns the arrays that need no reading."""
        fills, reused = self._draft.fills, {}
        by_leaf: defaultdict[Any, list[Fill]] = defaultdict(list)
        for fill in fills:
            by_leaf[fill.leaf].append(fill)
        for leaf in {*by_leaf, *(registry.kind_of(array) for _, array in self._replaced)}:
            if isinstance(leaf, FindsViews):
                reused.update(leaf.find_views(self._planner, fills, self._replaced))
        self._share_the_rest(fills)
        self._draft.fills = []
        for leaf, own in by_leaf.items():
            is_checked = isinstance(leaf, PlansFills)
            self._draft.fills += leaf.distinct_fills(self._planner, own) if is_checked else own
        return reused

    def _share_the_rest(self, fills: list[Fill]) -> None:
        """An array that was sharded, and that the target has yet to make, such as an average of a
        parameter. It is sharded like an array of the target that was saved as it was.
        """
        draft = self._draft
        if not (any(fill.share for fill in fills) and (draft.replacements or draft.loads)):
            return
        saved = ((fill.entry.stored, fill) for fill in fills)
        likes = {(node.shape, node.attrs.get(PLACEMENTS)): fill for node, fill in saved}
        steps = [(step.path, step.entry, draft.wants) for step in draft.replacements]
        for step in draft.loads:
            wants: Any = draft.wants if step.is_own_code else step.wants
            steps += ((step.path, entry, wants) for entry in step.entries.values())
        for path, entry, wants in steps:
            for node in (n for n in paths.datasets(entry.stored) if PLACEMENTS in n.attrs):
                want = wants.get(node, Want())
                if (
                    want.share
                    or node in draft.arrays
                    or (want.beside is not None and not want.is_fallback)
                ):
                    continue
                if like := likes.get((node.shape, node.attrs[PLACEMENTS])):
                    share = like.leaf.share_like(like.array, node.shape, path)
                    wants[node] = want.updated(Want(share=share, beside=like.array, path=path))
                else:
                    problem = f"{paths.shown(path)} holds a sharded tensor that the target lacks"
                    self._planner.report(
                        Refusal(problem, "put a DTensor of its shape in its place")
                    )

    def is_filled(self, array: Any) -> bool:
        """Also through another object on the same memory."""
        leaf, is_paired = registry.kind_of(array), bool(self._planner.find(array).entries)
        if is_paired or not isinstance(leaf, Leaf):
            return is_paired
        shape = leaf.spec(array).shape
        return any(node.shape == shape and not at for node, at in self._bases(leaf, array))

    def _bases(self, leaf: Leaf, array: Any) -> list[tuple[Node, int]]:
        """The node of each filled array on the same allocation, and how far this one is past it."""
        for fill in self._draft.fills[self._indexed :]:
            node = fill.entry.stored
            self._saved_storages.add(node.attrs.get("storage", node))
            if memory := memory_of(fill.leaf, fill.array):
                self._by_memory[memory[0]].append((node, memory[1]))
        self._indexed = len(self._draft.fills)
        allocation, own = memory_of(leaf, array) or (None, 0)
        return [(node, own - start) for node, start in self._by_memory.get(allocation, ())]

    def _is_view_as_saved(self, leaf: Leaf, node: Node, array: Any, slot: Slot | None) -> bool:
        """Whether it is a view of an array that is filled, as it was when it was saved."""
        bases, storage = self._bases(leaf, array), node.attrs.get("storage", node)
        if not bases or storage not in self._saved_storages or leaf.device(array) == META:
            return False
        same = [(base, at) for base, at in bases if base.attrs.get("storage", base) == storage]
        if not same:  # a list of views follows the order of the layers, which may have changed
            return node in self._draft.arrays and slot is not None and slot.depth > 0
        start = node.attrs.get("storage_offset", 0)
        spec = leaf.spec(array)
        return (spec.shape, spec.strides) == (node.shape, node.attrs.get("strides")) and any(
            at == start - base.attrs.get("storage_offset", 0) for base, at in same
        )

    def _match_held(self, leaf: Leaf, site: Site) -> None:
        """An array that cannot be written, or whose memory other code may be using."""
        planner, entry, array = self._planner, site.entry, site.obj
        pair, trained = planner.find(array), is_trained(leaf, array)
        if entry is None or (entry.node is None and isinstance(leaf, Fillable)):
            if not site.as_attribute:
                planner.report(Missing(site.path, site.above, array))
        elif pair.paths and (entry.node in self._draft.arrays or not pair.entries):
            self._match_pointer(leaf, site, self._draft.arrays.get(entry.stored, array))
        elif trained and isinstance(leaf, PlansFills) and leaf.is_parameter(planner, site):
            self._match_in_place(leaf, site)
        elif entry.is_array and self._is_view_as_saved(leaf, entry.stored, array, site.slot):
            planner.report(Kept(entry), Restored(site.path, entry.path))
        elif trained and not (site.held_as and site.held_as.is_assigned):
            planner.report(left_alone(planner, site, _BY_ITSELF))
        elif can_take(planner, leaf, entry.node, array, site.held_as):
            self._renew(leaf, site, entry.stored)
        else:
            planner.report(rejection(leaf, site))

    def _match_pointer(self, leaf: Leaf, site: Site, saved: Any) -> None:
        """It is an array that has a path of its own. When it was saved, it was `saved`."""
        planner, array = self._planner, site.obj
        memory = memory_of(registry.kind_of(saved), saved)
        if saved is array or (memory_of(leaf, array) or id(array)) == memory:
            planner.report(Matched(site.entry))
        elif site.slot and not site.slot.depth and not is_trained(leaf, array):
            planner.replace(site, _PointTo(saved))
        else:  # it follows how the model is built, which may have changed
            there, here = (next(iter(planner.find(a).paths), "") for a in (saved, array))
            difference = Difference(site.path, f"the tensor {there}", f"the tensor {here}")
            planner.report(Matched(site.entry), difference)

    def _renew(self, leaf: Leaf, site: Site, node: Node) -> None:
        """The new array has the device of the old one, and follows its model to another dtype."""
        array, wants = site.obj, {}
        if leaf.mutable:
            wants = dict.fromkeys(paths.datasets(node), Want(beside=array, path=site.path))
        if leaf.is_matched and node.children is None:
            dtype = None if self._has_changed_dtype(leaf, site, node) else leaf.spec(array).dtype
            share = leaf.share_like(array, node.shape, site.path)
            wants[node] = wants.get(node, Want())._replace(family=leaf, dtype=dtype, share=share)
            part = self._planner.request.file.part(node, share)
            self._draft.conversions += [Conversion(part, dtype, site.path)] if dtype else []
        converter = leaf.converter(array) if isinstance(leaf, PlansFills) else None
        self._planner.replace(site, converter, wants)

    def _has_changed_dtype(self, leaf: Leaf, site: Site, node: Node) -> bool:
        """Whether the saved run chose its dtype: methods assign it, and the model is as it was."""
        if leaf.spec(site.obj).dtype == node.dtype or not site.held_as:
            return False
        family: Any = registry.kind_of(site.beside)
        return site.held_as.is_assigned and all(
            saved.node and saved.node.dtype == family.spec(site.beside).dtype
            for saved in self._planner.find(site.beside).entries
        )
