"""What a module, an optimizer or an array keeps in attributes, beside its state dict.

Arrays and stateful objects there are restored, and `policy` decides about plain numbers, strings
and flags. The final check names what is left.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..._engine import registry
from ..._engine.agenda import MatchPhase
from ..._engine.findings import NOTHING, TAKE_SHAPE, Kept, Lost, MaybeLost, describe
from ..._engine.fitting import has_values, left_alone
from ..._engine.kind import Kind, link_names
from ..._engine.leaf import Leaf, is_trained
from ..._engine.plan import Action, Attributes, Load, LoadPhase
from ..._engine.planner import Matches, Planner, PlansFills, match_by_kind
from ..._engine.registry import is_stateful, is_unit
from ..._engine.site import Site
from ..._engine.slot import Slot
from ..._engine.walk import holds_only_data, holds_state, walk
from ..._file import atoms, names, paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import OBJECT, WITHHELD, holds_arrays
from ..._report import Difference
from . import context, policy, settings, taking
from .class_code import Attribute
from .methods import allow_helpers
from .objects import MayBeBorrowed, Object, own_attributes
from .policy import Verdict

_BY_ITSELF = (
    "give it a key of its own, next to the module, in what you pass to `save` and `restore`"
)
_TAKE_IT = "pass attributes=True to restore it too"
_CHOOSE = "pass attributes=True to take the file's value, attributes=False to keep the target's"
_AS_ARRAY = "keep it as a plain array, or say how to store its class with portackpt.register"


def match_all(
    planner: Planner, kind: Kind, owner: Site, values: dict[str, Any], saved: dict[str, Entry]
) -> None:
    """`values` has the owner's attributes by their keys, and `saved` the file's by their names."""
    allow_helpers(planner.request.trust, type(owner.obj))
    above, slots = owner.entry or owner.above, list[Slot]()
    outer = owner.held_as if isinstance(owner.held_as, Attribute) else None

    def site_for(key: str, value: Any, entry: Entry | None) -> Site:
        path, slot = paths.join(owner.path, names.escape(key)), Slot(kind, key, owner.obj)
        slots.append(slot)
        held_as = Attribute(owner.obj, key, outer)
        return Site(value, path, slot, entry, above, False, _match, owner.beside, held_as=held_as)

    for key, value in values.items():
        entry = saved.get(names.escape(key))
        if type(value) not in atoms.ENCODERS or not (entry and settings.is_saved(entry, value)):
            planner.later(MatchPhase.ATTRIBUTES, planner.match, site_for(key, value, entry))
    for name, entry in saved.items() if not planner.request.keeps_attributes else ():
        key = names.unescape(name)
        if key not in values and key.isidentifier() and key[:2] != "__":
            planner.later(MatchPhase.ATTRIBUTES, _match_late, planner, site_for(key, None, entry))
    planner.add(Attributes(slots, list(saved.values())))


def _attribute(site: Site) -> Attribute:
    return site.held_as  # type: ignore[return-value]


def _match_late(planner: Planner, site: Site) -> None:
    """The target lacks the attribute. Its methods may create it when they first need it."""
    attribute, entry = _attribute(site), site.entry
    if entry is None or hasattr(attribute.holder, attribute.name):
        return
    if planner.request.excludes(site.path) or WITHHELD in entry.stored.attrs:
        return
    if holds_arrays(entry.stored):
        if planner.request.takes_attributes or attribute.is_late:
            _match_array(planner, site, functools.partial(taking.create, planner, site))
    elif (saved := settings.read(planner, entry)) is not settings.OTHER:
        verdict = policy.decide(planner, attribute, saved, None) if attribute.is_late else None
        # A flag may say that something was done to the process, such as that a hook is installed.
        if verdict is Verdict.TAKE or (verdict is Verdict.ASK and type(saved) is not bool):
            taking.take(planner, site)
        elif type(saved) in (bool, int, float) and attribute.name[0] != "_":
            planner.report(Difference(site.path, saved, NOTHING))


def _match(planner: Planner, kind: Kind, site: Site) -> None:
    entry, obj = site.entry, site.obj
    if entry is None or entry.type == "unsupported":
        if entry and hasattr(type(obj), "__array__") and not isinstance(kind, Leaf):
            planner.report(Lost(site.path, "not stored", describe(obj), _AS_ARRAY))
        elif site.above.is_selected:
            planner.later(MatchPhase.LAST, _report_absent, planner, site)
    elif isinstance(kind, Leaf) and (entry.is_array or entry.type == "numpy_scalar"):
        _match_array(planner, site, functools.partial(match_by_kind, planner, kind, site))
    elif planner.find(obj).is_claimed:
        pass  # it is restored at another path
    elif _is_borrowed(kind, site) and not planner.request.takes_attributes:
        planner.later(MatchPhase.LAST, _leave_borrowed, planner, kind, site)
    elif kind.stateful:
        if is_stateful(entry.node) and (kind.opaque or _shows_state(entry)):
            planner.match(site._replace(as_attribute=None, is_given=True))
        elif kind.name == "stateful" and not holds_arrays(entry.stored) and _has_no_state(obj):
            planner.report(Kept(entry))
        else:
            planner.report(MaybeLost(site, _BY_ITSELF))
    elif settings.is_vacant(obj) and entry.is_whole and holds_arrays(entry.stored):
        _match_array(planner, site, functools.partial(taking.create, planner, site))
    elif kind.is_container and not isinstance(kind, Matches) and holds_only_data(obj):
        _match_whole(planner, site, entry)
    elif isinstance(kind, Leaf) or settings.is_setting(obj):
        _match_setting(planner, kind, site, entry)
    elif kind.name == entry.type == "enum":
        for _, saved, own in list(context.differences(entry, obj, ""))[:1]:
            _follow_policy(planner, kind, site, saved, own)
    elif kind.opaque or is_unit(entry):
        _match_value(planner, site, entry)
    elif kind.is_container and _has_other_keys(kind, site, entry):
        _match_value(planner, site, entry, or_else=kind)
    elif isinstance(kind, Object) and kind.has_other_state(obj, entry):
        kind.match(planner, site)
    elif kind.mutable and not kind.is_container:  # a helper object
        own = {key: value for key, value in kind.children(obj) if isinstance(key, str)}
        match_all(planner, kind, site, own, dict(entry.links()))
    else:
        planner.enter(kind, site)


def _is_borrowed(kind: Kind, site: Site) -> bool:
    return isinstance(kind, MayBeBorrowed) and kind.is_borrowed(site)


def _match_array(planner: Planner, site: Site, restore: Callable[[], None]) -> None:
    """It waits for its holder's settings: the file's array would not go with a changed one."""

    def match() -> None:
        entry: Any = site.entry
        name = policy.changed_setting(planner, _attribute(site))
        is_new, is_member = settings.is_vacant(site.obj), bool(planner.find(site.obj).paths)
        is_state = is_member or not name or _attribute(site).is_updated
        is_derived = not is_state and holds_only_data(site.obj)
        kind = registry.kind_of(site.obj)
        is_doubtful = is_trained(kind, site.obj) and not (is_member or _is_of_a_module(site))
        if is_doubtful and isinstance(kind, PlansFills) and not kind.is_parameter(planner, site):
            _leave_borrowed(planner, kind, site)
        elif not is_derived or (not is_new and has_values(planner, entry, site.obj)):
            restore()
        else:
            planner.report(Kept(entry))
            refuse_derived(planner, site.path, str(name))

    planner.later(MatchPhase.HELD_ARRAYS, match)


def refuse_derived(planner: Planner, path: str, setting: str) -> None:
    saved, own = f"computed from the saved {setting}", f"from a different {setting}"
    if planner.request.keeps_attributes:
        planner.report(Difference(path, saved, own))
    else:
        remedy = f"pass attributes=True to take the file's {setting} too"
        planner.report(Lost(path, saved, own, remedy))


def _is_of_a_module(site: Site) -> bool:
    """Or else an optimizer holds it, perhaps through helper objects."""
    attribute = _attribute(site)
    while attribute.outer and not registry.kind_of(attribute.holder).stateful:
        attribute = attribute.outer
    kind = registry.kind_of(attribute.holder)
    return kind.name == "module" or not kind.stateful


def _leave_borrowed(planner: Planner, kind: Kind, site: Site) -> None:
    """Data may change from run to run, and what an optimizer refers to is none of its state."""
    entry = site.entry
    if entry is None or planner.find(site.obj).is_claimed:
        return
    if kind.name == "module" and _is_of_a_module(site):
        planner.report(left_alone(planner, site, _TAKE_IT))
        return
    planner.report(Kept(entry))
    if holds_arrays(entry.stored):
        planner.report(Difference(site.path, describe_node(entry.node), "its own"))


def _shows_state(entry: Entry) -> bool:
    """Or else the file has only the parts that `load` rebuilds it from."""
    node = entry.stored
    return entry.is_attribute or any(node.items()) or "version" in node.attrs


def _has_no_state(obj: Any) -> bool:
    try:
        return len(obj.state_dict()) == 0
    except Exception:  # then nobody can tell
        return False


def _has_other_keys(kind: Kind, site: Site, entry: Entry) -> bool:
    own = link_names(kind, [key for key, _ in kind.children(site.obj)])
    return set(own) != {name for name, _ in entry.links()}


def _match_whole(planner: Planner, site: Site, entry: Entry) -> None:
    """A library's container of data. Nothing tells which of its methods change it."""
    if holds_arrays(entry.stored) or planner.request.takes_attributes:
        _match_array(planner, site, functools.partial(taking.take, planner, site))
    elif not context.is_saved(entry, site.obj):
        found = site.path, "one " + entry.type, "another"
        planner.report(
            Difference(*found) if planner.request.keeps_attributes else Lost(*found, _CHOOSE)
        )


