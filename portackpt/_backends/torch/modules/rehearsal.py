"""Finds out what a module's load hooks will make of the keys, without touching the module.

`load_state_dict` runs on a shadow of the module, whose tensors are meta tensors, and is given
placeholders that read their values only if a hook computes with them.
"""

from __future__ import annotations

import contextlib
import functools
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...._errors import Error
from ...._file.dtypes import keeps_kind
from ...state_dicts import new_state_dict
from .. import torch_private
from . import structure
from .load_code import call_load


class Placeholder(torch.Tensor):
    key: str
    read: Callable[[], torch.Tensor]
    value: torch.Tensor | None  # set once a hook has used it

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def make(key: str, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[], Any]) -> Any:
        made = torch_private.without_memory(Placeholder, shape, dtype)
        made.key, made.read, made.value = key, read, None
        return made

    def resolve(self) -> torch.Tensor:
        if self.value is None:
            self.value = self.read()
        return self.value

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch_private.map_tensors(
            Placeholder.resolve, Placeholder, (args, kwargs or {})
        )
        return op(*args, **kwargs)

    def tolist(self) -> Any:
        return self.resolve().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.resolve().numpy(force=force)


@dataclass
class Outcome:
    """Keys have no wrappers in them. The file's differ from the target's if a hook renames."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    # By the target's key: the file's key if the value arrives as it is, else None.
    arrives: dict[str, str | None] = field(default_factory=dict)
    # By the target's key: the file's key if it is known, and the value that does not fit.
    misfits: dict[str, tuple[str | None, Any]] = field(default_factory=dict)


def rehearse(root: nn.Module, state: dict[str, Any], metadata: dict[str, Any]) -> Outcome | None:
    """None if the hooks cannot work on a shadow."""
    outcome = Outcome()
    placeholders = [value for value in state.values() if isinstance(value, Placeholder)]
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            shadow = _Shadows(outcome).of(root)
            keys = call_load(shadow, new_state_dict(state, metadata))
    except (Error, OSError):
        raise
    except Exception:
        return None
    outcome.missing, outcome.unexpected = keys
    used = {placeholder.key for placeholder in placeholders if placeholder.value is not None}
    outcome.arrives = {
        key: None if saved in used else saved for key, saved in outcome.arrives.items()
    }
    return outcome


class _Shadows:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._made: dict[int, Any] = {}

    def of(self, module: nn.Module) -> nn.Module:
        module = structure.unwrap(module)
        if id(module) in self._made:
            return self._made[id(module)]  # type: ignore[no-any-return]
        shadow = self._made[id(module)] = object.__new__(type(module))
        attributes = vars(shadow)
        attributes.update({name: self._value(value) for name, value in vars(module).items()})
        pre, post = torch_private.LOAD_PRE_HOOKS, torch_private.LOAD_POST_HOOKS
        before = [*map(self._rebound, getattr(module, pre).values())]
        before.append(functools.partial(self._inspect, shadow))
        after = [
            functools.partial(_if_keys_remain, self._rebound(hook))
            for hook in getattr(module, post).values()
        ]
        attributes[pre] = OrderedDict(enumerate(before))
        attributes[post] = OrderedDict(enumerate(after))
        attributes["set_extra_state"] = lambda state: None
        return shadow

    def _value(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.of(value)
        if isinstance(value, torch.Tensor):
            return self._made.setdefault(id(value), _meta_like(value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self._value(item)) for key, item in value.items())
        return type(value)(map(self._value, value)) if type(value) in (list, tuple, set) else value

    def _rebound(self, hook: Any) -> Any:
        if isinstance(hook, torch_private.WrappedHook):
            module = self.of(hook.module()) if hook.with_module else None
            return torch_private.WrappedHook(self._rebound(hook.hook), module)
        if isinstance(hook, types.MethodType) and isinstance(hook.__self__, nn.Module):
            return types.MethodType(hook.__func__, self.of(hook.__self__))
        return hook

    def _inspect(self, shadow: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """The last pre-hook. It sees what torch is about to copy, and leaves it nothing to do."""
        for name, tensor in structure.state_tensors(shadow).items():
            key = prefix + name
            if key not in state:
                continue
            value = state[key]
            saved = value.key if isinstance(value, Placeholder) else None
            if nn.parameter.is_lazy(tensor) or (
                isinstance(value, torch.Tensor)
                and not nn.parameter.is_lazy(value)
                and keeps_kind(str(value.dtype), str(tensor.dtype))
                and (value.shape == tensor.shape or (value.shape == (1,) and not tensor.dim()))
            ):
                self._outcome.arrives[key] = saved
            else:
                self._outcome.misfits[key] = saved, value
            state[key] = tensor


def _if_keys_remain(hook: Any, shadow: nn.Module, keys: Any) -> None:
    """A post-hook matters here only if it forgives keys. Its other work needs real tensors."""
    if keys.missing_keys or keys.unexpected_keys:
        with contextlib.suppress(Exception):
            hook(shadow, keys)


def _meta_like(tensor: torch.Tensor) -> Any:
    cls: Any = type(tensor)
    if nn.parameter.is_lazy(tensor):
        return cls(tensor.requires_grad, device="meta", dtype=tensor.dtype)
    dtype = torch.float32 if tensor.is_quantized else tensor.dtype
    meta = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta
