"""What `Fabric`'s strategies do when they have the plug-in. Importing this wraps them."""

from __future__ import annotations

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from . import optimizers, packages
from .directories import is_stock
from .plugin import directories_of
from .wrapping import Call, plugins_of, wraps

_MODEL_PARALLEL = packages.each_of_fabric("strategies.ModelParallelStrategy")
_DDP = packages.each_of_fabric("strategies.DDPStrategy")


def _of_class(state: dict[Any, Any], cls: type) -> dict[Any, Any]:
    return {key: each for key, each in state.items() if isinstance(each, cls)}


@wraps("get_optimizer_state", _DDP)
def _divided_state(call: Call, optimizer: Any) -> Any:
    return optimizers.own_part(optimizer) if optimizers.is_divided(optimizer) else call.stock()


@wraps("save_checkpoint", _MODEL_PARALLEL + _DDP)
def _save(
    call: Call, path: Any, state: Any, storage_options: Any = None, filter: Any = None
) -> None:
    is_sharded = isinstance(call.strategy, _MODEL_PARALLEL)
    if not (is_sharded or any(map(optimizers.is_divided, state.values()))):
        call.stock()
        return
    tree = call.strategy._convert_stateful_objects_in_state(state, filter=filter or {})
    modules = {f"{key}.": each for key, each in _of_class(state, Module).items()}
    for key, optimizer in _of_class(state, Optimizer).items():
        if key in tree:
            tree[key] = optimizers.with_names(tree[key], optimizer, modules)
    call.save(tree, path, storage_options)


@wraps("load_checkpoint", _MODEL_PARALLEL)
def _load_in_place(
    call: Call, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
) -> Any:
    call.directories.wait()
    path = call.strategy.broadcast(path)
    if is_stock(path) or not (state and isinstance(state, (dict, Module))):
        return call.stock()
    if isinstance(state, Module):
        call.directories.restore(path, state, {}, strict)
        return {}
    modules, states = _of_class(state, Module), _of_class(state, Optimizer)
    rest = call.directories.read(path, unread={*modules, *states})
    _require_keys(state, rest, strict, path)
    modules, states = ({k: v for k, v in each.items() if k in rest} for each in (modules, states))
    if modules or states:
        call.directories.restore(path, modules, states, strict)
    rest = {key: each for key, each in rest.items() if key not in modules and key not in states}
    return _hand_out(call.strategy, rest, state, strict)


@wraps("load_checkpoint", _DDP)
def _load(
    call: Call, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
) -> Any:
    call.directories.wait()
    if not (state and isinstance(state, dict) and call.directories.has(path)):
        return call.stock()
    checkpoint = call.directories.read(path)
    _require_keys(state, checkpoint, strict, path)
    return _hand_out(call.strategy, checkpoint, state, strict)


def _require_keys(state: Any, checkpoint: Any, strict: bool, path: Any) -> None:
    if strict and (missing := [key for key in state if key not in checkpoint]):
        raise KeyError(f"{path} has no {missing[0]!r}; pass strict=False to go on without it")


def _hand_out(strategy: Any, checkpoint: Any, state: Any, strict: bool) -> Any:
    """Gives each item of `state` its part, as Fabric does, and returns the other parts."""
    for key in [key for key in state if key in checkpoint]:
        own, saved = state[key], checkpoint.pop(key)
        if isinstance(own, Module):
            strategy.load_module_state_dict(own, saved, strict=strict)
        elif isinstance(own, Optimizer):
            optimizers.take_names(saved)
            own.load_state_dict(optimizers.read_for(saved, own))
        elif hasattr(own, "load_state_dict"):
            own.load_state_dict(saved)
        else:
            state[key] = saved
    return checkpoint


def _accept_plugin(cls: Any) -> None:
    """Fabric's `ModelParallelStrategy` refuses every plug-in, and goes on refusing others."""
    refusing = cls.checkpoint_io

    def get(strategy: Any) -> Any:
        return strategy._checkpoint_io or refusing.fget(strategy)

    def put(strategy: Any, plugin: Any) -> None:
        strategy._checkpoint_io = plugin
        if not any(map(directories_of, plugins_of(strategy))):
            strategy._checkpoint_io = None
            refusing.fset(strategy, plugin)

    cls.checkpoint_io = property(get, put)


for _cls in _MODEL_PARALLEL:
    _accept_plugin(_cls)