def _match_setting(planner: Planner, kind: Kind, site: Site, entry: Entry) -> None:
    saved, is_array = settings.read(planner, entry), isinstance(kind, Leaf)
    if saved is settings.OTHER:
        has_settings = kind.is_container and not (is_unit(entry) or holds_arrays(entry.stored))
        _match_value(planner, site, entry, kind if has_settings else None)
    elif is_array or settings.differ(saved, site.obj):
        _follow_policy(planner, kind, site, saved, describe(site.obj) if is_array else site.obj)


def _follow_policy(planner: Planner, kind: Kind, site: Site, saved: Any, own: Any) -> None:
    verdict, entry = policy.decide(planner, _attribute(site), saved, site.obj), site.entry
    if verdict is Verdict.TAKE and entry and entry.is_whole and holds_only_data(site.obj):
        taking.take(planner, site)
    elif verdict is Verdict.TAKE and kind.is_container:  # for the part that is selected
        planner.enter(kind, site)
    elif verdict is Verdict.ASK:
        planner.report(Lost(site.path, saved, own, _CHOOSE))
    else:
        planner.report(Difference(site.path, saved, own))


def _match_value(planner: Planner, site: Site, entry: Entry, or_else: Kind | None = None) -> None:
    """The file has something of another form. It takes the place of the target's if it is state."""
    attribute, has_arrays = _attribute(site), holds_arrays(entry.stored)
    was_none = entry.type == "none" and holds_state(site.obj)
    is_state = policy.is_state(planner, attribute, has_arrays=has_arrays or was_none)
    is_data = entry.is_whole and holds_only_data(site.obj) and (has_arrays or is_state)
    planner.request.trust.allow_all(site.obj if is_data else None)
    can_take = is_data and taking.can_create(planner, entry)
    if can_take and (is_state or planner.request.takes_attributes):
        taking.take(planner, site)
    elif is_data and is_state:
        own, remedy = f"another {type(site.obj).__name__}", taking.remedy_for(planner, entry)
        planner.report(Lost(site.path, describe_node(entry.node), own, remedy, entry))
    elif or_else:
        planner.enter(or_else, site)
    else:
        planner.report(MaybeLost(site, TAKE_SHAPE if can_take else ""))


