"""Every use of torch that is not public API. A new torch version breaks things here first.

Each name has a test in tests/backends/torch/test_torch_private.py. The keys of state dicts, such as
`_extra_state`, are not here: torch keeps them stable, since they are in everybody's files.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys, _WrappedHook
from torch.nn.utils import parametrizations, parametrize
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..._file.strides import c_strides

LoaderIterator: Any = _BaseDataLoaderIter
WrappedHook: Any = _WrappedHook
IncompatibleKeys: Any = _IncompatibleKeys

# The public function spends as long again on finding out that it was given a capsule.
from_capsule: Callable[[Any], torch.Tensor] = torch._C._from_dlpack

PARAMETER_MARK = "_is_param"  # it makes a subclass's instance count as a Parameter
# For a tensor subclass that only intercepts operations.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# What a module keeps in its `__dict__`.
MEMBER_TABLES = {"parameters": "_parameters", "buffers": "_buffers", "modules": "_modules"}
NON_PERSISTENT = "_non_persistent_buffers_set"
BACKWARD_HOOK_STYLE = "_is_full_backward_hook"
LOAD_PRE_HOOKS = "_load_state_dict_pre_hooks"
LOAD_POST_HOOKS = "_load_state_dict_post_hooks"
SAVE_HOOKS = "_state_dict_hooks"
# What a recurrent layer keeps of its weights.
FLAT_WEIGHTS = "_flat_weights"
FLAT_WEIGHT_REFERENCES = "_flat_weight_refs"
FLAT_WEIGHT_NAMES = "_flat_weights_names"
WEIGHT_NAMES_BY_LAYER = "_all_weights"
# What a module overrides to load and save its own entries.
LOAD_METHOD = "_load_from_state_dict"
SAVE_METHOD = "_save_to_state_dict"
MOVE_METHOD = "_apply"  # and this one, to take other tensors along in `to`

OPTIMIZER_HOOK_TABLES = frozenset(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)
# Only an optimizer on which the base class's constructor has run has this attribute.
OPTIMIZER_MARK = "_zero_grad_profile_name"
# What torch itself keeps in an optimizer's attributes.
OPTIMIZER_MACHINERY = OPTIMIZER_HOOK_TABLES | {
    *("defaults", "state", "param_groups", "step", OPTIMIZER_MARK, "_opt_called", "_numel_cache"),
    *("_step_supports_amp_scaling", "_warned_capturable_if_run_uncaptured"),
    "_need_device_dtype_check_for_fused",
}

SYNCS_BUFFERS = "require_forward_param_sync"  # DDP's flag for its next forward pass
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
# What torch.compile leaves on the module that it wraps; the second, once Lightning has patched it.
COMPILED_MARKS = frozenset({"_is_torch_compile", "_compile_kwargs"})
# What FSDP and tensor parallelism leave on a module. The last starts names with random endings.
SHARDING_MARKS = frozenset(
    {"_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied"}
)
COMPOSABLE_STATE = "__composable_api_state_key"
_SHARDING_PACKAGES = tuple(f"torch.distributed.{p}" for p in ("fsdp", "tensor", "_composable.fsdp"))
WRAPPER_CHILDREN = frozenset(child for _, _, child in _WRAPPERS)


def submodules(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, with empty places and with a shared child under each name."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def optimizer_load_hooks(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """Those that run before `load_state_dict`, and those that run after it."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


def coo_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """As they are. The public methods insist on coalescing first."""
    return {"indices": tensor._indices(), "values": tensor._values()}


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


def ddp_around(module: Any) -> Any:
    """The DistributedDataParallel among the wrappers that `module` starts with, or None."""
    while name := wrapped_child(module):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module
        module = getattr(module, name)
    return None


def why_not_rebuildable(obj: object) -> str | None:
    if isinstance(obj, torch.ScriptObject):
        return "an object of torch's C++ side, such as packed quantized weights"
    if isinstance(obj, torch.jit.ScriptModule):
        return "a TorchScript module, whose code is not stored"
    if isinstance(obj, torch.fx.Graph):
        return "an fx graph, which is code and is not stored"
    if isinstance(obj, torch.fx.GraphModule):
        return "an fx module, whose code is not stored"
    return None


