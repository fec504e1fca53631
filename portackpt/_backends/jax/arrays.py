"""JAX's arrays. Each is stored as a dense tensor, and travels through NumPy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from ..._engine import refusals
from ..._engine.fitting import can_take, rejection
from ..._engine.kind import Unstorable
from ..._engine.leaf import CPU, META, Leaf, Memory, Spec
from ..._engine.placement import Want
from ..._engine.plan import NO_WANTS, Converter, Wants
from ..._engine.planner import Matches, Planner
from ..._engine.site import Site
from ..._engine.slot import Lookup
from ..._errors import DeviceError
from ..._file import dtypes
from ..._file.file import File
from ..._file.node import Node
from ..._file.overflow import Conversion
from ..._file.writer import InMemory, Streamed
from ..numpy import arrays as numpy_arrays

_ON_THE_HOST = 1 << 30  # so much is read at once, on its way to the devices
_NUMBERS = ("bool", "int", "float", "complex", "numpy_scalar")


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _key_impl(array: Any) -> str | None:
    """It may be a ShapeDtypeStruct, which only a trace can ask."""
    found: list[str] = []
    if _is_key(array):
        jax.eval_shape(lambda keys: found.append(str(jax.random.key_impl(keys))), array)
    return found[0] if found else None


def _host() -> Any:
    return jax.local_devices(backend=CPU)[0]


def _put(values: Any, where: Any, attrs: Mapping[str, Any]) -> Any:
    """An array with the values' own dtype, even where JAX would narrow a new one to 32 bits."""
    with jax.enable_x64(True):
        if "key_impl" in attrs:
            return jax.device_put(jax.random.wrap_key_data(values, impl=attrs["key_impl"]), where)
        made = jax.device_put(values, where)
        if attrs.get("weak_type"):
            return convert_element_type_p.bind(
                made, new_dtype=made.dtype, weak_type=True, sharding=None
            )
        return made


def _gathered(array: Any) -> Iterator[Any]:
    """Not `np.asarray(array)`, which would leave a copy on the array for as long as that lives."""
    host = np.empty(array.shape, array.dtype)
    with jax.enable_x64(True):
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                host[shard.index] = jax.device_put(shard.data, _host())
    yield host.reshape(-1).view(np.uint8)


def _copied(array: Any) -> Any:
    if impl := _key_impl(array):
        return jax.random.wrap_key_data(_copied(jax.random.key_data(array)), impl=impl)
    with jax.enable_x64(True):
        return jax.device_put(array, may_alias=False)


def _check_storable(array: Any) -> None:
    if isinstance(array, (jax.ShapeDtypeStruct, jax.core.Tracer)):
        raise Unstorable(
            "an abstract array, which has no values", "save outside `jit` and `eval_shape`"
        )
    if array.is_deleted():
        raise Unstorable(
            "an array that was donated or deleted",
            "save the arrays that the jitted function returned, not those passed to it",
        )
    if not array.is_fully_addressable:
        raise Unstorable(
            "an array that lies partly on other hosts",
            "gather it with jax.experimental.multihost_utils.process_allgather(x, tiled=True)",
        )


def _is_optimizer_state(planner: Planner, site: Site) -> bool:
    """It starts in its parameter's dtype, and may get a wider one from the first gradient."""
    slot = site.slot or site.last_resort
    while slot and slot.parent:
        slot = slot.parent
        if type(planner.shared(Lookup).value(slot)).__module__.startswith("optax."):
            return True
    return False


@dataclasses.dataclass(eq=False)
class _Put(Converter):
    dtype: str
    where: Any
    attrs: Mapping[str, Any]

    def convert(self, saved: Any) -> Any:
        values = np.asarray(jax.random.key_data(saved) if "key_impl" in self.attrs else saved)
        return _put(values.astype(dtypes.to_numpy(self.dtype), copy=False), self.where, self.attrs)


