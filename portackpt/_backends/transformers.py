"""Hugging Face Transformers. Nothing here imports it: without it, there are no such objects."""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import sys
from typing import Any

from .._engine import registry
from .._engine.kind import Kind
from .._errors import warn
from .._file.file import File
from .python.objects import OBJECT, Object

# Beside a state dict at "model", this key has what it takes to publish it.
DESCRIPTION = "model_description"

_WEIGHTS = re.compile(r"(pytorch_)?model\.(safetensors|bin)(\.index\.json)?")
_CONFIG_BASES = frozenset({"PreTrainedConfig", "PretrainedConfig", "GenerationConfig"})
_OBSOLETE = (r"(^|\.)position_ids$", r"rotary_emb\.inv_freq$")

# Any other value may name a repository on the hub, which Transformers would fetch and run.
_LOCAL_ATTENTION = (None, "eager", "sdpa", "flex_attention")
_LOCAL_KERNELS = {
    "_attn_implementation": _LOCAL_ATTENTION,
    "_attn_implementation_internal": _LOCAL_ATTENTION,
    "_experts_implementation_internal": (None, "eager", "auto", "batched_mm", "grouped_mm"),
}


def _is_theirs(obj: Any) -> bool:
    return str(getattr(obj, "__module__", "")).startswith("transformers.")


def _model_base() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def _is_model(obj: Any) -> bool:
    return isinstance(obj, _model_base())


def has_conversions() -> bool:
    """Whether this Transformers has a table of weight conversions, as it has since version 5."""
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


def outermost_models(modules: dict[str, Any]) -> dict[str, Any]:
    """`modules` has parents first, each under a prefix that ends in a dot."""
    found: dict[str, Any] = {}
    for prefix, module in modules.items() if _model_base() else ():
        if _is_model(module) and not prefix.startswith(tuple(found)):
            found[prefix] = module
    return found if found and has_conversions() else {}


def is_published(file: File) -> bool:
    """Whether it is a model's folder, or the weights in one."""
    folder, name = os.path.split(file.name)
    is_named = _WEIGHTS.fullmatch(name) and os.path.isfile(os.path.join(folder, "config.json"))
    return bool(file.facts.model_folder or is_named)


def base_prefix(module: Any) -> str:
    """The hub has a model's weights with this step, for the model with a head, or without it."""
    return str(module.base_model_prefix) if _is_model(module) else ""


def is_obsolete(module: Any, key: str) -> bool:
    """Whether old files have this key, and `from_pretrained` passes it by."""
    if not _is_model(module):
        return False
    patterns = [*(module._keys_to_ignore_on_load_unexpected or ()), *_OBSOLETE]
    return any(re.search(pattern, key) for pattern in patterns)


def _is_config(cls: type) -> bool:
    return any(base.__name__ in _CONFIG_BASES and _is_theirs(base) for base in cls.__mro__)


def installs_again(hook: Any) -> bool:
    """Whether this is a closure that a model puts on its layers by itself, when it needs one."""
    return _is_theirs(hook) and getattr(hook, "__name__", "") == "output_capturing_hook"


def without_transient(attributes: dict[str, Any]) -> dict[str, Any]:
    """Hooks and kernels that Transformers installed belong to the process."""
    attributes.pop("_output_capturing_hooks_installed", None)
    attributes.pop("_kernel_funcs", None)
    if attributes.pop("_kernels_mode", None) is not None:
        attributes["kernel_config"] = None
    return attributes


def kernel_slots(cls: type) -> dict[str, Any]:
    """What the `kernels` package, if it is installed, adds to a layer's constructor.

    Each slot holds the layer's own plain function, until somebody asks for a kernel instead.
    """
    slots = {}
    for base in cls.__mro__:
        constructor: Any = vars(base).get("__init__")
        if str(getattr(constructor, "__module__", "")).startswith("kernels."):
            for each in inspect.getclosurevars(constructor).nonlocals.get("decorator_args", ()):
                slots[getattr(each, "__name__", None) or each.kernel_layer_name] = type(each)()
    return {"_kernel_funcs": slots} if slots else {}


def construct(module: Any) -> None:
    """Run the base constructor, which enters a model in the tables that capture its outputs.

    A model's own constructor is left out. Its layers are rebuilt from the file anyway, and some
    constructors download backbones or kernels that the config names. The base constructor gets a
    blank config, so nothing in the file can steer it; all that it sets is then replaced.
    """
    if not _is_model(module):
        return
    import torch

    config = sys.modules["transformers.configuration_utils"].PretrainedConfig()
    vars(config).update({name: "eager" for name in _LOCAL_KERNELS if name.endswith("_internal")})
    with torch.device("meta"):
        _model_base().__init__(module, config)


class ModelConfig(Object):
    is_config = trusted_with_package = True

    def sanitize(self, obj: Any) -> None:
        _drop_unsafe_aliases(obj)
        sanitize(obj)


def sanitize(obj: Any) -> None:
    """Replace any kernel that a file names, and that is not on this machine, by the plain one."""
    _sanitize_attributes(vars(obj))
    # With this flag on, the next train() or eval() would fetch kernels. from_pretrained sets it
    # unasked, so there is no warning.
    if _is_model(obj):
        vars(obj).update(_use_kernels=False, kernel_config=None)
    # A layer reads the kernel's name from whatever it holds as its config, of any class.
    config = vars(obj).get("config")
    if _is_theirs(type(obj)) and hasattr(config, "__dict__") and not isinstance(config, type):
        _sanitize_attributes(vars(config))


def _drop_unsafe_aliases(config: Any) -> None:
    """A config looks every name up in its `attribute_map` first, also a kernel's or a method's."""

    def is_setting(name: Any) -> bool:
        return (
            type(name) is str
            and not name.startswith("_")
            and name != "attribute_map"
            and not callable(getattr(type(config), name, None))
        )

    aliases = vars(config).pop("attribute_map", None)
    if type(aliases) is dict:
        kept = {old: new for old, new in aliases.items() if is_setting(old) and is_setting(new)}
        vars(config)["attribute_map"] = kept


def _sanitize_attributes(attributes: dict[str, Any]) -> None:
    for name, local in _LOCAL_KERNELS.items():
        value = attributes.get(name)
        if (value is None or type(value) is str) and value in local:
            continue
        if type(value) is str and value == "flash_attention_2" and _has_flash_attention():
            continue
        named = repr(value) if type(value) is str else f"in a {type(value).__name__}"
        warn(
            f"the file asks for the kernel {named}, but loading a kernel can run code, so 'eager' "
            "is used instead"
        )
        attributes[name] = "eager"


def _has_flash_attention() -> bool:
    import torch

    return torch.cuda.is_available() and importlib.util.find_spec("flash_attn") is not None


_CONFIG = ModelConfig()


def _choose(cls: type, kind: Kind) -> Kind:
    return _CONFIG if kind is OBJECT and _is_config(cls) else kind


registry.add([], _choose)
