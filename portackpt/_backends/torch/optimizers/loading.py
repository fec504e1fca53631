"""Puts an optimizer's restored state and options together with those that stay its own."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch

from ...._engine.kind import Unstorable
from ...._engine.placement import COUNTERS
from ...._engine.plan import Action
from ...._engine.walk import distinct_arrays_in, substitute
from ...._file import names
from ...._file.node import UNOWNED, malformed
from . import groups, state


@dataclasses.dataclass(eq=False)
class DropState(Action):
    """That makes room for the new state, and spares moving the old to another device."""

    optimizer: Any
    indices: set[int]

    def run(self, values: dict[Any, Any]) -> None:
        parameters = state.parameters_of(self.optimizer)
        for index in self.indices:
            self.optimizer.state.pop(parameters[index], None)


@dataclasses.dataclass(eq=False)
class LoadOptimizer(Action):
    """Values are keyed by a parameter's index, or by their name in the saved group."""

    optimizer: Any
    saved_path: str
    restored: set[int]  # the indices of the parameters that get the saved state, or none
    # The saved ones for each group; empty if none are taken.
    options: list[groups.GroupOptions | None]
    filled: set[int]  # the ids of options that are filled, as parts of the tree

    def check(self, values: dict[Any, Any]) -> None:
        try:
            state.check(values)
            state.check(unowned if isinstance(unowned := values.get(UNOWNED), dict) else {})
        except Unstorable as why:
            raise malformed(self.saved_path, f"it is {why}") from why

    def _own_states(self, parameters: list[torch.Tensor]) -> dict[Any, Any]:
        """Those of the parameters that are not restored, and of keys that are no parameter."""
        optimizer, states = self.optimizer, {}
        if not state.overrides_load(optimizer):
            numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
            states = {numbers.get(id(key), key): value for key, value in optimizer.state.items()}
        elif len(self.restored) < len(parameters):
            own = optimizer.state_dict()
            members = (number for group in own["param_groups"] for number in group["params"])
            indices = {number: index for index, number in enumerate(members)}
            states = {indices.get(key, key): value for key, value in own["state"].items()}
        return {key: value for key, value in states.items() if key not in self.restored}

    def run(self, values: dict[Any, Any]) -> None:
        optimizer, parameters = self.optimizer, state.parameters_of(self.optimizer)
        states, rest, used = self._own_states(parameters), {}, set()
        for key, value in values.items():
            if key == UNOWNED:
                states.update(value)
            elif isinstance(key, str):
                rest[names.key_of(key)] = value
            else:
                states[key] = _copied(value, parameters[key]) if id(value) in used else value
                used.add(id(value))
        numbers = iter(range(len(parameters)))
        saved, made, merged = dict(enumerate(self.options)), dict[int, Any](), []
        with torch.inference_mode(False), torch.no_grad():
            for number, own in enumerate(state.groups_of(optimizer)):
                options = groups.merged_options(own, saved.get(number) or {}, self.filled, made)
                merged.append({**options, "params": [next(numbers) for _ in own["params"]]})
        state.hand_over(optimizer, {"state": states, "param_groups": merged, **rest})  # type: ignore[dict-item]


def _copied(saved: Any, parameter: torch.Tensor) -> Any:
    """For a parameter that was tied when it was saved, and is not now."""
    copies = {
        id(t): t.clone() if path in COUNTERS else t.to(parameter.device, copy=True)
        for path, t in distinct_arrays_in(saved)
    }
    return substitute(copy.copy(saved), copies)
