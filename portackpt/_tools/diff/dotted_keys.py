"""Lines up the `a.weight` of a flat state dict with the `a/weight` of a module or a nested dict."""

from __future__ import annotations

from ..._file import paths
from .sides import Side

Items = dict[str, Side]


def lined_up(old: Side, new: Side, olds: Items, news: Items) -> tuple[Items, Items]:
    """The items of two groups, under names that match where only dots set them apart."""
    if olds.keys() == news.keys():
        return olds, news
    olds = _gathered(old, olds, news)
    news = _gathered(new, news, olds)
    if (old.node.type == "module") == (new.node.type == "module"):
        return olds, news
    return _with_state(olds, news), _with_state(news, olds)


def _gathered(group: Side, items: Items, others: Items) -> Items:
    """Each key that the others lack goes under that one of their groups with which it starts."""
    found: Items = {}
    below: dict[str, Items] = {}
    for name, item in items.items():
        prefix = None if name in others else _prefix(name, items, others)
        if prefix is None:
            found[name] = item
        else:
            below.setdefault(prefix, {})[name[len(prefix) + 1 :]] = item
            found[prefix] = Side(group.file, group.node, None, below[prefix])
    return found


def _prefix(name: str, items: Items, others: Items) -> str | None:
    end = 0
    while (end := name.find(".", end + 1)) > 0:
        prefix = name[:end]
        is_free = prefix in others and prefix not in items and others[prefix].holds_items
        # The rest must not pass for a reserved name.
        if is_free and name[end + 1 : end + 2] not in ("", "."):
            return prefix
    return None


def _with_state(items: Items, others: Items) -> Items:
    """A state dict has no trace of a module without state, such as an activation."""
    return {
        name: item
        for name, item in items.items()
        if name in others or item.node.type != "module" or paths.datasets(item.node)
    }
