"""The C++ core. Reads and writes release the GIL. Addresses must stay valid during a call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from ._file.node import Node
from ._storage.streams import Sink, Source

_Progress: TypeAlias = Callable[[int], object] | None
_Box: TypeAlias = tuple[Sequence[int], Sequence[int]]  # a start and a size in each dimension

VERSION: str
# Name -> (bytes per element, whether its capsules say "signed integer" instead).
DTYPES: dict[str, tuple[int, bool]]
MAX_DEPTH: int
MAX_NAME_SIZE: int
MAX_RANK: int
BLOCK_SIZE: int
MOST_REFERENCES: int  # to one dataset of a base

def allocate(tensors: Sequence[tuple[str, tuple[int, ...]]], /) -> list[Any]:
    """Uninitialised memory for each (dtype, shape), as DLPack capsules."""

def prefer_huge_pages(blocks: Sequence[tuple[int, int]], /) -> None:
    """Ask for huge pages under each (address, size), which is about to be filled."""

def release_freed_memory() -> None:
    """Hand the pages that malloc keeps after `free` back to the system."""

def copy(copies: Sequence[tuple[int, int, int]], /) -> None:
    """Copy each (to, from, size), on several threads."""

def round_to_bfloat16(to: int, source: int, size: int, /) -> bool:
    """Round `size` bytes of float32. Returns whether a finite value became infinite."""

def transpose(
    to: int, to_step: int, source: int, source_step: int, rows: int, columns: int, item: int, /
) -> None:
    """Copy a matrix of the source's shape, on several threads. A step is that between two rows."""

def find_changes(
    before: int, before_size: int, now: int, size: int, item: int, /
) -> list[tuple[bytes, bytes]]:
    """The positions and the values of a delta, for each segment of the bytes at `now`."""

def crc32c(pieces: Sequence[tuple[int, int]], /) -> list[int]:
    """Of each (address, size), on several threads."""

def usable_cores() -> int:
    """How many threads this process gives to work that keeps a core busy."""

def join_pool() -> None:
    """From now on, what this thread asks of the core keeps no other core busy."""

def are_finite(address: int, size: int, exponents: int) -> bool:
    """Of floats that have infinities. `exponents` has the exponents' bits in 8 bytes of them."""

def fail_at_exit() -> None:
    """End the process with the status 1 once Python has shut down in its usual way."""

def is_bare_name(name: str, /) -> bool:
    """Whether a file may give this as the name of its base."""

def is_shard_name(name: str, /) -> bool: ...
def chunk_name(escaped_key: str, start: Sequence[int], /) -> str: ...
def tiling_flaw(shape: Sequence[int], chunks: Sequence[_Box], /) -> str | None:
    """Why the chunks do not hold each element of a tensor exactly once, if they do not."""

def covering(shape: Sequence[int], begin: int, end: int, /) -> list[_Box]:
    """The few boxes that the elements from `begin` up to `end` consist of, in C order."""

class AtomicFile:
    """Bytes that replace a path all at once, as a `Writer`'s do."""

    def __init__(self, path: bytes, /) -> None: ...
    def write_at(self, offset: int, data: bytes | memoryview, /) -> int: ...
    def commit(self) -> None:
        """Sync and rename. A signal that arrives between them, and raises, keeps the old file."""

    def close(self) -> None:
        """Let go of the file. Without a commit, the destination stays as it was."""

class _Storage(Protocol):
    """Where a checkpoint's other files come from, as in csrc/resolve/storage.hpp."""

    is_local: bool  # if so, only a limited number of its shards are kept open

    def locate(self, name: str) -> list[str]: ...
    def open(self, location: str) -> bytes | Source | None: ...

class _BaseStorage(_Storage, Protocol):
    def search(self, digest: str) -> list[str]: ...

class _ShardStorage(_Storage, Protocol):
    def sizes(self) -> dict[str, int]: ...

class SealedFile:
    """One file as it is stored, in which a tensor of a base or of shards is still a group."""

    def __init__(self, source: bytes | Source, /) -> None: ...
    @property
    def features(self) -> set[str]: ...
    def nodes(self, node_class: type[Node], /) -> list[Node]: ...
    def metadata(self) -> bytes:
        """The bytes that a `base_sha256` is the digest of."""

    def block_size(self) -> int: ...
    def checksums(self, dataset: int | None, /) -> bytes:
        """Its entries of the table, as they are stored."""

    def differing(self, requests: Sequence[tuple[int | None, int, int, int]], /) -> list[int]:
        """Compare each (id, start, size, address). Returns the ids that differ or are damaged."""

    def find_base(self, storage: _BaseStorage, /) -> SealedFile:
        """Its base, which is the last file that the storage is asked to open."""

def open_directory(storage: _ShardStorage, /) -> Reader | None:
    """None if the directory has no index, and does not look like a checkpoint either."""

class Reader:
    """A checkpoint as one tree with whole tensors. Other files are opened as they are needed."""

    def __init__(self, file: SealedFile, storage: _BaseStorage | None = None) -> None: ...
    def require_files(self) -> None:
        """Raise a CorruptError unless its base, or each of its shards, is there."""

    @property
    def features(self) -> set[str]: ...
    def base(self) -> tuple[str, str, dict[int | None, bool]]:
        """The name and the digest of its base, and whether each dataset there is a delta, by id."""

    def stored_sizes(self, datasets: Sequence[int | None], /) -> list[int]:
        """The room that each takes in the checkpoint's own files."""

    def file_names(self) -> list[str]:
        """The names of its index and of its shards."""

    def table(self) -> int:
        """The id of its `.shards`."""

    def index(self) -> tuple[list[str], list[str], dict[int | None, list[_Box]]]:
        """The keys and the paths of `.shards`, and the chunks of each tensor by its id."""

    def add_box(self, dataset: int | None, start: Sequence[int], size: Sequence[int], /) -> int:
        """An id under which `read_into` reads this box as if it were a dataset."""

    def culprits(self, ids: Iterable[int], /) -> str:
        """Where these datasets were found damaged, as in " in the shard a.h5"."""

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

    def read_new(
        self,
        ids: Sequence[int | None],
        mmap: bool,
        verify: bool,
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
    def __init__(
        self, sink: bytes | Sink, durable: bool, block_size: int, compress: bool = False
    ) -> None: ...
    def add(self, node: Node, is_root: bool, /) -> list[Node]:
        """Add the nodes that have no id yet. Returns those whose bytes `write` now awaits."""

    def write(self, pieces: Sequence[tuple[int, int]], progress: _Progress, /) -> None:
        """Append each (address, size). A piece may end anywhere and span several datasets."""

    def begin_rehearsal(self) -> bool:
        """Whether all bytes have to be given twice: before `end_rehearsal`, and after it."""

    def end_rehearsal(self) -> None: ...
    def commit(self) -> None:
        """A signal that arrives before the rename, and raises, keeps the old file."""

    def close(self) -> None:
        """Let go of the file. Without a commit, the destination stays as it was."""
