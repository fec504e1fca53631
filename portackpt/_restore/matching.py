"""Goes through the target and the file side by side, and plans what to do with each part."""

from __future__ import annotations

import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._format import names, paths
from .._format.node import ATTRIBUTES
from .._rng import RNG
from .._tree import containers, modules, objects, optimizers, registry
from .._tree.kind import Kind
from .._tree.walk import named_children, walk
from . import flattened
from . import target_parts as parts
from .findings import NOTHING, describe, describe_node, warn_of_state_dict
from .held import Held, is_stateful, report_unrestored
from .members import Names
from .modules import ModuleMatch, path_of_key
from .optimizers import OptimizerMatch
from .plan import Plan, Stage
from .source import Branch, is_unit
from .stateful import StatefulMatch
from .tensors import match_tensor

Put = Callable[[Any], None] | None

_NOT_VALUES = ("reference", "callable", "unsupported")


def _refill(target: Any, items: Any) -> None:
    target.clear()
    target.extend(items)


class Matcher:
    def __init__(self, plan: Plan, target: Any) -> None:
        self._plan, self._target = plan, target
        self._known = Names()
        self._above: set[int] = set()
        self._done: set[int] = set()
        self._optimizers: dict[int, OptimizerMatch] = {}
        self._created: list[Branch] = []
        self._held: list[Held] = []

    def run(self) -> None:
        plan = self._plan
        self._match(plan.source.root, plan.source.root, self._target, "", None)
        self._match_held()
        self._excuse_ties()
        for optimizer in self._optimizers.values():  # now that every parameter has its paths
            optimizer.run(self._known)
        self._bind_created()
        self._account_for(plan.source.root, isinstance(self._target, (dict, UserDict)))

    def _match_held(self) -> None:
        """Last, so that a path which the caller gave to the same object comes first."""
        for obj, path, saved, _ in self._held:
            if saved is not None:
                self._match(saved, saved, obj, path, None)
        for held in self._held:
            if id(held.obj) not in self._done:
                report_unrestored(self._plan, held)

    def _excuse_ties(self) -> None:
        """What is restored through one of its paths is not missing at the others."""
        plan, excused = self._plan, set()
        for path, obj in plan.lacking.items():
            if id(obj) in self._done or (
                isinstance(obj, torch.Tensor) and plan.fills.is_claimed(obj)
            ):
                excused.add(path)
            else:
                plan.fills.unrestored.add(id(obj))
        report = plan.findings.report
        report.missing = [path for path in report.missing if path not in excused]

    def _match(self, branch: Branch | None, above: Branch, obj: Any, path: str, put: Put) -> None:
        if isinstance(obj, torch.Tensor):
            self._tensor(branch, above, obj, path)
            return
        if isinstance(obj, nn.Module):
            obj = modules.unwrap(obj)
        if parts.wraps_what_was_saved(obj, branch):
            obj, put = obj.data, functools.partial(setattr, obj, "data")
        kind = registry.kind_of(obj)
        if branch is not None and parts.is_detached_state(obj):
            warn_of_state_dict(self._plan.file.name, path)
        if obj is RNG:
            self._plan.findings.refuse(f"{paths.shown(path)} is the class RNG; write RNG()")
            self._plan.consumed.update([branch] if branch else [])
        elif id(obj) in self._above:
            self._plan.consumed.update([branch] if branch else [])
        elif kind is modules.MODULE:
            self._module(branch, above, obj, path)
        elif kind is not None and kind.stateful:
            self._stateful(branch, above, kind, obj, path)
        elif not path and parts.are_lists(branch, obj) and not parts.holds_state(obj):
            self._replace(branch or above, obj, path, functools.partial(_refill, obj))
        elif kind is not None and self._goes_inside(branch, kind, obj, path):
            if branch is not None and parts.are_lists(branch, obj) and parts.is_data(obj):
                self._list_of_data(branch, kind, obj, path)
            else:
                self._container(branch, above, kind, obj, path)
        elif branch is None:
            self._plan.findings.missing(path, above)
        else:
            self._replace(branch, obj, path, put)

    def _tensor(
        self, branch: Branch | None, above: Branch, tensor: torch.Tensor, path: str
    ) -> None:
        self._known.paths[id(tensor)].append(paths.canonical(path))
        if branch is not None:
            match_tensor(self._plan, branch, tensor, path)
        else:
            self._plan.lacks(tensor, path, above)

    def _goes_inside(self, branch: Branch | None, kind: Kind, obj: Any, path: str) -> bool:
        if kind.opaque or isinstance(kind, registry.Registered):
            return False
        is_intact = branch is None or (
            branch.node is not None and branch.is_whole and not branch.is_reshaped
        )
        return not path or not is_intact or parts.holds_state(obj)

    def _module(self, branch: Branch | None, above: Branch, module: nn.Module, path: str) -> None:
        plan = self._plan
        for mount in modules.mounts(module):
            for name, tensor in modules.state_tensors(mount.module).items():
                where = path_of_key(path, mount.prefix + name)
                self._known.paths[id(tensor)].append(paths.canonical(where))
                if branch is None:
                    plan.lacks(tensor, where, above)
        self._known.module_paths.append(
            (paths.canonical(path), paths.canonical(branch.path if branch else path))
        )
        if branch is None:
            return
        if branch.node is not None and is_unit(branch.node):
            plan.consumed.add(branch)
            plan.findings.mismatched(path, describe_node(branch.node), "a module")
            return
        plan.entered.add(branch)
        match = ModuleMatch(plan, branch, module, path)
        match.run()
        self._held += match.held

    def _stateful(
        self, branch: Branch | None, above: Branch, kind: Kind, obj: Any, path: str
    ) -> None:
        plan = self._plan
        if id(obj) in self._done:
            plan.consumed.update([branch] if branch else [])
        elif branch is None:
            plan.lacks(obj, path, above)
        elif kind is optimizers.OPTIMIZER and _is_standard(branch, obj):
            self._done.add(id(obj))
            self._optimizers[id(obj)] = OptimizerMatch(plan, branch, obj, path)
            if branch.type == "optimizer" and branch.node is not None:
                plan.given[branch.node] = obj
        else:
            self._done.add(id(obj))
            StatefulMatch(plan, branch, kind, obj, path).run(self._group_sources)

    def _group_sources(self, optimizer: Any) -> list[int | None]:
        match = self._optimizers.get(id(optimizer))
        return match.group_sources if match else []

    def _container(
        self, branch: Branch | None, above: Branch, kind: Kind, obj: Any, path: str
    ) -> None:
        if branch is not None and branch.node is not None and is_unit(branch.node):
            self._plan.consumed.add(branch)
            saved = describe_node(branch.node)
            saved += " of plain values" if saved == describe(obj) else ""
            self._plan.findings.mismatched(path, saved, describe(obj))
            return
        self._plan.entered.update([branch] if branch else [])
        self._above.add(id(obj))
        transient, positions = parts.transient(kind, obj), self._saved_positions(branch, obj)
        for name, key, child in named_children(kind, obj):
            put = functools.partial(kind.put, obj, key) if kind.mutable else None
            below = branch.child(positions.get(name, name)) if branch else None
            if below is None and branch is not None and flattened.is_flattened(self._plan.file):
                if flattened.leaves_nothing(child):
                    continue
                below = branch.child(name.removeprefix("@"))
            is_absent = below is None and branch is not None
            if is_absent and (
                key in transient or (callable(child) and not parts.holds_state(child))
            ):
                continue  # it was never state
            self._match(below, branch or above, child, paths.join(path, name), put)
        if branch is not None and branch.is_whole:
            self._container_attributes(branch, obj, path)
        self._above.remove(id(obj))

    def _list_of_data(self, branch: Branch, kind: Kind, items: Any, path: str) -> None:
        """Such as a replay buffer. It is filled item by item, unless the caller empties it."""
        findings = self._plan.findings
        is_packed = branch.node is not None and branch.node.is_leaf
        if not is_packed and len(branch.children) != len(items):
            findings.other_length(path, len(branch.children), len(items))
            if findings.strict:  # that says it all
                self._plan.consumed.add(branch)
                return
        with findings.among_items(path):
            self._container(branch, branch, kind, items, path)

    def _saved_positions(self, branch: Branch | None, obj: Any) -> dict[str, str]:
        """For each position in a named tuple, where the file has the field of that name."""
        stored = branch.node.get(".fields") if branch and branch.node else None
        saved = self._plan.file.texts(stored, branch.path) if branch else []
        return {
            str(index): str(saved.index(field)) if field in saved else field
            for index, field in enumerate(containers.field_names(type(obj)) if saved else ())
        }

    def _container_attributes(self, branch: Branch, obj: Any, path: str) -> None:
        """A subclass of dict or list may keep tensors and plain values beside its items."""
        stored = branch.node.get(ATTRIBUTES) if branch.node else None
        if stored is None or getattr(obj, "__dict__", None) is obj:
            return
        for key, value in objects.own_attributes(obj).items():
            name = names.escape(key)
            node = stored.get(name)
            if node is not None and node.is_leaf and node.type not in _NOT_VALUES:
                saved = Branch(paths.join(branch.path, name), node, stored.record(name))
                put = functools.partial(objects.set_attribute, obj, key)
                self._match(saved, branch, value, paths.join(path, name), put)

    def _replace(self, branch: Branch, obj: Any, path: str, put: Put) -> None:
        plan = self._plan
        plan.consumed.add(branch)
        if branch.node is None:
            plan.findings.mismatched(path, "a dict", describe(obj))
        elif put is None:
            where = " inside a tuple" if path else ""
            plan.findings.refuse(
                f"{paths.shown(path)} is {describe(obj)}{where}, so it cannot be replaced; "
                "hold it in a dict or a list, or use `load`"
            )
        else:
            plan.trust.admit_classes_in(obj)
            value = plan.value(plan.early, branch.node, branch.path, branch.record)
            plan.actions[Stage.VALUES].append(lambda: put(value()))
            plan.findings.restored(path, branch.path)
            self._created.append(branch)

    def _bind_created(self) -> None:
        """An optimizer that has to be created gets the target's parameters."""
        plan = self._plan
        if not any(
            leaf.type == "optimizer" for branch in self._created for leaf in branch.leaves()
        ):
            return
        for visit in walk(self._target):
            if visit.kind is None and parts.is_trained(visit.obj):
                for source in plan.fills.sources.get(id(visit.obj), ()):
                    plan.given.update(
                        {node: visit.obj for node in (source.node, source.record) if node}
                    )
        survey = plan.early.survey
        for node, leader in survey.follows.items():
            if leader in plan.given and node not in survey.counters:
                plan.early.loader.devices[node] = plan.given[leader].device

    def _account_for(self, branch: Branch, may_skip: bool) -> None:
        """Report what only the file has. Nothing but a root dict may leave things out."""
        plan, report = self._plan, self._plan.findings.report
        if branch in plan.consumed:
            return
        for child in branch.children.values():
            if child in plan.consumed:
                continue
            is_tensor = child.node is not None and child.node.is_tensor
            if may_skip and child.node is not None and child not in plan.entered and not is_tensor:
                report.skipped.append(child.path)
            elif child.is_plain and is_stateful(child.node):
                plan.findings.differs(child.path, describe_node(child.node), NOTHING)
            elif child.children or child in plan.entered:
                self._account_for(
                    child, may_skip and child.node is None and child not in plan.entered
                )
            elif child.is_plain:
                if is_tensor:
                    plan.findings.differs(child.path, describe_node(child.node), NOTHING)
            elif child.type != "module":
                report.unexpected.append(child.path)


def _is_standard(branch: Branch, optimizer: Any) -> bool:
    """False for an optimizer whose state dict has a design of its own."""
    node = branch.node
    if node is None or optimizers.is_state_dict(node.children or ()):
        return node is None or node.attrs.get("keyed_by") != "own"
    return type(optimizer).state_dict is torch.optim.Optimizer.state_dict
