"""The file that a new one is going to refer to, and how the new one says so."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from ... import _core
from ..._errors import Error, FormatError
from ..._storage import streams
from ..collector import collector_paused
from ..node import REQUIRED_FEATURES, Node
from ..storage import BaseStorage

FEATURE = "base"


class Reference(NamedTuple):
    path: str  # in the base
    changes: dict[str, Node]  # the children of a delta, or none if the bytes are the same


def refer(root: Node, name: str, digest: str, references: Mapping[Node, Reference]) -> None:
    """Turn datasets that are yet to be written into the groups that stand for them."""
    features = {*root.attrs.get(REQUIRED_FEATURES, "").split(), FEATURE}
    for node, (path, changes) in references.items():
        own = {"type": "in_base", "dtype": node.dtype, "shape": node.shape, "path": path}
        if changes:
            own["type"] = "delta"
            features.add("deltas")
        if "type" in node.attrs:
            own["dataset_type"] = node.attrs["type"]
        node.attrs, node.children, node.data, node.nbytes = {**node.attrs, **own}, changes, None, 0
    pin = {REQUIRED_FEATURES: " ".join(sorted(features)), "base_name": name, "base_sha256": digest}
    root.attrs = {**root.attrs, **pin}


def can_be_referred_to(node: Node) -> bool:
    """For a node that was read: whether it is a tensor or an array that has checksums."""
    return node.children is None and node.data is None and is_plain_array(node)


def is_plain_array(node: Node) -> bool:
    return node.attrs.get("type", "ndarray") == "ndarray" and node.dtype in _core.DTYPES


class OpenBase:
    """A base with its nodes as they are stored, for comparing a tree with them."""

    def __init__(
        self, location: streams.FileLike, source: bytes | streams.Source, file: _core.SealedFile
    ) -> None:
        self.location, self.source, self.file = location, source, file
        self.name = streams.name_of(location)
        self.digest = hashlib.sha256(file.metadata()).hexdigest()
        with collector_paused():
            self.nodes = file.nodes(Node)


def base_at(earlier: streams.FileLike) -> OpenBase:
    """What a new file may refer to: `earlier`, or else its base, so that there is no chain."""
    name = streams.name_of(earlier)
    try:
        file = _core.SealedFile(source := streams.open_source(earlier))
        if FEATURE not in file.features or "shards" in file.features:
            _core.Reader(file)  # refuses an index of shards
            return OpenBase(earlier, source, file)
        file = file.find_base(storage := BaseStorage(earlier, earlier))
        return OpenBase(*storage.last_opened, file)
    except (FormatError, IsADirectoryError) as error:
        problem = error.problem if isinstance(error, Error) else "it is a folder"
        raise FormatError(
            f"a base has to be a single, unedited portackpt file, and {name} is not ({problem})",
            "turn it into one with `portackpt convert`, or save without `base`",
        ) from None
    except Error as error:
        raise type(error)(
            f"{name} cannot serve as a base: {error.problem}",
            "pass a complete, undamaged file, or save without `base`",
        ) from None
