"""Reads an unsealed file through a sealed copy of its tree, and of what only libhdf5 can read."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from ... import _core
from ..._storage import copies, streams
from .. import native
from ..node import LAYOUT, Node
from ..notes import Notes
from ..reader import Reader, ReadOptions, Request, WrappingReader
from ..share import Point
from . import process
from .in_place import InPlace


class _Unsealed(WrappingReader):
    """Reports as damaged the datasets that no longer have the checksums they were saved with."""

    def __init__(self, copy: Reader, found: process.Found, accept_edits: bool) -> None:
        super().__init__(copy)
        edited, losses = frozenset(found.edited), Notes()
        if not found.was_sealed:
            losses.add("HDF5 attributes that another program set, if any, are not kept")
        if found.dropped:
            losses.add("not kept, as a checkpoint cannot hold such values", *found.dropped)
        self.facts = copy.facts._replace(
            lost_seal=found.was_sealed, edited=edited, losses=losses.lines()
        )
        self._refused = frozenset() if accept_edits else edited
        # With its old layout, whatever shared an edited tensor's memory would overwrite the edit.
        for node in (each for each in self.nodes if each.id in edited):
            node.attrs = {name: v for name, v in node.attrs.items() if name not in LAYOUT}

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        edited = self._refused_among((request[0] for request in requests), options)
        return edited + self.inner.read_into(requests, options)

    def read_new(
        self, nodes: Sequence[Node], mmap: bool, options: ReadOptions
    ) -> tuple[list[Any], list[int]]:
        capsules, damaged = self.inner.read_new(nodes, mmap, options)
        return capsules, self._refused_among((node.id for node in nodes), options) + damaged

    def add_box(self, dataset: int | None, start: Point, size: Point) -> int | None:
        return None if dataset in self._refused else self.inner.add_box(dataset, start, size)

    def _refused_among(self, ids: Iterable[Any], options: ReadOptions) -> list[int]:
        return [each for each in ids if options.verify and each in self._refused]


def read_unsealed(
    f: streams.FileLike,
    source: bytes | streams.Source,
    base: streams.FileLike | None,
    *,
    accept_edits: bool,
) -> Reader:
    """The copy has no name once this returns, so it goes when its last user does."""
    # Windows cannot remove a file that is open.
    with tempfile.TemporaryDirectory(prefix="portackpt-", ignore_cleanup_errors=True) as folder:
        if isinstance(source, bytes):
            original = os.path.realpath(os.fsdecode(source))  # the child has another /dev/fd
        else:
            original = os.path.join(folder, "original.h5")
            with open(original, "wb") as file:
                file.writelines(piece for _, piece in copies.pieces_of(source))
        copy = os.path.join(folder, "sealed.h5")
        version, ranges = _version_of(original), _core.Ranges(os.fsencode(original))
        found = process.convert(original, copy)
        reader = native.read_file(f, os.fsencode(copy), base)
        if found.in_place:
            if _version_of(original) != version:  # the offsets may be another file's
                raise OSError(errno.ESTALE, "the file changed while it was opened; read it again")
            reader = InPlace(reader, ranges, found.in_place)
        return _Unsealed(reader, found, accept_edits)


def _version_of(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
