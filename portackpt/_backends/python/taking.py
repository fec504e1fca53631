"""Putting the file's value in an attribute's place, where the target's cannot be filled."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

from ..._engine import registry
from ..._engine.capabilities import Assigns, Sanitizes
from ..._engine.findings import MaybeLost, Skipped
from ..._engine.placement import Want
from ..._engine.plan import Action, Load, LoadPhase
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._engine.slot import contents_of
from ..._file import paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._printable import listed
from ..._report import Difference
from . import settings


def can_create(planner: Planner, entry: Entry, *, if_trusted: bool = False) -> bool:
    """An optimizer and the like are bound to others, so they are the caller's to build."""
    allowed = planner.request.trust
    for each in entry.reachable(lambda node: not planner.find(node).is_claimed):
        node, kind = each.stored, registry.named(each.type)
        if node.type == "callable":
            if allowed.find(each.file.text(node, each.path), as_value=True) is None:
                return False
        elif node.type in ("unsupported", "rng") or (kind and kind.shows_state):
            return False
        name = (each.record or node).attrs.get("class")
        if name and not if_trusted and allowed.find(name, as_value=False) is None:
            return False
    return True


def create(planner: Planner, site: Site) -> None:
    """The target has a place for state that it makes late, such as `self.hidden = None`."""
    entry: Any = site.entry
    if can_create(planner, entry):
        planner.report(Difference(site.path, describe_node(entry.node), f"{site.obj!r} until now"))
        take(planner, site)
    elif settings.is_disposable(entry):
        planner.report(Skipped(entry))
    else:
        planner.report(MaybeLost(site, remedy_for(planner, entry)))


def remedy_for(planner: Planner, entry: Entry) -> str:
    """The remedy for a value that cannot be created."""
    remedy = "build it in the target first"
    if not can_create(planner, entry, if_trusted=True):
        return remedy
    named = {node.attrs["class"] for _, node in paths.walk(entry.stored) if "class" in node.attrs}
    untrusted = sorted(
        name for name in named if not planner.request.trust.find(name, as_value=False)
    )
    return f"{remedy}, or pass its class in `trusted` ({listed(untrusted, 5)})"


@dataclasses.dataclass(eq=False)
class _Sanitize(Action):
    kind: Sanitizes
    obj: Any

    def run(self, values: dict[Any, Any]) -> None:
        self.kind.sanitize(self.obj)


def take(planner: Planner, site: Site) -> None:
    kind, entry = registry.kind_of(site.obj), cast(Entry, site.entry)
    is_open = kind.is_container and site.may_change(kind)
    if is_open and isinstance(kind, Assigns) and kind.can_assign(site.obj, entry):
        site = site._replace(slot=contents_of(site.obj))
    want = Want(beside=site.beside, path=site.path, is_fallback=True)
    planner.replace(site, None, dict.fromkeys(paths.datasets(entry.stored), want))
    # A setting may name code, such as a kernel to download.
    holder = site.held_as.holder if site.held_as and planner.request.takes_attributes else None
    if isinstance(its_kind := registry.kind_of(holder), Sanitizes):
        action = _Sanitize(its_kind, holder)
        planner.add(Load(site.path, LoadPhase.OPTIMIZERS, action, is_own_code=True))
