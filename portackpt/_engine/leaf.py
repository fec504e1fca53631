"""`Leaf`: one family of arrays. Whatever touches their memory takes many at once."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._file import dtypes
from .._file.entry import Entry
from .._file.file import File
from .._file.node import Node
from .kind import Kind, Parts

if TYPE_CHECKING:
    from .match import Matcher
    from .placement import Placement
    from .site import Site

CPU, META = "cpu", "meta"


class Spec(NamedTuple):
    """An array without its values."""

    dtype: str
    shape: tuple[int, ...]
    device: str = CPU
    strides: tuple[int, ...] | None = None  # in elements; None is C order
    storage: Any = None  # equal for arrays that overlap
    offset: int = 0  # in elements


class Memory(enum.Enum):
    """What new arrays on the CPU lie in."""

    FASTEST = enum.auto()
    ORDINARY = enum.auto()  # as from the library's own constructors
    MAPPED = enum.auto()
    PINNED = enum.auto()


class Fill(NamedTuple):
    """An array of the target that gets saved values in place."""

    entry: Entry
    array: Any
    path: str
    is_read: bool = True  # or else load code copies them in
    is_like: bool = False  # see `Leaf.is_like`


class Leaf(Kind):
    """`mutable` says that an array has a device, and is an object that others are bound to.

    Without it, an array is a value, which `restore` may replace.
    """

    opaque = True
    is_matched = True
    default_device = CPU  # of one that is not `mutable`, unless another is asked for

    def split(self, obj: Any) -> Parts:
        """What it holds besides its values."""
        return Parts({}, {})

    def match(self, matcher: Matcher, site: Site) -> None:
        matcher.arrays.match(self, site)

    def spec(self, array: Any) -> Spec:
        raise NotImplementedError

    def device(self, array: Any) -> str:
        return CPU

    def detach(self, array: Any) -> Any:
        """As a state dict has it."""
        return array

    def describe(self, array: Any) -> str:
        return dtypes.describe(*self.spec(array)[:2])

    def fits(self, node: Node, array: Any, *, any_shape: bool = False) -> bool:
        """Whether the saved values can be put in, and stay the kind of value that they are."""
        raise NotImplementedError

    def is_like(self, entry: Entry, array: Any) -> bool:
        """A quick yes for the usual array: it fits, and there is nothing to check or to report."""
        return False

    def is_trained(self, array: Any) -> bool:
        return False

    def is_parameter(self, matcher: Matcher, site: Site) -> bool:
        """For a held array that is trained: whether it is known to be the target's own."""
        return False

    def has_values(self, matcher: Matcher, entry: Entry, array: Any) -> bool:
        """Whether it is known to hold what the file does, but for the rounding to its dtype."""
        return False

    def converter(self, node: Node, array: Any) -> Callable[[Any], Any] | None:
        """What makes the saved array fit for this one's place, where its spec is not enough."""
        return None

    def memory_of(self, array: Any) -> tuple[Any, int] | None:
        """Something that is equal for views of one allocation, and where this one starts in it."""
        return None

    def on_the_host(self, array: Any) -> Any:
        """A NumPy array on the same memory, if there can be one."""
        return None

    def from_the_host(self, values: Any) -> Any:
        """An array on the memory of a NumPy array."""
        return values

    def is_finite(self, array: Any) -> bool:
        """A quick yes if an array of floats has no infinity and no NaN."""
        return False

    def read(
        self, file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
    ) -> dict[Node, Any]:
        """New arrays. Those `as_stored` are on the CPU, in C order and of their node's dtype."""
        raise NotImplementedError

    def check_target(self, array: Any, path: str) -> None:
        """Raises if `restore` cannot give this array values that it would then use."""

    def match_record(self, matcher: Matcher, site: Site) -> None:
        """Plan how an array that is filled gets what `split` gave for the saved one."""

    def plan_fill(self, matcher: Matcher, fill: Fill) -> None:
        matcher.plan.fills[self].append(fill)

    def check_fills(self, matcher: Matcher, fills: list[Fill]) -> list[Fill]:
        """Refuse what cannot be filled, and return the others without repeats."""
        return fills

    def prepare(self, fills: Sequence[Fill]) -> None:
        """Give each array the shape of its entry."""

    def fill(self, file: File, pairs: Sequence[tuple[Node, Any]]) -> None:
        raise NotImplementedError

    def duplicate(self, wanted: Sequence[tuple[Any, str]]) -> list[Any]:
        """A copy of each array on its device, without what `split` gives."""
        raise NotImplementedError

    # Only for a family that has devices.

    def probe(self, device: Any) -> str:
        """The device's full name. Raises ValueError, saying why, if it cannot be used."""
        raise NotImplementedError

    def from_bytes(self, raw: Any, dtype: str, device: str) -> Any:
        """An array on the memory of `raw`, whose last dimension holds the bytes of one element."""
        raise NotImplementedError

    def storage_of_size(self, nbytes: int) -> Any:
        """What a `map_location` function is called with."""
        raise NotImplementedError

    def check_move(
        self, tree: Any, placement: Placement, decided: Mapping[int, str] | None
    ) -> None:
        """Raises if `move` would fail, and changes nothing."""

    def move(self, tree: Any, placement: Placement, decided: Mapping[int, str] | None) -> Any:
        """Move its arrays in a tree. `decided` is as in `Destinations`."""
        return tree
