"""What `.metadata` says. Its classes have moved between releases, so only their fields count."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

from ... import _core
from ..._errors import CorruptError, FormatError, UnsupportedError
from ..._file import flattened
from ..._file.share import Point
from ..blobs import Blob
from ..described import Text
from ..pickles.resolver import NotKnown, Resolver
from ..pickles.unpickler import Call, sizes
from .files import METADATA, DataFiles
from .tiling import Box, Tiling

THROUGH_DCP = "load it with torch.distributed.checkpoint, and pass that state to portackpt.save"
_DAMAGED = "use another checkpoint"
_MOST_FIELDS, _TEXT = 32, frozenset({str})


class SavedTensor(NamedTuple):
    key: str
    dtype: str
    requires_grad: bool
    tiling: Tiling
    items: list[Blob]  # one for each of the tiling's boxes


class Metadata:
    """`entries` has a tensor, or the item of another value, for each key of the flat state dict."""

    def __init__(self, files: DataFiles, resolver: Resolver) -> None:
        self._files, self._resolver = files, resolver
        self._tilings: dict[tuple[Point, tuple[Box, ...]], Tiling] = {}
        raw = files.metadata.contents()
        top = resolver.unpickle(io.BytesIO(raw)) if raw.startswith(pickle.PROTO) else None
        if not (type(top) is Call and top.name.endswith("Metadata")):
            raise FormatError(
                "this was not written by torch.distributed.checkpoint", "pass a file in the folder"
            )
        try:
            self._read(self._fields(top))
        except NotKnown:
            raise CorruptError("a field has a value of the wrong type", _DAMAGED) from None

    def _read(self, fields: dict[str, Any]) -> None:
        resolver = self._resolver
        self._places = {
            self._index(self._fields(index)): place
            for index, place in self._pairs(fields["storage_data"])
        }
        self.entries: dict[str, SavedTensor | Blob] = {}
        for saved, entry in self._pairs(fields["state_dict_metadata"]):
            key = resolver.of(saved, str)
            is_value = entry.name.endswith("BytesStorageMetadata")
            self.entries[key] = self._item(key, None) if is_value else self._tensor(key, entry)
        paths = resolver.value(fields.get("planner_data"))
        for steps in paths.values() if isinstance(paths, dict) else ():
            resolver.spend(len(steps) ** 2 if type(steps) is tuple else 0)
        self.steps = flattened.steps_by_key(self.entries, paths)
        origin = fields.get("storage_meta")
        save_id = origin and self._fields(origin).get("save_id")
        self.save_id = save_id if type(save_id) is str else ""

    def _pairs(self, saved: Any) -> zip[tuple[Any, Any]]:
        """Of a dict. Its keys are not hashed."""
        if type(saved) is not Call:
            raise NotKnown
        self._resolver.spend(len(saved.pairs))
        return zip(saved.pairs[::2], saved.pairs[1::2], strict=True)

    def _fields(self, obj: Any) -> dict[str, Any]:
        pairs = obj.state.pairs
        if len(pairs) > 2 * _MOST_FIELDS or not _TEXT.issuperset(map(type, names := pairs[::2])):
            raise NotKnown
        return dict(zip(names, pairs[1::2], strict=True))

    def _index(self, fields: dict[str, Any]) -> tuple[str, Point | None]:
        start = fields.get("offset")
        return self._resolver.of(fields["fqn"], str), None if start is None else _point(start)

    def _tensor(self, key: str, entry: Call) -> SavedTensor:
        fields = self._fields(entry)
        shape, chunks = _point(fields["size"]), self._resolver.of(fields["chunks"], list)
        dtype, _, requires_grad, *_ = self._resolver.of(fields["properties"].state, tuple)
        every = ((_point(c["offsets"]), _point(c["sizes"])) for c in map(self._fields, chunks))
        boxes = tuple(box for box in every if 0 not in box[1])
        if (tiling := self._tilings.get((shape, boxes))) is None:
            has_rank = all(len(point) == len(shape) for box in boxes for point in box)
            if (
                flaw := _core.tiling_flaw(shape, boxes)
                if has_rank
                else "a chunk has a different number of dimensions"
            ):
                raise CorruptError(f"{key} {list(shape)} is not saved whole: {flaw}", _DAMAGED)
            tiling = self._tilings[shape, boxes] = Tiling(shape, boxes)
        items = [self._item(key, start) for start, _ in boxes]
        name = self._resolver.of(dtype, Text).text
        return SavedTensor(key, name, requires_grad is True, tiling, items)

    def _item(self, key: str, start: Point | None) -> Blob:
        if (place := self._places.get((key, start))) is None:
            what = key if start is None else f"the chunk of {key} at {list(start)}"
            raise CorruptError(f"{METADATA} does not say where {what} is", _DAMAGED)
        fields = self._fields(place)
        if extensions := fields.get("transform_descriptors"):
            raise UnsupportedError(
                f"{key} was written through the extension {self._resolver.of(extensions[0], str)}",
                THROUGH_DCP,
            )
        name = self._resolver.of(fields["relative_path"], str)
        return self._files.item(key, name, *sizes((fields["offset"], fields["length"])))


def _point(size: Any) -> Point:
    """A `torch.Size`, or the sequence that a planner gave in its place."""
    return sizes(size.args[0] if type(size) is Call else size)
