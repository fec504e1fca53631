"""NumPy arrays and scalars of numbers, which are one dataset each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from ... import _core
from ..._engine import refusals
from ..._engine.decode import Decoder, Decodes
from ..._engine.encode import Encoder, Encodes
from ..._engine.findings import tied
from ..._engine.fitting import rejection
from ..._engine.kind import Kind, Parts, Unstorable, Value
from ..._engine.leaf import Memory, Spec
from ..._engine.plan import Fill
from ..._engine.planner import FindsViews, Matches, Planner
from ..._engine.site import Site
from ..._file import atoms, dtypes
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import Node
from ..._file.pieces import pieces
from ..._file.writer import InMemory, Streamed
from . import structs, views
from .structs import OTHER

Array = np.ndarray[Any, Any]

PIECE_SIZE = 8 << 20


@functools.lru_cache(maxsize=256)
def _name_of(dtype: np.dtype[Any]) -> str | None:
    """None unless a dataset can hold it."""
    return dtype.name if dtype.isnative and dtypes.to_numpy(dtype.name) is not None else None


def _dtype(name: str) -> np.dtype[Any]:
    if (dtype := dtypes.to_numpy(name)) is None:
        raise Unstorable(f"an array of {name}, which NumPy lacks")
    return dtype


def _holds(own: np.dtype[Any], saved: np.dtype[Any]) -> bool:
    """NumPy calls it safe to make a float64 of an int64."""
    return saved == own or (bool(np.can_cast(saved, own)) and saved.itemsize < own.itemsize)


def _in_c_order(array: Array) -> Iterator[Array]:
    for piece in pieces(array.shape, array.itemsize, PIECE_SIZE):
        yield np.ascontiguousarray(piece.of(array)).reshape(-1).view(np.uint8)


def _checked_dtype(file: File, node: Node, name: str) -> np.dtype[Any]:
    try:
        return _dtype(name)
    except Unstorable as why:
        path = file.paths_of([node.id or 0])[0]
        raise refusals.cannot_load(path, f"it is {why}", refusals.AS_TENSOR) from None


def read_aligned(file: File, nodes: list[Node]) -> dict[Node, Array]:
    """Arrays on the core's memory, which is aligned and on huge pages."""
    blocks = _core.allocate([("uint8", (node.nbytes,)) for node in nodes])
    made = {}
    for node, block in zip(nodes, blocks, strict=True):
        exporter = SimpleNamespace(__dlpack__=lambda block=block, **_: block)
        dtype = _checked_dtype(file, node, node.dtype)
        made[node] = np.from_dlpack(exporter).view(dtype).reshape(node.shape)
    file.read_into([(node.id, 0, node.nbytes, array.ctypes.data) for node, array in made.items()])
    return made


class Scalar(Value, Encodes, Decodes):
    name = "numpy_scalar"
    names_class = False

    _ATTRS: ClassVar = {"type": name}

    def narrow(self, obj: Any) -> Kind:
        return self if _name_of(obj.dtype) else OTHER

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        dtype = str(_name_of(obj.dtype))
        return Node(self._ATTRS, None, dtype, (), obj.nbytes, obj.tobytes())

    def split(self, obj: Any) -> Parts:
        return Parts({}, {})

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        node = entry.stored
        return np.frombuffer(decoder.raw(node), _dtype(node.dtype)).reshape(node.shape).copy()[()]


