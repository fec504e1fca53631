"""Which saved optimizer state belongs to which parameter of the target."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

import torch

from .._adapters import torch_private
from .._format import names, paths
from .._format.node import POSITION, Node, malformed
from .._load import state_dicts
from .findings import warn_of_positions
from .plan import Plan
from .source import Branch


class Saved(NamedTuple):
    """One parameter of the saved optimizer."""

    known_by: Literal["path", "name", "position"]
    key: str
    group: int
    state: Node | None
    state_path: str
    parameter: Node | None


class Names:
    """What the target's tensors are called, by their ids. All paths are canonical."""

    def __init__(self) -> None:
        self.paths: defaultdict[int, list[str]] = defaultdict(list)
        self.module_paths: list[tuple[str, str]] = []  # of each model, in the target and the file


def saved_members(
    plan: Plan, branch: Branch, node: Node, groups: list[dict[str, Any]]
) -> list[Saved]:
    states = paths.join(branch.path, "state")
    if node.type == "optimizer" and node.attrs.get("keyed_by") != "own":
        by: Any = node.attrs.get("keyed_by", "path")
        return [
            Saved(
                "position" if member.key.startswith(f"{POSITION}/") else by,
                member.key,
                member.group,
                member.state,
                f"{states}/{member.key}",
                state_dicts.parameter_of(plan.file, node, member, branch.path),
            )
            for member in state_dicts.members_of(plan.file, node, branch.path)
        ]
    members = []
    for number, group in enumerate(groups):
        given = group.get("param_names") or group["params"]
        if len(given) != len(group["params"]):
            raise malformed(branch.path, "a group has not as many names as parameters")
        for key, name in zip(group["params"], given, strict=True):
            link = names.name_of(key) or ""
            state = node.at(f"state/{link}") or node.at(f"state/{key}") if link else None
            by = "name" if isinstance(name, str) else "position"
            label = names.escape(name) if isinstance(name, str) else str(name)
            members.append(Saved(by, label, number, state, f"{states}/{link}", None))
    return members


def _bare(name: str) -> str:
    steps = paths.canonical(name).split("/")
    return "/".join(step for step in steps if step not in torch_private.WRAPPER_CHILDREN)


def _relative(found: Iterable[str], roots: Iterable[str]) -> list[str]:
    """Each path, and what is left of it under each model that it lies in."""
    found = list(found)
    return found + [p[len(root) + 1 :] for root in roots for p in found if p.startswith(f"{root}/")]


class Pairing:
    """`pairs` maps a parameter's index to a saved member's. Surer evidence is used first."""

    def __init__(
        self, plan: Plan, known: Names, optimizer: Any, saved: list[Saved], path: str
    ) -> None:
        self._plan, self._known, self.saved, self._path = plan, known, saved, path
        groups = optimizer.param_groups
        self.parameters: list[torch.Tensor] = [p for group in groups for p in group["params"]]
        given = [n for group in groups for n in group.get("param_names", ())]
        self._given = [paths.canonical(names.escape(str(n))) for n in given]
        if len(given) != len(self.parameters):
            self._given = []
        self.pairs: dict[int, int] = {}
        self._by_path()
        self._by_name()
        self._by_position()

    def label(self, index: int) -> str:
        found = self._known.paths.get(id(self.parameters[index]))
        return min(found) if found else self._given[index] if self._given else f"parameter {index}"

    def _pair(
        self,
        kind: str,
        of_saved: Callable[[Saved], Hashable],
        of_parameter: Callable[[int], Iterable[Hashable]],
        *,
        again: bool = False,
    ) -> None:
        """Pair where the evidence is unambiguous. With `again`, a member may serve several."""
        taken = set() if again else set(self.pairs.values())
        members: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, member in enumerate(self.saved):
            if member.known_by == kind and number not in taken:
                members[of_saved(member)].append(number)
        members.pop(None, None)
        claims: defaultdict[int, list[int]] = defaultdict(list)
        for index in range(len(self.parameters)) if members else ():
            if index not in self.pairs:
                keys = [key for key in of_parameter(index) if len(members.get(key, ())) == 1]
                if keys:
                    claims[members[keys[0]][0]].append(index)
        for number, indices in claims.items():
            if again or len(indices) == 1:
                self.pairs.update(dict.fromkeys(indices, number))

    def _sources(self, index: int) -> list[Branch]:
        return self._plan.fills.sources.get(id(self.parameters[index]), [])

    def _saved_paths(self, index: int) -> list[str]:
        return sorted(paths.canonical(branch.path) for branch in self._sources(index))

    def _own_paths(self, index: int) -> list[str]:
        return sorted(self._known.paths.get(id(self.parameters[index]), ()))

    def _by_path(self) -> None:
        self._pair("path", lambda m: paths.canonical(m.key), self._saved_paths)
        self._pair(
            "path", lambda m: m.parameter, lambda i: [b.node for b in self._sources(i)], again=True
        )
        self._pair("path", lambda m: self._plan.source.renamed(m.key), self._own_paths)
        # Without its model, an optimizer can still know its parameters' names.
        if self._given and not any(map(self._own_paths, range(len(self.parameters)))):
            renamed = [self._plan.source.renamed(m.key) for m in self.saved if m.known_by == "path"]
            wanted = [_bare(name) for name in self._given]
            roots = {
                path.removesuffix(wanted[0])
                for path in renamed
                if f"/{path}".endswith(f"/{wanted[0]}")
            }
            if roots:
                root = max(
                    sorted(roots), key=lambda r: len({r + name for name in wanted} & set(renamed))
                )
                self._pair(
                    "path", lambda m: self._plan.source.renamed(m.key), lambda i: [root + wanted[i]]
                )

    def _by_name(self) -> None:
        here = [target for target, _ in self._known.module_paths]
        there = [saved for _, saved in self._known.module_paths]
        evidence: list[Callable[[int], list[str]]] = [
            lambda i: _relative(self._saved_paths(i), there),
            lambda i: self._given[i : i + 1],
            lambda i: _relative(self._own_paths(i), here),
        ]
        for called in evidence:
            for spelling in (paths.canonical, _bare):
                self._pair_names(called, spelling)

    def _pair_names(
        self, called: Callable[[int], list[str]], spelling: Callable[[str], str]
    ) -> None:
        self._pair("name", lambda m: spelling(m.key), lambda i: map(spelling, called(i)))

    def _by_position(self) -> None:
        """Only for state that has no path, among the parameters that nothing else has claimed."""
        is_nameless = not self._given and not any(map(self._own_paths, range(len(self.parameters))))
        kinds = ("position", "name") if is_nameless else ("position",)
        members = [n for n, member in enumerate(self.saved) if member.known_by in kinds]
        free = [index for index in range(len(self.parameters)) if index not in self.pairs]
        if members and len(members) == len(free):
            self.pairs.update(zip(free, members, strict=True))
            warn_of_positions(self._plan.file.name, self._path)
        elif is_nameless and any(member.known_by == "path" for member in self.saved):
            self._plan.findings.refuse(
                f"the state of {paths.shown(self._path)} is saved by path, but the target does "
                "not say where this optimizer's parameters are; put their model in the target "
                "too, and use `select` if it should keep its weights"
            )
