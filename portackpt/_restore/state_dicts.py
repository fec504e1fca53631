"""A saved state beside the one that the target's `state_dict()` gives now."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._adapters import torch_private
from .._format import names, paths
from .._format.node import ATTRIBUTES, Node, malformed
from .._tree import modules, objects, optimizers
from .._tree.kind import Kind
from .._tree.walk import tensors_in, walk
from . import flattened
from .findings import describe, describe_node, warn_of_positions
from .plan import Plan

Keys = tuple[Any, ...]


def _is_module_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "_metadata" in getattr(value, "__dict__", ())


class Originals:
    """Finds the tensors for which a state dict has only detached aliases."""

    def __init__(self, owner: Any) -> None:
        self._by_place = {_place(tensor): tensor for _, tensor in tensors_in(owner)}

    def of(self, alias: torch.Tensor) -> torch.Tensor | None:
        return self._by_place.get(_place(alias))


def _place(tensor: torch.Tensor) -> Any:
    """Unlike an address, this tells meta tensors apart."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    storage = torch_private.storage_identity(tensor)
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride()


class Comparison:
    """Reports what differs, and edits the saved state so that the object can take it."""

    def __init__(self, plan: Plan, kind: Kind, obj: Any, saved_path: str, path: str) -> None:
        self._obj = obj
        self._plan, self._kind, self._saved_path, self._path = plan, kind, saved_path, path
        self._is_flattened = flattened.is_flattened(plan.file)
        self.fits = True
        self.tensors: list[tuple[Keys, Node, torch.Tensor, str]] = []  # those that are restored

    def edited(
        self, node: Node, current: Any, keys: Keys = (), below: str = "", *, keys_matter: bool
    ) -> Node:
        """`node` itself, or a copy that stands for `current` wherever that is to stay."""
        path = paths.join(self._path, below).rstrip("/")
        if node.type == "unsupported" or not self._is_selected(node, below):
            return self._standing_for(current)
        if isinstance(current, torch.Tensor) and not self._kind.opaque:
            return self._tensor(node, current, keys, path)
        if isinstance(current, Mapping) and node.type in ("module", "optimizer") and keys:
            self._plan.findings.mismatched(path, describe_node(node), "a state dict")
            return self._standing_for(current)
        if isinstance(current, Mapping) and not node.is_leaf:
            is_optimizer = keys and optimizers.is_state_dict(current)
            if is_optimizer and not self._optimizer_fits(node, current, path):
                return self._standing_for(current)
            if self._is_flattened:
                node = flattened.with_integer_keys(node, current)
            if self._is_flattened and optimizers.is_state_dict(current):
                node = flattened.with_positions(node, current)
            return self._mapping(node, current, keys, below, keys_matter)
        if isinstance(current, (list, tuple)) and not node.is_leaf:
            return self._sequence(node, current, keys, below, keys_matter)
        is_algorithm = self._kind.opaque and keys[-1:] == ("bit_generator",)
        if is_algorithm:
            saved = self._plan.read_now(node, path) if node.type == "str" else describe_node(node)
            if saved != current:
                self._refuse(path, saved, current)
        return node

    def _refuse(self, path: str, saved: str, current: str) -> None:
        self._plan.findings.mismatched(path, saved, current)
        self.fits = False

    def _is_selected(self, node: Node, below: str) -> bool:
        home = paths.join(self._saved_path, below).rstrip("/")
        return any(self._plan.source.selects(path) for path, _ in paths.walk(node, home))

    def _standing_for(self, value: Any) -> Node:
        node = Node({"type": "unsupported"})
        self._plan.given[node] = value
        return node

    def _tensor(self, node: Node, current: torch.Tensor, keys: Keys, path: str) -> Node:
        if not node.is_dense or torch.nn.parameter.is_lazy(current):
            return node
        # An empty tensor is a place for state that has yet to grow.
        if current.shape != node.shape and current.numel():
            self._plan.findings.mismatched(path, describe_node(node), describe(current))
            return self._standing_for(current)
        self.tensors.append((keys, node, current, path))
        return node

    def _mapping(
        self, node: Node, current: Mapping[Any, Any], keys: Keys, below: str, keys_matter: bool
    ) -> Node:
        report, children = self._plan.findings.report, dict(node.children or {})
        own = dict(zip(names.names_of(list(current)), current.items(), strict=True))
        # Any other dict may be a table that grows, but a module's keys are fixed.
        is_closed = (
            _is_module_state(current)
            and own.keys() != dict(node.items()).keys()
            and not self._may_upgrade(node, current)
        )
        for name, (key, value) in own.items():
            step = paths.join(below, name)
            if child := children.get(name):
                nested = self._kind is objects.SCHEDULER and key == "_schedulers"
                children[name] = self.edited(child, value, (*keys, key), step, keys_matter=nested)
            elif self._is_flattened and flattened.leaves_nothing(value):
                children[name] = self._standing_for(value)
            elif is_closed or (keys_matter and self._is_needed(key)):
                children[name] = self._standing_for(value)
                if self._plan.source.selects(paths.join(self._saved_path, step)):
                    report.missing.append(paths.join(self._path, step))
                    self.fits = self.fits and self._kind is objects.STATEFUL
        for name, child in node.items():
            if name in own:
                continue
            if not self._is_selected(child, step := paths.join(below, name)):
                del children[name]
            elif is_closed:
                del children[name]
                report.unexpected.append(paths.join(self._saved_path, step))
        return _with_children(node, children)

    def _may_upgrade(self, node: Node, current: Any) -> bool:
        """Whether load hooks might turn other keys into those of this module state dict."""
        stored = node.at(f"{ATTRIBUTES}/_metadata")
        saved = self._plan.read_now(stored, self._saved_path) if stored else {}
        if not (isinstance(saved, dict) and all(isinstance(each, dict) for each in saved.values())):
            raise malformed(self._saved_path, "its _metadata is not a dict of dicts")
        return any(
            _version(saved.get(prefix, {})) != _version(entry)
            for prefix, entry in current._metadata.items()
            if prefix in saved or not saved
        ) or any(
            getattr(visit.obj, torch_private.LOAD_PRE_HOOKS)
            for visit in walk(self._obj)
            if visit.kind is modules.MODULE
        )

    def _optimizer_fits(self, node: Node, current: Mapping[Any, Any], path: str) -> bool:
        """The object will hand this to torch, which goes by position and checks only the counts."""
        stored, state = node.get("param_groups"), node.get("state")
        if stored is None or not isinstance(current["param_groups"], list):
            return True
        lists = [group.get("params") for _, group in stored.items()]
        saved = [len(self._plan.read_now(each, path)) if each else 0 for each in lists]
        own = [len(group.get("params", ())) for group in current["param_groups"]]
        if saved != own:
            found = f"for groups of {saved} parameters"
            self._plan.findings.mismatched(path, found, f"for groups of {own}")
        elif state and state.children:
            warn_of_positions(self._plan.file.name, path)
        return saved == own

    def _sequence(
        self, node: Node, current: Any, keys: Keys, below: str, keys_matter: bool
    ) -> Node:
        saved, children = list(node.items()), dict(node.children or {})
        of_schedulers = keys_matter and self._kind is objects.SCHEDULER
        if of_schedulers and len(saved) != len(current):
            path = paths.join(self._path, below)
            self._refuse(path, f"{len(saved)} schedulers", str(len(current)))
        for index, ((name, child), value) in enumerate(zip(saved, current, strict=False)):
            step = paths.join(below, name)
            children[name] = self.edited(
                child, value, (*keys, index), step, keys_matter=of_schedulers
            )
        return _with_children(node, children)

    def _is_needed(self, key: Any) -> bool:
        """Schedulers gain bookkeeping from one version of torch to the next."""
        is_new = isinstance(key, str) and (
            key.startswith("_") or key in ("verbose", "default_min_lr")
        )
        return not (self._kind is objects.SCHEDULER and is_new and key != "_schedulers")


def _version(metadata: dict[str, Any]) -> int | None:
    version = metadata.get("version", 1)
    return version if type(version) is int else None


def _with_children(node: Node, children: dict[str, Node]) -> Node:
    return node if children == node.children else Node(node.attrs, children)
