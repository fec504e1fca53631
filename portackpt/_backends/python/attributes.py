"""What a module, an optimizer or an array keeps in attributes, beside its state dict.

Arrays and stateful objects there are restored, and `policy` decides about plain numbers, strings
and flags. The final check names what is left.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..._engine import registry
from ..._engine.agenda import MatchPhase
from ..._engine.coverage import is_stateful, is_unit
from ..._engine.findings import NOTHING, TAKE_SHAPE, describe
from ..._engine.kind import Kind
from ..._engine.leaf import Leaf
from ..._engine.match import Matcher
from ..._engine.plan import LoadPhase
from ..._engine.site import Site, Slot
from ..._engine.walk import admit_all, holds_only_data, holds_state, walk
from ..._file import atoms, names, paths
from ..._file.descriptions import describe_node
from ..._file.entry import Entry
from ..._file.node import OBJECT, WITHHELD, holds_arrays
from . import context, policy, settings, taking
from .class_code import Attribute
from .methods import allow_helpers
from .objects import Object, own_attributes
from .policy import Verdict

_BY_ITSELF = "put it in the tree beside the module when you save and restore"
_TAKE_IT = "pass attributes=True to restore it too"
_CHOOSE = "pass attributes=True to take the file's, attributes=False to keep the target's"
_AS_ARRAY = "keep it as a plain array, or say how to store its class with portackpt.register"


def match_all(
    matcher: Matcher, kind: Kind, owner: Site, values: dict[str, Any], saved: dict[str, Entry]
) -> None:
    """`values` has the owner's attributes by their keys, and `saved` the file's by their names."""
    matcher.coverage.attributes += saved.values()
    allow_helpers(matcher.trust, type(owner.obj))
    above = owner.entry or owner.above
    outer = owner.held_as if isinstance(owner.held_as, Attribute) else None

    def site_for(key: str, value: Any, entry: Entry | None) -> Site:
        path, slot = paths.join(owner.path, names.escape(key)), Slot(kind, key, owner.obj)
        matcher.plan.attributes.append(slot)
        held_as = Attribute(owner.obj, key, outer)
        return Site(value, path, slot, entry, above, False, _match, owner.beside, held_as=held_as)

    for key, value in values.items():
        entry = saved.get(names.escape(key))
        if type(value) not in atoms.ENCODERS or not (entry and settings.is_saved(entry, value)):
            matcher.agenda.add(MatchPhase.ATTRIBUTES, matcher.match, site_for(key, value, entry))
    for name, entry in saved.items() if not matcher.keeps_attributes else ():
        key = names.unescape(name)
        if key not in values and key.isidentifier() and key[:2] != "__":
            matcher.agenda.add(
                MatchPhase.ATTRIBUTES, _match_late, matcher, site_for(key, None, entry)
            )


def _attribute(site: Site) -> Attribute:
    return site.held_as  # type: ignore[return-value]


def _match_late(matcher: Matcher, site: Site) -> None:
    """The target lacks the attribute. Its methods may create it when they first need it."""
    attribute, entry = _attribute(site), site.entry
    if entry is None or hasattr(attribute.holder, attribute.name):
        return
    if matcher.findings.excludes(site.path) or WITHHELD in entry.stored.attrs:
        return
    if holds_arrays(entry.stored):
        if matcher.takes_attributes or attribute.is_late:
            _match_array(matcher, site, functools.partial(taking.create, matcher, site))
    elif (saved := settings.read(matcher, entry)) is not settings.OTHER:
        verdict = policy.decide(matcher, attribute, saved, None) if attribute.is_late else None
        # A flag may say that something was done to the process, such as that a hook is installed.
        if verdict is Verdict.TAKE or (verdict is Verdict.ASK and type(saved) is not bool):
            taking.take(matcher, site)
        elif type(saved) in (bool, int, float) and attribute.name[0] != "_":
            matcher.findings.differs(site.path, saved, NOTHING)


def _match(matcher: Matcher, kind: Kind, site: Site) -> None:
    entry, obj = site.entry, site.obj
    if entry is None or entry.type == "unsupported":
        if entry and hasattr(type(obj), "__array__") and not isinstance(kind, Leaf):
            matcher.findings.lost(site.path, "not stored", describe(obj), _AS_ARRAY)
        elif site.above.is_selected:
            matcher.agenda.add(MatchPhase.LAST, _report_absent, matcher, site)
    elif isinstance(kind, Leaf) and (entry.is_array or entry.type == "numpy_scalar"):
        _match_array(matcher, site, functools.partial(kind.match, matcher, site))
    elif id(obj) in matcher.done or id(obj) in matcher.kept:
        pass  # it is restored at another path
    elif kind.is_borrowed(site) and not matcher.takes_attributes:
        matcher.agenda.add(MatchPhase.LAST, _leave_borrowed, matcher, kind, site)
    elif kind.stateful:
        if is_stateful(entry.node) and (kind.opaque or _shows_state(entry)):
            kind.match(matcher, site._replace(as_attribute=None, is_given=True))
        elif kind.name == "stateful" and not holds_arrays(entry.stored) and _has_no_state(obj):
            matcher.coverage.excuse(entry)
        else:
            matcher.coverage.leave(site, _BY_ITSELF)
    elif settings.is_vacant(obj) and entry.is_whole and holds_arrays(entry.stored):
        _match_array(matcher, site, functools.partial(taking.create, matcher, site))
    elif isinstance(kind, Leaf) or settings.is_setting(obj):
        _match_setting(matcher, kind, site, entry)
    elif kind.name == entry.type == "enum":
        for _, saved, own in list(context.differences(entry, obj, ""))[:1]:
            _follow_policy(matcher, kind, site, saved, own)
    elif kind.opaque or is_unit(entry):
        _match_value(matcher, site, entry)
    elif kind.is_container and _has_other_keys(kind, site, entry):
        _match_value(matcher, site, entry, or_else=kind)
    elif isinstance(kind, Object) and kind.has_other_state(obj, entry):
        kind.match(matcher, site)
    elif kind.mutable and not kind.is_container:  # a helper object
        own = {key: value for key, value in kind.children(obj) if isinstance(key, str)}
        match_all(matcher, kind, site, own, dict(entry.links()))
    else:
        matcher.enter(kind, site)


def _match_array(matcher: Matcher, site: Site, restore: Callable[[], None]) -> None:
    """It waits for its holder's settings: the file's array would not go with a changed one."""

    def match() -> None:
        entry: Any = site.entry
        name = policy.changed_setting(matcher, _attribute(site))
        is_new, is_member = settings.is_vacant(site.obj), id(site.obj) in matcher.arrays.paths
        is_derived = (
            name and not (is_member or _attribute(site).is_updated) and holds_only_data(site.obj)
        )
        kind = registry.kind_of(site.obj)
        is_trained = isinstance(kind, Leaf) and kind.is_trained(site.obj) and not is_member
        if is_trained and not _is_of_a_module(site) and not kind.is_parameter(matcher, site):  # type: ignore[attr-defined]
            _leave_borrowed(matcher, kind, site)
        elif not is_derived or (not is_new and matcher.arrays.has_values(entry, site.obj)):
            restore()
        else:
            matcher.coverage.excuse(entry)
            refuse_derived(matcher, site.path, str(name))

    matcher.agenda.add(MatchPhase.HELD_ARRAYS, match)


def refuse_derived(matcher: Matcher, path: str, setting: str) -> None:
    saved, own = f"computed from the saved {setting}", f"from another {setting}"
    if matcher.keeps_attributes:
        matcher.findings.differs(path, saved, own)
    else:
        remedy = f"pass attributes=True to take the file's {setting} too"
        matcher.findings.lost(path, saved, own, remedy)


def _is_of_a_module(site: Site) -> bool:
    """Or else an optimizer holds it, perhaps through helper objects."""
    attribute = _attribute(site)
    while attribute.outer and not registry.kind_of(attribute.holder).stateful:
        attribute = attribute.outer
    kind = registry.kind_of(attribute.holder)
    return kind.name == "module" or not kind.stateful


def _leave_borrowed(matcher: Matcher, kind: Kind, site: Site) -> None:
    """Data may change from run to run, and what an optimizer refers to is none of its state."""
    entry = site.entry
    if entry is None or id(site.obj) in matcher.done:
        return
    if kind.name == "module" and _is_of_a_module(site):
        matcher.arrays.leave_alone(site, _TAKE_IT)
        return
    matcher.coverage.excuse(entry)
    if holds_arrays(entry.stored):
        matcher.findings.differs(site.path, describe_node(entry.node), "its own")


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
    own = kind.names([key for key, _ in kind.children(site.obj)])
    return set(own) != {name for name, _ in entry.links()}


def _match_setting(matcher: Matcher, kind: Kind, site: Site, entry: Entry) -> None:
    saved, is_array = settings.read(matcher, entry), isinstance(kind, Leaf)
    if saved is settings.OTHER:
        has_settings = kind.is_container and not (is_unit(entry) or holds_arrays(entry.stored))
        _match_value(matcher, site, entry, kind if has_settings else None)
    elif is_array or settings.differ(saved, site.obj):
        _follow_policy(matcher, kind, site, saved, describe(site.obj) if is_array else site.obj)


def _follow_policy(matcher: Matcher, kind: Kind, site: Site, saved: Any, own: Any) -> None:
    verdict, entry = policy.decide(matcher, _attribute(site), saved, site.obj), site.entry
    if verdict is Verdict.TAKE and entry and entry.is_whole and holds_only_data(site.obj):
        taking.take(matcher, site)
    elif verdict is Verdict.TAKE and kind.is_container:  # for the part that is selected
        matcher.enter(kind, site)
    elif verdict is Verdict.ASK:
        matcher.findings.lost(site.path, saved, own, _CHOOSE)
    else:
        matcher.findings.differs(site.path, saved, own)


def _match_value(matcher: Matcher, site: Site, entry: Entry, or_else: Kind | None = None) -> None:
    """The file has something of another form. It takes the place of the target's if it is state."""
    attribute, has_arrays = _attribute(site), holds_arrays(entry.stored)
    was_none = entry.type == "none" and holds_state(site.obj)
    is_state = policy.is_state(matcher, attribute, has_arrays=has_arrays or was_none)
    is_data = entry.is_whole and holds_only_data(site.obj) and (has_arrays or is_state)
    admit_all(matcher.trust, site.obj if is_data else None)
    can_take = is_data and taking.can_create(matcher, entry)
    if can_take and (is_state or matcher.takes_attributes):
        taking.take(matcher, site)
    elif is_data and is_state:
        matcher.coverage.excuse(entry)
        own = f"another {type(site.obj).__name__}"
        matcher.findings.lost(
            site.path, describe_node(entry.node), own, taking.remedy_for(matcher, entry)
        )
    elif or_else:
        matcher.enter(or_else, site)
    else:
        matcher.coverage.leave(site, TAKE_SHAPE if can_take else "")


