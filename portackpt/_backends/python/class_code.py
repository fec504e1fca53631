"""What a class's own code says about one of its attributes: who sets it, and from what."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._engine.trust import Trust
from .bytecode import ANY, ARGUMENT, COMPUTED, COPIED, NAME, Write, names_in, writes_of

_CONSTRUCTORS = frozenset({"__init__", "__post_init__"})
# A library's backend adds its own methods to these two.
LOAD_CODE = {"load_state_dict"}
PLUMBING = {
    "__setstate__",
    "__setattr__",
    "__deepcopy__",
    "__copy__",
}  # they only carry values over
# These bases set any attribute for their subclasses, and so say nothing about one.
_SILENT = ("torch.nn.modules.module", "torch.optim.optimizer")


class _Method(NamedTuple):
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


class _Class:
    def __init__(self, cls: type) -> None:
        self._methods = [
            _Method(name, code, frozenset(names_in(code)), is_setter, scope)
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
        names = {method.name for method in self._methods}
        self.constructors = self.called_by(_CONSTRUCTORS)
        self.load_code = self.called_by(LOAD_CODE & names)
        # What only the constructor or the load code calls is no part of the object's later life.
        self.later = self.called_by(names - self.constructors - self.load_code) - _CONSTRUCTORS
        self.load_code -= self.later - LOAD_CODE
        self.writes = functools.cache(self._writes)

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

    def _writes(self, name: str) -> list[tuple[_Method, Write]]:
        """Only the methods that mention the name are read, since a model has hundreds."""
        uses = {"setattr", "__setattr__", "__dict__", "vars"} if name == ANY else {name}
        return [
            (method, write)
            for method in self._methods
            if method.uses & uses
            for write in _of(method)
            if write.place.rpartition(".")[2] == name
        ]


def _of(method: _Method) -> tuple[Write, ...]:
    return writes_of(method.code, method.code.co_varnames[0])


_class = functools.lru_cache(maxsize=1024)(_Class)


@functools.lru_cache(maxsize=1024)
def _helper_classes(cls: type) -> list[type]:
    """The plain classes that a class's methods may make instances of, and theirs.

    Making and dropping a blank instance of one runs no code.
    """
    found = [cls]
    for outer in found:
        found += [
            each
            for each in dict.fromkeys(_class(outer).classes())
            if each not in found
            and not (hasattr(each, "__del__") or hasattr(each, "__setstate__"))
            and (
                issubclass(each, enum.Enum)
                or not any("__new__" in vars(b) for b in each.__mro__[:-1])
            )
        ]
    return found[1:]


def admit_helpers(allowed: Trust, obj: Any) -> None:
    """A twin has yet to make some of the objects that the saved one had made."""
    allowed.admit_later(type(obj), _helper_classes)


def _attributes_in(sources: frozenset[str]) -> set[str]:
    return {each[1:].partition(".")[0] for each in sources if each[0] in (COMPUTED, COPIED)}


class Attribute(NamedTuple):
    """The attribute `name` of `holder`, which is itself held as `outer`, if that is known."""

    holder: Any
    name: str
    outer: Attribute | None = None

    @property
    def _code(self) -> _Class:
        return _class(type(self.holder))  # type: ignore[arg-type]

    def beside(self, name: str) -> Attribute:
        return self._replace(name=name)

    def _writes(self, stage: str) -> Iterator[tuple[_Method, Write]]:
        """Its class's own, and those that the classes around it make through their attributes."""
        each: Attribute | None = self
        while each:
            code = each._code
            for method, write in code.writes(self.name):
                first, dot, _ = write.place.partition(".")
                is_ours = first == each.name and bool(dot) == (each is not self)
                if is_ours and method.name in getattr(code, stage):
                    yield method, write
            each = each.outer

    def _is_computed_from_itself(self) -> list[Write]:
        return [w for _, w in self._writes("later") if COMPUTED + w.place in w.sources]

    @property
    def is_updated(self) -> bool:
        """Whether methods update it from its earlier value, or from such an attribute's."""
        sources = {name for _, w in self._writes("later") for name in _attributes_in(w.sources)}
        return bool(self._is_computed_from_itself()) or any(
            not write.is_in_place
            for name in sources
            for write in self.beside(name)._is_computed_from_itself()
        )

    @property
    def is_compared(self) -> bool:
        """Whether methods look at it to decide on a new value, as for the best loss so far."""
        return any(
            w.sources and COMPUTED + w.place in w.conditions for _, w in self._writes("later")
        )

    @property
    def writers(self) -> set[str]:
        """The methods that assign or change it once the object is built."""
        return {method.name for method, _ in self._writes("later")}

    @property
    def is_assigned(self) -> bool:
        """Whether methods put another object in its place, or in that of the helper it is in."""
        outer = None if hasattr(type(self.holder), "state_dict") else self.outer
        is_own = any(not write.is_in_place for _, write in self._writes("later"))
        return is_own or bool(outer and outer.is_assigned)

    @property
    def is_late(self) -> bool:
        """Whether methods create it, and the constructor does not."""
        return self.is_assigned and not any(self._writes("constructors"))

    @property
    def is_loaded(self) -> bool:
        """Whether the class's load code sees to it."""
        return any(self._writes("load_code")) or any(self.beside(ANY)._writes("load_code"))

    @property
    def is_setting(self) -> bool:
        """Whether the constructor takes it from its arguments."""
        if any(each[0] == ARGUMENT for each in self._origins()) or any(
            method.is_setter for method, _ in self._writes("later")
        ):
            return True
        if any(self._writes("constructors")) or self.writers:
            return False
        return isinstance(self.holder, types.SimpleNamespace) or any(
            self.beside(ANY)._writes("constructors")
        )

    @property
    def is_kept(self) -> bool:
        """Whether it is one object for its holder's whole life, and the holder's to change."""
        made = [write for _, write in self._writes("constructors") if not write.is_in_place]
        is_passed = any(each[0] == ARGUMENT for write in made for each in write.sources)
        return bool(made) and not self.is_assigned and (not is_passed or bool(self.writers))

    def is_made_with(self, *names: str) -> bool:
        """Whether the constructor uses one of these names to make it, or sets one on it."""
        below = (Attribute(None, name, self)._writes("constructors") for name in names)
        return any(map(any, below)) or any(
            NAME + name in write.sources
            for _, write in self._writes("constructors")
            for name in names
        )

    def companions(self) -> set[str]:
        """The other attributes that its writers, and what those call, write too."""
        writes = self._code.writes_in(self._code.called_by(self.writers))
        return {write.place for write in writes} - {self.name}

    def _origins(self, stages: tuple[str, ...] = ("constructors",)) -> set[str]:
        """Its sources, and those of the attributes and methods among them."""
        found, pending, seen = set[str](), [self.name], {self.name}
        while pending:
            name = pending.pop()
            writes = [write for stage in stages for _, write in self.beside(name)._writes(stage)]
            sources = frozenset[str]().union(*(w.sources | w.conditions for w in writes))
            more = _attributes_in(sources) | self._code.used_by({name})
            found |= sources | {COPIED + each for each in more}
            pending += more - seen
            seen |= more
        return found

    def may_follow_from(self, setting: str) -> bool:
        """Whether it is computed from the attribute `setting`, or from the same argument."""
        own, other = self._origins(("constructors", "later")), self.beside(setting)._origins()
        ours, theirs = ({each for each in found if each[0] == ARGUMENT} for found in (own, other))
        # Which argument of one function becomes which of another is not followed.
        functions = {each.split()[0] for each in theirs}
        in_constructor = (each for each in self._origins() if each[0] == ARGUMENT)
        return (
            COPIED + setting in own
            or bool(ours & theirs)
            or any(each.split()[0] not in functions for each in in_constructor)
        )
