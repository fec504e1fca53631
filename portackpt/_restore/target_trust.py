"""What a restore may rebuild: what the caller trusts, and what the target held in its place."""

from __future__ import annotations

from typing import Any

from .._tree.trust import Trust, Trusted, full_name
from .._tree.walk import walk


class TargetTrust(Trust):
    instead = "leave that entry out of the target"

    def __init__(self, trusted: Trusted) -> None:
        super().__init__(trusted)
        self._classes: set[type] = set()
        self._held = Trust(())

    def admit_classes_in(self, replaced: Any) -> None:
        """As with a trusted package: only as things to rebuild, and none of torch's own."""
        found = {visit.kind.class_of(visit.obj) for visit in walk(replaced) if visit.kind}
        new = {c for c in found - self._classes if c and not full_name(c).startswith("torch.")}
        if new:
            self._classes |= new
            self._held = Trust(self._classes)

    def find(self, name: str, *, as_value: bool) -> Any:
        found = super().find(name, as_value=as_value)
        return self._held.find(name, as_value=False) if found is None and not as_value else found
