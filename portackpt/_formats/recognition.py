"""Tells a file's format by its content, and opens it."""

from __future__ import annotations

import json
import os
import re

from .._errors import Error, FormatError, LimitError, naming
from .._file.collector import collector_paused
from .._file.notes import Notes
from .._storage import streams
from .._storage.folders import folder_at
from . import Growth, blobs, encoding, indexes, npz, safetensors_files, torch_files, torch_tars
from .blobs import Part
from .described import Contents
from .pickles.resolver import Resolver
from .reader import FormatReader

_HEAD_SIZE = 512
# Before protocol 2 a pickle has no mark, so it is known by a first container or class.
_PICKLE = re.compile(
    rb"\x80|L%d|(\([dl]|c[\w.]+\n\w+\n)p\d+\n|([]}]|c[\w.]+\n\w+\n)q[\0\1]"
    % torch_files.MAGIC_NUMBER
)


def _format_of(part: Part) -> str | None:
    part.stream.seek(0)
    head = part.stream.read(_HEAD_SIZE)
    part.stream.seek(0)
    # First, since the length that it starts with can look like any of the others.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith(b"PK"):
        return "zip"
    if _PICKLE.match(head):
        return "pickle"
    if head[257:262] == b"ustar":
        return "tar"
    text = head.decode(json.detect_encoding(head), "ignore")
    return "index" if text.lstrip().startswith("{") else None


def _is_named_as_index(f: streams.FileLike, part: Part) -> bool:
    """So that an index with a comment in front, or an empty one, is refused as bad JSON."""
    return streams.name_of(f).lower().endswith(".index.json") and not _format_of(part)


class _Opening:
    def __init__(self, growth: Growth) -> None:
        self._growth, self._notes = growth, Notes()
        self._resolver = Resolver(self._notes)
        self._parts: list[Part] = []

    def reader(self, f: streams.FileLike, part: Part) -> FormatReader:
        if _format_of(part) == "index" or _is_named_as_index(f, part):
            self._resolver.allow(part.size)
            contents = indexes.read(f, part, self._shard, self._notes)
        else:
            contents = self._read(part)
        nodes, views = encoding.nodes_of(contents, self._resolver)
        self._check_growth(sum(node.nbytes for node in nodes if node.is_dense))
        encoding.finish(nodes)
        return FormatReader(nodes, views, self._parts, self._notes)

    def _shard(self, location: str, name: str) -> Contents:
        with naming(name):
            tree, metadata = self._read(Part(streams.open_source(location), name, location))
            return Contents(self._resolver.value(tree), metadata)

    def _read(self, part: Part) -> Contents:
        self._parts.append(part)
        match _format_of(part):
            case "safetensors":
                return safetensors_files.read(part, self._resolver)
            case "pickle":
                return Contents(torch_files.read_old(part, self._resolver), {})
            case "tar":
                return Contents(torch_tars.read(part, self._resolver), {})
            case "zip":
                part.unzip()
                self._check_growth(sum(b.size for p in self._parts for b in p.members.values()))
                is_npz = all(name.endswith(npz.EXTENSION) for name in part.members)
                return Contents(
                    (npz.read if is_npz else torch_files.read)(part, self._resolver), {}
                )
        raise FormatError(
            "expected a safetensors or torch file, but this is neither",
            "if it is a Git LFS pointer, run `git lfs pull`, or else download it again",
        )

    def _check_growth(self, total: int) -> None:
        size = sum(part.size for part in self._parts)
        if total > self._growth.factor * size + self._growth.free:
            raise LimitError(
                f"its {size:,} bytes expand to {total:,} bytes",
                f"if that is meant, {self._growth.remedy}",
            )


@collector_paused()
def reader_for(
    f: streams.FileLike, source: bytes | streams.Source | None, growth: Growth
) -> FormatReader | None:
    """None if it is in no format that can be read. A folder has no `source`."""
    name = location = ""
    if source is None:
        assert isinstance(f, (str, bytes, os.PathLike))
        folder = folder_at(f if isinstance(f, str) else os.fsdecode(f))
        if not (name := indexes.weights_in(folder.files())):
            return None
        f = location = folder.join(name)
        source = streams.open_source(location)
    part = Part(source, name, location)
    if not (name or _format_of(part) or _is_named_as_index(f, part)):
        return None
    try:
        return _Opening(growth).reader(f, part)
    except (Error, OSError, RecursionError, MemoryError, ImportError):
        raise
    except Exception as error:  # any value of a file can be of any type
        # An argument may be a value of the file's, which could take for ever to print.
        said = "".join(f": {each[:200]}" for each in error.args[:1] if isinstance(each, str))
        raise blobs.cut_short(type(error).__name__ + said) from error
