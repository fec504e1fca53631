"""torch's random streams: the global ones, and a generator's."""

from __future__ import annotations

from typing import Any

import torch

from ..._errors import warn

_ACCELERATORS = ("cuda", "xpu", "mps")


def _devices(*, in_use: bool) -> dict[str, Any]:
    """torch's module for each accelerator here, by device name."""
    devices = {}
    for kind in _ACCELERATORS:
        module = getattr(torch, kind)
        # Asking an idle accelerator for its stream would start it, and take its memory.
        if in_use and not getattr(module, "is_initialized", lambda: True)():
            continue
        devices.update({f"{kind}:{index}": module for index in range(module.device_count())})
    return devices


def global_state() -> dict[str, Any]:
    devices = {name: module.get_rng_state(name) for name, module in _devices(in_use=True).items()}
    return {"torch": torch.get_rng_state(), "devices": devices}


def set_global_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"].cpu())
    here = _devices(in_use=False) if state["devices"] else {}
    for name, stream in state["devices"].items():
        if name in here:
            here[name].set_rng_state(stream.cpu(), name)
    if absent := [name for name in state["devices"] if name not in here]:
        warn(f"the random streams of {', '.join(absent)} were not restored: no such device here")


def generator_state(generator: torch.Generator) -> dict[str, Any]:
    return {
        "device": str(generator.device),
        "seed": generator.initial_seed(),
        "state": generator.get_state(),
    }


def new_generator(state: dict[str, Any]) -> torch.Generator:
    try:
        return torch.Generator(state["device"])
    except RuntimeError:
        return torch.Generator()


def set_generator_state(generator: torch.Generator, state: dict[str, Any]) -> None:
    if state["device"].partition(":")[0] == generator.device.type:
        generator.set_state(state["state"])
        return
    warn(
        f"a generator that was saved on {state['device']} cannot go on with its stream on "
        f"{generator.device}; it starts again from its seed"
    )
    generator.manual_seed(state["seed"])
