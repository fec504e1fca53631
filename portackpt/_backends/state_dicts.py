"""What a file has of a module or an optimizer, as the state dict that torch would have made.

This needs no torch. The kinds that do, and that rebuild and restore the objects, extend these.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container
from typing import Any, NamedTuple

from .._engine.decode import Decoder, DecodesState
from .._engine.kind import Kind, Role
from .._engine.leaf import Trainable
from .._engine.placement import COUNTERS
from .._engine.survey import Survey, Surveys
from .._file import names, paths
from .._file.entry import Entry
from .._file.node import INFO, OBJECT, PLAIN, UNOWNED, Node, malformed

# Keys that give away the state dict of an optimizer, a scheduler and a scaler.
_MARKS = (
    {"state", "param_groups"},
    {"_last_lr"},
    {"last_epoch", "base_lrs"},
    {"scale", "_growth_tracker"},
)
_STEPS_FOR_A_MEMBER = 8


class Models:
    """What one restore has found out about the target's modules. Tensors are known by their ids."""

    def __init__(self) -> None:
        self.paths: set[str] = set()  # of each outermost module, in the target
        self.saved_paths: set[str] = set()  # the same in the file
        self.subclass_members: set[int] = set()  # parameters and buffers of a class of their own
        self.optimized: set[int] = set()  # what the tree's optimizers train
        # For the parameters of a model that has them in another order than the file: which model,
        # and each one's position in the file and in the target.
        self.moved: dict[int, tuple[int, int, int]] = {}
        self.old_orders: set[tuple[tuple[int, ...], ...]] = set()  # their shapes, as saved
        # By the id of an optimizer's first group: the saved group that each one continues.
        self.group_sources: dict[int, list[int | None]] = {}


def is_optimizer_state(keys: Container[Any]) -> bool:
    return "state" in keys and "param_groups" in keys


def has_own_design(optimizer: Node) -> bool:
    """Whether its state dict is not laid out as torch's, and so is stored as it is."""
    return optimizer.attrs.get("keyed_by") == "own"


def is_detached_state(mapping: dict[Any, Any]) -> bool:
    """Unlike a module's, these state dicts are copies, at least in part."""
    return any(mapping.keys() >= marks for marks in _MARKS)


def note_counters(survey: Survey, state: Node) -> None:
    survey.counters.update(child for name, child in state.items() if name in COUNTERS)


def as_dict(value: Any, path: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise malformed(paths.logical(path), f"it has a {type(value).__name__} in place of a dict")
    return value


def new_state_dict(entries: dict[str, Any], metadata: dict[str, Any]) -> OrderedDict[str, Any]:
    state = OrderedDict(entries)
    state._metadata = OrderedDict(metadata)  # type: ignore[attr-defined]
    return state


class SavedModule(DecodesState):
    name = "module"
    stateful = True

    def renames_keys(self, obj: Any) -> bool:
        """Whether this module has a hook that may change the keys that it is given."""
        return False

    def caches(self, obj: Any) -> set[str]:
        """The names of the arrays that this module declares to be no state."""
        return set()

    def decode_state(self, decoder: Decoder, entry: Entry) -> Any:
        state = new_state_dict({}, {})
        self._add(decoder, entry, "", state)
        return state

    def _add(self, decoder: Decoder, entry: Entry, prefix: str, state: Any) -> None:
        node = entry.stored
        if "class" in node.attrs or "version" in node.attrs:
            version = {"version": node.attrs["version"]} if "version" in node.attrs else {}
            more = as_dict(decoder.child(entry, INFO), entry.path) if node.get(INFO) else {}
            state._metadata[prefix[:-1]] = {**version, **more}
        plain = decoder.file.texts(node.get(PLAIN), entry.path)
        for name, child in entry.links():
            key = prefix + names.unescape(name)
            if child.type == "module":
                self._add(decoder, child, f"{key}.", state)
            elif name not in plain:
                value = decoder.decode(child)
                is_tensor = child.stored.is_tensor and child.type != "uninitialized"
                leaf = decoder.arrays.leaf_for(child.stored, "") if is_tensor else None
                state[key] = leaf.detach(value) if isinstance(leaf, Trainable) else value


class Member(NamedTuple):
    """One parameter of a saved optimizer."""

    key: str  # its path, its name, or a position
    group: int
    position: int  # in its group
    state: Entry | None


def members_of(optimizer: Entry) -> list[Member]:
    node = optimizer.stored
    groups, states = node.get("param_groups"), node.get("state")
    if groups is None or has_own_design(node):
        return []
    members: dict[str, Member] = {}
    for number, (_, group) in enumerate(groups.items()):
        for position, key in enumerate(optimizer.file.texts(group.get("params"), optimizer.path)):
            if key in members:
                raise malformed(optimizer.path, f"it lists the parameter {key!r} twice")
            above, _, name = key.rpartition("/")
            parent, state = states and states.at(above), None
            if parent and (found := parent.get(name)):
                path = paths.join(optimizer.path, f"state/{key}")
                state = Entry(optimizer.file, found, path, parent.record(name))
            members[key] = Member(key, number, position, state)
    return list(members.values())


def parameter_of(optimizer: Entry, member: Member) -> Node | None:
    """The node of the parameter's values, if the file has them."""
    file = optimizer.file
    found = (
        None
        if "keyed_by" in optimizer.stored.attrs
        else Entry(file, file.root).find(member.key, exact=True)
    )
    node = (
        found.node
        if found
        else optimizer.stored.at(f"{OBJECT}/param_groups/{member.group}/params/{member.position}")
    )
    node = node and Entry(file, node, optimizer.path).referent().node
    return node if node is not None and (node.is_tensor or node.is_subclass) else None


class SavedOptimizer(Surveys, DecodesState):
    name = "optimizer"
    stateful = True

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        entry = Entry(survey.file, node, path)
        members = [] if node in survey.shared_groups else members_of(entry)
        survey.budget.spend(_STEPS_FOR_A_MEMBER * len(members), path)
        for member in members:
            if member.state is not None:
                note_counters(survey, member.state.stored)
                if parameter := parameter_of(entry, member):
                    survey.parameters.update(
                        dict.fromkeys(paths.datasets(member.state.stored), parameter)
                    )
        return Role.EXACT

    def decode_state(self, decoder: Decoder, entry: Entry) -> Any:
        # One that `restore` could never ask for, such as a tensor's attribute, has no state dict.
        if has_own_design(entry.stored) or list(entry.stored.children or ()) == [OBJECT]:
            return decoder.state(entry)
        rest = {names.key_of(n): decoder.decode(e) for n, e in entry.links() if n != "state"}
        members, groups = members_of(entry), rest.pop("param_groups", None)
        if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
            raise malformed(entry.path, "it has no list of parameter groups")
        groups = [{**group, "params": []} for group in groups]
        state = {}
        for number, member in enumerate(members):
            groups[member.group]["params"].append(number)
            if member.state is not None:
                state[number] = decoder.decode(member.state)
        if entry.stored.get(UNOWNED):
            state.update(as_dict(decoder.child(entry, UNOWNED), entry.path))
        return {"state": state, "param_groups": groups, **rest}


KINDS: list[Kind] = [SavedModule(), SavedOptimizer()]
