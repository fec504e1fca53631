"""What `convert` changes before it writes: dtypes, edits, and the paths and their names."""

from __future__ import annotations

import contextlib
import glob
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..._api.edits.change import derived
from ..._api.edits.editor import Editor, checked
from ..._api.edits.optimizers import SavedOptimizer, tensors_and_optimizers
from ..._api.edits.tree import changed, substituted
from ..._api.load import float_name
from ..._engine.options import Options
from ..._engine.registry import is_unit
from ..._engine.survey import Survey
from ..._errors import MismatchError, UnsupportedError
from ..._file import paths
from ..._file.derived.arrays import Stored
from ..._file.derived.values import Converted
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OBJECT, SEQUENCES, TENSORS, VALUE, Node
from ..._file.notes import Notes
from ..._file.renaming import Rename, Renaming
from ..._file.selection import Selection, subset
from ..._storage.ranks import ALONE
from . import subtrees


class Changes(NamedTuple):
    """The arguments of `convert` by these names."""

    select: str | Iterable[str] | None
    exclude: str | Iterable[str]
    rename: Rename
    edits: Any
    dtype: Any

    @property
    def keeps_paths(self) -> bool:
        return self.select is None and not (self.exclude or self.rename or self.edits)

    @property
    def keeps_all(self) -> bool:
        return self.keeps_paths and self.dtype is None


def apply(file: File, changes: Changes, subtree: str, notes: Notes) -> Callable[[str, str], bool]:
    """Puts the changed tree in `file.root`. The subtree is what the caller will take of that.

    The result tells whether one of the file's paths ends up in a given subtree.
    """
    if dtype := float_name(changes.dtype):
        file.root = substituted(file.root, _converted(file, dtype), keeps_classes=True)
    renaming, excluded = Renaming(changes.rename), paths.Patterns("exclude", changes.exclude)

    def may_train(optimizer: str, model: str) -> bool:
        return not excluded.matches(model.rstrip("/"))

    editor = Editor(file, checked(changes.edits), None, may_train)
    editor.check_all_matched(ALONE)
    selection = Selection(file.root, changes.select, excluded, renaming.new_path)
    excluded.check_all_matched(paths.of_all([file.root]))
    if selection.is_empty:
        raise MismatchError("`select` is empty", "name a path, or pass None to convert everything")

    def is_taken(path: str, below: str) -> bool:
        is_inside = f"{renaming.new_path(path)}/".startswith(paths.join(paths.canonical(below), ""))
        return is_inside and selection.selects(path)

    for optimizer, path, problem in editor.stuck:
        ends = paths.join(renaming.new_path(path), ""), paths.join(paths.canonical(subtree), "")
        if selection.reaches(path) and max(ends, key=len).startswith(min(ends, key=len)):
            raise MismatchError(problem, f"leave the optimizer out, with exclude={optimizer!r}")
    if changes.keeps_paths:
        return is_taken
    inside = paths.Patterns("subtree", glob.escape(subtree))
    for path, node in paths.walk(file.root) if subtree and changes.rename else ():
        if (
            node.is_leaf
            and inside.matches(path)
            and selection.selects(path)
            and not is_taken(path, subtree)
        ):
            raise MismatchError(
                f"`rename` moves {path} out of the subtree {subtree}",
                f"start its new path with {subtree}/, or leave it out with `select` or `exclude`",
            )
    optimizers = tensors_and_optimizers(file, may_train)[1]
    file.root = substituted(file.root, {o.node: _kept(o, selection, renaming) for o in optimizers})
    _note_parts(Entry.top(file, selection), notes)
    top = Entry.top(file, selection).selected(as_state_dict=True)
    if not (top.stored.is_leaf or any(top.stored.items())):
        raise MismatchError("`exclude` leaves nothing to convert", "exclude less")
    top = Entry(file, _rearranged(renaming.rearranged(top, is_unit), top), "", top.record)
    file.root = subtrees.root_of(top, notes, takes_referents=False)
    return is_taken


def _kept(optimizer: SavedOptimizer, selection: Selection, renaming: Renaming) -> Node:
    """The optimizer of the parameters that are kept, with their new names and selected state."""
    path, members = optimizer.entry.path, optimizer.members
    if not (members and selection.takes(paths.join(path, "param_groups"))):
        return optimizer.node
    if len(optimizer.roots) == 1:
        found = paths.walk(optimizer.entry.file.root)
        is_kept = {node for at, node in found if selection.selects(at)}.__contains__
        if any(is_kept(each.parameter) for each in members):  # or else it is wanted by itself
            members = [m for m in members if m.parameter is None or is_kept(m.parameter)]

    def takes(part: str) -> bool:
        if selection.reaches(part) and not selection.takes(part):
            raise MismatchError(
                f"{part} can only be converted whole", "select or exclude all of it"
            )
        return selection.takes(part)

    kept = [m if takes(optimizer.state_path(m)) else m._replace(state=None) for m in members]
    kept = [optimizer.renamed(each, renaming.new_path) for each in kept]
    node = optimizer.node if kept == optimizer.members else optimizer.with_members(kept)
    selection.take_whole(path)

    def pruned(group: Node) -> Node:
        links = {
            name: pruned(each) if name == OBJECT else each
            for name, each in (group.children or {}).items()
            if name[0] == "." or name == "state" or takes(paths.join(path, name))
        }
        return group if links == (group.children or {}) else changed(group, links)

    return pruned(node)


def _converted(file: File, dtype: str) -> dict[Node, Node]:
    """The tensors that `load` would convert."""
    options = Options(dtype=dtype)
    survey = Survey(file, options)
    survey.add(Entry.top(file))
    with contextlib.suppress(UnsupportedError):  # nothing has to be rebuilt
        survey.finish()
    return {
        node: derived(file, Converted(Stored(node), dtype, paths.logical(path)), node)
        for node, path in survey.arrays.items()
        if node.is_dense
        and node not in survey.roles
        and options.converted(node.dtype) != node.dtype
    }


def _note_parts(entry: Entry, notes: Notes) -> None:
    if not entry.is_whole:
        if entry.class_name:
            notes.add("a part of an object became a dict, or a state dict", paths.shown(entry.path))
        for _, child in entry.links():
            _note_parts(child, notes)


def _rearranged(entry: Entry, above: Entry) -> Node:
    """The node for an entry that `rename` has placed. `above` is the nearest that has a node."""
    if entry.node and not entry.is_rearranged:
        return entry.node
    above = entry if entry.node else above
    group = above.contents.stored
    is_flat = any("." in name for name, _ in group.items())
    kept = {name: (_rearranged(each, above), each.record) for name, each in _links(entry, is_flat)}
    if entry.node is None:
        return subset(group if group.type == "module" else None, kept, as_state_dict=True)
    made: Any = subset(group, kept)
    if group.type not in SEQUENCES:
        reserved = itertools.filterfalse(dict(group.items()).__contains__, group.children or ())
        links = {name: group.at(name) for name in reserved if name != TENSORS}
        made = changed(group, made.children | links)
    return (
        made
        if group is entry.node
        else changed(entry.node, {**(entry.node.children or {}), VALUE: made})
    )


def _links(entry: Entry, is_flat: bool) -> Iterator[tuple[str, Entry]]:
    for step, child in entry.children.items():
        if child.node is None and is_flat:
            yield from ((f"{step}.{rest}", each) for rest, each in _links(child, True))
        else:
            yield step, child
