"""Naming classes and functions, and deciding which names a file may use."""

from __future__ import annotations

import dataclasses
import enum
import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from .._adapters import transformers
from .._errors import UnsupportedError, UntrustedError
from .._format import paths
from . import allowed
from .kind import Unstorable
from .registry import REGISTERED, kind_of_class

Trusted = Iterable[object] | str | type


def full_name(obj: Any) -> str:
    if name := allowed.name_of(obj):
        return name
    if isinstance(obj, types.BuiltinFunctionType) and vars(torch).get(obj.__name__) is obj:
        return f"torch.{obj.__name__}"
    return f"{obj.__module__}.{obj.__qualname__}"


def function_name(function: Any) -> str:
    """Its full name, provided that the name leads back to it."""
    name = full_name(function)
    if allowed.is_listed(name) or _find(name, may_import=False) is function:
        return name
    if "<lambda>" in name:
        raise Unstorable("a lambda, which has no name to be found by")
    raise Unstorable(f"the function {name}, which cannot be found by that name")


def _find(name: str, *, may_import: bool) -> Any:
    """Modules first, then attributes. A package's `__main__` is a program, so never imported."""
    steps = name.split(".")
    for count in range(len(steps) - 1, 0, -1):
        module = ".".join(steps[:count])
        found: Any = sys.modules.get(module)
        if found is None and may_import and "__main__" not in steps[:count]:
            try:
                found = importlib.import_module(module)
            except (ImportError, ValueError, TypeError):
                continue
        if found is not None:
            for step in steps[count:]:
                found = getattr(found, step, None)
            return getattr(found, "__func__", found)
    return None


def _is_nameable(obj: object) -> bool:
    return callable(obj) and hasattr(obj, "__qualname__")


def _package_admits(found: Any, name: str) -> bool:
    if not isinstance(found, type) or full_name(found) != name:
        return False
    kind = kind_of_class(found)
    return (
        (kind is not None and kind.name in ("module", "optimizer", "scheduler"))
        or issubclass(found, enum.Enum)
        or dataclasses.is_dataclass(found)
        or found in REGISTERED
        or transformers.is_config(found)
    )


class Trust:
    """The default list plus the caller's `trusted`."""

    def __init__(self, trusted: Trusted) -> None:
        single = isinstance(trusted, (str, types.ModuleType)) or _is_nameable(trusted)
        self._objects: dict[str, Any] = {}
        self._names: set[str] = set()
        self._found: dict[tuple[str, bool], Any] = {}
        for entry in [trusted] if single else trusted:  # type: ignore[union-attr]
            if isinstance(entry, (str, types.ModuleType)):
                self._names.add(entry if isinstance(entry, str) else entry.__name__)
            elif _is_nameable(entry):
                self._objects[full_name(entry)] = getattr(entry, "__func__", entry)
            else:
                raise TypeError(
                    f"`trusted` takes classes, functions, full names and packages, not {entry!r}"
                )

    def find(self, name: str, *, as_value: bool) -> Any:
        """The object, or None. `as_value` means that the file could have it called."""
        if (name, as_value) not in self._found:
            self._found[name, as_value] = self._resolve(name, as_value)
        return self._found[name, as_value]

    def _resolve(self, name: str, as_value: bool) -> Any:
        if name in self._objects:
            return self._objects[name]
        if allowed.is_listed(name):
            return allowed.find(name)
        if name in self._names:
            found = _find(name, may_import=True)
            return found if _is_nameable(found) else None
        if not as_value and self._in_trusted_package(name):
            found = _find(name, may_import=True)
            if _package_admits(found, name):
                return found
        # The caller may have used a shorter public name, such as "transformers.BertModel".
        package, last = name.partition(".")[0], name.rpartition(".")[2]
        for alias in self._names:
            if alias.startswith(package + ".") and alias.endswith("." + last):
                found = _find(alias, may_import=True)
                if _is_nameable(found) and full_name(found) == name:
                    return found
        return None

    def _in_trusted_package(self, name: str) -> bool:
        # Some of torch's own modules run source code when they are rebuilt.
        return not name.startswith("torch.") and any(name.startswith(f"{p}.") for p in self._names)

    def require(self, needed: dict[tuple[str, bool], str]) -> None:
        """`needed` gives a path for each (name, as_value). One error lists all that are lacking."""
        lacking = {
            name: path
            for (name, value), path in needed.items()
            if self.find(name, as_value=value) is None
        }
        absent = [
            name
            for name in lacking
            if allowed.is_listed(name)
            or name in self._names
            or (
                self._in_trusted_package(name)
                and _find(name, may_import=False) is None
                and (name, False) in needed
            )
        ]
        if untrusted := sorted(lacking.keys() - absent):
            raise UntrustedError(
                f"rebuilding needs classes or functions that are not trusted, such as "
                f"{untrusted[0]!r} at {paths.shown(lacking[untrusted[0]])}; if you trust them, pass "
                f"trusted={untrusted!r}, or read the state alone with rebuild=False"
            )
        if absent:
            raise UnsupportedError(
                f"{paths.shown(lacking[absent[0]])} needs {absent[0]!r}, which cannot be imported "
                "here; install its package, pass the object itself in `trusted`, or build the "
                "object yourself and use `restore`"
            )
