"""Optimizers, schedulers, generators and the like that a module holds as plain attributes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .._errors import warn
from .._format import names, paths
from .._format.node import OBJECT, Node
from .._tree import modules, registry
from .._tree.attributes import held_stateful
from .findings import NOTHING, describe
from .plan import Plan
from .source import Branch


class Held(NamedTuple):
    obj: Any
    path: str
    saved: Branch | None
    is_hidden: bool  # the file has it, but only among the parts that `load` rebuilds from


def is_stateful(node: Node | None) -> bool:
    kind = registry.BY_NAME.get(node.type) if node else None
    return kind is not None and kind.stateful and kind is not modules.MODULE


def held_by(module: nn.Module, branch: Branch, path: str) -> Iterator[Held]:
    for key, value in modules.plain_attributes(module).items():
        for below, obj in held_stateful(value):
            name = names.escape(key)
            attribute = branch.child(name)
            if attribute is not None and not attribute.is_plain:
                break  # it is in the module's state dict, so the module loads it
            here = paths.join(name, below).rstrip("/")
            saved = branch.at(here)
            if saved is not None and is_stateful(saved.node):
                yield Held(obj, paths.join(path, here), saved, False)
            elif branch.is_whole:
                hidden = branch.node.at(f"{OBJECT}/{here}") if branch.node else None
                yield Held(obj, paths.join(path, here), None, is_stateful(hidden))


def report_unrestored(plan: Plan, held: Held) -> None:
    plan.findings.differs(held.path, NOTHING, describe(held.obj))
    if held.is_hidden:
        warn(
            f"{plan.file.name}: {held.path} is not restored, since what refers back to its module, "
            "as a trainer does, or has no working state_dict(), is stored only for `load`; put it "
            "in the tree beside the module when you save and restore, or save with it in `exclude`"
        )
