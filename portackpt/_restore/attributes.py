"""A module's plain attributes: tensors among them are restored, and settings are compared."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._adapters import torch_private
from .._format import atoms, names, paths
from .._format.file import File
from .._format.node import OBJECT, Node
from .._tensors import copies
from .._tree import modules, screening, trust
from .._tree.attributes import held_tensors, tensor_attributes
from .._tree.walk import substitute
from .fills import fits
from .findings import NOTHING, describe, describe_node, with_article
from .plan import Plan, Stage
from .source import Branch
from .tensors import schedule

_NOT_A_SETTING = object()
# An optimizer and the like are bound to others, so they are the caller's to build.
_NOT_CREATED = ("unsupported", "optimizer", "scheduler", "scaler", "stateful", "rng")
_BOOKKEEPING = frozenset({"_is_hf_initialized"})


class Attributes:
    """`state` has the nodes of the file's parameters and buffers."""

    def __init__(self, plan: Plan, root: nn.Module, state: set[Node | None]) -> None:
        self._plan, self._root, self._state = plan, root, state
        members = [t for module in root.modules() for t in modules.state_tensors(module).values()]
        self._members = {id(tensor) for tensor in members}
        self._held = {
            id(module): tensor_attributes(module, self._members) for module in root.modules()
        }
        held = [tensor for each in self._held.values() for _, tensor in held_tensors(each)]
        self._member_storages = _storages(members if held else [])
        self._replacements: dict[int, tuple[torch.Tensor, Node]] = {}
        plan.before_reading.append(self._replace)

    def match(self, module: nn.Module, branch: Branch, path: str, *, any_entry: bool) -> None:
        """With `any_entry`, what the file has as state may fill an attribute of the same name."""
        held = self._held[id(module)]
        for key, value in held.items():
            name = names.escape(key)
            saved = branch.child(name)
            if saved is not None and not (saved.is_plain or any_entry):
                saved = None
            for below, tensor in held_tensors(value):
                leaf = saved.at(below) if saved else None
                here = paths.join(path, paths.join(name, below).rstrip("/"))
                if id(tensor) in self._members:
                    self._plan.consumed.update([leaf] if leaf else [])
                elif leaf is not None:
                    self._match_tensor(leaf, tensor, here)
                elif branch.is_whole:
                    self._plan.findings.differs(here, NOTHING, describe(tensor))
        current = modules.plain_attributes(module)
        for name, saved in branch.children.items():
            key = names.unescape(name)
            is_open = saved.is_plain and key in current and key not in held
            is_open = is_open and not screening.is_machinery(type(module), key)
            if is_open and _is_vacant(current[key]):
                self._create(module, key, saved, paths.join(path, name))
        self._fill_meta_buffers(module, branch, path)

    def _match_tensor(self, leaf: Branch, tensor: torch.Tensor, path: str) -> None:
        plan = self._plan
        plan.consumed.add(leaf)
        if leaf.node is None or not fits(leaf.node, tensor):
            plan.findings.differs(path, describe_node(leaf.node), describe(tensor))
            return
        plan.findings.restored(path, leaf.path)
        if (
            leaf.node.is_dense
            and _has_memory(tensor)
            and not (tensor.requires_grad and tensor.is_leaf)
        ):
            storage = torch_private.storage_identity(tensor)
            was_view = leaf.node in self._state or "storage" in leaf.node.attrs
            if storage in self._member_storages and was_view:
                return  # a view of a parameter, then as now
            # Its memory may be the caller's, or read-only.
            self._replacements[id(tensor)] = tensor, leaf.node
            plan.fills.awaiting_tensors.append(leaf.node)
            return
        schedule(plan, leaf, tensor, path)

    def _replace(self) -> None:
        made = {}
        while self._replacements:
            key, (old, node) = self._replacements.popitem()
            made[key] = torch.empty_like(old, requires_grad=False)
            self._plan.fills.direct.append((node, made[key]))
        if made:
            substitute(self._root, made)
        self._held.clear()

    def _create(self, module: nn.Module, key: str, saved: Branch, path: str) -> None:
        """The module has a place for state that it creates late, such as `self.hidden = None`."""
        plan = self._plan
        if saved.node is None or any(
            node.type in _NOT_CREATED for _, node in paths.walk(saved.node)
        ):
            return
        plan.consumed.add(saved)
        plan.findings.restored(path, saved.path)
        plan.findings.differs(path, describe_node(saved.node), f"{vars(module)[key]!r} until now")
        value = plan.value(plan.late, saved.node, saved.path, saved.record)
        datasets = paths.datasets(saved.node)

        def place() -> None:
            beside = next(
                (t for m in (module, self._root) for t in (*m.parameters(), *m.buffers())), None
            )
            if beside is not None and not beside.is_meta:
                plan.put_on(plan.late, datasets, beside.device)

        plan.before_late_reading.append(place)
        plan.actions[Stage.VALUES].append(lambda: vars(module).update({key: value()}))

    def _fill_meta_buffers(self, module: nn.Module, branch: Branch, path: str) -> None:
        """A non-persistent buffer is left alone, unless that would leave it without data."""
        state = modules.state_tensors(module)
        for key, buffer in torch_private.buffers(module).items():
            if buffer is None or key in state or not buffer.is_meta:
                continue
            name = names.escape(key)
            node = _stored(self._plan.file, branch.node, name)
            if fits(node, buffer):
                schedule(
                    self._plan,
                    Branch(paths.join(branch.path, name), node),
                    buffer,
                    paths.join(path, name),
                )
            else:
                self._plan.findings.differs(paths.join(path, name), NOTHING, "a meta tensor")


