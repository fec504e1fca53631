"""Modules: their parts, and their submodules and state by name, with wrappers left out."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._adapters import torch_private, transformers
from .._errors import UnsupportedError
from . import hooks
from .kind import Kind, Parts, Unstorable

_MEMBERS = torch_private.MEMBER_TABLES
_BLANK = vars(nn.Module())
_HOOK_TABLES = frozenset(name for name in _BLANK if "_hooks" in name)
MACHINERY = frozenset(_BLANK) - {"training"} | torch_private.COMPILED_MARKS


def unwrap(module: nn.Module) -> nn.Module:
    while name := torch_private.wrapped_child(module):
        module = getattr(module, name)
    return module


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in MACHINERY}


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


def mounts(root: nn.Module) -> Iterator[Mount]:
    """Parents first, and a shared submodule once for each of its names."""

    def below(module: nn.Module, prefix: str, keys: str, metadata: str) -> Iterator[Mount]:
        while name := torch_private.wrapped_child(module):
            keys += "" if name == torch_private.CHECKPOINT_CHILD else f"{name}."
            metadata += f"{name}."
            module = getattr(module, name)
        yield Mount(module, prefix, keys, metadata)
        for name, child in torch_private.submodules(module).items():
            if child is not None:
                yield from below(child, f"{prefix}{name}.", f"{keys}{name}.", f"{metadata}{name}.")

    return below(root, "", "", "")


def split_key(key: str, prefixes: dict[str, Any]) -> tuple[str, str]:
    """The longest of `prefixes` that starts `key`, and the rest. "" must be among them."""
    end = len(key)
    while (prefix := key[: (end := key.rfind(".", 0, end)) + 1]) not in prefixes:
        pass
    return prefix, key[len(prefix) :]


def state_by_mount(root: nn.Module) -> dict[str, tuple[Mount, dict[str, Any], dict[str, Any]]]:
    """For each of our prefixes: the mount, its own entries of the state dict, and its metadata."""
    # Its state_dict() is a collective, so on one rank alone it would hang.
    if any(map(torch_private.is_fsdp1, root.modules())):
        raise UnsupportedError(
            f"the {type(root).__name__} is sharded over processes; save it with "
            "torch.distributed.checkpoint.save and portackpt.distributed.StorageWriter"
        )
    parameters = inspect.signature(root.state_dict).parameters.values()
    keeps = any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)
    flat = root.state_dict(keep_vars=True) if keeps else root.state_dict()
    metadata = getattr(flat, "_metadata", {})
    by_key: dict[str, tuple[Mount, dict[str, Any], dict[str, Any]]] = {
        mount.key_prefix: (mount, {}, dict(metadata.get(mount.metadata_prefix[:-1], {})))
        for mount in mounts(root)
    }
    for key, value in flat.items():
        prefix, rest = split_key(key, by_key)
        by_key[prefix][1][rest] = value
    return {entry[0].prefix: entry for entry in by_key.values()}


class Module(Kind):
    """Its items are everything that `getattr` reaches; its extras say which is which."""

    name = "module"
    stateful = has_state_view = True

    def class_of(self, obj: Any) -> type:
        return parametrize.type_before_parametrizations(obj)

    def split(self, obj: Any) -> Parts:
        if reason := torch_private.why_not_rebuildable(obj):
            raise Unstorable(reason)
        cls: Any = self.class_of(obj)
        try:
            state = cls.__getstate__(obj)
        except Exception as error:
            raise Unstorable(f"a module whose __getstate__ fails ({error})") from error
        if not isinstance(state, dict) or not all(name in state for name in _MEMBERS.values()):
            raise Unstorable("a module with a state of its own making")
        items = transformers.without_transient(dict(state))
        for mark in torch_private.COMPILED_MARKS:
            items.pop(mark, None)
        extras = hooks.take_tables(items, _HOOK_TABLES)
        if items.get(torch_private.BACKWARD_HOOK_STYLE, False) is None:
            del items[torch_private.BACKWARD_HOOK_STYLE]
        if transient := items.pop(torch_private.NON_PERSISTENT, None):
            extras["non_persistent"] = sorted(transient)
        for role, members in [(role, items.pop(table)) for role, table in _MEMBERS.items()]:
            if shadowed := items.keys() & members.keys():
                raise Unstorable(f"a module with two attributes called {shadowed.pop()!r}")
            if members:
                extras[role] = list(members)
                items.update(members)
        if cls is not type(obj):
            extras["parametrized"] = True
        return Parts(items, extras)

    def blank(self, cls: Any) -> Any:
        return cls.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        items, extras = dict(parts.items), parts.extras
        transformers.construct(blank)
        state = {**vars(nn.Module()), **extras.get("hooks", {})}
        state[torch_private.NON_PERSISTENT] = set(extras.get("non_persistent", ()))
        for role, table in _MEMBERS.items():
            if absent := [name for name in extras.get(role, ()) if name not in items]:
                raise Unstorable(f"a module whose {absent[0]!r} was excluded")
            state[table] = {name: items.pop(name) for name in extras.get(role, ())}
        cls.__setstate__(blank, {**state, **items, **transformers.kernel_slots(cls)})
        if extras.get("parametrized"):
            torch_private.reparametrize(blank)
        if isinstance(blank, nn.RNNBase) and hasattr(blank, torch_private.FLAT_WEIGHTS):
            blank.flatten_parameters()
        return blank

    def vet(self, obj: Any) -> None:
        transformers.vet(obj)

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        for table in _MEMBERS.values():
            yield from list(getattr(obj, table).items())
        yield from plain_attributes(obj).items()
        for name in sorted(_HOOK_TABLES):
            if in_use := getattr(obj, name, None):
                yield name, in_use

    def owns(self, obj: Any, key: Any) -> bool:
        return key not in vars(obj)

    def put(self, obj: Any, key: Any, value: Any) -> None:
        tables = (getattr(obj, table) for table in _MEMBERS.values())
        next((table for table in tables if key in table), vars(obj))[key] = value


def new_state_dict(entries: dict[str, Any], metadata: dict[str, Any]) -> OrderedDict[str, Any]:
    state = OrderedDict(entries)
    state._metadata = OrderedDict(metadata)  # type: ignore[attr-defined]
    return state


MODULE = Module()
