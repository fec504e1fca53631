"""The three layouts of `torch.save`, and that of TorchScript. Any other pickle reads too."""

from __future__ import annotations

import io
import itertools
import re
import struct
import tarfile
from typing import IO, Any

from .._errors import FormatError, UnsupportedError
from .._printable import listed
from .._storage import archives
from . import signatures
from .blobs import Blob, Part, cut_short, heads
from .described import Contents
from .pickles import models, torch_values
from .pickles.resolver import Resolver, handles
from .pickles.unpickler import Call, Name, sizes

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C

_COUNT_SIZE = 8
_SAMPLED = 4096  # bytes of each storage that show whether it is a hole
# Under protocol 0, a persistent id is only the text that Python prints for it.
_PRINTED = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '([\w:]+)', (\d+)(?:, None)?\)")
# A pickle can name one id any number of times, so an id must be quick to go through.
_LONGEST_ID, _MOST_FIELDS = 256, 6
_TAR_MEMBERS = ("storages", "tensors", "pickle")
_MOST_TAR_MEMBERS = 16  # tarfile can be sent round in a circle by a size below zero


def _fields(saved: Any) -> tuple[Any, ...]:
    if (
        isinstance(saved, str)
        and len(saved) <= _LONGEST_ID
        and (found := _PRINTED.fullmatch(saved))
    ):
        return "storage", Name(found[1]), found[2], found[3], int(found[4])
    if (
        type(saved) is not tuple
        or len(saved) > _MOST_FIELDS
        or saved[0] not in ("storage", "module")
    ):
        raise cut_short("it has a persistent id that is not torch's")
    return saved


def _key(key: Any) -> str:
    return key if type(key) is str and len(key) <= _LONGEST_ID else str(*sizes([key]))


def _check_skipped_data(storages: list[Blob]) -> None:
    """`skip_data` leaves holes with the checksum 0, which a program may have filled since."""
    storages = [blob for blob in storages if blob.size]
    if not storages or any(blob.crc != 0 for blob in storages):
        return
    if not any(any(head) for head in heads(storages, _SAMPLED)):
        raise UnsupportedError(
            "it was written under torch.serialization.skip_data, so its tensors have no values",
            "save it again outside that context",
        )
    for blob in storages:
        blob.crc, blob.is_sound = None, True


def read(part: Part, resolver: Resolver) -> Contents:
    named = [(*name.partition("/")[::2], blob) for name, blob in part.members.items()]
    folders = [folder for folder, name, _ in named if name == archives.TORCH_PICKLE]
    if len(folders) != 1:
        if known := signatures.of_archive(list(part.members)):
            raise known.refusal()
        raise FormatError(
            f"this zip archive of {listed(list(part.members), 5)} is neither a torch file nor an "
            ".npz",
            "unpack it, and open the file in it that holds the weights",
        )
    members = {name: blob for folder, name, blob in named if folder == folders[0]}
    _check_skipped_data([blob for name, blob in members.items() if name.startswith("data/")])
    is_swapped = "byteorder" in members and resolver.read(members["byteorder"]) == b"big"

    def storage(saved: Any) -> Any:
        _, cls, key, device, count = _fields(saved)
        dtype, size = torch_values.typed(cls, count)
        blob = members.get(f"data/{_key(key)}")
        if blob is None:
            raise cut_short(f"the archive lacks data/{_key(key)}")
        return torch_values.storage(blob, 0, size, dtype, device, is_swapped)

    tree = resolver.unpickle(io.BytesIO(resolver.read(members[archives.TORCH_PICKLE])), storage)
    if "constants.pkl" not in members:
        return Contents(tree)
    state = models.scripted_state_dict(resolver, tree, members)
    if not state and any(name.startswith("constants/") for name in members):
        raise UnsupportedError(
            "this TorchScript model is frozen, so its weights have no names",
            "save the state dict of the model that it was made from",
        )
    return Contents(state)


def read_old(part: Part, resolver: Resolver) -> Contents:
    tree = _read_pickles(part.stream, part.size, part, resolver)
    part.refuse_another_at(end := part.stream.tell())
    if end < part.size:
        resolver.notes.add("left out, as it follows the pickle", f"byte {end} on")
    return Contents(tree)


