from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from .. import _core
from .._engine import registry
from .._engine.decode import Decoder
from .._engine.leaf import CPU, Leaf, Memory, Trainable
from .._engine.options import Options
from .._engine.placement import DeviceSpec, MapLocation, Placement
from .._engine.trust import Trust, Trusted
from .._errors import MismatchError, naming
from .._file import paths
from .._file.collector import collector_paused
from .._file.entry import Entry
from .._file.selection import Selection
from .._formats import open_file
from .._storage import streams
from .._storage.progress import Progress, tracking
from .per_rank import warn_of_first_rank

_FAMILIES = {"torch": "tensor", "numpy": "ndarray", "jax": "jax"}  # the name of each one's leaf


@collector_paused()
def load(
    f: streams.FileLike,
    map_location: MapLocation = None,
    *,
    device: DeviceSpec = None,
    dtype: Any = None,
    select: str | Iterable[str] | None = None,
    mmap: bool = False,
    pin_memory: bool = False,
    verify: bool = True,
    trusted: Trusted = (),
    rebuild: bool = True,
    foreign: bool = False,
    progress: Progress = None,
    arrays: Literal["torch", "numpy", "jax"] | None = None,
    cache: bool | None = None,
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
) -> Any:
    """Make new objects from a checkpoint.

    `load` needs only the file, as `torch.load` does. To fill a model and an
    optimizer that you have built already, use `restore`.

    A file holds no code, only the names of classes and functions. Those of your
    own program must be in `trusted`, unless you pass `rebuild=False`. By
    default, each tensor returns to the device that it was saved from, or to the
    CPU, with a warning, if this machine lacks that device.

    Args:
        f: The checkpoint: a path, a URL or a binary file object. It may also be
            a sharded directory, or a torch, safetensors or NumPy file.
        map_location: Chooses devices by saved device, as in `torch.load`.
        device: One device for all tensors, or a dict from path prefixes to
            devices. It takes precedence over `map_location`.
        dtype: Converts floating-point tensors to this dtype, except for the
            state of optimizers, schedulers and gradient scalers.
        select: One or more paths or globs. Only what they match is read, and an
            object that is selected in part comes back as a dict.
        mmap: If True, uncompressed tensors of a local file are mapped
            copy-on-write instead of being copied into memory.
        pin_memory: If True, CPU tensors are read into pinned memory.
        verify: If False, the checksums of uncompressed tensors are not checked.
        trusted: The classes and functions, beyond torch's usual ones, that the
            file may use: the objects, their full names, or their packages.
        rebuild: If False, modules and optimizers come back as state dicts and
            other objects as plain data, so nothing has to be trusted.
        foreign: If True, HDF5 files that another program wrote or edited are
            read too.
        progress: True for a progress bar, or a function that is called with the
            bytes done and the total.
        arrays: "torch", "numpy" or "jax" returns every array as that library's.
            By default each comes back as what it was saved as.
        cache: Whether the data stays in the operating system's page cache. By
            default it does if there is room.
        storage_options: Options for a URL's back end, such as credentials.
        base: For an incremental checkpoint whose base is not beside it, the
            base's file or folder.

    Returns:
        The saved tree, or the selected part of it.

    Raises:
        UntrustedError: The file needs a class or function that is not in
            `trusted`.
        UnsupportedError: An object cannot be rebuilt, as when it held a lambda,
            or the file needs a newer portackpt.
        MismatchError: A path in `select` or `device` matches nothing, or a
            value is too large for `dtype`.
        DeviceError: A device that you asked for is not available.
        CorruptError: The file is damaged or cut short.
        FormatError: The file is not in a format that portackpt reads.
        ValueError: Both `mmap` and `pin_memory` are set.
        OSError: The file cannot be read.

    Examples:
        >>> import portackpt, torch
        >>> run = {"model": torch.nn.Linear(4, 2), "step": 3}
        >>> portackpt.save(run, "run.h5")
        >>> portackpt.load("run.h5", device="cpu")["model"]
        Linear(in_features=4, out_features=2, bias=True)
        >>> list(portackpt.load("run.h5", rebuild=False)["model"])
        ['weight', 'bias']
        >>> portackpt.load("run.h5", select="step")
        {'step': 3}
    """
    _refuse_target(f, map_location)
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    if mmap and pin_memory:
        raise ValueError("mapped memory cannot be pinned; pass either mmap or pin_memory")
    memory = Memory.MAPPED if mmap else Memory.PINNED if pin_memory else Memory.FASTEST
    with naming(streams.name_of(f)):
        placement = Placement(device, map_location)
        options = Options(
            Trust(trusted), placement, rebuild, _family(arrays), float_name(dtype), memory
        )
        with open_file(f, verify=verify, foreign=foreign, cache=cache, base=base) as file:
            selection = None if select is None else Selection(file.root, select)
            if selection and selection.is_empty:
                raise MismatchError(
                    "`select` is empty", "name a path, or pass None to load everything"
                )
            made = _load(Entry.top(file, selection), options, progress)
            warn_of_first_rank(file, selection)
            return made


