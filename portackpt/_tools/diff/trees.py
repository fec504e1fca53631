"""Walks two trees side by side. It finds every difference but those in the data."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._file import paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import KEYS, METADATA, RANKS, VALUE, Node
from ..listing.facts import kind_of
from ..listing.values import is_small_value
from . import parts
from .data import UNRANKED, Pair, Rank, rank_of
from .parts import Items

# Under `.object`, an optimizer has these once more, keyed by parameter.
_REPEATED_BY_OPTIMIZERS = ("state", "param_groups")


class Change(NamedTuple):
    what: str  # "added", "removed" or "changed"
    path: str
    detail: str
    rank: Rank = UNRANKED
    is_layout: bool = False  # no value differs: only an order, a tie, or `requires_grad`

    def __str__(self) -> str:
        return f"{self.what:7}  {paths.shown(self.path)}: {self.detail}"


class _Step(NamedTuple):
    path: str
    old: Entry | None
    new: Entry | None
    hidden: bool  # no path leads here, so no limit of the format bounds the ways that do

    def is_matched(self, patterns: paths.Patterns) -> bool:
        """Where one file has dotted keys, a glob may match only its spelling of the path."""
        own = (each.path for each in (self.old, self.new) if each and not self.hidden)
        return any(map(patterns.matches, {self.path, *own}))


class TreeComparison:
    """`found` holds changes, and the pairs of datasets that may turn out to be some."""

    def __init__(
        self, old: File, new: File, patterns: paths.Patterns | None, *, values_only: bool
    ) -> None:
        self.found: list[tuple[str, Change | Pair]] = []
        self.unread: dict[Pair, None] = {}
        self._patterns, self._values_only = patterns, values_only
        self._is_taken = True  # whether the patterns match the step that is being visited
        self._seen: set[tuple[object, ...]] = set()
        self._partners: tuple[dict[Node, tuple[Node, str]], ...] = ({}, {})
        pending = [(_Step("", Entry.top(old), Entry.top(new), False), not patterns)]
        if not values_only:
            pending.insert(0, (_Step(METADATA, _metadata(old), _metadata(new), True), not patterns))
        if len(old.ranks) == len(new.ranks):  # last, so that only what is each rank's own is left
            for rank, roots in enumerate(zip(old.ranks, new.ranks, strict=True)):
                tops = Entry(old, roots[0]), Entry(new, roots[1])
                pending.insert(0, (_Step(f"{RANKS}/.{rank}", *tops, True), not patterns))
        elif old.ranks and new.ranks and not (values_only or patterns):
            self._note(RANKS, f"{len(old.ranks)} -> {len(new.ranks)} ranks")
        met: set[tuple[Node | None, ...]] = set()
        while pending:
            step, is_taken = pending.pop()
            if old.ranks:
                pair = tuple(each.node if each else None for each in (step.old, step.new))
                if step.path.startswith(RANKS) and any(pair) and pair in met:
                    continue
                met.add(pair)
            self._is_taken = bool(patterns and step.is_matched(patterns)) or is_taken
            pending += [(each, self._is_taken) for each in reversed(self._visit(*step))]

    def _note(self, path: str, detail: str, what: str = "changed", **more: Any) -> None:
        if self._is_taken or (self._patterns and self._patterns.matches(path)):
            self.found.append((path, Change(what, path, detail, **more)))

    def _is_repeat(self, *entries: Entry | None) -> bool:
        key = self._is_taken, *(each and (each.stored, each.record) for each in entries)
        is_known = key in self._seen
        self._seen.add(key)
        return is_known

    def _visit(self, path: str, old: Entry | None, new: Entry | None, hidden: bool) -> list[_Step]:
        """Returns the steps below."""
        if old is None or new is None:
            return self._visit_unpaired(path, old, new, hidden)
        if old.node is None or new.node is None:
            return _steps(
                path, *parts.lined_up(old, new, parts.items(old), parts.items(new)), hidden
            )
        if self._values_only:
            old, new = parts.unwrapped(old), parts.unwrapped(new)
        are_references = old.type == new.type == "reference"
        if is_redirected := are_references and parts.content(old) != parts.content(new):
            self._note(path, parts.old_and_new(*map(parts.preview, (old, new))), is_layout=True)
        if is_redirected or (old.type == "reference") != (new.type == "reference"):
            old, new, hidden = parts.followed(old), parts.followed(new), True
        if hidden:
            if self._is_repeat(old, new):
                return []
        elif not self._values_only:
            self._compare_ties(path, old, new)
        if not _are_comparable(old.stored, new.stored):
            if not self._is_taken:
                return [_Step(path, old, None, hidden), _Step(path, None, new, hidden)]
            self._note(path, f"{parts.described(old)} -> {parts.described(new)}")
            return []
        self._compare_attributes(path, old, new)
        items: tuple[Items, Items] = {}, {}
        if old.stored.children is not None or new.stored.children is not None:
            items = parts.items(old), parts.items(new)
        elif self._is_taken:
            self._compare_datasets(path, old, new)
        olds, news = items if hidden else parts.lined_up(old, new, *items)
        steps = _steps(path, olds, news, hidden)
        if not self._values_only:
            for side, change in (olds, "dotted keys -> nested"), (news, "nested -> dotted keys"):
                for name in (name for name, entry in side.items() if entry.node is None):
                    self._note(paths.join(path, name), change)
            steps += self._compare_layout(path, old, new, *items)
        return steps

    def _visit_unpaired(
        self, path: str, old: Entry | None, new: Entry | None, hidden: bool
    ) -> list[_Step]:
        """One change covers all of it, unless the patterns can match only some of its items."""
        if (only := old or new) is None:
            return []
        if self._is_taken:
            self._note(path, parts.described(only), "removed" if old else "added")
            return []
        if only.stored.is_leaf or (hidden and self._is_repeat(old, new)):
            return []
        below = parts.items(only)
        return _steps(path, below if old else {}, below if new else {}, hidden)

    def _compare_ties(self, path: str, old: Entry, new: Entry) -> None:
        olds, news = self._partners
        for relation, first, second in (
            ("tied to", old.stored, new.stored),
            ("the same object as", old.record or old.stored, new.record or new.stored),
        ):
            was, now = (
                olds.setdefault(first, (second, path)),
                news.setdefault(second, (first, path)),
            )
            if was[0] is not second:
                self._note(path, f"no longer {relation} {paths.shown(was[1])}", is_layout=True)
            if now[0] is not first:
                self._note(path, f"now {relation} {paths.shown(now[1])}", is_layout=True)
            if was[0] is not second or now[0] is not first or not (old.record or new.record):
                return

    def _compare_attributes(self, path: str, old: Entry, new: Entry) -> None:
        if old.stored.attrs == new.stored.attrs and not (old.record or new.record):
            return
        before, after = parts.attributes(old), parts.attributes(new)
        names = list(before | after) if before["type"] == after["type"] else ["type"]
        # The axis of a quantized tensor's scales is part of what its values mean.
        for name in ["axis"] if self._values_only else names:
            if before.get(name) != after.get(name):
                detail = f"{name} {before.get(name)} -> {after.get(name)}"
                self._note(path, detail, is_layout=name == "requires_grad")

    def _compare_datasets(self, path: str, old: Entry, new: Entry) -> None:
        if parts.holds_items(old.stored) and old.stored.dtype == "string":
            olds, news = parts.items(old).values(), parts.items(new).values()
            if count := sum(
                a.stored.data != b.stored.data for a, b in zip(olds, news, strict=True)
            ):
                self._note(path, f"{count:,} of {len(olds):,} elements differ")
        elif _are_single_values(old.stored, new.stored):
            if parts.content(old) != parts.content(new):
                detail = parts.old_and_new(parts.preview(old), parts.preview(new))
                self._note(path, detail, rank=rank_of(old, new))
        else:
            self.unread[old.stored, new.stored] = None
            self.found.append((path, (old.stored, new.stored)))

    def _compare_layout(
        self, path: str, old: Entry, new: Entry, olds: Items, news: Items
    ) -> list[_Step]:
        """The order of the items, their keys, and the settings beside them."""
        if not (old.stored.children or new.stored.children or old.record or new.record):
            return []
        common = [name for name in olds if name in news]
        if common != [name for name in news if name in olds]:
            self._note(path, "its items are in another order", is_layout=True)
        if any(
            old.stored.attrs.get(name) != new.stored.attrs.get(name) for name in ("type", "class")
        ):
            return []  # their settings have nothing in common
        before, after = parts.settings(old), parts.settings(new)
        is_optimizer = old.type == "optimizer"
        for name in olds.keys() | news.keys():
            # An object's parts repeat its items, mostly by reference, and those are compared.
            first, second = before.pop(name, None), after.pop(name, None)
            is_repeat = is_optimizer and name in _REPEATED_BY_OPTIMIZERS
            if first and second and name in olds and name in news and not is_repeat:
                if first.stored.data is None or first.stored.data != second.stored.data:
                    first, second = parts.followed(first), parts.followed(second)
                before[name], after[name] = first, second
        steps = _steps(path, before, after, True)
        if (old_keys := old.link(KEYS)) and (new_keys := new.link(KEYS)):
            home = paths.join(path, KEYS)
            steps += [
                _Step(paths.join(home, name), old_keys.link(name), new_keys.link(name), True)
                for name in common
            ]
        return steps


def _metadata(file: File) -> Entry:
    return Entry(file, file.root.get(METADATA) or Node({}, {}), METADATA)


def _steps(path: str, olds: Items, news: Items, hidden: bool) -> list[_Step]:
    return [
        _Step(
            path if name == VALUE else paths.join(path, name),
            olds.get(name),
            news.get(name),
            hidden,
        )
        for name in olds | news
    ]


def _are_single_values(old: Node, new: Node) -> bool:
    are_small = is_small_value(old) and is_small_value(new)
    return not parts.holds_items(old) and (are_small or "string" in (old.dtype, new.dtype))


def _are_comparable(old: Node, new: Node) -> bool:
    """Whether there is more to say than that one has taken the other's place."""
    is_alike = old.dtype == new.dtype and old.shape == new.shape
    if parts.is_array(old) or parts.is_array(new):
        return parts.is_array(old) and parts.is_array(new) and is_alike
    if parts.holds_items(old) or parts.holds_items(new):
        are_packed = old.children is None and new.children is None
        return parts.holds_items(old) and parts.holds_items(new) and (is_alike or not are_packed)
    if old.children is not None or new.children is not None:
        return kind_of(old) == kind_of(new) and old.is_tensor and new.is_tensor
    return old.type == new.type and (is_alike or _are_single_values(old, new))
