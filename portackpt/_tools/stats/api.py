from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._file import paths
from ..._file.file import File
from ..._file.node import Node, datasets_under
from ..._storage.progress import Progress, tracking
from .batches import Datasets, decoder, stretches
from .composite import Composite
from .sums import Summary


@dataclass(frozen=True)
class Stats:
    """The statistics of one saved tensor or array, from `Checkpoint.stats`.

    `min`, `max`, `mean` and `norm` cover the finite elements, and are None if
    there are none. If the array does not hold numbers, `nans` and `infs` are
    None too.

    Attributes:
        path: The tensor's path.
        dtype: The name of its dtype, such as "float32".
        shape: Its shape.
        min: The smallest element. For an integer dtype it is an exact int.
        max: The largest element. For an integer dtype it is an exact int.
        mean: The mean of the elements.
        norm: The Euclidean norm of the elements.
        nans: The number of NaNs.
        infs: The number of infinities.

    Examples:
        >>> import portackpt, torch
        >>> portackpt.save({"x": torch.tensor([3.0, 4.0, torch.nan])}, "run.h5")
        >>> with portackpt.open("run.h5") as checkpoint:
        ...     [stats] = checkpoint.stats()
        >>> stats.path, stats.mean, stats.norm, stats.nans
        ('x', 3.5, 5.0, 1)
    """

    path: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    nans: int | None
    infs: int | None


def measure(file: File, patterns: paths.Patterns, progress: Progress = None) -> list[Stats]:
    """Those with NaNs, those with infinities, then the rest. Without patterns, all are taken."""
    arrays: dict[Node, str] = {}
    for path, node in _places(file.nodes[-1]):  # with what each rank saved for itself
        if (not patterns or patterns.matches(path)) and _is_measured(node):
            arrays.setdefault(node, path)
    patterns.check_all_matched(path for path, _ in _places(file.nodes[-1]))
    decoders = {node: decode for node in arrays if (decode := decoder(node.dtype))}
    summaries = {node: Summary() for node in decoders}
    sizes: dict[Datasets, int] = {(node,): node.nbytes for node in decoders}
    parts = [part for node in arrays if node.children for part in datasets_under(node)]
    total = sum(node.nbytes for node in [*decoders, *parts])
    found = []
    with tracking(progress, "Measuring", total) as advance, np.errstate(all="ignore"):
        for (node,), _, rows in stretches([file], sizes, advance):
            summaries[node].add(decoders[node](rows[0]))
        for node, path in arrays.items():
            if node.children is None:
                found.append(_stats(path, node.dtype, node.shape, summaries.get(node)))
            else:
                whole = Composite(file, node, path, advance)
                found.append(_stats(path, whole.dtype, whole.shape, whole.summary))
    return sorted(found, key=lambda each: 0 if each.nans else 1 if each.infs else 2)


def _stats(path: str, dtype: str, shape: tuple[int, ...], of: Summary | None) -> Stats:
    figures = (of.min, of.max, of.mean, of.norm, of.nans, of.infs) if of else (None,) * 6
    return Stats(path, dtype, shape, *figures)


def _is_measured(node: Node) -> bool:
    """A subclass is not: only its class knows its values, and its inner tensors have paths."""
    return (node.is_array and not node.is_subclass) or node.type == "numpy_scalar"


def _places(root: Node) -> Iterator[tuple[str, Node]]:
    """Every path, and then once each what only reserved names lead to.

    A NaN in a non-persistent buffer or in a tensor's attribute spoils a model as well as any.
    """
    seen: set[Node] = set()
    taken: set[str] = set()
    for stored, node in paths.walk(root, reserved=True):
        path = paths.logical(stored)
        if path == stored and not paths.is_reserved(path):
            taken.add(path)
        elif node in seen:
            continue
        elif path in taken:
            path = stored
        elif _is_measured(node):
            taken.add(path)
        seen.add(node)
        yield path, node
