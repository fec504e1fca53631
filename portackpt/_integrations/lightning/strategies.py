"""Refuses the strategies that would save through a plug-in, and then load with torch.

Lightning tells a plug-in nothing before the first save, and nothing of the strategy even then. So
the check is put in front of those strategies' `connect`, with which each run begins. It does
nothing to a strategy that has another plug-in.
"""

from __future__ import annotations

import functools
from typing import Any

from ..._errors import UnsupportedError
from . import packages

# The argument with which each one writes shards by itself. It keeps that in a private attribute.
_SHARDING = {
    "FSDPStrategy": ("state_dict_type", "sharded"),
    "ModelParallelStrategy": ("save_distributed_checkpoint", True),
}


def refuse_for(plugin_class: type) -> None:
    for name, (argument, value) in _SHARDING.items():
        for cls in packages.each(f"strategies.{name}"):
            cls.connect = _checking(cls, plugin_class, argument, value)


def _checking(cls: Any, plugin_class: type, argument: str, value: object) -> Any:
    connect = cls.connect

    @functools.wraps(connect)
    def checked(strategy: Any, model: Any) -> Any:
        plugin = strategy.checkpoint_io
        while hasattr(plugin, "checkpoint_io"):  # such as AsyncCheckpointIO
            plugin = plugin.checkpoint_io
        loads_with_torch = type(strategy).load_checkpoint is cls.load_checkpoint
        is_sharded = getattr(strategy, f"_{argument}", None) == value
        if isinstance(plugin, plugin_class) and loads_with_torch and not is_sharded:
            raise UnsupportedError(
                f"{cls.__name__} loads with torch whatever the plug-in, so it could not resume "
                "from what portackpt's CheckpointIO saves",
                f"leave the plug-in out, or pass {argument}={value!r} to the strategy",
            )
        return connect(strategy, model)

    return checked
