"""The paths of modules, optimizers and other stateful objects, made from their state dicts."""

from __future__ import annotations

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from .._adapters import torch_private
from .._errors import warn
from .._format import atoms, names, paths
from .._format.node import INFO, PLAIN, POSITION, VALUE, Node
from .._tree import modules, optimizers
from .._tree.attributes import stateful_attributes, tensor_attributes
from .._tree.kind import Kind, Parts, Unstorable
from .exclusion import Exclusion
from .tensors import TensorTable, is_record
from .tolerance import Tolerance


class Encoder(Protocol):
    """What the views need of the encoder that calls them."""

    tensors: TensorTable
    exclusion: Exclusion
    hidden: bool
    optimizers: list[tuple[Node, Any, str]]

    def known(self, obj: Any) -> tuple[Node, str] | None: ...
    def tolerating(self, tolerance: Tolerance) -> AbstractContextManager[None]: ...
    def group(self, kind: Kind, obj: Any, path: str) -> AbstractContextManager[Node]: ...
    def link(self, group: Node, name: str, obj: Any, path: str) -> None: ...
    def attach(self, group: Node, name: str, node: Node) -> None: ...
    def fill(self, node: Node, parts: Parts, path: str) -> None: ...
    def add_parts_later(self, node: Node, kind: Kind, obj: Any, path: str) -> None: ...


def encode(encoder: Encoder, kind: Kind, obj: Any, path: str) -> Node:
    if kind is modules.MODULE and not encoder.hidden:
        return _ModuleView(encoder, obj).encode("", path)
    # Nothing can ask for the paths of what is hidden.
    shows_state = not encoder.hidden and kind is not optimizers.OPTIMIZER
    state = _state_of(kind, obj) if shows_state else None
    with encoder.group(kind, obj, path) as node:
        encoder.add_parts_later(node, kind, obj, path)
        if shows_state:
            with encoder.tolerating(Tolerance.FUNCTIONS):
                if type(state) is dict:
                    encoder.fill(node, Parts(state, {}), path)
                else:
                    encoder.link(node, VALUE, state, paths.join(path, VALUE))
        elif not encoder.hidden:
            encoder.optimizers.append((node, obj, path))  # its parameters may have no paths yet
    return node


def _state_of(kind: Kind, obj: Any) -> Any:
    try:
        return kind.state(obj)
    except Exception as error:
        raise Unstorable(f"an object whose state_dict() fails ({error})") from error


def _strings(values: list[str]) -> Node:
    packed = atoms.pack("list", values)
    return packed or Node(
        {"type": "list"}, {str(i): atoms.text("str", v) for i, v in enumerate(values)}
    )


def _descend(node: Node, steps: list[str], attrs: dict[str, Any]) -> Node:
    for step in steps:
        children: Any = node.children
        node = children.setdefault(step, Node(attrs, {}))
    return node


class _ModuleView:
    def __init__(self, encoder: Encoder, root: torch.nn.Module) -> None:
        self._encoder = encoder
        self._states = modules.state_by_mount(root)
        self._members = {
            id(tensor)
            for module in root.modules()
            for tensor in modules.state_tensors(module).values()
        }

    def encode(self, prefix: str, path: str) -> Node:
        encoder = self._encoder
        mount, entries, metadata = self._states[prefix]
        module = mount.module
        children = {
            name: child
            for name, child in torch_private.submodules(module).items()
            if child is not None
        }
        with encoder.group(modules.MODULE, module, path) as node:
            encoder.add_parts_later(node, modules.MODULE, module, path)
            if type(metadata.get("version")) is int:
                node.attrs["version"] = metadata.pop("version")
            with encoder.tolerating(Tolerance.FUNCTIONS):
                taken = entries.keys() | children.keys()
                for key, value in entries.items():
                    self._add_entry(node, key, value, path, taken)
                if metadata:
                    encoder.link(node, INFO, metadata, paths.join(path, INFO))
            for key, child in children.items():
                name = names.escape(key)
                below = paths.join(path, name)
                if encoder.known(modules.unwrap(child)):
                    encoder.link(node, name, child, below)
                elif not (encoder.exclusion.active and encoder.exclusion.leaves_out(below, child)):
                    encoder.attach(node, name, self.encode(f"{prefix}{key}.", below))
            self._add_attributes(node, module, path)
        return node

    def _add_entry(self, node: Node, key: str, value: Any, path: str, taken: set[str]) -> None:
        """A hook can add dotted keys. One that runs through another key stays in one piece."""
        steps = key.split(".")
        if any(".".join(steps[:count]) in taken for count in range(1, len(steps))):
            steps = [key]
        *above, name = map(names.escape, steps)
        group = _descend(node, above, {"type": "module"})
        self._encoder.link(group, name, value, paths.join(path, "/".join([*above, name])))

    def _add_attributes(self, node: Node, module: torch.nn.Module, path: str) -> None:
        listed = []
        stateful = stateful_attributes(module)
        held = tensor_attributes(module, self._members) | stateful
        with self._encoder.tolerating(Tolerance.ANYTHING):
            for key, value in held.items():
                name = names.escape(key)
                if node.get(name) is None:
                    self._encoder.link(node, name, value, paths.join(path, name))
                    stored = node.get(name)
                    if stored and stored.type == "unsupported" and key in stateful:
                        del (node.children or {})[name]  # `load` does without its state dict
                    elif stored:
                        listed.append(name)
        if listed:
            self._encoder.attach(node, PLAIN, _strings(listed))


