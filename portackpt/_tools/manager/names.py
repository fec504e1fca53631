"""The names of a run's files."""

from __future__ import annotations

import re
from typing import NamedTuple

NOTE = ".damaged"  # after a step's name
ENDINGS = (".h5", ".hdf5", ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
_DIGITS = 9
_STEP = re.compile(r"step-x*([0-9]+)(?:\.h5)?")
_ASIDE = re.compile(r"aside-([1-9][0-9]*)\.(.+)")
_INCOMING = re.compile(r"incoming-([1-9][0-9]*)(?:-from-([0-9]+))?\.(.+)")


def of_step(step: int) -> str:
    """An x for each digit past the padding keeps the names in order, as letters follow digits."""
    digits = f"{step:0{_DIGITS}}"
    return f"step-{'x' * (len(digits) - _DIGITS)}{digits}.h5"


def step_of(name: str) -> int | None:
    """A directory that was named by hand may lack the ending."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match and of_step(int(match[1])) in (name, f"{name}.h5") else None


def aside(number: int, step: int) -> str:
    """A step that was set aside the `number`th time that a run in this folder went back."""
    return f"aside-{number}.{of_step(step)}"


def of_aside(name: str) -> tuple[int, int] | None:
    """The number and the step in such a name."""
    match = _ASIDE.fullmatch(name)
    step = step_of(match[2]) if match else None
    return (int(match[1]), step) if match and step is not None else None


class Incoming(NamedTuple):
    """The first step of a new attempt, until those from `first` on have made way."""

    number: int
    step: int
    first: int

    @property
    def name(self) -> str:
        reach = f"-from-{self.first}" if self.first < self.step else ""
        return f"incoming-{self.number}{reach}.{of_step(self.step)}"


def of_incoming(name: str) -> Incoming | None:
    match = _INCOMING.fullmatch(name)
    if not match or (step := step_of(match[3])) is None:
        return None
    found = Incoming(int(match[1]), step, int(match[2] or step))
    return found if found.name == name else None
