"""`Architecture`: the little about a model that decides the names of its published weights."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from ..._file.strides import Shape
from ..torch import torch_private
from ..torch.modules import structure


class Architecture(NamedTuple):
    """It is plain data, so it can be read from a file without running a model's constructor."""

    # The class and the model type of the model, at "", and of each model inside it.
    models: dict[str, tuple[str, str]]
    base_prefix: str
    ties: dict[str, str]  # the keys that `from_pretrained` ties, each to the one that it reads
    unsaved: list[str]  # the keys that it computes
    used: list[str] | None  # the conversions that `from_pretrained` applied, if it made the model

    @property
    def name(self) -> str:
        return self.models[""][0].rpartition(".")[2]


def architecture_of(model: Any) -> Architecture:
    """Wrappers and FSDP change names and classes, and are left out."""
    models = {}
    for module, prefix, *_ in structure.mounts(model):
        if isinstance(module, transformers.PreTrainedModel):
            cls = torch_private.class_before_sharding(type(module))
            models[prefix[:-1]] = f"{cls.__module__}.{cls.__name__}", module.config.model_type
    used = getattr(model, "_weight_conversions", None)
    return Architecture(
        models,
        model.base_model_prefix,
        dict(getattr(model, "all_tied_weights_keys", {})),
        sorted(model._keys_to_ignore_on_save or ()),
        None if used is None else signatures(used),
    )


SIGNED = ("source_patterns", "target_patterns", "scope_prefix")


def signatures(conversions: Iterable[Any]) -> list[str]:
    """A file only picks conversions from the table by these. Its own patterns are never used."""
    return [repr([getattr(each, name) for name in SIGNED]) for each in conversions]


@functools.lru_cache(maxsize=256)
def _class_named(name: str) -> Any:
    module, _, name = name.rpartition(".")
    return type(name, (transformers.PreTrainedModel,), {"__module__": module})


def stand_in(architecture: Architecture, config: Any, shapes: Mapping[str, Shape]) -> Any:
    """What Transformers' conversions take for the model. It has no layers."""

    def get_parameter(key: str) -> torch.Tensor:
        if key not in shapes:
            raise AttributeError(f"the model has no {key}")
        return torch.empty(shapes[key], device="meta")

    made: dict[str, Any] = {}

    def module_at(path: str) -> Any:
        if path not in made:
            name, model_type = architecture.models.get(path, ("", ""))
            module = made[path] = object.__new__(_class_named(name) if name else nn.Module)
            nn.Module.__init__(module)
            module.config = types.SimpleNamespace(model_type=model_type)
            above, _, step = path.rpartition(".")
            if path:
                torch_private.submodules(module_at(above))[step] = module
        return made[path]

    for path in architecture.models:
        module_at(path)
    root = module_at("")
    root.config, root.base_model_prefix = config, architecture.base_prefix
    root.get_parameter = get_parameter
    return root
