"""The memory that `async_save` copies a state dict into, kept from one save to the next."""

from __future__ import annotations

from typing import Any

import torch

from ..._backends.torch import torch_private


class KeptCopy:
    def __init__(self) -> None:
        self._room: Any = None
        self._form: Any = None
        self._unwritten = 0  # copies that a save has yet to write

    def __reduce__(self) -> Any:
        return KeptCopy, ()  # a writer may be sent to another process

    def of(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A copy on the CPU. It is in new memory while an earlier one is still being written."""
        form = torch_private.map_tensors(_form_of, object, state_dict)
        if self._unwritten or form != self._form:
            self._room = None
            self._room, self._form = torch_private.room_for(state_dict), form
        self._unwritten += 1
        return torch_private.copy_state_dict(state_dict, self._room)

    def release(self) -> None:
        self._unwritten = max(0, self._unwritten - 1)


def _form_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    return type(value), value.dtype, tuple(value.shape), getattr(value, "placements", None)
