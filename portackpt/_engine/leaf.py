"""`Leaf`: one family of arrays. For speed, the methods that read or copy take many arrays."""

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
    """A description of an array: everything about it except its values."""

    dtype: str  # as spec/format.md names it, such as "float32"
    shape: tuple[int, ...]
    device: str = CPU
    strides: tuple[int, ...] | None = None  # in elements; None is C order
    storage: Any = None  # equal for arrays that overlap
    offset: int = 0  # in elements
    share: Share | None = None  # if so, `shape` is that of this rank's box


class Memory(enum.Enum):
    """The sort of memory in which new arrays on the CPU are allocated."""

    FASTEST = enum.auto()
    ORDINARY = enum.auto()  # as from the library's own constructors
    MAPPED = enum.auto()
    PINNED = enum.auto()


class Leaf(Kind):
    """A kind for one library's arrays. Each is stored as a dense tensor that names its family.

    A new family describes an array with `spec`, gives its bytes with `pieces`, and makes new arrays
    with `read`. Like any kind, it also needs a `name` and a `base`:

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

    `load` then returns a Grid wherever one was saved. `restore` checks the shape, and replaces the
    target's Grid by a new one of the same dtype, even if the file has a torch tensor there. The
    docstring of `Kind` says where the code goes.

    If the library's arrays can be written to, derive from `Fillable`, and `restore` fills them in
    place. If they also have devices and gradients, derive from `Trainable`.
    """

    opaque = True
    is_matched = True
    mutable = False  # only `Trainable` arrays are objects that others are bound to
    library = "this family"  # the library's name in messages
    default_device = CPU  # where new arrays go by default, if the family is not `Trainable`

    def split(self, obj: Any, /) -> Parts:
        """Return what the array holds besides its values, such as attributes."""
        return Parts({}, {})

    def spec(self, array: Any, /) -> Spec:
        """Return the array's dtype and shape, and its strides and device if it has them."""
        raise NotImplementedError

    def pieces(self, array: Any) -> Iterator[Any]:
        """Yield buffers that together hold the array's values, little-endian and in C order."""
        raise NotImplementedError

    def read(
        self, file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
    ) -> dict[Node, Any]:
        """Return a new array for each node, making as few calls to `file` as possible.

        The nodes in `as_stored` are wanted on the CPU, in C order and with their saved dtype. Those
        in `specs` are wanted as their spec says. `memory` is a preference that a family may ignore.
        """
        raise NotImplementedError

    def store(self, array: Any) -> Node:
        """Return the array's dataset. Override this to write straight from the array's memory."""
        from .._file.writer import Streamed  # it imports NumPy, which `inspect` does without

        dtype, shape = self.spec(array)[:2]
        data = Streamed(functools.partial(self.pieces, array))
        nbytes = math.prod(shape) * dtypes.item_size(dtype)
        return Node({"family": self.name}, None, dtype, shape, nbytes, data)

    def fits(self, node: Node, array: Any, /, *, any_shape: bool = False) -> bool:
        """Whether the saved values have the array's shape, and a dtype that it can take.

        Floats do not fit an array of integers, and complex values do not fit a real one.
        `any_shape` skips the check of the shape.
        """
        dtype, shape = self.spec(array)[:2]
        return (
            node.children is None
            and node.type in ("tensor", "ndarray")
            and dtypes.to_numpy(node.dtype) is not None
            and dtypes.keeps_kind(node.dtype, dtype)
            and (any_shape or node.shape == shape)
        )

    def duplicate(self, wanted: Sequence[tuple[Any, str]]) -> list[Any]:
        """Return a copy of each array on the device given with it, without its `split` parts."""
        return [copy.deepcopy(array) for array, _ in wanted]

    def rows_of(self, array: Any, /) -> list[Any]:
        """Return an array for each index of the first dimension. They must not share memory."""
        return list(array)

    def device(self, array: Any, /) -> str:
        """Return the name of the array's device."""
        return CPU

    def share_of(self, array: Any, path: str, /) -> Share | None:
        """Return the box of a sharded array that this rank holds, or None if it is not sharded.

        `spec` still describes the whole array.
        """
        return None

    def share_like(self, array: Any, shape: tuple[int, ...], path: str, /) -> Share | None:
        """Return this rank's box of a new array of `shape` that is sharded as `array` is.

        The result is None if `array` is not sharded.
        """
        return None

    def describe(self, array: Any) -> str:
        """Return a description for messages, such as "float32[8, 8]"."""
        return dtypes.describe(*self.spec(array)[:2])

    def is_finite(self, array: Any) -> bool:
        """Return True if a quick check shows that there is no infinity or NaN. False is safe."""
        return False


