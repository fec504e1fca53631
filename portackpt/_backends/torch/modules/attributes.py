"""What a module has beside its state dict: plain attributes and non-persistent buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .... import _core
from ...._engine import trust
from ...._engine.agenda import MatchPhase
from ...._engine.findings import Lost
from ...._engine.fitting import can_take, has_values, is_equal
from ...._engine.kind import Kind
from ...._engine.plan import Fill
from ...._engine.planner import Planner
from ...._engine.site import Site
from ...._file import names, paths
from ...._file.descriptions import with_article
from ...._file.entry import Entry
from ...._file.node import OBJECT, holds_arrays
from ...._report import Difference
from ...python import attributes, policy
from ...python.class_code import Attribute
from ...python.validation import library_methods
from .. import copies, dtypes, hooks, torch_private
from ..tensors import TENSOR
from . import structure

_COMPARED = 1 << 16  # elements
_AS_ATTRIBUTE = "to have a hook's state restored, also keep the hook in an attribute of the module"
# These describe the process, or follow from the module's members.
_OF_AN_RNN = (torch_private.FLAT_WEIGHTS, torch_private.FLAT_WEIGHT_REFERENCES)
_BOOKKEEPING = frozenset({"_is_hf_initialized", "_size", *_OF_AN_RNN})


def match(
    planner: Planner, kind: Kind, site: Site, as_state: dict[str, Entry], *, mode: bool
) -> None:
    """`as_state` has attributes that the file has in the state dict. `training` needs `mode`."""
    module, entry = site.obj, site.entry
    saved = entry.attributes() if entry else {}
    if entry:
        saved.update((name, child) for name, child in entry.children.items() if child.is_attribute)
        _compare_classes(planner, kind, site, entry)
        if (tables := entry.stored.at(f"{OBJECT}/.hooks")) and holds_arrays(tables):
            planner.later(MatchPhase.LAST, _compare_hooks, planner, site, Entry(entry.file, tables))
    methods = library_methods(module.__class__)
    own = {
        key: value
        for key, value in structure.plain_attributes(module).items()
        if key not in structure.GUARDED
        and key not in _BOOKKEEPING
        and (mode or key != "training")
        and not (key in methods or key.startswith("__"))
    }
    for key in (*_BOOKKEEPING, structure.TABLE_KEYS):
        saved.pop(key, None)
    transient = getattr(module, torch_private.NON_PERSISTENT, ())
    for key in sorted(transient) if entry and entry.node else ():
        _match_buffer(planner, site, key, own, saved)
    attributes.match_all(planner, kind, site, own, saved | as_state)
    if torch_private.buffers(module) and not planner.request.keeps_attributes:
        planner.later(MatchPhase.LAST, _check_derived_buffers, planner, site)


def _check_derived_buffers(planner: Planner, site: Site) -> None:
    """A table that is computed from a changed setting would undo half of the change."""
    caches = getattr(site.obj, torch_private.NON_PERSISTENT, ())
    for key, buffer in torch_private.buffers(site.obj).items():
        saved, held_as = planner.find(buffer).entries, Attribute(site.obj, key)
        setting = saved and policy.changed_setting(planner, held_as, surely=True)
        is_table = setting and (key in caches or not held_as.writers)
        if saved and is_table and not is_equal(planner, TENSOR, saved[0], buffer):
            attributes.refuse_derived(
                planner, paths.join(site.path, names.escape(key)), str(setting)
            )


def _check_constant(
    planner: Planner, saved: Entry, held_as: Attribute, buffer: Any, path: str
) -> None:
    """A table that only the constructor makes is garbage after `to_empty`, with no other sign.

    It may have been computed on another device or in another dtype, so only its start is compared,
    and only roughly.
    """
    node = saved.stored
    is_plain = node.is_dense and copies.is_ordinary(buffer) and not copies.is_freed(buffer)
    if not (is_plain and node.shape == buffer.shape and node.nbytes and TENSOR.fits(node, buffer)):
        return
    if _core.DTYPES[node.dtype][1]:  # torch cannot compute with all of these
        return
    if held_as.writers or planner.find(buffer).entries or policy.changed_setting(planner, held_as):
        return
    dtype = dtypes.to_torch(node.dtype)
    raw = bytearray(saved.file.raw(node, 0, min(node.nbytes, _COMPARED * dtype.itemsize)))
    theirs = torch.frombuffer(raw, dtype=dtype)
    own = buffer.detach().flatten()[: len(theirs)].cpu()
    wide = torch.complex128 if own.is_complex() else torch.float64
    if not torch.allclose(own.to(wide), theirs.to(own.dtype).to(wide), 0.02, 0.01, equal_nan=True):
        remedy = (
            "if to_empty() has erased its values, remove that call; otherwise pass "
            "attributes=True to take the saved values"
        )
        planner.report(Lost(path, "a non-persistent buffer", "has different values", remedy))


def _compare_hooks(planner: Planner, site: Site, saved: Entry) -> None:
    own = hooks.take_tables(structure.without_sharding(vars(site.obj)), structure.HOOK_TABLES).get(
        "hooks"
    )
    where = paths.join(site.path, ".hooks")
    if not (planner.request.excludes(where) or has_values(planner, saved, own)):
        planner.report(Lost(where, "a hook with state", "has different state", _AS_ATTRIBUTE))


def _compare_classes(planner: Planner, kind: Kind, site: Site, entry: Entry) -> None:
    if entry.class_name is not None:
        saved = entry.class_name.rpartition(".")[2]
        current = trust.full_name(kind.class_of(site.obj)).rpartition(".")[2]
        if saved != current:
            planner.report(Difference(site.path, with_article(saved), with_article(current)))


def _match_buffer(
    planner: Planner, site: Site, key: str, own: dict[str, Any], saved: dict[str, Entry]
) -> None:
    """One that is not persistent is left alone, unless it is state or would have no data."""
    module: nn.Module = site.obj
    entry: Any = site.entry
    buffer, name = torch_private.buffers(module).get(key), names.escape(key)
    is_meta = buffer is not None and buffer.is_meta
    held_as = Attribute(module, key)
    is_taken = planner.request.takes_attributes or (
        not planner.request.keeps_attributes and held_as.is_updated
    )
    if not (is_meta or planner.request.selects(paths.join(entry.path, name))):
        return
    parts = entry.link(OBJECT)
    stored = parts.link(name) if parts else None
    path = paths.join(site.path, name)
    if stored:
        stored = stored.resolved()
        stored.path = paths.join(entry.path, name)
    if not (is_meta or is_taken):
        if stored and buffer is not None and not planner.request.keeps_attributes:
            planner.later(MatchPhase.LAST, _check_constant, planner, stored, held_as, buffer, path)
    elif stored and buffer is not None and can_take(planner, TENSOR, stored.node, buffer, held_as):
        planner.add(Fill(path, stored, TENSOR, buffer))
    elif not is_meta and stored and (planner.request.takes_attributes or held_as.is_assigned):
        own[key], saved[name] = buffer, stored
