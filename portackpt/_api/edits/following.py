"""Does to an optimizer's state what an edit does to its parameters, or says why it cannot."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._engine.placement import COUNTERS
from ..._file import paths
from ..._file.derived.values import Given
from ..._file.node import POSITION, Node, datasets_under
from ..._file.strides import Shape
from .change import Change
from .optimizers import Member, SavedOptimizer
from .target import Target

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # they start at zero in other libraries too
_FROM_ZERO = (
    *_MOMENTS,
    "exp_inf",
    "momentum_buffer",
    "square_avg",
    "grad_avg",
    "acc_delta",
    "ax",
    "prev",
)
_FROM_OPTION = {"sum": "initial_accumulator_value", "step_size": "lr"}  # Adagrad's and Rprop's


class Stuck(NamedTuple):
    """State that cannot follow. It stays in the view as it was, and must not be used."""

    optimizer: str
    path: str  # what to leave out
    problem: str


class Following:
    """`new` has the nodes that take others' places. `made` has the source paths of each state."""

    def __init__(
        self,
        optimizer: SavedOptimizer,
        changes: Sequence[Change],
        target: Target | None,
        root: Node,
    ) -> None:
        """`root` has the new parameters in their places."""
        self._optimizer, self._root, members = optimizer, root, optimizer.members
        self.new: dict[Node, Node] = {}
        self.made: dict[str, list[str]] = {}
        self.stuck: list[Stuck] = []
        self._free_key = max((m.key for m in members if type(m.key) is int), default=0) + 1
        positions, is_known = self._positions(changes, target)
        replaced: dict[int, list[Member]] = {}
        followed = []
        for change, numbers in zip(changes, positions, strict=True):
            if present := [number for number in numbers if number is not None]:
                replaced |= {number: [] for number in present}
                replaced[present[0]] = self._follow(change, present, len(numbers))
                followed.append(change)
        # A parameter without a path may be a copy of one that is edited, such as a master weight.
        known = [m for m in members if not (optimizer.is_by_path and m.key.startswith(POSITION))]
        is_complete = is_known and len(known) == len(members)
        self._check_rest(followed if is_complete else changes, known if is_known else None)
        if replaced and not changes[0].is_in_place:
            self.new[optimizer.node] = optimizer.with_members(self._in_order(replaced))

    def _positions(
        self, changes: Sequence[Change], target: Target | None
    ) -> tuple[list[list[int | None]], bool]:
        """The members that each change's sources are, and whether that can be known at all."""
        optimizer, members = self._optimizer, self._optimizer.members
        if target and members and not optimizer.has_names and changes[0].is_in_place:
            found = [target.positions(optimizer.entry.path, len(members), c.paths) for c in changes]
            return [[*(each or ())] for each in found], None not in found
        at = {each.parameter: number for number, each in enumerate(members) if each.parameter}
        positions = [[at.get(node) for node in change.sources] for change in changes]
        return positions, len(optimizer.roots) == 1 and bool(members)

    def _in_order(self, replaced: dict[int, list[Member]]) -> list[Member]:
        """Another format may keep only their positions, so the new ones take the model's order."""
        kept = [
            m for n, each in enumerate(self._optimizer.members) for m in replaced.get(n, [each])
        ]
        order: Any = {node: at for at, node in reversed(list(enumerate(self._nodes)))}
        made = {id(each): each for some in replaced.values() for each in some}
        ordered = iter(sorted(made.values(), key=lambda m: (m.group, order[m.parameter])))
        return [next(ordered) if id(each) in made else each for each in kept]

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        return [node for _, node in paths.walk(self._root)]

    @functools.cached_property
    def _in_modules(self) -> set[Node]:
        return {each for node in self._nodes if node.type == "module" for _, each in node.items()}

    def _follow(self, change: Change, numbers: list[int], count: int) -> list[Member]:
        optimizer = self._optimizer
        first, *_ = old = [optimizer.members[number] for number in numbers]
        made = [first]
        if not change.is_in_place:
            free = self._free_key + numbers[0] * len(change.made)
            made = [
                optimizer.member_at(p, first, free + n)._replace(parameter=change.made[n])
                for n, p in change.homes.items()
            ]
        self.made |= {optimizer.state_path(m): list(map(optimizer.state_path, old)) for m in made}
        try:
            if not change.is_in_place and not self._in_modules.isdisjoint(change.sources):
                raise ValueError("a parameter is tied to one that the edit does not name")
            if len(old) < count or len({each.group for each in old}) > 1:
                raise ValueError("the edited parameters are not all in one group of the optimizer")
            states = self._states(change, old)
        except ValueError as why:
            what = optimizer.state_path(first)
            problem = f"the optimizer state {what} cannot follow {change.edit!r}: {why}"
            self.stuck += [
                Stuck(optimizer.entry.path, optimizer.state_path(each), problem) for each in made
            ]
            return made
        if change.is_in_place and first.state and states[0]:
            self.new[first.state] = states[0]
            links: Any = states[0].children  # the optimizer's `.object` has them too
            self.new |= {n: links[name] for name, n in first.state.items() if n.is_dense_array}
        return [each._replace(state=state) for each, state in zip(made, states, strict=True)]

    def _states(self, change: Change, old: list[Member]) -> list[Node | None]:
        saved = [(each.state and each.state.children) or {} for each in old]
        if len({frozenset(each) for each in saved}) > 1:
            raise ValueError("some of the edited parameters have state that others lack")
        if old[0].state is None:
            return [None] * len(change.made)
        made: list[dict[str, Node]] = [{} for _ in change.made]
        for name in saved[0]:
            nodes = [each[name] for each in saved]
            pairs = zip(nodes, change.sources, strict=True)
            is_alike = all(n.is_dense_array and n.shape == p.shape for n, p in pairs)
            if is_alike and name not in COUNTERS and (old[0].group, name) not in self._unlike:
                fresh = functools.partial(self._fresh, old[0], name, nodes[0].dtype)
                new = change.applied_to(nodes, fresh)
            else:
                new = change.carried(nodes, name)
            for state, node in zip(made, new, strict=True):
                state[name] = node
        return [Node(old[0].state.attrs, state) for state in made]

    @functools.cached_property
    def _unlike(self) -> set[tuple[int, str]]:
        """State that has a square parameter's shape only by chance, as a preconditioner does."""
        return {
            (each.group, name)
            for each in self._optimizer.members
            for name, node in (each.state.items() if each.state else ())
            if each.parameter and node.is_dense_array and node.shape != each.parameter.shape
        }

    def _fresh(self, member: Member, name: str, dtype: str, start: Shape, size: Shape) -> Given:
        optimizer = self._optimizer
        group = optimizer.groups[member.group]
        is_torchs = (optimizer.entry.class_name or "torch.optim.").startswith("torch.optim.")
        is_usual = is_torchs or (name in _MOMENTS and not group.get("initial_accumulator"))
        value = 0 if is_usual and name in _FROM_ZERO else None
        if is_usual and name in _FROM_OPTION:
            value = self._optimizer.option(group, "initial_lr") if name == "step_size" else None
            value = self._optimizer.option(group, _FROM_OPTION[name]) if value is None else value
        if value is None:
            raise ValueError(f"it is not known which value {name} has in a fresh optimizer")
        return Given(dtype, size, float(value))

    def _check_rest(self, changes: Sequence[Change], known: list[Member] | None) -> None:
        """Tensors that belong to no known member, such as a wrapper's copies of the weights."""
        node, members = self._optimizer.node, known or []
        owned = {n for each in members if each.state for n in datasets_under(each.state)}
        rest = (n for n in datasets_under(node) if n.is_dense_array and n not in owned)
        shapes = {n.shape for n in rest if "parameter" not in n.attrs and math.prod(n.shape) > 1}
        is_one_vector = any(each.state and each.state.get("old_dirs") for each in members)  # LBFGS
        for change in changes:
            has_alike = not shapes.isdisjoint(each.shape for each in change.sources)
            if is_one_vector or has_alike or (shapes and known is None):
                path = self._optimizer.entry.path
                problem = (
                    f"{paths.shown(path)} cannot follow {change.edit!r}: the file does not say "
                    f"which of its tensors belong to {change.paths[0]}"
                )
                self.stuck.append(Stuck(path, path, problem))
                return
