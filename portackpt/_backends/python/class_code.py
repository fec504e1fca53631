"""What a class's own code says about one of its attributes: who sets it, and from what."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import bytecode
from .bytecode import ANY, COMPUTED, COPIED, NAME, Write
from .methods import Method, Methods, arguments_in, methods_of


def _attributes_in(sources: frozenset[str]) -> set[str]:
    return {each[1:].partition(".")[0] for each in sources if each[0] in (COMPUTED, COPIED)}


class Attribute(NamedTuple):
    """The attribute `name` of `holder`, which is itself held as `outer`, if that is known."""

    holder: Any
    name: str
    outer: Attribute | None = None

    @property
    def _code(self) -> Methods:
        return methods_of(type(self.holder))  # type: ignore[arg-type]

    def beside(self, name: str) -> Attribute:
        return self._replace(name=name)

    def _writes(self, stage: str) -> Iterator[tuple[Method, Write]]:
        """Its class's own, and those that the classes around it make through their attributes."""
        each: Attribute | None = self
        while each:
            code = each._code
            for method, write in code.writes(self.name):
                first, dot, _ = write.place.partition(".")
                is_ours = first in (each.name, ANY) and bool(dot) == (each is not self)
                if is_ours and code.happens(stage, method, write):
                    yield method, write
            each = each.outer

    def _later(self) -> list[Write]:
        return [write for _, write in self._writes("later")]

    def _self_updates(self) -> list[Write]:
        """Also through a method that reads it."""
        code = self._code
        return [
            write
            for write in self._later()
            if COMPUTED + write.place in write.sources
            or self.name
            in code.used_by(code.called_by(_attributes_in(write.sources) - {self.name}))
        ]

    def _counters_among(self, names: set[str]) -> bool:
        return any(not w.is_in_place for name in names for w in self.beside(name)._self_updates())

    def inputs(self) -> set[str]:
        """The attributes from which methods compute it."""
        return {name for write in self._later() for name in _attributes_in(write.sources)}

    @property
    def is_updated(self) -> bool:
        """Whether methods update it from its earlier value, or from such an attribute's."""
        return bool(self._self_updates()) or self._counters_among(self.inputs())

    @property
    def is_switched(self) -> bool:
        """Whether a counter decides when methods set it."""
        conditions = frozenset[str]().union(*(write.conditions for write in self._later()))
        return self._counters_among(_attributes_in(conditions))

    @property
    def is_record(self) -> bool:
        """Whether methods set it when something passes it, as the best loss so far."""
        return any({bytecode.ORDERED, COMPUTED + w.place} <= w.conditions for w in self._later())

    @property
    def is_compared(self) -> bool:
        """Whether methods look at it to decide on a new value."""
        return any(w.sources and COMPUTED + w.place in w.conditions for w in self._later())

    @property
    def is_scheduled(self) -> bool:
        """Whether a method computes it from an attribute and an argument, such as the epoch."""
        return any(
            arguments_in(write.sources) and any(each[0] == COMPUTED for each in write.sources)
            for write in self._later()
        )

    @property
    def is_only_overwritten(self) -> bool:
        """Whether methods set its items, but compute none from its earlier value."""
        return all(bytecode.OVERWRITTEN in write.sources for write in self._self_updates())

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
        if arguments_in(self._origins()):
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
        is_passed = any(arguments_in(write.sources) for write in made)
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
            # A condition decides on a value only if there is another to choose.
            choices = (write.conditions for write in writes if writes[1:])
            sources = frozenset[str]().union(*(write.sources for write in writes), *choices)
            more = _attributes_in(sources) | self._code.used_by({name})
            found |= sources | {COPIED + each for each in more}
            pending += more - seen
            seen |= more
        return found

    def mentions(self, *names: str) -> bool:
        """Whether one of these names goes into its value, such as a config's field."""
        origins = self._origins(("constructors", "later"))
        return any(mark + name in origins for name in names for mark in (NAME, COPIED))

    def follows_from(self, setting: str) -> bool:
        """Whether it is computed from the attribute `setting`, or from the same argument."""
        own, other = self._origins(("constructors", "later")), self.beside(setting)._origins()
        return COPIED + setting in own or bool(arguments_in(own & other))

    def may_follow_from(self, setting: str) -> bool:
        """Also where an argument passes to a base's constructor, which is not followed."""
        ours, theirs = (
            {each.split()[0] for each in attribute._origins() if each.startswith(":__init__")}
            for attribute in (self, self.beside(setting))
        )
        return self.follows_from(setting) or bool(ours - theirs)
