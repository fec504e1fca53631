"""The sealed copy of an unsealed file, behind the interface of the native reader."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from ... import _core
from ..._storage.progress import Advance
from ..._storage.streams import Source, download
from ..incremental import references
from ..node import Node
from . import process

# Were these reapplied to edited values, whatever shares their memory would overwrite the edit.
_LAYOUT = ("strides", "storage", "storage_offset")


class ForeignReader:
    """Reports as damaged the datasets that no longer have the checksums they were saved with."""

    def __init__(
        self, copy: _core.Reader, edited: Iterable[int], dropped: list[str], lost_seal: bool
    ) -> None:
        self._copy, self.edited, self.dropped = copy, set(edited), dropped
        self.lost_seal = lost_seal

    def nodes(self, node_class: type[Node], without: str) -> list[Node]:
        nodes = self._copy.nodes(node_class, without)
        for node in (each for each in nodes if each.id in self.edited):
            node.attrs = {name: v for name, v in node.attrs.items() if name not in _LAYOUT}
        return nodes

    def read_into(
        self,
        requests: Sequence[tuple[int | None, int, int, int]],
        verify: bool,
        keep_cached: bool | None,
        progress: Advance,
    ) -> list[int]:
        edited = self._edited_among(request[0] for request in requests) if verify else []
        return edited + self._copy.read_into(requests, verify, keep_cached, progress)

    def read_new(
        self,
        ids: Sequence[int | None],
        verify: bool,
        mmap: bool,
        keep_cached: bool | None,
        progress: Advance,
    ) -> tuple[list[Any], list[int]]:
        capsules, damaged = self._copy.read_new(ids, verify, mmap, keep_cached, progress)
        return capsules, (self._edited_among(ids) if verify else []) + damaged

    def _edited_among(self, ids: Iterable[int | None]) -> list[int]:
        return [i for i in ids if i is not None and i in self.edited]


def read_foreign(source: bytes | Source) -> ForeignReader:
    """The copy has no name once this returns, so it goes when its last user does."""
    # Windows cannot remove a file that is open.
    with tempfile.TemporaryDirectory(prefix="portackpt-", ignore_cleanup_errors=True) as folder:
        if isinstance(source, bytes):
            original = os.path.realpath(os.fsdecode(source))  # the child has another /dev/fd
        else:
            original = os.path.join(folder, "original.h5")
            download(source, original)
        copy = os.path.join(folder, "sealed.h5")
        found = process.convert(original, copy)
        return ForeignReader(_core.Reader(os.fsencode(copy), references.FEATURE), *found)
