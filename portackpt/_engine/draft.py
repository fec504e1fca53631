"""A plan while it is being made, and which object of the target goes with which saved one."""

from __future__ import annotations

from typing import Any

from .._file import paths
from .._file.node import Node
from .._file.overflow import Conversion
from .leaf import CPU
from .options import Existing
from .placement import Placement, Want
from .plan import Fill, Load, Plan, Replace, Wants
from .planner import Pair
from .registry import kind_of
from .slot import Slot

UNKNOWN = Pair(None)


class Draft:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.fills: list[Fill] = []
        self.replacements: list[Replace] = []
        self.loads: list[Load] = []
        self.conversions: list[Conversion] = []
        self.attributes: list[Slot] = []
        self.successors: set[Node] = set()
        self.wants: dict[Node, Want] = {}
        self.meta_devices: dict[int, str] = {}  # by the array's id
        self.pairs: dict[int, Pair] = {}  # by the id of the target's object
        # The target's own for saved objects, for arrays, and for arrays that others may refer to.
        self.objects: dict[Node, Any] = {}
        self.arrays: dict[Node, Any] = {}
        self.parameters: dict[Node, Any] = {}
        self.given: dict[Node, Any] = {}

    def pair_of(self, obj: Any) -> Pair:
        """It is made on first use."""
        if (pair := self.pairs.get(id(obj))) is None:
            pair = self.pairs[id(obj)] = Pair(obj)
        return pair

    def want(self, wants: Wants) -> None:
        """For the values that the target will hold. `Want.updated` joins two for one node."""
        for node, new in wants.items():
            old = self.wants.get(node)
            self.wants[node] = new if old is None else old.updated(new)

    def add_load(self, step: Load) -> None:
        if step.is_own_code:
            self.want(step.wants)
        self.loads.append(step._replace(wants={} if step.is_own_code else dict(step.wants)))
        for entry in step.frees:
            self.successors.update(paths.datasets(entry.stored))

    def device_of(self, array: Any, path: str) -> str:
        """Where an array of the target will be once that has been moved."""
        leaf: Any = kind_of(array)
        every_path = self.pairs.get(id(array), UNKNOWN).paths or [path]
        return str(
            self.meta_devices.get(id(array))
            or self.placement.by_path(every_path)
            or leaf.device(array)
        )

    def _placed(self, wants: Wants) -> dict[Node, Want]:
        """Only now does each array have all its paths. The result holds none of the old arrays."""
        placed, latest, device = dict(wants), Want(), CPU
        for node, want in wants.items():
            if want.beside is not None:
                if want.beside is not latest.beside or want.path != latest.path:
                    latest, device = want, self.device_of(want.beside, want.path)
                placed[node] = self.placement.for_want(want, node.device, device)
        return placed

    def finished(self, reused: dict[Node, Any]) -> Plan:
        wants = self._placed(self.wants)
        loads = (step._replace(wants=self._placed(step.wants)) for step in self.loads)
        return Plan(
            tuple(self.fills),
            tuple(self.replacements),
            tuple(loads),
            tuple(self.conversions),
            tuple(self.attributes),
            Existing(self.objects, self.arrays, self.parameters),
            wants,
            {n: a for n, a in reused.items() if wants.get(n, Want()).device in (None, CPU)},
            self.given,
            frozenset(self.successors),
            self.meta_devices,
        )
