"""The paths of an optimizer in a file: its state lies under the paths of its parameters."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from ...._engine.encode import Encoder, Markers, SavePhase, is_record
from ...._engine.kind import Kind, Parts
from ...._engine.walk import arrays_in
from ...._errors import warn
from ...._file import names, paths
from ...._file.node import POSITION, Node, descend
from ...state_dicts import is_optimizer_state
from ..table import TensorTable
from .state import groups_of, inner_optimizers, parameters_of


def has_usual_state_dict(optimizer: Any) -> bool:
    try:
        return _is_usual(optimizer.state_dict(), len(parameters_of(optimizer)))
    except Exception:  # then it is like any other object whose state cannot be read
        return False


def _is_usual(state_dict: Any, count: int) -> bool:
    groups = state_dict["param_groups"] if is_optimizer_state(state_dict) else None
    return groups is not None and sum(len(group["params"]) for group in groups) == count


def encode(encoder: Encoder, kind: Kind, optimizer: Any, path: str) -> Node:
    """Its state has to wait, since its parameters may have no paths yet."""
    with encoder.group(kind, optimizer, path) as node:
        if not encoder.is_hidden:
            encoder.add_parts_later(node, kind, optimizer, path, as_holder=True)
            encoder.agenda.add(SavePhase.OPTIMIZERS, _add_state, encoder, node, optimizer, path)
        elif encoder.needs_state(kind, optimizer, path) and not _is_saved_by_wrapper(
            encoder, optimizer
        ):
            encoder.agenda.add(
                SavePhase.HIDDEN_OPTIMIZERS, _add_hidden, encoder, node, kind, optimizer, path
            )
        else:
            encoder.add_parts_later(node, kind, optimizer, path)
    return node


def _is_saved_by_wrapper(encoder: Encoder, optimizer: Any) -> bool:
    """Whether the state dict of the optimizer that holds this one has all of its state."""
    if isinstance(encoder.holder, torch.nn.Module) or inner_optimizers(optimizer):
        return False
    tensors = [tensor for _, tensor in arrays_in(list(getattr(optimizer, "state", {}).values()))]
    return bool(tensors) and all(map(encoder.known, tensors))


def _add_hidden(encoder: Encoder, node: Node, kind: Kind, optimizer: Any, path: str) -> None:
    if has_usual_state_dict(optimizer):
        _add_state(encoder, node, optimizer, path)
    encoder.add_parts_later(node, kind, optimizer, path, as_holder=True)


def _smallest_paths(encoder: Encoder) -> dict[Node, str]:
    """For each tensor's node, and each record."""
    smallest: dict[Node, str] = {}
    for path, group in paths.walk(encoder.root):
        for name, child in () if group.is_leaf else group.items():
            if child.is_tensor or child.is_subclass:
                here = paths.join(path, name)
                for node in filter(None, (child, group.record(name))):
                    smallest[node] = min(smallest.get(node, here), here)
    return smallest


def _path_of(encoder: Encoder, parameter: torch.Tensor) -> str | None:
    smallest, known = encoder.shared(_smallest_paths), encoder.known(parameter)
    # A model saved as its state_dict() has other objects for the same memory.
    node = known[0] if known else encoder.shared(TensorTable).find(parameter)
    if node is not None and node not in smallest and is_record(node):
        node = node.data
    if node in smallest:
        return smallest[node]
    path = encoder.exclusion.path_of(parameter)
    if known and encoder.is_hidden:
        path = paths.logical(known[1])
    return None if path is None or paths.is_reserved(path) else path


def _members(encoder: Encoder, node: Node, optimizer: Any, path: str) -> list[str]:
    """What each parameter's state is stored under, in the order of the groups."""
    parameters = parameters_of(optimizer)
    found = [_path_of(encoder, parameter) for parameter in parameters]
    # Distinct parameters that lead to one path cannot be told apart by it.
    claims = Counter(found)
    found = [member if claims[member] == 1 else None for member in found]
    given = [name for group in groups_of(optimizer) for name in group.get("param_names", ())]
    if not any(found) and _can_key(given, len(parameters)):
        node.attrs["keyed_by"] = "name"
        return ["/".join(map(names.escape, name.split("."))) for name in given]
    strays = iter(range(len(parameters)))
    if None in found and not encoder.is_hidden:
        warn(
            f"{found.count(None)} of the parameters of the optimizer at {paths.shown(path)} are "
            "not in the saved tree, so their state is known only by position; save the model too"
        )
    return [member or f"{POSITION}/{next(strays)}" for member in found]


def _can_key(given: list[Any], count: int) -> bool:
    """Whether there is one name for each parameter, and none lies on the way to another."""
    unique = {name for name in given if isinstance(name, str)}
    above = {name[:i] for name in unique for i, letter in enumerate(name) if letter == "."}
    return len(unique) == count and not unique & above


def _add_state(encoder: Encoder, node: Node, optimizer: Any, path: str) -> None:
    state_dict = dict(optimizer.state_dict())
    members = _members(encoder, node, optimizer, path)
    with encoder.allowing(Markers.FUNCTIONS):
        if _is_usual(state_dict, len(members)):
            _add_by_member(encoder, node, state_dict, members, path)
        else:
            node.attrs["keyed_by"] = "own"  # a state dict of its own design is stored as it is
            encoder.fill(node, Parts(state_dict, {}), path)


def _add_by_member(
    encoder: Encoder, node: Node, state_dict: dict[str, Any], members: list[str], path: str
) -> None:
    groups = state_dict.pop("param_groups")
    numbers = [number for group in groups for number in group["params"]]
    member_of = dict(zip(numbers, members, strict=True))
    states = descend(node, ["state"], {})
    unowned = {}
    for key, state in state_dict.pop("state").items():
        if key not in member_of:
            unowned[key] = state
            continue
        *above, name = member_of[key].split("/")
        home = paths.join(path, f"state/{member_of[key]}")
        encoder.link(descend(states, above, {}), name, state, home)
    listed = [{**group, "params": [member_of[n] for n in group["params"]]} for group in groups]
    extras = {"unowned": unowned} if unowned else {}
    encoder.fill(node, Parts({"param_groups": listed, **state_dict}, extras), path)
