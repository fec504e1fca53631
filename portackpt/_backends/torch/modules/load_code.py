"""A module's own code for loading: which values it sees, and running it."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ...._engine.plan import Action
from ...._errors import MismatchError
from ...python.comparison import Originals
from ...state_dicts import new_state_dict
from .. import layout, torch_private
from . import structure

EXTRA_STATE = "_extra_state"

_AFTER_TABLES = (torch_private.LOAD_POST_HOOKS, torch_private.SAVE_HOOKS)
_OTHER_METHODS = (torch_private.SAVE_METHOD, "set_extra_state", "state_dict")


def _has(module: nn.Module, tables: Iterable[str], methods: Iterable[str]) -> bool:
    return any(structure.own_hooks(module, table) for table in tables) or any(
        getattr(type(module), method) is not getattr(nn.Module, method) for method in methods
    )


def call_load(module: nn.Module, state: Any) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys. An override may take no `strict` and return nothing."""
    if _has(module, (), ["load_state_dict"]) or "load_state_dict" in vars(module):
        keywords = structure.accepted_by(module.load_state_dict, strict=False)
        result = module.load_state_dict(state, **keywords)
    else:
        result, errors = torch_private.IncompatibleKeys([], []), list[str]()
        _load(module, state, "", state._metadata, result, errors)
        if errors:
            raise RuntimeError(
                f"cannot load the state of {type(module).__name__}: {'; '.join(errors)}"
            )
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))


def _load(
    module: nn.Module, state: Any, prefix: str, metadata: Any, keys: Any, errors: list[str]
) -> None:
    """As `Module.load_state_dict`, which takes quadratic time for a module with many children."""
    load_own = getattr(module, torch_private.LOAD_METHOD)
    load_own(state, prefix, metadata.get(prefix[:-1], {}), True, *keys, errors)
    by_child: defaultdict[str, dict[str, Any]] = defaultdict(OrderedDict)
    for key, value in state.items():
        if key.startswith(prefix):
            by_child[key[: key.find(".", len(prefix)) + 1]][key] = value
    for name, child in torch_private.submodules(module).items():
        if child is not None:
            _load(child, by_child[f"{prefix}{name}."], f"{prefix}{name}.", metadata, keys, errors)
    for hook in getattr(module, torch_private.LOAD_POST_HOOKS).values():
        hook(module, keys)


class LoadCode:
    """Keys and prefixes are ours, without wrappers."""

    REMEDY = (
        "give its module a _load_from_state_dict that loads this key, or register it as a buffer"
    )

    def __init__(self, root: nn.Module, mounts: dict[str, structure.Mount]) -> None:
        self._root, self._mounts = root, mounts
        # The prefixes under which some code runs before torch has copied the values.
        self._watched: set[str] = {""} if _has(root, (), ["load_state_dict"]) else set()
        above: set[str] = set()  # those of the modules whose code runs before their children load
        self.exists = bool(self._watched)
        for prefix, (module, *_) in mounts.items():
            is_below = bool(prefix) and structure.split_key(prefix[:-1], mounts)[0] in above
            if is_below or _has(
                module, [torch_private.LOAD_PRE_HOOKS], [torch_private.LOAD_METHOD]
            ):
                self._watched.add(prefix)
            if prefix in self._watched or _has(module, (), ["set_extra_state"]):
                above.add(prefix)
            self.exists = self.exists or bool(above) or _has(module, _AFTER_TABLES, _OTHER_METHODS)

    def watches(self, key: str) -> bool:
        return bool(self._watched) and structure.split_key(key, self._mounts)[0] in self._watched

    def attribute_for(self, key: str, value: Any) -> bool:
        """Whether this entry of the state dict is just the plain attribute of the same name."""
        prefix, name = structure.split_key(key, self._mounts)
        own = vars(self._mounts[prefix].module).get(name)
        if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor):
            return layout.view_key(own) == layout.view_key(value)
        return own is value

    def unloadable(self, state: dict[str, Any]) -> list[str]:
        """The keys of tensors that `state_dict()` makes up, and that nothing takes back."""
        keys = []
        for key, value in state.items():
            prefix, name = structure.split_key(key, self._mounts)
            is_taken = name == EXTRA_STATE or name in structure.state_tensors(
                self._mounts[prefix].module
            )
            if isinstance(value, torch.Tensor) and not (is_taken or self.watches(key)):
                keys += [] if self.attribute_for(key, value) else [key]
        mounts = self._mounts.values() if keys else ()
        originals = Originals([structure.state_tensors(mount.module) for mount in mounts])
        return [key for key in keys if originals.of(state[key]) is None]

    def run(
        self, state: dict[str, Any], metadata: dict[str, dict[str, Any]]
    ) -> tuple[list[str], list[str]]:
        """`load_state_dict` on the module itself. Returns the missing and unexpected keys."""
        mounts = self._mounts
        wrapped = {}
        for key, value in state.items():
            prefix, rest = structure.split_key(key, mounts)
            wrapped[mounts[prefix].key_prefix + rest] = value
        by_prefix = {
            (mounts[prefix].metadata_prefix if prefix in mounts else prefix)[:-1]: entry
            for prefix, entry in metadata.items()
        }
        # It reports keys under every wrapper's name, even those that a state dict leaves out.
        ours = {"": "", **{mount.metadata_prefix: prefix for prefix, mount in mounts.items()}}
        missing, unexpected = (
            [
                ours[prefix] + rest
                for prefix, rest in (structure.split_key(key, ours) for key in keys)
            ]
            for keys in call_load(self._root, new_state_dict(wrapped, by_prefix))
        )
        return missing, unexpected


@dataclasses.dataclass(eq=False)
class RunLoadCode(Action):
    root: nn.Module
    path: str
    code: LoadCode
    metadata: dict[str, dict[str, Any]]
    keys: list[str]  # in the file's order
    filled: dict[str, torch.Tensor]
    foreseen: set[str]  # these keys may be missing
    own_keys: set[str]  # those that `state_dict()` makes up
    strict: bool

    def run(self, values: dict[Any, Any]) -> list[str]:
        keys, filled, own_keys = self.keys, self.filled, self.own_keys
        # torch copies a tensor that is filled already onto itself, which costs nothing.
        state = {
            key: _detached(filled.get(key, values.get(key)))
            for key in keys
            if key in filled or key in values
        }
        given = {key: state[key] for key in own_keys if isinstance(state[key], torch.Tensor)}
        missing, unexpected = self.code.run(state, self.metadata)
        lost = [key for key in missing if key not in self.foreseen]
        if doubtful := [key for key in unexpected if key in given]:
            now = structure.state_by_mount(self.root)
            for key in doubtful:
                prefix, name = structure.split_key(key, now)
                lost += [] if _is_same(now[prefix][1].get(name), given[key]) else [key]
        found = [structure.path_of_key(self.path, key) for key in lost]
        if found and self.strict:
            raise MismatchError(
                "the module's _load_from_state_dict or its load hooks left no value for "
                f"{', '.join(found)}",
                "make that code keep or set each of these keys",
            )
        return found


def _detached(value: Any) -> Any:
    has_data = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return value.detach() if has_data else value


def _is_same(own: Any, saved: torch.Tensor) -> bool:
    if not isinstance(own, torch.Tensor) or own.shape != saved.shape:
        return False
    own, saved = own.detach().cpu().to_dense(), saved.to(own.dtype).to_dense()
    return bool(((own == saved) | ((own != own) & (saved != saved))).all())
