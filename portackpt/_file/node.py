"""One HDF5 object, as the core reads and writes it. spec/format.md gives the meanings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import FormatError

# Reserved names.
ATTRIBUTES = ".attributes"
COLUMN = ".column"
INFO = ".info"
KEYS = ".keys"
CONTEXT = ".context"
METADATA = ".metadata"
OBJECT = ".object"
PLAIN = ".plain"
POSITION = ".position"
RANKS = ".ranks"
STATE = ".state"
TENSORS = ".tensors"
UNOWNED = ".unowned"
VALUE = ".value"
# Under a module's `.object`, these say which of its parts are no plain attributes.
MEMBER_LISTS = (".parameters", ".buffers", ".modules")

# An attribute of the `none` that stands for a secret.
WITHHELD = "withheld"

# An attribute of a module's entry in `_metadata`: the state dict was made of a pickled module.
WHOLE_MODULE = "whole_module"

# Attributes of the root that describe the file rather than the tree.
WRITTEN_BY_CORE = frozenset({"format", "format_version", "portackpt_version"})
REQUIRED_FEATURES = "required_features"
OF_THE_FILE = WRITTEN_BY_CORE | {REQUIRED_FEATURES}

# An attribute of a dataset that was a DTensor.
PLACEMENTS = "placements"

# Attributes of a dataset that say how its tensor lay in memory, and with which others.
LAYOUT = ("strides", "storage", "storage_offset")

COLUMNS = "columns"  # the type of a sequence that is stored as columns

# Groups that stand for one tensor.
TENSOR_GROUPS = frozenset({"sparse", "quantized", "uninitialized"})
SEQUENCES = frozenset(
    {"list", "tuple", "size", "deque", "set", "frozenset", "list_config", "tuple_config"}
)


class Node:
    """A group has `children`; a dataset has a `dtype`, a `shape` and `nbytes`.

    `data` is the bytes of an inline dataset. Otherwise it is None in a file that is being read, and
    where to get them (see writer.py) in one that is being written. Nodes may share one `attrs`, so
    it is replaced rather than changed.
    """

    __slots__ = ("attrs", "children", "data", "dtype", "id", "nbytes", "shape")

    def __init__(
        self,
        attrs: dict[str, Any],
        children: dict[str, Node] | None = None,
        dtype: str = "",
        shape: tuple[int, ...] = (),
        nbytes: int = 0,
        data: Any = None,
    ) -> None:
        self.attrs = attrs
        self.children = children
        self.dtype = dtype
        self.shape = shape
        self.nbytes = nbytes
        self.data = data
        self.id: int | None = None

    @property
    def type(self) -> str:
        if "type" in self.attrs:
            return str(self.attrs["type"])
        return "tensor" if self.children is None else "dict"

    @property
    def is_dense(self) -> bool:
        return self.children is None and "type" not in self.attrs

    @property
    def is_dense_array(self) -> bool:
        """A dense tensor or a NumPy array. Either can fill the other."""
        return self.children is None and self.attrs.get("type", "ndarray") == "ndarray"

    @property
    def is_meta(self) -> bool:
        """A tensor that was on the meta device, and so has a shape but no values."""
        return self.type == "uninitialized" and "shape" in self.attrs

    @property
    def is_tensor(self) -> bool:
        return self.is_dense or self.type in TENSOR_GROUPS

    @property
    def is_subclass(self) -> bool:
        """A tensor that its class makes of other tensors, which have paths below it."""
        has_shape = self.children is not None and "shape" in self.attrs
        return has_shape and self.type in ("tensor_subclass", "registered")

    @property
    def is_array(self) -> bool:
        return self.is_tensor or self.type in ("ndarray", "numpy_other") or self.is_subclass

    @property
    def device(self) -> str:
        return str(self.attrs.get("device", "cpu"))

    @property
    def is_leaf(self) -> bool:
        """Whether paths end here."""
        return self.children is None or self.type in TENSOR_GROUPS

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        shape = self.attrs.get("shape", self.shape)
        return shape if isinstance(shape, tuple) else ()

    def get(self, name: str) -> Node | None:
        return self.children.get(name) if self.children else None

    def at(self, path: str) -> Node | None:
        node: Node | None = self
        for name in path.split("/") if path else ():
            node = node.children.get(name) if node and node.children else None
        return node

    def record(self, name: str) -> Node | None:
        """What makes the tensor linked under `name` an object of its own, if anything."""
        records = self.get(TENSORS)
        return records.get(name) if records else None

    def items(self) -> Iterator[tuple[str, Node]]:
        """The children that paths go through."""
        for name, child in (self.children or {}).items():
            if name[0] != "." or name in (POSITION, VALUE):
                yield name, child


class Folded(Mapping[str, Node]):
    """Children that are made only when they are asked for. A search can often do without them."""

    __hash__ = object.__hash__

    stored: Node  # their group, as the file has it

    def held(self) -> Iterator[Node]:
        """The stored nodes that hold their values."""
        raise NotImplementedError


def is_folded(node: Node) -> bool:
    return node.children is not None and type(node.children) is not dict


def as_stored(node: Node) -> Node:
    children: Any = node.children
    return children.stored if is_folded(node) else node


def item_count(group: Node) -> int:
    """Of a sequence."""
    if not is_folded(group):
        return sum(1 for _ in group.items())
    children: Any = group.children
    return int(children.column.rows)


def descend(node: Node, steps: list[str], attrs: dict[str, Any]) -> Node:
    """The group at the end of these steps. Those that are absent are made, with these `attrs`."""
    for step in steps:
        children: Any = node.children
        node = children.setdefault(step, Node(attrs, {}))
    return node


def nodes_under(root: Node) -> Iterator[Node]:
    """`root` and each stored node below it once, under any name. `paths.walk` gives paths."""
    yield root
    seen, pending = {root}, [root]
    while pending:
        for child in (as_stored(pending.pop()).children or {}).values():
            if child not in seen:
                seen.add(child)
                yield child
                if child.children is not None:
                    pending.append(child)


def datasets_under(root: Node) -> list[Node]:
    return [node for node in nodes_under(root) if node.children is None]


def holds_arrays(root: Node) -> bool:
    """Whether there is an array or a generator in it. References are not followed."""
    return any(node.is_array or node.type.endswith("_generator") for node in nodes_under(root))


def malformed(path: str, problem: str) -> FormatError:
    return FormatError(
        f"{path or 'the root'} breaks the format: {problem}",
        "report this as a bug in the program that wrote the file",
    )
