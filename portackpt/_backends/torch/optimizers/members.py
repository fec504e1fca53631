"""Which saved optimizer state belongs to which parameter of the target."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ...._engine.findings import Refusal, reordered, warn_of_positions
from ...._engine.placement import COUNTERS
from ...._engine.planner import Planner
from ...._file import names, paths
from ...._file.entry import Entry
from ...._file.node import POSITION, Node, malformed
from ... import state_dicts
from .. import torch_private
from ..modules.order import is_out_of_order
from .state import groups_of, is_torchs, parameters_of

# Factored statistics have a 1 in place of one dimension.
_FACTORED = frozenset({"row_var", "col_var"})
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"})


class Saved(NamedTuple):
    """One parameter of the saved optimizer."""

    known_by: Literal["path", "name", "position"]
    key: str
    group: int
    state: Entry | None
    state_path: str
    parameter: Node | None


def saved_members(entry: Entry, groups: list[dict[str, Any]]) -> list[Saved]:
    node, states = entry.stored, paths.join(entry.path, "state")
    if node.type == "optimizer" and not state_dicts.has_own_design(node):
        by: Any = node.attrs.get("keyed_by", "path")
        return [
            Saved(
                "position" if member.key.startswith(f"{POSITION}/") else by,
                member.key,
                member.group,
                member.state,
                f"{states}/{member.key}",
                state_dicts.parameter_of(entry, member),
            )
            for member in state_dicts.members_of(entry)
        ]
    members, table = [], Entry(entry.file, node.get("state") or Node({}, {}), states)
    for number, group in enumerate(groups):
        given = group.get("param_names") or group["params"]
        if len(given) != len(group["params"]):
            raise malformed(
                entry.path, "a parameter group has different numbers of names and parameters"
            )
        for key, name in zip(group["params"], given, strict=True):
            link = names.name_of(key) or ""
            state = table.link(link) or table.link(str(key)) if link else None
            by = "name" if isinstance(name, str) else "position"
            label = names.escape(name) if isinstance(name, str) else str(name)
            members.append(Saved(by, label, number, state, f"{states}/{link}", None))
    return members


def _bare(name: str) -> str:
    steps = paths.canonical(name).split("/")
    return "/".join(step for step in steps if step not in torch_private.WRAPPER_CHILDREN)


def _relative(found: Iterable[str], roots: Container[str]) -> list[str]:
    """Each path, and what is left of it under each model that it lies in."""
    found = list(found)
    return found + [
        p[at + 1 :] for p in found for at, c in enumerate(p) if c == "/" and p[:at] in roots
    ]


class Pairing:
    """`pairs` maps a parameter's index to a saved member's. Surer evidence is used first."""

    def __init__(self, planner: Planner, optimizer: Any, saved: list[Saved], path: str) -> None:
        self._planner, self.saved, self._path = planner, saved, path
        self.parameters = parameters_of(optimizer)
        given = [n for group in groups_of(optimizer) for n in group.get("param_names", ())]
        self._given = [paths.canonical(names.escape(str(n))) for n in given]
        if len(given) != len(self.parameters):
            self._given = []
        self.pairs: dict[int, int] = {}
        self._by_path()
        self._by_name()
        self._by_position()

    def label(self, index: int) -> str:
        found = self._own_paths(index)
        return min(found) if found else self._given[index] if self._given else f"parameter {index}"

    def repeats(self) -> set[int]:
        """Members that repeat another, as when two stages each had a copy of a tied weight."""
        file, found = self._planner.request.file, set[int]()
        for index, number in self.pairs.items():
            if len(sources := {entry.node for entry in self._sources(index)}) > 1:
                state = self.saved[number].state
                for other, member in enumerate(self.saved):
                    if member.parameter in sources and state and member.state:
                        is_same = file.have_same_values(state.stored, member.state.stored)
                        found.update([other] if is_same else ())
        return found - set(self.pairs.values())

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

    def _sources(self, index: int) -> tuple[Entry, ...]:
        return self._planner.find(self.parameters[index]).entries

    def _saved_paths(self, index: int) -> list[str]:
        return sorted(paths.canonical(entry.path) for entry in self._sources(index))

    def _own_paths(self, index: int) -> list[str]:
        return sorted(self._planner.find(self.parameters[index]).paths)

    def _by_path(self) -> None:
        new_path = self._planner.request.renaming.new_path
        self._pair("path", lambda m: paths.canonical(m.key), self._saved_paths)
        self._pair(
            "path", lambda m: m.parameter, lambda i: [b.node for b in self._sources(i)], again=True
        )
        self._pair("path", lambda m: new_path(m.key), self._own_paths)
        # Without its model, an optimizer can still know its parameters' names.
        if self._given and not any(map(self._own_paths, range(len(self.parameters)))):
            renamed = [new_path(m.key) for m in self.saved if m.known_by == "path"]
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
                self._pair("path", lambda m: new_path(m.key), lambda i: [root + wanted[i]])

    def _by_name(self) -> None:
        models = self._planner.shared(state_dicts.Models)
        evidence: list[Callable[[int], list[str]]] = [
            lambda i: _relative(self._saved_paths(i), models.saved_paths),
            lambda i: self._given[i : i + 1],
            lambda i: _relative(self._own_paths(i), models.paths),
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
            self._check_order([self.parameters[index] for index in free], members)
        elif is_nameless and any(member.known_by == "path" for member in self.saved):
            problem = (
                f"the state of {paths.shown(self._path)} is saved by path, but this optimizer's "
                "parameters have no paths, since no model in the target holds them"
            )
            remedy = (
                "put the model in the target too, and `select` only the optimizer if the model "
                "should keep its weights"
            )
            self._planner.report(Refusal(problem, remedy))

    def _check_order(self, parameters: list[torch.Tensor], members: list[int]) -> None:
        planner, has_state = self._planner, any(self.saved[number].state for number in members)
        places = filter(
            None, map(planner.shared(state_dicts.Models).moved.get, map(id, parameters))
        )
        if has_state and is_out_of_order(places):
            remedy = (
                "declare the parameters in the saved order; to be free to reorder them later, "
                "save the model and the optimizer"
            )
            planner.report(reordered(self._path, f"{remedy} themselves"))
        else:
            warn_of_positions(planner.request.file.name, self._path)


def misfit(
    member: Saved, parameter: torch.Tensor, optimizer: Any, weight: Node | None
) -> Node | None:
    """A saved tensor which shows that the state cannot belong to a parameter of this shape.

    `weight` is what the file has for the parameter. Without it, only the moments can tell.
    """
    if nn.parameter.is_lazy(parameter):
        return None
    saved = member.parameter
    if saved and saved.type != "uninitialized" and saved.tensor_shape != parameter.shape:
        return saved
    if member.state is None or isinstance(optimizer, torch.optim.LBFGS):
        return None
    for name, node in member.state.stored.items():
        shape = node.tensor_shape
        is_moment = (node.is_tensor or node.is_subclass) and name not in COUNTERS
        if not is_moment or shape in ((), parameter.shape):
            continue
        if name in _FACTORED and len(shape) == parameter.dim():
            if any(n not in (1, full) for n, full in zip(shape, parameter.shape, strict=True)):
                return node
        elif is_torchs(optimizer) or (name in _MOMENTS and not (saved or weight)):
            return node
    return None
