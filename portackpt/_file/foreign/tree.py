"""Walks an HDF5 file and makes a node of each object, leaving large data where it is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from h5py import h5d, h5g, h5o, h5r, h5t

from ... import _core
from ..._errors import FormatError, LimitError, UnsupportedError
from .. import atoms, names, paths
from ..node import WRITTEN_BY_CORE, Node
from . import edits, links, refusals, values
from .datasets import dtype_of, offset_of, streamed

CHECKSUMS = ".checksums"
_ORDER = ".order"
_BLOCK_SIZES = [1 << power for power in range(6, 25)]


class ForeignTree:
    """Only in a file of ours do attributes, escapes and reserved names mean anything."""

    def __init__(self, file: Any, size: int) -> None:
        self._file, self._size, self._size_limit = file, size, refusals.SizeLimit(size)
        self._nodes: dict[Any, Node | None] = {}  # by address; None while a group is being read
        self._is_closed = False  # whether the file is known to have no external link
        self.is_ours = False
        self.block_size = _core.BLOCK_SIZE
        self.checksums: np.ndarray[Any, Any] = np.empty(0, np.uint32)
        self.first_blocks: dict[Node, int] = {}
        self.added: set[Node] = set()  # numeric datasets that an edit made
        self.dropped: list[str] = []  # what no node can hold
        # Empty stand-ins for the datasets that need no copy, with their true shapes and offsets.
        self.in_place: dict[Node, tuple[tuple[int, ...], int]] = {}

    def run(self) -> Node:
        with refusals.reading(""):
            group = h5o.open(self._file.id, b"/")
            attrs, _ = values.attributes_of(group)
            self.is_ours = attrs.get("format") == "portackpt"
            if self.is_ours and attrs.get("format_version") != 1:
                raise UnsupportedError(
                    f"the file has format version {attrs.get('format_version')} but this library "
                    "reads version 1",
                    "upgrade portackpt",
                )
            root = self._node(group, "", 0)
        root.attrs = {name: v for name, v in root.attrs.items() if name not in WRITTEN_BY_CORE}
        return root

    def _node(self, obj: Any, path: str, depth: int) -> Node:
        address = h5g.get_objinfo(obj).objno
        if address not in self._nodes:
            self._nodes[address] = None
            attrs, dropped = values.attributes_of(obj) if self.is_ours else ({}, [])
            self.dropped += [f"the attribute {name} of {paths.shown(path)}" for name in dropped]
            if isinstance(obj, h5d.DatasetID):
                self._nodes[address] = self._dataset(obj, attrs, path)
            else:
                self._nodes[address] = self._group(obj, attrs, path, depth)
        node = self._nodes[address]
        if node is None:
            raise refusals.cycle(path)
        return node

    def _group(self, group: Any, attrs: dict[str, Any], path: str, depth: int) -> Node:
        if depth > _core.MAX_DEPTH:
            raise LimitError(
                f"{path[:60]}... is nested more than {_core.MAX_DEPTH} levels deep", "flatten it"
            )
        children: dict[str, Node] = {}
        for link in links.listed(group, path):
            name = self._name(link.name.decode(errors="surrogateescape"), link.path)
            if name in children:
                raise FormatError(
                    f"{link.path} would get the same key as another name in its group", "rename it"
                )
            with refusals.reading(link.path):
                if child := self._child(group, link, depth + 1):
                    children[name] = child
        node = Node(attrs, children)
        if self.is_ours:
            table = children.pop(CHECKSUMS, None)
            if table is not None and not path:
                self._take_checksums(table)
            edits.put_in_order(node, "/".join(values.to_list(children.pop(_ORDER, None))))
        return node

    def _name(self, given: str, path: str) -> str:
        if self.is_ours and (
            names.name_of(names.key_of(given)) == given
            or (given.startswith((".", "@=")) and values.is_utf8(given))
        ):
            return given
        name = names.name_of(given)
        if name is None:
            raise LimitError(
                f"{path[:60]}... has a name of more than {_core.MAX_NAME_SIZE} bytes", "rename it"
            )
        return name

    def _child(self, group: Any, link: links.Link, depth: int) -> Node | None:
        if link.address is not None:
            obj = h5r.dereference(link.reference, self._file.id)
        else:
            if not self._is_closed:
                links.refuse_external(h5o.open(self._file.id, b"/"))
                self._is_closed = True
            try:
                obj = h5o.open(group, link.name)
            except (KeyError, RuntimeError) as error:
                if "too many links" in str(error):
                    raise refusals.cycle(link.path) from None
                return self._marked(link.path, "a soft link that leads nowhere")
        if isinstance(obj, h5t.TypeID):  # a named datatype holds no value
            self.dropped.append(link.path)
            return None
        return self._node(obj, link.path, depth)

    def _marked(self, path: str, why: str) -> Node:
        self.dropped.append(path)
        return atoms.text("unsupported", why)

    def _dataset(self, dataset: Any, attrs: dict[str, Any], path: str) -> Node:
        refusals.check_storage(dataset, path)
        shape, datatype = dataset.shape, dataset.get_type()
        if shape is None:
            return atoms.ENCODERS[type(None)](None)
        self._size_limit.charge(dataset, path)
        first_block, true_shape = attrs.pop("first_block", None), attrs.pop("shape", None)
        annotation = attrs.pop("dtype", None)
        if datatype.get_class() == h5t.OPAQUE:
            annotation = values.attributes_of(dataset)[0].get("dtype")
        if datatype.get_class() == h5t.STRING:
            if "type" not in attrs or datatype.is_variable_str():
                node = values.strings_in(dataset)
                node.attrs = {**node.attrs, **attrs}
                return node
            dtype, read_as = "string", datatype.copy()
        elif found := dtype_of(datatype, annotation):
            dtype, read_as = found
        else:
            return self._marked(path, "a dataset whose datatype is neither number nor text")
        if isinstance(true_shape, tuple) and math.prod(true_shape) == math.prod(shape):
            shape = tuple(map(abs, true_shape))
        nbytes = math.prod(shape) * read_as.get_size()
        # In a file of ours, the copy's checksums show which datasets were edited.
        if not self.is_ours and (offset := offset_of(dataset, read_as, nbytes, self._size)):
            self.in_place[node := Node(attrs, None, dtype, (0, *shape[1:]), 0, b"")] = shape, offset
            return node
        node = Node(attrs, None, dtype, shape, nbytes, streamed(self._file, dataset, read_as, path))
        if isinstance(first_block, int):
            self.first_blocks[node] = first_block
        elif self.is_ours and node.is_dense and "device" not in attrs:
            self.added.add(node)
        if self.is_ours and path.endswith("/.segments"):  # a delta's table is always inline
            node.data = b"".join(node.data.pieces())
        elif dtype == "string" or (not node.is_dense and nbytes <= atoms.LARGEST_INLINE):
            raw = b"".join(node.data.pieces())
            is_inline = nbytes <= atoms.LARGEST_INLINE and node not in self.first_blocks
            node.data = raw if is_inline else memoryview(raw)
        return node

    def _take_checksums(self, table: Node) -> None:
        """Without a usable table, every dataset that had checksums fails them."""
        block_size = table.attrs.get("block_size")
        if table.dtype == "uint32" and table.is_dense and block_size in _BLOCK_SIZES:
            self.block_size = block_size
            self.checksums = np.frombuffer(b"".join(table.data.pieces()), "<u4")
