"""The kinds of optimizers, and of the objects that wrap one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from ...._engine.capabilities import HasOptimizerState, Refers
from ...._engine.encode import Encoder, Encodes
from ...._engine.kind import Kind, Parts, Unstorable
from ...._engine.placement import FollowsDevices, Placement
from ...._engine.planner import Matches, Planner
from ...._engine.site import Site
from ...._file.node import Node
from ...python.stateful import STATEFUL, Stateful
from ...python.validation import check_attributes, is_list_of
from ...state_dicts import SavedOptimizer, has_own_design, is_optimizer_state
from .. import hooks, torch_private
from . import devices, matching, state, view


class Optimizer(SavedOptimizer, Encodes, Matches, Refers, HasOptimizerState, FollowsDevices):
    trusted_with_package = True
    extra_types = MappingProxyType({"hooks": dict, "scheduled": bool})

    def split(self, obj: Any) -> Parts:
        # The base class's __getstate__ forgets hooks and every attribute of a subclass.
        cls: Any = type(obj)
        inherited = cls.__getstate__ is torch.optim.Optimizer.__getstate__
        items = dict(vars(obj) if inherited else obj.__getstate__())
        extras = hooks.take_tables(items, torch_private.OPTIMIZER_HOOK_TABLES)
        if torch_private.is_step_tracker(items.get("step")):
            del items["step"]
            extras["scheduled"] = True
        return Parts(items, extras)

    def blank(self, cls: Any) -> Any:
        return cls.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        items = {**parts.items, **parts.extras.get("hooks", {})}
        if _is_wrapper(cls, items):
            vars(blank).update(items)
        else:
            items.setdefault("state", defaultdict(dict))  # it may have been excluded
            cls.__setstate__(blank, items)
        if parts.extras.get("scheduled"):
            torch_private.track_steps(blank)
        return blank

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return list(vars(obj).items())

    def put(self, obj: Any, key: Any, value: Any) -> None:
        vars(obj)[key] = value

    def get(self, obj: Any, key: Any) -> Any:
        return vars(obj).get(key)

    def validate(self, cls: Any, parts: Parts) -> None:
        items = parts.items
        check_attributes(cls, items)
        groups = items.get("param_groups", [])
        if not (
            is_list_of(groups, dict)
            and all(is_list_of(group.get("params"), torch.Tensor) for group in groups)
            and isinstance(items.get("state", {}), dict)
            and isinstance(items.get("defaults", {}), dict)
            and hooks.check_tables(parts)
        ):
            raise Unstorable("an optimizer whose groups or state are not as torch keeps them")
        state.check(items.get("state", {}))

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        return view.encode(encoder, self, obj, path)

    def match(self, planner: Planner, site: Site) -> None:
        node = site.entry.node if site.entry else None
        if node is None or is_optimizer_state(node.children or ()):
            is_standard = node is None or not has_own_design(node)
        else:  # only its own code can take a state dict of its own design
            is_standard = type(site.obj).state_dict is torch.optim.Optimizer.state_dict
        if is_standard:
            matching.match(planner, self, site)
        else:
            STATEFUL.match(planner, site)

    def parameter_states(self, obj: Any) -> Mapping[Any, Any]:
        states = vars(obj).get("state")
        return states if isinstance(states, dict) else {}

    def adapt_to_devices(self, obj: Any, path: str, placement: Placement | None) -> None:
        if not _is_wrapper(type(obj), vars(obj)):
            devices.adapt(obj, path)


def _is_wrapper(cls: Any, attributes: dict[Any, Any]) -> bool:
    """Whether it skips the base class's constructor, and so has to be spared its `__setstate__`."""
    base = torch.optim.Optimizer
    return (
        torch_private.OPTIMIZER_MARK not in attributes
        and cls.__getstate__ is base.__getstate__
        and cls.state_dict is not base.state_dict
    )


class Wrapper(Stateful):
    """An object that has an optimizer's groups. It counts as one if it has its state dict too."""

    def builder_for(self, node: Node) -> Kind | None:
        return self if STATEFUL.builder_for(node) else None

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        if encoder.needs_state(self, obj, path) and view.has_usual_state_dict(obj):
            node = view.encode(encoder, self, obj, path)
            node.attrs["type"] = OPTIMIZER.name
            return node
        return super().encode(encoder, obj, path)

    def match(self, planner: Planner, site: Site) -> None:
        node = site.entry.contents.node if site.entry else None
        is_standard = node and is_optimizer_state(node.children or ()) and not has_own_design(node)
        if not (is_standard and view.has_usual_state_dict(site.obj)):
            super().match(planner, site)
        else:
            matching.match(planner, self, site)


OPTIMIZER = Optimizer()
WRAPPER = Wrapper(STATEFUL.name)
