"""The `rename` argument: the file's entries, rearranged to lie where the target has them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from .._errors import MismatchError
from . import paths
from .entry import Entry

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None
IsUnit: TypeAlias = Callable[[Entry], bool]


class Renaming:
    def __init__(self, rename: Rename) -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise TypeError(f"`rename` takes a mapping of prefixes or a callable, not {rename!r}")
        self._is_active = bool(rename)
        self._function = rename if callable(rename) else None
        self._prefixes = paths.Prefixes("rename", rename if isinstance(rename, Mapping) else {})

    def new_path(self, path: str) -> str:
        """The canonical path under which the target has what the file has at `path`."""
        return self._renamed(path)[0]

    def _renamed(self, path: str) -> tuple[str, int | None]:
        """Also how many steps at the end came along unchanged, if that is known."""
        if self._function is not None:
            new = self._function(path)
            if not (new is None or isinstance(new, str)):
                raise TypeError(f"`rename` must return a path or None, not {new!r}")
            return paths.canonical(path if new is None else new), None
        found = self._prefixes.find(path)
        prefix, rest = found or (None, "")
        if prefix is None:
            return paths.canonical(path), None
        if not isinstance(prefix, str):
            raise TypeError(f"the values of `rename` are paths or None, not {prefix!r}")
        return paths.canonical(f"{prefix.strip('/')}/{rest}"), len(rest.split("/")) if rest else 0

    def rearranged(self, top: Entry, is_unit: IsUnit) -> Entry:
        """Units move as a whole."""
        if not self._is_active:
            return top
        root = Entry(top.file, None, "", None, top.selection)
        units: set[Entry] = set()
        ends: defaultdict[str, set[str]] = defaultdict(set)  # under each of the file's paths
        for steps, chain in _chains([], [top], is_unit):
            for each in chain:
                ends[each.path].add(chain[-1].path)
            self._place(root, steps, chain, units, is_unit(chain[-1]))
        _note_losses(root, ends, units)
        try:
            self._prefixes.check_all_matched(path for path, _ in paths.walk(top.file.root))
        except MismatchError as error:
            error.remedy += (
                "; the keys of `rename` are paths in the file, and its values are paths in the "
                "target"
            )
            raise
        return root

    def _place(
        self, root: Entry, steps: list[str], chain: list[Entry], units: set[Entry], is_unit: bool
    ) -> None:
        """Put the end of a chain, which is a unit or an empty group, at its new path."""
        end = chain[-1]
        new_path, kept = self._renamed(end.path)
        is_renamed = new_path != paths.canonical(end.path)
        new_steps = (new_path.split("/") if new_path else []) if is_renamed else steps
        new_chain = [root]
        for step in new_steps:
            if step not in new_chain[-1].children:
                made = new_chain[-1].children[step] = Entry(root.file, None, end.path)
                made.selection = root.selection
            new_chain.append(new_chain[-1].children[step])
            if new_chain[-1] in units:
                break
        last = new_chain[-1]
        if last in units or last.children:
            if not is_unit:
                return
            while last not in units and last.children:
                last = next(iter(last.children.values()))
            raise MismatchError(
                f"`rename` sends both {last.path} and {end.path} to {paths.shown(new_path)}",
                "rename the other one too, or leave it out with `select`",
            )
        if is_unit:
            units.add(last)
            last.children = end.children
        _align(chain, steps, new_chain, new_steps, kept if is_renamed else len(steps))


def _chains(
    steps: list[str], chain: list[Entry], is_unit: IsUnit
) -> Iterator[tuple[list[str], list[Entry]]]:
    """The steps and entries from the root to each unit and each empty group."""
    if is_unit(chain[-1]) or not chain[-1].children:
        yield steps, chain
        return
    for step, child in chain[-1].children.items():
        yield from _chains([*steps, step], [*chain, child], is_unit)


def _note_losses(entry: Entry, before: Mapping[str, set[str]], units: set[Entry]) -> set[str]:
    """Mark each group that a part has left or joined. Returns the paths that end under it now."""
    if entry in units or not entry.children:
        return {entry.path}
    now = set[str]().union(*(_note_losses(each, before, units) for each in entry.children.values()))
    entry.is_rearranged |= now != before[entry.path]
    return now


def _inherit(new: Entry, old: Entry) -> None:
    new.path, new.node, new.record, new.metadata = old.path, old.node, old.record, old.metadata
    new.is_attribute, new.selection = old.is_attribute, old.selection


def _shared(one: list[str], other: list[str]) -> int:
    """How many steps the two have in common at the start."""
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _align(
    chain: list[Entry],
    steps: list[str],
    new_chain: list[Entry],
    new_steps: list[str],
    kept: int | None,
) -> None:
    """Give the entries on a leaf's new path what those on its old path knew, such as versions."""
    if kept is None:
        kept = _shared(steps[::-1], new_steps[::-1])
        # If steps were only put in or taken out, the entry above the kept ones has stayed.
        is_spliced = kept + _shared(steps, new_steps) >= min(len(steps), len(new_steps))
        kept -= kept > 0 and len(steps) != len(new_steps) and is_spliced
    moved = min(kept + 1, len(chain), len(new_chain))
    for old, new in zip(chain[-moved:], new_chain[-moved:], strict=True):
        if new.node is None or steps != new_steps:
            _inherit(new, old)
    stayed = 1 + _shared(steps, new_steps)
    for old, new in list(zip(chain[:-moved], new_chain[:-moved], strict=False))[:stayed]:
        if new.node is None:
            _inherit(new, old)
    for new in new_chain[:-moved]:
        new.is_rearranged = True
