"""`Leaf`: one family of arrays. Whatever touches their memory takes many at once."""

from __future__ import annotations

import copy
import enum
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._file import dtypes
from .._file.entry import Entry
from .._file.file import File
from .._file.node import Node
from .._file.share import Share
from .kind import Kind, Parts

CPU, META = "cpu", "meta"


class Spec(NamedTuple):
    """An array without its values."""

    dtype: str  # as spec/format.md names it, such as "float32"
    shape: tuple[int, ...]
    device: str = CPU
    strides: tuple[int, ...] | None = None  # in elements; None is C order
    storage: Any = None  # equal for arrays that overlap
    offset: int = 0  # in elements
    share: Share | None = None  # if so, `shape` is that of this rank's box


class Memory(enum.Enum):
    """What new arrays on the CPU lie in."""

    FASTEST = enum.auto()
    ORDINARY = enum.auto()  # as from the library's own constructors
    MAPPED = enum.auto()
    PINNED = enum.auto()


class Leaf(Kind):
    """A kind for one library's arrays. Each is stored as a dense tensor that names its family.

    A new family needs a `name`, a `base`, `spec`, `pieces` and `read`:

        import numpy as np

        from portackpt._engine import registry
        from portackpt._engine.leaf import Leaf, Spec

        class Grid:  # some library's immutable array
            def __init__(self, values):
                self.values = np.array(values)

        class Grids(Leaf):
            name, base = "grid", Grid

            def spec(self, array):
                return Spec(array.values.dtype.name, array.values.shape)

            def pieces(self, array):
                yield array.values.tobytes()

            def read(self, file, as_stored, specs, memory):
                saved = {node: np.empty(node.shape, node.dtype) for node in (*as_stored, *specs)}
                file.read_into([(n.id, 0, n.nbytes, a.ctypes.data) for n, a in saved.items()])
                return {
                    node: Grid(values.astype(specs[node].dtype) if node in specs else values)
                    for node, values in saved.items()
                }

        registry.add([Grids()])

    `load` then returns a Grid where one was saved. `restore` checks the shape and puts a new Grid
    of the target's dtype in the old one's place, also where the file has a tensor. `Kind` says
    where the code goes.

    A family whose arrays can be written is also `Fillable`, and `restore` then fills them in place.
    `Trainable` is for arrays that have devices and gradients.
    """

    opaque = True
    is_matched = True
    mutable = False  # only `Trainable` arrays are objects that others are bound to
    library = "this family"  # for messages
    default_device = CPU  # of one that is not `Trainable`, unless another is asked for

    def split(self, obj: Any, /) -> Parts:
        """What it holds besides its values."""
        return Parts({}, {})

    def spec(self, array: Any, /) -> Spec:
        """Its dtype and shape, and its strides and device if it has such."""
        raise NotImplementedError

    def pieces(self, array: Any) -> Iterator[Any]:
        """Buffers that together hold its values, little-endian and in C order."""
        raise NotImplementedError

    def read(
        self, file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
    ) -> dict[Node, Any]:
        """A new array for each node, in as few calls to `file` as possible.

        Those `as_stored` are wanted on the CPU, in C order and with their node's dtype. The others
        are wanted as their `specs` say. `memory` is a preference that a family may ignore.
        """
        raise NotImplementedError

    def store(self, array: Any) -> Node:
        """Its dataset. A family overrides this to have the core write from the array's memory."""
        from .._file.writer import Streamed  # it imports NumPy, which `inspect` does without

        dtype, shape = self.spec(array)[:2]
        data = Streamed(functools.partial(self.pieces, array))
        nbytes = math.prod(shape) * dtypes.item_size(dtype)
        return Node({"family": self.name}, None, dtype, shape, nbytes, data)

    def fits(self, node: Node, array: Any, /, *, any_shape: bool = False) -> bool:
        """Whether the saved values can take the array's place, and stay floats or integers."""
        dtype, shape = self.spec(array)[:2]
        return (
            node.children is None
            and node.type in ("tensor", "ndarray")
            and dtypes.to_numpy(node.dtype) is not None
            and dtypes.keeps_kind(node.dtype, dtype)
            and (any_shape or node.shape == shape)
        )

    def duplicate(self, wanted: Sequence[tuple[Any, str]]) -> list[Any]:
        """A copy of each array on its device, without what `split` gives."""
        return [copy.deepcopy(array) for array, _ in wanted]

    def rows_of(self, array: Any, /) -> list[Any]:
        """An array for each index of its first dimension. None of them shares memory."""
        return list(array)

    def device(self, array: Any, /) -> str:
        return CPU

    def share_of(self, array: Any, path: str, /) -> Share | None:
        """The box that this rank holds, if the array is sharded. `spec` describes the whole."""
        return None

    def share_like(self, array: Any, shape: tuple[int, ...], path: str, /) -> Share | None:
        """For a new array of this shape that is to be sharded as `array` is, if that is."""
        return None

    def describe(self, array: Any) -> str:
        return dtypes.describe(*self.spec(array)[:2])

    def is_finite(self, array: Any) -> bool:
        """A quick yes if an array of floats has no infinity and no NaN."""
        return False


