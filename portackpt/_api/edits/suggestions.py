"""The edits that would settle a restore's mismatches, as code to paste."""

from __future__ import annotations

import dataclasses
import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..._engine.findings import Refusal, globs
from ..._file import paths
from ..._file.entry import Entry
from ..._file.node import OBJECT
from ..._file.strides import Shape
from ..._printable import listed
from ..._report import RestoreReport
from .kinds import Concat, Edit, Resize, Split, Transpose
from .target import Target
from .tree import EDITED_MARK

_MOST = 12
_NUMBER = re.compile(r"(?<![^/.'])\d+(?=[/.])")


def advice(top: Entry, target: Target, report: RestoreReport, given: list[Edit]) -> str | None:
    """`top` is the file's tree as it was matched, so under the target's paths."""
    found = _Suggestions(top, target)
    edits = _starred([*found.for_shapes(report), *found.for_names(report)], top)
    if not edits or edits[_MOST:]:
        return None
    code = ", ".join(f"portackpt.{each!r}" for each in [*given, *edits])
    text = f"if the model was changed on purpose, pass edits=[{code}]"
    if any(isinstance(each, (Concat, Split)) for each in edits):
        text += ", with the parts in the order in which the model fuses them"
    if squares := listed(globs(found.squares), 5):
        text += (
            ", and add a Transpose for any of these square weights that is transposed too: "
            f"{squares}"
        )
    return text


def untransposed(top: Entry, target: Target, report: RestoreReport) -> Iterator[Refusal]:
    """GPT-2's `Conv1D` is a `Linear` with its weight transposed, and a square one fits either."""
    found, restored = _Suggestions(top, target), report.restored
    for path in (
        each.path for each in report.differences if "Conv1D" in f"{each.saved}{each.current}"
    ):
        weight = found.saved(own := paths.join(path, "weight"))
        saved_class, own_class = found.classes(own)
        is_swapped = {str(saved_class).rpartition(".")[2], own_class} == {"Conv1D", "Linear"}
        layer: Any = found.entry(path)
        if (
            own in restored
            and weight
            and is_swapped
            and not layer.stored.at(f"{OBJECT}/{EDITED_MARK}")
        ):
            yield Refusal(
                f"{own} belongs to a {own_class} in the target, but the file has it transposed, "
                "since Conv1D and Linear store their weights in opposite layouts",
                f"add portackpt.{Transpose(glob.escape(weight.path))!r} to `edits`",
            )


class _Suggestions:
    def __init__(self, top: Entry, target: Target) -> None:
        self._top, self._target = top, target
        self.squares: list[str] = []  # weights of which nothing tells whether they are transposed

    def entry(self, path: str) -> Entry | None:
        return self._top.child(paths.canonical(path).replace("/", ".")) if path else self._top

    def saved(self, path: str) -> Any:
        entry = self.entry(path)
        return entry if entry and entry.node and entry.node.is_dense_array else None

    def _shape(self, path: str) -> Shape:
        return self._target.forms.get(paths.canonical(path), ("", ()))[1]

    def for_shapes(self, report: RestoreReport) -> Iterator[Edit]:
        transposed, seen = set(), set()
        for path in report.mismatched:
            entry, own = self.saved(path), self._shape(path)
            saved = entry.node.shape if entry and entry.node not in seen else ()
            if len(saved) == len(own) and saved != own:
                seen.add(entry.node)
                is_transposed = saved == (*own[:-2], *own[:-3:-1])
                transposed |= {self.classes(path)} if is_transposed else set()
                yield (Transpose if is_transposed else Resize)(glob.escape(entry.path))
        # A square weight fits either way. The classes of its layer may tell.
        fitting = [p for p in report.restored if len(self._shape(p)) > 1] if transposed else []
        alike = [path for path in fitting if self.classes(path) in transposed and self.saved(path)]
        for path in alike:
            saved_class, own_class = self.classes(path)
            if len(set(self._shape(path)[-2:])) > 1:
                continue
            if saved_class and saved_class.rpartition(".")[2] != own_class:
                yield Transpose(glob.escape(self.saved(path).path))
            else:
                self.squares.append(self.saved(path).path.replace(".", "/"))

    def classes(self, path: str) -> tuple[str | None, str]:
        above = paths.canonical(path).rpartition("/")[0]
        entry, visit = self.entry(above), self._target.visits.get(above)
        return entry.class_name if entry else None, type(visit and visit.obj).__name__

    def for_names(self, report: RestoreReport) -> Iterator[Edit]:
        """The parts lie side by side, or in layers that do."""
        top = Entry.top(self._top.file)
        lacking = {path: shape for path in report.missing if (shape := self._shape(path))}
        nodes = {path: getattr(top.find(path), "node", None) for path in report.unexpected}
        extra = {path: n.shape for path, n in nodes.items() if n and n.is_dense_array and n.shape}
        for differing in (-2, -1):
            places: defaultdict[Any, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
            for side, found in enumerate((extra, lacking)):
                for path in found:
                    steps = paths.canonical(path if side else self._target.renamed(path)).split("/")
                    places[(*steps[:differing], "", *steps[differing:][1:])][side].append(path)
            for old, new in places.values():
                is_split = len(old) == 1
                whole, parts = (old, new) if is_split else (new, old)
                shapes = [(extra | lacking)[path] for path in (*whole, *parts)]
                if len(whole) == 1 < len(parts) and (dim := _joining(*shapes)) is not None:
                    named = (
                        p if p in old else _beside(old[0], p, differing) for p in whole + parts
                    )
                    one, *several = map(glob.escape, named)
                    yield Split(one, several, dim) if is_split else Concat(several, one, dim)
                    extra = {path: each for path, each in extra.items() if path not in old}


def _beside(saved: str, own: str, differing: int) -> str:
    """The target's path as the file would have it before `rename`."""
    steps = paths.canonical(saved).split("/")[:differing]
    return "/".join(steps + paths.canonical(own).split("/")[differing:])


def _joining(whole: Shape, *parts: Shape) -> int | None:
    for dim in range(len(whole)):
        rests = {(len(each), *each[:dim], *each[dim + 1 :]) for each in (whole, *parts)}
        if len(rests) == 1 and sum(each[dim] for each in parts) == whole[dim]:
            return dim
    return None


def _starred(edits: list[Edit], top: Entry) -> list[Edit]:
    """Many layers change alike, so one edit with a star for each number may stand for them."""
    alike: defaultdict[str, list[Edit]] = defaultdict(list)
    for edit in edits:
        alike[_NUMBER.sub("*", repr(edit))].append(edit)
    known = [path for path, node in paths.walk(top.file.root) if node.is_array] if edits else []
    found: list[Edit] = []
    for each in alike.values():
        first: Any = each[0]
        values = {name: v for name, v in vars(first).items() if isinstance(v, (str, list))}
        general = dataclasses.replace(first, **{n: _with_stars(v) for n, v in values.items()})
        sources, targets = general._patterns()
        is_exact = len(each) > 1 and len({*sources, *(targets or ())}) == len(
            sources + (targets or [])
        )
        is_exact = is_exact and len(paths.parts_of(sources[:1], known)[sources[0]]) == len(each)
        found += [general] if is_exact else each
    return found


def _with_stars(value: Any) -> Any:
    return _NUMBER.sub("*", value) if isinstance(value, str) else list(map(_with_stars, value))
