"""Restoring a module. Bytes go straight into its tensors, except where its hooks need them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._errors import MismatchError
from .._format import dtypes, names, paths
from .._format.node import INFO
from .._load.state_dicts import as_dict
from .._tensors.layout import CPU
from .._tree import modules
from .._tree.walk import tensors_in
from . import rehearsal
from .attributes import Attributes, compare_settings
from .entries import Entries
from .fills import fits
from .findings import describe, describe_node
from .held import Held, held_by
from .load_code import LoadCode
from .plan import Plan, Stage
from .rehearsal import Outcome, Placeholder
from .source import Branch
from .state_dicts import Originals
from .tensors import schedule


def path_of_key(module_path: str, key: str) -> str:
    steps = map(names.escape, key.split("."))
    return paths.join(module_path, "/".join(steps)) if key else module_path


class ModuleMatch:
    def __init__(self, plan: Plan, branch: Branch, root: nn.Module, path: str) -> None:
        self._plan, self._root, self._path = plan, root, path
        self._mounts = {mount.prefix: mount for mount in modules.mounts(root)}
        self.slots = {
            prefix + name: tensor
            for prefix, mount in self._mounts.items()
            for name, tensor in modules.state_tensors(mount.module).items()
        }
        self._code = LoadCode(root, self._mounts)
        self._expected: dict[str, Any] = self.slots
        if self._code.exists:
            self._expected = {
                prefix + name: value
                for prefix, (_, entries, _) in modules.state_by_mount(root).items()
                for name, value in entries.items()
            }
        self._entries = Entries(branch, root, self._expected)
        self._leaves = self._entries.leaves
        self.held: list[Held] = []  # for the caller, who knows the rest of the target
        self._values: dict[str, Callable[[], Any]] = {}

    def path_of(self, key: str) -> str:
        return path_of_key(self._path, key)

    def run(self) -> None:
        self._match_attributes()
        outcome = self._compare()
        metadata = self._metadata() if self._code.exists else {}
        is_clean = not (outcome.missing or outcome.unexpected or outcome.misfits)
        rehearsed = None
        if self._code.exists and not is_clean:
            state = {key: self._stand_in(key, leaf) for key, leaf in self._leaves.items()}
            rehearsed = rehearsal.rehearse(
                self._root, state, {k[:-1]: dict(v) for k, v in metadata.items()}
            )
        self._note_other_names()
        self._adopt(rehearsed or outcome)
        if self._code.exists:
            known = rehearsed or outcome
            self._plan.actions[Stage.MODULES].append(functools.partial(self._load, metadata, known))

    def _note_other_names(self) -> None:
        """`state_dict()` may show a tensor under a key of its own; optimizer state follows that."""
        keys = [key for key in self._expected if key not in self.slots and key in self._leaves]
        originals = Originals(list(self.slots.values()) if keys else None)
        for key in keys:
            for below, alias in tensors_in(self._expected[key]):
                leaf = self._leaves[key].at(below)
                if leaf is None or (tensor := originals.of(alias)) is None:
                    continue
                path = paths.join(self.path_of(key), below).rstrip("/")
                if fits(leaf.node, tensor):
                    self._plan.fills.note_source(leaf, tensor, path)
                elif below:
                    self._plan.fills.reject(leaf, tensor, path)

    def _is_left_out(self, key: str) -> bool:
        """Whether `state_dict()` drops this tensor, such as a frozen backbone's, and adds none."""
        return key in self.slots and key not in self._expected and self._only_drops

    @functools.cached_property
    def _only_drops(self) -> bool:
        return all(key in self.slots or key.endswith("_extra_state") for key in self._expected)

    def _match_attributes(self) -> None:
        attributes = Attributes(
            self._plan, self._root, {leaf.node for leaf in self._leaves.values()}
        )
        other_mode: set[str] = set()
        seen = set()
        for prefix, mount in self._mounts.items():
            branch = self._entries.groups.get(prefix)
            if branch is None:
                branch = Branch("")
                branch.is_whole = self._entries.nearest(prefix).is_whole
            path = self.path_of(prefix[:-1])
            if branch.type == "module" and branch.node is not None:
                self._plan.given[branch.node] = mount.module
            attributes.match(
                mount.module, branch, path, any_entry=not prefix.startswith(self._code.watched)
            )
            self.held += held_by(mount.module, branch, path)
            # A model in another mode is one difference, not one for each layer.
            parent = modules.split_key(prefix[:-1], self._mounts)[0]
            if id(mount.module) not in seen and compare_settings(
                self._plan, mount.module, branch, path, mode=parent not in other_mode
            ):
                other_mode.add(prefix)
            seen.add(id(mount.module))
        for key in [key for key, leaf in self._leaves.items() if leaf in self._plan.consumed]:
            del self._leaves[key]

    def _compare(self) -> Outcome:
        """What happens if no hook changes anything."""
        outcome = Outcome(
            missing=[key for key in self._expected if key not in self._leaves],
            unexpected=[key for key in self._leaves if key not in self._expected],
        )
        for key, value in self._expected.items():
            leaf = self._leaves.get(key)
            if leaf is None or not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                continue
            if not fits(leaf.node, value):
                outcome.misfits[key] = key, None
            elif key in self.slots:
                outcome.arrives[key] = key
        return outcome

    def _metadata(self) -> dict[str, dict[str, Any]]:
        """What each load hook gets as `local_metadata`, by prefix."""
        metadata = {}
        for prefix, branch in self._entries.groups.items():
            node = branch.node if branch.type == "module" else None
            entry = {"version": node.attrs["version"]} if node and "version" in node.attrs else {}
            if more := node.get(INFO) if node else branch.metadata:
                entry.update(as_dict(self._plan.read_now(more, branch.path), branch.path))
            metadata[prefix] = entry
        return metadata

    def _stand_in(self, key: str, leaf: Branch) -> Any:
        node: Any = leaf.node
        read = functools.partial(self._plan.read_now, node, leaf.path)
        if node.is_dense and node.dtype != "string":
            return Placeholder.make(
                key, node.shape, dtypes.to_torch(node.dtype), lambda: read().detach()
            )
        return (
            None
            if key.endswith("_extra_state") and not key.startswith(self._code.watched)
            else read()
        )

    def _adopt(self, outcome: Outcome) -> None:
        plan, findings = self._plan, self._plan.findings
        dropped = {self._reject(key, *misfit) for key, misfit in outcome.misfits.items()}
        for key, saved in outcome.arrives.items():
            self._receive(key, saved)
        stray = set(outcome.unexpected)
        for key, leaf in self._leaves.items():
            if key not in stray:
                plan.consumed.add(leaf)
            if key in dropped or key in self._values or not self._code.exists:
                continue
            if key in self._expected and key not in self.slots:
                findings.restored(self.path_of(key), leaf.path)
            if key not in stray or key.startswith(self._code.watched):
                self._values[key] = self._read_ahead(key, leaf)
        made_up = [key for key in outcome.unexpected if key not in self._leaves]
        findings.report.unexpected += map(self.path_of, made_up)
        for key in outcome.missing:
            if not self._is_left_out(key):
                plan.lacks(self.slots.get(key), self.path_of(key), self._entries.nearest(key))

    def _reject(self, key: str, saved: str | None, value: Any) -> str:
        """Returns the file's key, which the hooks are then not given."""
        found = describe_node(self._leaves[saved].node) if saved else describe(value)
        target = self._expected.get(key, self.slots.get(key))
        self._plan.findings.mismatched(self.path_of(key), found, describe(target))
        self._plan.fills.unrestored.add(id(self.slots.get(key)))
        return saved or key

    def _receive(self, key: str, saved: str | None) -> None:
        plan, tensor, path = self._plan, self.slots.get(key), self.path_of(key)
        leaf = self._leaves.get(saved or key)
        if tensor is None:
            return  # a hook registers it
        if leaf is None:  # a hook computes it, from other entries if there are any
            if self._leaves:
                plan.findings.restored(path, path)
            plan.fills.note_source(Branch(path), tensor, path)
            return
        plan.findings.restored(path, leaf.path)
        if saved is None or not fits(leaf.node, tensor):
            plan.fills.note_source(leaf, tensor, path)
            return
        live = self._entries.nearest(saved).type == "module" and self._expected.get(key) is tensor
        plan.fills.note_settings(leaf, tensor, path, live=live)
        if not saved.startswith(self._code.watched):
            schedule(plan, leaf, tensor, path)
            # torch then copies the tensor onto itself, which costs nothing.
            self._values[saved] = functools.partial(_alias, tensor)
        else:
            plan.fills.claim(leaf, tensor, path)

    def _read_ahead(self, key: str, leaf: Branch) -> Callable[[], Any]:
        node: Any = leaf.node
        plan = self._plan
        if not key.endswith("_extra_state"):
            plan.put_on(plan.early, paths.datasets(node), CPU)
        elif (beside := next(self._root.parameters(), None)) is not None and not beside.is_meta:
            moved = {each for each in paths.datasets(node) if each.attrs.get("device") != "cpu"}
            plan.put_on(
                plan.early, moved, plan.placement.by_path([self.path_of(key)]) or beside.device
            )
        value = plan.value(plan.early, node, leaf.path, None if node.is_tensor else leaf.record)
        return (lambda: value().detach()) if node.is_dense else value

    def _load(self, metadata: dict[str, dict[str, Any]], known: Outcome) -> None:
        state = {key: self._values[key]() for key in self._leaves if key in self._values}
        foreseen = {*known.missing, *known.misfits}
        missed = [key for key in self._code.run(state, metadata) if key not in foreseen]
        lost = [self.path_of(key) for key in missed if not self._is_left_out(key)]
        if lost and self._plan.findings.strict:
            raise MismatchError(f"the module's load hooks left no value for {', '.join(lost)}")
        self._plan.findings.report.missing += lost


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if nn.parameter.is_lazy(tensor) else tensor.detach()
