"""A whole pickled model, optimizer or scheduler, or a TorchScript model, as its state dict."""

from __future__ import annotations

import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ..._errors import UnsupportedError
from ..._file.node import WHOLE_MODULE
from ..blobs import Blob
from ..described import Group, Tensor
from .python_values import class_constant, modern
from .resolver import OBJECT_RULES, NotKnown, Resolver, handles
from .torch_values import is_tensor
from .unpickler import Call

# A module's own tensors and its submodules, by name.
Members = tuple[dict[str, Any], dict[str, Any]]

_PACKED = "torch.ScriptObject"  # quantized weights, whose keys only their module's code knows
_FLAGS = ("parameter", "requires_grad")  # which a state dict's tensors lack
_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.M
)


def _state_dict(resolver: Resolver, top: Any, members_of: Callable[[Any], Members]) -> Any:
    """Only the classes' code knows what else `state_dict()` has, so each module is marked."""
    state: dict[str, Any] = OrderedDict()
    metadata: dict[str, Group] = OrderedDict()
    vars(state)["_metadata"] = metadata

    def add(module: Any, prefix: str) -> None:
        tensors, modules = members_of(module)
        resolver.spend(1)
        version = class_constant(modern(resolver, module).name, "_version", int)
        metadata[prefix[:-1]] = Group({WHOLE_MODULE: 1}, {"version": version} if version else {})
        for name, member in (*tensors.items(), *modules.items()):
            resolver.spend(1 + (len(prefix) + len(name)) // 16)
            if member is not None and name in modules:
                add(member, f"{prefix}{name}.")
            elif isinstance(tensor := resolver.value(member), Tensor):
                state[prefix + name] = Tensor(tensor.values, tensor.device)
            elif is_tensor(tensor):
                attrs = {k: v for k, v in tensor.attrs.items() if k not in _FLAGS}
                state[prefix + name] = Group(attrs, tensor.items, tensor.extras)
            elif member is not None:
                state[prefix + name] = member

    add(top, "")
    resolver.notes.add("a model became its state dict")
    if not all(each.items for each in metadata.values()):
        resolver.notes.add("module versions are not kept, as only the modules' classes have them")
    return state


def _attributes(resolver: Resolver, obj: Any) -> dict[str, Any]:
    if type(obj) is not Call:
        raise NotKnown
    return resolver.attributes(modern(resolver, obj).state)


def _model(resolver: Resolver, call: Call) -> Any:
    def members_of(module: Any) -> Members:
        own = _attributes(resolver, module)
        if any(
            type(each) is Call and modern(resolver, each).name == _PACKED for each in own.values()
        ):
            raise NotKnown
        parameters, buffers, modules = (
            resolver.of(own.get(table), dict) for table in ("_parameters", "_buffers", "_modules")
        )
        transient = resolver.of(own.get("_non_persistent_buffers_set", ()), set, tuple)
        return {**parameters, **{k: v for k, v in buffers.items() if k not in transient}}, modules

    return _state_dict(resolver, call, members_of)


@handles(_PACKED)
def _packed(resolver: Resolver, call: Call) -> Any:
    """Nothing can rebuild it. As a call, it has paths to the tensors in its state."""
    raise NotKnown


def _optimizer(resolver: Resolver, call: Call) -> Any:
    own = _attributes(resolver, call)
    if own.keys() != {"defaults", "state", "param_groups"}:
        raise NotKnown
    groups, places = [], dict[Tensor, int]()
    for each in resolver.of(own["param_groups"], list):
        group = dict(resolver.of(each, dict))
        members = resolver.of(group.pop("params", None), list)  # a state dict has them last
        tensors = [resolver.of(member, Tensor) for member in members]
        groups.append({**group, "params": [places.setdefault(t, len(places)) for t in tensors]})
    state = resolver.of(own["state"], dict, Group)
    state = resolver.of(state.items if isinstance(state, Group) else state, dict)
    resolver.notes.add("an optimizer became its state dict")
    return {"state": {places.get(k, k): v for k, v in state.items()}, "param_groups": groups}


def _scheduler(resolver: Resolver, call: Call) -> Any:
    own = _attributes(resolver, call)
    if not own.keys() >= {"optimizer", "last_epoch"} or not own.keys() & {"base_lrs", "_last_lr"}:
        raise NotKnown

    def schedule(function: Any) -> Any:
        """Only a callable object has state."""
        found = resolver.value(function)
        return found.items if isinstance(found, Group) and "class" in found.attrs else None

    state = {name: each for name, each in own.items() if name not in ("optimizer", "_scale_fn_ref")}
    if "lr_lambdas" in state:
        state["lr_lambdas"] = list(map(schedule, resolver.of(state["lr_lambdas"], list)))
    if "_scale_fn_custom" in state:
        state["_scale_fn_custom"] = schedule(state["_scale_fn_custom"])
    resolver.notes.add("a scheduler became its state dict")
    return state


OBJECT_RULES[:0] = _model, _optimizer, _scheduler


def scripted_state_dict(resolver: Resolver, top: Any, archive: Mapping[str, Blob]) -> Any:
    """Only the source in the archive says which attributes are state. It is searched, not run."""

    @functools.cache
    def classes_in(source: Blob | None) -> dict[str, list[str]]:
        found = _CLASS.findall(resolver.read(source).decode() if source else "")
        return {name: re.findall(r'"([^"]*)"', " ".join(lists)) for name, *lists in found}

    def tensors_of(obj: Any) -> list[str] | None:
        package, _, name = obj.name.rpartition(".") if type(obj) is Call else ("", "", "")
        return classes_in(archive.get(f"code/{package.replace('.', '/')}.py")).get(name)

    def members_of(module: Any) -> Members:
        own, names = resolver.value(module.state), tensors_of(module)
        if names is None or not isinstance(own, dict):
            raise UnsupportedError(
                f"the state of {module.name} cannot be read without running its TorchScript code",
                "if you trust the file, pass torch.jit.load(f).state_dict() to portackpt.save",
            )
        resolver.spend(len(own) + len(names))
        modules = {name: each for name, each in own.items() if tensors_of(each) is not None}
        return {name: own[name] for name in names}, modules

    return _state_dict(resolver, top, members_of)
