"""Which device each tensor goes to: by its path, by its saved device, or back where it was."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from .._errors import DeviceError, warn
from .._format.paths import Prefixes, shown
from .layout import CPU

DeviceLike: TypeAlias = str | int | torch.device
DeviceSpec: TypeAlias = DeviceLike | Mapping[str, DeviceLike] | None
MapLocation: TypeAlias = DeviceLike | bytes | Mapping[Any, Any] | Callable[[Any, str], Any] | None


def _probe(device: Any) -> torch.device | str:
    """The device with its index filled in, or why it cannot be used."""
    try:
        wanted = torch.device(device.decode() if isinstance(device, bytes) else device)
        if wanted.type == "cpu":
            return CPU
        found = torch.empty(1, device=wanted).device
    except Exception as error:  # each backend has its own way to say that it is absent
        return (str(error) or type(error).__name__).splitlines()[0][:200]
    return found if wanted.index in (None, found.index) else "there is no device of that index"


class Placement:
    def __init__(self, device: DeviceSpec, map_location: MapLocation = None) -> None:
        self._probed: dict[Any, torch.device | str] = {}
        self._fell_back: dict[str, str] = {}
        by_path = {} if device is None else device if isinstance(device, Mapping) else {"": device}
        self._prefixes = Prefixes(
            "device", {path: self._require(each, "device") for path, each in by_path.items()}
        )
        self._has_prefixes = bool(by_path)
        self.depends_on_path = any(path.strip("/") for path in by_path)
        self.depends_on_size = callable(map_location)
        self._map: Any = map_location
        if isinstance(map_location, Mapping):
            self._map = {str(saved): new for saved, new in map_location.items()}
        elif map_location is not None and not callable(map_location):
            self._map = self._require(map_location, "map_location")

    def _usable(self, device: Any) -> torch.device | str:
        if device not in self._probed:
            self._probed[device] = _probe(device)
        return self._probed[device]

    def _require(self, device: Any, argument: str) -> torch.device:
        if not isinstance(device, (str, bytes, int, torch.device)):
            raise TypeError(f"`{argument}` needs a device or its name, not {device!r}")
        found = self._usable(device)
        if isinstance(found, str):
            raise DeviceError(
                f"`{argument}` asks for {str(device)!r}, which is not available here ({found}); "
                "ask for a device that is, such as 'cpu'"
            )
        return found

    def by_path(self, paths: Iterable[str]) -> torch.device | None:
        """The device that `device` asks for, given every path of one tensor."""
        if not self._has_prefixes:
            return None
        asked = {found[0]: path for path in paths if (found := self._prefixes.find(path))}
        if len(asked) > 1:
            (one, here), (other, there), *_ = asked.items()
            raise DeviceError(
                f"{shown(here)} and {shown(there)} are tied, but `device` sends one to {one} and "
                f"the other to {other}; give both the same device"
            )
        return next(iter(asked), None)

    def _mapped(self, saved: str, nbytes: int) -> torch.device | None:
        if self._map is None or isinstance(self._map, torch.device):
            return self._map
        if isinstance(self._map, dict):
            new = self._map.get(saved, self._map.get(f"{saved}:0"))
        else:
            # It has the right size, but its pages are never touched.
            storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
            new = self._map(storage, saved)
            new = getattr(new, "device", new)
        return None if new is None else self._require(new, "map_location")

    def device_for(self, saved: str, paths: Iterable[str], nbytes: int = 0) -> torch.device:
        asked = self.by_path(paths) or self._mapped(saved, nbytes)
        if asked is not None:
            return asked
        found = self._usable(saved)
        if isinstance(found, torch.device) and found.type != "meta":
            return found
        self._fell_back.setdefault(saved, next(iter(paths), ""))
        return CPU

    def remap(self, value: torch.device, path: str) -> torch.device:
        """A module's device attribute goes where a tensor in its place would."""
        if value.type == "meta":
            return value
        new = self.device_for(str(value), [path])
        return value if new == self._usable(str(value)) else new

    def named(self, saved: str, path: str, *, remap: bool) -> torch.device:
        """A saved device as a value. Without a backend's package, torch cannot even name it."""
        try:
            value = torch.device(saved)
        except RuntimeError:
            return self.device_for(saved, [path])
        return self.remap(value, path) if remap else value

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