class Fillable(Leaf):
    """Arrays that `restore` fills in place, so that every view of one sees the saved values.

    Such a family derives from this in place of `Leaf`, and also needs `fill`. For the Grid there:

        def fill(self, file, pairs):
            saved = self.read(file, [node for node, _ in pairs], {}, None)
            for node, array in pairs:
                array.values[...] = saved[node].values

    Only an array that the caller put in the tree is filled. One in an attribute gets new memory,
    since other code may be using the old.
    """

    def fill(self, file: File, pairs: Sequence[tuple[Node, Any]]) -> None:
        """Read each node into its array, which `fits` it, converting the dtype if they differ.

        For a sharded array, the node is this rank's box.
        """
        raise NotImplementedError

    def equals(self, array: Any, saved: Any, /) -> bool:
        """A yes means that `saved`, a new array on the CPU, has its bits once it has its dtype."""
        return False

    def as_numpy(self, array: Any) -> Any:
        """A NumPy array on the same memory, or None. Overlaps with NumPy's are found by it."""
        return None

    def from_numpy(self, values: Any, /) -> Any:
        """The reverse of `as_numpy`."""
        return values


class Trainable(Fillable):
    """Arrays that are objects: they have devices and gradients, and optimizers are bound to one."""

    mutable = True

    def is_trained(self, array: Any) -> bool:
        """Whether it is a parameter, or a gradient is accumulated in it."""
        raise NotImplementedError

    def detach(self, array: Any, /) -> Any:
        """The array as a state dict has it."""
        raise NotImplementedError

    def memory_of(self, array: Any) -> tuple[Any, int] | None:
        """Something that is equal for views of one allocation, and where this one starts in it."""
        raise NotImplementedError

    def is_like(self, entry: Entry, array: Any) -> bool:
        """A quick yes for the usual array: it fits, and there is nothing to check or to report."""
        return False

    def check_target(self, array: Any, path: str, /) -> None:
        """Raises if `restore` cannot give this array values that it would then use."""

    def device_for_meta(self, array: Any, /) -> str | None:
        """Where a meta array has to get its memory, if that is not up to the file."""
        return None

    def resize(self, node: Node, array: Any, /) -> None:
        """Give the array the node's shape, just before it is filled."""
        raise NotImplementedError


class HasDevices(Leaf):
    """The family whose library says which devices there are."""

    def probe(self, device: Any) -> str:
        """The device's full name. Raises ValueError, saying why, if it cannot be used."""
        raise NotImplementedError

    def from_bytes(self, raw: Any, dtype: str, device: str) -> Any:
        """An array on the memory of `raw`, whose last dimension holds the bytes of one element."""
        raise NotImplementedError

    def storage_of_size(self, nbytes: int) -> Any:
        """What a `map_location` function is called with."""
        raise NotImplementedError


def is_trained(kind: Kind, obj: Any) -> bool:
    return isinstance(kind, Trainable) and kind.is_trained(obj)


def memory_of(kind: Kind, obj: Any) -> tuple[Any, int] | None:
    return kind.memory_of(obj) if isinstance(kind, Trainable) else None
