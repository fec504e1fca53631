"""Uses of torch that are not public API. A new torch version breaks things here first."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _WrappedHook
from torch.nn.utils import parametrizations, parametrize

WrappedHook: Any = _WrappedHook

# The public function spends as long again on finding out that it was given a capsule.
from_capsule: Callable[[Any], torch.Tensor] = torch._C._from_dlpack

CHECKPOINT_CHILD = "_checkpoint_wrapped_module"
# Each wrapper's module, class and child. A module that was never imported has no instances.
_WRAPPERS = (
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        CHECKPOINT_CHILD,
    ),
)
COMPILED_MARK = "_is_torch_compile"  # what torch.compile leaves on the module that it wraps
WRAPPER_CHILDREN = frozenset(child for _, _, child in _WRAPPERS)


def _is_a(cls: type, module: str, name: str) -> bool:
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


@functools.lru_cache(maxsize=1024)
def _child_name(cls: type) -> str | None:
    return next((child for module, name, child in _WRAPPERS if _is_a(cls, module, name)), None)


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the real module inside a wrapper. One with state of its own is not a wrapper."""
    name = _child_name(type(module))  # type: ignore[arg-type]
    if name and list(module._modules) == [name] and not (module._parameters or module._buffers):
        return name
    return None


def why_not_rebuildable(obj: object) -> str | None:
    if isinstance(obj, torch.ScriptObject):
        return "an object of torch's C++ side, such as packed quantized weights"
    if isinstance(obj, torch.jit.ScriptModule):
        return "a TorchScript module, whose code is not stored"
    if isinstance(obj, torch.fx.GraphModule):
        return "an fx module, whose code is not stored"
    return None


def is_sharded(tensor: torch.Tensor) -> bool:
    return _is_a(type(tensor), "torch.distributed.tensor", "DTensor") or _is_a(
        type(tensor), "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


def is_fake(tensor: torch.Tensor) -> bool:
    return _is_a(type(tensor), "torch._subclasses.fake_tensor", "FakeTensor")


def intercepts_operations(cls: type[torch.Tensor]) -> bool:
    """Whether the class's tensors are stand-ins, whose own memory means nothing."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_device_backend(tensor: torch.Tensor) -> bool:
    """Whether this stand-in is just how a backend written in Python represents its tensors."""
    return tensor.device.type == torch._C._get_privateuse1_backend_name() and not hasattr(
        tensor, "__tensor_flatten__"
    )


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def as_class(cls: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def stand_in(cls: type[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A CPU tensor of class `cls` without memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


def map_tensors(function: Callable[[Any], Any], cls: type, tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(cls, function, tree)


def empty_quantized(shape: tuple[int, ...], dtype: torch.dtype, **scheme: Any) -> torch.Tensor:
    if "axis" in scheme:
        return torch._empty_per_channel_affine_quantized(shape, dtype=dtype, **scheme)
    return torch._empty_affine_quantized(shape, dtype=dtype, **scheme)


def reparametrize(module: nn.Module) -> None:
    """Give a module the class and the properties that `register_parametrization` would."""
    parametrize._inject_new_class(module)
    for name in module._modules["parametrizations"]._modules:  # type: ignore[union-attr]
        parametrize._inject_property(module, name)


def is_weight_norm_hook(function: Any) -> bool:
    return bool(
        function.__module__ == parametrizations.__name__
        and function.__name__ == "_weight_norm_compat_hook"
    )


def weight_norm_hook_name(hook: Any) -> str:
    return str(inspect.getclosurevars(hook).nonlocals["name"])


def weight_norm_hook(name: str) -> Any:
    """The closure that renames the keys of the older weight_norm, for the parameter `name`."""
    holder = nn.Module()
    holder.register_parameter(name, nn.Parameter(torch.ones(1, 1, device="cpu")))
    parametrizations.weight_norm(holder, name)
    [wrapped] = holder._load_state_dict_pre_hooks.values()
    return wrapped.hook  # type: ignore[attr-defined]


def is_step_tracker(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def track_steps(optimizer: Any) -> None:
    """A scheduler warns unless its optimizer's `step` is a wrapper that leaves these marks."""
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        owner._opt_called = True
        return type(owner).step(owner, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step


def switch_off_default(optimizer: Any, option: str) -> None:
    """For groups that are added later, and for a scaler, which leaves unscaling to a fused step."""
    optimizer.defaults[option] = False
    if option == "fused":
        vars(optimizer).pop("_step_supports_amp_scaling", None)


def device_types_for(option: str) -> list[str]:
    """Where an optimizer can be "fused" or "capturable"."""
    from torch.optim.optimizer import _get_capturable_supported_devices
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    if option == "fused":
        return _get_fused_kernels_supported_devices()
    return _get_capturable_supported_devices()


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without history and without a subclass's `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()
