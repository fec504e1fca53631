"""The errors for what cannot be rebuilt."""

from __future__ import annotations

from .._errors import Error, UnsupportedError
from .._file import paths
from .._file.node import Node, malformed
from . import registry
from .kind import Unstorable

# What says nothing about the node that was being decoded, or has named it already.
PASSED_ON = (Error, OSError, RecursionError, MemoryError, Warning)
WITHOUT_LIBRARY = 'read the values with load(f, arrays="numpy", rebuild=False)'
AS_TENSOR = 'load it with arrays="torch"'
_AS_DATA = "pass rebuild=False to `load` without `trusted`"  # a trusted class is rebuilt even so


def _shown(path: str) -> str:
    return paths.shown(paths.logical(path))


def _any_of(path: str, *remedies: str) -> str:
    """The `remedies`, and then leaving `path` out, unless nothing would be left."""
    found = list(filter(None, remedies))
    if paths.logical(path) or not found:
        found.append("leave it out with `select`")
    return ", or ".join(filter(None, (", ".join(found[:-1]), found[-1])))


def cannot_load(path: str, why: str, remedy: str = "") -> Error:
    return UnsupportedError(f"cannot load {_shown(path)}: {why}", _any_of(path, remedy))


def cannot_rebuild(path: str, why: str, remedy: str = "", *, has_class: bool = True) -> Error:
    remedy = remedy or "build the objects yourself and fill them with `restore`"
    return UnsupportedError(
        f"cannot rebuild {_shown(path)}: {why}",
        _any_of(path, remedy, _AS_DATA if has_class else ""),
    )


def failed(node: Node, path: str, error: Exception) -> Error:
    """A class may have changed since the save. For a built-in type, the file is at fault."""
    if isinstance(error, Unstorable):
        return cannot_rebuild(
            path, f"it is {error}", error.at_load, has_class="class" in node.attrs
        )
    # An argument may be a value of the file's, which could take for ever to print.
    said = ", ".join(repr(each)[:300] for each in error.args if isinstance(each, str))
    problem = f"{type(error).__name__}({said})"
    if "class" in node.attrs:
        return cannot_rebuild(path, problem)
    return malformed(paths.logical(path), f"it is not a valid {node.type}: {problem}")


def unknown_type(kind: str, path: str) -> Error:
    if package := registry.package_for(kind):
        return registry.not_installed(f"the {kind} at {_shown(path)}", package, WITHOUT_LIBRARY)
    return UnsupportedError(
        f"{_shown(path)} has the unknown type {kind!r}",
        "upgrade portackpt, or leave it out with `select`",
    )


def other_kind(name: str, saved_as: str, path: str) -> Error:
    remedy = _AS_DATA
    if saved_as == "registered":
        remedy = "call portackpt.register for that class first"
    return UnsupportedError(
        f"{_shown(path)} was saved as the type {saved_as!r}, but its class {name} is not of that "
        "type in this process",
        remedy,
    )
