"""The C++ core. Reads and writes release the GIL. Addresses must stay valid during a call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ._file.node import Node
from ._storage.streams import Sink, Source

_Progress: TypeAlias = Callable[[int], object] | None

VERSION: str
# Name -> (bytes per element, whether its capsules say "signed integer" instead).
DTYPES: dict[str, tuple[int, bool]]
MAX_DEPTH: int
MAX_NAME_SIZE: int
MAX_RANK: int
BLOCK_SIZE: int

def allocate(tensors: Sequence[tuple[str, tuple[int, ...]]], /) -> list[Any]:
    """Uninitialised memory for each (dtype, shape), as DLPack capsules."""

def prefer_huge_pages(address: int, size: int, /) -> None:
    """Ask for huge pages under memory that has not been touched yet."""

def release_freed_memory() -> None:
    """Hand the pages that malloc keeps after `free` back to the system."""

def copy(copies: Sequence[tuple[int, int, int]], /) -> None:
    """Copy each (to, from, size), on several threads."""

def crc32c(pieces: Sequence[tuple[int, int]], /) -> list[int]:
    """Of each (address, size), on several threads."""

def usable_cores() -> int:
    """How many threads this process gives to work that keeps a core busy."""

def fail_at_exit() -> None:
    """End the process with the status 1 once Python has shut down in its usual way."""

class AtomicFile:
    """Bytes that replace a path all at once, as a `Writer`'s do."""

    def __init__(self, path: bytes, /) -> None: ...
    def write_at(self, offset: int, data: bytes | memoryview, /) -> int: ...
    def commit(self) -> None:
        """Sync and rename. A signal that arrives between them, and raises, keeps the old file."""

    def close(self) -> None:
        """Let go of the file. Without a commit, the destination stays as it was."""

class Reader:
    def __init__(self, source: bytes | Source, feature: str = "", /) -> None:
        """`feature` is a required feature that the caller implements."""

    def metadata(self) -> bytes: ...
    def block_size(self) -> int: ...
    def checksums(self, dataset: int | None, /) -> bytes:
        """Its entries of the table, as they are stored."""

    def nodes(self, node_class: type[Node], without: str = "") -> list[Node]:
        """Every node, by id. The root is last.

        Links named `without` are left out, and so are the nodes that only they lead to. A node's
        place in the list is then not its id.
        """

    def read_into(
        self,
        requests: Sequence[tuple[int | None, int, int, int]],
        verify: bool,
        keep_cached: bool | None,
        progress: _Progress,
        /,
    ) -> list[int]:
        """Read each (id, start, size, address); address 0 only verifies. Returns damaged ids."""

    def read_as_bfloat16(
        self,
        requests: Sequence[tuple[int | None, int, int, int]],
        verify: bool,
        keep_cached: bool | None,
        progress: _Progress,
        /,
    ) -> list[int]:
        """The same for whole datasets of float32, which are rounded on their way."""

    def differing(self, requests: Sequence[tuple[int | None, int, int, int]], /) -> list[int]:
        """Compare each (id, start, size, address). Returns the ids that differ or are damaged."""

    def read_new(
        self,
        ids: Sequence[int | None],
        verify: bool,
        mmap: bool,
        keep_cached: bool | None,
        progress: _Progress,
        /,
    ) -> tuple[list[Any], list[int]]:
        """A DLPack capsule for each dataset, and the ids of the damaged ones."""

class Ranges:
    """Any file, without checksums. A range beyond its end is a CorruptError."""

    def __init__(self, source: bytes | Source, /) -> None: ...
    @property
    def size(self) -> int: ...
    def read(
        self,
        ranges: Sequence[tuple[int, int, int]],
        keep_cached: bool | None,
        progress: _Progress,
        /,
    ) -> None:
        """Read each (offset, size, address)."""

    def map(self, tensors: Sequence[tuple[str, tuple[int, ...], int]], /) -> list[Any]:
        """A capsule for each (dtype, shape, offset), or none if the source cannot be mapped."""

class Writer:
    def __init__(self, sink: bytes | Sink, durable: bool, block_size: int, /) -> None: ...
    def add(self, node: Node, is_root: bool, /) -> list[Node]:
        """Add the nodes that have no id yet. Returns those whose bytes `write` now awaits."""

    def write(self, pieces: Sequence[tuple[int, int]], progress: _Progress, /) -> None:
        """Append each (address, size). A piece may end anywhere and span several datasets."""

    def commit(self) -> None:
        """A signal that arrives before the rename, and raises, keeps the old file."""

    def close(self) -> None:
        """Let go of the file. Without a commit, the destination stays as it was."""
