"""Tensors, as a family of arrays."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._engine import refusals, registry
from ..._engine.capabilities import HasSideAttributes, MayBeSharded, ReadsOtherTypes
from ..._engine.decode import Decoder, Decodes
from ..._engine.destinations import Moves
from ..._engine.encode import Encoder, Encodes, SavePhase, is_record
from ..._engine.kind import Parts, Role, Unstorable
from ..._engine.leaf import CPU, META, HasDevices, Memory, Spec
from ..._engine.plan import Action, Converter, Fill, Load, LoadPhase
from ..._engine.planner import Planner, PlansFills
from ..._engine.site import Site
from ..._engine.survey import Survey, Surveys
from ..._engine.trust import NeedsClasses, Trust
from ..._errors import DeviceError, warn
from ..._file import dtypes as saved_dtypes
from ..._file import names, paths
from ..._file.descriptions import describe_subclass
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import STATE, TENSORS, VALUE, Node, malformed
from ..python import attributes, objects, validation
from ..state_dicts import Models
from . import (
    composite,
    copies,
    dtensors,
    dtypes,
    filling,
    identity,
    layout,
    moving,
    reading,
    subclasses,
    torch_private,
)
from .table import TensorTable

# torch cannot copy some of the other dtypes, so integers of their size stand in for them.
_COPIED = (torch.float32, torch.float64, torch.int64, torch.complex128, torch.bool, torch.uint8)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Tensors(
    PlansFills,
    HasDevices,
    Moves,
    Encodes,
    Surveys,
    Decodes,
    NeedsClasses,
    ReadsOtherTypes,
    HasSideAttributes,
    MayBeSharded,
):
    name = "tensor"
    trusted_with_package = True

    builder_for = staticmethod(subclasses.builder_for)
    split = staticmethod(identity.state_of)
    side_attributes = staticmethod(identity.attributes_of)
    detach = staticmethod(torch.Tensor.detach)
    spec = staticmethod(layout.spec_of)
    device = staticmethod(layout.device_of)
    fits = staticmethod(filling.fits)
    equals = staticmethod(filling.equals)
    from_numpy = staticmethod(torch.from_numpy)
    check_target = staticmethod(filling.check_target)
    distinct_fills = staticmethod(filling.without_conflicts)
    resize = staticmethod(filling.resize)
    check_move = staticmethod(moving.check)
    move = staticmethod(moving.move)
    share_of = staticmethod(dtensors.share_of)
    share_like = staticmethod(dtensors.share_like)
    duplicate = staticmethod(copies.duplicate)

    def class_of(self, obj: Any) -> type | None:
        if type(obj) in identity.PLAIN_CLASSES:
            return None
        return type(obj) if subclasses.is_subclass(obj) else identity.class_of(obj)

    def is_sharded(self, obj: Any) -> bool:
        return type(obj) not in identity.PLAIN_CLASSES and torch_private.is_sharded(obj)

    def device_for_meta(self, array: Any, /) -> str | None:
        return array.device_mesh.device_type if self.is_sharded(array) else None

    def allow_classes(self, allowed: Trust, obj: Any) -> None:
        if subclasses.is_flattened(obj):
            allowed.allow_all(subclasses.flatten(obj))
        elif subclasses.is_subclass(obj):
            allowed.allow_all(objects.own_attributes(obj))

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        identity.set_state(blank, parts)
        return blank

    def validate(self, cls: Any, parts: Parts) -> None:
        state = parts.state
        for table in (parts.items, state) if isinstance(state, dict) else (parts.items,):
            validation.check_attributes(cls, table)

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        if subclasses.is_flattened(obj):
            node = subclasses.encode(encoder, obj, path)
            for _, inner in itertools.islice(node.items(), 1):
                encoder.shared(TensorTable).subclasses.setdefault(inner, node)
            return node
        try:
            parts = self.split(obj)
            encoder.validate(self, obj, parts)
            node = encoder.remember(obj, encoder.shared(TensorTable).node(obj, path), path)
        except Unstorable:
            if type(obj) not in registry.REGISTERED:
                raise
            return subclasses.encode(encoder, obj, path)
        if is_record(node):
            above, _, name = (path or VALUE).rpartition("/")
            home = paths.join(paths.join(above, TENSORS), name)
            encoder.agenda.add(SavePhase.PARTS, encoder.fill, node, parts, home)
        return node

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        if node.is_meta and survey.options.existing is not None:
            raise refusals.cannot_load(path, "it was a meta tensor, so it has no values to restore")
        return Role.EXACT if node.type == "quantized" else Role.FREE

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        node, record = entry.stored, entry.record
        if node.type == "tensor_object":
            raise malformed(entry.path, "it is a tensor's record, but is not beside a tensor")
        if node.children is not None:
            data = self._joined(decoder, entry)
        else:
            data = decoder.arrays.loaded[node]
            data = data if record is None else data.detach()
        attrs = (record or node).attrs
        cls: Any = nn.Parameter if attrs.get("parameter") else torch.Tensor
        if "class" in attrs:
            cls = decoder.options.trust.find(attrs["class"], as_value=False) or cls
            if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
                raise malformed(entry.path, f"{attrs['class']} is not a tensor class")
            if torch_private.intercepts_operations(cls):
                raise malformed(entry.path, f"a {attrs['class']} has no values of its own")
        if node.type != "uninitialized" or node.is_meta:
            data = identity.as_class(data, cls, bool(attrs.get("requires_grad")))
        decoder.made[record or node] = data
        if record is not None and record.children:
            self._set_state(decoder, Entry(entry.file, record, entry.path), data)
        return data

    def _joined(self, decoder: Decoder, entry: Entry) -> torch.Tensor:
        """A sparse, quantized or uninitialised tensor."""
        node, options, path = entry.stored, decoder.options, paths.logical(entry.path)
        components = {name: decoder.arrays.loaded[child].detach() for name, child in node.items()}
        if node.type == "quantized" and any(each.is_meta for each in components.values()):
            raise DeviceError(
                f"{paths.shown(path)} is quantized, which the meta device cannot hold",
                "send it to 'cpu' with `device`",
            )
        if "values" in components:
            return composite.join(node.attrs, components, components["values"].device)
        device = META if node.device == META else options.placement.for_saved(node.device, [path])
        return composite.join(
            {**node.attrs, "dtype": options.converted(node.attrs["dtype"])}, components, device
        )

    def _set_state(self, decoder: Decoder, record: Entry, tensor: torch.Tensor) -> None:
        parts = Parts({}, {})
        for name, attribute in record.links():
            if attribute.type == "unsupported":
                owner = paths.shown(paths.logical(record.path))
                warn(f"{decoder.file.name}: the attribute {name!r} of {owner} was not saved")
            else:
                parts.items[names.unescape(name)] = decoder.decode(attribute)
        if state := record.link(STATE):
            parts.extras["state"] = decoder.decode(state)
        self.validate(type(tensor), parts)
        self.build(type(tensor), tensor, parts)

    def describe(self, array: Any) -> str:
        if nn.parameter.is_lazy(array):
            return "uninitialised"
        if subclasses.is_subclass(array):
            inner = subclasses.flatten(array)[0] if subclasses.is_flattened(array) else {}
            shown = {name: self.describe(each) for name, each in inner.items()}
            return describe_subclass(type(array).__name__, *self.spec(array)[:2], shown)
        prefix = "" if array.layout == torch.strided else "sparse "
        return prefix + saved_dtypes.describe(*self.spec(array)[:2])

    def is_like(self, entry: Entry, array: Any) -> bool:
        return entry.record is None and filling.is_like(entry.node, array)

    def is_trained(self, array: Any) -> bool:
        return isinstance(array, nn.Parameter) or bool(array.requires_grad and array.is_leaf)

    def is_parameter(self, planner: Planner, site: Site) -> bool:
        """An input that needs a gradient looks the same, and so does another model's parameter."""
        held_as = site.held_as
        if id(site.obj) in planner.shared(Models).optimized or held_as is None:
            return True
        if isinstance(site.obj, nn.Parameter) and not site.as_attribute:
            return True  # an object in the tree holds it
        return held_as.is_made_with("requires_grad", "requires_grad_", "Parameter")

    def as_numpy(self, array: Any) -> Any:
        if type(array) not in identity.PLAIN_CLASSES or not array.is_cpu:
            return None
        try:
            return array.detach().numpy()
        except (TypeError, RuntimeError):  # NumPy has no such dtype or layout
            return None

    def is_finite(self, array: Any) -> bool:
        if array.itemsize < 2 or not array.numel():  # torch has no such kernel for these
            return False
        return all(bound.isfinite() for bound in array.aminmax())

    def converter(self, array: Any) -> Converter | None:
        return _RequireGrad() if array.requires_grad and array.is_leaf else None

    def memory_of(self, array: Any) -> tuple[Any, int] | None:
        if nn.parameter.is_lazy(array) or not copies.is_ordinary(array):
            return None
        return torch_private.storage_identity(array), int(array.storage_offset())

    def read(
        self, file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
    ) -> dict[Node, Any]:
        if memory is Memory.PINNED and not _can_pin():
            warn(f"{file.name}: pin_memory needs an accelerator, so ordinary memory is used")
            memory = Memory.FASTEST
        # An optimizer could not step with state that was made in inference mode.
        with torch.inference_mode(
            memory is not Memory.ORDINARY and torch.is_inference_mode_enabled()
        ):
            return reading.read(file, as_stored, specs, memory)

    def match_record(self, planner: Planner, site: Site) -> None:
        entry: Any = site.entry
        tensor = site.obj
        if state := entry.record.get(STATE):
            saved = {"state": Entry(entry.file, state, entry.path, entry.record.record(STATE))}
            planner.add(Load(site.path, LoadPhase.STATEFUL, _SetState(tensor), saved))
        elif saved := entry.attributes():
            is_own = identity.class_of(tensor) is type(tensor)
            own = objects.own_attributes(tensor) if is_own else {}
            attributes.match_all(planner, objects.OBJECT, site._replace(beside=tensor), own, saved)

    def plan_fill(self, planner: Planner, fill: Fill) -> Fill:
        planner.request.trust.allow_like(self, fill.array)
        return filling.plan(planner, fill)

    def fill(self, file: File, pairs: Sequence[tuple[Node, Any]]) -> None:
        if any(node.children is not None for node, _ in pairs):
            pairs = [inner for pair in pairs for inner in subclasses.inner_pairs(*pair)]
        # A graph that saved one of these must notice that it has changed.
        torch.autograd.graph.increment_version([t for _, t in pairs if not t.is_inference()])
        classes: set[Any] = {type(tensor) for _, tensor in pairs}
        if sharded := set(filter(torch_private.is_dtensor, classes)):
            pairs = [(n, dtensors.local_of(t) if type(t) in sharded else t) for n, t in pairs]
        reading.fill(
            file,
            (
                (n, t if t.dim() == len(n.shape) else t.detach().view(n.shape))
                for n, t in pairs
                if n.nbytes
            ),
        )

    def probe(self, device: Any) -> str:
        try:
            wanted = torch.device(device.decode() if isinstance(device, bytes) else device)
            found = torch.empty(1, device=wanted).device
        except Exception as error:  # each backend has its own way to say that it is absent
            raise ValueError((str(error) or type(error).__name__).splitlines()[0][:200]) from error
        if wanted.type != CPU and wanted.index not in (None, found.index):
            raise ValueError("there is no device of that index")
        return CPU if wanted.type == CPU else str(found)

    def rows_of(self, array: Any, /) -> list[Any]:
        with torch.inference_mode(array.is_inference()):
            if array.dtype in _COPIED:
                return list(torch.ops.aten.unbind_copy(array))
            bits = array.view(_BITS[array.itemsize])
            return [row.view(array.dtype) for row in torch.ops.aten.unbind_copy(bits)]

    def from_bytes(self, raw: Any, dtype: str, device: str) -> Any:
        if not raw.size:
            return torch.empty(raw.shape[:-1], dtype=dtypes.to_torch(dtype), device=device)
        return torch.from_numpy(raw).view(dtypes.to_torch(dtype)).squeeze(-1).to(device)

    def storage_of_size(self, nbytes: int) -> Any:
        """Its pages are never touched."""
        return torch.empty(nbytes, dtype=torch.uint8, device=CPU).untyped_storage()


class _RequireGrad(Converter):
    def convert(self, saved: Any) -> Any:
        return saved.requires_grad_()


@dataclasses.dataclass(eq=False)
class _SetState(Action):
    tensor: torch.Tensor

    def check(self, values: dict[Any, Any]) -> None:
        TENSOR.validate(type(self.tensor), Parts({}, values))

    def run(self, values: dict[Any, Any]) -> None:
        identity.set_state(self.tensor, Parts({}, values))


def _can_pin() -> bool:
    try:
        return torch.empty(1, device=CPU, pin_memory=True).is_pinned()
    except RuntimeError:
        return False


TENSOR = Tensors()
registry.add([TENSOR])
