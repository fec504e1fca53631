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
    """A description of what is at one path of a file, from `Checkpoint.info`.

    `dtype`, `shape`, `device` and `class_name` are None where they do not
    apply.

    Attributes:
        path: The path.
        type: Its type in the file, such as "tensor", "module", "dict" or "int".
        dtype: The name of a tensor's dtype, such as "float32".
        shape: A tensor's shape.
        device: The device that a tensor was saved from.
        nbytes: The size of all the data at and under the path. Tied tensors
            count once.
        class_name: The full name of an object's class.

    Examples:
        >>> import portackpt, torch
        >>> portackpt.save({"model": torch.nn.Linear(4, 2)}, "run.h5")
        >>> with portackpt.open("run.h5") as checkpoint:
        ...     info = checkpoint.info("model/weight")
        >>> info.type, info.dtype, info.shape, info.nbytes
        ('tensor', 'float32', (2, 4), 32)
    """

    path: str
    type: str
    dtype: str | None
    shape: tuple[int, ...] | None
    device: str | None
    nbytes: int
    class_name: str | None


class Checkpoint:
    """An open checkpoint, which reads only the values that you ask for.

    `portackpt.open` returns one. Use it in a `with` block, or call `close`.
    `checkpoint[path]` loads a value, and `path in checkpoint` says whether
    there is one. Iteration and `len` cover `paths()`. Printing a checkpoint
    shows its tree.

    Args:
        f: The checkpoint: a path, a URL or a binary file object. It may also be
            a sharded directory, or a torch, safetensors or NumPy file.
        verify: If False, the checksums of uncompressed tensors are not checked.
        foreign: If True, HDF5 files that another program wrote or edited are
            read too.
        storage_options: Options for a URL's back end, such as credentials.
        base: For an incremental checkpoint whose base is not beside it, the
            base's file or folder.

    Raises:
        CorruptError: The file's index is damaged, or the file is cut short.
        FormatError: The file is not in a format that portackpt reads.
        OSError: The file cannot be read.

    Examples:
        >>> import portackpt, torch
        >>> run = {"model": torch.nn.Linear(4, 2), "step": 3}
        >>> portackpt.save(run, "run.h5")
        >>> with portackpt.Checkpoint("run.h5") as checkpoint:
        ...     "model" in checkpoint, checkpoint["step"]
        (True, 3)
    """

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
        """Return the checkpoint itself."""
        return self

    def __exit__(self, *error: object) -> None:
        """Close the checkpoint."""
        self.close()

    def close(self) -> None:
        """Close the file. Values that you have read stay valid.

        Reading from a closed checkpoint raises a `ValueError`. Closing it again
        does nothing.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"bias": torch.ones(2)}, "run.h5")
            >>> checkpoint = portackpt.open("run.h5")
            >>> bias = checkpoint["bias"]
            >>> checkpoint.close()
            >>> bias
            tensor([1., 1.])
        """
        if self._opened is not None:
            self._opened.close()
        self._opened = None
        vars(self).pop("_top", None)

    @property
    def _file(self) -> File:
        if self._opened is None:
            raise ValueError(
                f"{self._name} is closed; read it inside the `with` block, or open it again"
            )
        return self._opened

    @functools.cached_property
    def _top(self) -> Entry:
        """It is kept, so that a group's dotted keys are split once however many are looked up."""
        return Entry.top(self._file)

    def paths(self) -> list[str]:
        """List what the checkpoint holds.

        Returns:
            The path of every tensor and plain value, in the order of the tree.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"model": torch.nn.Linear(4, 2)}, "run.h5")
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     checkpoint.paths()
            ['model/weight', 'model/bias']
        """
        return [path for path, node in paths.walk(self._file.root) if node.is_leaf]

    def __iter__(self) -> Iterator[str]:
        """Iterate over `paths()`."""
        return iter(self.paths())

    def __len__(self) -> int:
        """Return the number of `paths()`."""
        return len(self.paths())

    def __contains__(self, path: object) -> bool:
        """Return whether a value, an object or a container is at `path`."""
        return isinstance(path, str) and self._top.find(path) is not None

    def _find(self, path: str) -> Entry:
        with naming(self._name):
            return self._top.require(path, "paths() lists the checkpoint's paths")

    def info(self, path: str) -> Info:
        """Describe what is at a path, without reading its data.

        Args:
            path: The path of a value, an object or a container.

        Returns:
            An `Info` with its type and size, and a tensor's dtype and shape.

        Raises:
            MismatchError: The checkpoint has no such path.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"model": torch.nn.Linear(4, 2)}, "run.h5")
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     checkpoint.info("model").class_name
            'torch.nn.Linear'
        """
        node = self._find(path).stored
        return Info(path.strip("/"), nbytes=size_of(node), **describe(node))

    def stats(
        self, select: str | Iterable[str] | None = None, *, progress: Progress = None
    ) -> list[Stats]:
        """Compute statistics of the saved tensors, for example to find a NaN.

        Tensors are read a piece at a time, so they may be larger than memory.

        Args:
            select: One or more paths or globs. By default, every tensor and
                array is measured.
            progress: True for a progress bar, or a function that is called with
                the bytes done and the total.

        Returns:
            A `Stats` for each tensor and array. Those with NaNs come first,
            then those with infinities, and then the rest.

        Raises:
            MismatchError: `select` is empty, or a path in it matches nothing.
            CorruptError: A tensor is damaged.

        Examples:
            >>> import portackpt, torch
            >>> run = {"good": torch.ones(2), "bad": torch.tensor([torch.nan])}
            >>> portackpt.save(run, "run.h5")
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     [(each.path, each.nans) for each in checkpoint.stats()]
            [('bad', 1), ('good', 0)]
        """
        from .stats.api import measure

        with naming(self._name):
            patterns = paths.Patterns("select", () if select is None else select)
            if select is not None and not patterns:
                raise MismatchError("`select` is empty", "name a path, or pass None for everything")
            return measure(self._file, patterns, progress)

    @property
    def metadata(self) -> dict[str, Any]:
        """The `metadata` that was passed to `save`, or an empty dict.

        Examples:
            >>> import portackpt
            >>> portackpt.save({"step": 3}, "run.h5", metadata={"loss": 0.4})
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     checkpoint.metadata
            {'loss': 0.4}
        """
        with naming(self._name):
            return metadata_of(self._file)

    def __getitem__(self, path: str) -> Any:
        """Return `self.load(path)`."""
        return self.load(path)

    def load(
        self,
        path: str,
        *,
        device: DeviceLike | None = None,
        trusted: Trusted = (),
        rebuild: bool = True,
    ) -> Any:
        """Load one part of the checkpoint, as `portackpt.load` would make it.

        Args:
            path: The path of a value, an object or a container.
            device: The device for its tensors. By default each returns to the
                device that it was saved from, or else to the CPU.
            trusted: Classes and functions that the file may use, as in
                `portackpt.load`.
            rebuild: If False, modules and optimizers come back as state dicts,
                so nothing has to be trusted.

        Returns:
            A new object with what is at `path`.

        Raises:
            MismatchError: The checkpoint has no such path.
            UntrustedError: The value needs a class or function that is not in
                `trusted`. The other errors of `portackpt.load` apply too.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"model": torch.nn.Linear(4, 2)}, "run.h5")
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     checkpoint.load("model", device="cpu")
            Linear(in_features=4, out_features=2, bias=True)
        """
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
        """Read a dense tensor, or a slice of it, as a torch tensor.

        Only the blocks of the file that the slice touches are read.

        Args:
            path: The path of a dense tensor or a NumPy array.
            index: An integer, a slice, `...`, or a tuple of those. By default
                the whole tensor is read.
            device: The device for the result.

        Returns:
            A new contiguous tensor with the values of `saved[index]`.

        Raises:
            MismatchError: The checkpoint has no dense tensor at `path`.
            IndexError: `index` is out of range.
            DeviceError: `device` is not available.
            CorruptError: The blocks that were read are damaged.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"table": torch.arange(6).view(3, 2)}, "run.h5")
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     checkpoint.tensor("table", (slice(1, 3), 0))
            tensor([2, 4])
        """
        from .._api.load import tensor_of

        node, raw = self._slice(path, index)
        with naming(self._name):
            return tensor_of(raw, node.dtype, device)

    def numpy(self, path: str, index: Any = ...) -> np.ndarray[Any, Any]:
        """Read a dense tensor, or a slice of it, as a NumPy array.

        This does not need torch. bfloat16 and float8 values get the dtypes of
        the ml_dtypes package.

        Args:
            path: The path of a dense tensor or a NumPy array.
            index: An integer, a slice, `...`, or a tuple of those. By default
                the whole tensor is read.

        Returns:
            A new array in C order with the values of `saved[index]`.

        Raises:
            MismatchError: The checkpoint has no dense tensor at `path`.
            IndexError: `index` is out of range.
            UnsupportedError: NumPy has no such dtype.
            CorruptError: The blocks that were read are damaged.

        Examples:
            >>> import portackpt, torch
            >>> portackpt.save({"table": torch.eye(3)}, "run.h5")
            >>> with portackpt.open("run.h5") as checkpoint:
            ...     checkpoint.numpy("table", (..., 0))
            array([1., 0., 0.], dtype=float32)
        """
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
    """Open a checkpoint to list it, or to read single values and slices.

    Opening reads only the file's index, so it is quick however large the
    tensors are.

    Args:
        f: The checkpoint: a path, a URL or a binary file object. It may also be
            a sharded directory, or a torch, safetensors or NumPy file.
        verify: If False, the checksums of uncompressed tensors are not checked.
        foreign: If True, HDF5 files that another program wrote or edited are
            read too.
        storage_options: Options for a URL's back end, such as credentials.
        base: For an incremental checkpoint whose base is not beside it, the
            base's file or folder.

    Returns:
        A `Checkpoint`. Use it in a `with` block, or call its `close`.

    Raises:
        CorruptError: The file's index is damaged, or the file is cut short.
        FormatError: The file is not in a format that portackpt reads.
        OSError: The file cannot be read.

    Examples:
        >>> import portackpt, torch
        >>> run = {"model": torch.nn.Linear(4, 2), "step": 3}
        >>> portackpt.save(run, "run.h5")
        >>> with portackpt.open("run.h5") as checkpoint:
        ...     print(checkpoint.paths())
        ...     print(checkpoint["step"])
        ['model/weight', 'model/bias', 'step']
        3
    """
    return Checkpoint(f, verify=verify, foreign=foreign, storage_options=storage_options, base=base)


