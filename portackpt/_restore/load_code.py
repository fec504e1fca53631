"""A module's own code for loading: whether it has any, and running it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._adapters import torch_private
from .._tree import modules

# In both, the first is the one that sees the values before torch copies from them.
_HOOK_TABLES = (
    torch_private.LOAD_PRE_HOOKS,
    torch_private.LOAD_POST_HOOKS,
    torch_private.SAVE_HOOKS,
)
_METHODS = (torch_private.LOAD_METHOD, torch_private.SAVE_METHOD, "set_extra_state", "state_dict")


def _has(module: nn.Module, tables: Iterable[str], methods: Iterable[str]) -> bool:
    return any(getattr(module, table, None) for table in tables) or any(
        getattr(type(module), method) is not getattr(nn.Module, method) for method in methods
    )


def call_load(module: nn.Module, state: Any) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys. An override may take no `strict` and return nothing."""
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
    result = module.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))


class LoadCode:
    """Keys and prefixes are ours, without wrappers."""

    def __init__(self, root: nn.Module, mounts: dict[str, modules.Mount]) -> None:
        self._root, self._mounts = root, mounts
        # The prefixes whose values some code gets to see before torch copies from them.
        self.watched = tuple(
            prefix
            for prefix, mount in mounts.items()
            if _has(mount.module, _HOOK_TABLES[:1], _METHODS[:1])
        )
        if _has(root, (), ["load_state_dict"]):
            self.watched = ("",)
        self.exists = bool(self.watched) or any(
            _has(mount.module, _HOOK_TABLES, _METHODS) for mount in mounts.values()
        )

    def run(self, state: dict[str, Any], metadata: dict[str, dict[str, Any]]) -> list[str]:
        """`load_state_dict` on the module itself. Returns the keys that it missed."""
        mounts = self._mounts
        wrapped = {}
        for key, value in state.items():
            prefix, rest = modules.split_key(key, mounts)
            wrapped[mounts[prefix].key_prefix + rest] = value
        by_prefix = {
            (mounts[prefix].metadata_prefix if prefix in mounts else prefix)[:-1]: entry
            for prefix, entry in metadata.items()
        }
        missing, _ = call_load(self._root, modules.new_state_dict(wrapped, by_prefix))
        # It reports keys under every wrapper's name, even those that a state dict leaves out.
        ours = {"": "", **{mount.metadata_prefix: prefix for prefix, mount in mounts.items()}}
        return [
            ours[prefix] + rest for prefix, rest in (modules.split_key(k, ours) for k in missing)
        ]
