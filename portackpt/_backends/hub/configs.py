"""Builds configs, and models without memory, from JSON that a stranger may have written."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import itertools
import json
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from huggingface_hub import constants

from ..._errors import LimitError, UnsupportedError

# These name code or files to fetch, or would lead another setting to such a name.
_UNSAFE = re.compile(
    r"_?(attn|experts)_implementation.*|_?use_kernels|kernel_config|auto_map|attribute_map"
    r"|checkpoint_path|pretrained|pretrained_cfg.*|use_pretrained_backbone"
)
# A config makes lists of these lengths.
_COUNTS, _LARGEST_COUNT = re.compile(r"layers|labels|depth|blocks|parts"), 1 << 20

_lock = threading.RLock()


class _OfflineInThread:
    """Stands in for the hub's offline flag, so that other threads' downloads go on."""

    def __init__(self, otherwise: Any) -> None:
        self._thread, self._otherwise = threading.get_ident(), otherwise

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread or bool(self._otherwise)


@contextlib.contextmanager
def _offline(failure: str) -> Iterator[None]:
    """Some constructors look up a backbone or a kernel on the hub."""
    with _lock:
        before = constants.HF_HUB_OFFLINE
        try:
            constants.HF_HUB_OFFLINE = _OfflineInThread(before)
            yield
        except LimitError:
            raise
        except Exception as error:  # any setting may have any value
            raise UnsupportedError(
                f"{failure} without the network ({type(error).__name__}: {str(error)[:300]})",
                "correct the config, or restore the model and call its save_pretrained()",
            ) from error
        finally:
            constants.HF_HUB_OFFLINE = before


@contextlib.contextmanager
def _building(what: str) -> Iterator[None]:
    with _offline(f"{what} cannot be built"), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        yield


def _harmless(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _harmless(v, k) for k, v in value.items() if not _UNSAFE.fullmatch(k)}
    if isinstance(value, list):
        return [_harmless(each, name) for each in value]
    if isinstance(value, int) and value > _LARGEST_COUNT and _COUNTS.search(name):
        raise LimitError(f"the config's {name} is {value:,}", "correct the config")
    return value


def config_from(settings: dict[str, Any], cls: Any = None) -> Any:
    """Without `cls`, a model type that Transformers lacks gets the base class."""
    with _building("the model's config"):
        model_type = settings.get("model_type")
        if cls is None and model_type in transformers.CONFIG_MAPPING:
            cls = transformers.CONFIG_MAPPING[model_type]
        cls = cls or transformers.PreTrainedConfig
        return cls.from_dict(cls._decode_special_floats(_harmless(settings)))


def model_classes(config: Any, *, own_too: bool) -> list[Any]:
    """Those that take this config. Only with `own_too` are there any from outside Transformers."""
    home = type(config).__module__.replace(".configuration_", ".modeling_")
    if home.startswith("transformers.") and importlib.util.find_spec(home):
        with _building("the model"):
            importlib.import_module(home)
    found = [transformers.PreTrainedModel]
    for cls in found:  # it grows on the way
        found += cls.__subclasses__()
    is_custom = not type(config).__module__.startswith("transformers.")

    def is_model(cls: Any) -> bool:
        if not cls.__module__.startswith("transformers."):
            return own_too and (is_custom or cls.__name__ in (config.architectures or ()))
        is_public = cls.__name__ in getattr(sys.modules[cls.__module__], "__all__", ())
        return is_public and not cls.__name__.endswith("PreTrainedModel")

    return [
        cls for cls in dict.fromkeys(found) if cls.config_class is type(config) and is_model(cls)
    ]


def without_memory(cls: Any, settings: dict[str, Any], most_modules: int) -> Any:
    """The model on the meta device."""
    config = config_from(settings, cls.config_class)
    thread, count = threading.get_ident(), itertools.count()

    def limit(*args: Any) -> None:
        if threading.get_ident() == thread and next(count) > most_modules:
            raise LimitError(
                "the config describes a far larger model than these weights",
                "pass the config that they were trained with",
            )

    with (
        _building(cls.__name__),
        torch.nn.modules.module.register_module_module_registration_hook(limit),
        torch.device("meta"),
    ):
        config._attn_implementation = config._experts_implementation = "eager"
        return cls(config)


def settings_of(config: Any) -> dict[str, Any]:
    """What `save_pretrained` writes of a config or a generation config."""
    is_generation = isinstance(config, transformers.GenerationConfig)
    options = {"keys_to_pop": ["compile_config"]} if is_generation else {}
    with _offline("the config cannot be written"):  # it builds a default config to compare with
        settings = dict(json.loads(config.to_json_string(**options)))
    _harmless(settings)  # which raises for counts that are too large
    return settings
