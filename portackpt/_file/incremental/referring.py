"""Turns the datasets of a tree that a base holds already into references."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ... import _core
from ..._errors import CorruptError, Error
from ..._storage import bases, copies, digests, streams
from ..._storage.folders import places_of
from .. import comparing, paths, places
from ..collector import collector_paused
from ..node import METADATA, Node, datasets_under
from . import deltas
from .base import OpenBase, Reference, base_at, can_be_referred_to, is_plain_array, refer

# A reference takes about 300 bytes, and the rest of the gain has to be worth a second file.
LARGEST_COPIED = 4096
_MOST_PREFIXES = 8
_LONGEST_PATH = 15_000  # in characters, so that an attribute can hold it


class Earlier(NamedTuple):
    """A file to refer to."""

    location: streams.FileLike
    # If set, the new file is whole unless this share of its data can be left out, and also if the
    # earlier one cannot be read.
    least_share: float | None = None
    # For a file that is slow to read. It is filled with the SHA-256 of each dataset that was found
    # sound, by the base's digest and the id. The caller empties it if the file changes.
    digests: dict[str, comparing.Digests] | None = None
    # With `least_share`, it is filled with the share of its data that each save has had to write,
    # by the base's digest.
    shares: dict[str, list[float]] | None = None
    allows_deltas: bool = False


@contextlib.contextmanager
def referring(
    root: Node, f: streams.FileLike, earlier: Earlier | None
) -> Iterator[Callable[[], str] | None]:
    """The block writes `root` to `f`. If nothing is unchanged, the tree stays as it is.

    It calls what it gets just before the commit, which fails it if the base is gone for good.
    """
    if earlier is None:
        yield None
        return
    with contextlib.ExitStack() as stack:
        claim = None
        try:
            with collector_paused():
                claim = _refer(root, f, earlier, stack)
        except (Error, OSError):
            if earlier.least_share is None:
                raise
        yield claim
        if claim:  # the commit may have taken long, and not every program heeds a reservation
            claim()


def _refer(
    root: Node, f: streams.FileLike, earlier: Earlier, stack: contextlib.ExitStack
) -> Callable[[], str] | None:
    """Returns what makes sure that the base is in the folder of `f`, if the tree now needs it."""
    base = base_at(earlier.location)
    name, digest, claim = _checked_name(base, f), base.digest, None
    homes = [] if places.is_stream(f) else places_of(f)[-1:]
    if not homes and places.is_same(f, base.location):
        raise ValueError(
            f"{streams.name_of(f)}: writing into this open file would overwrite the base, "
            f"{base.name}; pass the file's path instead, or save without `base`"
        )
    for folder, own_name in homes:
        hint = None if name == own_name else name
        found = bases.name_in(folder, digest, hint)
        if found and not places.is_same(folder.at(found), base.location):
            base = base_at(folder.at(found))  # readers will use this copy, so its bytes count
            _checked_name(base, f)
        held = stack.enter_context(copies.opened(base.source))
        if isinstance(base.source, bytes) and digests.own(held) != digest:  # replaced just now
            return _refer(root, f, earlier, stack)
        claim = functools.partial(bases.claim, folder, digest, hint, base.location, held)
    if not (references := references_to(base, root, earlier, stack)):
        return None
    # A manager deletes only after its own save, and a kill is to leave nothing that holds it up.
    if homes and earlier.least_share is None:
        stack.enter_context(bases.reserved(homes[0][0], digest))
    refer(root, claim() if claim else name, digest, references)
    return claim


def _checked_name(base: OpenBase, f: streams.FileLike) -> str:
    name = places.bare_name(base.location)
    if not _core.is_bare_name(name):
        raise ValueError(
            f"{streams.name_of(f)}: the name of a base must be valid UTF-8 without `?`, a "
            f"backslash or control characters; rename {name!r}"
        )
    return name


def references_to(
    base: OpenBase, root: Node, earlier: Earlier, stack: contextlib.ExitStack
) -> dict[Node, Reference]:
    """The datasets to leave out, whole or but for their changes. `stack` holds the changes."""
    datasets = [node for node in datasets_under(root) if type(node.data) is not bytes]
    shares = _shares_so_far(base, earlier)
    # A new base pays once a save costs more than the average since this one, which counts too.
    least_share = max(earlier.least_share or 0, 1 - sum(shares) / len(shares))
    least = max(1, least_share * _size(datasets))
    described = set(datasets_under(root.get(METADATA) or Node({})))  # readable without the base
    large = [n for n in datasets if n.nbytes > LARGEST_COPIED and n not in described]
    large = list(filter(is_plain_array, large))
    try:
        equal = _equal(large, base, earlier, 0 if earlier.allows_deltas else least)
        found = {node: Reference(path, {}) for node, path in equal.items()}
        if earlier.allows_deltas:
            old_of, path_of = _namesakes(root, large, equal, base)
            for node, changes in deltas.find(
                base.file, old_of, least - _size(equal), stack
            ).items():
                found[node] = Reference(path_of[old_of[node]], changes)
    except CorruptError as error:
        raise CorruptError(
            f"the base {base.name} is damaged: {error.problem}",
            "pass an undamaged copy as `base`, or save without it",
        ) from None
    saved = _size(found) - sum(deltas.size_of(each.changes) for each in found.values())
    if saved < least:
        return {}
    shares.append(1 - saved / _size(datasets))
    return found


def _shares_so_far(base: OpenBase, earlier: Earlier) -> list[float]:
    if earlier.shares is None or not earlier.allows_deltas:
        return [1.0]
    if base.digest not in earlier.shares:
        earlier.shares.clear()
    return earlier.shares.setdefault(base.digest, [1.0])


def _equal(nodes: list[Node], base: OpenBase, earlier: Earlier, least: float) -> dict[Node, str]:
    """Those whose bytes the base has, each with its path there."""
    if not (candidates := _candidates(nodes, base, least)):
        return {}
    path_of = _paths(base.nodes[-1])
    known = None if earlier.digests is None else earlier.digests.setdefault(base.digest, {})
    pairs = [(n, each.id) for n, each in candidates.items() if len(path_of[each]) <= _LONGEST_PATH]
    equal = (n for each in _rounds(pairs) for n in comparing.equal_among(base.file, each, known))
    return {node: path_of[candidates[node]] for node in equal}


def _namesakes(
    root: Node, nodes: list[Node], equal: dict[Node, str], base: OpenBase
) -> tuple[dict[Node, Node], dict[Node, str]]:
    """For each node that is not `equal`, the base's dataset of its name. Then the base's paths."""
    own_path, path_of, top = _paths(root), _paths(base.nodes[-1]), base.nodes[-1]
    known = [n for n, path in path_of.items() if len(path) <= _LONGEST_PATH]
    known = list(filter(can_be_referred_to, known))
    usable, uses = set(known), Counter(map(top.at, equal.values()))
    # A module's paths are its state dict's keys, and either tree may lie deeper than the other.
    whole = {_endings(path_of[old])[0]: old for old in known}
    ending_in = {ending: old for old in reversed(known) for ending in _endings(path_of[old])}
    old_of = {}
    for node in (node for node in nodes if node not in equal):
        endings = _endings(own_path[node])
        for old in (top.at(own_path[node]), *map(whole.get, endings), ending_in.get(endings[0])):
            if old in usable and deltas.can_change_into(old, node):
                uses[old] += 1
                if uses[old] <= _core.MOST_REFERENCES:
                    old_of[node] = old
                break
    return old_of, path_of


def _endings(path: str) -> list[str]:
    """The longest comes first."""
    steps = path.replace(".", "/").split("/")
    return ["/".join(steps[start:]) for start in range(min(len(steps), _MOST_PREFIXES + 1))]


def _rounds(pairs: Iterable[tuple[Node, int | None]]) -> list[dict[int | None, Node]]:
    """Nodes by the id of their dataset in the base, in as few dicts as will hold them all."""
    rounds: defaultdict[int, dict[int | None, Node]] = defaultdict(dict)
    seen: Counter[int | None] = Counter()
    for node, dataset in pairs:
        rounds[seen[dataset]][dataset] = node
        seen[dataset] += 1
    return list(rounds.values())


def _size(nodes: Iterable[Node]) -> int:
    return sum(node.nbytes for node in nodes)


def _candidates(nodes: list[Node], base: OpenBase, least: float) -> dict[Node, Node]:
    """Datasets that checksums do not tell from these nodes, if they come to `least` bytes."""
    block_size, possible = base.file.block_size(), _size(nodes)
    known: defaultdict[object, dict[bytes, list[Node]]] = defaultdict(dict)
    for each in base.nodes:
        if each.nbytes > LARGEST_COPIED and can_be_referred_to(each):
            sums = base.file.checksums(each.id)
            known[each.dtype, each.shape, sums[:4]].setdefault(sums, []).append(each)
    found: dict[Node, Node] = {}
    uses: Counter[Node] = Counter()
    for node, first in comparing.first_checksums(nodes, block_size):
        same = None
        if alike := known.get((node.dtype, node.shape, first)):
            # Summing every block costs half as much as comparing, so it is only for a real choice.
            same = alike.get(
                comparing.checksums(node, block_size) if len(alike) > 1 else min(alike)
            )
        if same and uses[same[0]] < _core.MOST_REFERENCES * len(same):
            found[node] = same[uses[same[0]] % len(same)]
            uses[same[0]] += 1
        elif (possible := possible - node.nbytes) < least:
            break
    return found if possible >= least else {}


def _paths(root: Node) -> dict[Node, str]:
    """A shortest path to each node, through any names."""
    found, order = {root: ""}, [root]
    for group in order:
        for name, child in (group.children or {}).items():
            if child not in found:
                found[child] = paths.join(found[group], name)
                order.append(child)
    return found
