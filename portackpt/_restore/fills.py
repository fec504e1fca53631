"""The target's tensors, each with the dataset that will fill it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .. import _core
from .._adapters import torch_private
from .._errors import UnsupportedError
from .._format import dtypes, paths
from .._format.file import File
from .._format.node import Node
from .._load.tensors import saved_device
from .._tensors import copies, layout, reading
from .._tensors.identity import PLAIN_CLASSES
from .._tensors.placement import Placement
from .findings import Findings, describe, describe_node
from .source import Branch

_COMPARED_AT_ONCE = 8 << 20


def _is_usual(node: Node | None, tensor: torch.Tensor) -> bool:
    """The common case, which needs no other check: an ordinary tensor just like the saved one."""
    return (
        type(tensor) in PLAIN_CLASSES
        and node is not None
        and node.is_dense
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.shape == node.shape
        and dtypes.torch_names().get(tensor.dtype) == node.dtype
    )


def fits(node: Node | None, tensor: torch.Tensor) -> bool:
    """Whether `load_state_dict` could copy the one into the other, and keep the kind of value."""
    if _is_usual(node, tensor):
        return True
    if node is None or not node.is_tensor or node.dtype == "string":
        return False
    saved, current = node.attrs.get("dtype", node.dtype), str(tensor.dtype).removeprefix("torch.")
    if not keeps_kind(saved, tensor.dtype):
        return False
    if nn.parameter.is_lazy(tensor) or node.type == "uninitialized":
        return nn.parameter.is_lazy(tensor) and node.type in ("tensor", "uninitialized")
    # Before torch 0.4 a scalar had the shape [1].
    if tensor.shape != node.tensor_shape and (tensor.dim() or node.shape != (1,)):
        return False
    layout_name = f"sparse_{node.attrs.get('layout')}" if node.type == "sparse" else "strided"
    if str(tensor.layout) != f"torch.{layout_name}":
        return False
    return bool(saved == current or (_is_numeric(saved) and _is_numeric(current)))


def keeps_kind(saved: object, own: torch.dtype) -> bool:
    """Whether a cast from one dtype to the other keeps fractions and imaginary parts."""
    if "complex" in str(saved):
        return own.is_complex
    return "float" not in str(saved) or own.is_floating_point or own.is_complex


def _identity(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are tied."""
    if (
        type(tensor) in PLAIN_CLASSES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.numel()
    ):
        flags = tensor.is_conj(), tensor.is_neg()
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags
    return id(tensor) if nn.parameter.is_lazy(tensor) else layout.view_key(tensor)


def _is_numeric(dtype: str) -> bool:
    return dtype in _core.DTYPES and (not _core.DTYPES[dtype][1] or dtype.startswith("float8"))


