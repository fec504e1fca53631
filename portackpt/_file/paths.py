"""Paths inside a checkpoint: joining them, and matching the caller's prefixes and globs."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from .._errors import MismatchError
from .._printable import listed
from .node import POSITION, TENSOR_GROUPS, VALUE, Node, is_folded, nodes_under
from .sieve import Sieve

T = TypeVar("T")

_IN_PATHS = (POSITION, VALUE)  # the reserved names that every walk goes through
_INVISIBLE = re.compile(r"/\.(?:object|value|tensors)(?=/|$)")
_RESERVED = re.compile(r"(?:^|/)\.(?!position(?:/|$))")
_WILDCARD = re.compile(r"\*\*/?|\*|\?|\[!?[^\]/]+\]")
_GLOB_TOKEN = re.compile(f"{_WILDCARD.pattern}|.", re.DOTALL)
_ESCAPED = {"[[]": "[", "[*]": "*", "[?]": "?"}  # as `glob.escape` spells them


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def shown(path: str) -> str:
    return path or "the root"


def logical(path: str) -> str:
    """The path by which a user knows what is stored at `path`."""
    return _INVISIBLE.sub("", "/" + path)[1:]


def is_reserved(path: str) -> bool:
    """Whether a logical path goes through a name that only the format uses."""
    return _RESERVED.search(path) is not None


def canonical(path: str) -> str:
    """The same for every way to write a path, since the dots of flat keys are boundaries too."""
    return path.strip("/").replace(".", "/")


def walk(
    node: Node,
    path: str = "",
    reserved: Sequence[str] | bool = False,
    avoided: Container[Node] = (),
    unfolds: Callable[[str], bool] | None = None,
) -> Iterator[tuple[str, Node]]:
    """Every path from `node` down, parents first. A shared node is met once for each path.

    After the last path, the walk goes on under the `reserved` names, or under all if that is True.
    It does so once for each group, and those names stay in the paths: `logical` takes them out.
    `unfolds` tells by its path whether a sequence that is stored as columns is worth entering.
    """
    starts, entered = [(path, node)], set[Node]()
    for start in starts:  # it grows on the way
        pending = [start]
        while pending:
            path, node = pending.pop()
            if node.children is None:
                yield path, node
                continue
            kind = node.attrs.get("type")
            if kind != "value":
                yield path, node
            if kind in TENSOR_GROUPS or node in avoided:
                continue
            if unfolds and is_folded(node) and not unfolds(path):
                continue
            above = f"{path}/" if path else ""
            below = [(path if name == VALUE else above + name, n) for name, n in node.items()]
            pending += reversed(below)
            if reserved and node not in entered:
                entered.add(node)
                for name in node.children if reserved is True else reserved:
                    if name[0] == "." and name in node.children and name not in _IN_PATHS:
                        starts.append((above + name, node.children[name]))


def of_all(roots: Iterable[Node]) -> Iterator[str]:
    """The paths of several trees. A node that an earlier tree has is not entered again."""
    seen: set[Node] = set()
    for root in roots:
        found = list(walk(root, avoided=seen))
        yield from (path for path, _ in found)
        seen.update(node for _, node in found)


def first_paths(root: Node) -> dict[Node, str]:
    """One path for each node, through reserved names only where there is no other.

    What holds the values of a sequence of columns has the path of that sequence.
    """
    found = {root: ""}
    for path, node in walk(root, reserved=True, unfolds=lambda _: False):
        found.setdefault(node, path)
        if node.children and node.is_leaf:
            found.update(
                (part, join(path, name)) for name, part in node.items() if part not in found
            )
    for node, path in [each for each in found.items() if is_folded(each[0])]:
        found.update((each, path) for each in nodes_under(node) if each not in found)
    return found


def of_ids(root: Node, ids: Iterable[int | None]) -> list[str]:
    """What a message calls each of these nodes."""
    by_id = {node.id: path for node, path in first_paths(root).items()}
    return [shown(logical(by_id.get(i, ""))) for i in ids]


def datasets(node: Node) -> set[Node]:
    """Every dataset that has a path from `node` down, and the components of its tensors.

    A column stands for its cells.
    """
    if node.children is None:
        return {node}
    leaves, pending, seen = set[Node](), [node], {node}
    for group in pending:  # it grows on the way
        children: Any = group.children
        if group.is_leaf:
            leaves.add(group)
            continue
        below = set(children.held() if is_folded(group) else (each for _, each in group.items()))
        pending += below - seen
        seen |= below
    return {part for leaf in leaves for part in (leaf.children or {"": leaf}).values()}


def near(path: str, known: Iterable[str]) -> str:
    """A hint that names the known path most like `path`, or nothing."""
    # Comparing is slow, and a hint is not worth seconds.
    close = difflib.get_close_matches(path, list(itertools.islice(known, 2000)), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _check_all_matched(
    argument: str, unused: dict[str, str], known: Iterable[str], match: Callable[[str], object]
) -> None:
    """An entry that lies under another has not been tried yet, so it gets a try at `known`."""
    known = list(known) if unused else []
    for path in known:
        match(path)  # which takes what matches out of `unused`
    if not unused:
        return
    entries = list(unused.values())
    wrong = listed([f"{entry!r}{near(entry, known)}" for entry in entries[:5]] + entries[5:], 5)
    firsts = list(dict.fromkeys(path.partition("/")[0] for path in known if path))
    raise MismatchError(
        f"nothing matches {wrong} in `{argument}`",
        "correct or remove it (paths start at the root of the tree, which has "
        f"{listed(firsts, 5) or 'nothing under it'})",
    )


def _translate(token: str) -> str:
    if token.startswith("**"):
        return "(?:.*[/.])?" if token.endswith("/") else ".*"
    if len(token) > 2:
        negated = token[1] == "!" and len(token) > 3
        members = re.escape(token[1 + negated : -1]).replace(r"\-", "-")
        return f"[^/{members}]" if negated else f"[{members}]"
    return {"*": "[^/]*", "?": "[^/]", "/": "[/.]", ".": "[/.]"}.get(token, re.escape(token))


def _compile(entry: str) -> re.Pattern[str]:
    entry = entry.strip("/")
    literal = re.escape(entry)
    glob = "".join(map(_translate, _GLOB_TOKEN.findall(entry)))
    try:
        return re.compile(rf"(?:{literal}|{glob})(?=[/.]|\Z)", re.DOTALL)
    except re.error:
        return re.compile(rf"{literal}(?=[/.]|\Z)")


def _for_sieve(path: str) -> str:
    """Each boundary is a slash, and so is the end."""
    return path.replace(".", "/") + "/"


def _sieve_of(entries: Iterable[str]) -> Sieve:
    """It is exact for an entry without a wildcard."""
    sieve = Sieve()
    for entry in entries:
        *pieces, last = _WILDCARD.split(bare := entry.strip("/"))
        pieces = [piece.replace(".", "/") for piece in pieces]
        sieve.add(entry, [*pieces, _for_sieve(last) if bare else ""])
    return sieve


Parts = tuple[tuple[str, ...], str]  # what each star of a pattern stands for, and the rest


def _is_star(token: str) -> bool:
    return token[0] in "*?" or (len(token) > 2 and token not in _ESCAPED)


def _capturing(entry: str) -> re.Pattern[str]:
    tokens = _GLOB_TOKEN.findall(entry.strip("/"))
    glob = "".join(
        f"({_translate(each)})" if _is_star(each) else _translate(each) for each in tokens
    )
    return re.compile(rf"{glob}(?=[/.]|\Z)" if glob else "", re.DOTALL)


def parts_of(patterns: Iterable[str], known: Iterable[str]) -> dict[str, list[tuple[Parts, str]]]:
    """For each pattern, the known paths that are, or lie under, what it names, with their parts."""
    compiled = {pattern: _capturing(pattern) for pattern in patterns}
    matches: dict[str, list[tuple[Parts, str]]] = {pattern: [] for pattern in compiled}
    sieve = _sieve_of(compiled)
    for path in known:
        for pattern in sieve.candidates(_for_sieve(path)):
            if found := compiled[pattern].match(path):
                stars = tuple(each.replace(".", "/") for each in found.groups())
                rest = canonical(path[found.end() :]).lstrip("/")
                matches[pattern].append(((stars, rest), path))
    return matches


def from_parts(pattern: str, parts: Parts) -> str:
    """The canonical path that `parts_of` would take apart so."""
    tokens, stars = _GLOB_TOKEN.findall(pattern.strip("/")), list(parts[0])
    if sum(map(_is_star, tokens)) != len(stars):
        raise ValueError("the edit's paths do not all have the same number of * wildcards")
    steps = (stars.pop(0) if _is_star(each) else _ESCAPED.get(each, each) for each in tokens)
    return canonical(f"{''.join(steps)}/{parts[1]}")


class Patterns:
    """Paths or globs. Each matches what it names and everything under that."""

    def __init__(self, argument: str, entries: str | Iterable[str]) -> None:
        self._argument = argument
        entries = [entries] if isinstance(entries, str) else list(entries)
        if not all(isinstance(entry, str) for entry in entries):
            raise TypeError(f"`{argument}` takes a path or a list of paths, not {entries!r}")
        self._unused = {entry: entry for entry in entries}
        self.entries = frozenset(entries)
        self._globs = {entry: _compile(entry) for entry in self.entries if _WILDCARD.search(entry)}
        self._sieve = _sieve_of(self.entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def matches(self, path: str) -> bool:
        is_matched = False
        for entry in self._sieve.candidates(_for_sieve(path)):
            if entry not in self._globs or self._globs[entry].match(path):
                self._unused.pop(entry, None)
                is_matched = True
        return is_matched

    def may_match_under(self, path: str) -> bool:
        """Whether an entry could match something under `path` without matching `path` itself."""
        above = canonical(logical(path)) + "/" * bool(path)
        starts = (re.split(r"[*?[]", canonical(entry), maxsplit=1) for entry in self.entries)
        return any(
            start.startswith(above) or (bool(glob) and above.startswith(start))
            for start, *glob in starts
        )

    def matched(self, known: Iterable[str]) -> set[str]:
        """The entries that have matched so far, or that match one of these paths."""
        for path in known if self._unused else ():
            self.matches(path)
        return {entry for entry in self.entries if entry not in self._unused}

    def check_all_matched(self, known: Iterable[str], excused: Iterable[str] = ()) -> None:
        for entry in excused:
            self._unused.pop(entry, None)
        _check_all_matched(self._argument, self._unused, known, self.matches)


class Prefixes(Generic[T]):
    """Values by path prefix. The longest prefix wins."""

    def __init__(self, argument: str, entries: Mapping[str, T]) -> None:
        self._argument = argument
        if not all(isinstance(prefix, str) for prefix in entries):
            raise TypeError(f"the keys of `{argument}` are paths, not {list(entries)!r}")
        self._values = {canonical(prefix): value for prefix, value in entries.items()}
        self._unused = {canonical(prefix): prefix for prefix in entries if prefix.strip("/")}

    def find(self, path: str) -> tuple[T, str] | None:
        """The value for `path`, and the canonical rest of the path after its prefix."""
        found = None
        prefix = whole = canonical(path)
        while True:
            if prefix in self._values:
                self._unused.pop(prefix, None)
                found = found or (self._values[prefix], whole[len(prefix) :].lstrip("/"))
            if not prefix:
                return found
            prefix = prefix.rpartition("/")[0]

    def check_all_matched(self, known: Iterable[str]) -> None:
        _check_all_matched(self._argument, self._unused, known, self.find)
