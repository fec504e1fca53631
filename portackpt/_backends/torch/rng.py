"""torch's random streams: the global ones, and a generator's."""

from __future__ import annotations

from typing import Any

import torch

from ..._errors import warn
from ..reseeding import Reseeding, derived_seed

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


def _with_tensors(devices: dict[str, Any]) -> list[str]:
    """Those on which this process holds tensors. MPS is one device, and needs no telling apart."""
    try:
        return [
            n
            for n, m in devices.items()
            if hasattr(m, "memory_allocated") and m.memory_allocated(n)
        ]
    except RuntimeError:  # an allocator that was plugged in keeps no statistics
        return []


def global_state() -> dict[str, Any]:
    devices = _devices(in_use=True)
    streams = {name: module.get_rng_state(name) for name, module in devices.items()}
    used = {"in_use": _with_tensors(devices)} if devices else {}
    return {"torch": torch.get_rng_state(), "devices": streams, **used}


def set_global_state(state: dict[str, Any], reseeding: Reseeding | None) -> None:
    def for_this_rank(device: str, own: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        def by_seeds() -> bool:
            return _seed_in(device, own) == _seed_in(device, saved)

        # The file tells only whether the CPU's stream was shared, as a device has another name on
        # each rank.
        if reseeding is None or (
            reseeding.is_shared("torch", by_seeds) and (device == "cpu" or by_seeds())
        ):
            return saved
        return torch.Generator(device).manual_seed(reseeding.seed(device)).get_state()

    torch.set_rng_state(for_this_rank("cpu", torch.get_rng_state(), state["torch"].cpu()))
    before = list(state.get("in_use", ()))
    streams = _following_tensors(dict(state["devices"]), before)
    here = _devices(in_use=False) if streams else {}
    for name in streams.keys() & here.keys():
        # Until it has started, a device queues the state, and then applies an earlier seed over it.
        getattr(here[name], "init", lambda: None)()
        own = here[name].get_rng_state(name)
        here[name].set_rng_state(for_this_rank(name, own, streams[name].cpu()), name)
    if absent := [name for name in streams if name not in here and name in (before or streams)]:
        warn(
            f"the RNG state of {', '.join(absent)} was not restored, since there is no such "
            "device here"
        )


def _seed_in(device: str, state: torch.Tensor) -> int:
    return torch.Generator(device).set_state(state).initial_seed()


def _following_tensors(streams: dict[str, Any], before: list[str]) -> dict[str, Any]:
    """The streams by the devices that get them. A run may have moved from one GPU to another."""
    now = _with_tensors(_devices(in_use=True)) if before else []
    if set(now) <= set(before):
        return streams
    kinds = [[str(name).partition(":")[0] for name in each] for each in (before, now)]
    if kinds[0] != kinds[1]:
        # A device that was idle is still at the seed, and would repeat the start of the run.
        new = [name for name in now if name not in before]
        seeded = {name: seeded_state(name, derived_seed(streams, name))["state"] for name in new}
        return streams | seeded
    moved = {new: streams.pop(old) for old, new in zip(before, now, strict=True) if old in streams}
    return streams | moved


def seeded_state(device: str, seed: int) -> dict[str, Any]:
    return generator_state(torch.Generator(device).manual_seed(seed))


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
        f"a generator that was saved on {state['device']} cannot continue its random sequence on "
        f"{generator.device}, so it starts a new sequence, seeded from the saved state"
    )
    generator.manual_seed(derived_seed(state))