class Fillable(Leaf):
    """A family whose arrays `restore` fills in place, so that their views see the saved values.

    Such a family derives from this class instead of `Leaf`, and also needs `fill`. For the Grid in
    the example of `Leaf`, that is:

        def fill(self, file, pairs):
            saved = self.read(file, [node for node, _ in pairs], {}, None)
            for node, array in pairs:
                array.values[...] = saved[node].values

    Only an array that the caller put in the tree is filled. An array in an attribute gets new
    memory, because other code may be using its old memory.
    """

    def fill(self, file: File, pairs: Sequence[tuple[Node, Any]]) -> None:
        """Read each node into its array, converting the dtype if they differ.

        The engine has checked each pair with `fits`. For a sharded array, the node is this rank's
        box.
        """
        raise NotImplementedError

    def equals(self, array: Any, saved: Any, /) -> bool:
        """Return True if filling `array` from `saved` would change no bit. False is safe.

        `saved` is a new array on the CPU, and may have another dtype.
        """
        return False

    def as_numpy(self, array: Any) -> Any:
        """Return a NumPy view of the array, or None. It shows overlaps with NumPy's own arrays."""
        return None

    def from_numpy(self, values: Any, /) -> Any:
        """Return an array of this family on the memory of a NumPy array."""
        return values


class Trainable(Fillable):
    """A family whose arrays have devices and gradients, as torch's tensors do.

    Such an array has to stay the same object, because an optimizer may refer to it.
    """

    mutable = True

    def is_trained(self, array: Any) -> bool:
        """Whether the array is a parameter, or accumulates a gradient."""
        raise NotImplementedError

    def detach(self, array: Any, /) -> Any:
        """Return the array as a state dict would hold it."""
        raise NotImplementedError

    def memory_of(self, array: Any) -> tuple[Any, int] | None:
        """Return a key that all views of one allocation share, and the array's offset in it."""
        raise NotImplementedError

    def is_like(self, entry: Entry, array: Any) -> bool:
        """Return True if the entry fits and leaves nothing to check or report. False is safe.

        This is a shortcut for the usual array.
        """
        return False

    def check_target(self, array: Any, path: str, /) -> None:
        """Raise an error if the array cannot be filled, or would ignore its new values."""

    def device_for_meta(self, array: Any, /) -> str | None:
        """Return the device on which a meta array must get memory, or None if the file decides."""
        return None

    def resize(self, node: Node, array: Any, /) -> None:
        """Give the array the node's shape, just before it is filled."""
        raise NotImplementedError


class HasDevices(Leaf):
    """The one family whose library knows which devices this machine has."""

    def probe(self, device: Any) -> str:
        """Return the device's full name, or raise a ValueError that says why it cannot be used."""
        raise NotImplementedError

    def from_bytes(self, raw: Any, dtype: str, device: str) -> Any:
        """Return an array on `device` with the values in `raw`.

        `raw` is a NumPy array of bytes, whose last dimension holds the bytes of one element. On the
        CPU, the result uses its memory.
        """
        raise NotImplementedError

    def storage_of_size(self, nbytes: int) -> Any:
        """Return the stand-in for a storage that a `map_location` function is called with."""
        raise NotImplementedError


def is_trained(kind: Kind, obj: Any) -> bool:
    return isinstance(kind, Trainable) and kind.is_trained(obj)


def memory_of(kind: Kind, obj: Any) -> tuple[Any, int] | None:
    return kind.memory_of(obj) if isinstance(kind, Trainable) else None
