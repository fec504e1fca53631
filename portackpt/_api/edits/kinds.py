"""The four edits. Each says which tensors it takes, and what it makes of them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..._file.derived.arrays import Array, Joined, Narrowed, Permuted
from ..._file.strides import Shape

Paths: TypeAlias = str | Sequence[str]
Shapes: TypeAlias = Sequence[Shape | None]  # the target's, for each path that an edit makes
NewElements: TypeAlias = Callable[[Shape, Shape], Array]  # for a box's start and size


class Edit:
    """Paths are prefixes or globs, as in `select`, and are the file's. Edits apply in order.

    The other members serve this package's modules. Their underscores keep them out of the API.
    """

    _least_dims = 1  # of the tensors that it changes
    _needs_target = False

    def _patterns(self) -> tuple[list[str], list[str] | None]:
        """Those of its sources and of its targets. Without targets, each tensor keeps its path."""
        raise NotImplementedError

    def _arrays(self, arrays: list[Array], shapes: Shapes, new: NewElements) -> list[Array]:
        """It raises a ValueError for arrays that do not fit."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        for patterns in filter(lambda each: each is not None, self._patterns()):
            if not patterns or not all(isinstance(each, str) for each in patterns):
                raise TypeError(
                    f"{self!r} needs one path or more, as strings, in each path argument"
                )
        dim, sizes = getattr(self, "dim", 0), getattr(self, "sizes", None) or ()
        if not (isinstance(sizes, Sequence) and all(type(n) is int for n in (dim, *sizes))):
            raise TypeError(
                f"{self!r} needs an integer as `dim`, and a list of integers as `sizes`"
            )


def _listed(paths: Paths) -> list[str]:
    return list(paths) if isinstance(paths, (list, tuple)) else [paths]  # type: ignore[list-item]


def _dimension(dim: int, array: Array) -> int:
    if not -len(array.shape) <= dim < len(array.shape):
        raise ValueError(f"{list(array.shape)} has no dimension {dim}")
    return dim % len(array.shape)


@dataclasses.dataclass(frozen=True)
class Resize(Edit):
    """An edit that gives saved tensors the target's shape.

    Pass it in the `edits` of `restore`, for example after a vocabulary has
    grown or shrunk. The elements that both shapes have come from the file. New
    elements keep the target's values, and get the state that a fresh optimizer
    would have. A tensor that already fits is restored as usual. `convert` has
    no target, so it cannot resize.

    Args:
        paths: One or more paths or globs of the file. The edit applies to every
            tensor under them.

    Raises:
        TypeError: `paths` is empty or holds something other than strings.

    Examples:
        >>> import portackpt, torch
        >>> old, new = torch.nn.Embedding(10, 4), torch.nn.Embedding(12, 4)
        >>> portackpt.save({"embedding": old}, "run.h5")
        >>> edit = portackpt.Resize("embedding")
        >>> report = portackpt.restore({"embedding": new}, "run.h5", edits=edit)
        >>> torch.equal(new.weight[:10], old.weight)
        True
    """

    paths: Paths
    _needs_target = True

    def _patterns(self) -> tuple[list[str], None]:
        return _listed(self.paths), None

    def _arrays(self, arrays: list[Array], shapes: Shapes, new: NewElements) -> list[Array]:
        [array], shape = arrays, shapes[0] or ()
        if len(shape) != len(array.shape):
            raise ValueError(
                f"the saved shape {list(array.shape)} and the target's {list(shape)} have "
                "different numbers of dimensions"
            )
        for dim, size in enumerate(shape):
            array = Narrowed(array, dim, 0, size) if size < array.shape[dim] else array
        for dim, size in enumerate(shape):
            if (kept := array.shape[dim]) < size:
                start = tuple(kept * (d == dim) for d in range(len(shape)))
                rest = (*array.shape[:dim], size - kept, *array.shape[dim + 1 :])
                array = Joined([array, new(start, rest)], dim)
        return [array]


