"""Walks two trees side by side. It finds every difference but those in the data."""

from __future__ import annotations

from typing import NamedTuple

from ..._file import paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import KEYS, METADATA, VALUE, Node
from ..listing.labels import kind_of
from ..listing.values import is_small_value
from .data import Pair
from .dotted_keys import lined_up
from .sides import Side

# Under `.object`, an optimizer has these once more, keyed by parameter.
_REPEATED_BY_OPTIMIZERS = ("state", "param_groups")


class Change(NamedTuple):
    what: str  # "added", "removed" or "changed"
    path: str
    detail: str

    def __str__(self) -> str:
        return f"{self.what:7}  {paths.shown(self.path)}: {self.detail}"


class _Step(NamedTuple):
    path: str
    old: Side | None
    new: Side | None
    hidden: bool  # no path leads here, so no limit of the format bounds the ways that do


class Pairing:
    """`found` holds changes, and the pairs of datasets that may turn out to be some."""

    def __init__(self, old: File, new: File, *, values_only: bool) -> None:
        self.found: list[tuple[str, Change | Pair]] = []
        self.unread: dict[Pair, None] = {}
        self._values_only = values_only
        self._seen: set[tuple[Node | None, ...]] = set()
        self._partners: tuple[dict[Node, tuple[Node, str]], ...] = ({}, {})
        tops = (Side(top.file, top.stored, top.record) for top in map(Entry.top, (old, new)))
        pending = [_Step("", next(tops), next(tops), False)]
        if not values_only:
            sides = (Side(file, file.root.get(METADATA) or Node({}, {})) for file in (old, new))
            pending.insert(0, _Step(METADATA, next(sides), next(sides), True))
        while pending:
            pending += reversed(self._visit(*pending.pop()))

    def _note(self, path: str, detail: str, what: str = "changed") -> None:
        self.found.append((path, Change(what, path, detail)))

    def _visit(self, path: str, old: Side | None, new: Side | None, hidden: bool) -> list[_Step]:
        """Returns the steps below."""
        if old is None or new is None:
            if only := old or new:
                self._note(path, only.described(path), "removed" if old else "added")
            return []
        if old.gathered is not None or new.gathered is not None:
            return _steps(path, *lined_up(old, new, old.items(path), new.items(path)), hidden)
        if self._values_only:
            old, new = old.unwrapped(), new.unwrapped()
        if (old.node.type == "reference") != (new.node.type == "reference"):
            old, new, hidden = old.followed(path), new.followed(path), True
        if hidden:
            pair = old.node, old.record, new.node, new.record
            if pair in self._seen:
                return []
            self._seen.add(pair)
        elif not self._values_only:
            self._compare_ties(path, old, new)
        if not _are_comparable(old, new):
            self._note(path, f"{old.described(path)} -> {new.described(path)}")
            return []
        self._compare_attributes(path, old, new)
        items: tuple[dict[str, Side], dict[str, Side]] = {}, {}
        if old.node.children is not None or new.node.children is not None:
            items = old.items(path), new.items(path)
        else:
            self._compare_datasets(path, old, new)
        olds, news = items if hidden else lined_up(old, new, *items)
        steps = _steps(path, olds, news, hidden)
        if not self._values_only:
            for sides, change in (olds, "dotted keys -> nested"), (news, "nested -> dotted keys"):
                for name in (name for name, side in sides.items() if side.gathered is not None):
                    self._note(paths.join(path, name), change)
            steps += self._compare_layout(path, old, new, *items)
        return steps

    def _compare_ties(self, path: str, old: Side, new: Side) -> None:
        olds, news = self._partners
        for relation, first, second in (
            ("tied to", old.node, new.node),
            ("the same object as", old.record or old.node, new.record or new.node),
        ):
            was, now = (
                olds.setdefault(first, (second, path)),
                news.setdefault(second, (first, path)),
            )
            if was[0] is not second:
                self._note(path, f"no longer {relation} {paths.shown(was[1])}")
            if now[0] is not first:
                self._note(path, f"now {relation} {paths.shown(now[1])}")
            if was[0] is not second or now[0] is not first or not (old.record or new.record):
                return

    def _compare_attributes(self, path: str, old: Side, new: Side) -> None:
        if old.node.attrs == new.node.attrs and not (old.record or new.record):
            return
        before, after = old.attributes(), new.attributes()
        names = list(before | after) if before["type"] == after["type"] else ["type"]
        # The axis of a quantized tensor's scales is part of what its values mean.
        for name in ["axis"] if self._values_only else names:
            if before.get(name) != after.get(name):
                self._note(path, f"{name} {before.get(name)} -> {after.get(name)}")

    def _compare_datasets(self, path: str, old: Side, new: Side) -> None:
        if old.holds_items and old.node.dtype == "string":
            olds, news = old.items(path).values(), new.items(path).values()
            if count := sum(a.node.data != b.node.data for a, b in zip(olds, news, strict=True)):
                self._note(path, f"{count:,} of {len(olds):,} elements differ")
        elif _are_single_values(old, new):
            if old.content(path) != new.content(path):
                before, after = old.preview(path), new.preview(path)
                unseen = " (they differ in what is not shown)" if before == after else ""
                self._note(path, f"{before} -> {after}{unseen}")
        else:
            self.unread[old.node, new.node] = None
            self.found.append((path, (old.node, new.node)))

    def _compare_layout(
        self, path: str, old: Side, new: Side, olds: dict[str, Side], news: dict[str, Side]
    ) -> list[_Step]:
        """The order of the items, their keys, and the settings beside them."""
        if not (old.node.children or new.node.children or old.record or new.record):
            return []
        common = [name for name in olds if name in news]
        if common != [name for name in news if name in olds]:
            self._note(path, "its items are in another order")
        if any(old.node.attrs.get(name) != new.node.attrs.get(name) for name in ("type", "class")):
            return []  # their settings have nothing in common
        before, after = old.settings(), new.settings()
        is_optimizer = old.node.type == "optimizer"
        for name in olds.keys() | news.keys():
            # An object's parts repeat its items, mostly by reference, and those are compared.
            first, second = before.pop(name, None), after.pop(name, None)
            is_repeat = is_optimizer and name in _REPEATED_BY_OPTIMIZERS
            if first and second and name in olds and name in news and not is_repeat:
                if first.node.data is None or first.node.data != second.node.data:
                    first, second = first.followed(path), second.followed(path)
                before[name], after[name] = first, second
        steps = _steps(path, before, after, True)
        if (old_keys := old.child(KEYS)) and (new_keys := new.child(KEYS)):
            home = paths.join(path, KEYS)
            steps += [
                _Step(paths.join(home, name), old_keys.child(name), new_keys.child(name), True)
                for name in common
            ]
        return steps


def _steps(path: str, olds: dict[str, Side], news: dict[str, Side], hidden: bool) -> list[_Step]:
    return [
        _Step(
            path if name == VALUE else paths.join(path, name),
            olds.get(name),
            news.get(name),
            hidden,
        )
        for name in olds | news
    ]


def _are_single_values(old: Side, new: Side) -> bool:
    are_small = is_small_value(old.node) and is_small_value(new.node)
    return not old.holds_items and (are_small or "string" in (old.node.dtype, new.node.dtype))


def _are_comparable(old: Side, new: Side) -> bool:
    """Whether there is more to say than that one has taken the other's place."""
    first, second = old.node, new.node
    is_alike = first.dtype == second.dtype and first.shape == second.shape
    if old.is_array or new.is_array:
        return old.is_array and new.is_array and is_alike
    if old.holds_items or new.holds_items:
        are_packed = first.children is None and second.children is None
        return old.holds_items and new.holds_items and (is_alike or not are_packed)
    if first.children is not None or second.children is not None:
        return kind_of(first) == kind_of(second) and first.is_tensor and second.is_tensor
    return first.type == second.type and (is_alike or _are_single_values(old, new))