def load_entry(
    entry: Entry, device: DeviceSpec = "cpu", trusted: Trusted = (), *, rebuild: bool = False
) -> Any:
    """`load`, for one entry of a file that is open."""
    arrays = None if rebuild else arrays_without_torch()
    return _load(entry, Options(Trust(trusted), Placement(device), rebuild, arrays), None)


def arrays_without_torch() -> Leaf | None:
    """Where nobody can say which arrays they want, NumPy's take the place of absent torch's."""
    return _family("numpy") if registry.lacking("torch") else None


def tensor_of(raw: Any, dtype: str, device: DeviceSpec) -> Any:
    """`raw` is a NumPy array of bytes, whose last dimension holds those of one element."""
    leaf = registry.with_devices("a tensor", "read it with numpy()")
    return leaf.from_bytes(raw, dtype, Placement(device).by_path([""]) or CPU)


def _load(entry: Entry, options: Options, progress: Progress) -> Any:
    file, entry = entry.file, entry.selected(as_state_dict=not options.rebuild)
    decoder = Decoder(file, options)
    decoder.survey.add(entry)
    decoder.check()
    options.placement.check_all_matched(path for path, _ in paths.walk(file.root))
    total = sum(node.nbytes for node in decoder.survey.datasets()) if progress else 0
    with tracking(progress, f"Loading {file.name}", total) as file.advance:
        decoder.read()
        made = decoder.decode(entry)
        decoder.finish()
    options.placement.warn_of_fallback(file.name)
    return made


def _family(arrays: str | None) -> Leaf | None:
    if arrays is not None and arrays not in _FAMILIES:
        raise ValueError(f"`arrays` takes one of {list(_FAMILIES)}, or None, not {arrays!r}")
    return None if arrays is None else registry.leaf(_FAMILIES[arrays], f"arrays={arrays!r}")


def float_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    is_float = name in _core.DTYPES and name.startswith(("float", "bfloat"))
    if isinstance(dtype, str) or not is_float:
        raise TypeError(f"`dtype` takes a floating-point torch.dtype or NumPy dtype, not {dtype!r}")
    return name


def _refuse_target(f: object, map_location: object) -> None:
    """A model is callable and a tree is a mapping, so either would pass for a `map_location`."""
    devices = map_location.values() if isinstance(map_location, Mapping) else [map_location]
    if isinstance(f, (Mapping, list, tuple)) or any(map(_has_state, [f, *devices])):
        raise TypeError(
            "load(f) makes new objects and takes none to fill; to fill a model or a tree that you "
            "built, call restore(model, f)"
        )


def _has_state(obj: object) -> bool:
    kind = registry.kind_of(obj)
    return isinstance(kind, Trainable) or kind.stateful
