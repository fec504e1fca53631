"""What becomes of a plain value that a module or an optimizer holds, if the file has another.

The class's own code tells. State is taken, and a setting stays. For anything else either choice
could be wrong, so the caller has to make it.
"""

from __future__ import annotations

import enum
from typing import Any

from ..._engine import registry
from ..._engine.match import Matcher
from ..._engine.walk import walk
from . import settings
from .class_code import Attribute
from .objects import own_attributes

# These say how this process runs a model, whoever sets them.
_OF_THE_PROCESS = frozenset({"training", "gradient_checkpointing", "grad_checkpointing"})


class Verdict(enum.Enum):
    TAKE = enum.auto()
    KEEP = enum.auto()
    ASK = enum.auto()


def decide(matcher: Matcher, attribute: Attribute, saved: Any, own: Any) -> Verdict:
    if matcher.takes_attributes:
        return Verdict.TAKE
    if attribute.name in _OF_THE_PROCESS:
        return Verdict.KEEP
    is_string = {type(saved), type(own)} <= {str, type(None)}
    verdict = Verdict.KEEP if is_string or matcher.keeps_attributes else _by_code(attribute, saved)
    if verdict is Verdict.ASK and settings.is_text(saved) and settings.is_text(own):
        verdict = Verdict.KEEP
    # A flag that `train` sets, such as that an adapter is merged, holds only in the saved mode.
    is_in_other_mode = id(attribute.holder) in matcher.notes.get("in another mode", ())
    if verdict is Verdict.TAKE and is_in_other_mode and attribute.writers & {"train", "eval"}:
        return Verdict.ASK
    if verdict is Verdict.KEEP and _is_setting(attribute):
        matcher.notes.setdefault("settings", {}).setdefault(id(attribute.holder), []).append(
            attribute.name
        )
    return verdict


def _by_code(attribute: Attribute, saved: Any) -> Verdict:
    if attribute.is_updated:
        return Verdict.TAKE
    kind, holder = registry.kind_of(attribute.holder), attribute.holder
    companions = attribute.companions()
    if caches := companions & kind.caches(holder):  # it goes with them, as a length with its table
        is_taken = any(is_state(attribute.beside(name)) for name in caches)
        return Verdict.TAKE if is_taken else Verdict.KEEP
    if attribute.is_loaded or _is_setting(attribute):
        return Verdict.KEEP
    values = (value for name, value in kind.children(holder) if name in companions)
    if any(
        visit.kind.is_matched or visit.kind.name == "ndarray" for v in values for visit in walk(v)
    ):
        return Verdict.TAKE  # it describes arrays that are restored
    return Verdict.TAKE if attribute.is_compared and type(saved) is not bool else Verdict.ASK


def is_state(buffer: Attribute) -> bool:
    """For a buffer that is not persistent: whether it accumulates, or goes with a counter."""
    own = own_attributes(buffer.holder)
    counters = (name for name in buffer.companions() if type(own.get(name)) in (int, float))
    return buffer.is_updated or any(buffer.beside(name).is_updated for name in counters)


def _is_setting(attribute: Attribute) -> bool:
    """So is all that a config holds and does not change by itself."""
    outer, is_helper = attribute.outer, not registry.kind_of(attribute.holder).stateful
    return attribute.is_setting or bool(
        outer and is_helper and not attribute.writers and _is_setting(outer)
    )


def changed_setting(matcher: Matcher, array: Attribute) -> str | None:
    """The name of a setting that stays the target's, and from which this array may be computed."""
    changed = matcher.notes.get("settings")
    if not changed or array.is_updated:
        return None
    configs = [
        name
        for name, value in own_attributes(array.holder).items()
        if id(value) in changed and not registry.kind_of(value).stateful
    ]
    return next(filter(array.may_follow_from, (*changed.get(id(array.holder), ()), *configs)), None)
