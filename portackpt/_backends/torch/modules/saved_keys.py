"""The part of the file that belongs to a module, as a flat state dict of entries."""

from __future__ import annotations

from collections.abc import Container

from torch import nn

from ...._file import names
from ...._file.entry import Entry
from ... import transformers
from .. import torch_private
from . import structure

_NESTING = ("module", "dict", "ordered_dict")


class SavedKeys:
    """Keys are dotted and relative to the module. `expected` has the target's keys."""

    def __init__(self, entry: Entry, root: nn.Module, expected: Container[str]) -> None:
        self._expected = expected
        self.leaves: dict[str, Entry] = {}
        self.groups: dict[str, Entry] = {}  # by prefix
        self.references: list[Entry] = []  # those that were followed
        self._add(entry, root, "")

    def match_base_model(self, root: nn.Module) -> None:
        """Transformers saves a base model without the step that a model with a head has for it."""
        base = transformers.base_prefix(root)
        step, has_head = f"{base}.", base in torch_private.submodules(root)
        if not base or any(key.startswith(step) for key in self.leaves) == has_head:
            return

        def moved(key: str) -> str:
            if not has_head:
                return key.removeprefix(step)
            return key if key in self._expected else step + key

        self.leaves = {moved(key): entry for key, entry in self.leaves.items()}
        self.groups.update({moved(prefix): entry for prefix, entry in self.groups.items()})

    def _add(self, entry: Entry, module: nn.Module | None, prefix: str) -> None:
        entry = self.groups[prefix] = self._unwrapped(entry, module, prefix)
        children = dict(torch_private.submodules(module).items()) if module is not None else {}
        for name, child in entry.children.items():
            step = names.unescape(name) if name[:1] != "@" else name[1:]
            key = prefix + step
            if child.type == "reference" and (step in children or key in self._expected):
                self.references.append(child)
                child = child.resolved()
            nests = child.type == "module" or (child.type in _NESTING and bool(child.children))
            is_value = child.is_attribute or key in self._expected or step == "_extra_state"
            if nests and not is_value:
                below = children.get(step)
                self._add(child, None if below is None else structure.unwrap(below), f"{key}.")
            elif not child.is_attribute or key in self._expected:
                self.leaves[key] = child

    def _unwrapped(self, entry: Entry, module: nn.Module | None, prefix: str) -> Entry:
        """Past the steps that wrappers left in a flat state dict, such as `module`."""
        while len(entry.children) == 1:
            [(step, inner)] = entry.children.items()
            if step not in torch_private.WRAPPER_CHILDREN or inner.node is not None:
                break
            is_real = module is not None and step in torch_private.submodules(module)
            if is_real and self._hits(inner, prefix) <= self._hits(entry, prefix):
                break
            entry = inner
        return entry

    def _hits(self, entry: Entry, prefix: str) -> int:
        return sum(
            1 if prefix + name in self._expected else self._hits(child, f"{prefix}{name}.")
            for name, child in entry.children.items()
        )

    def nearest(self, key: str) -> Entry:
        return self.groups[structure.split_key(key, self.groups)[0]]
