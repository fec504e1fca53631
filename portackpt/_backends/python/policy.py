"""What becomes of a plain value that a module or an optimizer holds, if the file has another.

The class's own code tells. State is taken, and a setting stays. For anything else either choice
could be wrong, so the caller has to make it.
"""

from __future__ import annotations

import enum
import re
from typing import Any

from ..._engine import registry
from ..._engine.leaf import Leaf
from ..._engine.planner import Planner
from ..._engine.walk import walk
from ..state_dicts import SavedModule
from . import settings
from .class_code import Attribute
from .objects import Object, own_attributes

# These are settings whoever assigns them: how this process runs a model, and Lightning's record of
# the constructor's arguments.
_SETTINGS = frozenset(
    {"training", "gradient_checkpointing", "grad_checkpointing", "_hparams", "_hparams_initial"}
)

# And so are these where something else attaches them, as timm's and Accelerate's functions do.
_OPTIONS = re.compile(r"(args|cfg|config|hparams|device_map)$")
_OF_THE_MOMENT = ("time", "perf_counter", "monotonic", "now", "getpid")
_RANDOM = ("rand", "randn", "randint", "randperm", "random", "normal", "uniform", "default_rng")


class Notes:
    """What one restore has found out about the holders of attributes, by their ids."""

    def __init__(self) -> None:
        self.in_other_mode: set[int] = set()  # modules whose `training` is not the saved one
        self.changed_settings: dict[int, list[str]] = {}


class Verdict(enum.Enum):
    TAKE = enum.auto()
    KEEP = enum.auto()
    ASK = enum.auto()


def decide(planner: Planner, attribute: Attribute, saved: Any, own: Any) -> Verdict:
    if planner.request.takes_attributes:
        return Verdict.TAKE
    if attribute.name in _SETTINGS:
        return Verdict.KEEP
    if planner.request.keeps_attributes or _is_in_config(attribute):
        verdict = Verdict.KEEP
    elif {type(saved), type(own)} <= {str, type(None)}:  # a string may name code, so is never taken
        verdict = Verdict.ASK if attribute.is_switched else Verdict.KEEP
    elif (verdict := _by_code(attribute, saved, own)) is Verdict.ASK:
        is_attached = _OPTIONS.search(attribute.name) and not attribute.writers
        if is_attached or (settings.is_text(saved) and settings.is_text(own)):
            verdict = Verdict.KEEP
    # A flag that `train` sets, such as that an adapter is merged, holds only in the saved mode.
    is_in_other_mode = id(attribute.holder) in planner.shared(Notes).in_other_mode
    if verdict is Verdict.TAKE and is_in_other_mode and attribute.writers & {"train", "eval"}:
        return Verdict.ASK
    if verdict is Verdict.KEEP and _is_setting(attribute):
        changed = planner.shared(Notes).changed_settings
        changed.setdefault(id(attribute.holder), []).append(attribute.name)
    return verdict


def _by_code(attribute: Attribute, saved: Any, own: Any) -> Verdict:
    if attribute.is_updated:
        # A dict of options may have a few items that are state, or none.
        is_mixed = isinstance(own, dict) and attribute.is_only_overwritten and attribute.is_setting
        return Verdict.ASK if is_mixed else Verdict.TAKE
    holder, companions = attribute.holder, attribute.companions()
    kind = registry.kind_of(holder)
    if isinstance(kind, SavedModule) and (caches := companions & kind.caches(holder)):
        # It goes with them, as a length does with its table.
        is_taken = any(attribute.beside(name).is_updated for name in caches)
        return Verdict.TAKE if is_taken else Verdict.KEEP
    made_of = attribute.inputs() | ({attribute.name} if attribute.is_assigned else set())
    if attribute.is_record or attribute.is_switched or _has_arrays(holder, made_of):
        return Verdict.TAKE
    if _is_setting(attribute):
        return Verdict.ASK if attribute.is_scheduled else Verdict.KEEP
    if attribute.is_loaded or attribute.mentions(*_OF_THE_MOMENT):
        return Verdict.KEEP
    if _has_arrays(holder, companions):  # it describes what is restored
        return Verdict.TAKE
    return Verdict.TAKE if attribute.is_compared and type(saved) is not bool else Verdict.ASK


def is_state(planner: Planner, attribute: Attribute, *, has_arrays: bool) -> bool:
    """For what is no plain value, on one side at least."""
    if planner.request.keeps_attributes or attribute.name in _SETTINGS or _is_in_config(attribute):
        return False
    return attribute.is_updated or (has_arrays and attribute.is_assigned)


def _has_arrays(holder: Any, names: set[str]) -> bool:
    values = [value for name, value in registry.kind_of(holder).children(holder) if name in names]
    return any(isinstance(visit.kind, Leaf) for visit in walk(values))


def _is_in_config(attribute: Attribute) -> bool:
    return isinstance(kind := registry.kind_of(attribute.holder), Object) and kind.is_config


def _is_setting(attribute: Attribute) -> bool:
    """So is all that a config holds and does not change by itself."""
    outer, is_helper = attribute.outer, not registry.kind_of(attribute.holder).stateful
    return attribute.is_setting or bool(
        outer and is_helper and not attribute.writers and _is_setting(outer)
    )


def changed_setting(planner: Planner, array: Attribute, *, surely: bool = False) -> str | None:
    """The name of a setting that stays the target's, and from which this array is computed.

    Unless `surely`, it is enough that the code leaves that open.
    """
    changed = planner.shared(Notes).changed_settings
    if not changed or array.mentions(*_RANDOM):
        return None
    follows = array.follows_from if surely or array.writers else array.may_follow_from
    found = list(filter(follows, changed.get(id(array.holder), ())))
    for name, value in own_attributes(array.holder).items():
        fields = () if registry.kind_of(value).stateful else changed.get(id(value), ())
        is_open = bool(fields) and not (surely or array.writers) and array.may_follow_from(name)
        found += (field for field in fields if is_open or array.mentions(field))
    if array.outer and not (surely or array.writers) and array.is_setting:  # the parent's
        found += filter(array.outer.follows_from, changed.get(id(array.outer.holder), ()))
    return found[0] if found else None
