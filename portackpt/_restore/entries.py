"""The part of the file that belongs to a module, as a flat state dict of branches."""

from __future__ import annotations

from collections.abc import Container

from torch import nn

from .._adapters import torch_private
from .._format import names
from .._tree import modules
from .source import Branch

_NESTING = ("module", "dict", "ordered_dict")


class Entries:
    """Keys are dotted and relative to the module. `expected` has the target's keys."""

    def __init__(self, branch: Branch, root: nn.Module, expected: Container[str]) -> None:
        self._expected = expected
        self.leaves: dict[str, Branch] = {}
        self.groups: dict[str, Branch] = {}  # by prefix
        self._add(branch, root, "")

    def _add(self, branch: Branch, module: nn.Module | None, prefix: str) -> None:
        branch = self.groups[prefix] = self._unwrapped(branch, module, prefix)
        children = dict(torch_private.submodules(module).items()) if module is not None else {}
        for name, child in branch.children.items():
            step = names.unescape(name) if name[0] != "@" else name[1:]
            key = prefix + step
            nests = child.type == "module" or (child.type in _NESTING and bool(child.children))
            if (
                nests
                and not child.is_plain
                and key not in self._expected
                and step != "_extra_state"
            ):
                below = children.get(step)
                self._add(child, None if below is None else modules.unwrap(below), f"{key}.")
            elif not child.is_plain or key in self._expected:
                self.leaves[key] = child

    def _unwrapped(self, branch: Branch, module: nn.Module | None, prefix: str) -> Branch:
        """Past the steps that wrappers left in a flat state dict, such as `module`."""
        while len(branch.children) == 1:
            [(step, inner)] = branch.children.items()
            if step not in torch_private.WRAPPER_CHILDREN or inner.node is not None:
                break
            is_real = module is not None and step in torch_private.submodules(module)
            if is_real and self._hits(inner, prefix) <= self._hits(branch, prefix):
                break
            branch = inner
        return branch

    def _hits(self, branch: Branch, prefix: str) -> int:
        return sum(
            1 if prefix + name in self._expected else self._hits(child, f"{prefix}{name}.")
            for name, child in branch.children.items()
        )

    def nearest(self, key: str) -> Branch:
        return self.groups[modules.split_key(key, self.groups)[0]]
