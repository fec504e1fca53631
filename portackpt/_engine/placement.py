"""`Placement`: the one rule for which device an array goes to. Devices are known by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._errors import DeviceError, UnsupportedError, warn
from .._file.paths import Prefixes, shown
from .._file.share import Share
from . import registry
from .kind import Kind
from .leaf import CPU, META, Leaf

DeviceLike: TypeAlias = Any  # a name, an index, or a framework's device object
DeviceSpec: TypeAlias = DeviceLike | Mapping[str, DeviceLike] | None
MapLocation: TypeAlias = DeviceLike | Mapping[Any, Any] | Callable[[Any, str], Any] | None

# Scalars of an optimizer's state that are kept on the CPU, unless the step runs on the device.
COUNTERS = frozenset({"step", "mu_product"})


class Want(NamedTuple):
    """How a new array is to differ from the saved one.

    A kind names no device but the CPU. It says what the array goes `beside`, and the `Placement`
    chooses from that.
    """

    device: str | None = None
    family: Leaf | None = None
    dtype: str | None = None
    strides: tuple[int, ...] | None = None  # an empty tuple is C order
    share: Share | None = None  # from `Leaf.share_like`
    beside: Any = None  # an array of the target
    path: str = ""  # of that array, in case it has none of its own
    was_beside: str | None = None  # for optimizer state: the device of the saved parameter
    is_fallback: bool = False  # `beside` is only its holder's array, so any other wish outranks it

    def updated(self, new: Want) -> Want:
        """It stays beside the first array that it was wanted beside, unless it is state."""
        fields = (old if now is None else now for old, now in zip(self[:5], new, strict=False))
        is_stronger = new.was_beside is not None or (self.is_fallback and not new.is_fallback)
        place = new if new.beside is not None and (self.beside is None or is_stronger) else self
        return Want._make((*fields, *place[5:]))


class FollowsDevices(Kind):
    """A kind with settings that depend on its arrays' devices, such as an optimizer's `fused`."""

    def adapt_to_devices(self, obj: Any, path: str, placement: Placement | None) -> None:
        """Adapt the settings, once the arrays are in place. After `load`, `placement` is None."""
        raise NotImplementedError


class Placement:
    def __init__(self, device: DeviceSpec = None, map_location: MapLocation = None) -> None:
        self._names: dict[Any, str | None] = {CPU: CPU}
        self._reasons: dict[Any, str] = {}
        self._fell_back: dict[str, str] = {}
        by_path = {} if device is None else device if isinstance(device, Mapping) else {"": device}
        self._prefixes = Prefixes(
            "device", {path: self._require(each, "device") for path, each in by_path.items()}
        )
        self._has_prefixes = any(path.strip("/") for path in by_path)
        # Whether arrays from one device all go to the same one.
        self.is_uniform = not (callable(map_location) or self._has_prefixes)
        self._for_all = (self._prefixes.find("") or (None,))[0]
        self._map: Any = map_location
        if isinstance(map_location, Mapping):
            self._map = {str(saved): new for saved, new in map_location.items()}
        elif map_location is not None and not callable(map_location):
            self._map = self._require(map_location, "map_location")

    def available(self, device: Any) -> str | None:
        """The device's name with its index filled in, or None if it is not here."""
        if device not in self._names:
            try:
                self._names[device] = registry.with_devices("a device").probe(device)
            except (ValueError, UnsupportedError) as error:
                self._names[device], self._reasons[device] = None, str(error)
        return self._names[device]

    def _require(self, device: Any, argument: str) -> str:
        if not isinstance(device, (str, bytes, int)) and registry.kind_of(device).name != "device":
            raise TypeError(f"`{argument}` needs a device or its name, not {device!r}")
        found = self.available(device)
        if found is None:
            raise DeviceError(
                f"`{argument}` asks for {str(device)!r}, which is not available here "
                f"({self._reasons[device]})",
                "ask for an available device, such as 'cpu'",
            )
        return found

    def by_path(self, paths: Iterable[str]) -> str | None:
        """The device that `device` asks for, given every path of one array."""
        if not self._has_prefixes:
            return next((self._for_all for _ in paths), None)
        asked = {found[0]: path for path in paths if (found := self._prefixes.find(path))}
        if len(asked) > 1:
            (one, here), (other, there), *_ = asked.items()
            raise DeviceError(
                f"{shown(here)} and {shown(there)} are tied, but `device` sends one to {one} and "
                f"the other to {other}",
                "give both the same device",
            )
        return next(iter(asked), None)

    def _mapped(self, saved: str, nbytes: int) -> str | None:
        if self._map is None or isinstance(self._map, str):
            return self._map
        if isinstance(self._map, dict):
            new = self._map.get(saved, self._map.get(f"{saved}:0"))
        else:
            new = self._map(registry.with_devices("`map_location`").storage_of_size(nbytes), saved)
            new = getattr(new, "device", new)
        return None if new is None else self._require(new, "map_location")

    def asked_for(self, saved: str, paths: Iterable[str], nbytes: int = 0) -> str | None:
        return self.by_path(paths) or self._mapped(saved, nbytes)

    def for_saved(self, saved: str, paths: Iterable[str], nbytes: int = 0) -> str:
        """Where it is asked for, or else where it was saved from, or else on the CPU."""
        device = self.asked_for(saved, paths, nbytes)
        if device is None and (device := self.available(saved)) in (None, META):
            self._fell_back.setdefault(saved, next(iter(paths), ""))
            return CPU
        return device or CPU

    def for_state(
        self, origin: str, parameter: tuple[str, str] | None, *, is_counter: bool
    ) -> str | None:
        """Where optimizer state goes. `parameter` is where that was and where it goes, if known.

        State goes beside its parameter. But a counter stays on the CPU, and state that was kept
        apart from its parameter stays where it is while the parameter does. None leaves it open.
        """
        if is_counter and origin == CPU:
            return CPU
        if parameter is None:
            return None
        before, after = parameter
        stays = self.available(before) == after != origin and self.available(origin) == origin
        return origin if stays else after

    def for_want(self, want: Want, saved: str, beside: str) -> Want:
        """The same wish with its device, given where the array that it goes beside will be."""
        device = None if beside == META else beside
        if want.was_beside is not None:
            device = self.for_state(saved, (want.was_beside, beside), is_counter=False)
        return Want(want.device or device, want.family, want.dtype, want.strides, want.share)

    def check_all_matched(self, known: Iterable[str]) -> None:
        self._prefixes.check_all_matched(known)

    def warn_of_fallback(self, file: str) -> None:
        if self._fell_back:
            saved = ", ".join(map(ascii, self._fell_back))
            warn(
                f"{file}: what was saved on {saved}, such as "
                f"{shown(next(iter(self._fell_back.values())))}, is on the CPU now, since that "
                "device is not available here; pass device='cpu' to say that this is intended"
            )
            self._fell_back = {}
