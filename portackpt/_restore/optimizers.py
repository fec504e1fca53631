"""Restoring an optimizer: state by parameter, and options by group."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from .._format import names, paths
from .._format.node import UNOWNED, Node
from .._load.survey import Role
from .._tree import allowed, optimizers, trust
from .._tree.walk import substitute, tensors_in
from . import flattened, groups, optimizer_state
from .findings import describe, describe_node
from .members import Names, Pairing, Saved, saved_members
from .plan import Plan, Stage
from .sharing import is_private
from .source import Branch


class OptimizerMatch:
    def __init__(self, plan: Plan, branch: Branch, optimizer: Any, path: str) -> None:
        self._plan, self._branch, self._optimizer, self._path = plan, branch, optimizer, path
        self._states: dict[int, tuple[Node, Callable[[], Any]] | None] = {}  # by parameter index
        self._rest: dict[Any, Callable[[], Any]] = {}
        # For each of the target's groups, the saved one. Empty if options are not restored.
        self.group_sources: list[int | None] = []

    def run(self, known: Names) -> None:
        plan, branch, node = self._plan, self._branch, self._branch.node
        plan.consumed.add(branch)
        if node is not None and flattened.is_flat_optimizer(node):
            node = flattened.nested_optimizer(plan, known, node, self._optimizer, self._path)
        # torch.distributed.checkpoint drops an empty `state`, as it does every empty dict.
        is_whole = node and (node.get("state") or len(list(node.items())) == 1)
        stored_groups = node.get("param_groups") if node and is_whole else None
        if node is None or stored_groups is None:
            plan.findings.mismatched(self._path, describe_node(node), "an optimizer")
            return
        groups_path = paths.join(branch.path, "param_groups")
        self._groups = groups.read_groups(plan, stored_groups, groups_path, self._optimizer)
        if not self._is_same_algorithm(node):
            return
        members = saved_members(plan, branch, node, self._groups)
        wholes = [(stored_groups, groups_path), *((m.state, m.state_path) for m in members)]
        if split := next((path for each, path in wholes if plan.source.splits(each, path)), None):
            plan.findings.refuse(
                f"`select` takes a part of {split}, which can only be restored whole; select all "
                "of it, or read that part with `load`"
            )
        self._pairing = Pairing(plan, known, self._optimizer, members, self._path)
        self._match_groups(groups_path, self._match_states())
        for name, child in (node.children or {}).items():
            if name == UNOWNED or (name[0] != "." and name not in ("state", "param_groups")):
                home = paths.join(branch.path, name)
                value = plan.value(plan.late, child, home, node.record(name))
                self._rest[names.key_of(name)] = value
        plan.before_late_reading.append(self._place)
        plan.actions[Stage.OPTIMIZERS].append(self._apply)

    def _is_same_algorithm(self, node: Node) -> bool:
        saved, current = str(node.attrs.get("class")), trust.full_name(type(self._optimizer))
        if saved == current:
            return True
        if allowed.is_listed(saved) and allowed.is_listed(current):
            found = f"a {saved}"
        elif option := groups.lacking_option(self._groups, self._optimizer):
            found = f"an optimizer without the option {option!r}"
        else:
            return True
        self._plan.findings.mismatched(self._path, found, f"a {current}")
        return False

    def _match_states(self) -> set[int]:
        """Returns the saved members that `select` leaves out."""
        plan, pairing = self._plan, self._pairing
        restored = [id(parameter) in plan.fills.sources for parameter in pairing.parameters]
        # Where only some weights are selected, the others are fresh, and so should their state be.
        is_partial = any(restored) and not plan.source.selects("")
        unselected = {
            number
            for number, member in enumerate(pairing.saved)
            if not plan.source.selects(member.state_path)
            or (is_partial and member.known_by == "path" and not plan.source.selects(member.key))
        }
        for index, parameter in enumerate(pairing.parameters):
            path = paths.join(self._path, f"state/{pairing.label(index)}")
            is_failed = id(parameter) in plan.fills.unrestored
            is_left_fresh = is_partial and not restored[index] and not is_failed
            if index not in pairing.pairs:
                if not is_left_fresh:
                    plan.findings.missing(path, self._branch)
                continue
            member = pairing.saved[pairing.pairs[index]]
            if is_left_fresh or not plan.source.selects(member.state_path):
                continue
            if wrong := optimizer_state.misfit(member, parameter, self._optimizer):
                saved, current = describe_node(wrong), describe(parameter)
                plan.findings.mismatched(path, f"for {saved}", f"for {current}")
            elif not is_failed:
                self._states[index] = self._state_of(member, path)
        accounted = unselected | set(pairing.pairs.values())
        plan.findings.report.unexpected += [
            member.state_path
            for number, member in enumerate(pairing.saved)
            if number not in accounted and member.state is not None
        ]
        return unselected

    def _state_of(self, member: Saved, path: str) -> tuple[Node, Callable[[], Any]] | None:
        if member.state is None:
            return None
        plan, home = self._plan, member.state_path
        plan.findings.restored(path, home if member.known_by == "path" else path)
        return member.state, plan.value(plan.late, member.state, home, None, Role.EXACT)

    def _match_groups(self, saved_path: str, unselected: set[int]) -> None:
        plan = self._plan
        match = groups.GroupMatch(self._pairing, self._optimizer, len(self._groups))
        is_selected = plan.source.selects(saved_path)
        self.group_sources = match.sources() if is_selected else []
        for number, source in enumerate(self.group_sources):
            if source is not None:
                path = paths.join(self._path, f"param_groups/{number}")
                plan.findings.restored(path, f"{saved_path}/{source}")
        is_same = match.report(plan, self._path, unselected, must_agree=is_selected)
        if isinstance(self._optimizer, torch.optim.LBFGS) and not (is_same and self._is_in_order()):
            plan.findings.refuse(
                f"{paths.shown(self._path)} is an LBFGS, whose state is one vector over all its "
                "parameters, so they must be the same and in the same order as when it was saved; "
                "pass them to it in that order, or leave it out of the target"
            )

    def _is_in_order(self) -> bool:
        pairing = self._pairing
        length = sum(p.numel() * (2 if p.is_complex() else 1) for p in pairing.parameters)
        state = pairing.saved[0].state if pairing.saved else None
        direction = state.get("d") if state else None
        return all(index == number for index, number in pairing.pairs.items()) and (
            direction is None or not direction.is_tensor or direction.shape == (length,)
        )

    def _place(self) -> None:
        optimizer = self._optimizer
        group_of = [group for group in optimizer.param_groups for _ in group["params"]]
        placer = optimizer_state.Placer(self._plan.late.loader, optimizer)
        for index, state in self._states.items():
            parameter = self._pairing.parameters[index]
            may_reuse = parameter in optimizer.state and is_private(optimizer.state, parameter)
            old = optimizer.state.pop(parameter, None)
            if state is not None:
                placer.place(state[0], parameter, group_of[index], old if may_reuse else None)

    def _apply(self) -> None:
        optimizer, parameters = self._optimizer, self._pairing.parameters
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        states = {numbers.get(id(key), key): value for key, value in optimizer.state.items()}
        used: set[Node] = set()
        for index, state in self._states.items():
            if state is not None:
                node, value = state
                states[index] = _copied(value(), parameters[index]) if node in used else value()
                used.add(node)
        rest = {key: value() for key, value in self._rest.items()}
        states.update(rest.pop(UNOWNED, {}))
        sources = dict(enumerate(self.group_sources))
        options = []
        for number, own in enumerate(optimizer.param_groups):
            source = sources.get(number)
            merged = groups.merged_options(own, {} if source is None else self._groups[source])
            options.append({**merged, "params": [numbers[id(p)] for p in own["params"]]})
        optimizer_state.hand_over(optimizer, {"state": states, "param_groups": options, **rest})


def _copied(state: Any, parameter: torch.Tensor) -> Any:
    """For a parameter that was tied when it was saved, and is not now."""
    copies = {
        id(t): t.clone() if path in optimizers.COUNTERS else t.to(parameter.device, copy=True)
        for path, t in tensors_in(state)
    }
    return substitute(copy.copy(state), copies)
