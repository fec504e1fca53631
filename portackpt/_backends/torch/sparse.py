"""Sparse tensors from their parts. Torch's kernels use the indices without looking at them."""

from __future__ import annotations

from typing import Any

import torch

# The compressed layouts, each with the names of its two index tensors.
_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
COMPRESSED = {"csr": _ROWS, "bsr": _ROWS, "csc": _COLUMNS, "bsc": _COLUMNS}


def _make(
    attrs: dict[str, Any], indices: list[torch.Tensor], values: torch.Tensor, *, check: bool
) -> torch.Tensor:
    options: dict[str, Any] = {
        "size": attrs["shape"],
        "device": values.device,
        "check_invariants": check,
    }
    if attrs["layout"] == "coo":
        coalesced = bool(attrs["coalesced"])
        return torch.sparse_coo_tensor(indices[0], values, is_coalesced=coalesced, **options)
    layout = getattr(torch, f"sparse_{attrs['layout']}")
    return torch.sparse_compressed_tensor(indices[0], indices[1], values, layout=layout, **options)


def _indices(attrs: dict[str, Any], parts: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    names = ("indices",) if attrs["layout"] == "coo" else COMPRESSED[attrs["layout"]]
    return [parts[name] for name in names]


def check(attrs: dict[str, Any], parts: dict[str, torch.Tensor]) -> None:
    """On the CPU, since a check that fails on an accelerator leaves that unusable."""
    indices, values = _indices(attrs, parts), parts["values"]
    if values.is_meta:
        return
    kinds = (torch.int64,) if attrs["layout"] == "coo" else (torch.int32, torch.int64)
    if any(each.dtype not in kinds for each in indices):
        raise ValueError("its indices are not of an integer type that torch takes")
    indices = [each.cpu().contiguous() for each in indices]
    stand_in = torch.empty(values.shape, dtype=torch.uint8, device="cpu")  # never touched
    if attrs["layout"] == "coo":
        _make(attrs, indices, stand_in, check=True)
        return
    starts, plain = indices
    _check_starts(starts, plain)
    is_blocked = attrs["layout"] in ("bsr", "bsc")
    if is_blocked and 0 in values.shape[plain.dim() : plain.dim() + 2]:
        raise ValueError("its blocks are empty")
    try:
        _make(attrs, indices, stand_in, check=True)
    except RuntimeError:
        # SciPy and some of torch's own operations leave each row in any order, which is safe.
        _make(attrs, [starts, _sorted(starts, plain)], stand_in, check=True)


def _check_starts(starts: torch.Tensor, plain: torch.Tensor) -> None:
    """Torch's own check follows these before it has looked at all of them."""
    if not (starts.dim() and plain.dim() and starts.shape[-1]):
        raise ValueError("its indices have the wrong shape")
    if (
        starts.shape[:-1] != plain.shape[:-1]
        or (starts[..., 0] != 0).any()
        or (starts[..., -1].long() != plain.shape[-1]).any()
        or (starts[..., 1:] < starts[..., :-1]).any()
    ):
        raise ValueError("its compressed indices do not rise from 0 to the number of its values")


def _sorted(starts: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    rows = torch.repeat_interleave(starts.diff().flatten().long())
    values, order = plain.flatten().sort(stable=True)
    return values[rows[order].argsort(stable=True)].view(plain.shape)


def join(attrs: dict[str, Any], parts: dict[str, torch.Tensor]) -> torch.Tensor:
    check(attrs, parts)
    return _make(attrs, _indices(attrs, parts), parts["values"], check=False)
