"""Restoring a module. Its own load code runs only if it has any; otherwise bytes go straight in."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._adapters import torch_private
from .._errors import MismatchError
from .._format import dtypes, names, paths
from .._format.node import INFO
from .._tensors.layout import CPU
from .._tree import modules
from . import rehearsal
from .attributes import Attributes, compare_settings
from .entries import Entries
from .fills import fits
from .findings import describe, describe_node
from .plan import Plan, Stage
from .rehearsal import Outcome, Placeholder
from .source import Branch
from .tensors import schedule


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _sees_values(module: nn.Module) -> bool:
    """Whether code of its own gets the state dict before torch copies from it."""
    return bool(getattr(module, "_load_state_dict_pre_hooks", None)) or _overrides(
        module, "_load_from_state_dict"
    )


def _has_load_code(module: nn.Module) -> bool:
    tables = ("_load_state_dict_post_hooks", "_state_dict_hooks")
    methods = ("set_extra_state", "_save_to_state_dict", "state_dict")
    return (
        _sees_values(module)
        or any(getattr(module, table, None) for table in tables)
        or any(_overrides(module, method) for method in methods)
    )


class ModuleMatch:
    def __init__(self, plan: Plan, branch: Branch, root: nn.Module, path: str) -> None:
        self._plan, self._root, self._path = plan, root, path
        self._mounts = {mount.prefix: mount for mount in modules.mounts(root)}
        self.slots = {
            prefix + name: tensor
            for prefix, mount in self._mounts.items()
            for name, tensor in modules.state_tensors(mount.module).items()
        }
        self._watched = tuple(p for p, mount in self._mounts.items() if _sees_values(mount.module))
        if _overrides(root, "load_state_dict"):
            self._watched = ("",)
        self._has_code = bool(self._watched) or any(
            _has_load_code(m.module) for m in self._mounts.values()
        )
        self._expected: dict[str, Any] = self.slots
        if self._has_code:
            self._expected = {
                prefix + name: value
                for prefix, (_, entries, _) in modules.state_by_mount(root).items()
                for name, value in entries.items()
            }
        self._entries = Entries(branch, root, self._expected)
        self._leaves = self._entries.leaves
        self._values: dict[str, Callable[[], Any]] = {}

    def path_of(self, key: str) -> str:
        return paths.join(
            self._path, "/".join(map(names.escape, key.split("."))) if key else ""
        ).rstrip("/")

    def run(self) -> None:
        self._match_attributes()
        outcome = self._compare()
        watched = [leaf for key, leaf in self._leaves.items() if key.startswith(self._watched)]
        size = sum(n.nbytes for leaf in watched if leaf.node for n in paths.datasets(leaf.node))
        is_small = size <= self._plan.spare_bytes
        self._plan.spare_bytes -= size if is_small else 0
        metadata = self._metadata() if self._has_code else {}
        is_clean = not (outcome.missing or outcome.unexpected or outcome.misfits)
        rehearsed = None
        if self._has_code and not (is_clean and is_small):
            state = {key: self._stand_in(key, leaf) for key, leaf in self._leaves.items()}
            rehearsed = rehearsal.rehearse(
                self._root, state, {k[:-1]: dict(v) for k, v in metadata.items()}
            )
        self._adopt(rehearsed or outcome, in_place=rehearsed is not None and not is_small)
        if self._has_code:
            known = rehearsed or outcome
            self._plan.actions[Stage.MODULES].append(functools.partial(self._load, metadata, known))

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
                mount.module, branch, path, any_entry=not prefix.startswith(self._watched)
            )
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
                entry.update(self._plan.read_now(more, branch.path))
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
            None if key.endswith("_extra_state") and not key.startswith(self._watched) else read()
        )

    def _adopt(self, outcome: Outcome, *, in_place: bool) -> None:
        """`in_place` means that the rehearsal has shown which values the hooks leave as they are."""
        plan, findings = self._plan, self._plan.findings
        dropped = set()
        for key, (saved, value) in outcome.misfits.items():
            leaf = self._leaves.get(saved or key)
            found = describe_node(leaf.node) if leaf and saved else describe(value)
            target = self._expected.get(key, self.slots.get(key))
            findings.mismatched(self.path_of(key), found, describe(target))
            plan.fills.unrestored.add(id(self.slots.get(key)))
            dropped.add(saved or key)
        uses = collections.Counter(outcome.arrives.values())
        for key, saved in outcome.arrives.items():
            tensor, path = self.slots.get(key), self.path_of(key)
            leaf = self._leaves.get(saved or key)
            if leaf is None or tensor is None:
                if saved is None and key not in self._leaves and any(outcome.arrives.values()):
                    findings.restored(path, path)  # a hook made it up
                continue
            findings.restored(path, leaf.path)
            if saved is None or not fits(leaf.node, tensor):
                plan.fills.note_source(leaf, tensor, path)
                continue
            live = self._entries.nearest(saved).type == "module"
            plan.fills.note_settings(leaf, tensor, path, live=live)
            if not saved.startswith(self._watched) or (
                in_place and uses[saved] == 1 and _is_alike(leaf, tensor)
            ):
                schedule(plan, leaf, tensor, path)
                # torch then copies the tensor onto itself, which costs nothing.
                self._values[saved] = functools.partial(_alias, tensor)
            else:
                plan.fills.claim(leaf, tensor, path)
        stray = {*outcome.unexpected}
        for key, leaf in self._leaves.items():
            if key not in stray:
                plan.consumed.add(leaf)
            if key in self._expected and key not in self.slots and key not in dropped:
                findings.restored(self.path_of(key), leaf.path)
            wanted = key not in stray or key.startswith(self._watched)
            if self._has_code and wanted and key not in dropped and key not in self._values:
                self._values[key] = self._read_ahead(key, leaf)
        findings.report.unexpected += [
            self.path_of(k) for k in outcome.unexpected if k not in self._leaves
        ]
        for key in outcome.missing:
            tensor = self.slots.get(key)
            if tensor is None or not plan.fills.is_claimed(
                tensor
            ):  # else it is filled through a tie
                findings.missing(self.path_of(key), self._entries.nearest(key))
                if self._entries.nearest(key).is_whole:
                    plan.fills.unrestored.add(id(tensor))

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
        def with_wrappers(key: str) -> str:
            prefix, rest = modules.split_key(key, self._mounts)
            return self._mounts[prefix].key_prefix + rest

        state = {
            with_wrappers(key): self._values[key]() for key in self._leaves if key in self._values
        }
        by_prefix = {
            self._mounts[p].metadata_prefix[:-1] if p in self._mounts else p[:-1]: entry
            for p, entry in metadata.items()
        }
        missing, _ = rehearsal.call_load(self._root, modules.new_state_dict(state, by_prefix))
        foreseen = {with_wrappers(key) for key in (*known.missing, *known.misfits)}
        lost = [key for key in missing if key not in foreseen and not self._is_wrapped(key)]
        if lost and self._plan.findings.strict:
            raise MismatchError(
                f"the load hooks of {paths.shown(self._path)} left no value for {lost}"
            )
        self._plan.findings.report.missing += map(self.path_of, lost)

    def _is_wrapped(self, key: str) -> bool:
        """A checkpoint wrapper reports keys under a name that its state dict does not use."""
        return f"{torch_private.CHECKPOINT_CHILD}." in key


def _is_alike(leaf: Branch, tensor: torch.Tensor) -> bool:
    """Whether the filled tensor can stand in for the saved one."""
    node: Any = leaf.node
    return bool(node.is_dense and (nn.parameter.is_lazy(tensor) or tensor.shape == node.shape))


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if nn.parameter.is_lazy(tensor) else tensor.detach()
