"""Restoring schedulers, scalers, generators and anything else with `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._format import dtypes, names, paths
from .._format.node import VALUE, Node
from .._load.job import Job
from .._load.survey import Role
from .._tensors import copies, layout
from .._tree import allowed, objects, trust
from .._tree.kind import Kind
from .findings import describe, describe_node
from .plan import Plan, Stage
from .source import Branch

_MAPPINGS = ("dict", "ordered_dict")
_WITH_STATE = ("stateful", "scheduler", "scaler")
# The lists in a scheduler's state that have one entry for each parameter group.
_PER_GROUP = (
    "base_lrs",
    "_last_lr",
    "min_lrs",
    "max_lrs",
    "lr_lambdas",
    "base_momentums",
    "max_momentums",
)

GroupSources = Callable[[Any], list[int | None]]


class StatefulMatch:
    def __init__(self, plan: Plan, branch: Branch, kind: Kind, obj: Any, path: str) -> None:
        self._plan, self._branch, self._kind, self._obj, self._path = plan, branch, kind, obj, path
        self._fits = True

    def run(self, group_sources: GroupSources) -> None:
        plan, branch, kind, node = self._plan, self._branch, self._kind, self._branch.node
        plan.consumed.add(branch)
        if node is None or not self._is_same_kind(node):
            saved = (
                f"a {node.attrs['class']}"
                if node and "class" in node.attrs
                else describe_node(node)
            )
            plan.findings.mismatched(self._path, saved, f"a {trust.full_name(type(self._obj))}")
            return
        is_object = node.type in _WITH_STATE or node.type == kind.name
        if is_object:
            plan.given[node] = self._obj
        size = sum(each.nbytes for each in paths.datasets(node))
        job = plan.early if size <= plan.spare_bytes else plan.late
        plan.spare_bytes -= size if job is plan.early else 0
        current = kind.state(self._obj)
        root = node.get(VALUE) or node
        self._compare(job, root, current, self._path, keys_matter=not kind.opaque or not is_object)
        if not self._fits:
            return
        role = Role.HOST if kind.opaque else Role.EXACT
        if is_object:
            for name, child in node.items():
                job.survey.add(child, paths.join(branch.path, name), node.record(name), role)
            state = plan.decoded(job, lambda decoder: decoder.state(node, branch.path))
        else:
            state = plan.value(job, node, branch.path, branch.record, role)
        plan.findings.restored(self._path, branch.path)

        def load() -> None:
            saved = state()
            if isinstance(saved, dict) and isinstance(current, Mapping):
                saved.update({key: value for key, value in current.items() if key not in saved})
            if kind is objects.SCHEDULER and (
                sources := group_sources(getattr(self._obj, "optimizer", None))
            ):
                _regroup(saved, current, sources)
            kind.load_state(self._obj, saved)

        plan.actions[Stage.GENERATORS if kind.opaque else Stage.STATEFUL].append(load)

    def _is_same_kind(self, node: Node) -> bool:
        if self._kind.opaque:
            return node.type == self._kind.name or node.type in _MAPPINGS
        saved, current = str(node.attrs.get("class")), trust.full_name(type(self._obj))
        if node.type == "scheduler" and allowed.is_listed(saved) and allowed.is_listed(current):
            return saved == current
        if node.type == "optimizer":
            return node.attrs.get("keyed_by") == "own"
        return node.type != "module" and (
            node.children is not None or self._kind is objects.STATEFUL
        )

    def _compare(self, job: Job, node: Node, current: Any, path: str, *, keys_matter: bool) -> None:
        """Go through the saved state beside the target's present one."""
        plan = self._plan
        if node.type == "unsupported":
            plan.given[node] = current
        elif isinstance(current, torch.Tensor) and node.is_dense and not self._kind.opaque:
            self._compare_tensor(job, node, current, path)
        elif isinstance(current, Mapping) and not node.is_leaf:
            for name, (key, value) in zip(
                names.names_of(list(current)), current.items(), strict=True
            ):
                if child := node.get(name):
                    nested = self._kind is objects.SCHEDULER and key == "_schedulers"
                    self._compare(job, child, value, paths.join(path, name), keys_matter=nested)
                elif keys_matter and self._is_needed(key):
                    plan.findings.report.missing.append(paths.join(path, name))
                    self._fits = self._fits and self._kind is objects.STATEFUL
        elif isinstance(current, (list, tuple)) and not node.is_leaf:
            saved = [child for _, child in node.items()]
            if keys_matter and self._kind is objects.SCHEDULER and len(saved) != len(current):
                plan.findings.mismatched(path, f"{len(saved)} schedulers", str(len(current)))
                self._fits = False
            for index, (child, value) in enumerate(zip(saved, current, strict=False)):
                self._compare(
                    job,
                    child,
                    value,
                    paths.join(path, str(index)),
                    keys_matter=keys_matter and self._kind is objects.SCHEDULER,
                )

    def _is_needed(self, key: Any) -> bool:
        """Schedulers gain bookkeeping from one version of torch to the next."""
        is_new = isinstance(key, str) and (
            key.startswith("_") or key in ("verbose", "default_min_lr")
        )
        return not (self._kind is objects.SCHEDULER and is_new and key != "_schedulers")

    def _compare_tensor(self, job: Job, node: Node, current: torch.Tensor, path: str) -> None:
        # An empty tensor is a place for state that has yet to grow.
        if current.shape != node.shape and current.numel():
            self._plan.findings.mismatched(path, describe_node(node), describe(current))
            self._plan.given[node] = current
            return
        device = self._plan.placement.by_path([path]) or current.device
        if device.type != "meta":
            job.loader.devices[node] = device
        # Too large for a second copy: its own tensors are filled and then handed back to it.
        if (
            job is self._plan.late
            and (current.shape, current.device) == (node.shape, device)
            and current.dtype is dtypes.to_torch(node.dtype)
            and copies.is_ordinary(current)
            and layout.is_dense(node.shape, current.stride())
        ):
            job.loader.into[node] = current.detach()


def _regroup(saved: Any, current: Any, sources: list[int | None]) -> None:
    """Make a scheduler's per-group lists follow the groups that they were saved for."""
    if not isinstance(saved, dict) or not isinstance(current, dict):
        return
    for name in _PER_GROUP:
        theirs, own = saved.get(name), current.get(name)
        if (
            isinstance(theirs, list)
            and isinstance(own, list)
            and theirs is not own
            and len(own) == len(sources)
        ):
            saved[name] = [
                own[index] if source is None or source >= len(theirs) else theirs[source]
                for index, source in enumerate(sources)
            ]
    for nested in zip(saved.get("_schedulers", ()), current.get("_schedulers", ()), strict=False):
        _regroup(*nested, sources)