class Fills:
    def __init__(self, file: File, findings: Findings, placement: Placement) -> None:
        self._file, self._findings, self._placement = file, findings, placement
        self._claims: dict[Any, tuple[Node, str]] = {}
        self._lazy: list[tuple[Any, tuple[int, ...]]] = []
        self.direct: list[tuple[Node, torch.Tensor]] = []
        self.awaiting_tensors: list[Node] = []  # they join `direct` once their tensors are made
        self.sources: defaultdict[int, list[Branch]] = defaultdict(list)  # by the tensor's id
        self.unrestored: set[int] = set()
        self.meta_devices: dict[int, torch.device] = {}

    def note_source(self, branch: Branch, tensor: torch.Tensor, path: str) -> None:
        """Note that `tensor` is restored from `branch`, perhaps through a hook that changes it."""
        if type(tensor) not in PLAIN_CLASSES and torch_private.is_sharded(tensor):
            raise UnsupportedError(
                f"{paths.shown(path)} is sharded over processes; restore before sharding, or use "
                "torch.distributed.checkpoint.load and portackpt.distributed.StorageReader"
            )
        self.sources[id(tensor)].append(branch)
        if tensor.is_meta and id(tensor) not in self.meta_devices:
            saved = saved_device(branch.node) if branch.node else "cpu"
            self.meta_devices[id(tensor)] = self._placement.device_for(saved, [path])

    def claim(self, branch: Branch, tensor: torch.Tensor, path: str) -> bool:
        """Note that `tensor` gets the branch's very values. False if it has them through a tie."""
        node: Any = branch.node
        self.note_source(branch, tensor, path)
        key = _identity(tensor)
        if type(tensor) not in PLAIN_CLASSES and nn.parameter.is_lazy(tensor) and node.is_dense:
            self._lazy.append((tensor, node.shape))
        claim = node, path
        first = self._claims.setdefault(key, claim)
        if first is claim:
            if type(key) is tuple and len(key) > 1 and 0 in key[3]:  # its strides
                self._check_expanded(node, tensor, path)
            return True
        other, other_path = first
        if other is not node and not self._same_values(node, other):
            self._findings.refuse(
                f"{other_path} and {path} are tied in the target but differ in the file; untie "
                "them, or restore only one with `select`"
            )
        return False

    def _check_expanded(self, node: Node, tensor: torch.Tensor, path: str) -> None:
        """Elements that share their memory can only take values that were shared as well."""
        saved = node.attrs.get("strides") or layout.c_strides(node.shape)
        steps = zip(tensor.shape, tensor.stride(), saved, strict=False)
        if any(size > 1 and not own and theirs for size, own, theirs in steps):
            self._findings.refuse(
                f"{paths.shown(path)} is an expanded tensor in the target but not in the file, so "
                "it has no room for the values; give it memory of its own with clone()"
            )

    def is_claimed(self, tensor: torch.Tensor) -> bool:
        return _identity(tensor) in self._claims or id(tensor) in self.sources

    def is_direct(self, node: Node, tensor: torch.Tensor) -> bool:
        """For a node that fits."""
        return node.is_dense and (
            type(tensor) in PLAIN_CLASSES
            or nn.parameter.is_lazy(tensor)
            or copies.is_ordinary(tensor)
        )

    def note_settings(self, branch: Branch, tensor: torch.Tensor, path: str, *, live: bool) -> None:
        """`live` means that the tensor was saved as itself, not through a `state_dict()`."""
        node: Any = branch.node
        current = dtypes.torch_names().get(tensor.dtype)
        if node.dtype != current and node.is_dense:
            self._findings.differs(paths.join(path, "dtype"), node.dtype, current)
        attrs = (branch.record or node).attrs
        saved = bool(attrs.get("requires_grad"))
        if (
            (live or saved or attrs.get("parameter"))
            and tensor.is_leaf
            and saved != tensor.requires_grad
            # A state dict in the target has no say in what is trained.
            and (isinstance(tensor, nn.Parameter) or not attrs.get("parameter"))
        ):
            self._findings.differs(paths.join(path, "requires_grad"), saved, tensor.requires_grad)

    def reject(self, branch: Branch, tensor: torch.Tensor, path: str) -> None:
        self.unrestored.add(id(tensor))
        self._findings.mismatched(path, describe_node(branch.node), describe(tensor))

    def _same_values(self, one: Node, other: Node) -> bool:
        if one.children is not None or other.children is not None:
            parts, other_parts = dict(one.items()), dict(other.items())
            return (
                one.type == other.type
                and parts.keys() == other_parts.keys()
                and all(self._same_values(parts[name], other_parts[name]) for name in parts)
            )
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        return all(
            self._file.raw(one, start, size) == self._file.raw(other, start, size)
            for start in range(0, one.nbytes, _COMPARED_AT_ONCE)
            for size in [min(_COMPARED_AT_ONCE, one.nbytes - start)]
        )

    def nodes(self) -> list[Node]:
        return [*(node for node, _ in self.direct), *self.awaiting_tensors]

    def check(self) -> None:
        for dtype in {node.dtype for node in self.nodes()}:
            dtypes.to_torch(dtype)

    def materialise(self) -> None:
        for tensor, shape in self._lazy:
            if nn.parameter.is_lazy(tensor):
                tensor.materialize(shape)

    def run(self) -> None:
        # A graph that saved one of these must notice that it has changed.
        torch.autograd.graph.increment_version([t for _, t in self.direct if not t.is_inference()])
        reading.fill(
            self._file,
            (
                (n, t if t.dim() == len(n.shape) else t.detach().view(n.shape))
                for n, t in self.direct
            ),
        )
