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
                raise TypeError(f"{self!r} needs one path or more in each place")
        dim, sizes = getattr(self, "dim", 0), getattr(self, "sizes", None) or ()
        if not (isinstance(sizes, Sequence) and all(type(n) is int for n in (dim, *sizes))):
            raise TypeError(f"{self!r} needs an integer as `dim`, and a list of such as `sizes`")


def _listed(paths: Paths) -> list[str]:
    return list(paths) if isinstance(paths, (list, tuple)) else [paths]  # type: ignore[list-item]


def _dimension(dim: int, array: Array) -> int:
    if not -len(array.shape) <= dim < len(array.shape):
        raise ValueError(f"{list(array.shape)} has no dimension {dim}")
    return dim % len(array.shape)


@dataclasses.dataclass(frozen=True)
class Resize(Edit):
    """Give tensors the target's shape, as for a vocabulary that has grown or shrunk.

    The elements that both shapes have come from the file. New elements keep the target's values,
    and get the state that a fresh optimizer would have. A tensor that already fits is left as is.

        portackpt.restore(run, "run.h5", edits=[portackpt.Resize("model/embedding")])
    """

    paths: Paths
    _needs_target = True

    def _patterns(self) -> tuple[list[str], None]:
        return _listed(self.paths), None

    def _arrays(self, arrays: list[Array], shapes: Shapes, new: NewElements) -> list[Array]:
        [array], shape = arrays, shapes[0] or ()
        if len(shape) != len(array.shape):
            raise ValueError(f"{list(array.shape)} and {list(shape)} differ in their dimensions")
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
    """Swap the last two dimensions of tensors. Those with fewer, such as biases, stay as they are.

    This turns the weights of GPT-2's `Conv1D` into those of a `Linear`:

        portackpt.restore(run, "run.h5", edits=[portackpt.Transpose("model/h/*/mlp")])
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
    """Join the tensors at `sources`, in that order and along `dim`, into one at `target`.

    The stars of all the paths correspond. Under a prefix, like-named tensors are joined, so this
    fuses both the weights and the biases of each layer:

        portackpt.Concat(["model/*/q", "model/*/k", "model/*/v"], "model/*/qkv")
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
    """Cut the tensors at `source` along `dim` into one for each of `targets`. It undoes `Concat`.

    `sizes` has the length of each part. By default, those are the lengths in `restore`'s target.

        portackpt.Split("model/*/qkv", ["model/*/q", "model/*/k", "model/*/v"])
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
            found = "the sizes are" if self.sizes else "without `sizes`, the target's parts have"
            raise ValueError(
                f"{len(shapes)} parts need {array.shape[dim]} elements in all, but {found} "
                f"{list(sizes)}"
            )
        starts = itertools.accumulate(sizes, initial=0)
        return [Narrowed(array, dim, at, size) for at, size in zip(starts, sizes, strict=False)]