def verify(
    f: streams.FileLike,
    *,
    foreign: bool = False,
    progress: Progress = None,
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
) -> None:
    """Read a whole checkpoint and check every checksum.

    The call returns if the file is sound. It builds no objects, so nothing has
    to be trusted.

    Args:
        f: The checkpoint: a path, a URL, a binary file object or a sharded
            directory. It may also be a zip file of torch or NumPy.
        foreign: If True, an HDF5 file that another program wrote or edited is
            accepted too. What that program wrote has no checksums, so damage to
            it is not found.
        progress: True for a progress bar, or a function that is called with the
            bytes done and the total.
        storage_options: Options for a URL's back end, such as credentials.
        base: For an incremental checkpoint whose base is not beside it, the
            base's file or folder.

    Raises:
        CorruptError: The file is damaged or cut short. The message names the
            damaged tensors.
        FormatError: The format is unknown, or has no checksums to check, as
            with safetensors.
        OSError: The file cannot be read.

    Examples:
        >>> import portackpt, torch
        >>> portackpt.save(torch.nn.Linear(4, 2), "model.h5")
        >>> portackpt.verify("model.h5")
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    with naming(streams.name_of(f)), open_file(f, foreign=foreign, base=base) as file:
        total = sum(node.nbytes for node in file.nodes if node.children is node.data is None)
        with tracking(progress, f"Verifying {file.name}", total) as file.advance:
            file.verify_all()
