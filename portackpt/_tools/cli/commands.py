"""What each command does. Each returns its exit status."""

from __future__ import annotations

import contextlib
import itertools
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator

from ..._errors import CorruptError, Error, naming
from ..._file import paths
from ..._file.collector import collector_paused
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import RANKS, TENSORS
from ..._formats import open_file
from ..._storage import streams
from ..listing.facts import hide_lost_rows
from ..listing.scope import matches, pruned, with_reserved
from . import terminal


@contextlib.contextmanager
def _about(file: str) -> Iterator[None]:
    """Makes whatever goes wrong name the file."""
    with naming(streams.name_of(file)):
        try:
            yield
        except (Error, RecursionError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.strerror and error.filename:
                raise
            raise Error(terminal.explain(error)) from error


def _open(file: str, options: Namespace, *, only_lists: bool = False) -> File:
    """Edited values are taken as they are, since those are what one wants to look at."""
    with _about(file):
        return open_file(
            file,
            foreign=options.foreign,
            base=options.base,
            accept_edits=True,
            only_lists=only_lists,
        )


def _listing(file: File, options: Namespace) -> Iterable[str]:
    """One path shows the tree from there down. Globs and several paths show it from its root."""
    hide_lost_rows(file)
    top, patterns = Entry.top(file), paths.Patterns("PATH", options.paths)
    path = "".join(options.paths).strip("/")
    is_glob = any(mark in path for mark in "*?[") and not top.find(path)
    is_pruned = is_glob or len(options.paths) > 1
    if is_pruned:
        path = ""
    else:
        top = top.require(path, "leave the path out to see what there is")
    node = top.stored
    if options.json:
        from ..listing.document import document

        entries = matches(node, patterns) if is_pruned else paths.walk(node, path)
        if not options.all:
            return document(file, entries)
        record = paths.walk(top.record, paths.join(path, TENSORS)) if top.record else ()
        found = None if options.paths else file.nodes[-1].get(RANKS)
        ranks = [(RANKS, found)] if found else []
        return document(file, with_reserved(itertools.chain(entries, record, ranks)))
    from ..listing.outline import Outline

    node = pruned(node, patterns) if is_pruned else node
    outline = Outline(file, node, path, top.record, whole=options.all, is_pruned=is_pruned)
    return [f"{file.name}: {outline.summary}", *outline.lines()]


def _statistics(file: File, options: Namespace) -> Iterable[str]:
    from ..listing.document import document
    from ..stats import table
    from ..stats.api import measure

    patterns = paths.Patterns("PATH", options.paths)
    found = measure(file, patterns, options.progress)
    if options.json:
        return document(file, matches(Entry.top(file).stored, patterns), map(table.as_json, found))
    return table.lines(file.name, found)


@collector_paused()
def _inspect(options: Namespace) -> int:
    only_lists = not (options.stats or options.all)
    with _open(options.file, options, only_lists=only_lists) as file, naming(file.name):
        terminal.show((_statistics if options.stats else _listing)(file, options))
        if options.owns_process:
            # All is written, and freeing a large tree would take a tenth of the time.
            os._exit(terminal.OK)
    return terminal.OK


def _verify(options: Namespace) -> int:
    from ..checkpoint import verify

    status = terminal.OK
    for file in options.files:
        try:
            with _about(file):
                verify(file, foreign=options.foreign, progress=options.progress, base=options.base)
        except (Error, OSError) as error:
            terminal.tell(f"error: {terminal.explain(error)}")
            is_damage = isinstance(error, CorruptError)
            status = max(status, terminal.FOUND if is_damage else terminal.FAILED)
        else:
            terminal.show([f"{streams.name_of(file)}: ok"])
    return status


def _diff(options: Namespace) -> int:
    from ..diff.api import compare

    with _open(options.old, options) as old, _open(options.new, options) as new:
        patterns, bar = paths.Patterns("PATH", options.paths), options.progress
        changes = compare(old, new, patterns, values_only=options.values, progress=bar)
    if options.sort == "relative":
        changes.sort(key=lambda change: change.rank, reverse=True)
    counts = Counter(change.what for change in changes)
    summary = ", ".join(f"{count:,} {what}" for what, count in sorted(counts.items()))
    terminal.show([*map(str, changes), summary or "no differences"])
    return terminal.FOUND if changes else terminal.OK


@terminal.unwinding_if_terminated()
def _convert(options: Namespace) -> int:
    from ..convert.api import convert

    notes = convert(
        options.source,
        options.destination,
        subtree=options.subtree,
        shard_size=options.shard_size,
        config=options.config,
        select=options.select,
        exclude=options.exclude or (),
        rename=dict(options.rename or ()),
        dtype=options.dtype,
        compress=options.compress,
        old_format=options.old_format,
        trusted=options.trusted,
        accept_edits=options.accept_edits,
        base=options.base,
        progress=options.progress,
    )
    for line in notes:
        terminal.tell(f"note: {line}")
    return terminal.OK


COMMANDS = {"inspect": _inspect, "verify": _verify, "diff": _diff, "convert": _convert}
