"""Restoring an optimizer: state by parameter, and options by group."""

from __future__ import annotations

from typing import Any, cast

import torch

from ...._engine import registry, trust
from ...._engine.agenda import MatchPhase
from ...._engine.findings import (
    Kept,
    Mismatch,
    Missing,
    Refusal,
    Restored,
    Unexpected,
    describe,
    reordered,
)
from ...._engine.fitting import conversion
from ...._engine.kind import Kind
from ...._engine.leaf import CPU, Leaf
from ...._engine.placement import COUNTERS, Want
from ...._engine.plan import Load, LoadPhase
from ...._engine.planner import Planner
from ...._engine.site import Site
from ...._file import names, paths
from ...._file.descriptions import describe_node
from ...._file.entry import Entry
from ...._file.node import UNOWNED, Node, holds_arrays
from ...._file.overflow import Conversion
from ...python import attributes
from ...python.methods import allow_helpers
from ...python.objects import OBJECT, own_attributes
from ...state_dicts import Models
from .. import layout, torch_private
from . import devices, flat, groups, state
from .loading import DropState, LoadOptimizer
from .members import Pairing, Saved, misfit, saved_members
from .sharing import shares_of_state


def match(planner: Planner, kind: Kind, site: Site) -> None:
    entry: Any = site.entry
    planner.pair(site.obj, site.path, entry)
    for each in (site.obj, *state.inner_optimizers(site.obj)):
        allow_helpers(planner.request.trust, type(each))
    options = (o for group in state.groups_of(site.obj) for o in group.items())
    planner.request.trust.allow_all([value for name, value in options if name != "params"])
    planner.shared(Models).optimized.update(map(id, state.parameters_of(site.obj)))
    planner.later(
        MatchPhase.OPTIMIZERS, _OptimizerMatch(planner, site.obj, entry.contents, site.path).run
    )
    if entry.type == "optimizer":
        _match_attributes(planner, kind, site, entry)


def _match_attributes(planner: Planner, kind: Kind, site: Site, entry: Entry) -> None:
    """A wrapper's helper objects describe the process, unless they hold arrays."""
    saved = {
        n: e for n, e in entry.attributes().items() if n not in torch_private.OPTIMIZER_MACHINERY
    }
    own = {}
    for key, value in own_attributes(site.obj).items():
        found, its_kind = saved.get(names.escape(key)), registry.kind_of(value)
        is_process = kind.name != "optimizer" and its_kind.name == OBJECT.name
        if found and (not is_process or holds_arrays(found.stored)):
            own[key] = value
        elif its_kind.name == "optimizer" and not state.overrides_load(site.obj):
            own[key] = value  # so that the report says that the file lacks it
    beside = next(iter(state.parameters_of(site.obj)), None)
    attributes.match_all(planner, kind, site._replace(beside=beside), own, saved)


