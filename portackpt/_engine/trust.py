"""Naming classes and functions, and deciding which names a file may use."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import UnsupportedError, UntrustedError
from .._file import paths
from .._file.node import Node
from . import refusals, registry
from .kind import Kind, Unstorable
from .walk import walk

Trusted = Iterable[object] | str | type

_NAME_IT = "use a function that is defined at the top of a module"


class DefaultList:
    """What a file may name without `trusted`. No prefix allows anything."""

    def __init__(self) -> None:
        self.homes: dict[str, str] = {}  # by name: "module:attribute"
        self.never_called: tuple[str, ...] = ()  # prefixes of what may only be rebuilt
        self.closed: tuple[str, ...] = ()  # packages that allow nothing when they are trusted
        self._names: dict[str, dict[int, str]] = {}  # by package, then by the object's id

    def allows(self, name: str, *, as_value: bool) -> bool:
        return name in self.homes and not (as_value and name.startswith(self.never_called))

    def find(self, name: str) -> Any:
        """None if the name is not listed, or what is installed lacks it."""
        try:
            return pkgutil.resolve_name(self.homes[name])
        except (KeyError, ImportError, AttributeError):
            return None

    def name_of(self, obj: object) -> str | None:
        """The public name, which outlasts the private module that an object is defined in."""
        package = _package(getattr(obj, "__module__", None))
        if package not in self._names:
            found = {name: self.find(name) for name in self.homes if _package(name) == package}
            self._names[package] = {id(each): name for name, each in found.items() if each}
        return self._names[package].get(id(obj))


DEFAULT = DefaultList()


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def full_name(obj: Any) -> str:
    if name := DEFAULT.name_of(obj):
        return name
    if isinstance(obj, types.BuiltinFunctionType):
        package, short = _package(obj.__module__), obj.__name__
        if package in DEFAULT.closed and vars(sys.modules[package]).get(short) is obj:
            return f"{package}.{short}"
    # A decorator's closure, such as max_pool2d, may be in its module under its plain name.
    if "<locals>" in obj.__qualname__:
        plain = f"{obj.__module__}.{obj.__name__}"
        if _find(plain, may_import=False) is obj:
            return plain
    return f"{obj.__module__}.{obj.__qualname__}"


def function_name(function: Any) -> str:
    """Its full name, provided that the name leads back to it."""
    name = full_name(function)
    if name in DEFAULT.homes or _find(name, may_import=False) is function:
        return name
    if "<lambda>" in name:
        raise Unstorable("a lambda, which has no name to be found by", _NAME_IT)
    raise Unstorable(f"the function {name}, which cannot be found by that name", _NAME_IT)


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


def _package_allows(found: Any, name: str) -> bool:
    if not isinstance(found, type) or full_name(found) != name:
        return False
    return (
        registry.kind_of_class(found).trusted_with_package
        or (issubclass(found, tuple) and hasattr(found, "_fields"))
        or dataclasses.is_dataclass(found)
        or found in registry.REGISTERED
    )


def as_list(trusted: Trusted) -> list[Any]:
    if isinstance(trusted, (str, types.ModuleType)) or _is_nameable(trusted):
        return [trusted]
    if not isinstance(trusted, Iterable):
        raise TypeError(
            "`trusted` takes a list of the classes, functions or packages that you trust, not "
            f"{trusted!r}; without it, the error lists those that the file needs"
        )
    return list(trusted)


class NeedsClasses(Kind):
    """A kind whose objects need other classes than their own in order to be rebuilt."""

    def allow_classes(self, trust: Trust, obj: Any) -> None:
        """Add those classes to `trust`. It is called because the target holds `obj`."""
        raise NotImplementedError


class Trust:
    """The default list plus the caller's `trusted`."""

    def __init__(
        self, trusted: Trusted = (), instead: str = "read the state alone with rebuild=False"
    ) -> None:
        """`instead` tells the caller how to do without what is not trusted."""
        self._instead = instead
        self.vouched: set[Node] = set()  # saved configs that can run only what the target's can
        self._held: dict[str, type] = {}
        self._later: dict[type, Callable[[type], Iterable[type]]] = {}
        self._objects: dict[str, Any] = {}
        self._names: set[str] = set()
        self._found: dict[tuple[str, bool], Any] = {}
        for entry in as_list(trusted):
            if isinstance(entry, (str, types.ModuleType)):
                self._names.add(entry if isinstance(entry, str) else entry.__name__)
            elif _is_nameable(entry):
                self._objects[full_name(entry)] = getattr(entry, "__func__", entry)
            else:
                raise TypeError(
                    f"`trusted` takes classes, functions, full names and packages, not {entry!r}"
                )

    def allow(self, cls: type) -> None:
        """A class that the target holds. Like one from a trusted package, it is only rebuilt."""
        if _package(name := full_name(cls)) not in DEFAULT.closed:
            self._held.update(dict.fromkeys((name, f"__main__.{cls.__qualname__}"), cls))

    def allow_like(self, kind: Kind, obj: Any) -> None:
        """The target holds `obj`, so let a file name the classes that its like is rebuilt with."""
        if cls := kind.class_of(obj):
            self.allow(cls)
        if isinstance(kind, NeedsClasses):
            kind.allow_classes(self, obj)

    def allow_all(self, root: Any) -> None:
        """The same for each object in a tree."""
        for _, obj, kind, _ in walk(root):
            self.allow_like(kind, obj)

    def allow_later(self, cls: type, others: Callable[[type], Iterable[type]]) -> None:
        """For the classes that go with `cls`, which take time to find and which few files name."""
        self._later[cls] = others

    def find(self, name: str, *, as_value: bool) -> Any:
        """The object, or None. `as_value` means that the file could have it called."""
        if (name, as_value) not in self._found:
            self._found[name, as_value] = self._resolve(name, as_value)
        found = self._found[name, as_value]
        if found is not None or as_value:
            return found
        while self._later and name not in self._held:
            outer, others = self._later.popitem()
            for cls in others(outer):
                if full_name(cls) not in self._held:
                    self.allow(cls)
        return self._held.get(name)

    def _resolve(self, name: str, as_value: bool) -> Any:
        if name in self._objects:
            return self._objects[name]
        if DEFAULT.allows(name, as_value=as_value):
            return DEFAULT.find(name)
        if name in self._names:
            found = _find(name, may_import=True)
            return found if _is_nameable(found) else None
        if not as_value and self._in_trusted_package(name):
            found = _find(name, may_import=True)
            if _package_allows(found, name):
                return found
        return self._by_shorter_name(name) or self._from_script(name)

    def _by_shorter_name(self, name: str) -> Any:
        """The caller may have used a public name, such as "transformers.BertModel"."""
        package, last = name.partition(".")[0], name.rpartition(".")[2]
        for alias in self._names:
            if alias.startswith(package + ".") and alias.endswith("." + last):
                found = _find(alias, may_import=True)
                if _is_nameable(found) and full_name(found) == name:
                    return found
        return None

    def _from_script(self, name: str) -> Any:
        """What the training script defined as `__main__` is imported from it under another name."""
        found = [obj for obj in self._objects.values() if name == f"__main__.{obj.__qualname__}"]
        return found[0] if len(found) == 1 else None

    def _in_trusted_package(self, name: str) -> bool:
        is_open = _package(name) not in DEFAULT.closed
        return is_open and any(name.startswith(f"{package}.") for package in self._names)

    def _would_allow(self, name: str, as_value: bool) -> bool:
        """For a name that was not found: whether it is absent, rather than not trusted."""
        if DEFAULT.allows(name, as_value=as_value) or name in self._names:
            return True
        in_package = not as_value and self._in_trusted_package(name)
        return in_package and _find(name, may_import=False) is None

    def require(self, needed: dict[tuple[str, bool], str]) -> None:
        """`needed` gives a path for each (name, as_value). One error lists all that are lacking."""
        absent: dict[str, str] = {}
        untrusted: dict[str, str] = {}
        for (name, as_value), path in needed.items():
            if self.find(name, as_value=as_value) is None:
                if registry.lacking(_package(name)):
                    what = f"rebuilding {paths.shown(path)}"
                    raise registry.not_installed(what, _package(name), refusals.WITHOUT_LIBRARY)
                lacking = absent if self._would_allow(name, as_value) else untrusted
                lacking.setdefault(name, paths.shown(path))
        if untrusted:
            name, path = next(iter(untrusted.items()))
            raise UntrustedError(
                f"rebuilding needs classes or functions that are not trusted, such as {name!r} at "
                f"{path}",
                f"if you trust them, pass trusted={sorted(untrusted)!r}, or {self._instead}",
            )
        if absent:
            name, path = next(iter(absent.items()))
            raise UnsupportedError(
                f"{path} needs {name!r}, which cannot be imported here",
                "install its package, pass the object itself in `trusted`, or build the object "
                "yourself and use `restore`",
            )