@functools.lru_cache(maxsize=256)
def is_dtensor(cls: type) -> bool:
    return _is_a(cls, "torch.distributed.tensor", "DTensor")


def is_sharded(tensor: torch.Tensor) -> bool:
    cls: Any = type(tensor)
    return is_dtensor(cls) or _is_a(cls, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def dtensor_parts(tensor: Any) -> tuple[torch.Tensor, Any, tuple[Any, ...]]:
    """Its local tensor, its mesh and its placements. `to_local` would go through autograd."""
    spec = tensor._spec
    return tensor._local_tensor, spec.mesh, spec.placements


def local_box(
    shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The size and the start of this rank's part."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    with torch.device("cpu"):  # it may compute with tensors
        size, start = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return tuple(map(int, size)), tuple(map(int, start))


def new_dtensor(
    local: torch.Tensor, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]
) -> torch.Tensor:
    """`from_local` takes several times as long, and would undo an offload to the CPU."""
    module: Any = sys.modules["torch.distributed.tensor._dtensor_spec"]
    described = module.TensorMeta(torch.Size(shape), c_strides(shape), local.dtype)
    spec = module.DTensorSpec(mesh, placements, described)
    made: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor(
        local, spec, requires_grad=False
    )
    return made


def store_and_timeout(group: Any) -> tuple[Any, Any]:
    """The store and the timeout of a process group."""
    backend = group._get_backend(group._device_types[0])
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    store = torch.distributed.distributed_c10d._get_process_group_store(group)
    return store, timeout or torch.distributed.default_pg_timeout


def is_zero(cls: type) -> bool:
    return _is_a(cls, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def overlaps_with_ddp(optimizer: Any) -> bool:
    return bool(optimizer._overlap_with_ddp)


def class_before_sharding(cls: type) -> type:
    """`fully_shard` gives a module a class that derives from its own."""
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return (
        cls.__bases__[1]
        if mixin and cls.__bases__[1:] and issubclass(cls.__bases__[0], mixin)
        else cls
    )


def show_shards(module: nn.Module) -> None:
    """After a forward pass alone, FSDP shows copies of the parameters. Its load hook ends that."""
    for hook in list(getattr(module, LOAD_PRE_HOOKS, {}).values()):
        if is_sharding_hook(hook) and not is_fsdp1(module):
            hook()


def is_sharding_hook(hook: Any) -> bool:
    """Whether FSDP or tensor parallelism put it there. It belongs to the run, not to the model."""
    inner = hook.hook if isinstance(hook, _WrappedHook) else hook
    module = getattr(getattr(inner, "func", inner), "__module__", None)
    return isinstance(module, str) and module.startswith(_SHARDING_PACKAGES)


def is_fsdp1(module: nn.Module) -> bool:
    """The older FSDP wrapper, whose `state_dict` and `load_state_dict` need every rank."""
    return _is_a(type(module), "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_fake(tensor: torch.Tensor) -> bool:
    return _is_a(type(tensor), "torch._subclasses.fake_tensor", "FakeTensor")


def intercepts_operations(cls: type[torch.Tensor]) -> bool:
    """Whether the class's tensors are stand-ins, whose own memory means nothing."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@functools.cache
def openmp_setters() -> list[Callable[[int], None]]:
    """`omp_set_num_threads` of each runtime that torch may use; none where it cannot be found.

    It holds for the calling thread alone, where `torch.set_num_threads` also holds for new threads.
    """
    if sys.platform == "win32" or not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return []
    libraries = ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)
    return [each.omp_set_num_threads for each in libraries if hasattr(each, "omp_set_num_threads")]


def is_device_backend(tensor: torch.Tensor) -> bool:
    """Whether this stand-in is just how a backend written in Python represents its tensors."""
    return tensor.device.type == torch._C._get_privateuse1_backend_name() and not hasattr(
        tensor, "__tensor_flatten__"
    )


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def as_class(cls: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def without_memory(
    cls: type[torch.Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    strides: tuple[int, ...] | None = None,
    device: str | torch.device = "cpu",
) -> Any:
    """A tensor of class `cls` without memory."""
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides, dtype=dtype, device=torch.device(device)
    )


def map_tensors(function: Callable[[Any], Any], cls: type, tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(cls, function, tree)


def room_for(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Its like on the CPU, sharded as it is."""
    from torch.distributed._state_dict_utils import _create_cpu_state_dict

    # Not pinned, since torch would round each tensor up to a power of two.
    with torch.device("cpu"):
        return _create_cpu_state_dict(map_tensors(_own_scalar, torch.Tensor, state_dict))


def _own_scalar(tensor: torch.Tensor) -> torch.Tensor:
    """torch would hand back a DTensor of no dimensions itself."""
    return tensor if tensor.dim() else tensor.detach().clone()


def copy_state_dict(state_dict: dict[str, Any], room: dict[str, Any]) -> dict[str, Any]:
    from torch.distributed._state_dict_utils import _copy_state_dict

    return _copy_state_dict(state_dict, room, type_check=False)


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


# Changing a tensor's device without changing which object it is.

_TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def is_held(leaf: torch.Tensor) -> bool:
    """Whether a graph or a view holds `leaf`, beyond the node that a finished backward leaves."""
    accumulator = torch.autograd.graph.get_gradient_edge(leaf) if leaf.requires_grad else None
    return bool(leaf._use_count() > (1 if accumulator is None else 2))  # type: ignore[attr-defined]


def held_by(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the tensors that these keep alive, as their bases or through their histories."""
    held: set[int] = set()
    pending: list[Any] = []
    for tensor in tensors:
        held.add(id(tensor._base))
        pending.append(tensor.grad_fn)
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            held.add(id(getattr(node, "variable", None)))
            pending += (following for following, _ in node.next_functions)
    return held


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What `tensor` is a view of, as autograd knows it."""
    return tensor._base


def can_assign(tensor: torch.Tensor, device: str | torch.device) -> bool:
    """Whether `tensor.data = ...` can take it to `device`, as between the CPU and a GPU."""
    there = torch.empty(0, device=device)
    return (
        not intercepts_operations(type(tensor))
        and not intercepts_operations(type(there))
        and torch._has_compatible_shallow_copy_type(torch.empty(0, device=tensor.device), there)
    )


def has_foreign_weak_references(tensor: torch.Tensor, rnns: Iterable[nn.RNNBase]) -> bool:
    own = {id(reference) for rnn in rnns for reference in getattr(rnn, FLAT_WEIGHT_REFERENCES, ())}
    return any(id(reference) not in own for reference in weakref.getweakrefs(tensor))


def release_weights(rnn: nn.RNNBase) -> None:
    """Drop its weak references to its weights, which would forbid a swap."""
    rnn._flat_weight_refs = []


def adopt_weights(rnn: nn.RNNBase) -> None:
    with torch.no_grad():
        rnn._init_flat_weights()


def become(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give `tensor` the data of `new`, which has its class and flags and is used up."""
    if can_assign(tensor, new.device):
        tensor.data = new.data
        return
    swap(tensor, new)


def swap(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Like `become`, for any two tensors, provided that no graph or view holds the first."""
    hooks = {name: table for name in _TENSOR_HOOK_TABLES if (table := getattr(tensor, name, None))}
    torch.utils.swap_tensors(tensor, new)  # type: ignore[no-untyped-call]
    for name, table in hooks.items():
        setattr(tensor, name, table)


# The files of torch.save.


def storage_class(dtype: torch.dtype) -> type | None:
    """What torch's files call a storage of this dtype. The newer dtypes have no class."""
    name = torch.storage._dtype_to_storage_type_map().get(dtype)
    return getattr(torch, name) if name else None


def untyped(storage: torch.storage.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage  # the public way warns


def reduce_tensor(tensor: torch.Tensor, storage: object, *, is_typed: bool) -> tuple[Any, ...]:
    """How torch's files spell a dense tensor on `storage`, which is of its dtype or of bytes."""
    rebuild: Any = torch._utils._rebuild_tensor_v2 if is_typed else torch._utils._rebuild_tensor_v3
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    arguments: Any = (storage, *view, tensor.requires_grad, OrderedDict())
    if not is_typed:
        arguments += (tensor.dtype,)
    if not vars(tensor):
        return rebuild, arguments
    return torch._tensor._rebuild_from_type_v2, (rebuild, torch.Tensor, arguments, vars(tensor))
