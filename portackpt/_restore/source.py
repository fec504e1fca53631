"""The file as `restore` matches it: dotted keys split into steps, selected and renamed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from .._errors import MismatchError
from .._format import names, paths
from .._format.file import File
from .._format.node import ATTRIBUTES, PLAIN, TENSORS, VALUE, Node
from .._tree import registry

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None] | None


class Branch:
    """A place in the file. It has no node if it is only a step in the middle of a dotted key."""

    __slots__ = (
        "children",
        "is_plain",
        "is_reshaped",
        "is_whole",
        "metadata",
        "node",
        "path",
        "record",
    )

    def __init__(self, path: str, node: Node | None = None, record: Node | None = None) -> None:
        self.path, self.node, self.record = path, node, record
        self.children: dict[str, Branch] = {}
        self.metadata: Node | None = None  # its entry in a state dict's `_metadata`
        self.is_plain = False  # within a plain attribute of a module
        self.is_whole = True  # `select` took all of it
        self.is_reshaped = False  # `rename` changed something inside

    @property
    def type(self) -> str:
        return self.node.type if self.node else "dict"

    def child(self, name: str) -> Branch | None:
        found = self.children.get(name)
        if found is not None or "." not in name:
            return found
        branch: Branch | None = self
        for step in name.split("."):
            branch = branch.children.get(step) if branch else None
        return branch

    def at(self, path: str) -> Branch | None:
        branch: Branch | None = self
        for step in path.split("/") if path else ():
            branch = branch.child(step) if branch else None
        return branch

    def leaves(self) -> Iterator[Branch]:
        if not self.children:
            yield self
        for child in self.children.values():
            yield from child.leaves()

    def take_after(self, other: Branch) -> None:
        self.path, self.node, self.record = other.path, other.node, other.record
        self.metadata, self.is_plain, self.is_whole = other.metadata, other.is_plain, other.is_whole


def is_unit(node: Node) -> bool:
    """Whether matching treats the node as one thing."""
    node = _contents(node)
    kind = registry.BY_NAME.get(node.type)
    if node.is_leaf or kind is None or kind.opaque:
        return True
    return kind.stateful and kind.name not in ("module", "stateful")


def _contents(node: Node) -> Node:
    """An object whose `state_dict()` is no plain dict has its paths one level down."""
    return (node.type == "stateful" and node.get(VALUE)) or node


def _step_for(prefix: str, group: Branch, known: dict[str, Branch | None]) -> Branch | None:
    """The branch for the start of a dotted name. None if such a name has to stay in one piece."""
    if prefix not in known:
        above, dot, step = prefix.rpartition(".")
        known[prefix] = None
        if step and group.node is not None and _contents(group.node).get(prefix) is None:
            parent = _step_for(above, group, known) if dot else group
            if parent is not None:
                known[prefix] = parent.children[step] = Branch(paths.join(group.path, prefix))
    return known[prefix]


def _grow(file: File, branch: Branch) -> Branch:
    node = branch.node
    if node is None or is_unit(node):
        return branch
    node = _contents(node)
    plain = file.texts(node.get(PLAIN), branch.path)
    records = node.get(TENSORS)
    steps: dict[str, Branch | None] = {}
    for name, child in (node.children or {}).items():
        if name[0] == ".":
            continue
        below = Branch(paths.join(branch.path, name), child, records and records.get(name))
        below.is_plain = branch.is_plain or name in plain
        above, dot, last = name.rpartition(".")
        parent = _step_for(above, branch, steps) if dot and last else None
        (parent or branch).children[last if parent else name] = below
        if child.children is not None:
            _grow(file, below)
    table = node.at(f"{ATTRIBUTES}/_metadata")
    for name, entry in table.items() if table else ():
        if found := branch.child(name) if names.unescape(name) else branch:
            found.metadata = entry
    return branch


class Source:
    def __init__(self, file: File, rename: Rename, select: str | Iterable[str] | None) -> None:
        self._select = None if select is None else paths.Patterns("select", select)
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise TypeError(f"`rename` takes a mapping of prefixes or a callable, not {rename!r}")
        self._function = rename if callable(rename) else None
        self._prefixes = paths.Prefixes("rename", rename if isinstance(rename, Mapping) else {})
        self.root = _grow(file, Branch("", *file.top()))
        if rename or select is not None:
            self.root = self._rearranged(self.root)
            try:
                self._prefixes.check_all_matched(path for path, _ in paths.walk(file.root))
            except MismatchError as error:
                error.args = (f"{error}; its keys are the file's paths, its values the target's",)
                raise
        if self._select is not None:
            self._select.check_all_matched(path for path, _ in paths.walk(file.root))

    def selects(self, path: str) -> bool:
        return self._select is None or self._select.matches(path)

    def splits(self, node: Node | None, path: str) -> bool:
        """Whether `select` takes something inside `node`, but not all of it."""
        if node is None or self.selects(path):
            return False
        return any(self.selects(below) for below, _ in paths.walk(node, path))

    def renamed(self, path: str) -> str:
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
        if found is None:
            return paths.canonical(path), None
        prefix, rest = found
        return paths.canonical(f"{prefix.strip('/')}/{rest}"), len(rest.split("/")) if rest else 0

    def _rearranged(self, old_root: Branch) -> Branch:
        root = Branch("")
        root.is_whole = self.selects("")
        leaves: set[Branch] = set()
        for steps, chain in self._selected_chains([], [old_root]):
            leaf = chain[-1]
            new_path, kept = self._renamed(leaf.path)
            is_renamed = new_path != paths.canonical(leaf.path)
            new_steps = (new_path.split("/") if new_path else []) if is_renamed else steps
            new_chain = [root]
            for step in new_steps:
                if step not in new_chain[-1].children:
                    new_chain[-1].children[step] = Branch(leaf.path)
                    new_chain[-1].children[step].is_whole = self._select is None
                new_chain.append(new_chain[-1].children[step])
            is_hollow = leaf.node is not None and not is_unit(leaf.node)  # a module without state
            clash = next((each for each in new_chain if each in leaves), None)
            if not is_hollow and (clash or new_chain[-1].children):
                other = clash or next(new_chain[-1].leaves())
                raise MismatchError(
                    f"`rename` sends both {other.path} and {leaf.path} to {paths.shown(new_path)}; "
                    "rename the other one too, or leave it out with `select`"
                )
            if not is_hollow:
                leaves.add(new_chain[-1])
            if not (is_hollow and (clash or new_chain[-1].children)):
                _align(chain, steps, new_chain, new_steps, kept if is_renamed else len(steps))
        return root

    def _selected_chains(
        self, steps: list[str], chain: list[Branch]
    ) -> Iterator[tuple[list[str], list[Branch]]]:
        """The steps and branches from the root to each leaf."""
        branch = chain[-1]
        branch.is_whole = self.selects(branch.path)
        if branch.children:
            for step, child in branch.children.items():
                yield from self._selected_chains([*steps, step], [*chain, child])
        elif branch.is_whole or (
            branch.node
            and any(self.selects(path) for path, _ in paths.walk(branch.node, branch.path))
        ):
            yield steps, chain


def _shared(one: list[str], other: list[str]) -> int:
    """How many steps the two have in common at the start."""
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _align(
    chain: list[Branch],
    steps: list[str],
    new_chain: list[Branch],
    new_steps: list[str],
    kept: int | None,
) -> None:
    """Give the branches on a leaf's new path what those on its old path knew, such as versions."""
    if kept is None:
        kept = _shared(steps[::-1], new_steps[::-1])
        # If steps were only put in or taken out, the branch above the kept ones has stayed.
        is_spliced = kept + _shared(steps, new_steps) >= min(len(steps), len(new_steps))
        kept -= kept > 0 and len(steps) != len(new_steps) and is_spliced
    moved = min(kept + 1, len(chain), len(new_chain))
    for old, new in zip(chain[-moved:], new_chain[-moved:], strict=True):
        if new.node is None or steps != new_steps:
            new.take_after(old)
    stayed = 1 + _shared(steps, new_steps)
    for old, new in list(zip(chain[:-moved], new_chain[:-moved], strict=False))[:stayed]:
        if new.node is None:
            new.take_after(old)
    for new in new_chain[:-moved]:
        new.is_reshaped = True
