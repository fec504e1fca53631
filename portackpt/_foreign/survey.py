"""Walks an HDF5 file and makes a node of each object, leaving large data where it is."""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5t

from .. import _core
from .._errors import FormatError, LimitError, UnsupportedError
from .._format import atoms, names, paths
from .._format.node import Node
from . import edits, refusals, strings
from .datasets import Stored, dtype_of

CHECKSUMS = ".checksums"
_ORDER = ".order"
_BLOCK_SIZES = [1 << power for power in range(6, 25)]
# The core writes these itself.
_ROOT_ATTRIBUTES = ("format", "format_version", "portackpt_version")


class Survey:
    """Only in a file of ours do attributes, escapes and reserved names mean anything."""

    def __init__(self, file: Any, size: int) -> None:
        self._file, self._budget = file, refusals.Budget(size)
        self._nodes: dict[Any, Node | None] = {}  # by address; None while a group is being read
        self.is_ours = False
        self.block_size = _core.BLOCK_SIZE
        self.checksums: np.ndarray[Any, Any] = np.empty(0, np.uint32)
        self.first_blocks: dict[Node, int] = {}
        self.added: set[Node] = set()  # numeric datasets that an edit made

    def run(self) -> Node:
        with refusals.reading(""):
            group = h5o.open(self._file.id, b"/")
            refusals.check_links(group)
            attrs = _attributes(group)
            self.is_ours = attrs.get("format") == "portackpt"
            if self.is_ours and attrs.get("format_version") != 1:
                raise UnsupportedError(
                    f"the file has format version {attrs.get('format_version')} but this library "
                    "reads version 1; upgrade portackpt"
                )
            root = self._node(group, "", 0)
        root.attrs = {name: v for name, v in root.attrs.items() if name not in _ROOT_ATTRIBUTES}
        return root

    def _node(self, obj: Any, path: str, depth: int) -> Node:
        address = h5g.get_objinfo(obj).objno
        if address not in self._nodes:
            self._nodes[address] = None
            attrs = _attributes(obj) if self.is_ours else {}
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
                f"{path[:60]}... is nested more than {_core.MAX_DEPTH} levels deep; flatten it"
            )
        children: dict[str, Node] = {}
        for link in h5py.Group(group):
            raw = link if isinstance(link, bytes) else link.encode("utf-8", "surrogateescape")
            given = raw.decode("utf-8", "surrogateescape")
            below = paths.join(path, raw.decode(errors="replace"))
            name = self._name(given, below)
            if name in children:
                raise FormatError(f"{below} spells the same key as another name; rename it")
            with refusals.reading(below):
                if child := self._child(group, raw, below, depth + 1):
                    children[name] = child
        node = Node(attrs, children)
        if self.is_ours:
            table = children.pop(CHECKSUMS, None)
            if table is not None and not path:
                self._take_checksums(table)
            edits.put_in_order(node, "/".join(strings.to_list(children.pop(_ORDER, None))))
        return node

    def _name(self, given: str, path: str) -> str:
        if self.is_ours and (
            names.name_of(names.key_of(given)) == given
            or (given.startswith((".", "@=")) and _is_utf8(given))
        ):
            return given
        name = names.name_of(given)
        if name is None:
            raise LimitError(
                f"{path[:60]}... has a name of more than {_core.MAX_NAME_SIZE} bytes; rename it"
            )
        return name

    def _child(self, group: Any, link: bytes, path: str, depth: int) -> Node | None:
        try:
            obj = h5o.open(group, link)
        except (KeyError, RuntimeError) as error:
            if group.links.get_info(link).type != h5l.TYPE_SOFT:
                raise
            if "too many links" in str(error):
                raise refusals.cycle(path) from None
            return atoms.text("unsupported", "a soft link that leads nowhere")
        # A named datatype holds no value.
        return None if isinstance(obj, h5t.TypeID) else self._node(obj, path, depth)

    def _dataset(self, dataset: Any, attrs: dict[str, Any], path: str) -> Node:
        refusals.check_storage(dataset, path)
        shape, datatype = dataset.shape, dataset.get_type()
        if shape is None:
            return atoms.ENCODERS[type(None)](None)
        self._budget.charge(dataset, path)
        first_block, true_shape = attrs.pop("first_block", None), attrs.pop("shape", None)
        annotation = attrs.pop("dtype", None)
        if datatype.get_class() == h5t.OPAQUE:
            annotation = _attributes(dataset).get("dtype")
        if datatype.get_class() == h5t.STRING:
            if "type" not in attrs or datatype.is_variable_str():
                node = strings.read(dataset)
                node.attrs = {**node.attrs, **attrs}
                return node
            dtype, read_as = "string", datatype.copy()
        elif found := dtype_of(datatype, annotation):
            dtype, read_as = found
        else:
            return atoms.text("unsupported", "a dataset whose datatype is neither number nor text")
        if isinstance(true_shape, tuple) and math.prod(true_shape) == math.prod(shape):
            shape = tuple(map(abs, true_shape))
        stored, nbytes = Stored(dataset, read_as, path), math.prod(shape) * read_as.get_size()
        node = Node(attrs, None, dtype, shape, nbytes, stored)
        if isinstance(first_block, int):
            self.first_blocks[node] = first_block
        elif self.is_ours and node.is_dense and "device" not in attrs:
            self.added.add(node)
        if dtype == "string" or (not node.is_dense and nbytes <= atoms.LARGEST_INLINE):
            raw = stored.whole(self._file)
            is_inline = nbytes <= atoms.LARGEST_INLINE and node not in self.first_blocks
            node.data = raw if is_inline else memoryview(raw)
        return node

    def _take_checksums(self, table: Node) -> None:
        """Without a usable table, every dataset that had checksums fails them."""
        block_size = table.attrs.get("block_size")
        if table.dtype == "uint32" and table.is_dense and block_size in _BLOCK_SIZES:
            self.block_size = block_size
            self.checksums = np.frombuffer(table.data.whole(self._file), "<u4")


def _is_utf8(text: str) -> bool:
    return not any("\ud800" <= letter <= "\udfff" for letter in text)


def _attributes(obj: Any) -> dict[str, Any]:
    """Those that the format can hold: texts, integers and lists of integers."""
    manager = h5py.AttributeManager(h5py.HLObject(obj))
    kept: dict[str, Any] = {}
    for name in manager:
        attribute = manager.get_id(name)
        kind, shape = attribute.get_type().get_class(), attribute.shape
        if not (isinstance(name, str) and _is_utf8(name)) or shape is None:
            continue
        if kind == h5t.STRING and shape == ():
            value = manager[name]
            text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
            if _is_utf8(text) and "\0" not in text and len(text) <= _core.MAX_NAME_SIZE:
                kept[name] = text
        elif kind in (h5t.INTEGER, h5t.ENUM) and len(shape) <= 1 and sum(shape) <= _core.MAX_RANK:
            numbers = np.asarray(manager[name]).astype(np.int64).tolist()
            kept[name] = tuple(numbers) if shape else numbers
    return kept
