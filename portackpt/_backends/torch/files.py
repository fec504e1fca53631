"""Writes torch's two formats. `torch.save` needs every tensor at once, on its real device."""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from ..._engine import registry
from ..._engine.decode import Decoder
from ..._engine.kind import Role
from ..._engine.leaf import CPU, META
from ..._engine.options import Options
from ..._engine.placement import Placement, Want
from ..._errors import UnsupportedError
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import TENSOR_GROUPS, Node
from ..._file.streaming import PieceReader
from ..._storage import archives
from ..rng import RNG
from . import composite, reading, torch_private

SavedTensors = list[tuple[Node, torch.Tensor]]


class MetaTree:
    """Dense tensors are on the meta device, with the strides and the sharing that were saved."""

    def __init__(self, top: Entry) -> None:
        decoder = Decoder(top.file, Options(placement=Placement(CPU), rebuild=False))
        survey = decoder.survey
        survey.add(top)
        decoder.check()
        # torch needs the values of a sparse or quantized tensor to make it, and so of a generator.
        composites = [
            node for node in survey.groups if node.type in TENSOR_GROUPS and not node.is_meta
        ]
        needed = {part for node in composites for _, part in node.items()}
        tensors = [node for node in survey.arrays if node.is_dense]
        needed.update(node for node, role in survey.roles.items() if role is Role.HOST)
        leaf = registry.leaf("tensor", "a torch file")
        decoder.arrays.wants = {n: Want(CPU if n in needed else META, leaf) for n in tensors}
        decoder.read()
        # By the identity of a storage. Its tensors are held, so that no other gets that identity.
        self.tensors_on: dict[int, SavedTensors] = {}
        for node in tensors:
            self._place(node, decoder.arrays.loaded[node])
        self.tree = decoder.decode(top)
        decoder.finish()
        for node in decoder.made.keys() & composites:
            for name, part in composite.split(decoder.made[node])[1].items():
                self._place(node.get(name) or node, part)

    def _place(self, node: Node, tensor: torch.Tensor) -> None:
        identity = torch_private.storage_identity(tensor)
        self.tensors_on.setdefault(identity, []).append((node, tensor))


_PROTOCOL = 2  # the only one that a weights-only load knows
_OLD_SYSTEM = {
    "protocol_version": torch.serialization.PROTOCOL_VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}


class _SavedStorage:
    def __init__(self, key: str, memory: Any, dtype: torch.dtype, tensors: SavedTensors) -> None:
        self.key, self.memory, self.dtype, self.tensors = key, memory, dtype, tensors
        self.device = tensors[0][0].device if tensors else "cpu"
        self.count: int = memory.nbytes() // dtype.itemsize


class _Pickler(pickle.Pickler):
    def __init__(self, out: IO[bytes], tree: MetaTree, *, is_old: bool) -> None:
        super().__init__(out, _PROTOCOL)
        self._tree, self._is_old = tree, is_old
        self.storages: dict[tuple[int, bool], _SavedStorage] = {}

    def _storage(self, memory: Any, dtype: torch.dtype, *, is_quantized: bool) -> _SavedStorage:
        """A storage has one dtype in the file. Bytes serve any tensor that is not quantized."""
        view = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
        identity = torch_private.storage_identity(view)
        key = identity, is_quantized
        if key not in self.storages:
            tensors = self._tree.tensors_on.get(identity, [])
            is_uniform = is_quantized or all(tensor.dtype == dtype for _, tensor in tensors)
            if not (is_uniform and torch_private.storage_class(dtype)):
                dtype = torch.uint8
            self.storages[key] = _SavedStorage(str(len(self.storages)), memory, dtype, tensors)
        return self.storages[key]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_quantized:
            if obj.is_meta and torch_private.storage_identity(obj) not in self._tree.tensors_on:
                return NotImplemented  # it was a meta tensor when it was saved
            storage = self._storage(obj.untyped_storage(), obj.dtype, is_quantized=False)
            return torch_private.reduce_tensor(obj, storage, is_typed=storage.dtype == obj.dtype)
        if isinstance(obj, RNG):  # or the file could be read only where portackpt is installed
            return dict, (), None, None, iter(obj.state_dict().items())
        return NotImplemented

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.storage.TypedStorage):
            obj = self._storage(torch_private.untyped(obj), obj.dtype, is_quantized=True)
        if not isinstance(obj, _SavedStorage):
            return None
        saved = "storage", torch_private.storage_class(obj.dtype), obj.key, obj.device, obj.count
        return (*saved, None) if self._is_old else saved


def write(top: Entry, reader: PieceReader, out: IO[bytes], *, is_old: bool) -> None:
    tree, pickled = MetaTree(top), io.BytesIO()
    pickler = _Pickler(pickled, tree, is_old=is_old)
    try:
        pickler.dump(tree.tree)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnsupportedError(
            f"the checkpoint holds a value that torch's format cannot store ({error})",
            "load the checkpoint, remove that value, and pass the rest to torch.save",
        ) from error
    storages = {each: _pieces(top.file, reader, each) for each in pickler.storages.values()}
    (_write_old if is_old else _write_zip)(out, pickled.getvalue(), storages)


def _write_zip(
    out: IO[bytes], pickled: bytes, storages: dict[_SavedStorage, Iterator[Any]]
) -> None:
    members = {
        archives.TORCH_PICKLE: [pickled],
        "byteorder": [b"little"],
        **{f"data/{storage.key}": pieces for storage, pieces in storages.items()},
        "version": [b"3\n"],
    }
    with zipfile.ZipFile(out, "w") as archive:
        for name, pieces in members.items():
            with archives.add_member(archive, f"archive/{name}") as member:
                member.writelines(pieces)


def _write_old(
    out: IO[bytes], pickled: bytes, storages: dict[_SavedStorage, Iterator[Any]]
) -> None:
    for value in torch.serialization.MAGIC_NUMBER, _OLD_SYSTEM["protocol_version"], _OLD_SYSTEM:
        pickle.dump(value, out, _PROTOCOL)
    out.write(pickled)
    pickle.dump([storage.key for storage in storages], out, _PROTOCOL)
    for storage, pieces in storages.items():
        out.write(struct.pack("<q", storage.count))
        out.writelines(pieces)


def _pieces(file: File, reader: PieceReader, storage: _SavedStorage) -> Iterator[Any]:
    """Only a storage that no one tensor fills in C order has to be in memory whole."""
    memory, tensors = storage.memory, storage.tensors
    if memory.device.type == "meta":
        for node, tensor in tensors:
            if node.nbytes == memory.nbytes() and tensor.is_contiguous():
                yield from (piece.data for piece in reader.pieces([node]))
                return
        memory = torch.zeros(memory.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
        reading.fill(file, [(node, _moved(tensor, memory)) for node, tensor in tensors])
    yield torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory).numpy().data


def _moved(tensor: torch.Tensor, memory: torch.UntypedStorage) -> torch.Tensor:
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return blank.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
