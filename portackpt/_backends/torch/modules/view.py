"""The paths of a module in a file, made from its state dict."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...._engine.encode import Encoder, Markers
from ...._engine.kind import Kind
from ...._engine.walk import Visit, walk
from ...._errors import warn
from ...._file import atoms, names, paths
from ...._file.node import INFO, PLAIN, Node, descend
from .. import torch_private
from . import replication, structure
from .load_code import LoadCode

_CONTAINERS = (tuple, list, dict, deque)


def encode(encoder: Encoder, kind: Kind, wrapped: nn.Module, path: str) -> Node:
    module, view = structure.unwrap(wrapped), None
    try:
        view = _View(encoder, kind, module) if encoder.needs_state(kind, module, path) else None
    except Exception:
        if not encoder.is_hidden:  # there, `load` can do without its state dict
            raise
    if view is None:
        with encoder.group(kind, module, path) as node:
            encoder.add_parts_later(node, kind, module, path)
        return node
    view.warn_of_unloadable(path)
    return view.encode("", path, wrapped)


def _strings(values: list[str]) -> Node:
    return atoms.pack("list", values) or atoms.list_of(atoms.text("str", each) for each in values)


class _View:
    def __init__(self, encoder: Encoder, kind: Kind, root: nn.Module) -> None:
        self._encoder, self._kind, self._root = encoder, kind, root
        self._states = structure.state_by_mount(root)
        self._members = {
            id(tensor)
            for module in root.modules()
            for tensor in structure.state_tensors(module).values()
        }
        # By id, since each layer may hold the same table, or the same trainer.
        self._surveys: dict[int, tuple[Any, bool, list[Visit]]] = {}
        self._walks: dict[int, tuple[Iterator[Visit], set[int]]] = {}

    def warn_of_unloadable(self, path: str) -> None:
        others = {
            prefix + name: value
            for prefix, (_, entries, _) in self._states.items()
            for name, value in entries.items()
            if id(value) not in self._members
        }
        mounts = {prefix: mount for prefix, (mount, _, _) in self._states.items()} if others else {}
        if others and (keys := LoadCode(self._root, mounts).unloadable(others)):
            warn(
                f"{paths.logical(structure.path_of_key(path, keys[0]))} is saved, but `restore` "
                "will not be able to load it, since state_dict() adds it and nothing in the "
                f"module loads it; {LoadCode.REMEDY}"
            )

    def encode(self, prefix: str, path: str, wrapped: nn.Module) -> Node:
        encoder = self._encoder
        mount, entries, metadata = self._states[prefix]
        module = mount.module
        children = {
            name: child
            for name, child in torch_private.submodules(module).items()
            if child is not None
        }
        with encoder.group(self._kind, module, path) as node:
            encoder.add_parts_later(node, self._kind, module, path, as_holder=True)
            if type(metadata.get("version")) is int:
                node.attrs["version"] = metadata.pop("version")
            if encoder.is_collective:
                replication.note(node, wrapped)
            with encoder.allowing(Markers.FUNCTIONS):
                taken = entries.keys() | children.keys()
                for key, value in entries.items():
                    self._add_entry(node, key, value, path, taken)
                if metadata:
                    encoder.link(node, INFO, metadata, paths.join(path, INFO))
            for key, child in children.items():
                name = names.escape(key)
                below = paths.join(path, name)
                if encoder.known(structure.unwrap(child)):
                    encoder.link(node, name, child, below)
                elif not (encoder.exclusion.active and encoder.exclusion.leaves_out(below, child)):
                    encoder.attach(node, name, self.encode(f"{prefix}{key}.", below, child))
            if not encoder.is_hidden:
                self._add_attributes(node, module, path)
        return node

    def _add_entry(self, node: Node, key: str, value: Any, path: str, taken: set[str]) -> None:
        """A hook can add dotted keys. One that runs through another key stays in one piece."""
        steps = key.split(".")
        if any(".".join(steps[:count]) in taken for count in range(1, len(steps))):
            steps = [key]
        *above, name = map(names.escape, steps)
        group = descend(node, above, {"type": "module"})
        self._encoder.link(group, name, value, paths.join(path, "/".join([*above, name])))

    def _survey(self, value: Any) -> tuple[bool, list[Visit]]:
        """Whether it holds other tensors than the model's own, and its optimizers and the like."""
        if id(value) not in self._surveys:
            held = list(walk(value, enters=lambda each: isinstance(each, _CONTAINERS)))
            tensors = {id(v.obj) for v in held if isinstance(v.obj, torch.Tensor)}
            objects = [v for v in held if v.kind.stateful and v.kind.name != "module"]
            self._surveys[id(value)] = value, not tensors <= self._members, objects
        return self._surveys[id(value)][1:]

    def _leads_to(self, owner: Any, module: nn.Module) -> bool:
        """Each question goes on with the walk where the one before has stopped."""
        visits, met = self._walks.setdefault(id(owner), (walk(owner), set()))
        while id(module) not in met and (visit := next(visits, None)):
            met.add(id(visit.obj))
        return id(module) in met

    def _add_attributes(self, node: Node, module: nn.Module, path: str) -> None:
        """Those that hold other tensors than the model's own, or optimizers and the like."""
        with_tensors, stateful = {}, {}
        for key, value in structure.plain_attributes(module).items():
            if type(value) in atoms.ENCODERS:
                continue
            has_tensors, objects = self._survey(value)
            if has_tensors:
                with_tensors[key] = value
            # What refers back to the module, such as a trainer, is its owner rather than its part.
            owners = (v.obj for v in objects if v.kind.name == "stateful")
            if objects and not any(self._leads_to(owner, module) for owner in owners):
                stateful[key] = value
        listed = []
        with self._encoder.allowing(Markers.ANY):
            for key, value in (with_tensors | stateful).items():
                name = names.escape(key)
                if node.get(name) is None:
                    self._encoder.link(node, name, value, paths.join(path, name))
                    stored = node.get(name)
                    if stored and stored.type == "unsupported" and key in stateful:
                        del (node.children or {})[name]  # `load` does without its state dict
                    elif stored:
                        listed.append(name)
        if listed:
            self._encoder.attach(node, PLAIN, _strings(listed))
