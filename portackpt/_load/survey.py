"""Finds what decoding will need, so that it can be checked first and read in one go."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Container

from .._format import paths
from .._format.file import File
from .._format.node import (
    ATTRIBUTES,
    INFO,
    METADATA,
    OBJECT,
    PLAIN,
    POSITION,
    TENSORS,
    UNOWNED,
    VALUE,
    Node,
)
from .._tree import objects, optimizers, registry
from . import refusals, state_dicts
from .budget import Budget
from .selection import Part


class Role(enum.IntEnum):
    FREE = 0
    EXACT = 1  # keeps its dtype
    HOST = 2  # keeps its dtype and stays on the CPU


_ROLES = {
    **dict.fromkeys(("optimizer", "scheduler", "scaler", "quantized"), Role.EXACT),
    **{name: Role.HOST for name, kind in registry.BY_NAME.items() if kind.stateful and kind.opaque},
}
# Keys that give away the state dict of an optimizer, a scheduler and a scaler.
STATE_DICT_MARKS = (
    {"state", "param_groups"},
    {"_last_lr"},
    {"last_epoch", "base_lrs"},
    {"scale", "_growth_tracker"},
)
# Reserved children whose contents go into the object, rather than they themselves.
_COPIED = (
    *(ATTRIBUTES, INFO, OBJECT, PLAIN, ".buffers", ".fields", ".hooks", ".modules"),
    *(".non_persistent", ".parameters", ".state", UNOWNED),
)
_STEPS_FOR_A_MEMBER = 8
_READ_AT_EACH_LINK = ("reference", "callable", "device", "torch_constant")


def has_state_view(node: Node) -> bool:
    kind = registry.BY_NAME.get(node.type)
    return kind is not None and kind.has_state_view and node.children is not None


def rebuilds(node: Node, rebuild: bool) -> bool:
    """For a node with a state view: whether it becomes an object rather than a state dict."""
    return rebuild and "class" in node.attrs and node.get(OBJECT) is not None


class Survey:
    def __init__(self, file: File, *, rebuild: bool, given: Container[Node] = ()) -> None:
        self._file, self._rebuild, self._given = file, rebuild, given
        self.tensors: dict[Node, str] = {}  # dense ones, each with its first path
        self.more_paths: dict[Node, list[str]] = {}
        self.roles: dict[Node, Role] = {}
        self.follows: dict[Node, Node] = {}  # optimizer state, and its parameter
        self.counters: set[Node] = set()
        self.values: dict[Node, str] = {}  # other datasets that are not inline
        self.names: dict[tuple[str, bool], str] = {}  # (name, as a value) and where it is needed
        self._seen: set[Node] = set()
        self._later: deque[tuple[Node, str, Role]] = deque()
        self._unsupported: list[tuple[Node, str]] = []
        self._budget = Budget(len(file.nodes))
        self._state_depth = 0  # how many modules, optimizers and the like are being visited

    def add(
        self, node: Node, path: str, record: Node | None = None, role: Role = Role.FREE
    ) -> None:
        self._visit(node, path, role, True)
        if record is not None:
            self._later.append((record, path, role))

    def finish(self) -> None:
        """Follows reserved names and references, now that every tensor with a path is known."""
        while self._later:
            self._visit(*self._later.popleft(), False)
        if self._unsupported:
            node, path = min(self._unsupported, key=lambda each: each[1].count("/"))
            raise refusals.cannot_rebuild(path, f"it is {self._file.text(node, path)}")

    def _visit(self, node: Node, path: str, role: Role, visible: bool) -> None:
        if node.children is None:
            self._dataset(node, path, role, visible)
            return
        is_hidden_root = not (visible or self._state_depth or node in self._given)
        if is_hidden_root and node.type == "module" and not rebuilds(node, self._rebuild):
            self._budget.flatten(node, path)
        if node in self._given or (node in self._seen and not visible):
            return
        kind = node.type
        if node not in self._seen:
            self._seen.add(node)
            self._note_work(node, path)
        whole = node.whole if isinstance(node, Part) else node
        role = max(role, self._role(whole))
        hidden, skipped = self._other_children(node, path, visible)
        prefix = f"{path}/" if path else ""
        tensors, is_state = self.tensors, has_state_view(whole)
        self._state_depth += is_state
        for name, child in node.children.items():
            if name[0] == "." and name != POSITION and name != VALUE:
                if name == TENSORS or (name in hidden and name != METADATA):
                    self._later.append((child, prefix + name, role))
            elif name in skipped or (kind == "tensor_object" and child.type == "unsupported"):
                pass
            elif (
                child.children is None
                and not role
                and "type" not in child.attrs
                and child not in tensors
            ):
                tensors[child] = prefix + name  # by far the most common case
            else:
                self._visit(child, path if name == VALUE else prefix + name, role, visible)
        self._state_depth -= is_state

    def _note_work(self, group: Node, path: str) -> None:
        """Once for each group, as the decoder makes one object of it."""
        children, kind = group.children or {}, registry.BY_NAME.get(group.type)
        copies_items = kind is not None and (kind.opaque or kind is objects.PARTIAL)
        for child in children.values() if copies_items else filter(None, map(group.get, _COPIED)):
            if child.type == "reference":
                child = self._file.follow(child, path)[0]
            if not child.is_tensor:
                self._budget.copy(child, path)
        whole = group.whole if isinstance(group, Part) else group
        if whole.type == "optimizer":
            self._bind_state(whole, path)

    def _other_children(
        self, node: Node, path: str, visible: bool
    ) -> tuple[Container[str], Container[str]]:
        """The reserved names that decoding reads, and the ordinary ones that it does not."""
        children = node.children or {}
        if has_state_view(node) and not rebuilds(node, self._rebuild):
            plain = self._file.texts(node.get(PLAIN), path)
            return {name for name in children if name[0] == "." and name != OBJECT}, set(plain)
        if "class" in node.attrs:
            self.names.setdefault((str(node.attrs["class"]), False), paths.logical(path))
        return children, ()

    def _dataset(self, node: Node, path: str, role: Role, visible: bool) -> None:
        if node in self._given:
            return
        if node.is_dense:
            if node not in self.tensors:
                self.tensors[node] = path if visible else paths.logical(path)
            elif visible:
                self.more_paths.setdefault(node, []).append(path)
            else:
                return
            if role and not (role is Role.EXACT and node.attrs.get("parameter")):
                self.roles[node] = max(role, self.roles.get(node, role))
            return
        kind = node.type
        if kind in _READ_AT_EACH_LINK:
            self._budget.copy(node, path)
        if kind == "reference":
            target, record, home = self._file.follow(node, path)
            self._later.extend((each, home, Role.FREE) for each in (target, record) if each)
        elif kind == "callable":
            self.names.setdefault((self._file.text(node, path), True), paths.logical(path))
        elif kind == "unsupported":
            if visible and not self._state_depth and not self._rebuild:
                raise refusals.cannot_load(path, f"it is {self._file.text(node, path)}")
            if self._rebuild:
                self._unsupported.append((node, path))
        elif node.data is None:
            self.values[node] = path

    def _role(self, group: Node) -> Role:
        """The role of what is in a group. On the way, notes the counters of a state dict."""
        kind, children = group.type, group.children or {}
        if kind not in ("dict", "ordered_dict"):
            return _ROLES.get(kind, Role.FREE)
        if optimizers.is_state_dict(children):
            for _, state in children["state"].items():
                self._note_counters(state)
        return Role.EXACT if any(children.keys() >= m for m in STATE_DICT_MARKS) else Role.FREE

    def _note_counters(self, state: Node) -> None:
        self.counters.update(child for name, child in state.items() if name in optimizers.COUNTERS)

    def _bind_state(self, optimizer: Node, path: str) -> None:
        members = state_dicts.members_of(self._file, optimizer, path)
        self._budget.spend(_STEPS_FOR_A_MEMBER * len(members), path)
        for member in members:
            if member.state is None:
                continue
            self._note_counters(member.state)
            parameter = state_dicts.parameter_of(self._file, optimizer, member, path)
            if parameter is not None:
                self.follows.update(dict.fromkeys(paths.datasets(member.state), parameter))
