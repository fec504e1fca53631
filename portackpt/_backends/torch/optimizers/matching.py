"""Restoring an optimizer: state by parameter, and options by group."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...._engine import registry, trust
from ...._engine.agenda import MatchPhase
from ...._engine.decode import Decoder
from ...._engine.findings import describe
from ...._engine.kind import Kind
from ...._engine.match import Matcher
from ...._engine.placement import COUNTERS
from ...._engine.plan import LoadPhase
from ...._engine.site import Site
from ...._engine.walk import admit_all
from ...._file import names, paths
from ...._file.descriptions import describe_node
from ...._file.entry import Entry
from ...._file.node import UNOWNED, Node, holds_arrays
from ...python import attributes
from ...python.methods import allow_helpers
from ...python.objects import OBJECT, own_attributes
from .. import layout, torch_private
from . import devices, flat, groups, state
from .loading import OptimizerLoading
from .members import Pairing, Saved, misfit, saved_members


def match(matcher: Matcher, kind: Kind, site: Site) -> None:
    entry: Any = site.entry
    if entry.type in ("optimizer", "stateful") and entry.node:
        matcher.objects[entry.node] = site.obj
    for each in (site.obj, *state.inner_optimizers(site.obj)):
        allow_helpers(matcher.trust, type(each))
    options = (o for group in state.groups_of(site.obj) for o in group.items())
    admit_all(matcher.trust, [value for name, value in options if name != "params"])
    matcher.notes.setdefault("optimized", set()).update(map(id, state.parameters_of(site.obj)))
    matcher.agenda.add(
        MatchPhase.OPTIMIZERS, _OptimizerMatch(matcher, site.obj, entry.contents, site.path).run
    )
    if entry.type == "optimizer":
        _match_attributes(matcher, kind, site, entry)


def _match_attributes(matcher: Matcher, kind: Kind, site: Site, entry: Entry) -> None:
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
    attributes.match_all(matcher, kind, site._replace(beside=beside), own, saved)


class _OptimizerMatch:
    def __init__(self, matcher: Matcher, optimizer: Any, entry: Entry, path: str) -> None:
        self._matcher, self._entry, self._optimizer, self._path = matcher, entry, optimizer, path
        self._states: dict[int, Saved] = {}  # by the index of the parameter that gets it

    def run(self) -> None:
        matcher, entry, node = self._matcher, self._entry, self._entry.node
        if node is not None and flat.is_flat_optimizer(node):
            matcher.coverage.excuse(entry)
            node = flat.nested_optimizer(matcher, node, self._optimizer, self._path)
        # torch.distributed.checkpoint drops an empty `state`, as it does every empty dict.
        is_whole = node and (node.get("state") or len(list(node.items())) == 1)
        stored_groups = node.get("param_groups") if node and is_whole else None
        if node is None or stored_groups is None:
            self._reject(describe_node(node), "an optimizer")
            return
        groups_path = paths.join(entry.path, "param_groups")
        self._groups = groups.read_groups(matcher, stored_groups, groups_path, self._optimizer)
        matcher.coverage.excuse(Entry(entry.file, stored_groups))
        if not self._is_same_algorithm(node):
            return
        whole = Entry(entry.file, node, entry.path)
        members = saved_members(whole, self._groups)
        self._refuse_parts([groups_path, *(member.state_path for member in members)])
        self._pairing = Pairing(matcher, self._optimizer, members, self._path)
        sources = self._match_groups(groups_path, self._match_states())
        rest = {
            name: found
            for name in node.children or ()
            if name == UNOWNED or (name[0] != "." and name not in ("state", "param_groups"))
            if (found := whole.link(name))
        }
        is_reordered = any(index != number for index, number in self._pairing.pairs.items())
        if is_reordered and any(holds_arrays(each.stored) for each in rest.values()):
            remedy = "pass them in the saved order, and then keep all its tensors in `state`"
            matcher.findings.reordered(self._path, remedy)
        self._plan(rest, [None if source is None else self._groups[source] for source in sources])

    def _reject(self, saved: str, current: str) -> None:
        self._matcher.coverage.excuse(self._entry)
        self._matcher.findings.mismatched(self._path, saved, current)

    def _refuse_parts(self, wholes: list[str]) -> None:
        selection = self._matcher.selection
        for path in wholes if selection else ():
            if selection and selection.reaches(path) and not selection.takes(path):
                option = "exclude" if selection.selects(path) else "select"
                self._matcher.findings.refuse(
                    f"`{option}` takes a part of {path}, which can only be restored whole; "
                    f"{option} all of it, or read that part with `load`"
                )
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
        matcher, pairing = self._matcher, self._pairing
        restored = [id(parameter) in matcher.arrays.sources for parameter in pairing.parameters]
        # Where only some weights are selected, the others are fresh, and so should their state be.
        is_partial = any(restored) and not matcher.selects("")
        unselected = {
            number
            for number, member in enumerate(pairing.saved)
            if not matcher.selects(member.state_path)
            or (
                member.known_by == "path"
                and not matcher.selects(member.key)
                and (is_partial or matcher.selects(""))
            )
        }
        for index, parameter in enumerate(pairing.parameters):
            path = paths.join(self._path, f"state/{pairing.label(index)}")
            is_failed = id(parameter) in matcher.arrays.rejected
            own_paths = matcher.arrays.paths.get(id(parameter), ())
            is_left_out = is_partial or any(map(matcher.findings.excludes, own_paths))
            is_left_fresh = is_left_out and not restored[index] and not is_failed
            if index not in pairing.pairs:
                if not is_left_fresh:
                    matcher.findings.missing(path, self._entry)
                continue
            member = pairing.saved[pairing.pairs[index]]
            if is_left_fresh or not matcher.selects(member.state_path):
                continue
            if wrong := misfit(member, parameter, self._optimizer, self._weight(parameter)):
                saved, current = describe_node(wrong), describe(parameter)
                matcher.findings.mismatched(path, f"for {saved}", f"for {current}")
            elif not is_failed:
                self._states[index] = member
                if member.state is not None:
                    matcher.findings.restored(
                        path, member.state_path if member.known_by == "path" else path
                    )
        taken = {id(member) for member in self._states.values()}
        for member in pairing.saved:  # each of the others is named, or its parameter is
            matcher.coverage.excuse(None if id(member) in taken else member.state)
        accounted = unselected | set(pairing.pairs.values())
        matcher.findings.report.unexpected += [
            member.state_path
            for number, member in enumerate(pairing.saved)
            if number not in accounted and member.state is not None
        ]
        return unselected

    def _weight(self, parameter: torch.Tensor) -> Node | None:
        """What the parameter is restored from."""
        return next((e.node for e in self._matcher.arrays.sources.get(id(parameter), ())), None)

    def _match_groups(self, saved_path: str, unselected: set[int]) -> list[int | None]:
        """For each of the target's groups, the saved one. Empty if options are not restored."""
        matcher = self._matcher
        match = groups.GroupMatch(self._pairing, self._optimizer, len(self._groups))
        is_selected = matcher.selects(saved_path)
        sources = match.sources() if is_selected else []
        matcher.notes["group sources", id(state.groups_of(self._optimizer)[0])] = sources
        for number, source in enumerate(sources):
            if source is not None:
                path = paths.join(self._path, f"param_groups/{number}")
                matcher.findings.restored(path, f"{saved_path}/{source}")
        is_same = match.report(matcher, self._path, unselected, must_agree=is_selected)
        if isinstance(self._optimizer, torch.optim.LBFGS) and not (is_same and self._is_in_order()):
            matcher.findings.refuse(
                f"{paths.shown(self._path)} is an LBFGS, whose state is one vector over all its "
                "parameters, so they must be the same and in the same order as when it was saved; "
                "pass them to it in that order, or leave it out of the target"
            )
        return sources

    def _is_in_order(self) -> bool:
        pairing = self._pairing
        length = sum(p.numel() * (2 if p.is_complex() else 1) for p in pairing.parameters)
        first = pairing.saved[0].state if pairing.saved else None
        direction = first.stored.get("d") if first else None
        return all(index == number for index, number in pairing.pairs.items()) and (
            direction is None or not direction.is_tensor or direction.shape == (length,)
        )

    def _plan(self, rest: dict[str, Entry], options: list[groups.GroupOptions | None]) -> None:
        matcher, optimizer, parameters = self._matcher, self._optimizer, self._pairing.parameters
        entries: dict[Any, Entry] = {i: m.state for i, m in self._states.items() if m.state}
        for own in getattr(optimizer, "state", {}).values():
            for value in own.values() if isinstance(own, dict) else ():
                if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
                    admit_all(matcher.trust, value)
        is_own_code = not state.has_load_code(optimizer)
        filled = {id(each) for group in state.groups_of(optimizer) for each in group.values()}
        loading = OptimizerLoading(
            optimizer, set(self._states), options, filled & matcher.arrays.sources.keys()
        )
        if not state.overrides_load(optimizer):
            matcher.load(LoadPhase.FIRST, {}, loading.drop_state, is_own_code=True)
        check = functools.partial(loading.check, self._entry.path)
        decoder = matcher.load(
            LoadPhase.OPTIMIZERS, entries | rest, loading.run, check, is_own_code=is_own_code
        )
        group_of = [group for group in state.groups_of(optimizer) for _ in group["params"]]
        for index, entry in entries.items():
            self._place(
                decoder, self._states[index], entry.stored, parameters[index], group_of[index]
            )
            if is_own_code and optimizer.state.get(parameters[index]):
                matcher.plan.successors.update(paths.datasets(entry.stored))

    def _place(
        self,
        decoder: Decoder,
        member: Saved,
        saved: Node,
        parameter: torch.Tensor,
        group: groups.GroupOptions,
    ) -> None:
        """State goes beside its parameter, and what was laid out like that one still is."""
        overrides, placement = decoder.arrays.overrides, self._matcher.placement
        device, spec = (
            self._matcher.arrays.device_of(parameter, self._path),
            layout.spec_of(parameter),
        )
        for node in paths.datasets(saved):
            move = (member.parameter or node).device, device
            overrides[node]["device"] = placement.for_state(node.device, move, is_counter=False)
        weight = member.parameter or self._weight(parameter)
        for name, node in saved.items():
            if not node.is_dense:
                continue
            was_alike = weight is None or weight.attrs.get("strides") == node.attrs.get("strides")
            if spec.shape == node.shape and (was_alike or state.is_torchs(self._optimizer)):
                is_dense = layout.is_dense(spec.shape, spec.strides)
                overrides[node]["strides"] = spec.strides if is_dense else None
            if name in COUNTERS:
                core = state.core_of(self._optimizer)
                overrides[node]["device"] = devices.counter_device(core, group, device, node.device)
            if name == "step" and group.get("fused"):
                overrides[node]["dtype"] = "float32"  # the only one that the fused kernels take
