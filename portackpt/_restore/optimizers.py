"""Restoring an optimizer: state by parameter, and options by group."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._format import names, paths
from .._format.node import Node, malformed
from .._load.survey import Role
from .._tree import allowed, optimizers, trust
from .._tree.walk import substitute, tensors_in
from . import optimizer_state
from .findings import describe, describe_node
from .members import Names, Pairing, saved_members
from .plan import Plan, Stage
from .source import Branch

# These say how this process runs the step, or name its parameters, so they stay the target's.
_OWN_OPTIONS = ("fused", "foreach", "capturable", "param_names")
_LISTED = 6


def _listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _LISTED} more" if labels[_LISTED:] else ""
    return f"[{', '.join(labels[:_LISTED])}{more}]"


class OptimizerMatch:
    def __init__(self, plan: Plan, branch: Branch, optimizer: Any, path: str) -> None:
        self._plan, self._branch, self._optimizer, self._path = plan, branch, optimizer, path
        self._states: dict[int, tuple[Node | None, Callable[[], Any] | None]] = {}
        self._rest: dict[Any, Callable[[], Any]] = {}
        self.restores_options = plan.source.selects(paths.join(branch.path, "param_groups"))
        self.group_sources: list[int | None] = []  # for each of the target's groups, the file's

    def run(self, known: Names) -> None:
        plan, branch, node = self._plan, self._branch, self._branch.node
        plan.consumed.add(branch)
        if node is None or not optimizers.is_state_dict(node.children or ()):
            plan.findings.mismatched(self._path, describe_node(node), "an optimizer")
            return
        self._groups = self._read_groups(node)
        self._upgrade_groups()
        if not self._is_same_algorithm(node):
            return
        self._saved = saved_members(plan, branch, node, self._groups)
        self._pairing = Pairing(plan, known, self._optimizer, self._saved, self._path)
        is_same = self._match_groups(self._match_states())
        if isinstance(self._optimizer, torch.optim.LBFGS) and not (
            is_same and self._is_in_order(node)
        ):
            plan.findings.refuse(
                f"{paths.shown(self._path)} is an LBFGS, whose state is one vector over all parameters, "
                "so they must be the same and in the same order as when it was saved; pass them to "
                "it in that order, or leave it out of the target"
            )
        for name, child in (node.children or {}).items():
            if name == ".unowned" or (name[0] != "." and name not in ("state", "param_groups")):
                home = paths.join(branch.path, name)
                self._rest[names.key_of(name)] = plan.value(
                    plan.late, child, home, node.record(name)
                )
        plan.before_late_reading.append(self._place)
        plan.actions[Stage.OPTIMIZERS].append(self._apply)

    def _read_groups(self, node: Node) -> list[dict[str, Any]]:
        home = paths.join(self._branch.path, "param_groups")
        stored: Any = node.get("param_groups")
        # An option that is a lambda could not be stored, and stays the target's.
        options = {}
        for number, group in stored.items():
            kept = {n: c for n, c in (group.children or {}).items() if c.type != "unsupported"}
            options[number] = Node(group.attrs, kept) if group.children is not None else group
        groups = self._plan.read_now(Node({"type": "list"}, options), home)
        if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
            raise malformed(home, "it is not a list of parameter groups")
        return list(groups)

    def _upgrade_groups(self) -> None:
        """Let __setstate__ fill in the options that an older version lacked, on a stand-in."""
        stand_in: Any = object.__new__(type(self._optimizer))
        vars(stand_in).update(vars(self._optimizer), defaults=dict(self._optimizer.defaults))
        groups = [{**group, "params": []} for group in self._groups]
        with contextlib.suppress(Exception):  # such as when they are another algorithm's options
            stand_in.__setstate__({"state": defaultdict(dict), "param_groups": groups})
        self._groups = [{**new, **old} for new, old in zip(groups, self._groups, strict=True)]

    def _is_same_algorithm(self, node: Node) -> bool:
        saved, current = node.attrs.get("class"), trust.full_name(type(self._optimizer))
        if saved == current:
            return True
        if isinstance(saved, str) and allowed.is_listed(saved) and allowed.is_listed(current):
            self._plan.findings.mismatched(self._path, f"a {saved}", f"a {current}")
            return False
        needed = self._optimizer.defaults.keys() - {*_OWN_OPTIONS, "differentiable"}
        own = self._optimizer.param_groups[0]
        lacking = sorted(
            n
            for n in needed
            if n in own and not callable(own[n]) and any(n not in g for g in self._groups)
        )
        if lacking:
            found = f"an optimizer without the option {lacking[0]!r}"
            self._plan.findings.mismatched(self._path, found, f"a {current}")
        return not lacking

    def _match_states(self) -> dict[int, int]:
        """Returns the pairs that fit, selected or not."""
        plan, pairing = self._plan, self._pairing
        fitting = {}
        # If only some weights are selected, the others are fresh, and so should their state be.
        some_weights = any(id(p) in plan.fills.sources for p in pairing.parameters)
        for index, parameter in enumerate(pairing.parameters):
            path = paths.join(self._path, f"state/{pairing.label(index)}")
            member = self._saved[pairing.pairs[index]] if index in pairing.pairs else None
            is_fresh = some_weights and id(parameter) not in plan.fills.sources
            if member is None:
                if (
                    not is_fresh
                    or id(parameter) in plan.fills.unrestored
                    or self._is_all_selected()
                ):
                    plan.findings.missing(path, self._branch)
                continue
            fitting[index] = pairing.pairs[index]
            if not plan.source.selects(member.state_path) or (
                is_fresh and member.known_by == "path" and not plan.source.selects(member.key)
            ):
                continue
            wrong = member.parameter
            if (
                wrong is None
                or wrong.type == "uninitialized"
                or nn.parameter.is_lazy(parameter)
                or wrong.tensor_shape == parameter.shape
            ):
                wrong = member.state and optimizer_state.misfit(
                    member.state, parameter, self._optimizer
                )
            if wrong is not None:
                plan.findings.mismatched(
                    path, f"for {describe_node(wrong)}", f"for {describe(parameter)}"
                )
            elif id(parameter) not in plan.fills.unrestored:
                value = None
                if member.state is not None:
                    value = plan.value(plan.late, member.state, member.state_path, None, Role.EXACT)
                    plan.findings.restored(
                        path, member.state_path if member.known_by == "path" else path
                    )
                self._states[index] = member.state, value
        paired = set(pairing.pairs.values())
        self._ignored = {
            number
            for number, m in enumerate(self._saved)
            if number not in paired
            and (
                not plan.source.selects(m.state_path)
                or (some_weights and m.known_by == "path" and not plan.source.selects(m.key))
            )
        }
        plan.findings.report.unexpected += [
            member.state_path
            for number, member in enumerate(self._saved)
            if number not in paired and number not in self._ignored and member.state is not None
        ]
        return fitting

    def _is_all_selected(self) -> bool:
        return self._plan.source.selects("")

    def _match_groups(self, pairs: dict[int, int]) -> bool:
        """Returns whether the groups are the same."""
        plan, pairing = self._plan, self._pairing
        wanted = self.restores_options
        indices = iter(range(len(pairing.parameters)))
        own = [[next(indices) for _ in group["params"]] for group in self._optimizer.param_groups]
        is_same = True
        for number in range(max(len(own), len(self._groups))):
            path = paths.join(self._path, f"param_groups/{number}")
            mine = own[number] if number < len(own) else []
            theirs = [n for n, member in enumerate(self._saved) if member.group == number]
            if number < len(own):
                sources = {self._saved[pairs[i]].group for i in mine if i in pairs}
                if not mine and not theirs and number < len(self._groups):
                    sources = {number}
                source = sources.pop() if len(sources) == 1 and wanted else None
                self.group_sources.append(source)
                if source is not None:
                    plan.findings.restored(
                        path, paths.join(self._branch.path, f"param_groups/{source}")
                    )
            found = {pairs.get(i) for i in mine}
            if found == set(theirs) and (number < len(own)) == (number < len(self._groups)):
                continue
            is_same = False
            only_saved = [self._saved[n].key for n in theirs if n not in found]
            only_own = [pairing.label(i) for i in mine if pairs.get(i) not in theirs]
            saved = f"has {_listed(only_saved)}" if only_saved else f"lacks {_listed(only_own)}"
            current = f"has {_listed(only_own)}" if only_own else "does not"
            saved = saved if number < len(self._groups) else "is absent"
            current = current if number < len(own) else "is absent"
            plan.findings.differs(path, saved, current)
            # What `select` left out is no reason to refuse.
            is_explained = (
                not self._is_all_selected()
                and all(n in self._ignored for n in theirs if n not in found)
                and all(i not in pairs for i in mine if pairs.get(i) not in theirs)
            )
            if wanted and not is_explained:
                plan.findings.misfit(f"{path} {saved} in the file but {current} in the target")
        return is_same

    def _is_in_order(self, node: Node) -> bool:
        parameters = self._pairing.parameters
        length = sum(p.numel() * (2 if p.is_complex() else 1) for p in parameters)
        direction = self._saved[0].state.get("d") if self._saved and self._saved[0].state else None
        return all(index == number for index, number in self._pairing.pairs.items()) and (
            direction is None or not direction.is_tensor or direction.shape == (length,)
        )

    def _place(self) -> None:
        groups = [group for group in self._optimizer.param_groups for _ in group["params"]]
        reused: set[Any] = set()
        for index, (state, _) in self._states.items():
            parameter = self._pairing.parameters[index]
            if state is None:
                self._optimizer.state.pop(parameter, None)
            else:
                optimizer_state.place(
                    self._plan.late.loader, state, parameter, self._optimizer, groups[index], reused
                )

    def _apply(self) -> None:
        optimizer, parameters = self._optimizer, self._pairing.parameters
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        state = {numbers.get(id(key), key): value for key, value in optimizer.state.items()}
        used: set[Node] = set()
        for index, (node, value) in self._states.items():
            if node is not None and value is not None:
                state[index] = _copied(value(), parameters[index]) if node in used else value()
                used.add(node)
        rest = {key: value() for key, value in self._rest.items()}
        state.update(rest.pop(".unowned", {}))
        groups = [
            _options(group, None if source is None else self._groups[source], numbers)
            for group, source in zip(optimizer.param_groups, self.group_sources, strict=True)
        ]
        optimizer_state.hand_over(optimizer, {"state": state, "param_groups": groups, **rest})


def _copied(state: Any, parameter: torch.Tensor) -> Any:
    """For a parameter that was tied when it was saved, and is not now."""
    copies = {
        id(t): t.clone() if path in optimizers.COUNTERS else t.to(parameter.device, copy=True)
        for path, t in tensors_in(state)
    }
    return substitute(copy.copy(state), copies)


def _options(
    own: dict[str, Any], saved: dict[str, Any] | None, numbers: dict[int, int]
) -> dict[str, Any]:
    options = dict(own)
    for name, value in (saved or {}).items():
        mine = own.get(name)
        if isinstance(mine, torch.Tensor) and isinstance(value, (torch.Tensor, float)):
            # A captured graph may hold this very tensor.
            mine.detach().copy_(torch.as_tensor(value, dtype=mine.dtype, device="cpu"))
        elif name not in _OWN_OPTIONS:
            options[name] = value
    return {**options, "params": [numbers[id(parameter)] for parameter in own["params"]]}
