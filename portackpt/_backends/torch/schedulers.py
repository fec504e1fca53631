"""Learning-rate schedulers and gradient scalers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import lr_scheduler

from ..._engine import registry, trust
from ..._engine.findings import Refusal
from ..._engine.kind import Parts, Role, Unstorable
from ..._engine.planner import Planner
from ..._engine.site import Site
from ..._file import paths
from ..._file.node import Node
from ..._report import Difference
from ..python.stateful import STATEFUL, Stateful
from ..state_dicts import Models

CLASSES = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
_WITH_SCHEDULES = (lr_scheduler.LambdaLR, lr_scheduler.MultiplicativeLR, lr_scheduler.CyclicLR)
# The lists in a scheduler's state that have one entry for each parameter group.
_RATES = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "lr_lambdas")
_PER_GROUP = (*_RATES, "base_momentums", "max_momentums")


class Scheduler(Stateful):
    trusted_with_package = True

    def validate(self, cls: Any, parts: Parts) -> None:
        super().validate(cls, parts)
        if isinstance(parts.state, dict):
            _check_schedules(cls, parts.state)

    def takes(self, obj: Any, node: Node) -> bool:
        classes = {str(node.attrs.get("class")), trust.full_name(type(obj))}
        if node.type == self.name and classes <= trust.DEFAULT.homes.keys():
            return len(classes) == 1
        return super().takes(obj, node)

    def needs_key(self, key: Any) -> bool:
        """Schedulers gain bookkeeping from one version of torch to the next."""
        is_new = str(key).startswith("_") or key in ("verbose", "default_min_lr")
        return not is_new or key == "_schedulers"

    def check_state(self, obj: Any, state: Any) -> None:
        """A scheduler hands parts of its state on to others."""
        if not isinstance(state, dict):
            if trust.DEFAULT.name_of(type(obj)):
                raise Unstorable("a scheduler, but is not a dict")
            return
        super().check_state(obj, state)
        _check_schedules(type(obj), state)
        own, nested = getattr(obj, "_schedulers", ()), state.get("_schedulers", ())
        if isinstance(own, dict) and isinstance(nested, dict):
            own, nested = list(own.values()), [nested.get(key, {}) for key in own]
        if not isinstance(nested, (list, tuple)):
            raise Unstorable("a scheduler whose parts are not a list")
        for part, its_state in zip(own, nested, strict=False):
            kind = registry.kind_of(part)
            (kind if isinstance(kind, Stateful) else STATEFUL).check_state(part, its_state)

    def context(self, planner: Planner, site: Site, current: Any) -> Any:
        if not isinstance(current, Mapping):
            return None
        groups = getattr(getattr(site.obj, "optimizer", None), "param_groups", None)
        sources = planner.shared(Models).group_sources.get(id(groups[0])) if groups else None
        count = _check_group_count(planner, site, current)
        return current, sources or list(range(count))

    def load_state(self, obj: Any, state: Any, context: Any) -> None:
        if context:
            _regroup(state, *context)
        obj.load_state_dict(state)


def _check_group_count(planner: Planner, site: Site, current: Any) -> int:
    """Returns the number of the scheduler's groups if the file has another, or else 0."""
    for name in _PER_GROUP:
        stored, own = site.entry.stored.get(name) if site.entry else None, current.get(name)
        if stored is None or stored.type != "list" or not isinstance(own, list):
            continue
        count = stored.shape[0] if stored.is_leaf else len(list(stored.items()))
        if count == len(own):
            return 0
        where, saved = paths.join(site.path, name), f"for {count} parameter groups"
        planner.report(Difference(where, saved, f"for {len(own)}"))
        if planner.request.selects(""):
            problem = f"{where} is {saved} in the file but for {len(own)} in the target"
            planner.report(Refusal(problem, only_if_strict=True))
        return len(own)
    return 0


def _regroup(saved: Any, current: Any, sources: list[int | None]) -> None:
    """Make a scheduler's per-group lists follow the groups that they were saved for."""
    if not isinstance(saved, dict) or not isinstance(current, dict):
        return
    for name in _PER_GROUP:
        theirs, own = saved.get(name, ()), current.get(name, ())
        are_lists = isinstance(theirs, list) and isinstance(own, list) and theirs is not own
        if are_lists and len(own) == len(sources):
            saved[name] = [
                own[index] if source is None or source >= len(theirs) else theirs[source]
                for index, source in enumerate(sources)
            ]
    for nested in zip(saved.get("_schedulers", ()), current.get("_schedulers", ()), strict=False):
        _regroup(*nested, sources)


def _check_schedules(cls: type, state: Mapping[Any, Any]) -> None:
    """Each is a function, or its attributes. Torch would take any pairs, and hash their keys."""
    if not issubclass(cls, _WITH_SCHEDULES):
        return
    schedules = state.get("lr_lambdas", [])
    if not isinstance(schedules, (list, tuple)) or not all(
        each is None or isinstance(each, dict) or callable(each)
        for each in (*schedules, state.get("_scale_fn_custom"))
    ):
        raise Unstorable("a scheduler whose schedules are not functions")


class Scaler(Stateful):
    def validate(self, cls: Any, parts: Parts) -> None:
        if not isinstance(parts.state, dict):
            raise Unstorable("a scaler whose state is not a dict")
        super().validate(cls, parts)


SCHEDULER, SCALER = Scheduler("scheduler", Role.EXACT), Scaler("scaler", Role.EXACT)