class Arrays(Leaf, Matches):
    name, library = "jax", "JAX"
    default_device = "default"
    names_class = False

    def store(self, obj: Any) -> Node:
        _check_storable(obj)
        attrs: dict[str, Any] = {"family": self.name}
        array = obj
        if impl := _key_impl(obj):
            attrs["key_impl"], array = impl, jax.random.key_data(obj)
        elif obj.weak_type:
            attrs["weak_type"] = 1
        if dtypes.to_numpy(array.dtype.name) is None:
            raise Unstorable(
                f"an array of {array.dtype}, which portackpt cannot store", "convert it with astype"
            )
        data: Any = Streamed(functools.partial(_gathered, array))
        if array.is_fully_replicated and next(iter(array.devices())).platform == CPU:
            view = np.asarray(array.addressable_data(0), order="C")
            data = InMemory(view.ctypes.data, view)
        nbytes = array.size * array.dtype.itemsize
        return Node(attrs, None, array.dtype.name, array.shape, nbytes, data)

    def read(
        self, file: File, as_stored: list[Node], specs: Mapping[Node, Spec], memory: Memory
    ) -> dict[Node, Any]:
        """On the CPU, JAX takes the memory that the core has read into."""
        made: dict[Node, Any] = {}
        for node, spec in specs.items():
            if spec.device == META and dtypes.to_numpy(spec.dtype) is not None:
                made[node] = jax.ShapeDtypeStruct(node.shape, dtypes.to_numpy(spec.dtype))
        pending = [node for node in (*as_stored, *specs) if node not in made][::-1]
        while pending:
            batch, size = [], 0
            while pending and size < _ON_THE_HOST:
                batch.append(pending.pop())
                size += batch[-1].nbytes
            for node, values in numpy_arrays.read_aligned(file, batch).items():
                spec = specs.get(node) or Spec(node.dtype, node.shape)
                with np.errstate(over="ignore"):  # the engine refuses that
                    values = values.astype(dtypes.to_numpy(spec.dtype), copy=False)
                try:
                    made[node] = _put(values, self._device_named(spec.device), node.attrs)
                except (TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
                    why = f"JAX cannot make an array of it ({str(error).splitlines()[0][:200]})"
                    path = file.paths_of([node.id or 0])[0]
                    raise refusals.cannot_load(path, why, 'load it with arrays="numpy"') from error
            jax.block_until_ready([made[node] for node in batch])
        return made

    def _device_named(self, name: str) -> Any:
        if name == self.default_device:
            return None
        platform, _, index = name.partition(":")
        try:
            return jax.local_devices(backend=platform)[int(index or 0)]
        except (RuntimeError, IndexError) as error:
            raise DeviceError(
                f"JAX has no device {name!r} here", "ask for an available device, such as 'cpu'"
            ) from error

    def spec(self, array: Any) -> Spec:
        data = jax.eval_shape(jax.random.key_data, array) if _is_key(array) else array
        return Spec(data.dtype.name, tuple(data.shape))

    def describe(self, array: Any) -> str:
        impl = _key_impl(array)
        return (f"{impl} keys in " if impl else "") + super().describe(array)

    def fits(self, node: Node, array: Any, *, any_shape: bool = False) -> bool:
        fits = super().fits(node, array, any_shape=any_shape)
        return fits and node.attrs.get("key_impl") == _key_impl(array)

    def match(self, planner: Planner, site: Site) -> None:
        entry, array = site.entry, site.obj
        if entry is None:
            planner.assign(self, site)
        elif entry.type in _NUMBERS and self._takes_number(entry.stored, array):
            self._replace(planner, site, entry.stored, NO_WANTS)
        elif can_take(planner, self, entry.node, array):
            self._replace(planner, site, entry.stored, {entry.stored: Want(CPU, self)})
        else:
            planner.report(rejection(self, site))

    def _replace(self, planner: Planner, site: Site, node: Node, wants: Wants) -> None:
        """The new array is like the old one. It is committed to its devices only if that was."""
        array, dtype = site.obj, self.spec(site.obj).dtype
        if node.is_dense and "float" in node.dtype and _is_optimizer_state(planner, site):
            dtype = node.dtype
        where = array.sharding if getattr(array, "committed", True) else None
        attrs = {"weak_type": 1} if node.type in ("int", "float", "complex") else node.attrs
        planner.add(Conversion(node, dtype, site.path))
        planner.replace(site, _Put(dtype, where, attrs), wants)

    def _takes_number(self, node: Node, array: Any) -> bool:
        """A counter is a Python number until its first jitted step."""
        return self.fits(Node({}, None, node.dtype, node.shape), array)

    def duplicate(self, wanted: Sequence[tuple[Any, str]]) -> list[Any]:
        """They never change, but a step may donate them."""
        return [_copied(array) if isinstance(array, jax.Array) else array for array, _ in wanted]


ARRAYS = Arrays()
