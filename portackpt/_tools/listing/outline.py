"""A checkpoint as an indented table of names, kinds, devices, sizes and values."""

from __future__ import annotations

from collections.abc import Iterable

from ..._file import paths
from ..._file.file import File
from ..._file.node import METADATA, RANKS, TENSORS, VALUE, Node
from ..._file.sharded.views import differences
from ..._printable import listed, printable
from .facts import base_problem, counted, size_text
from .folding import fold, unfolded
from .forms import Form, Forms
from .scope import unveiled
from .values import is_text, preview

# One long name should not push every other row aside.
_WIDEST = 56
_MOST_NOTES = 3

_Row = tuple[str, str, str, str, str]


class Outline:
    """Of `top`, which lies at `path`, and has a `record` if it is a tensor with attributes.

    With `whole`, nothing is folded, no value is cut, and reserved names are shown too.
    """

    def __init__(
        self,
        file: File,
        top: Node,
        path: str,
        record: Node | None = None,
        *,
        whole: bool = False,
        is_pruned: bool = False,
    ) -> None:
        self._file, self._whole = file, whole
        self._rows: list[_Row] = []
        self._plain_rows: dict[tuple[Form, str], list[_Row]] = {}  # by form and indent
        self._in_metadata = False
        shown = unveiled(top) if whole else top
        self._forms = Forms(shown, path, file.facts.in_base)
        form = self._forms.top
        self.summary = f"{counted(self._forms.tensors, 'tensor')}, {size_text(form.nbytes)}"
        if file.facts.is_compressed:
            self.summary += f", stored in {size_text(file.stored_size(paths.datasets(top)))}"
        if base := file.facts.base:
            size = sum(node.nbytes for node in paths.datasets(top) if node.id in file.facts.in_base)
            has_deltas = any(file.facts.in_base.values())
            share = "as changes from" if has_deltas else f"{size_text(size)} of it in"
            self.summary += f", {share} the base {printable(base.name)}"
            if problem := base_problem(file):
                self.summary += f" ({printable(problem)})"
        if file.ranks:
            self.summary += f", saved by {len(file.ranks)} ranks"
            if own := dict.fromkeys(paths.shown(each.unit) for each in differences(file)):
                self.summary += (
                    f"; {printable(listed(list(own), 5))} differed between ranks, and rank 0's is "
                    "shown"
                )
        if form.children and not path and "class" not in top.attrs:
            self._add_children(form, [shown], "", "")
        else:
            self._add(path or "/", form, [shown], "", path)
        if whole and record is not None:
            self._add_apart(TENSORS, record)
        if whole and not (path or is_pruned) and (ranks := file.nodes[-1].get(RANKS)):
            self._add_apart(RANKS, ranks)
        if not (path or is_pruned) and (metadata := file.root.get(METADATA)) is not None:
            self._in_metadata = True
            self._add_apart(METADATA, metadata)

    def _add_apart(self, name: str, node: Node) -> None:
        node = unveiled(node) if self._whole else node
        self._forms = Forms(node, name)
        self._add(name, self._forms.top, [node], "", name)

    def lines(self, longest: int | None = None) -> list[str]:
        rows = self._rows[:longest]
        distinct = dict.fromkeys(rows)
        columns = list(zip(*distinct, strict=True))
        if not all("".join(column).isprintable() for column in columns):
            columns = [tuple(map(printable, column)) for column in columns]
        name, kind, device, size = map(column_width, columns[:4])
        layout = f"%-{name}s  %-{kind}s  %-{device}s  %{size}s  %s"
        texts = [(layout % row).rstrip(" ") for row in zip(*columns, strict=True)]
        lines = list(map(dict(zip(distinct, texts, strict=True)).__getitem__, rows))
        if left := len(self._rows) - len(rows):
            lines.append(f"and {counted(left, 'more line')}, which `portackpt inspect` shows")
        return lines

    def _add(self, label: str, form: Form, nodes: list[Node], indent: str, path: str) -> None:
        """One row for `nodes`, which share a form. `path` is that of the first."""
        note = ""
        if form.is_tie:
            note = "tied to " + _listed(paths.shown(self._forms.home(node)) for node in nodes)
        elif form.in_base:
            note = form.in_base
        elif self._shows_value(form, nodes[0]):
            shown = (preview(self._file, node, path, whole=self._whole) for node in nodes)
            note = _listed(shown)
        self._rows.append((indent + label, form.kind, form.device, form.size, note))
        if form.children:
            start = len(self._rows)
            self._add_children(form, nodes, indent + "  ", path)
            # Rows without a note say only what the form does, so they serve for each repeat.
            if not any(row[-1] for row in self._rows[start:]):
                self._plain_rows[form, indent] = self._rows[start:]

    def _shows_value(self, form: Form, node: Node) -> bool:
        if form.is_value or node.children is not None:
            return form.is_value
        return self._in_metadata or (self._whole and is_text(node))

    def _add_children(self, form: Form, nodes: list[Node], indent: str, path: str) -> None:
        names, forms = list(form.children), list(form.children.values())
        folds = unfolded(names) if self._whole or self._in_metadata else fold(names, forms)
        groups = [node.children or {} for node in nodes]
        for label, positions in folds:
            name, child = names[positions[0]], forms[positions[0]]
            below = self._plain_rows.get((child, indent)) if name != VALUE else None
            has_note = child.is_value or child.is_tie or bool(child.in_base)
            has_note = has_note or self._shows_value(child, groups[0][name])
            if below or not (child.children or has_note):
                self._rows.append((indent + label, child.kind, child.device, child.size, ""))
                self._rows += below or ()
                continue
            members = [group[names[position]] for group in groups for position in positions]
            if name == VALUE and child.children:
                self._add_children(child, members, indent, path)
            else:
                self._add(label, child, members, indent, paths.join(path, name))


def column_width(texts: Iterable[str]) -> int:
    return max(filter(_WIDEST.__ge__, map(len, texts)), default=0)


def _listed(notes: Iterable[str]) -> str:
    """The first few that differ."""
    distinct: dict[str, None] = {}
    for note in notes:
        distinct[note] = None
        if len(distinct) > _MOST_NOTES:
            return ", ".join([*list(distinct)[:-1], "..."])
    return ", ".join(distinct)