def _has_memory(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and copies.is_ordinary(tensor)


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {torch_private.storage_identity(tensor) for tensor in tensors if _has_memory(tensor)}


def _is_vacant(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict, deque)):
        return all(map(_is_vacant, value.values() if isinstance(value, dict) else value))
    return value is None


def _stored(file: File, module: Node | None, name: str) -> Node | None:
    node = module.at(f"{OBJECT}/{name}") if module else None
    return file.follow(node, name)[0] if node and node.type == "reference" else node


def _setting(file: File, node: Node | None) -> Any:
    """The value of a small scalar, or of a flat tuple or list of them."""
    if node is not None and node.type in ("tuple", "list") and node.children is not None:
        items = [
            _setting(file, child) if child.is_leaf else _NOT_A_SETTING for _, child in node.items()
        ]
        if not any(item is _NOT_A_SETTING for item in items):
            return tuple(items) if node.type == "tuple" else items
    elif node is not None and node.type in atoms.DECODERS and node.data is not None:
        try:
            return atoms.DECODERS[node.type](node, node.data)
        except (ValueError, KeyError, struct.error):
            pass  # `load` would refuse it, but it is no part of the state
    return _NOT_A_SETTING


def _is_setting(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(type(item) in atoms.ENCODERS for item in items)


def _differ(saved: Any, current: Any) -> bool:
    """NaN is like NaN."""
    try:
        return bool(saved != current and repr(saved) != repr(current))
    except ValueError:  # Python does not print an integer of thousands of digits
        return True


def compare_settings(
    plan: Plan, module: nn.Module, branch: Branch, path: str, *, mode: bool
) -> bool:
    """Report those that differ; `training` only with `mode`. Returns whether `training` does."""
    if branch.node is None or "class" not in branch.node.attrs:
        return False
    saved_class = str(branch.node.attrs["class"]).rpartition(".")[2]
    current_class = trust.full_name(modules.MODULE.class_of(module)).rpartition(".")[2]
    if saved_class != current_class:
        plan.findings.differs(path, with_article(saved_class), with_article(current_class))
    other_mode = False
    for key, current in modules.plain_attributes(module).items():
        if key in _BOOKKEEPING or not _is_setting(current):
            continue
        saved = _setting(plan.file, _stored(plan.file, branch.node, names.escape(key)))
        if saved is not _NOT_A_SETTING and _differ(saved, current):
            other_mode = other_mode or key == "training"
            if mode or key != "training":
                plan.findings.differs(paths.join(path, names.escape(key)), saved, current)
    return other_mode