class Arrays(FindsViews, Encodes, Matches):
    name, library = "ndarray", "NumPy"
    base = np.ndarray
    is_matched = False

    _IN_C_ORDER, _IN_F_ORDER = {"type": name}, {"type": name, "order": "F"}

    def narrow(self, obj: Any) -> Kind:
        return self if _name_of(obj.dtype) else OTHER

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        encoder.shortcuts[np.ndarray] = self._node
        node: Any = self._node(obj)
        return encoder.remember(obj, node, path)

    def _node(self, array: Array) -> Node | None:
        dtype, flags, nbytes = _name_of(array.dtype), array.flags, array.nbytes
        if dtype is None:
            return None
        data: Any
        if nbytes <= atoms.LARGEST_INLINE:
            data = array.tobytes()
        elif flags.c_contiguous:
            data = InMemory(array.ctypes.data, array)
        else:
            data = Streamed(functools.partial(_in_c_order, array))
        is_fortran = flags.f_contiguous and not flags.c_contiguous
        attrs = self._IN_F_ORDER if is_fortran else self._IN_C_ORDER
        return Node(attrs, None, dtype, array.shape, nbytes, data)

    def spec(self, array: Any) -> Spec:
        strides = (
            None if array.flags.c_contiguous else tuple(s // array.itemsize for s in array.strides)
        )
        return Spec(_name_of(array.dtype) or "", array.shape, strides=strides)

    def describe(self, array: Any) -> str:
        return f"{self.name} {super().describe(array)}"

    def fits(self, node: Node, array: Any, *, any_shape: bool = False) -> bool:
        is_array = node.type in ("tensor", self.name, "numpy_scalar") and node.dtype != "string"
        return is_array and (any_shape or node.shape == array.shape)

    def match(self, planner: Planner, site: Site) -> None:
        """One that the caller gave is filled if it can hold the saved values exactly."""
        entry, array, pair = site.entry, site.obj, planner.find(site.obj)
        node = entry.node if entry else None
        if node is None or not site.is_given:
            planner.assign(self, site)
            return
        saved = dtypes.to_numpy(node.dtype) if self.fits(node, array, any_shape=True) else None
        fits = saved is not None and node.shape == array.shape and _holds(array.dtype, saved)
        is_expanded = any(
            n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
        )
        is_fillable = array.flags.writeable and not (is_expanded and array.size)
        # One array at two paths may have been two when it was saved.
        is_free = all(each.node is node for each in pair.entries)
        if fits and is_free and is_fillable:
            planner.assign(self, site)
        elif fits and not is_free and site.slot is None and site.last_resort is None:
            planner.report(tied(pair.paths[0], site.path))
        elif fits or saved is None or structs.may_be_replaced(planner, site):
            planner.replace(site)
        else:  # the caller's other names for it would go stale
            planner.report(rejection(self, site))

    def find_views(
        self, planner: Planner, fills: Sequence[Fill], replaced: Sequence[tuple[Node, Any]]
    ) -> dict[Node, Any]:
        return views.find(planner, self, fills, replaced)

    def equals(self, array: Any, saved: Any) -> bool:
        return bool(saved.astype(array.dtype).tobytes() == array.tobytes())

    def as_numpy(self, array: Any) -> Any:
        return array

    def is_finite(self, array: Any) -> bool:
        return bool(np.isfinite(array).all())

    def read(
        self, file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
    ) -> dict[Node, Any]:
        made = {}
        for node in (*as_stored, *specs):
            dtype = _checked_dtype(file, node, specs[node].dtype if node in specs else node.dtype)
            made[node] = np.empty(node.shape, dtype, "F" if node.attrs.get("order") == "F" else "C")
        self.fill(file, list(made.items()))
        return made

    def fill(self, file: File, pairs: Sequence[tuple[Node, Any]]) -> None:
        direct = []
        for node, array in pairs:
            if node.data is not None or not node.nbytes:
                array[...] = np.frombuffer(node.data or b"", _dtype(node.dtype)).reshape(node.shape)
            elif array.flags.c_contiguous and _name_of(array.dtype) == node.dtype:
                direct.append((node.id, 0, node.nbytes, array.ctypes.data))
            else:
                for piece in pieces(node.shape, dtypes.item_size(node.dtype), PIECE_SIZE):
                    room = np.empty(piece.shape, _dtype(node.dtype))
                    file.read_into([(node.id, piece.start, piece.size, room.ctypes.data)])
                    with np.errstate(over="ignore"):  # the engine refuses that
                        piece.of(array)[...] = room
        file.read_into(direct)

    def rows_of(self, array: Any, /) -> list[Any]:
        return list(map(np.ndarray.copy if array.ndim > 1 else np.array, array))

    def duplicate(self, wanted: Sequence[tuple[Any, str]]) -> list[Any]:
        made = [np.empty_like(array) for array, _ in wanted]
        copies = []
        for (old, _), new in zip(wanted, made, strict=True):
            if old.nbytes > atoms.LARGEST_INLINE and old.flags.c_contiguous:
                copies.append((new.ctypes.data, old.ctypes.data, old.nbytes))
            else:
                new[...] = old
        _core.copy(copies)
        return made


ARRAYS, SCALAR = Arrays(), Scalar()
