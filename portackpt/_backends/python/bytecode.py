"""What one method writes to the attributes of `self`, and from what. Nothing is run.

It reads bytecode, since a class from a prompt or from `python -c` has no source. One pass in order
follows values over the stack and through local variables. An instruction that is not named here is
known by its effect on the stack alone, so a new version of Python needs no table.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

# A source is a word that starts with one of these.
COMPUTED = "."  # an attribute whose value went into a computation
COPIED = "="  # an attribute that was taken as it is, converted or measured
ARGUMENT = ":"  # then the function and the argument's name
NAME = "@"  # a global, an attribute of anything, or a keyword
ORDERED = "@<"  # and this one says that an order was tested
OVERWRITTEN = "@[]="  # and this one, that an item was set without regard to its earlier value

ANY = "*"  # as a place: an attribute whose name is computed, or each submodule
CALL = "()"  # at the end of a place: the sources are the arguments of a call of that method

_GROWS = re.compile(
    r"(append|extend|pop)(left)?|insert|popitem|remove|add|discard|update|setdefault|subtract|rotate"
    r"|[a-z]\w*_"
)
_OVERWRITES = re.compile(r"clear|fill|(copy|zero|fill|normal|uniform)_")
_KEEPS_VALUES = re.compile(
    r"to|type(_as)?|astype|float|half|double|bfloat16|cpu|cuda|detach_?|contiguous|share_memory_"
    r"|device|dtype|shape|size|ndim|requires_grad_|view|reshape|clone"
)
_ITERATES = re.compile(r"(.*\.)?((named_)?(modules|children)|values|items)")
_SETS = frozenset({"@setattr", "@__setattr__", "@register_buffer"})
_LOCALS = re.compile(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_DROPS = ("POP_", "STORE_", "DELETE_", "END_", "RETURN", "JUMP", "RAISE", "RERAISE")
_LEAVES = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_", "RAISE_", "RERAISE")


class Write(NamedTuple):
    place: str  # `a.b` for `self.a.b`, and also for `self.a[0].b`
    sources: frozenset[str]
    conditions: frozenset[str]  # the sources of what decides whether it happens
    is_in_place: bool = False
    is_deferred: bool = False  # it is in a function that the method defines, such as a hook


class _Value(NamedTuple):
    sources: frozenset[str] = frozenset()
    place: str | None = None  # "" is `self`
    text: str | None = None  # of a constant
    offset: int = 0  # of the instruction that loaded a constant, which tells two of them apart

    def read(self, how: str) -> frozenset[str]:
        return self.sources | {how + self.place} if self.place else self.sources


def _either(one: _Value, other: _Value, condition: frozenset[str] = frozenset()) -> _Value:
    return one if one == other else _Value(one.read(COPIED) | other.read(COPIED) | condition)


def _below(place: str, name: str) -> str:
    return place if name == "data" and place else f"{place}.{name}".lstrip(".")


def names_in(constant: object) -> Iterator[str]:
    """Those that code uses, with the keywords of its calls and the code nested in it."""
    if isinstance(constant, CodeType):
        yield from constant.co_names
        constant = constant.co_consts
    if isinstance(constant, tuple):
        for each in constant:
            yield from [each] if isinstance(each, str) else names_in(each)


@functools.lru_cache(maxsize=4096)
def writes_of(code: CodeType, own: str) -> tuple[Write, ...]:
    """`own` is what the code calls the object."""
    found = _Reader(code, own).run()
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and own in inner.co_freevars:
            is_function = not inner.co_name.endswith("comp>")
            found += (write._replace(is_deferred=is_function) for write in writes_of(inner, own))
    return tuple(found)


class _Reader:
    def __init__(self, code: CodeType, own: str) -> None:
        self._code, self._own = code, own
        arguments = inspect.getargs(code)
        self._locals = {
            name: _Value(frozenset({f"{ARGUMENT}{code.co_name}{id(code)} {name}"}))
            for name in filter(None, (*arguments.args, arguments.varargs, arguments.varkw))
        }
        self._locals[own] = _Value(place="")
        self._stack: list[_Value] = []
        self._conditions: list[tuple[int, frozenset[str]]] = []  # each holds up to an offset
        self._offset = 0
        self._writes: list[Write] = []

    def run(self) -> list[Write]:
        ahead: dict[int, list[_Value]] = {}  # the stacks at the targets of jumps
        is_reached = True
        for op in dis.get_instructions(self._code):
            self._offset = op.offset
            if (joined := ahead.pop(op.offset, None)) is not None:
                self._stack = self._join(joined) if is_reached else joined
            if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs:
                if "_IF_" in op.opname and self._stack:
                    self._conditions.append((op.argval, self._stack[-1].read(COMPUTED)))
                # Going back ends a loop's body, so what that has gathered is there after the loop.
                target = op.argval if op.argval > op.offset else min(ahead, default=0)
                depth = len(self._stack) + dis.stack_effect(op.opcode, op.arg, jump=True)
                stack = [*self._stack, _Value()][:depth]
                ahead[target] = self._join(ahead[target]) if target in ahead else stack
            self._step(op)
            is_reached = not op.opname.startswith(_LEAVES)
        return self._writes

    def _join(self, other: list[_Value]) -> list[_Value]:
        condition = self._conditions[-1][1] if self._conditions else frozenset()
        both = [_either(*pair, condition) for pair in zip(self._stack, other, strict=False)]
        return both + other[len(both) :]

    def _pop(self, count: int) -> list[_Value]:
        """What the stack lacks, as in the handler of an exception, is unknown."""
        popped = [self._stack.pop() if self._stack else _Value() for _ in range(count)]
        return popped[::-1]

    def _write(self, place: str, sources: frozenset[str], *, is_in_place: bool = False) -> None:
        active = (each for end, each in self._conditions if end > self._offset)
        place = ANY if place == "__dict__" else place
        self._writes.append(Write(place, sources, frozenset().union(*active), is_in_place))

    def _step(self, op: dis.Instruction) -> None:
        name, count = op.opname, op.arg or 0
        effect = dis.stack_effect(op.opcode, op.arg, jump=False)
        if actions := _LOCALS.findall(name):
            variables = op.argval if isinstance(op.argval, tuple) else [op.argval]
            for action, variable in zip(actions, variables, strict=False):
                self._use_local(action, variable)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._stack += [self._attribute(self._pop(1)[0], op.argval)] * (1 + effect)
        elif name == "STORE_ATTR":
            value, owner = self._pop(2)
            if owner.place is not None:
                place = _below(owner.place, op.argval)
                self._write(place, value.read(COPIED), is_in_place=place == owner.place)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            value, owner, *_ = self._pop(-effect)
            if owner.place:
                how = set() if COMPUTED + owner.place in value.sources else {OVERWRITTEN}
                self._write(owner.place, owner.read(COMPUTED) | how, is_in_place=True)
        elif name == "COMPARE_OP":
            order = {ORDERED} if op.argval[0] in "<>" else set()
            self._stack.append(_Value(self._computed(self._pop(2)).sources | order))
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, op.argrepr) == ("BINARY_OP", "[]"):
            owner, *keys = self._pop(1 - effect)
            self._stack.append(_Value(self._computed(keys).sources | owner.sources, owner.place))
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            top = self._pop(count or effect)
            self._stack += top + top[:effect]
        elif name == "SWAP":
            first, *middle, last = self._pop(count)
            self._stack += [last, *middle, first]
        elif name in _ROTATIONS:
            *rest, last = self._pop(_ROTATIONS[name])
            self._stack += [last, *rest]
        elif name in ("LIST_APPEND", "SET_ADD", "MAP_ADD"):
            added, (collection, *above) = self._pop(-effect), self._pop(count)
            self._stack += [self._computed([collection, *added]), *above]
        elif name == "KW_NAMES":
            keywords = self._constant(self._code.co_consts[count])
            self._stack.append(_either(self._pop(1)[0], keywords))
        elif name.startswith(("CALL_METHOD", "CALL_FUNCTION", "CALL_KW")) or name == "CALL":
            # 3.11 counts the arguments under PRECALL.
            self._stack.append(self._call(self._pop(count + 2 if name == "CALL" else 1 - effect)))
        elif name.startswith(("UNPACK_", "FOR_ITER")):
            self._stack += self._pop(1) * (1 + effect)
        elif effect > 0:
            constant = (op.argval,) if name == "LOAD_GLOBAL" else op.argval
            self._stack += [self._constant(constant)] * effect
        elif name.startswith(_DROPS):
            self._pop(-effect)
        elif name != "PRECALL" and (effect or name.startswith(("UNARY_", "CALL", "BUILD_"))):
            self._stack.append(self._computed(self._pop(1 - effect)))

    def _use_local(self, action: str, variable: str) -> None:
        known = self._locals.get(variable, _Value())
        if action == "LOAD":
            self._stack.append(known)
        elif (value := self._pop(1)[0]) and variable != self._own:
            self._locals[variable] = _Value(value.sources | known.read(COPIED), value.place)

    def _constant(self, constant: object) -> _Value:
        text = constant if isinstance(constant, str) else None
        return _Value(
            frozenset(NAME + name for name in names_in(constant)), None, text, self._offset
        )

    def _attribute(self, owner: _Value, name: str) -> _Value:
        sources = owner.sources | {NAME + name}
        if not owner.place:
            return _Value(sources, None if owner.place is None else name)
        if name == "requires_grad_":
            self._write(_below(owner.place, "requires_grad"), sources)
        if _KEEPS_VALUES.fullmatch(name):
            return _Value(sources | owner.read(COPIED))
        if _OVERWRITES.fullmatch(name):
            self._write(owner.place, sources, is_in_place=True)
        elif _GROWS.fullmatch(name):
            how = {OVERWRITTEN} if name in ("update", "setdefault", "pop") else set()
            self._write(owner.place, owner.read(COMPUTED) | how, is_in_place=True)
        return _Value(sources | owner.read(COMPUTED), _below(owner.place, name))

    def _computed(self, operands: list[_Value]) -> _Value:
        return _Value(frozenset[str]().union(*(each.read(COMPUTED) for each in operands)))

    def _call(self, operands: list[_Value]) -> _Value:
        sources, method = self._computed(operands).sources, operands[0].place or ""
        if found := _ITERATES.fullmatch(method):
            return _Value(sources, (found[1] or ANY).rstrip("."))
        if not any(each.place in ("", "__setattr__", "register_buffer") for each in operands):
            if method and "." not in method:
                self._write(method + CALL, sources - {COMPUTED + method})
            return _Value(sources)
        called = frozenset[str]().union(*(each.sources for each in operands[:2]))
        name = next((each.text for each in operands if each.text), ANY)
        if called & _SETS:
            self._write(name, sources)
        if "@vars" in called:
            return _Value(place="__dict__")
        return _Value(sources, name if called & {"@getattr", "@hasattr"} else None)
