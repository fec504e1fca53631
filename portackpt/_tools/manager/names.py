"""The names of a run's files."""

from __future__ import annotations

import re

NOTE = ".damaged"  # after a step's name
ENDINGS = (".h5", ".hdf5", ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
_DIGITS = 9
_STEP = re.compile(r"step-x*([0-9]+)\.h5")
_NUMBERED = re.compile(r"(aside|incoming)-([1-9][0-9]*)\.(.+)")


def of_step(step: int) -> str:
    """An x for each digit past the padding keeps the names in order, as letters follow digits."""
    digits = f"{step:0{_DIGITS}}"
    return f"step-{'x' * (len(digits) - _DIGITS)}{digits}.h5"


def step_of(name: str) -> int | None:
    match = _STEP.fullmatch(name)
    return int(match[1]) if match and of_step(int(match[1])) == name else None


def aside(number: int, step: int) -> str:
    """A step that was set aside the `number`th time that a run in this folder went back."""
    return f"aside-{number}.{of_step(step)}"


def incoming(number: int, step: int) -> str:
    """The step that it went back to, until the others have made way."""
    return f"incoming-{number}.{of_step(step)}"


def numbered(name: str) -> tuple[int, int] | None:
    """The number and the step in a name of either kind."""
    match = _NUMBERED.fullmatch(name)
    step = step_of(match[3]) if match else None
    return (int(match[2]), step) if match and step is not None else None