@handles("torch.storage._load_from_bytes")
def _nested(resolver: Resolver, call: Call) -> Any:
    """Outside `torch.save`, each storage is pickled as a whole file of the old layout."""
    raw = resolver.raw(call.args[0])
    return _read_pickles(io.BytesIO(raw), len(raw), Blob.of(raw).home, resolver)


def _read_pickles(file: IO[bytes], size: int, home: Any, resolver: Resolver) -> Any:
    """The storages follow the pickles, each after its length. `file` is left after the last."""
    first = resolver.unpickle(file)
    if type(first) is not int or first != _MAGIC_NUMBER:
        return first
    resolver.unpickle(file)  # the layout's version
    resolver.unpickle(file)  # the writer's byte order, though the data is always little-endian
    found: dict[str, tuple[Blob, Any]] = {}

    def storage(saved: Any) -> Any:
        kind, cls, *rest = _fields(saved)
        if kind == "module":  # a class, followed by its source code
            return cls
        key, device, count, window = (*rest, None)[:4]
        dtype, nbytes = torch_values.typed(cls, count)
        blob, _ = found.setdefault(_key(key), (Blob(home, None, nbytes), count))
        start, length = (torch_values.typed(cls, n)[1] for n in (window or (0, 0, count))[1:])
        return torch_values.storage(blob, start, length, dtype, device, False)

    tree = resolver.unpickle(file, storage)
    keys = list(map(_key, resolver.unpickle(file)))
    if sorted(keys) != sorted(found):
        raise cut_short("its list of storages does not fit its tensors")
    prefixes, at = [], file.tell()
    for blob, _ in map(found.__getitem__, keys):
        prefixes.append(Blob(home, at, _COUNT_SIZE))
        blob.offset = at + _COUNT_SIZE
        at = blob.offset + blob.size
    if at > size:
        raise cut_short(f"it has {size:,} bytes, where its tensors need {at:,}")
    counts = [int.from_bytes(raw, "little") for raw in heads(prefixes, _COUNT_SIZE)]
    if counts != [found[key][1] for key in keys]:
        raise cut_short("a storage does not have the size that its tensors need")
    file.seek(at)
    return tree


def read_tar(part: Part, resolver: Resolver) -> Contents:
    """The layout of torch's first releases, in which torchvision's early weights still travel."""
    file, found = part.stream, dict[int, Any]()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = itertools.islice(archive, _MOST_TAR_MEMBERS)
        starts = {member.name: member.offset_data for member in members}
    if not starts.keys() >= set(_TAR_MEMBERS):
        raise FormatError(
            "this tar archive is not a torch file",
            "unpack it, and open the file in it that holds the weights",
        )

    def numbers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", file.read(8 * count))

    file.seek(starts["storages"])
    whole = {}
    for _ in range(resolver.unpickle(file)):
        key, device, cls = resolver.unpickle(file)
        dtype, size = torch_values.typed(cls, *numbers(1))
        blob = Blob(part, file.tell(), size)
        if file.seek(size, 1) > part.size:
            raise cut_short("it ends within a storage")
        found[sizes([key])[0]] = torch_values.storage(blob, 0, size, dtype, device, False)
        whole[key] = blob, cls, device
    for key, owner, *window in map(sizes, resolver.unpickle(file)):
        blob, cls, device = whole[owner]
        (_, start), (dtype, size) = (torch_values.typed(cls, count) for count in window)
        found[key] = torch_values.storage(blob, start, size, dtype, device, False)

    file.seek(starts["tensors"])
    for _ in range(resolver.unpickle(file)):
        key, owner = sizes(resolver.unpickle(file)[:2])
        [rank] = struct.unpack("<I4x", file.read(8))
        shape, strides, [offset] = numbers(rank), numbers(rank), numbers(1)
        found[key] = torch_values.dense(resolver, (found[owner], offset, shape, strides))

    file.seek(starts["pickle"])
    tree = resolver.unpickle(file, lambda id: id[0] if type(id) is tuple else found[int(id)])
    return Contents(tree)
