"""Host memory that an accelerator copies to and from at full speed."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import torch

from ..._file.writer import Bytes

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_offered: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()


def from_torch(size: int) -> torch.Tensor:
    """For a small buffer. torch keeps it for the next call, and rounds it up to a power of two."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def in_place(buffer: Bytes, device: torch.device) -> None:
    """For a snapshot, which may fill most of the host. If CUDA refuses, it stays pageable."""
    if id(buffer) in _offered or not (runtime := _runtime_of(device)):
        return
    _offered[id(buffer)] = buffer
    with _current(device):
        if int(runtime.cudaHostRegister(buffer.ctypes.data, len(buffer), _PORTABLE)):
            # CUDA reports the failure once more, at the next kernel. That must not be the caller's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            return
    weakref.finalize(buffer, _unpin, device, buffer.ctypes.data, os.getpid()).atexit = False


def _unpin(device: torch.device, address: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child, such as a loader's worker, must not call CUDA
        with _current(device):
            _runtime_of(device).cudaHostUnregister(address)


def _runtime_of(device: torch.device) -> Any:
    return torch.cuda.cudart() if device.type == "cuda" else None  # type: ignore[no-untyped-call]


def _current(device: torch.device) -> Any:
    """Or the call would start the first device as well."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
