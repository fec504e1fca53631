"""How a file that is being written states its base, and the datasets that lie there."""

from __future__ import annotations

from ... import _core
from ..node import REQUIRED_FEATURES, Node

FEATURE = "base"


def put_pin(root: Node, name: str, digest: str) -> None:
    """Say in the root which file the base is."""
    features = " ".join(sorted({*root.attrs.get(REQUIRED_FEATURES, "").split(), FEATURE}))
    pin = {REQUIRED_FEATURES: features, "base_name": name, "base_sha256": digest}
    root.attrs = {**root.attrs, **pin}


def can_be_referred_to(node: Node) -> bool:
    """For a node that was read: whether it is a tensor or an array that has checksums."""
    return node.children is None and node.data is None and is_plain_array(node)


def is_plain_array(node: Node) -> bool:
    return node.attrs.get("type", "ndarray") == "ndarray" and node.dtype in _core.DTYPES


def make_reference(dataset: Node, path: str) -> None:
    """Turn a dataset that is yet to be written into the group that stands for it."""
    own = {"type": "in_base", "dtype": dataset.dtype, "shape": dataset.shape, "path": path}
    if "type" in dataset.attrs:
        own["dataset_type"] = dataset.attrs["type"]
    dataset.attrs, dataset.children, dataset.data = {**dataset.attrs, **own}, {}, None
    dataset.nbytes = 0
