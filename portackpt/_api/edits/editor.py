"""Applies edits, one after the other, to the tree that a file shows."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, cast

from ..._errors import Error, MismatchError
from ..._file import atoms, paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OBJECT, Node, nodes_under
from ..._storage.ranks import Ranks
from ..load import load_entry
from .change import Change
from .following import Following, Stuck
from .kinds import Edit
from .optimizers import MayTrain, tensors_and_optimizers
from .target import Target
from .tree import EDITED, Tree, substituted


def checked(edits: Edit | Iterable[Edit]) -> list[Edit]:
    found: list[Any] = list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(each, Edit) for each in found):
        raise TypeError(f"`edits` takes Resize, Concat, Split and Transpose, not {edits!r}")
    return found


class Editor:
    """Making one puts the edited tree in `file.root`. It reads no tensor but small ones."""

    def __init__(
        self, file: File, edits: list[Edit], target: Target | None, may_train: MayTrain
    ) -> None:
        self._file, self._target, self._may_train = file, target, may_train
        self.made: dict[str, tuple[Edit, ...]] = {}  # by the canonical path
        self.stuck: list[Stuck] = []
        self._unmatched: list[tuple[str, str]] = []  # each with a hint
        for edit in edits:
            if edit._needs_target and target is None:
                raise MismatchError(
                    f"{edit!r} takes its sizes from a target, and only `restore` has one",
                    "give a Split its `sizes`, or restore the run and save it again",
                )
            self._apply(edit)

    def check_all_matched(self, ranks: Ranks) -> None:
        """A pattern may be meant for another stage of a pipeline."""
        everywhere = ranks.agree({p for p, _ in self._unmatched}, lambda s: set.intersection(*s))
        for problem, hint in self._unmatched:
            if problem in everywhere:
                remedy = (
                    "correct or remove the edit (an edit takes the paths of the file, as the "
                    "earlier edits have left them)"
                )
                remedy += ", or use `rename` if the tensor has a different path in the target" * (
                    "both" in problem
                )
                raise MismatchError(problem + hint, remedy)

    def _apply(self, edit: Edit) -> None:
        file = self._file
        tensors, optimizers = tensors_and_optimizers(file, self._may_train)
        is_in_place = edit._patterns()[1] is None
        changes, root = (self._in_place if is_in_place else self._moving)(edit, tensors)
        new = {each.sources[0]: each.made[0] for each in changes if is_in_place}
        for optimizer in optimizers if changes else ():
            following = Following(optimizer, changes, self._target, root)
            new |= following.new
            moved = defaultdict[str, list[str]](list)
            for path, sources in following.made.items():
                self._note(path, sources, edit)
                for source in sources:
                    moved[source].append(path)
            self.stuck = following.stuck + [
                each._replace(path=path)
                for each in self.stuck
                for path in moved.get(each.path, [each.path])
            ]
        if is_in_place and edit._needs_target and changes:
            new |= self._sizes(changes)
        file.root = substituted(root, new)
        if not is_in_place:
            file.root = substituted(file.root, self._dangling())

    def _note(self, path: str, sources: list[str], edit: Edit) -> None:
        earlier = (each for p in sources for each in self.made.get(paths.canonical(p), ()))
        self.made[paths.canonical(path)] = (*{id(each): each for each in earlier}.values(), edit)

    def _matches(self, edit: Edit, known: Collection[str]) -> list[dict[Any, str]]:
        """For each of the edit's sources, the paths by what its stars and the rest stand for."""
        found = paths.parts_of(sources := edit._patterns()[0], known)
        for pattern in (each for each in sources if not found[each]):
            where = "tensor of both the file and the target" if edit._needs_target else "tensor"
            where += " with two dimensions" * (edit._least_dims == 2)
            problem = f"no {where} matches {pattern!r} in {edit!r}"
            self._unmatched.append((problem, paths.near(pattern, known)))
        return [dict(found[each]) for each in sources]

    def _in_place(self, edit: Edit, tensors: dict[str, Node]) -> tuple[list[Change], Node]:
        """A tied tensor is changed under all its paths."""
        ties: defaultdict[Node, list[str]] = defaultdict(list)
        target = self._target if edit._needs_target else None
        for path, node in tensors.items():
            ties[node] += [path] if len(node.tensor_shape) >= edit._least_dims else []
        forms = {n: [f for p in ties[n] if target and (f := target.form(p))] for n in ties}
        known = [path for node in ties for path in ties[node] if forms[node] or not target]
        named = (path for each in self._matches(edit, known) for path in each.values())
        changes = []
        for node in dict.fromkeys(tensors[path] for path in named):
            if not target or any(shape != node.tensor_shape for _, shape in forms[node]):
                changes.append(self._made(edit, [node], ties[node], ties[node]))
                for path in ties[node]:
                    self._note(path, [path], edit)
        return changes, self._file.root

    def _moving(self, edit: Edit, tensors: dict[str, Node]) -> tuple[list[Change], Node]:
        sources, targets = edit._patterns()
        matches = self._matches(edit, tensors)
        tree, changes = Tree(self._file.root), dict[tuple[Node, ...], Change]()
        planned: defaultdict[Any, list[Any]] = defaultdict(list)  # by what the stars stand for
        for parts in dict.fromkeys(key for each in matches for key in each) if all(matches) else ():
            found = [each.get(parts, "") for each in matches]
            with _explaining(edit, next(filter(None, found))):
                if not all(found):
                    lacking = paths.from_parts(sources[found.index("")], parts)
                    raise ValueError(f"the file has no {lacking} to join it with")
                wanted = [paths.from_parts(pattern, parts) for pattern in targets or ()]
                for path in dict.fromkeys(found):
                    tree.remove(path)
            if (nodes := tuple(tensors[path] for path in found)) not in changes:
                changes[nodes] = self._made(edit, list(nodes), found[:1], wanted)
            planned[parts[0]].append((found, wanted, changes[nodes]))
        # In the order of a state dict, in which each new layer has its tensors together.
        for layer, number in itertools.product(planned.values(), range(len(targets or ()))):
            for found, wanted, change in layer:
                with _explaining(edit, found[0]):
                    home = tree.add(wanted[number], change.made[number], layer[0][0][0])
                # An optimizer knows a tied parameter by the least of its paths.
                change.homes[number] = min(change.homes.get(number, home), home)
                self._note(home, found, edit)
        return list(changes.values()), tree.finished() if changes else self._file.root

    def _made(self, edit: Edit, nodes: list[Node], found: list[str], wanted: list[str]) -> Change:
        change = Change(self._file, edit, nodes)
        change.paths = found
        with _explaining(edit, found[0]):
            change.make(wanted, self._target)
        return change

    def _sizes(self, changes: list[Change]) -> dict[Node, Node]:
        """A module's number, such as `vocab_size`, that has changed just as a dimension has."""
        shapes = (zip(c.sources[0].shape, c.made[0].shape, strict=True) for c in changes)
        resized, file = {pair for each in shapes for pair in each if len(set(pair)) > 1}, self._file
        new, target = dict[Node, Node](), cast(Target, self._target)
        for path, module in paths.walk(file.root):
            parts = module.get(OBJECT) if module.type == "module" else None
            for name, node in parts.items() if parts else ():
                own = target.number(path, name) if node.type == "int" else None
                if own is not None and (load_entry(Entry(file, node, path)), own) in resized:
                    new[node] = atoms.ENCODERS[int](own)
        return new

    def _dangling(self) -> dict[Node, Node]:
        """A marker for each reference to what has been removed."""
        file, top = self._file, Entry(self._file, self._file.root)
        references = (node for node in nodes_under(file.root) if node.type == "reference")
        lost = (node for node in references if not top.find(file.text(node, ""), exact=True))
        return {node: atoms.text("unsupported", EDITED) for node in lost}


@contextlib.contextmanager
def _explaining(edit: Edit, path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if isinstance(error, Error):
            raise
        why, remedy, *_ = *error.args, "correct the edit, or name fewer paths in it"
        raise MismatchError(f"{paths.shown(path)} does not fit {edit!r}: {why}", remedy) from None