class _OptimizerMatch:
    def __init__(self, planner: Planner, optimizer: Any, entry: Entry, path: str) -> None:
        self._planner, self._entry, self._optimizer, self._path = planner, entry, optimizer, path
        self._states: dict[int, Saved] = {}  # by the index of the parameter that gets it

    def run(self) -> None:
        planner, entry, node = self._planner, self._entry, self._entry.node
        if node is not None and flat.is_flat_optimizer(node):
            planner.report(Kept(entry))
            node = flat.nested_optimizer(planner, node, self._optimizer, self._path)
        # torch.distributed.checkpoint drops an empty `state`, as it does every empty dict.
        is_whole = node and (node.get("state") or len(list(node.items())) == 1)
        stored_groups = node.get("param_groups") if node and is_whole else None
        if node is None or stored_groups is None:
            self._reject(describe_node(node), "an optimizer")
            return
        self._stored_groups = stored_groups
        groups_path = paths.join(entry.path, "param_groups")
        self._groups = groups.read_groups(planner, stored_groups, groups_path, self._optimizer)
        planner.report(Kept(Entry(entry.file, stored_groups)))
        if not self._is_same_algorithm(node):
            return
        whole = Entry(entry.file, node, entry.path)
        members = saved_members(whole, self._groups)
        self._refuse_parts([groups_path, *(member.state_path for member in members)])
        self._pairing = Pairing(planner, self._optimizer, members, self._path)
        sources = self._match_groups(groups_path, self._match_states())
        rest = {
            name: found
            for name in node.children or ()
            if name == UNOWNED or (name[0] != "." and name not in ("state", "param_groups"))
            if (found := whole.link(name))
        }
        is_reordered = any(index != number for index, number in self._pairing.pairs.items())
        if is_reordered and any(holds_arrays(each.stored) for each in rest.values()):
            remedy = (
                "pass the parameters to the optimizer in the saved order; to be free to reorder "
                "them later, have the optimizer keep all its tensors in `state`"
            )
            planner.report(reordered(self._path, remedy))
        self._plan(rest, [None if source is None else self._groups[source] for source in sources])

    def _reject(self, saved: str, current: str) -> None:
        self._planner.report(Mismatch(self._path, saved, current, entry=self._entry))

    def _refuse_parts(self, wholes: list[str]) -> None:
        selection = self._planner.request.selection
        for path in wholes if selection else ():
            if selection and selection.reaches(path) and not selection.takes(path):
                option = "exclude" if selection.selects(path) else "select"
                problem = (
                    f"`{option}` names only a part of {path}, which can only be restored whole"
                )
                remedy = f"{option} all of it, or read that part with `load`"
                self._planner.report(Refusal(problem, remedy))
                return

    def _is_same_algorithm(self, node: Node) -> bool:
        saved, current = str(node.attrs.get("class")), trust.full_name(type(self._optimizer))
        if saved == current:
            return True
        if {saved, current} <= trust.DEFAULT.homes.keys():
            self._reject(f"a {saved}", f"a {current}")
        elif option := groups.lacking_option(self._groups, self._optimizer):
            self._reject(f"an optimizer without the option {option!r}", f"a {current}")
        else:
            return True
        return False

    def _match_states(self) -> set[int]:
        """Returns the saved members that `select` leaves out."""
        planner, pairing = self._planner, self._pairing
        pairs = list(map(planner.find, pairing.parameters))
        # Where only some weights are selected, the others are fresh, and so should their state be.
        is_partial = any(pair.entries for pair in pairs) and not planner.request.selects("")
        unselected = {
            number
            for number, member in enumerate(pairing.saved)
            if not planner.request.selects(member.state_path)
            or (
                member.known_by == "path"
                and not planner.request.selects(member.key)
                and (is_partial or planner.request.selects(""))
            )
        }
        for index, (parameter, pair) in enumerate(zip(pairing.parameters, pairs, strict=True)):
            path = paths.join(self._path, f"state/{pairing.label(index)}")
            is_left_out = is_partial or any(map(planner.request.excludes, pair.paths))
            is_left_fresh = is_left_out and not (pair.entries or pair.is_rejected)
            if index not in pairing.pairs:
                if not is_left_fresh:
                    planner.report(Missing(path, self._entry))
                continue
            member = pairing.saved[pairing.pairs[index]]
            if is_left_fresh or not planner.request.selects(member.state_path):
                continue
            if wrong := misfit(member, parameter, self._optimizer, self._weight(parameter)):
                saved, current = describe_node(wrong), describe(parameter)
                planner.report(Mismatch(path, f"for {saved}", f"for {current}"))
            elif not pair.is_rejected:
                self._states[index] = member
                if member.state is not None:
                    source = member.state_path if member.known_by == "path" else path
                    planner.report(Restored(path, source))
        taken = {id(member) for member in self._states.values()}
        accounted = unselected | set(pairing.pairs.values()) | pairing.repeats()
        for number, member in enumerate(pairing.saved):
            # One without state is left to `GroupMatch`, unless another rank may have it.
            if number not in accounted and (member.state or planner.request.is_collective):
                planner.report(Unexpected(member.state_path, member.state))
            elif member.state is None:
                planner.report(Restored(None, member.state_path))
            elif id(member) not in taken:  # it is left out, or its parameter is named
                planner.report(Kept(member.state))
        return unselected

    def _weight(self, parameter: torch.Tensor) -> Node | None:
        """What the parameter is restored from."""
        return next((e.node for e in self._planner.find(parameter).entries), None)

    def _match_groups(self, saved_path: str, unselected: set[int]) -> list[int | None]:
        """For each of the target's groups, the saved one. Empty if options are not restored."""
        planner = self._planner
        match = groups.GroupMatch(
            self._pairing, self._optimizer, len(self._groups), is_part=planner.request.is_collective
        )
        is_selected = planner.request.selects(saved_path)
        sources = match.sources() if is_selected else []
        first = id(state.groups_of(self._optimizer)[0])
        planner.shared(Models).group_sources.setdefault(first, [])[:] = sources
        for number, source in enumerate(sources):
            if source is not None:
                path = paths.join(self._path, f"param_groups/{number}")
                planner.report(Restored(path, f"{saved_path}/{source}"))
                self._check_options(number, source, path)
        is_same = match.report(planner, self._path, unselected, must_agree=is_selected)
        if isinstance(self._optimizer, torch.optim.LBFGS) and not (is_same and self._is_in_order()):
            problem = (
                f"{paths.shown(self._path)} is an LBFGS, whose state is one vector over all its "
                "parameters, so it needs the same parameters, in the same order, as when it was "
                "saved"
            )
            remedy = (
                "pass the parameters to the optimizer in that order, or leave the optimizer out "
                "of the target"
            )
            planner.report(Refusal(problem, remedy))
        return sources

    def _check_options(self, number: int, source: int, path: str) -> None:
        """An option that is a tensor in the target, such as `lr`, keeps its dtype."""
        saved = list(self._stored_groups.items())[source][1]
        for name, own in state.groups_of(self._optimizer)[number].items():
            if isinstance(own, torch.Tensor) and (node := saved.get(names.escape(str(name)))):
                dtype = layout.spec_of(own).dtype
                self._planner.add(Conversion(node, dtype, paths.join(path, str(name))))

    def _is_in_order(self) -> bool:
        pairing = self._pairing
        length = sum(p.numel() * (2 if p.is_complex() else 1) for p in pairing.parameters)
        first = pairing.saved[0].state if pairing.saved else None
        direction = first.stored.get("d") if first else None
        return all(index == number for index, number in pairing.pairs.items()) and (
            direction is None or not direction.is_tensor or direction.shape == (length,)
        )

    def _plan(self, rest: dict[str, Entry], options: list[groups.GroupOptions | None]) -> None:
        planner, optimizer, parameters = self._planner, self._optimizer, self._pairing.parameters
        entries: dict[Any, Entry] = {i: m.state for i, m in self._states.items() if m.state}
        for own in getattr(optimizer, "state", {}).values():
            for value in own.values() if isinstance(own, dict) else ():
                if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
                    planner.request.trust.allow_all(value)
        values = (each for group in state.groups_of(optimizer) for each in group.values())
        filled = {id(each) for each in values if planner.find(each).entries}
        if not state.overrides_load(optimizer):
            drop = DropState(optimizer, set(self._states))
            planner.add(Load(self._path, LoadPhase.FIRST, drop, is_own_code=True))
        is_own_code, wants, frees = not state.has_load_code(optimizer), {}, []
        group_of = [group for group in state.groups_of(optimizer) for _ in group["params"]]
        for index, entry in entries.items():
            wants.update(self._wants(index, entry.stored, group_of[index]))
            frees += [entry] if is_own_code and optimizer.state.get(parameters[index]) else []
        action = LoadOptimizer(optimizer, self._entry.path, set(self._states), options, filled)
        step = Load(self._path, LoadPhase.OPTIMIZERS, action, entries | rest, wants)
        planner.add(step._replace(is_own_code=is_own_code, frees=frees))

    def _follow_dtype(self, index: int, saved: Node, weight: Node, wants: dict[Node, Want]) -> None:
        """Converts state with its parameter, since torch's optimizers cannot mix the two dtypes.

        State that differed from its parameter when it was saved differs on purpose.
        """
        if not state.is_torchs(state.core_of(self._optimizer)):
            return
        parameter = self._pairing.parameters[index]
        dtype, leaf = layout.spec_of(parameter).dtype, cast(Leaf, registry.kind_of(parameter))
        for name, item in saved.items():
            where = paths.join(self._states[index].state_path, name)
            for node in () if name in COUNTERS else paths.datasets(item):  # LBFGS has lists
                is_alike = node.dtype == weight.dtype and (node.shape or not weight.shape)
                if node.is_dense and is_alike:
                    wants[node] = wants[node]._replace(dtype=dtype)
                    self._planner.add(conversion(self._planner, leaf, node, parameter, where))

    def _wants(self, index: int, saved: Node, group: groups.GroupOptions) -> dict[Node, Want]:
        """State goes beside its parameter, and what was laid out like that one still is."""
        member, parameter, path = self._states[index], self._pairing.parameters[index], self._path
        wants = {
            node: Want(beside=parameter, path=path, was_beside=(member.parameter or node).device)
            for node in paths.datasets(saved)
        }
        spec, weight = layout.spec_of(parameter), member.parameter or self._weight(parameter)
        for name, node in saved.items():
            if not node.is_dense:
                continue
            device, dtype, strides, before = None, None, None, wants[node].was_beside
            was_alike = weight is None or weight.attrs.get("strides") == node.attrs.get("strides")
            if spec.shape == node.shape and (was_alike or state.is_torchs(self._optimizer)):
                is_dense = spec.strides and layout.is_dense(spec.shape, spec.strides)
                strides = spec.strides if is_dense else ()
            if name in COUNTERS:
                core, before = state.core_of(self._optimizer), node.device
                device = CPU if devices.counts_on_the_cpu(core, group, before) else None
            if name == "step" and group.get("fused"):
                dtype = "float32"  # the only one that the fused kernels take
            wants[node] = wants[node]._replace(
                device=device, dtype=dtype, strides=strides, was_beside=before
            )
        if weight is not None and weight.dtype != spec.dtype:
            self._follow_dtype(index, saved, weight, wants)
        own = getattr(self._optimizer, "state", {}).get(parameter)
        for node, share in shares_of_state(
            self._planner, saved, weight, parameter, own, path
        ).items():
            wants[node] = wants[node]._replace(share=share)
        return wants
