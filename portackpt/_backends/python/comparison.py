"""A saved state beside the one that the target's `state_dict()` gives now."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..._engine import registry
from ..._engine.findings import TAKE_SHAPE, Mismatch, Missing, Unexpected, describe
from ..._engine.fitting import conversion
from ..._engine.leaf import META, Trainable
from ..._engine.options import StandIn
from ..._engine.placement import Want
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._engine.walk import arrays_in, walk
from ..._file import flattened, names, paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import ATTRIBUTES, WITHHELD, Node, malformed
from .. import state_dicts
from . import identity_keys


def _is_module_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "_metadata" in getattr(value, "__dict__", ())


class Originals:
    """Finds the arrays for which a state dict has only detached aliases."""

    def __init__(self, owner: Any) -> None:
        self._by_place = {_place(array): array for _, array in arrays_in(owner)}

    def of(self, alias: Any) -> Any:
        return self._by_place.get(_place(alias))


def _place(array: Any) -> Any:
    """Unlike an address, this tells meta arrays apart."""
    leaf: Any = registry.kind_of(array)
    memory = leaf.memory_of(array)
    return (memory, leaf.spec(array)) if memory else id(array)


class Comparison:
    """Reports what differs, and edits the saved state so that the object can take it."""

    def __init__(
        self, planner: Planner, site: Site, needs_key: Callable[[Any], bool], *, checks_shapes: bool
    ) -> None:
        self._planner, self._site = planner, site
        self._needs_key, self._checks_shapes = needs_key, checks_shapes
        self._is_flattened = flattened.is_flattened(planner.request.file)
        self._originals: Originals | None = None
        self.fits = True
        self.by_position: list[str] = []  # the optimizers with state in it
        self.is_reordered = False  # a module in it has its keys in another order than the file
        self.lacks_keys = self.has_optimizer = False
        self.wants: dict[Node, Want] = {}  # each array goes where the object's own will be

    def edited(
        self,
        entry: Entry,
        current: Any,
        path: str,
        *,
        needs_keys: bool = False,
        is_fixed: bool = False,
    ) -> Node:
        """The entry's node, or a copy that stands for `current` wherever that is to stay.

        `is_fixed` says that the shapes cannot change, as in a module's state dict.
        """
        node, kind = entry.stored, registry.kind_of(current)
        is_selected = entry.selection is None or entry.selection.reaches(entry.path)
        if node.type == "unsupported" or WITHHELD in node.attrs or not is_selected:
            return StandIn(current)
        if isinstance(kind, Trainable) and self._checks_shapes:
            return self._array(entry, current, path, is_fixed)
        if node.is_leaf:
            if not self._checks_shapes and path.rpartition("/")[2] == "bit_generator":
                saved = self._planner.read(entry) if node.type == "str" else describe_node(node)
                self._require(saved == current, path, saved, current)
            return node
        if isinstance(current, Mapping):
            if node.type in ("module", "optimizer"):
                return self._rejected(entry, current, path, describe_node(node), "a state dict")
            is_optimizer = state_dicts.is_optimizer_state(current)
            if is_optimizer and (problem := self._as_optimizer(entry, current, path)):
                return self._rejected(entry, current, path, *problem)
            if self._is_flattened:
                node = flattened.with_integer_keys(node, current)
                if is_optimizer:
                    node = flattened.with_positions(node, current)
                entry = Entry(entry.file, node, entry.path, None, entry.selection)
            return self._mapping(entry, current, path, needs_keys)
        if isinstance(current, (list, tuple)):
            return self._sequence(entry, current, path, needs_keys)
        return node

    def _require(self, fits: bool, path: str, saved: str, current: str) -> None:
        if not fits:
            self._planner.report(Mismatch(path, saved, current))
            self.fits = False

    def _rejected(
        self, entry: Entry, current: Any, path: str, saved: str, own: str, remedy: str = ""
    ) -> Node:
        self._planner.report(Mismatch(path, saved, own, remedy, entry))
        return StandIn(current)

    def _array(self, entry: Entry, current: Any, path: str, is_fixed: bool) -> Node:
        planner, node = self._planner, entry.stored
        leaf: Any = registry.kind_of(current)
        if not node.is_dense or describe(current) == "uninitialised":
            return node
        shape = leaf.spec(current).shape
        # An empty array is a place for state that has yet to grow.
        may_grow = 0 in shape or (planner.request.takes_attributes and not is_fixed)
        if shape != node.shape and not may_grow:
            remedy = "" if is_fixed else TAKE_SHAPE
            return self._rejected(
                entry, current, path, describe_node(node), describe(current), remedy
            )
        if is_fixed:
            planner.add(conversion(planner, leaf, node, current, path))
        if leaf.device(current) == META:
            self._originals = self._originals or Originals(self._site.obj)
            if (original := self._originals.of(current)) is not None:
                planner.pair(current := original, path, entry)
        self.wants[node] = Want(
            share=leaf.share_like(current, node.shape, path), beside=current, path=path
        )
        return node

    def _mapping(
        self, entry: Entry, current: Mapping[Any, Any], path: str, needs_keys: bool
    ) -> Node:
        planner, node = self._planner, entry.stored
        children = dict(node.children or {})
        own = dict(zip(names.names_of(list(current)), current.items(), strict=True))
        by_identity = [(n, key) for n, (key, _) in own.items() if identity_keys.has_identity(key)]
        if by_identity:
            items = [own.pop(name) for name, _ in by_identity]
            labels = identity_keys.pair(planner, entry, by_identity, path)
            own.update({label: item for label, item in zip(labels, items, strict=True) if label})
        # Any other dict may be a table that grows, but a module's keys are fixed.
        is_fixed = _is_module_state(current)
        if is_fixed and not self._is_flattened:
            common = [name for name, _ in node.items() if name in own]
            self.is_reordered |= common != [name for name in own if name in children]
        has_other_keys = is_fixed and own.keys() != dict(node.items()).keys()
        is_closed = has_other_keys and not self._may_upgrade(entry, current)
        for name, (key, value) in own.items():
            here = paths.join(path, name)
            if child := entry.link(name):
                is_nested = key == "_schedulers"
                children[name] = self.edited(
                    child, value, here, needs_keys=is_nested, is_fixed=is_fixed
                )
            elif self._is_flattened and flattened.leaves_nothing(value):
                children[name] = StandIn(value)
            elif is_closed or (needs_keys and self._needs_key(key)):
                children[name] = StandIn(value)
                is_selected = planner.request.selects(paths.join(entry.path, name))
                if is_selected and not planner.request.excludes(here):
                    planner.report(Missing(here))
                    self.lacks_keys = True
        selected = dict(entry.links())
        for name in [name for name, _ in node.items() if name not in own]:
            if name in selected and is_closed:
                planner.report(Unexpected(selected[name].path, selected[name]))
            if name not in selected or is_closed:
                del children[name]
        return _with_children(node, children)

    def _may_upgrade(self, entry: Entry, current: Any) -> bool:
        """Whether load hooks might turn other keys into those of this module state dict."""
        attributes = entry.link(ATTRIBUTES)
        stored = attributes.link("_metadata") if attributes else None
        saved = self._planner.read(stored) if stored else {}
        if not (isinstance(saved, dict) and all(isinstance(each, dict) for each in saved.values())):
            raise malformed(entry.path, "its _metadata is not a dict of dicts")
        return any(
            _version(saved.get(prefix, {})) != _version(own)
            for prefix, own in current._metadata.items()
            if prefix in saved or not saved
        ) or any(
            isinstance(kind, state_dicts.SavedModule) and kind.renames_keys(obj)
            for _, obj, kind, _ in walk(self._site.obj)
        )

    def _as_optimizer(
        self, entry: Entry, current: Mapping[Any, Any], path: str
    ) -> tuple[str, str] | None:
        """What does not fit. torch goes by position, but for the names of `get_state_dict`."""
        self.has_optimizer = True
        stored, state = entry.link("param_groups"), entry.stored.get("state")
        if stored is None or not isinstance(current["param_groups"], list):
            return None
        groups = Entry(entry.file, stored.node, stored.path).links()
        lists = [group.link("params") for _, group in groups]
        theirs = [self._planner.read(each) if each else () for each in lists]
        ours = [group.get("params", ()) for group in current["param_groups"]]
        saved, own = list(map(len, theirs)), list(map(len, ours))
        if saved != own:
            return f"for groups of {saved} parameters", f"for groups of {own}"
        is_by_name = all(type(member) is str for group in theirs + ours for member in group)
        if state and state.children and not is_by_name:
            self.by_position.append(path)
        return None

    def _sequence(self, entry: Entry, current: Any, path: str, needs_keys: bool) -> Node:
        node = entry.stored
        saved, children = [name for name, _ in node.items()], dict(node.children or {})
        of_schedulers = needs_keys and path.endswith("_schedulers")
        if of_schedulers:
            self._require(
                len(saved) == len(current), path, f"{len(saved)} schedulers", str(len(current))
            )
        for name, value in zip(saved, current, strict=False):
            child: Any = entry.link(name)
            children[name] = self.edited(
                child, value, paths.join(path, name), needs_keys=of_schedulers
            )
        return _with_children(node, children)


def _version(metadata: dict[str, Any]) -> int | None:
    version = metadata.get("version", 1)
    return version if type(version) is int else None


def _with_children(node: Node, children: dict[str, Node]) -> Node:
    return node if children == node.children else Node(node.attrs, children)
