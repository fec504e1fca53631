"""Turns nodes into objects, once their data has been read."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from .._errors import warn
from .._format import atoms, dtypes, names, paths
from .._format.file import File
from .._format.node import KEYS, METADATA, OBJECT, TENSOR_GROUPS, TENSORS, VALUE, Node, malformed
from .._tensors import identity
from .._tree import arrays, containers, modules, optimizers, registry, screening
from .._tree.keys import KeyLimits
from .._tree.kind import Kind, Parts, Unstorable
from .._tree.trust import Trust
from . import plain_data, refusals, state_dicts
from .classes import kind_and_class
from .survey import rebuilds
from .tensors import TensorLoader
from .vetting import Vetter

_NOT_EXTRAS = (KEYS, TENSORS, METADATA)
# Layers that each refer to the next make a chain of any length. From here on it is taken in turns.
_DEEP = 16
_SHORT = 64  # a longer value is made once, however many links lead to it


class Decoder:
    def __init__(
        self,
        file: File,
        trust: Trust,
        loader: TensorLoader,
        loaded: dict[Node, Any],
        *,
        rebuild: bool,
    ) -> None:
        self._file, self._trust, self._loader = file, trust, loader
        self._loaded, self._rebuild = loaded, rebuild
        self.made: dict[Node, Any] = {}
        self.optimizers: list[tuple[Any, str]] = []
        self._in_module = False
        self._vetter, self._key_limits = Vetter(), KeyLimits()
        self._depth = 0
        self._waiting: list[tuple[Node, str, Kind, Any]] = []  # modules that are still blank

    def child(self, group: Node, name: str, path: str) -> Any:
        children: Any = group.children
        return self.decode(children[name], paths.join(path, name), group.record(name))

    def decode(self, node: Node, path: str, record: Node | None = None) -> Any:
        may_wait = False
        if node.attrs.get("type") == "reference" and node not in self.made:
            node, record, home = self._file.follow(node, path)
            may_wait, path = self._depth > _DEEP and home != paths.logical(path), home
        if (record or node) in self.made:
            return self.made[record or node]
        try:
            if node.is_tensor:
                return self._tensor(node, path, record)
            if node.children is None:
                return self._dataset(node, path)
            kind, cls = kind_and_class(node, path, self._trust, rebuild=self._rebuild)
            if kind.has_state_view and not rebuilds(node, self._rebuild):
                return self.made.setdefault(node, self.state(node, path))
            if may_wait and kind is modules.MODULE and cls not in registry.REGISTERED:
                self._waiting.append((node, path, kind, cls))
                return self.made.setdefault(node, kind.blank(cls))
            made = self._object(node, path, kind, cls)
            while not self._depth and self._waiting:
                node, path, kind, cls = self._waiting.pop()
                self._object(node, path, kind, cls)
            if not self._depth:
                self._vetter.finish()
            return made
        except refusals.PASSED_ON:
            raise
        except Exception as error:
            # The constructors are torch's, NumPy's and the caller's, and each fails in its own way.
            raise refusals.failed(node, path, error) from error

    def state(self, node: Node, path: str) -> Any:
        """What the saved object's `state_dict()` returned."""
        if node.type == "module":
            return state_dicts.module_state_dict(self._file, node, path, self.child)
        if node.type == "optimizer" and node.attrs.get("keyed_by") != "own":
            return state_dicts.optimizer_state_dict(self._file, node, path, self.child)
        return self.child(node, VALUE, path) if node.get(VALUE) else self._items(node, path)

    def _tensor(self, node: Node, path: str, record: Node | None) -> torch.Tensor:
        attrs = (record or node).attrs
        if node.type in TENSOR_GROUPS:
            data = self._loader.joined(node, path, self._loaded)
        else:
            data = self._loaded[node] if record is None else self._loaded[node].detach()
        cls: Any = nn.Parameter if attrs.get("parameter") else torch.Tensor
        if "class" in attrs:
            cls = self._trust.find(attrs["class"], as_value=False) or cls
            if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
                raise malformed(path, f"{attrs['class']} is not a tensor class")
        if node.type != "uninitialized":
            data = identity.dress(data, cls, bool(attrs.get("requires_grad")))
        self.made[record or node] = data
        for name, attribute in record.items() if record else ():
            if attribute.type == "unsupported":
                owner = paths.shown(paths.logical(path))
                warn(f"{self._file.name}: the attribute {name!r} of {owner} was not saved")
            else:
                attributes = {names.unescape(name): self.child(record or node, name, path)}
                screening.check_attributes(type(data), attributes)
                vars(data).update(attributes)
        return data

    def _dataset(self, node: Node, path: str) -> Any:
        kind = node.type
        if kind in ("ndarray", "numpy_scalar"):
            array = self._loaded.get(node)
            if array is None or dtypes.to_numpy(node.dtype) is None:
                array = arrays.empty_for(node)
                array.reshape(-1).view(np.uint8)[:] = np.frombuffer(node.data, np.uint8)
            return self.made.setdefault(node, arrays.from_node(node, array))
        raw = self._loaded[node].tobytes() if node in self._loaded else self._file.raw(node)
        if kind in atoms.DECODERS:
            value = atoms.DECODERS[kind](node, raw)
            return value if node.nbytes <= _SHORT else self.made.setdefault(node, value)
        packed = registry.BY_NAME.get(kind)
        if isinstance(packed, containers.Sequence):
            parts = Parts(dict(enumerate(atoms.unpack(node, raw))), {})
            if isinstance(packed, containers.Set):
                self._key_limits.check(parts.items.values(), path)
            made = packed.build(packed.base, packed.blank(packed.base), parts)
            return self.made.setdefault(node, made)
        return self._named(node, kind, raw, path)

    def _named(self, node: Node, kind: str, raw: bytes, path: str) -> Any:
        if kind == "unsupported":
            return None
        if kind == "callable":
            name = atoms.read_text(node, raw)
            found = self._trust.find(name, as_value=True)
            return name if found is None else found
        if kind == "device":
            saved = atoms.read_text(node, raw)
            return self._loader.placement.named(saved, paths.logical(path), remap=self._in_module)
        if kind == "torch_constant":
            constant = vars(torch).get(atoms.read_text(node, raw))
            if not isinstance(constant, registry.TORCH_CONSTANTS):
                raise Unstorable(f"torch.{atoms.read_text(node, raw)}, which this torch lacks")
            return constant
        raise refusals.unknown_type(kind, path)

    def _object(self, node: Node, path: str, kind: Kind, cls: Any) -> Any:
        source, source_path, builder = node, path, kind
        if kind.has_state_view:
            source, source_path = node.get(OBJECT) or node, paths.join(path, OBJECT)
            if source.type == "registered":
                builder = registry.REGISTERED.get(cls) or builder
                if builder is kind:
                    raise refusals.other_kind(node.attrs["class"], "registered", path)
        blank = self.made[node] if node in self.made else builder.blank(cls)
        if blank is not None:
            self.made[node] = blank
        outer = self._in_module
        self._in_module = node.type == "module" or (outer and not kind.stateful)
        self._depth += 1
        items = self._items(source, source_path)
        extras = {
            name[1:]: self.child(source, name, source_path)
            for name in source.children or ()
            if name[0] == "." and name not in _NOT_EXTRAS
        }
        self._depth -= 1
        self._in_module = outer
        if blank is None and node in self.made:
            return self.made[node]  # a cycle through this object has made it meanwhile
        if node.type in ("set", "frozenset"):
            self._key_limits.check(items.values(), path)
            if not all(map(plain_data.is_hashable, items.values())):
                made = self.made[node] = list(items.values())
                return made
        if not self._rebuild and (plain := plain_data.instead_of_callable(node.type, items)):
            return self.made.setdefault(node, plain)
        made = self._vetter.build(node, path, builder, cls, blank, Parts(items, extras))
        self.made[node] = made
        if kind is optimizers.OPTIMIZER:
            self.optimizers.append((made, paths.logical(path)))
        return made

    def _items(self, group: Node, path: str) -> dict[Any, Any]:
        items: dict[Any, Any] = {}
        labelled: dict[tuple[str], Any] = {}
        children = group.children or {}
        keys, records = children.get(KEYS), children.get(TENSORS)
        loaded, made = self._loaded, self.made
        plain_attrs = None  # of the latest tensor that needed nothing but its data
        for name, child in children.items():
            first = name[0]
            if first == ".":
                continue
            if child.attrs is plain_attrs and child.children is None and child not in made:
                value = loaded[child]
            else:
                record = records.get(name) if records else None
                value = self.decode(child, paths.join(path, name), record)
                if records is None and child.is_dense and child.attrs.keys() <= {"device"}:
                    plain_attrs = child.attrs
            if first != "@" and "%" not in name:
                items[name] = value
            elif keys is not None and keys.get(name):
                items[name,] = value  # no spelled key is a tuple
                labelled[name,] = self.child(keys, name, paths.join(path, KEYS))
            else:
                items[names.key_of(name)] = value
        if not labelled:
            return items
        self._key_limits.check(labelled.values(), path)
        usable = {
            label: key if plain_data.is_hashable(key) else label[0]
            for label, key in labelled.items()
        }
        return {usable.get(name, name): value for name, value in items.items()}
