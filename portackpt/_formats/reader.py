"""The reader of other libraries' files, once they have been parsed into nodes and views."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import OTHER_FORMAT, FormatError
from .._file import dtypes
from .._file.node import Node
from .._file.reader import Facts, Permuted, Reader, ReadOptions, Request
from .._printable import listed
from .._storage.progress import Advance
from . import blobs
from .blobs import Blob, Part, Range
from .described import View


def _dataset_of(key: int | None) -> int:
    """The id of a dataset, given that or the id of its `Permuted` form."""
    return max(key or 0, ~(key or 0))


class FormatReader(Reader):
    """A checksum covers a whole blob, so the first read of a part of one reads all of it."""

    def __init__(
        self, nodes: list[Node], views: dict[int | None, View], parts: list[Part], losses: list[str]
    ) -> None:
        self.nodes, self._parts = nodes, parts
        self.facts = Facts(
            is_sequential=any(part.is_sequential for part in parts),
            parts=[part.location for part in parts if part.name],
            losses=losses,
        )
        self._users: defaultdict[Blob, list[int | None]] = defaultdict(list)
        self.permuted: dict[int | None, Permuted] = {}  # under the complement of the id
        self._views: dict[int | None, View] = {}
        self._gathered: set[int | None] = set()
        self._lock = threading.Lock()
        self._held: dict[Blob, tuple[Any, set[int | None]]] = {}  # bytes, and unread datasets
        self._add_views(views)

    def _add_views(self, views: dict[int | None, View]) -> None:
        views = dict(views)
        for key, view in list(views.items()):
            self._users[view.blob].append(key)
            if view.strides and (found := view.in_blob_order())[0].is_verbatim:
                self.permuted[key] = Permuted(~(key or 0), found[1])
                views[self.permuted[key].id] = found[0]
        self._views.update(views)
        # Going back in a compressed blob would inflate it again for each tensor.
        self._gathered |= {
            key
            for key, view in views.items()
            if not view.is_verbatim or (view.blob.is_compressed and len(self._users[view.blob]) > 1)
        }

    def __del__(self) -> None:
        for part in self._parts:
            part.close()

    def culprits(self, ids: Iterable[int]) -> str:
        names = dict.fromkeys(self._views[each].blob.name for each in ids)
        return f" in {listed(list(names), 5)}" if names else ""

    def verify_rest(self) -> None:
        """What `verify` needs beyond the tensors: checksums at all, and of the other members."""
        members = [blob for part in self._parts for blob in part.members.values()]
        if failed := blobs.check((blob for blob in members if not blob.is_sound), False):
            raise blobs.cut_short(f"{min(blob.name for blob in failed)} fails its checksum")
        for part in self._without_sums():
            raise FormatError(
                f"{part.name or 'the file'} has no checksums, so damage to its tensors cannot be "
                "found",
                "compare its hash with the original's, and turn it into a checkpoint, which has "
                "checksums, with `portackpt convert`",
                code=OTHER_FORMAT,
            )

    def _without_sums(self) -> list[Part]:
        """Unpacking has checked all of a file that was packed."""
        sums = {p: [b.crc for b in p.members.values()] for p in self._parts if not p.was_packed}
        return [part for part, found in sums.items() if not found or None in found]

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        verify, keep_cached, progress = options
        direct: list[Range] = []
        gathered: defaultdict[Blob, list[Request]] = defaultdict(list)
        touched: dict[Blob, None] = {}
        only_checked = 0
        for key, start, size, address in requests:
            view = self._views[key]
            if min(start, size) < 0 or start + size > view.nbytes:
                raise IndexError("the read goes past the end of its dataset")
            if not size:
                continue
            touched[view.blob] = None
            if not address:
                only_checked += size if isinstance(view.blob.home, Part) else 0
            elif key in self._gathered:
                gathered[view.blob].append((key, start, size, address))
            else:
                direct.append(Range(view.blob, view.start + start, size, address))
        blobs.fetch(direct, keep_cached, progress)
        failed: set[Blob] = set()
        with self._lock:
            if verify:
                whole = {each.blob: each for each in direct if each.size == each.blob.size}
                failed = blobs.failing(list(whole.values()))
            for blob, some in gathered.items():
                failed |= self._gather(blob, some, verify, progress)
            if verify:
                rest = (blob for blob in touched if not (blob.is_sound or blob in failed))
                failed |= blobs.check(rest, keep_cached if only_checked else True)
        if progress and only_checked:
            progress(only_checked)
        return [_dataset_of(key) for key, *_ in requests if self._views[key].blob in failed]

    def _gather(
        self, blob: Blob, wanted: list[Request], verify: bool, progress: Advance
    ) -> set[Blob]:
        """The latest blob is kept, since a large tensor is asked for piece by piece.

        So is one whose other tensors are still to come, or it would be read again for each.
        """
        if blob not in self._held:
            self._held = {other: held for other, held in self._held.items() if held[1]}
            self._held[blob] = blob.read(), self._gathered.intersection(self._users[blob])
        whole, unread = self._held[blob]
        for key, start, size, address in wanted:
            unread.discard(_dataset_of(key))
            found = self._views[key].gather(whole, start, size)
            ctypes.memmove(address, found.ctypes.data, size)
            if progress:
                progress(size)
        is_due = verify and not blob.is_sound
        return blobs.failing([Range(blob, 0, blob.size, whole.ctypes.data)] if is_due else [])

    def read_new(
        self, nodes: Sequence[Node], mmap: bool, options: ReadOptions
    ) -> tuple[list[Any], list[int]]:
        made = self._map([node.id for node in nodes]) if mmap else {}
        options = options._replace(keep_cached=mmap or options.keep_cached)
        rest = [node for node in nodes if node.id not in made]
        damaged = self.read_into([(key, 0, self._views[key].nbytes, 0) for key in made], options)
        capsules, more = super().read_new(rest, False, options)
        made.update(zip((node.id for node in rest), capsules, strict=True))
        return [made[node.id] for node in nodes], damaged + more

    def _map(self, ids: Sequence[int | None]) -> dict[int | None, Any]:
        """Those that lie in a local file as they would in memory."""
        by_part: defaultdict[Part, dict[int | None, View]] = defaultdict(dict)
        for key in ids:
            blob = (view := self._views[key]).blob
            if isinstance(blob.home, Part) and view.is_verbatim and not blob.is_compressed:
                by_part[blob.home][key] = view
        mapped: dict[int | None, Any] = {}
        for part, views in by_part.items():
            part.locate(view.blob for view in views.values())
            places = {
                key: (view.dtype, view.shape, offset)
                for key, view in views.items()
                if (offset := (view.blob.offset or 0) + view.start) % dtypes.item_size(view.dtype)
                == 0
            }
            mapped.update(zip(places, part.ranges.map(list(places.values())), strict=False))
        return mapped
