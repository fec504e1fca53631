"""A module's submodules, tensors and state dict by name, with wrappers left out."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...._errors import UnsupportedError
from ...._file import names, paths
from ...python.validation import NEXT_CLASS
from .. import torch_private

_BLANK = vars(nn.Module())
HOOK_TABLES = frozenset(name for name in _BLANK if "_hooks" in name)
MACHINERY = (
    frozenset(_BLANK) - {"training"} | torch_private.COMPILED_MARKS | torch_private.SHARDING_MARKS
)
TABLE_KEYS = "_keys"  # a ParameterDict hands out its attribute of each of these names
# A file must not be able to replace these.
GUARDED = MACHINERY | {NEXT_CLASS, TABLE_KEYS}


def path_of_key(module_path: str, key: str) -> str:
    steps = map(names.escape, key.split("."))
    return paths.join(module_path, "/".join(steps)) if key else module_path


def unwrap(module: nn.Module) -> nn.Module:
    while name := torch_private.wrapped_child(module):
        module = getattr(module, name)
    return module


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in MACHINERY and not name.startswith(torch_private.COMPOSABLE_STATE)
    }


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages its own parameters, though it may have been applied to a parent."""
    hooks = getattr(module, torch_private.LOAD_POST_HOOKS, None)
    is_managed = bool(hooks and any(map(torch_private.is_sharding_hook, hooks.values())))
    return is_managed and not torch_private.is_fsdp1(module)


def own_hooks(module: nn.Module, table: str) -> list[Any]:
    hooks = getattr(module, table, None)
    return [h for h in hooks.values() if not torch_private.is_sharding_hook(h)] if hooks else []


def without_sharding(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they were before it was sharded, but for its tensors."""
    tables = {name: table for name in HOOK_TABLES if (table := attributes.get(name))}
    hooks = (pair for table in tables.values() for pair in table.items())
    gone = {number for number, hook in hooks if torch_private.is_sharding_hook(hook)}
    left = {
        name: value
        for name, value in attributes.items()
        if name not in torch_private.SHARDING_MARKS
        and not name.startswith(torch_private.COMPOSABLE_STATE)
    }
    for name, table in tables.items():
        if not gone.isdisjoint(table):
            left[name] = OrderedDict(pair for pair in table.items() if pair[0] not in gone)
    return left


def state_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers of this module alone."""
    transient = getattr(module, torch_private.NON_PERSISTENT, ())
    members = [*torch_private.parameters(module).items(), *torch_private.buffers(module).items()]
    return {name: t for name, t in members if t is not None and name not in transient}


class Mount(NamedTuple):
    """A submodule and its three dotted prefixes. They differ only under a wrapper."""

    module: nn.Module
    prefix: str  # ours
    key_prefix: str  # of its keys in torch's state dict
    metadata_prefix: str  # of its entry in that state dict's `_metadata`


def mounts(
    module: nn.Module, prefix: str = "", keys: str = "", metadata: str = ""
) -> Iterator[Mount]:
    """Parents first, and a shared submodule once for each of its names."""
    while name := torch_private.wrapped_child(module):
        keys += "" if name == torch_private.CHECKPOINT_CHILD else f"{name}."
        metadata += f"{name}."
        module = getattr(module, name)
    yield Mount(module, prefix, keys, metadata)
    for name, child in torch_private.submodules(module).items():
        if child is not None:
            yield from mounts(child, f"{prefix}{name}.", f"{keys}{name}.", f"{metadata}{name}.")


def split_key(key: str, prefixes: Container[str]) -> tuple[str, str]:
    """The longest of `prefixes` that starts `key`, and the rest. "" must be among them."""
    end = len(key)
    while (prefix := key[: (end := key.rfind(".", 0, end)) + 1]) not in prefixes:
        pass
    return prefix, key[len(prefix) :]


def accepted_by(method: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """An override may take fewer arguments than torch's own method."""
    parameters = inspect.signature(method).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def state_by_mount(root: nn.Module) -> dict[str, tuple[Mount, dict[str, Any], dict[str, Any]]]:
    """For each of our prefixes: the mount, its own entries of the state dict, and its metadata."""
    # Its state_dict() is a collective, so on one rank alone it would hang.
    if any(map(torch_private.is_fsdp1, root.modules())):
        raise UnsupportedError(
            f"the {type(root).__name__} is sharded over processes by the older FSDP wrapper",
            "shard it with fully_shard, or save it with torch.distributed.checkpoint.save and "
            "portackpt.distributed.StorageWriter",
        )
    flat = root.state_dict(**accepted_by(root.state_dict, keep_vars=True))
    metadata = getattr(flat, "_metadata", {})
    by_key: dict[str, tuple[Mount, dict[str, Any], dict[str, Any]]] = {
        mount.key_prefix: (mount, {}, dict(metadata.get(mount.metadata_prefix[:-1], {})))
        for mount in mounts(root)
    }
    for key, value in flat.items():
        prefix, rest = split_key(key, by_key)
        by_key[prefix][1][rest] = value
    return {entry[0].prefix: entry for entry in by_key.values()}
