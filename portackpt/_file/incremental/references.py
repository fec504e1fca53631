"""How a file states its base, and the datasets that lie there."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeGuard, TypeVar

from ... import _core
from ..._errors import FormatError, LimitError, UnsupportedError
from .. import dtypes
from ..node import REQUIRED_FEATURES, Node

T = TypeVar("T")

FEATURE = "base"
IN_BASE = "in_base"
# Of one dataset. Otherwise a small file could stand for any amount of data.
MOST_REFERENCES = 16

_NAME, _DIGEST = "base_name", "base_sha256"
_BARE_NAME = re.compile(r"(?!\.\.?\Z)[^/\\?\x00-\x1f\ud800-\udfff]{1,255}")
_OWN_ATTRIBUTES = ("type", "dtype", "shape", "path", "dataset_type")
_MOST_BYTES = 2**56


class Pin(NamedTuple):
    """Which file a base is."""

    name: str
    digest: str


def is_bare_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and _BARE_NAME.fullmatch(name) is not None


def has_base(root: Node) -> bool:
    return root.attrs.get(REQUIRED_FEATURES) == FEATURE


def put_pin(root: Node, pin: Pin) -> None:
    root.attrs = {**root.attrs, REQUIRED_FEATURES: FEATURE, _NAME: pin.name, _DIGEST: pin.digest}


def take_pin(root: Node) -> Pin:
    """Leaves the root as that of a whole file."""
    attrs = root.attrs = dict(root.attrs)
    name, digest, _ = (attrs.pop(each, None) for each in (_NAME, _DIGEST, REQUIRED_FEATURES))
    if not is_bare_name(name):
        raise invalid(f"the name of its base, {name!r}, is not a bare file name")
    if not (isinstance(digest, str) and re.fullmatch("[0-9a-f]{64}", digest)):
        raise invalid("it has no SHA-256 of its base")
    return Pin(name, digest)


def can_be_referred_to(node: Node) -> bool:
    """For a node that was read: whether it is a tensor or an array that has checksums."""
    return node.children is None and node.data is None and is_plain_array(node)


def is_plain_array(node: Node) -> bool:
    return node.attrs.get("type", "ndarray") == "ndarray" and node.dtype in _core.DTYPES


def make_reference(dataset: Node, path: str) -> None:
    """Turns a dataset that is yet to be written into the group that stands for it."""
    own = {"type": IN_BASE, "dtype": dataset.dtype, "shape": dataset.shape, "path": path}
    if "type" in dataset.attrs:
        own["dataset_type"] = dataset.attrs["type"]
    dataset.attrs, dataset.children, dataset.data = {**dataset.attrs, **own}, {}, None
    dataset.nbytes = 0


def take_path(group: Node) -> str:
    """Turns a reference into the dataset that it stands for, and returns its path in the base."""
    _, dtype, shape, path, kind = (group.attrs.get(name) for name in _OWN_ATTRIBUTES)
    if not (isinstance(dtype, str) and isinstance(shape, tuple) and isinstance(path, str)):
        raise invalid(f"an {IN_BASE} lacks a dtype, a shape or a path")
    if group.children != {} or kind not in (None, "ndarray") or min(shape, default=1) < 1:
        raise invalid(f"the {IN_BASE} for {path} is not an empty group that stands for an array")
    if dtype not in _core.DTYPES:
        raise UnsupportedError(f"{path} has the unknown dtype {dtype!r}; upgrade portackpt")
    if len(shape) > _core.MAX_RANK or dtypes.item_size(dtype) * math.prod(shape) > _MOST_BYTES:
        raise LimitError(f"{path} is larger than the format allows; use another checkpoint")
    attrs = {name: v for name, v in group.attrs.items() if name not in _OWN_ATTRIBUTES}
    group.attrs = attrs if kind is None else {"type": kind, **attrs}
    group.children, group.dtype, group.shape = None, dtype, shape
    group.nbytes = dtypes.item_size(dtype) * math.prod(shape)
    return path


def in_rounds(pairs: Iterable[tuple[T, int | None]]) -> list[dict[int | None, T]]:
    """Items by the id of their dataset in the base, in as few dicts as will hold them all."""
    rounds: list[dict[int | None, T]] = []
    seen: Counter[int | None] = Counter()
    for item, dataset in pairs:
        if seen[dataset] == len(rounds):
            rounds.append({})
        rounds[seen[dataset]][dataset] = item
        seen[dataset] += 1
    return rounds


def invalid(problem: str) -> FormatError:
    return FormatError(f"it breaks the format: {problem}; report this to whatever wrote the file")