@dataclasses.dataclass(frozen=True)
class Transpose(Edit):
    """An edit that swaps the last two dimensions of saved tensors.

    Pass it in the `edits` of `restore` or `convert`, for example to turn the
    weights of GPT-2's `Conv1D` into those of a `Linear`. Optimizer state is
    transposed with its parameter. Tensors with fewer than two dimensions, such
    as biases, stay as they are.

    Args:
        paths: One or more paths or globs of the file. The edit applies to every
            tensor under them.

    Raises:
        TypeError: `paths` is empty or holds something other than strings.

    Examples:
        >>> import portackpt, torch
        >>> old = {"weight": torch.randn(4, 2), "bias": torch.randn(2)}
        >>> portackpt.save({"mlp": old}, "run.h5")
        >>> new, edit = torch.nn.Linear(4, 2), portackpt.Transpose("mlp")
        >>> report = portackpt.restore({"mlp": new}, "run.h5", edits=edit)
        >>> torch.equal(new.weight, old["weight"].T)
        True
    """

    paths: Paths
    _least_dims = 2

    def _patterns(self) -> tuple[list[str], None]:
        return _listed(self.paths), None

    def _arrays(self, arrays: list[Array], shapes: Shapes, new: NewElements) -> list[Array]:
        *first, rows, columns = range(len(arrays[0].shape))
        return [Permuted(arrays[0], (*first, columns, rows))]


@dataclasses.dataclass(frozen=True)
class Concat(Edit):
    """An edit that joins several saved tensors into one.

    Pass it in the `edits` of `restore` or `convert`, for example to fuse the
    projections of an attention layer. Optimizer state is joined with its
    parameters. If the paths name layers, their tensors of the same name are
    joined, so one edit fuses both the weights and the biases. A `*` stands for
    the same text in all the paths, so `Concat(["h/*/q", "h/*/k"], "h/*/qk")`
    fuses each block's own layers.

    Args:
        sources: The paths or globs of the file to join, in order.
        target: The path of the result.
        dim: The dimension along which the tensors are joined.

    Raises:
        TypeError: A path is missing or is not a string, or `dim` is not an
            integer.

    Examples:
        >>> import portackpt, torch
        >>> q, k = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
        >>> portackpt.save({"q": q, "k": k}, "run.h5")
        >>> qk, edit = torch.nn.Linear(4, 4), portackpt.Concat(["q", "k"], "qk")
        >>> report = portackpt.restore({"qk": qk}, "run.h5", edits=edit)
        >>> torch.equal(qk.weight, torch.cat([q.weight, k.weight]))
        True
    """

    sources: Sequence[str]
    target: str
    dim: int = 0

    def _patterns(self) -> tuple[list[str], list[str]]:
        return _listed(self.sources), [self.target]

    def _arrays(self, arrays: list[Array], shapes: Shapes, new: NewElements) -> list[Array]:
        return [Joined(arrays, _dimension(self.dim, arrays[0]))]


@dataclasses.dataclass(frozen=True)
class Split(Edit):
    """An edit that cuts a saved tensor into several, the reverse of `Concat`.

    Pass it in the `edits` of `restore` or `convert`. Optimizer state is cut
    with its parameter. Paths that name layers, and globs, work as in `Concat`.

    Args:
        source: The path or glob of the file to cut.
        targets: The path of each part, in order.
        dim: The dimension along which the tensors are cut.
        sizes: The length of each part along `dim`. By default these are the
            lengths in `restore`'s target. `convert` always needs them.

    Raises:
        TypeError: A path is missing or is not a string, or `dim` or a size is
            not an integer.

    Examples:
        >>> import portackpt, torch
        >>> qk = torch.nn.Linear(4, 4)
        >>> portackpt.save({"qk": qk}, "run.h5")
        >>> new = {"q": torch.nn.Linear(4, 3), "k": torch.nn.Linear(4, 1)}
        >>> edit = portackpt.Split("qk", ["q", "k"])
        >>> report = portackpt.restore(new, "run.h5", edits=edit)
        >>> torch.equal(new["k"].weight, qk.weight[3:])
        True
    """

    source: str
    targets: Sequence[str]
    dim: int = 0
    sizes: Sequence[int] | None = None

    @property
    def _needs_target(self) -> bool:  # type: ignore[override]
        return self.sizes is None

    def _patterns(self) -> tuple[list[str], list[str]]:
        return [self.source], _listed(self.targets)

    def _arrays(self, arrays: list[Array], shapes: Shapes, new: NewElements) -> list[Array]:
        [array], dim = arrays, _dimension(self.dim, arrays[0])
        sizes = self.sizes
        if sizes is None:
            sizes = [each[dim] for each in shapes if each and len(each) == len(array.shape)]
        if len(sizes) != len(shapes) or sum(sizes) != array.shape[dim]:
            found = (
                "the sizes are"
                if self.sizes
                else "without `sizes`, the target's parts have the sizes"
            )
            raise ValueError(
                f"the sizes of the {len(shapes)} parts must add up to {array.shape[dim]}, "
                f"but {found} {list(sizes)}"
            )
        starts = itertools.accumulate(sizes, initial=0)
        return [Narrowed(array, dim, at, size) for at, size in zip(starts, sizes, strict=False)]
