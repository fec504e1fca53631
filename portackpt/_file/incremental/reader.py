"""A file and its base behind the interface of the native reader, as if they were one file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..._errors import CorruptError, LimitError
from ..._storage import streams
from ..._storage.progress import Advance
from .. import dtypes
from ..node import Node
from . import references
from .base import Base, find

Request = tuple[int | None, int, int, int]


class IncrementalReader:
    """Without a sound base, the tree can still be listed, and the file's own data read."""

    def __init__(
        self, own: Any, nodes: list[Node], f: streams.FileLike, base: streams.FileLike | None
    ) -> None:
        """Turns each reference among `nodes` into the dataset that it stands for."""
        self._own, self.pin = own, references.take_pin(nodes[-1])
        found = [node for node in nodes if node.attrs.get("type") == references.IN_BASE]
        if nodes[-1] in found[-1:]:
            raise references.invalid(f"its root is an {references.IN_BASE}")
        self.paths = {node.id: references.take_path(node) for node in found}  # in the base
        self._references, self._places = found, (f, base)
        self._base: Base | None = None
        self._targets: dict[int | None, int | None] = {}  # the id in the base, by the own one
        self._problem = ""

    def open_base(self) -> str:
        """Returns why the base cannot be read, if anything. Only the first call looks."""
        if self._base or self._problem:
            return self._problem
        try:
            base = find(self.pin, *self._places)
        except CorruptError as error:
            self._problem = str(error)
            return self._problem
        self._targets = {node.id: self._target(node, base) for node in self._references}
        if max(Counter(self._targets.values()).values(), default=0) > references.MOST_REFERENCES:
            raise LimitError(
                f"more than {references.MOST_REFERENCES} tensors refer to one dataset of the base; "
                "report this to whatever wrote the file"
            )
        self._base = base
        return ""

    def _target(self, node: Node, base: Base) -> int | None:
        target = base.root.at(path := self.paths[node.id])
        is_alike = target and (target.dtype, target.shape) == (node.dtype, node.shape)
        if not (target and is_alike and references.can_be_referred_to(target)):
            described = dtypes.describe(node.dtype, node.shape)
            raise references.invalid(f"its base {base.name} has no {described} at {path}")
        return target.id

    def _sound_base(self) -> Base:
        problem = self.open_base()
        if self._base is None:
            raise CorruptError(problem)
        return self._base

    def require(self, nodes: Iterable[Node]) -> None:
        if self._base is None and any(node.id in self.paths for node in nodes):
            self._sound_base()

    def culprits(self, ids: Iterable[int]) -> str:
        """Where these datasets were found damaged, for a message."""
        in_base = [each in self.paths for each in ids]
        if not any(in_base):
            return ""
        return f" in {'' if all(in_base) else 'this file and '}the base {self._sound_base().name}"

    def read_into(
        self, requests: Sequence[Request], verify: bool, keep_cached: bool | None, progress: Advance
    ) -> list[int]:
        return self._read("read_into", requests, verify, keep_cached, progress)

    def read_as_bfloat16(
        self, requests: Sequence[Request], verify: bool, keep_cached: bool | None, progress: Advance
    ) -> list[int]:
        return self._read("read_as_bfloat16", requests, verify, keep_cached, progress)

    def _read(self, method: str, requests: Sequence[Request], *options: Any) -> list[int]:
        own = [request for request in requests if request[0] not in self.paths]
        others = [request for request in requests if request[0] in self.paths]
        damaged: list[Any] = []
        if others:
            base, targets = self._sound_base(), self._targets
            moved = [(targets[each], *rest) for each, *rest in others]
            with base.blamed():
                failed = set(getattr(base.reader, method)(moved, *options))
            damaged += [each for each, *_ in others if targets[each] in failed]
        return [*damaged, *getattr(self._own, method)(own, *options)]

    def read_new(
        self,
        ids: Sequence[int | None],
        verify: bool,
        mmap: bool,
        keep_cached: bool | None,
        progress: Advance,
    ) -> tuple[list[Any], list[int]]:
        own = [each for each in ids if each not in self.paths]
        capsules, damaged = self._own.read_new(own, verify, mmap, keep_cached, progress)
        made = dict(zip(own, capsules, strict=True))
        if len(own) == len(ids):
            return capsules, damaged
        base = self._sound_base()
        # Each call maps the base anew, so tensors that are merely equal never share memory.
        for owners in references.in_rounds((i, self._targets[i]) for i in ids if i in self.paths):
            with base.blamed():
                capsules, failed = base.reader.read_new(
                    list(owners), verify, mmap, keep_cached, progress
                )
            made.update(zip(owners.values(), capsules, strict=True))
            damaged += [owners[each] for each in failed]
        return [made[each] for each in ids], damaged
