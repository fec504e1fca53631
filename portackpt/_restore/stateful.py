"""Restoring schedulers, scalers, generators and anything else with `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._format import paths
from .._format.node import VALUE, Node, malformed
from .._load.decoder import Decoder
from .._load.job import Job
from .._load.survey import Role
from .._tree import allowed, objects, screening, trust
from .._tree.kind import Kind, Unstorable
from .._tree.registry import kind_of
from .findings import describe_node
from .plan import Plan, Stage
from .source import Branch
from .state_dicts import Comparison, Keys, Originals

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
        if branch.is_reshaped:
            plan.findings.refuse(
                f"`rename` reaches into {paths.shown(self._path)}, which takes its state dict "
                "whole; put its model and its other parts in the target instead"
            )
            return
        current = kind.state(self._obj)
        comparison = Comparison(plan, kind, self._obj, branch.path, self._path)
        inner = node.get(VALUE)
        edited = comparison.edited(
            inner or node, current, keys_matter=not kind.opaque or not is_object
        )
        if not comparison.fits:
            return
        is_scheduler = kind is objects.SCHEDULER and isinstance(current, Mapping)
        count = self._check_group_count(node, current) if is_scheduler else 0
        node = Node(node.attrs, {VALUE: edited}) if inner else edited
        size = sum(each.nbytes for each in paths.datasets(node))
        job = plan.early if size <= plan.spare_bytes else plan.late
        plan.spare_bytes -= size if job is plan.early else 0
        self._place(job, comparison.tensors)
        role = Role.HOST if kind.opaque else Role.EXACT
        if is_object:
            for name, child in node.items():
                job.survey.add(child, paths.join(branch.path, name), node.record(name), role)
        else:
            job.survey.add(node, branch.path, branch.record, role)

        def decode(decoder: Decoder) -> Any:
            if is_object:
                saved = decoder.state(node, branch.path)
            else:
                saved = decoder.decode(node, branch.path, branch.record)
            try:
                _screen(self._obj, saved)
            except Unstorable as why:
                raise malformed(branch.path, f"it is the state of {why}") from why
            return saved

        state = plan.decoded(job, decode)
        plan.findings.restored(self._path, branch.path)

        def load() -> None:
            saved = state()
            if isinstance(saved, dict) and isinstance(current, Mapping):
                saved.update({key: value for key, value in current.items() if key not in saved})
            if is_scheduler:
                sources = group_sources(getattr(self._obj, "optimizer", None))
                _regroup(saved, current, sources or list(range(count)))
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

    def _check_group_count(self, node: Node, current: Any) -> int:
        """Returns the number of the scheduler's groups if the file has another, or else 0."""
        for name in _PER_GROUP:
            stored, own = node.get(name), current.get(name)
            if stored is None or stored.type != "list" or not isinstance(own, list):
                continue
            count = stored.shape[0] if stored.is_leaf else len(list(stored.items()))
            if count == len(own):
                return 0
            where, saved = paths.join(self._path, name), f"for {count} parameter groups"
            self._plan.findings.differs(where, saved, f"for {len(own)}")
            if self._plan.source.selects(""):
                self._plan.findings.misfit(
                    f"{where} is {saved} in the file but for {len(own)} in the target"
                )
            return len(own)
        return 0

    def _place(self, job: Job, tensors: list[tuple[Keys, Node, torch.Tensor, str]]) -> None:
        """Each saved tensor is read to the device on which the object's own will be by then."""
        plan = self._plan
        originals = Originals(self._obj if any(t.is_meta for _, _, t, _ in tensors) else None)
        for _, node, current, path in tensors:
            device = plan.placement.by_path([path]) or current.device
            if current.is_meta and (original := originals.of(current)) is not None:
                plan.fills.note_source(Branch(path, node), original, path)
                device = plan.fills.meta_devices[id(original)]
            if device.type != "meta":
                job.loader.devices[node] = device


def _screen(obj: Any, state: Any) -> None:
    """A scheduler takes its state as its attributes, and hands parts of it on to others."""
    if not isinstance(state, dict):
        if kind_of(obj) is objects.SCHEDULER and allowed.name_of(type(obj)):
            raise Unstorable("a scheduler, but is not a dict")
        return
    screening.check_attributes(type(obj), state)
    if kind_of(obj) is not objects.SCHEDULER or "_schedulers" not in state:
        return
    own, nested = getattr(obj, "_schedulers", ()), state["_schedulers"]
    if isinstance(own, dict) and isinstance(nested, dict):
        own, nested = list(own.values()), [nested.get(key, {}) for key in own]
    if not isinstance(nested, (list, tuple)):
        raise Unstorable("a scheduler whose parts are not a list")
    for each in zip(own, nested, strict=False):
        _screen(*each)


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
