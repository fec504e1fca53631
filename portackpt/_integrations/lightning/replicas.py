"""The buffers in which a rank under DDP differs from rank 0, whose buffers Lightning saves."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from ..._backends.torch import torch_private


def _buffers(ddp: Any) -> dict[str, torch.Tensor]:
    found = ddp.module.named_buffers()
    return {n: b for n, b in found if type(b) is torch.Tensor and b.layout is torch.strided}


def _digest(buffer: torch.Tensor) -> bytes:
    values = buffer.detach().cpu().contiguous().flatten()
    return hashlib.sha256(values.view(torch.uint8).numpy().data).digest()


def of(model: Any) -> dict[str, Any]:
    """A collective. It is empty if the next forward pass gives every rank the first one's."""
    ddp = torch_private.ddp_around(model)
    if ddp is None or ddp.will_sync_module_buffers() or not (buffers := _buffers(ddp)):
        return {}
    own = {name: _digest(each) for name, each in buffers.items()}
    torch.distributed.broadcast_object_list(first := [own], 0)
    unlike = (name for name in own if own[name] != first[0].get(name))
    return {
        "buffers": {name: buffers[name].detach().to("cpu", copy=True) for name in unlike},
        "syncs": getattr(ddp, torch_private.SYNCS_BUFFERS),
    }


def put(model: Any, saved: dict[str, Any]) -> None:
    """This has to follow DDP's constructor, which gives every rank the first one's buffers."""
    if saved and (ddp := torch_private.ddp_around(model)):
        setattr(ddp, torch_private.SYNCS_BUFFERS, saved["syncs"])
        for name, own in _buffers(ddp).items():
            if name in saved["buffers"] and saved["buffers"][name].shape == own.shape:
                own.detach().copy_(saved["buffers"][name])