def _report_absent(matcher: Matcher, site: Site) -> None:
    """The target has it and the file has not. If the run made it since the save, it is stale."""
    attribute, stale = _attribute(site), []
    held = walk(site.obj, site.path, lambda each: registry.kind_of(each).is_container)
    for path, obj, kind, _ in held:
        is_state = isinstance(kind, Leaf) or (kind.stateful and kind.name != "module")
        if is_state and id(obj) not in matcher.done and id(obj) not in matcher.arrays.paths:
            stale.append((path, describe(obj)))
    # A state dict has no attributes, so it cannot say that one did not exist yet.
    has_attributes = site.above.type == "object" or site.above.link(OBJECT) is not None
    is_lacking = site.entry is None and not matcher.keeps_attributes
    is_newer = is_lacking and has_attributes and not site.is_item and attribute.is_late
    if (
        is_newer
        and attribute.name in own_attributes(attribute.holder)
        and (stale or attribute.is_updated)
    ):
        forget = functools.partial(object.__delattr__, attribute.holder, attribute.name)
        matcher.load(LoadPhase.FIRST, {}, lambda _: forget(), is_own_code=True)
        return
    for path, own in stale:
        if site.is_item and is_lacking:
            matcher.findings.lost(path, NOTHING, own, TAKE_SHAPE)
        else:
            matcher.findings.differs(path, NOTHING, own)
