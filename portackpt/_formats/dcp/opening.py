"""Makes the tree of a folder, which is the one that our own `StorageWriter` would have stored."""

from __future__ import annotations

import re
from typing import Any

from ..._core import DTYPES
from ..._errors import CorruptError, UnsupportedError, naming
from ..._file import flattened
from ..._file.collector import collector_paused
from ..._storage.folders import Folder, Listed
from ..blobs import Blob, cut_short, malformed_as_damage
from ..described import Contents, Group, Tensor, View
from ..opening import Opening
from ..pickles.resolver import Resolver
from .files import METADATA, DataFiles
from .items import Items, is_plain
from .metadata import THROUGH_DCP, Metadata, SavedTensor
from .reader import FolderReader, check_chunk


def read(folder: Folder, listing: dict[str, Listed], opening: Opening) -> FolderReader:
    """A tensor of several chunks is known from `.metadata` alone until it is read."""
    (resolver := opening.resolver).add_file(sum(each.size for each in listing.values()))
    with malformed_as_damage(), collector_paused():
        files, items = DataFiles(folder, listing), Items(resolver)
        with naming(METADATA), malformed_as_damage():
            metadata = Metadata(files, resolver)
        chunked: dict[Blob, SavedTensor] = {}
        tree = _nested(_values(metadata, items, chunked), metadata.steps, resolver)
        unread = (name for name in sorted(listing) if name not in files.used)
        if others := [name for name in unread if not name.endswith(".distcp")]:
            resolver.notes.add(f"left out, as {METADATA} does not list it", *others)
        opening.parts += files.used.values()
        nodes, views = opening.nodes_of(Contents(tree))
        nodes[-1].attrs = {**nodes[-1].attrs, flattened.MARK: 1}
        reader = FolderReader(nodes, views, opening.parts, resolver.notes.lines(), items, chunked)
    reader.facts = reader.facts._replace(save_id=metadata.save_id)
    return reader


def refuse_without_metadata(listing: dict[str, Listed]) -> None:
    if any(re.fullmatch(r"__\d+\.metadata", name) for name in listing):
        raise UnsupportedError(
            "torch.distributed.checkpoint wrote this with use_collectives=False, so nothing says "
            "how many ranks there were or what they shared",
            f"on the same number of ranks as saved it, {THROUGH_DCP}",
        )
    if any(name.endswith(".distcp") for name in listing):
        raise CorruptError(
            f"there are .distcp files but no {METADATA}, so the save did not finish or the copy "
            "left out that hidden file",
            f"copy {METADATA} too, or use another checkpoint",
        )


def _values(metadata: Metadata, items: Items, chunked: dict[Blob, SavedTensor]) -> dict[str, Any]:
    others = {key: entry for key, entry in metadata.entries.items() if isinstance(entry, Blob)}
    values = dict(zip(others, items.values(list(others.values())), strict=True))
    whole = []
    for saved in metadata.entries.values():
        if isinstance(saved, Blob):
            continue
        if len(saved.items) == 1:
            whole.append((saved, 0))
            continue
        if saved.dtype not in DTYPES:
            raise UnsupportedError(
                f"{saved.key} has the dtype {saved.dtype}, which can be read only if the tensor "
                "is not sharded",
                THROUGH_DCP,
            )
        chunked[stand_in := Blob.of(b"")] = saved
        view = View(stand_in, saved.dtype, saved.tiling.shape)
        values[saved.key] = Tensor(view, requires_grad=saved.requires_grad)
    for (saved, _), value in zip(whole, items.chunks(whole), strict=True):
        if is_plain(value):  # in its own dtype, to which a planner may have converted it
            check_chunk(view := value.values, saved, 0, view.dtype)
            requires_grad = saved.requires_grad and view.dtype == saved.dtype
            value = Tensor(view, requires_grad=requires_grad, has_own_strides=False)
        elif not isinstance(value, (Tensor, Group)):
            raise cut_short(f"{saved.items[0].name} has no tensor for {saved.key}")
        values[saved.key] = value
    return values


def _nested(
    values: dict[str, Any], steps: dict[str, flattened.Steps], resolver: Resolver
) -> dict[str, Any]:
    """An empty dict in a list leaves no entry. As in torch, a None keeps the others in place."""
    tree: dict[str, Any] = {}
    for key, way in steps.items():
        holder: Any = tree
        for step, following in zip(way, (*way[1:], None), strict=True):
            if type(step) is int and (gap := step + 1 - len(holder)) > 0:
                resolver.spend(gap)
                holder += [None] * gap
            if following is None:
                holder[step] = values[key]
            elif (holder[step] if type(step) is int else holder.get(step)) is None:
                holder[step] = [] if type(following) is int else {}
            holder = holder[step]
    return tree
