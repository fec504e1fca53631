from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Sequence
from typing import Any

from ..._api.edits.kinds import Edit
from ..._api.load import float_name
from ..._engine import registry
from ..._engine.trust import Trusted
from ..._errors import UnsupportedError, naming
from ..._file.entry import Entry
from ..._file.notes import Notes
from ..._file.renaming import Rename
from ..._file.sharded.views import differences
from ..._file.streaming import PieceReader
from ..._formats import open_file
from ..._storage import output, pending, streams
from ..._storage.progress import Progress, tracking
from . import checkpoints, flat, hub, hub_folders, narrowing, npz, safetensors_files, subtrees
from .safetensors_files import INDEX_EXTENSION, SHARD_SIZE

_TARGETS = {
    "checkpoint": (".h5", ".hdf5"),
    "torch": (".pt", ".pth", ".bin", ".ckpt", ".pth.tar"),
    "safetensors": (".safetensors",),
    "shards": (INDEX_EXTENSION,),
    "npz": (".npz",),
    "folder": tuple(dict.fromkeys(("/", os.sep))),
}
_SEVERAL_FILES = ("shards", "folder")


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    subtree: str | None = None,
    shard_size: int | None = None,
    old_format: bool = False,
    trusted: Trusted = (),
    progress: Progress = None,
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
    accept_edits: bool = False,
    config: Any = None,
    select: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    rename: Rename = None,
    edits: Edit | Iterable[Edit] = (),
    dtype: Any = None,
    compress: bool = False,
) -> list[str]:
    """Convert a checkpoint to another format, or write a changed copy of it.

    The end of `dst` chooses the format:

    - ".h5" or ".hdf5" gives a portackpt checkpoint, which needs no base.
    - ".pt", ".pth", ".bin", ".ckpt" or ".pth.tar" gives a file for
      `torch.load`.
    - ".safetensors" gives one such file, and ".safetensors.index.json" shards.
    - ".npz" gives a NumPy archive.
    - "/" gives the folder that Transformers' `save_pretrained` would write. Any
      model that is in the folder already is replaced.

    Only what is kept is read, a piece at a time, so the source may be larger
    than memory. The changes apply in this order: `dtype`, `edits`, `select` and
    `exclude`, `rename`, and last `subtree`.

    Args:
        src: The path or URL of anything that `load` reads.
        dst: The path or URL to write. Shards and folders must be local.
        subtree: A path, such as "model". What is there is converted as if it
            were the whole source.
        shard_size: The size of a safetensors shard in bytes, 5 GB by default.
        old_format: If True, a torch file gets the format of torch before 1.6.
        trusted: The class of a saved model's config, if it is not from
            Transformers and `dst` is a folder. Nothing else needs trust.
        progress: True for a progress bar, or a function that is called with the
            bytes done and the total.
        storage_options: Options for a URL's back end, such as credentials.
        base: For an incremental checkpoint whose base is not beside it, the
            base's file or folder.
        accept_edits: If True, a checkpoint that an HDF5 program has changed is
            converted. By default it is refused, because such changes cannot be
            told from damage.
        config: A Transformers config, or its file or folder. A bare state dict
            needs it to become a folder.
        select: One or more paths or globs to keep. By default all are kept.
        exclude: One or more paths or globs to leave out.
        rename: A dict from old path prefixes to new ones, or a function from an
            old path to its new path or None.
        edits: One or more of `Concat`, `Split` and `Transpose`.
        dtype: Converts floating-point tensors to this dtype, as in `load`.
        compress: If True, a ".h5" result is compressed without loss.

    Returns:
        A list with a line of text for each thing that the result does not hold
        as the source did, such as tied tensors that became copies.

    Raises:
        UnsupportedError: The format of `dst` is unknown or does not take an
            option that you passed, or the result would replace its source
            without holding all of it.
        MismatchError: A path matches nothing, a tensor does not fit its edit,
            or a value is too large for `dtype`.
        CorruptError: The source is damaged, or it needs `accept_edits`.
        FormatError: The source is not in a format that portackpt reads.
        OSError: A file cannot be read or written.

    Examples:
        >>> import portackpt, torch
        >>> run = {"model": torch.nn.Linear(4, 2), "step": 3}
        >>> portackpt.save(run, "run.h5")
        >>> notes = portackpt.convert(
        ...     "run.h5",
        ...     "model.safetensors",
        ...     subtree="model",
        ...     dtype=torch.bfloat16,
        ... )
        >>> portackpt.load("model.safetensors")["weight"].dtype
        torch.bfloat16
    """
    source, destination = (streams.with_options(os.fspath(f), storage_options) for f in (src, dst))
    base, subtree = streams.with_options(base, storage_options), (subtree or "").strip("/")
    changes = narrowing.Changes(select, exclude, rename, edits, dtype)
    with naming(streams.name_of(destination)):
        target = _target_of(destination, shard_size, old_format)
        if compress and target != "checkpoint":
            raise UnsupportedError(
                "only a portackpt checkpoint can be compressed",
                "end the destination's name in .h5, or leave out `compress`",
            )
        if config is not None and target != "folder":
            raise UnsupportedError(
                "only a folder has a config",
                "end the destination's name in / to write a hub folder, or leave out `config`",
            )
        if config is None and target == "folder" and not changes.keeps_paths:
            raise UnsupportedError(
                "the result has other paths than the source, so the source's config may not fit it",
                "pass the config of the result, or choose a whole model with `subtree`",
            )
    source = hub_folders.checkpoint_in(source)
    pending.queue.wait_for(source)
    pending.queue.wait_for(destination)
    _check_place(destination, is_folder=target == "folder")
    with (
        naming(streams.name_of(source)),
        open_file(source, foreign=True, base=base, accept_edits=True, in_pieces=True) as file,
    ):
        of_source = [*checkpoints.check_edits(file, accept_edits), *file.facts.losses]
        of_source += hub_folders.left_behind(file.facts)
        is_lossless = target == "checkpoint" and changes.keeps_all and not subtree
        _protect(
            source, file.facts.parts, destination, is_lossless=is_lossless and not file.facts.losses
        )
        losses = Notes()
        of_objects = losses if target == "checkpoint" else Notes()  # other formats hold none
        undecided = differences(file) if file.ranks and not is_lossless else []
        is_taken = narrowing.apply(file, changes, subtree, of_objects)
        found = Entry.top(file).require(subtree, "`portackpt inspect` lists the paths")
        top = found.referent().selected(as_state_dict=True)  # the dotted keys under it as one dict
        for each in undecided:
            if is_taken(each.path, found.path):
                losses.add("differed between the ranks, and is rank 0's", each.unit)
        label = f"Writing {streams.name_of(destination)}"
        if target == "checkpoint":
            root = subtrees.root_of(top, losses) if subtree else file.root
            root = file.nodes[-1] if is_lossless else root
            checkpoints.write(file, root, destination, progress, label, compress)
            return of_source + losses.lines()
        reader, size = PieceReader(file), shard_size or SHARD_SIZE
        path = _local(destination) or destination
        with tracking(progress, label, reader.nbytes) as file.advance:
            if target == "folder":
                files = [_local(each) or each for each in (source, *file.facts.parts)]
                options = hub.Options(size, trusted, config, files, float_name(dtype))
                hub.write(top, reader, path, options, losses)
            elif target == "shards":
                safetensors_files.write_index(top, reader, path, size, losses)
            else:
                _write_file(top, reader, destination, target, losses, old_format)
    return of_source + losses.lines()


