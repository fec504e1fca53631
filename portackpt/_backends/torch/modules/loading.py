"""Runs a module's load code, and checks that it has taken what it was given."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from ...._engine.plan import Action
from ...._errors import MismatchError
from . import structure
from .load_code import LoadCode


@dataclasses.dataclass(eq=False)
class RunLoadCode(Action):
    root: nn.Module
    path: str
    code: LoadCode
    metadata: dict[str, dict[str, Any]]
    keys: list[str]  # in the file's order
    filled: dict[str, torch.Tensor]
    foreseen: set[str]  # these keys may be missing
    own_keys: set[str]  # those that `state_dict()` makes up
    strict: bool

    def run(self, values: dict[Any, Any]) -> list[str]:
        keys, filled, own_keys = self.keys, self.filled, self.own_keys
        # torch copies a tensor that is filled already onto itself, which costs nothing.
        state = {
            key: _detached(filled.get(key, values.get(key)))
            for key in keys
            if key in filled or key in values
        }
        given = {key: state[key] for key in own_keys if isinstance(state[key], torch.Tensor)}
        missing, unexpected = self.code.run(state, self.metadata)
        lost = [key for key in missing if key not in self.foreseen]
        if doubtful := [key for key in unexpected if key in given]:
            now = structure.state_by_mount(self.root)
            for key in doubtful:
                prefix, name = structure.split_key(key, now)
                lost += [] if _is_same(now[prefix][1].get(name), given[key]) else [key]
        found = [structure.path_of_key(self.path, key) for key in lost]
        if found and self.strict:
            raise MismatchError(
                f"the module's load code left no value for {', '.join(found)}", "mend that code"
            )
        return found


def _detached(value: Any) -> Any:
    has_data = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return value.detach() if has_data else value


def _is_same(own: Any, saved: torch.Tensor) -> bool:
    if not isinstance(own, torch.Tensor) or own.shape != saved.shape:
        return False
    own, saved = own.detach().cpu().to_dense(), saved.to(own.dtype).to_dense()
    return bool(((own == saved) | ((own != own) & (saved != saved))).all())
