"""Whether a saved array fits one of the target's, for the engine and for the kinds alike."""

from __future__ import annotations

from typing import Any

from .._file.descriptions import describe_node
from .._file.entry import Entry
from .._file.node import Node
from .._file.overflow import Conversion
from .findings import TAKE_SHAPE, Kept, Lost, MaybeLost, Mismatch, describe
from .leaf import Fillable, Leaf, is_trained
from .planner import Planner
from .site import HeldAs, Site
from .walk import walk


def can_take(
    planner: Planner, leaf: Leaf, node: Node | None, array: Any, held_as: HeldAs | None = None
) -> bool:
    """An array that is not trained takes another shape on request, if it is empty, or if its
    holder's methods put others in its place.
    """
    if node is None:
        return False
    if leaf.fits(node, array):
        return True
    may_grow = planner.request.takes_attributes or 0 in leaf.spec(array).shape
    return (may_grow or bool(held_as and held_as.is_assigned)) and _could_take(leaf, node, array)


def _could_take(leaf: Leaf, node: Node | None, array: Any) -> bool:
    """Whether it would with attributes=True."""
    return bool(node and not is_trained(leaf, array) and leaf.fits(node, array, any_shape=True))


def rejection(leaf: Leaf, site: Site) -> Mismatch | MaybeLost:
    """The finding for an array that cannot take what the file has."""
    node, array = site.entry.node if site.entry else None, site.obj
    remedy = TAKE_SHAPE if _could_take(leaf, node, array) else ""
    if site.as_attribute:
        return MaybeLost(site, remedy, array)
    return Mismatch(site.path, describe_node(node), describe(array), remedy, site.entry, array)


def conversion(planner: Planner, leaf: Leaf, node: Node, array: Any, path: str) -> Conversion:
    """Of a sharded array, only this rank's box is looked at."""
    dtype, shape = leaf.spec(array)[:2]
    share = leaf.share_like(array, shape, path) if node.is_dense and node.shape == shape else None
    return Conversion(planner.request.file.part(node, share), dtype, path)


def is_equal(planner: Planner, leaf: Leaf, entry: Entry, array: Any) -> bool:
    """Whether an array is known to hold what the file does, but for the rounding to its dtype."""
    node = entry.stored
    if not (isinstance(leaf, Fillable) and node.children is None and leaf.fits(node, array)):
        return False
    is_comparable = node.shape == leaf.spec(array).shape and not leaf.share_of(array, entry.path)
    return is_comparable and leaf.equals(
        array, planner.read(Entry(entry.file, node, entry.path), leaf)
    )


def has_values(planner: Planner, entry: Entry, obj: Any) -> bool:
    """Whether each array in `obj` has the values that the file has for it, or will get them."""
    for below, array, leaf, _ in walk(obj):
        if isinstance(leaf, Leaf) and not planner.find(array).entries:
            saved = entry.find(below, exact=True)
            if saved and not is_equal(planner, leaf, saved.referent(), array):
                return False
    return True


def left_alone(planner: Planner, site: Site, remedy: str) -> Kept | Lost:
    """For what may be another's. Nothing is lost if it has the saved values already."""
    entry = site.entry
    if entry is None or has_values(planner, entry, site.obj):
        return Kept(entry)
    own = f"another {describe(site.obj).removeprefix('a ').removeprefix('an ')}"
    return Lost(site.path, describe_node(entry.node), own, remedy, entry)
