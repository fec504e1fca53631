"""Which tensors of a peft model a checkpoint needs, since its base does not bring them along."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._backends.torch import copies, dtensors, torch_private

_QUANTIZED = "qweight"  # GPTQ and AWQ keep a layer's frozen weights in buffers beside this one


def _fingerprint(tensor: torch.Tensor) -> int | None:
    """The sum of its words, taken on its own device. None if its values are not at hand."""
    if torch_private.is_dtensor(type(tensor)):
        tensor = dtensors.local_of(tensor)
    if not copies.is_ordinary(tensor) or tensor.is_meta or copies.is_freed(tensor):
        return None
    dense = tensor.detach().resolve_conj().contiguous()
    raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    if raw.numel() % 4 or raw.storage_offset() % 4:
        return int(raw.sum())
    return int(raw.view(torch.int32).sum(dtype=torch.int32))


class Adapted:
    """Make it before the model is trained or restored."""

    def __init__(self, model: Any) -> None:
        self._model = model
        frozen = [(name, p) for name, p in model.named_parameters() if not p.requires_grad]
        self._unchanged = {name: _fingerprint(parameter) for name, parameter in frozen}
        self._resumed: set[str] = set()

    def tensors(self) -> dict[str, torch.Tensor]:
        return {**dict(self._model.named_parameters()), **dict(self._model.named_buffers())}

    def with_extra_state(self) -> dict[str, torch.nn.Module]:
        """By the keys of their extra state."""
        return {
            f"{name}._extra_state": module
            for name, module in self._model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }

    def keep(self, names: list[str]) -> None:
        self._resumed.update(names)

    @functools.cached_property
    def _always_kept(self) -> set[str]:
        """peft is asked only once, since it may ask the hub whether the embeddings have grown."""
        from peft import get_peft_model_state_dict

        model, state = self._model, self._model.state_dict(keep_vars=True)
        chosen = [get_peft_model_state_dict(model, state, name) for name in model.peft_config]
        ids = {id(tensor) for each in chosen for tensor in each.values()}
        persistent = set(map(id, state.values()))
        for module in model.modules():
            if _QUANTIZED not in (buffers := dict(module.named_buffers(recurse=False))):
                ids |= persistent.intersection(map(id, buffers.values()))
        return {name for name, tensor in self.tensors().items() if id(tensor) in ids}

    def kept(self, optimizer: Any) -> set[str]:
        """The adapters, the buffers, and each parameter that training can change or has changed.

        Code of the model's own may update a frozen parameter, such as a router's bias.
        """
        kept = self._always_kept | self._resumed
        trained = {id(parameter) for parameter, state in optimizer.state.items() if state}
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad or id(parameter) in trained or name in kept:
                self._unchanged.pop(name, None)
            elif name in self._unchanged and self._unchanged[name] != _fingerprint(parameter):
                del self._unchanged[name]
            if name not in self._unchanged:
                kept.add(name)
        return kept
