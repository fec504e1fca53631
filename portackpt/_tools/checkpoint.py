"""`open` and `verify`: looking into a checkpoint without loading it. Listing needs no torch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._errors import Error, MismatchError, UnsupportedError, naming
from .._file import dtypes, paths
from .._file.entry import Entry
from .._file.file import File
from .._file.node import METADATA, Node
from .._formats import open_file
from .._printable import printable
from .._storage import streams
from .._storage.progress import Progress, tracking
from .listing.facts import describe, size_of

if TYPE_CHECKING:
    import numpy as np

    from .._engine.placement import DeviceLike
    from .._engine.trust import Trusted
    from .stats.api import Stats

_LINES_IN_TEXT = 60
_LINES_IN_HTML = 2000


@dataclass(frozen=True)
class Info:
    """What is at a path. `dtype`, `shape` and `device` are None where they mean nothing."""

    path: str
    type: str  # "tensor", "module", "dict", "int" ...
    dtype: str | None
    shape: tuple[int, ...] | None
    device: str | None  # where it was saved from
    nbytes: int  # of everything from here down, counting tied tensors once
    class_name: str | None


class Checkpoint:
    """An open checkpoint. Nothing is read until it is asked for, and then only that."""

    def __init__(
        self,
        f: streams.FileLike,
        *,
        verify: bool = True,
        foreign: bool = False,
        storage_options: streams.StorageOptions = None,
        base: streams.FileLike | None = None,
    ) -> None:
        f = streams.with_options(f, storage_options)
        base = streams.with_options(base, storage_options)
        self._name = streams.name_of(f)
        with naming(self._name):
            self._opened: File | None = open_file(f, verify=verify, foreign=foreign, base=base)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """What has been read stays valid."""
        if self._opened is not None:
            self._opened.close()
        self._opened = None
        vars(self).pop("_top", None)

    @property
    def _file(self) -> File:
        if self._opened is None:
            raise ValueError(f"{self._name} is closed")
        return self._opened

    @functools.cached_property
    def _top(self) -> Entry:
        """It is kept, so that a group's dotted keys are split once however many are looked up."""
        return Entry.top(self._file)

    def paths(self) -> list[str]:
        """The path of every tensor and plain value, in the order of the tree."""
        return [path for path, node in paths.walk(self._file.root) if node.is_leaf]

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths())

    def __len__(self) -> int:
        return len(self.paths())

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._top.find(path) is not None

    def _find(self, path: str) -> Entry:
        with naming(self._name):
            return self._top.require(path, "paths() lists what there is")

    def info(self, path: str) -> Info:
        node = self._find(path).stored
        return Info(path.strip("/"), nbytes=size_of(node), **describe(node))

    def stats(
        self, select: str | Iterable[str] | None = None, *, progress: Progress = None
    ) -> list[Stats]:
        """Of each tensor and array, read a piece at a time. Those with NaNs or infinities lead."""
        from .stats.api import measure

        with naming(self._name):
            patterns = paths.Patterns("select", () if select is None else select)
            if select is not None and not patterns:
                raise MismatchError("`select` is empty", "name a path, or pass None for everything")
            return measure(self._file, patterns, progress)

    @property
    def metadata(self) -> dict[str, Any]:
        """What was passed to `save` as `metadata`."""
        with naming(self._name):
            return metadata_of(self._file)

    def __getitem__(self, path: str) -> Any:
        return self.load(path)

    def load(
        self,
        path: str,
        *,
        device: DeviceLike | None = None,
        trusted: Trusted = (),
        rebuild: bool = True,
    ) -> Any:
        """Whatever is at `path`, as `portackpt.load` would make it."""
        from .._api.load import load_entry

        with naming(self._name):
            return load_entry(self._find(path), device, trusted, rebuild=rebuild)

    def _slice(self, path: str, index: Any) -> tuple[Node, np.ndarray[Any, Any]]:
        from .._file.slices import read_slice

        node = self._find(path).stored
        with naming(self._name):
            if node.type not in ("tensor", "ndarray") or node.dtype in ("", "string"):
                raise MismatchError(
                    f"expected a dense tensor or an array at {paths.shown(path)} but found "
                    f"{node.type!r}",
                    f"read it with load({path!r})",
                )
            return node, read_slice(self._file, node, index)

    def tensor(self, path: str, index: Any = ..., *, device: DeviceLike = "cpu") -> Any:
        """The values of a dense tensor, or of `tensor[index]`, reading only the blocks needed.

        `index` holds integers, slices and `...`. The result is in C order, on `device`.
        """
        from .._api.load import tensor_of

        node, raw = self._slice(path, index)
        with naming(self._name):
            return tensor_of(raw, node.dtype, device)

    def numpy(self, path: str, index: Any = ...) -> np.ndarray[Any, Any]:
        """Like `tensor`, as a NumPy array. bfloat16 and float8 have ml_dtypes' types."""
        node, raw = self._slice(path, index)
        dtype = dtypes.to_numpy(node.dtype)
        if dtype is None:
            raise UnsupportedError(
                f"{path} is {node.dtype}, which NumPy lacks",
                "read it with tensor()",
                file=self._name,
            )
        return raw.view(dtype).reshape(raw.shape[:-1])

    def _outline(self, longest: int) -> tuple[str, list[str]]:
        """A title and the lines that `portackpt inspect` prints."""
        from .listing.outline import Outline

        title = f"Checkpoint {self._name!r}"
        if self._opened is None:
            return f"{title}, closed", []
        try:
            outline = Outline(self._opened, self._top.stored, "")
        except (Error, OSError) as error:  # a debugger or a traceback may be the one that asks
            return printable(f"{title}: {error}"), []
        return f"{title}: {outline.summary}", outline.lines(longest)

    def __repr__(self) -> str:
        title, lines = self._outline(_LINES_IN_TEXT)
        return "\n  ".join([title, *lines])

    def _repr_html_(self) -> str:
        from .._notebook import section

        return section(*self._outline(_LINES_IN_HTML), is_open=True)


def metadata_of(file: File) -> dict[str, Any]:
    if (entry := Entry(file, file.root).link(METADATA)) is None:
        return {}
    from .._api.load import load_entry

    return dict(load_entry(entry))


def open(
    f: streams.FileLike,
    *,
    verify: bool = True,
    foreign: bool = False,
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
) -> Checkpoint:
    """Open a checkpoint to list it or to read single tensors and slices. Use it in a `with`."""
    return Checkpoint(f, verify=verify, foreign=foreign, storage_options=storage_options, base=base)


def verify(
    f: streams.FileLike,
    *,
    foreign: bool = False,
    progress: Progress = None,
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
) -> None:
    """Check every checksum. A CorruptError names what is damaged.

    A file of a format without checksums is never called sound: it gets a FormatError.
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    with naming(streams.name_of(f)), open_file(f, foreign=foreign, base=base) as file:
        total = sum(node.nbytes for node in file.nodes if node.children is node.data is None)
        with tracking(progress, f"Verifying {file.name}", total) as file.advance:
            file.verify_all()
