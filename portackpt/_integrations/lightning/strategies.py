"""What the `Trainer`'s strategies do when they have the plug-in. Importing this wraps them."""

from __future__ import annotations

from typing import Any

from ..._errors import UnsupportedError
from . import optimizers, packages
from .directories import is_stock
from .wrapping import Call, wraps

_MODEL_PARALLEL = packages.each("strategies.ModelParallelStrategy")
_DDP = packages.each("strategies.DDPStrategy")
_FSDP = packages.each("strategies.FSDPStrategy")


@wraps("connect", _FSDP)
def _refuse_whole_fsdp(call: Call, model: Any) -> Any:
    """Each run begins with this call."""
    strategy = call.strategy
    loads = [cls.load_checkpoint for cls in _FSDP]
    if type(strategy).load_checkpoint in loads and strategy._state_dict_type != "sharded":
        raise UnsupportedError(
            "FSDPStrategy always loads with torch and ignores the plug-in, so it could not resume "
            "from what portackpt's CheckpointIO saves",
            "leave the plug-in out, or pass state_dict_type='sharded' to the strategy",
        )
    return call.stock()


@wraps("teardown", _MODEL_PARALLEL + _DDP)
def _teardown(call: Call) -> None:
    try:
        call.directories.wait()
    finally:
        call.stock()


@wraps("lightning_module_state_dict", _MODEL_PARALLEL)
def _sharded_weights(call: Call) -> Any:
    return call.strategy.lightning_module.state_dict()


@wraps("optimizer_state", _MODEL_PARALLEL)
def _sharded_state(call: Call, optimizer: Any) -> Any:
    modules = {"": call.strategy.lightning_module}
    return optimizers.with_names(optimizer.state_dict(), optimizer, modules)


@wraps("optimizer_state", _DDP)
def _divided_state(call: Call, optimizer: Any) -> Any:
    return optimizers.own_part(optimizer) if optimizers.is_divided(optimizer) else call.stock()


@wraps("save_checkpoint", _MODEL_PARALLEL + _DDP)
def _save(call: Call, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
    is_divided = any(map(optimizers.is_divided, call.strategy.optimizers))
    if isinstance(call.strategy, _DDP) and not (is_divided and "optimizer_states" in checkpoint):
        call.stock()
    else:
        call.save(checkpoint, filepath, storage_options)


@wraps("load_checkpoint", _MODEL_PARALLEL)
def _load_in_place(call: Call, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
    """Like Lightning's, it returns the rest of the checkpoint."""
    call.directories.wait()
    path, module = call.strategy.broadcast(checkpoint_path), call.strategy.lightning_module
    if is_stock(path):
        return call.stock()
    in_place = "state_dict", "optimizer_states"
    found = call.directories.read(path, unread=in_place)
    resumes = module.trainer.state.fn == "fit" and "optimizer_states" in found
    states = {"optimizer_states": list(call.strategy.optimizers)} if resumes else {}
    call.directories.restore(path, {"state_dict": module}, states, module.strict_loading)
    return {key: each for key, each in found.items() if key not in in_place}


@wraps("load_checkpoint", _DDP)
def _load(call: Call, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
    call.directories.wait()
    is_directory = call.directories.has(checkpoint_path)
    return call.directories.read(checkpoint_path) if is_directory else call.stock()


@wraps("load_optimizer_state_dict", _DDP)
def _load_own_parts(call: Call, checkpoint: dict[str, Any]) -> None:
    pairs = zip(checkpoint["optimizer_states"], call.strategy.optimizers, strict=False)
    checkpoint["optimizer_states"] = [optimizers.read_for(*pair) for pair in pairs]
    call.stock()
