"""Objects that are restored by handing them a state: anything with `load_state_dict`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..._engine import registry, trust
from ..._engine.agenda import MatchPhase
from ..._engine.capabilities import ReadsOtherTypes, Refers
from ..._engine.encode import Encoder, Encodes, Markers
from ..._engine.findings import Kept, Refusal, Restored, mismatch, reordered, warn_of_positions
from ..._engine.kind import Kind, Role, Unstorable, link_names
from ..._engine.plan import Action, Load, LoadPhase
from ..._engine.planner import Matches, Planner
from ..._engine.registry import is_stateful
from ..._engine.site import Site
from ..._engine.walk import walk
from ..._file import paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import KEYS, TENSORS, VALUE, Node, malformed
from ..state_dicts import Models, has_own_design
from . import validation
from .comparison import Comparison
from .objects import Object


class HasState(Matches):
    stateful = True
    phase = LoadPhase.STATEFUL

    def state(self, obj: Any) -> Any:
        return obj.state_dict()

    def load_state(self, obj: Any, state: Any, context: Any) -> None:
        obj.load_state_dict(state)

    def takes(self, obj: Any, node: Node) -> bool:
        """Whether a saved node could be the state of this object."""
        raise NotImplementedError

    def needs_key(self, key: Any) -> bool:
        """Whether it is a mismatch if the file lacks this key of the state."""
        return True

    def check_state(self, obj: Any, state: Any) -> None:
        """Raises Unstorable. Load code may well take a stranger's state as its attributes."""
        if isinstance(state, dict):
            validation.check_attributes(type(obj), state)

    def context(self, planner: Planner, site: Site, current: Any) -> Any:
        """Plain data that `load_state` gets beside the state. `current` is the object's own."""
        return None

    def match(self, planner: Planner, site: Site) -> None:
        entry: Any = site.entry
        if entry.node is None or not self.takes(site.obj, entry.node):
            saved = f"a {entry.class_name}" if entry.class_name else describe_node(entry.node)
            planner.report(mismatch(site, saved, f"a {trust.full_name(type(site.obj))}"))
        elif entry.is_rearranged:
            where = paths.shown(site.path)
            problem = (
                f"`rename` changes paths inside {where}, whose state dict can only be loaded whole"
            )
            remedy = (
                "put that object's model and its other parts in the target, in place of the object"
            )
            planner.report(Refusal(problem, remedy))
        else:
            planner.pair(site.obj, site.path, entry)
            planner.report(Restored(site.path, entry.path))
            planner.later(MatchPhase.LAST, self._plan, planner, site, entry)

    def _plan(self, planner: Planner, site: Site, entry: Entry) -> None:
        saved = entry.contents
        if saved is entry and is_stateful(entry.node):  # its items are the state
            links = (entry.stored.children or {}).items()
            items = {
                name: node for name, node in links if name[0] != "." or name in (KEYS, TENSORS)
            }
            saved = Entry(entry.file, Node({}, items), entry.path, None, entry.selection)
        current = self.state(site.obj)
        comparison = Comparison(planner, site, self.needs_key, checks_shapes=not self.opaque)
        edited = comparison.edited(
            saved, current, site.path, needs_keys=not (self.opaque and is_stateful(entry.node))
        )
        if not comparison.fits or (comparison.lacks_keys and self.name != "stateful"):
            planner.report(Kept(entry, site.path))
            return
        for path in comparison.by_position:
            _check_positions(planner, site, path, is_reordered=comparison.is_reordered)
        kept = {}
        if isinstance(current, Mapping):
            stored = {name for name, _ in edited.items()}
            kept = {
                k: current[k]
                for name, k in zip(link_names(self, list(current)), current, strict=True)
                if name not in stored and name[:2] != "@="
            }
        context = self.context(planner, site, current)
        action = _LoadState(self, site.obj, entry.path, kept, context)
        state = {VALUE: Entry(entry.file, edited, entry.path, saved.record)}
        phase = LoadPhase.TRAINERS if comparison.has_optimizer else self.phase
        planner.add(
            Load(site.path, phase, action, state, comparison.wants, max(self.role, Role.EXACT))
        )


@dataclasses.dataclass(eq=False)
class _LoadState(Action):
    kind: HasState
    obj: Any
    saved_path: str
    kept: dict[Any, Any]  # the object's own, for keys that the file lacks
    context: Any

    def check(self, values: dict[Any, Any]) -> None:
        try:
            self.kind.check_state(self.obj, values[VALUE])
        except Unstorable as why:
            raise malformed(self.saved_path, f"it is the state of {why}") from why

    def run(self, values: dict[Any, Any]) -> None:
        if isinstance(state := values[VALUE], dict):
            state.update(self.kept)
        self.kind.load_state(self.obj, state, self.context)


def _check_positions(planner: Planner, site: Site, path: str, *, is_reordered: bool) -> None:
    """For an optimizer that is saved only inside the state dict of the object that holds it."""
    held = [visit for visit in walk(site.obj) if visit.kind.name in ("optimizer", "tensor")]
    optimizers = [visit.obj for visit in held if visit.kind.name == "optimizer"]
    if optimizers and all(planner.find(each).is_claimed for each in optimizers):
        return  # each is in the target too, and has the last word
    remedy = "save the optimizer itself beside its model, in place of the object that holds it"
    if is_reordered or any(id(visit.obj) in planner.shared(Models).moved for visit in held):
        planner.report(
            reordered(
                path,
                "declare the parameters in the saved order; to be free to reorder them later, "
                f"{remedy}",
            )
        )
    else:
        warn_of_positions(
            planner.request.file.name, path, f"{remedy}, so that the parameters are matched by path"
        )


class Stateful(HasState, Object, Encodes, Refers, ReadsOtherTypes):
    """Anything with `state_dict` and `load_state_dict`. It is rebuilt like any other object."""

    def __init__(self, name: str, role: Role = Role.FREE) -> None:
        self.name, self.role = name, role

    def narrow(self, obj: Any) -> Kind:
        """One that has an optimizer's groups may be a wrapper around one."""
        try:
            is_wrapper = self is STATEFUL and bool(obj.param_groups[0]["params"])
        except Exception:  # it may have no such attribute, or anything under that name
            return self
        return (registry.named("optimizer_wrapper") or self) if is_wrapper else self

    def is_transparent(self, obj: Any) -> bool:
        return False

    def builder_for(self, node: Node) -> Kind | None:
        """A pickle does not say whether an object's class has a state dict."""
        is_own = node.type == "object" or (self is STATEFUL and node.type == "optimizer")
        return self if is_own else None

    def takes(self, obj: Any, node: Node) -> bool:
        if node.type == "optimizer":
            return has_own_design(node)
        return node.type != "module" and (node.children is not None or self.name == "stateful")

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        shows_state, state = encoder.needs_state(self, obj, path), None
        try:
            state = self.state(obj) if shows_state else None
        except Exception as error:
            if not encoder.is_hidden:
                why = f"an object whose state_dict() fails ({error})"
                raise Unstorable(why, "fix that method") from error
            shows_state = False
        with encoder.group(self, obj, path) as node, encoder.allowing(Markers.FUNCTIONS):
            encoder.add_parts_later(node, self, obj, path)
            if shows_state:
                encoder.add_state(node, state, path)
        return node


STATEFUL = Stateful("stateful")
# The last two read what was saved. The classes that they name have kinds of their own.
KINDS: list[Kind] = [STATEFUL, Stateful("scheduler", Role.EXACT), Stateful("scaler", Role.EXACT)]