def _write_file(
    top: Entry, reader: PieceReader, destination: str, target: str, notes: Notes, old_format: bool
) -> None:
    with output.replacing(destination) as out:
        if target == "torch":
            from ..._backends.torch import files

            flat.note_torch_losses(top, notes)
            files.write(top, reader, out, is_old=old_format)
        else:
            (npz if target == "npz" else safetensors_files).write(top, reader, out, notes)
        reader.check_unread()


def _target_of(destination: str, shard_size: int | None, old_format: bool) -> str:
    name = streams.name_of(destination).lower()
    target = next((kind for kind, ends in _TARGETS.items() if name.endswith(ends)), None)
    if target is None:
        known = ", ".join(end for ends in _TARGETS.values() for end in ends)
        raise UnsupportedError(
            "the extension chooses the format, and this one is unknown",
            f"end the name in one of {known}, where / writes a hub folder",
        )
    if shard_size is not None and (target not in _SEVERAL_FILES or shard_size < 1):
        raise UnsupportedError(
            "`shard_size` must be above zero, and applies only to safetensors shards",
            f"pass a size in bytes, and a destination that ends in {INDEX_EXTENSION} or /",
        )
    if old_format and target != "torch":
        raise UnsupportedError(
            "only torch has an old format",
            "end the destination's name in .pt, or leave out `old_format`",
        )
    if target in _SEVERAL_FILES and _local(destination) is None:
        raise UnsupportedError(
            "shards and folders cannot be written to a URL",
            "convert to a local path, and upload the files afterwards",
        )
    if target == "torch" and registry.lacking("torch"):
        otherwise = "convert to .safetensors or .npz"
        raise registry.not_installed("writing a torch file", "torch", otherwise)
    return target


def _local(name: str) -> str | None:
    place = streams.locate(name)
    return os.fsdecode(place) if isinstance(place, bytes) else None


def _check_place(destination: str, *, is_folder: bool) -> None:
    path = _local(destination)
    if path is None:
        return
    above = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(above):
        raise FileNotFoundError(errno.ENOENT, "the folder does not exist; create it first", above)
    if os.path.isdir(path) and not is_folder:
        advice = "this is a folder, which a file cannot replace; choose another destination"
        raise IsADirectoryError(errno.EISDIR, advice, path)
    if os.path.exists(path) and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)


def _protect(source: str, parts: Sequence[str], destination: str, *, is_lossless: bool) -> None:
    """The result may replace its source only if it holds all that the source did."""
    if _is_same(source, destination) and not (is_lossless and not parts):
        raise UnsupportedError(
            "the result would replace its source, and might not hold all of it",
            "choose another destination",
        )
    if any(_is_same(part, destination) for part in parts):
        raise UnsupportedError(
            f"the source needs {streams.name_of(destination)}, which is a part of it",
            "choose another destination",
        )


def _is_same(one: str, other: str) -> bool:
    first, second = _local(one), _local(other)
    if first is None or second is None:
        return one == other
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
