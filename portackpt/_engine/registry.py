"""Which kind each class and each saved type is. A backend is imported when it is first needed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from typing import Any, cast

from .._errors import UnsupportedError
from .._file.entry import Entry
from .._file.node import Node
from .kind import Kind, Value
from .leaf import HasDevices, Leaf

# Given a class and the kind that earlier rules chose, a rule keeps that or chooses another.
Rule = Callable[[type, Kind], Kind]

BY_NAME: dict[str, Kind] = {}
BY_CLASS: dict[type, Kind] = {}
REGISTERED: dict[type, Kind] = {}  # by the user
# Attributes of a file's root that say which libraries took part.
VERSIONS: list[Callable[[], dict[str, str]]] = []

_RULES: list[Rule] = []
_BACKEND_OF_PACKAGE: dict[str, str] = {}
_BACKEND_OF_TYPE: dict[str, str] = {}
_PACKAGE_OF_TYPE: dict[str, str] = {}


def add_backend(package: str, module: str, types: Iterable[str] = ()) -> None:
    """`module` is imported once a class from `package`, or one of these saved types, appears.

    A package's classes lead to the last module that is added for it.
    """
    _BACKEND_OF_PACKAGE[package] = module
    _PACKAGE_OF_TYPE.update(dict.fromkeys(types, package))
    _BACKEND_OF_TYPE.update(dict.fromkeys(types, module))


def add(kinds: Iterable[Kind], rule: Rule | None = None) -> None:
    """Each kind gets its `name` and exactly its `base`. A `rule` can give it other classes too."""
    for kind in kinds:
        BY_NAME.setdefault(kind.name, kind)
        if kind.base:
            BY_CLASS[kind.base] = kind
    if rule:
        _RULES.append(rule)
    kind_of_class.cache_clear()


@functools.lru_cache(maxsize=4096)
def kind_of_class(cls: type) -> Kind:
    for package in {str(base.__module__).partition(".")[0] for base in cls.__mro__}:
        if package in _BACKEND_OF_PACKAGE:
            importlib.import_module(_BACKEND_OF_PACKAGE[package])
    if cls in BY_CLASS:
        return BY_CLASS[cls]
    kind = BY_NAME["object"]
    for rule in _RULES:
        kind = rule(cls, kind)
    return kind


def kind_of(obj: Any) -> Kind:
    return kind_of_class(type(obj)).narrow(obj)  # type: ignore[arg-type]


def named(saved_type: str) -> Kind | None:
    """None if the type is unknown, or its library is not installed."""
    if saved_type not in BY_NAME and (package := _PACKAGE_OF_TYPE.get(saved_type)):
        if lacking(package):
            return None
        importlib.import_module(_BACKEND_OF_TYPE[saved_type])
    return BY_NAME.get(saved_type)


def is_stateful(node: Node | None) -> bool:
    kind = named(node.type) if node and node.children is not None else None
    return kind is not None and kind.stateful


def is_unit(entry: Entry) -> bool:
    """Whether it is matched, and renamed, only as a whole."""
    node = entry.contents.node if entry.type == "stateful" else entry.node
    if node is None or node.is_leaf:
        return node is not None
    kind = named(node.type)
    return (
        kind is None
        or kind.opaque
        or isinstance(kind, Value)
        or (kind.stateful and kind.name not in ("module", "stateful"))
    )


def lacking(package: str | None) -> bool:
    """Whether this is a backend's library, and is not installed."""
    if package not in _BACKEND_OF_PACKAGE or sys.modules.get(package):
        return False
    return package in sys.modules or importlib.util.find_spec(package) is None


def package_for(saved_type: str) -> str | None:
    return _PACKAGE_OF_TYPE.get(saved_type)


def leaf(saved_type: str, what: str, otherwise: str = "") -> Leaf:
    """The family that makes arrays of a saved type. `what` and `otherwise` are for the error."""
    found = named(saved_type)
    if not isinstance(found, Leaf):
        raise not_installed(what, package_for(saved_type), otherwise)
    return found


def with_devices(what: str, otherwise: str = "") -> HasDevices:
    """torch's family, for whatever needs to know about devices."""
    return cast(HasDevices, leaf("tensor", what, otherwise))


def not_installed(what: str, package: str | None, otherwise: str = "") -> UnsupportedError:
    remedy = f"install it, or {otherwise}" if otherwise else "install it"
    return UnsupportedError(f"{what} needs {package}, which is not installed", remedy)