@dataclasses.dataclass(eq=False)
class _Forget(Action):
    holder: Any
    name: str

    def run(self, values: dict[Any, Any]) -> None:
        object.__delattr__(self.holder, self.name)


def _report_absent(planner: Planner, site: Site) -> None:
    """The target has it and the file has not. If the run made it since the save, it is stale."""
    attribute, stale = _attribute(site), []
    held = walk(site.obj, site.path, lambda each: registry.kind_of(each).is_container)
    for path, obj, kind, _ in held:
        is_state = isinstance(kind, Leaf) or (kind.stateful and kind.name != "module")
        if is_state and not (planner.find(obj).is_claimed or planner.find(obj).paths):
            stale.append((path, describe(obj)))
    # A state dict has no attributes, so it cannot say that one did not exist yet.
    has_attributes = site.above.type == "object" or site.above.link(OBJECT) is not None
    is_lacking = site.entry is None and not planner.request.keeps_attributes
    is_newer = is_lacking and has_attributes and not site.is_item and attribute.is_late
    is_own = is_newer and attribute.name in own_attributes(attribute.holder)
    if is_own and (stale or attribute.is_updated):
        forget = _Forget(attribute.holder, attribute.name)
        planner.add(Load(site.path, LoadPhase.FIRST, forget, is_own_code=True))
        return
    for path, own in stale:
        if site.is_item and is_lacking:
            planner.report(Lost(path, NOTHING, own, TAKE_SHAPE))
        else:
            planner.report(Difference(path, NOTHING, own))
