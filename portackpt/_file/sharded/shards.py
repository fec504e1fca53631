"""Opens the shards of one index as they are needed, and makes sure that they are the right ones."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from ... import _core
from ..._errors import CorruptError, Error, FormatError
from ..._printable import listed
from ..._storage import streams
from ..._storage.folders import Folder, LocalFolder
from .. import dtypes
from ..collector import collector_paused
from ..node import Node
from .index import Index, Tensor, chunk_name

IDENTITY = "shard"

# A process may have as few as 256 files open, and a checkpoint thousands of shards.
_MOST_KEPT_OPEN = 128
_REMEDY = "copy the directory again, or use another checkpoint"


def named(names: Iterable[str]) -> str:
    """As in "the shard a" and "the shards a, b"."""
    names = sorted(names)
    return f"the shard{'s' if names[1:] else ''} {listed(names, 8)}"


def require_all(folder: Folder, index: Index) -> None:
    """After this, no tensor is larger than the files that hold it, so memory can be set aside."""
    present, needed = folder.files(), index.bytes_by_file()
    if missing := [name for name in needed if name not in present]:
        raise CorruptError(f"it lacks {named(missing)}; {_REMEDY}")
    if short := [name for name, size in needed.items() if present[name].size < size]:
        raise CorruptError(f"the index places more data in {named(short)} than fits; {_REMEDY}")


@contextlib.contextmanager
def blaming(role: str, name: str) -> Iterator[None]:
    """Errors from the block name one file of the directory."""
    try:
        yield
    except FileNotFoundError:
        raise CorruptError(f"it lacks {role} {name}; {_REMEDY}") from None
    except (FormatError, CorruptError) as error:
        # The remedies for a file of its own, such as `foreign`, do not apply.
        problem = str(error).partition(";")[0]
        raise CorruptError(f"{role} {name} is damaged: {problem}; {_REMEDY}") from None
    except Error as error:
        raise type(error)(f"{role} {name}: {error}") from None


class _Reopening:
    """A local file that is open only during a read."""

    def __init__(self, path: str) -> None:
        self._path, self.size = path, os.path.getsize(path)

    def read_into(self, offset: int, into: memoryview) -> int:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(offset)
            return int(file.readinto(into))


class Shard:
    def __init__(self, folder: Folder, name: str, *, others: int) -> None:
        """`others` is how many are open already."""
        self.name, path = name, folder.join(name)
        with self.blamed():
            reopens = isinstance(folder, LocalFolder) and others >= _MOST_KEPT_OPEN
            self.reader = _core.Reader(_Reopening(path) if reopens else streams.open_source(path))
            with collector_paused():
                root = self.reader.nodes(Node)[-1]
        if root.attrs.get(IDENTITY) != name:
            raise CorruptError(
                f"the shard {name} is stale: another save or rank wrote this file; {_REMEDY}"
            )
        self._chunks = root.children or {}
        if len(set(self._chunks.values())) != len(self._chunks):
            raise FormatError(f"the shard {name} has one dataset for two chunks; {_REMEDY}")

    def chunk(self, tensor: Tensor, number: int) -> int | None:
        """The id of the dataset that holds one of a tensor's chunks."""
        start, size = tensor.tiling.chunks[number]
        name = chunk_name(tensor.key, start)
        node = self._chunks.get(name)
        if node is None or node.shape != size or node.dtype != tensor.node.dtype:
            raise FormatError(
                f"the shard {self.name} lacks the {dtypes.describe(tensor.node.dtype, size)} "
                f"{name!r} that the index places in it; {_REMEDY}"
            )
        return node.id

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return blaming("the shard", self.name)
