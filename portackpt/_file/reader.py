"""`Reader`: what a `File` reads from. There is one for each layout and each other format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from .. import _core
from .._storage.progress import Advance
from .node import Node, as_stored
from .share import Point

Request = tuple[int | None, int, int, int]  # a dataset's id, then start, size and address


class ReadOptions(NamedTuple):
    verify: bool
    keep_cached: bool | None  # as `cache` in `load`
    progress: Advance


class Base(NamedTuple):
    """The earlier checkpoint in which some datasets lie."""

    name: str
    digest: str


class Facts(NamedTuple):
    """What is known about the files behind a reader. The defaults describe one sealed file."""

    is_sequential: bool = False  # reading it out of order is slow
    parts: Sequence[str] = ()  # where its shards are
    save_id: str = ""  # of a directory of shards; it differs from save to save
    model_folder: str = ""  # the Hugging Face folder that was opened, which has the configs
    base: Base | None = None
    # The ids of the datasets that lie in the base, each with whether the file has changes to it.
    in_base: Mapping[int | None, bool] = MappingProxyType({})
    is_compressed: bool = False  # it has compressed datasets or deltas
    lost_seal: bool = False  # it was a checkpoint, and then an HDF5 program wrote to it
    edited: frozenset[int] = frozenset()  # the ids of the datasets which that changed
    losses: Sequence[str] = ()  # a line for each kind of thing that the nodes do not hold


class Permuted(NamedTuple):
    """A dataset with its axes in the order in which they are stored, such as channels_last."""

    id: int  # to ask `read_into` for
    axes: list[int]


class Reader(Protocol):
    """Presents a file as a tree of nodes, and reads the bytes of its datasets.

    To write a reader, set `nodes` and define `read_into`. Every other member has a default that is
    correct. `_formats/recognition.py` chooses the reader for a file. To show a file differently
    from how it is stored, derive from `WrappingReader` instead.

    A reader closes its files when it is freed, so it must not be part of a reference cycle.
    """

    nodes: list[Node]  # each after its children, so the root is last; no two have the same id
    facts: Facts = Facts()

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        """Copy bytes of datasets, in C order, to memory. Return the ids of the damaged datasets.

        A request may be for any range of a dataset. If its address is 0, the range is verified but
        not copied. Two threads may call this at once.
        """

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        """Raise a CorruptError if these nodes (by default, all) need a file that is missing."""
        return

    def culprits(self, ids: Iterable[int]) -> str:
        """Return words for an error that say where the damage is, as " in the shard a.h5" does."""
        return ""

    def verify_rest(self) -> None:
        """Once every dataset is verified, check the rest of the file and raise if it is unsound."""
        return

    def sources(self, ids: Iterable[int | None]) -> list[Any]:
        """Return the ids of the stored datasets from which these datasets get their bytes."""
        return list(ids)

    def stored_sizes(self, nodes: Sequence[Node]) -> list[int]:
        """Return the bytes that each dataset takes in a compressed checkpoint's own files."""
        return [node.nbytes for node in nodes]

    # The members from here on only save time or memory.

    permuted: Mapping[int | None, Permuted] = MappingProxyType({})  # by the dataset's id
    can_round: bool = False

    def add_box(self, dataset: int | None, start: Point, size: Point) -> int | None:
        """Return a new id under which `read_into` serves this box of a dataset, or else None."""
        return None

    def read_as_bfloat16(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        """Like `read_into`, but round whole float32 datasets to bfloat16 while reading them.

        It is called only if `can_round` is set. Besides the damaged datasets' ids, it returns those
        of the datasets in which a value overflowed.
        """
        raise AssertionError("this reader cannot round")

    def read_new(
        self, nodes: Sequence[Node], mmap: bool, options: ReadOptions
    ) -> tuple[list[Any], list[int]]:
        """Return a new DLPack capsule for each dataset, and the ids of the damaged datasets.

        If `mmap` is set, a capsule may map the file instead of holding a copy.
        """
        capsules, requests = room_for(nodes)
        return capsules, self.read_into(requests, options)


def room_for(nodes: Sequence[Node]) -> tuple[list[Any], list[Request]]:
    """A new DLPack capsule for each dataset, and the requests that fill them."""
    from .capsules import address_of  # ctypes is slow to import

    capsules = _core.allocate([(node.dtype, node.shape) for node in nodes])
    pairs = zip(nodes, capsules, strict=True)
    return capsules, [(node.id, 0, node.nbytes, address_of(capsule)) for node, capsule in pairs]


class WrappingReader(Reader):
    """A base class for readers that show another reader's file differently.

    By itself it changes nothing: `nodes` starts as a copy of the inner reader's nodes, and `stored`
    has the originals by id. To make a view, derive a class that does two things:

    1. Its constructor edits the copied nodes. If a dataset's bytes change, set its `data` to None,
       and remove the attributes that describe its memory (`LAYOUT`). Give a new node an id that is
       not in `stored`, and put it in `nodes` before its parent.
    2. Its `read_into` serves the datasets that it changed or made, from bytes that it gets from
       `super().read_into`, and passes the other requests on. It reports damage under the id that it
       was asked for.

    `File(f, TheView(reader_for(f)))` then works wherever a `File` does. The inner reader's
    shortcuts, such as `read_new`, are not passed on, so every read goes through your `read_into`.
    """

    def __init__(self, inner: Reader) -> None:
        self.inner, self.facts = inner, inner.facts
        self.stored = {node.id: node for node in inner.nodes}
        copies: dict[Node, Node] = {}
        for node in inner.nodes:
            kept = as_stored(node)
            below = kept.children and {name: copies[each] for name, each in kept.children.items()}
            children = None if below is None else dict(below)
            copies[node] = Node(
                kept.attrs, children, node.dtype, node.shape, node.nbytes, node.data
            )
            copies[node].id = node.id
        self.nodes = list(copies.values())

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        return self.inner.read_into(requests, options)

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        ids = {None} if nodes is None else {node.id for node in nodes}
        # A new dataset may be made of any of the stored ones.
        self.inner.require([self.stored[i] for i in ids] if ids <= self.stored.keys() else None)

    def culprits(self, ids: Iterable[int]) -> str:
        return self.inner.culprits([each for each in ids if each in self.stored])

    def verify_rest(self) -> None:
        self.inner.verify_rest()
