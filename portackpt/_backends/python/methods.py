"""The methods of a class: which call which, when they run, and what they write."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._engine.trust import Trust
from .bytecode import ANY, ARGUMENT, CALL, COMPUTED, Write, names_in, writes_of

_CONSTRUCTORS = frozenset({"__init__", "__post_init__"})
_SETTING_ANY = {"setattr", "__setattr__", "__dict__", "vars"}
# A library's backend adds its own to the methods that load, and to those that only carry values.
LOAD_CODE = {"load_state_dict"}
PLUMBING = {"__setstate__", "__setattr__", "__deepcopy__", "__copy__"}
# These bases set any attribute for their subclasses, and so say nothing about one.
_SILENT = ("torch.nn.modules.module", "torch.optim.optimizer")


class Method(NamedTuple):
    name: str
    code: types.CodeType
    uses: frozenset[str]
    is_setter: bool  # of a property
    scope: dict[str, Any]  # its globals


def _functions(member: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    """A method, and those that its decorators have closed over."""
    if isinstance(member, types.FunctionType) and depth < 8:
        yield member
        for cell in member.__closure__ or ():
            if cell != types.CellType():
                yield from _functions(cell.cell_contents, depth + 1)


class Methods:
    def __init__(self, cls: type) -> None:
        self._methods = [
            Method(name, code, frozenset(names_in(code)), is_setter, scope)
            for base in cls.__mro__
            if base.__module__ not in _SILENT
            for name, member in vars(base).items()
            if name not in PLUMBING
            for each, is_setter in (
                [(member.fget, False), (member.fset, True)]
                if isinstance(member, property)
                else [(member, False)]
            )
            for code, scope in {f.__code__: f.__globals__ for f in _functions(each)}.items()
            if code.co_argcount
        ]
        self.writes = functools.cache(self._writes)

    @functools.cached_property
    def _stages(self) -> dict[str, set[str]]:
        """What only the constructor or the load code calls is no part of its later life."""
        names = {method.name for method in self._methods}
        constructors, load_code = self.called_by(_CONSTRUCTORS), self.called_by(LOAD_CODE & names)
        called = {write.place.removesuffix(CALL) for write in self.writes_in(constructors)}
        # A method that the constructor names, but does not call on itself, is handed on as a hook.
        hooks = {name for name in constructors - called - _CONSTRUCTORS if name[0] == "_"}
        later = self.called_by(names - constructors - load_code | hooks) - _CONSTRUCTORS
        return {
            "constructors": constructors,
            "load_code": load_code - (later - LOAD_CODE),
            "later": later,
        }

    def happens(self, stage: str, method: Method, write: Write) -> bool:
        if write.is_deferred or method.is_setter:  # a setter's writes count where it is used
            return stage == "later" and write.is_deferred
        is_update = COMPUTED + write.place in write.sources and not write.is_in_place
        is_public_update = is_update and method.name[0] != "_"
        return method.name in self._stages[stage] or (stage == "later" and is_public_update)

    def called_by(self, names: frozenset[str] | set[str]) -> set[str]:
        """These methods, and all that they call."""
        found, known = set(names), {method.name for method in self._methods}
        while more := (self.used_by(found) & known) - found - _CONSTRUCTORS:
            found |= more
        return found

    def used_by(self, names: set[str]) -> set[str]:
        return {used for each in self._methods if each.name in names for used in each.uses}

    def classes(self) -> Iterator[type]:
        """Those of the same package that its methods name."""
        for method in self._methods:
            package = str(method.scope.get("__name__")).partition(".")[0]
            for each in map(method.scope.get, method.uses):
                if isinstance(each, type) and str(each.__module__).partition(".")[0] == package:
                    yield each

    def writes_in(self, names: set[str]) -> list[Write]:
        return [write for each in self._methods if each.name in names for write in _of(each)]

    def _writes(self, name: str) -> list[tuple[Method, Write]]:
        """Also where a setter or another method is handed the value.

        Only the methods that mention the name are read, since a model has hundreds.
        """
        found = self._direct_writes(name)
        for method, write in list(found):
            is_handed = method.name not in _CONSTRUCTORS and arguments_in(write.sources)
            way = method.name if method.is_setter else method.name + CALL
            for caller, call in self._direct_writes(way) if is_handed else ():
                own = {COMPUTED + write.place} if COMPUTED + way in call.sources else set()
                sources = write.sources - arguments_in(write.sources) | call.sources | own
                found.append((caller, write._replace(sources=sources, conditions=call.conditions)))
        return found

    def _direct_writes(self, name: str) -> list[tuple[Method, Write]]:
        uses = _SETTING_ANY if name == ANY else {name.rstrip(CALL)}
        return [
            (method, write)
            for method in self._methods
            if method.uses & uses
            for write in _of(method)
            if write.place.rpartition(".")[2] == name
        ]


def arguments_in(sources: Iterable[str]) -> set[str]:
    return {each for each in sources if each[0] == ARGUMENT}


def _of(method: Method) -> tuple[Write, ...]:
    return writes_of(method.code, method.code.co_varnames[0])


methods_of = functools.lru_cache(maxsize=1024)(Methods)


@functools.lru_cache(maxsize=1024)
def _helper_classes(cls: type) -> list[type]:
    """The plain classes that a class's methods may make instances of, and theirs.

    Making and dropping a blank instance of one runs no code.
    """
    found = [cls]
    for outer in found:
        found += [
            each
            for each in dict.fromkeys(methods_of(outer).classes())
            if each not in found
            and not (hasattr(each, "__del__") or has_own_setstate(each))
            and (
                issubclass(each, (enum.Enum, tuple))
                or not any("__new__" in vars(b) for b in each.__mro__[:-1])
            )
        ]
    return found[1:]


def has_own_setstate(cls: type) -> bool:
    """A frozen dataclass with slots is given a pair that only lists its fields, without names."""
    pair = (getattr(cls, name, None) for name in ("__getstate__", "__setstate__"))
    is_generated = all(getattr(each, "__module__", None) == "dataclasses" for each in pair)
    return hasattr(cls, "__setstate__") and not is_generated


def allow_helpers(allowed: Trust, cls: type) -> None:
    """A twin has yet to make some of the objects that the saved one had made."""
    allowed.allow_later(cls, _helper_classes)
