"""An optimizer's parameter groups: their options, and which saved group each one continues."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch

from ...._engine.findings import Refusal
from ...._engine.planner import Planner
from ...._errors import MismatchError
from ...._file import paths
from ...._file.entry import Entry
from ...._file.node import Node, malformed
from ...._printable import listed
from ...._report import Difference
from .members import Pairing
from .state import core_of, groups_of

GroupOptions = dict[str, Any]

# These say how this process runs the step, or name its parameters, so they stay the target's.
_OWN_OPTIONS = ("fused", "foreach", "capturable", "param_names")


def read_groups(planner: Planner, stored: Node, path: str, optimizer: Any) -> list[GroupOptions]:
    """The saved options, and the defaults for those that an older torch did not have."""
    # An option that is a lambda could not be stored, and stays the target's.
    storable = {
        number: Node(group.attrs, {n: c for n, c in children.items() if c.type != "unsupported"})
        for number, group in stored.items()
        for children in [group.children or {}]
    }
    groups = planner.read(Entry(planner.request.file, Node({"type": "list"}, storable), path))
    if any(isinstance(g, dict) and isinstance(g.get("params"), dict) for g in groups):
        raise MismatchError(
            f"{path} has dicts in place of lists, so it is no longer an optimizer (this happens "
            "when a Writer copies an optimizer path by path)",
            "copy the original with `portackpt convert`, or leave the optimizer out of the target",
        )
    if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
        raise malformed(path, "it is not a list of parameter groups")
    if (core := core_of(optimizer)) is None:
        return list(groups)
    blank: Any = object.__new__(type(core))
    vars(blank).update(vars(core), defaults=dict(core.defaults))
    upgraded = [{**group, "params": []} for group in groups]
    with contextlib.suppress(Exception):  # such as when they are another algorithm's options
        blank.__setstate__({"state": defaultdict(dict), "param_groups": upgraded})
    return [{**new, **old} for new, old in zip(upgraded, groups, strict=True)]


def lacking_option(groups: list[GroupOptions], optimizer: Any) -> str | None:
    """One that the optimizer needs and the file has not: a sign of another algorithm."""
    needed = {*getattr(optimizer, "defaults", ())} - {*_OWN_OPTIONS, "differentiable"}
    for name, value in groups_of(optimizer)[0].items():
        if name in needed and not callable(value) and any(name not in group for group in groups):
            return str(name)
    return None


def _listed(labels: list[str]) -> str:
    return f"[{listed(labels, 6)}]"


class GroupMatch:
    def __init__(
        self, pairing: Pairing, optimizer: Any, saved_count: int, *, is_part: bool
    ) -> None:
        """If it `is_part`, other ranks may have the members that it lacks."""
        self._pairing = pairing
        indices = iter(range(len(pairing.parameters)))
        self._own = [[next(indices) for _ in group["params"]] for group in groups_of(optimizer)]
        self._saved: list[set[int]] = [set() for _ in range(saved_count)]
        repeats = pairing.repeats()
        for number, member in enumerate(pairing.saved):
            self._saved[member.group].update(() if number in repeats else [number])
        self._is_part = is_part

    def sources(self) -> list[int | None]:
        """For each of the target's groups, the one saved group that its parameters come from."""
        pairs, members = self._pairing.pairs, self._pairing.saved
        sources: list[int | None] = []
        for number, own in enumerate(self._own):
            found = {members[pairs[index]].group for index in own if index in pairs}
            if not own and number < len(self._saved) and (self._is_part or not self._saved[number]):
                found = {number}
            sources.append(found.pop() if len(found) == 1 else None)
        return sources

    def report(
        self, planner: Planner, path: str, unselected: set[int], *, must_agree: bool
    ) -> bool:
        """Report each group that differs, and return whether none does."""
        pairs, selection, is_same = self._pairing.pairs, planner.request.selection, True
        for number in range(max(len(self._own), len(self._saved))):
            in_target, in_file = number < len(self._own), number < len(self._saved)
            own = self._own[number] if in_target else []
            saved = self._saved[number] if in_file else set()
            only_saved = sorted(saved - {pairs[index] for index in own if index in pairs})
            only_own = [index for index in own if pairs.get(index) not in saved]
            if in_target and in_file and not only_own and (self._is_part or not only_saved):
                continue
            is_same = False
            theirs = _listed([self._pairing.saved[member].key for member in only_saved])
            ours = _listed([self._pairing.label(index) for index in only_own])
            there = (
                "is absent" if not in_file else f"has {theirs}" if only_saved else f"lacks {ours}"
            )
            here = "is absent" if not in_target else f"has {ours}" if only_own else "does not"
            where = paths.join(path, f"param_groups/{number}")
            planner.report(Difference(where, there, here))
            is_left_to_select = (
                bool(selection and not selection.takes(""))
                and unselected.issuperset(only_saved)
                and pairs.keys().isdisjoint(only_own)
            )
            if must_agree and not is_left_to_select:
                problem = f"{where} {there} in the file but {here} in the target"
                planner.report(Refusal(problem, only_if_strict=True))
        return is_same


def merged_options(
    own: GroupOptions, saved: GroupOptions, filled: Container[int], made: dict[int, Any]
) -> GroupOptions:
    """An option that is a tensor stays one. `made` has those of other groups, by saved value."""
    new = {}
    for name, value in saved.items():
        is_number = isinstance(value, (torch.Tensor, float))
        if not (is_number and isinstance(own.get(name), torch.Tensor)):
            new[name] = value
        elif id(own[name]) in filled:
            continue  # the caller has it in the tree too
        elif isinstance(value, torch.Tensor) and id(value) in made:
            new[name] = made[id(value)]
        else:
            values = torch.as_tensor(value, dtype=own[name].dtype, device="cpu").detach()
            new[name] = made[id(value)] = values.to(own[name].device, copy=True)
    return own | {name: value for name, value in new.items() if name not in _OWN_OPTIONS}