def _smallest_paths(root: Node) -> dict[Node, str]:
    """For each tensor's node, and each record."""
    smallest: dict[Node, str] = {}
    for path, group in paths.walk(root):
        for name, child in () if group.is_leaf else group.items():
            if child.is_tensor:
                here = paths.join(path, name)
                for node in filter(None, (child, group.record(name))):
                    smallest[node] = min(smallest.get(node, here), here)
    return smallest


def add_optimizer_states(encoder: Encoder, root: Node) -> None:
    smallest = _smallest_paths(root) if encoder.optimizers else {}
    for node, optimizer, path in encoder.optimizers:
        with encoder.tolerating(Tolerance.FUNCTIONS):
            _add_optimizer_state(encoder, node, optimizer, path, smallest)


def _members(
    encoder: Encoder, node: Node, optimizer: Any, path: str, smallest: dict[Node, str]
) -> list[str]:
    """What each parameter's state is stored under, in the order of the groups."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    found: list[str | None] = []
    for parameter in parameters:
        known = encoder.known(parameter)
        # A model saved as its state_dict() has other objects for the same memory.
        home = known[0] if known else encoder.tensors.find(parameter)
        if home is not None and home not in smallest and is_record(home):
            home = home.data
        found.append(smallest.get(home) if home else None)
    # Distinct parameters that lead to one path cannot be told apart by it.
    claims = Counter(found)
    found = [member if claims[member] == 1 else None for member in found]
    given = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    if not any(found) and _can_key(given, len(parameters)):
        node.attrs["keyed_by"] = "name"
        return ["/".join(map(names.escape, name.split("."))) for name in given]
    strays = iter(range(len(parameters)))
    if None in found:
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


def _add_optimizer_state(
    encoder: Encoder, node: Node, optimizer: Any, path: str, smallest: dict[Node, str]
) -> None:
    state_dict = dict(optimizer.state_dict())
    members = _members(encoder, node, optimizer, path, smallest)
    groups = state_dict.pop("param_groups", [])
    numbers = [number for group in groups for number in group["params"]]
    if "state" not in state_dict or len(numbers) != len(members):
        node.attrs["keyed_by"] = "own"  # a state dict of its own design is stored as it is
        encoder.fill(node, Parts(dict(optimizer.state_dict()), {}), path)
        return
    member_of = dict(zip(numbers, members, strict=True))
    states = _descend(node, ["state"], {})
    unowned = {}
    for key, state in state_dict.pop("state").items():
        if key not in member_of:
            unowned[key] = state
            continue
        *above, name = member_of[key].split("/")
        home = paths.join(path, f"state/{member_of[key]}")
        encoder.link(_descend(states, above, {}), name, state, home)
    listed = [{**group, "params": [member_of[n] for n in group["params"]]} for group in groups]
    extras = {"unowned": unowned} if unowned else {}
    encoder.fill(node, Parts({"param_groups": listed, **state_dict}, extras), path)
