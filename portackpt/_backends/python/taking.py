"""Putting the file's value in an attribute's place, where the target's cannot be filled."""

from __future__ import annotations

from typing import Any

from ..._engine import in_place, registry
from ..._engine.agenda import MatchPhase
from ..._engine.match import Matcher
from ..._engine.plan import LoadPhase
from ..._engine.site import Site
from ..._file import paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import Node
from ..._printable import listed
from . import settings


def can_create(matcher: Matcher, entry: Entry, *, if_trusted: bool = False) -> bool:
    """An optimizer and the like are bound to others, so they are the caller's to build."""
    seen: set[Node] = set()
    pending = [entry]
    while pending:
        each = pending.pop().referent()
        node = each.stored
        if node in seen or node in matcher.objects:
            continue
        seen.add(node)
        kind = registry.named(node.type)
        if node.type == "callable":
            if matcher.trust.find(each.file.text(node, each.path), as_value=True) is None:
                return False
        elif node.type in ("unsupported", "rng") or (kind and kind.shows_state):
            return False
        name = (each.record or node).attrs.get("class")
        if name and not if_trusted and matcher.trust.find(name, as_value=False) is None:
            return False
        pending += filter(None, map(each.link, node.children or ()))
    return True


def create(matcher: Matcher, site: Site) -> None:
    """The target has a place for state that it makes late, such as `self.hidden = None`."""
    entry: Any = site.entry
    if can_create(matcher, entry):
        matcher.findings.differs(site.path, describe_node(entry.node), f"{site.obj!r} until now")
        take(matcher, site)
    elif settings.is_disposable(entry):
        matcher.coverage.excuse(entry)
        matcher.findings.report.skipped.append(entry.path)
    else:
        matcher.coverage.leave(site, remedy_for(matcher, entry))


def remedy_for(matcher: Matcher, entry: Entry) -> str:
    """The remedy for a value that cannot be created."""
    remedy = "build it in the target first"
    if not can_create(matcher, entry, if_trusted=True):
        return remedy
    named = {node.attrs["class"] for _, node in paths.walk(entry.stored) if "class" in node.attrs}
    untrusted = sorted(name for name in named if not matcher.trust.find(name, as_value=False))
    return f"{remedy}, or pass its class in `trusted` ({listed(untrusted, 5)})"


def take(matcher: Matcher, site: Site) -> None:
    kind, entry, held_as = registry.kind_of(site.obj), site.entry, site.held_as
    if entry and kind.is_container and site.may_change(kind) and kind.can_assign(site.obj, entry):
        site = site._replace(slot=in_place.contents_of(site.obj))
    matcher.replace(site)
    if site.beside is not None:
        matcher.agenda.add(MatchPhase.LAST, _put_beside, matcher, site._replace(obj=None))
    if (
        held_as and matcher.takes_attributes
    ):  # a setting may name code, such as a kernel to download
        holder = held_as.holder
        sanitize = registry.kind_of(holder).sanitize
        matcher.load(LoadPhase.OPTIMIZERS, {}, lambda _: sanitize(holder), is_own_code=True)


def _put_beside(matcher: Matcher, site: Site) -> None:
    entry: Any = site.entry
    matcher.arrays.put_on(entry, matcher.arrays.device_of(site.beside, site.path))
