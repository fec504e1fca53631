"""Applies Transformers' table of weight conversions to arrays that are yet to be read."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..._errors import LimitError, UnsupportedError
from ..._file.derived.arrays import Array
from ..._file.strides import Shape
from ..._printable import listed
from .architecture import Architecture, signatures, stand_in
from .tracing import Traced

_BY_THE_LIBRARY = "restore the model, and call its save_pretrained()"
_PADDING = 1 << 26  # elements
# Raised by a conversion for tensors that it was not written for.
_UNFIT = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Converted(NamedTuple):
    """What some of the file's keys become. A key that is only renamed has None for its array."""

    sources: list[str]
    targets: dict[str, Array | None]
    problem: str = ""  # why they could not be converted


class Conversions:
    """`shapes` has the keys of the model's state dict."""

    def __init__(self, architecture: Architecture, config: Any, shapes: Mapping[str, Shape]):
        self._architecture, self._shapes = architecture, shapes
        self._model = stand_in(architecture, config, shapes)

    def from_hub(self, saved: Mapping[str, Array | None]) -> Iterator[Converted]:
        """As `from_pretrained` does. A key that the model has no place for is only renamed."""
        table, prefix = get_model_conversion_mapping(self._model), self._architecture.base_prefix
        renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in table if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, dict[str, list[str]]] = {}
        for key in sorted(saved, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(
                key, renamings, converters, prefix, self._shapes
            )
            if new not in self._shapes and key in self._shapes:
                new, pattern = key, None
            if pattern is None or new not in self._shapes:
                yield Converted([key], {new: None})
            else:
                groups.setdefault(new, {}).setdefault(pattern, []).append(key)
        for target, group in groups.items():
            sources = [key for keys in group.values() for key in keys]
            converter = copy.deepcopy(by_pattern[next(iter(group))])
            try:
                yield Converted(sources, self._convert(converter, target, group, saved))
            except _UNFIT as error:
                yield Converted(sources, {target: None}, str(error))

    def _convert(
        self,
        converter: Any,
        target: str,
        group: dict[str, list[str]],
        saved: Mapping[str, Array | None],
    ) -> dict[str, Array | None]:
        for pattern, keys in group.items():
            _check_numbers(keys)
            for key in keys:
                if (array := saved[key]) is None:
                    raise TypeError(f"{key} is not a dense tensor")
                converter.add_tensor(target, key, pattern, Traced.of(array))
        found = converter.convert(target, model=self._model, config=self._model.config)
        return {key: (t[0] if isinstance(t, list) else t).array for key, t in found.items()}

    def to_hub(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """As `save_pretrained` does. It is refused unless `from_hub` leads back to every key."""
        self._model._weight_conversions = self._used()
        traced = {key: Traced.of(array) for key, array in state.items()}
        try:
            found = loading.revert_weight_conversion(self._model, traced)
            published = {key: tensor.array for key, tensor in found.items()}
        except _UNFIT as error:
            raise UnsupportedError(
                f"the weights of {self._architecture.name} cannot be rearranged for the hub "
                f"({error})",
                _BY_THE_LIBRARY,
            ) from error
        before, after = (sum(math.prod(a.shape) for a in d.values()) for d in (state, published))
        if after > 2 * before + _PADDING:
            raise LimitError(
                f"the config would pad the weights from {before:,} elements to {after:,}",
                "correct the config",
            )
        back = self.shapes_from_hub(published)
        if lost := [key for key, array in state.items() if back.get(key) != array.shape]:
            raise UnsupportedError(
                f"from_pretrained would not find {listed(lost, 3)} under the names that "
                f"Transformers publishes a {self._architecture.name} with",
                "convert to a file whose name ends in .safetensors, which keeps the model's names",
            )
        return published

    def shapes_from_hub(self, saved: Mapping[str, Array]) -> dict[str, Shape]:
        """The keys and shapes that `from_pretrained` would make of these."""
        return {
            key: (array or saved[sources[0]]).shape
            for sources, targets, problem in self.from_hub(saved)
            for key, array in targets.items()
            if not problem
        }

    def _used(self) -> list[Any] | None:
        """A model is saved under the names that it was loaded with. None stands for the usual."""
        if (used := self._architecture.used) is None:
            return None
        table = get_model_conversion_mapping(self._model)
        known = signatures(table)
        if set(known).issuperset(used):
            return [each for each, name in zip(table, known, strict=True) if name in used]
        config = self._model.config
        if getattr(config, "quantization_config", None) or getattr(config, "fusion_config", None):
            raise UnsupportedError(
                "the model was quantized or fused as it was loaded, which only the model's own "
                "code can undo",
                _BY_THE_LIBRARY,
            )
        return None


def _check_numbers(keys: list[str]) -> None:
    """Transformers stacks experts in order, so after a gap each would take another's place."""
    columns = zip(*(map(int, re.findall(r"[0-9]{1,18}", key)) for key in keys), strict=False)
    if keys[1:] and tuple(range(len(keys))) not in columns:
        raise ValueError(
            f"the weights from {keys[0]} to {keys[-1]} are not numbered 0, 1, 2 and so on"
        )
