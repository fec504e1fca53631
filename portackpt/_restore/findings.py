"""What matching finds: the report, and the one error that lists every mismatch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._errors import MismatchError, warn
from .._format import dtypes, paths
from .._format.node import Node
from .report import Difference, RestoreReport
from .source import Branch

NOTHING = "nothing"
_HINTS = 30  # finding near names is slow, so only the first few missing ones get one
_EMPTY_IT = "empty it first to take the saved items"
_NAMES = {"none": "None", "stateful": "an object with a state dict", "ndarray": "a NumPy array"}


def with_article(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeio' else 'a'} {noun}"


def describe_node(node: Node | None) -> str:
    if node is None or not node.is_tensor:
        kind = node.type if node else "dict"
        return _NAMES.get(kind) or with_article(kind.replace("_", " "))
    if node.type == "uninitialized":
        return "uninitialised"
    prefix = "" if node.is_dense else f"{node.type} "
    return prefix + dtypes.describe(node.attrs.get("dtype", node.dtype), node.tensor_shape)


def describe(obj: Any) -> str:
    if not isinstance(obj, torch.Tensor):
        return "None" if obj is None else with_article(type(obj).__name__)
    if nn.parameter.is_lazy(obj):
        return "uninitialised"
    prefix = "" if obj.layout == torch.strided else "sparse "
    return prefix + dtypes.describe(obj.dtype, tuple(obj.shape))


def warn_of_positions(file: str, path: str) -> None:
    warn(
        f"{file}: the state of {paths.shown(path)} is matched by position, so the parameters must "
        "be in the order in which they were saved; save the optimizer itself beside its model to "
        "have them matched by path"
    )


def warn_of_state_dict(file: str, path: str) -> None:
    warn(
        f"{file}: {paths.shown(path)} is the state dict of an optimizer, a scheduler or a scaler, "
        "and filling it does not restore that object; put the object itself in the target, or "
        "call its load_state_dict afterwards"
    )


class Findings:
    def __init__(self, file: str, strict: bool) -> None:
        self._file, self.strict = file, strict
        self.report = RestoreReport()
        self._refusals: list[str] = []  # errors even with strict=False
        self._misfits: list[str] = []

    def restored(self, path: str, saved_path: str) -> None:
        self.report.restored.append(path)
        if saved_path != path and paths.canonical(saved_path) != paths.canonical(path):
            self.report.renamed[saved_path] = path

    def missing(self, path: str, above: Branch) -> None:
        """`above` is the nearest place that the file has. Outside `select` nothing is missing."""
        if above.is_whole:
            self.report.missing.append(path)

    def mismatched(self, path: str, saved: str, current: str) -> None:
        self.report.mismatched.append(path)
        self.misfit(f"{paths.shown(path)} is {saved} in the file but {current} in the target")

    def differs(self, path: str, saved: object, current: object) -> None:
        self.report.differences.append(Difference(path, saved, current))

    def misfit(self, message: str) -> None:
        """An error unless strict=False."""
        self._misfits.append(message)

    def refuse(self, message: str) -> None:
        self._refusals.append(message)

    def other_length(self, path: str, saved: int, current: int) -> None:
        found = f"{paths.shown(path)} has {saved} items in the file but {current} in the target"
        self.misfit(f"{found}; {_EMPTY_IT}")
        if not self.strict:
            warn(f"{self._file}: {found}, and keeps its length; {_EMPTY_IT}")

    @contextlib.contextmanager
    def among_items(self, path: str) -> Iterator[None]:
        """Adds the remedy to the last of what the block finds wrong with the items of a list."""
        before = [(lines, len(lines)) for lines in (self._refusals, self._misfits)]
        yield
        for lines, count in before:
            if lines[count:] and not lines[-1].endswith(_EMPTY_IT):
                lines[-1] += f"; {paths.shown(path)} is filled item by item, so {_EMPTY_IT}"

    def is_blank(self) -> bool:
        return not (self.report.restored or self._refusals or self._misfits)

    def raise_if_unfit(self) -> None:
        report = self.report
        lines = list(self._refusals)
        if self.strict or not report.restored:
            lines += self._misfits
            for count, path in enumerate(report.missing):
                hint = paths.near(path, report.unexpected) if count < _HINTS else ""
                lines.append(f"{paths.shown(path)} is missing from the file{hint}")
            lines += [f"{path} is in the file but not in the target" for path in report.unexpected]
        if not lines:
            return
        if len(lines) == 1:
            remedy = "; pass strict=False to skip it"
            if not report.restored:
                remedy = "; check the file, or build the target as it was when it was saved"
            has_remedy = self._refusals or lines[0].endswith(_EMPTY_IT)
            raise MismatchError(lines[0] + ("" if has_remedy else remedy))
        remedy = "; use `rename` for what has moved, and `select` or strict=False to skip the rest"
        if all(line.endswith(_EMPTY_IT) for line in lines):
            remedy = ""
        listed = "".join(f"\n  {line}" for line in lines)
        raise MismatchError(f"{len(lines)} mismatches, so nothing was restored{remedy}:{listed}")
