"""Gives a pickle's calls their meaning, level by level, within a budget set by the file's size."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import IO, Any, TypeVar

from ..._errors import LimitError
from ..._file.limits import KeyLimits
from ..._file.notes import Notes
from ..blobs import FREE_PARSED, PARSED_FOR_A_BYTE, UNPACK_IT, Blob, Part
from ..described import Group, Text
from .unpickler import Call, Name, Unpickler

Handler = Callable[["Resolver", Call], Any]
H = TypeVar("H", bound=Handler)

_HANDLERS: dict[str, Handler] = {}
_FREE_STEPS, _STEPS_FOR_A_BYTE, _BYTES_IN_A_STEP = 50_000, 4, 16
_FREE_PICKLED = 1 << 15

# In turn, each may claim a call that has no handler.
OBJECT_RULES: list[Handler] = []
CONSTANTS: dict[str, Any] = {"builtins.Ellipsis": ...}  # the names that are no function or class


class NotKnown(Exception):
    """A call has a name that is known, in a form that is not. It is stored as a call."""


def handles(*names: str) -> Callable[[H], H]:
    def enter(handler: H) -> H:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return enter


class Resolver:
    """A value may still hold calls, so a cycle needs no care and unused ones cost nothing."""

    def __init__(self) -> None:
        self.notes = Notes()
        self._left = _FREE_STEPS
        self._left_to_parse = FREE_PARSED
        self._turns, self._pickled_left = itertools.repeat(None, _FREE_PICKLED), _FREE_PICKLED
        self._depth = 0
        self._key_limits = KeyLimits()

    def add_file(self, size: int) -> None:
        """However it is compressed, its pickles may cost only what a plain one of its size can."""
        self._turns = itertools.repeat(None, operator.length_hint(self._turns) + size)
        self._pickled_left += size

    def allow(self, nbytes: int) -> None:
        self._left += _STEPS_FOR_A_BYTE * nbytes

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise LimitError(
                "the pickle repeats shared parts so often that it would expand to far more than "
                "its size",
                "if you trust it, read it with its own library and pass the result to "
                "portackpt.save",
            )

    def spend_parsing(self, blob: Blob, nbytes: int) -> None:
        """Once for each member of an archive. What is free is shared by all of them."""
        stored = blob.member.compress_size if blob.member else blob.size
        if isinstance(blob.home, Part):
            stored = stored * blob.home.packed_size // blob.home.size
        self._left_to_parse += PARSED_FOR_A_BYTE * stored - nbytes
        if self._left_to_parse < 0:
            raise LimitError(
                f"the {stored:,} bytes of {blob.name or 'its array'} expand to {blob.size:,}",
                UNPACK_IT,
            )

    def read(self, blob: Blob) -> bytes:
        """A member that is to be parsed whole."""
        self.spend_parsing(blob, blob.size)
        return blob.contents()

    def unpickle(self, file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
        start = file.tell()
        found = Unpickler(file, persistent_load, self._turns).load()
        if self._depth:  # a pickle within a pickle, whose bytes have been allowed for already
            self.spend((file.tell() - start) // 2)
        else:
            self.allow(size := min(file.tell() - start, self._pickled_left))
            self._pickled_left -= size
        return found

    def value(self, obj: Any) -> Any:
        if type(obj) is Call:
            if obj.value is obj:
                self._depth += 1
                obj.value = self._resolve(obj)
                self._depth -= 1
            obj = obj.value
        if type(obj) is Name:
            return CONSTANTS.get(obj.text) or Text("callable", obj.text)
        return obj

    def _resolve(self, call: Call) -> Any:
        self.spend(1 + len(call.args))
        known = [_HANDLERS[call.name]] if call.name in _HANDLERS else []
        for handler in known or OBJECT_RULES:
            try:
                return handler(self, call)
            except NotKnown:
                continue
        parts = {
            "function": call.name or call.maker,
            "args": call.args,
            "keywords": call.keywords,
            "state": call.state,
            "items": call.items or None,
            "entries": self.entries(call) or None,
        }
        return Group({"type": "call"}, {k: part for k, part in parts.items() if part is not None})

    def of(self, obj: Any, *types: type) -> Any:
        """The value, which the caller may go through once."""
        value = self.value(obj)
        if not isinstance(value, types):
            raise NotKnown
        if isinstance(value, (str, bytes, bytearray)):
            self.spend(len(value) // _BYTES_IN_A_STEP)
        elif isinstance(value, int):
            self.spend(value.bit_length() // _BYTES_IN_A_STEP)
        elif isinstance(value, (dict, list, tuple, set, frozenset)):
            self.spend(len(value))
        return value

    def raw(self, obj: Any) -> bytes:
        """Python 2's bytes have become text, if they could."""
        value = self.of(obj, str, bytes, bytearray)
        return value.encode() if isinstance(value, str) else bytes(value)

    def keys(self, saved: Iterable[Any]) -> list[Any]:
        """Values that may be hashed."""
        keys = list(map(self._key, saved))
        self._key_limits.check([key for key in keys if type(key) is not str], "")
        return keys

    def _key(self, obj: Any) -> Any:
        self.spend(1)
        key = self.of(obj, object)
        return tuple(map(self._key, key)) if type(key) is tuple else key

    def entries(self, call: Call) -> dict[Any, Any]:
        return dict(zip(self.keys(call.pairs[::2]), call.pairs[1::2], strict=True))

    def attributes(self, state: Any) -> dict[str, Any]:
        """An object's usual state: its dict, or that and its slots."""
        state = self.value(state)
        has_slots = type(state) is tuple and len(state) == 2 and state[1] is not None
        tables = state if has_slots else [state]
        pairs = [pair for t in tables if t is not None for pair in self.of(t, dict).items()]
        found = dict(pairs)
        if len(found) < len(pairs) or not all(type(name) is str for name in found):
            raise NotKnown
        self.spend(sum(map(len, found)) // _BYTES_IN_A_STEP)
        return found
