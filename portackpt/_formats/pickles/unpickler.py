"""The standard library's unpickler, made to import nothing, call nothing and hash nothing.

It is the one written in Python. The one in C sets memory aside on a file's word, and cannot be
kept from hashing a key, which can take for ever or overflow the stack.
"""

from __future__ import annotations

import _compat_pickle
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, ClassVar

from ..._core import MAX_RANK
from ..._engine.trust import DEFAULT
from ..blobs import expands_too_far
from ..signatures import JOBLIB

_LONGEST_NAME = 1024
# Where torch defines the classes that `save` and `trusted` know by their public names.
_INNER_MODULE = re.compile(
    r"(?<=^torch\.nn)\.modules\.\w+$|(?<=^torch\.optim)\.\w+$|\.grad_scaler$"
)
_Base: Any = pickle._Unpickler
_Stop: Any = vars(pickle)["_Stop"]
_FRAME_SIZE = 8


class Name:
    """A class or a function."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class Call:
    """A call that was not made, and what the pickle then did to its result."""

    __slots__ = ("args", "is_new", "items", "keywords", "maker", "pairs", "state", "value")

    def __init__(self, maker: Any, args: Any = (), *, is_new: bool = False) -> None:
        if type(args) is not tuple:
            raise ValueError("a call's arguments are not a tuple")
        self.maker, self.args = maker, args
        self.is_new = is_new  # `maker` is a class, whose __init__ would not run
        self.keywords: Any = None
        self.state: Any = None
        self.items: list[Any] = []
        self.pairs: list[Any] = []  # keys and values in turn
        self.value: Any = self  # until it is resolved

    @property
    def name(self) -> str:
        return self.maker.text if type(self.maker) is Name else ""

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs += key, value

    def add(self, item: Any) -> None:
        self.items.append(item)

    append = add

    def extend(self, items: Iterable[Any]) -> None:
        self.items += items


def sizes(values: Any) -> tuple[int, ...]:
    """A shape, strides or offsets from a file."""
    is_short = type(values) in (tuple, list) and len(values) <= MAX_RANK
    if not (is_short and all(type(each) is int and 0 <= each < 2**63 for each in values)):
        raise ValueError("a size or an offset is not valid")
    return tuple(values)


_DICT, _SET, _FROZENSET = map(Name, ("builtins.dict", "builtins.set", "builtins.frozenset"))


class Unpickler(_Base):  # type: ignore[misc]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_Base.dispatch)

    def __init__(
        self, file: IO[bytes], persistent_load: Callable[[Any], Any] | None, turns: Iterator[None]
    ) -> None:
        """Each opcode takes one of `turns`."""
        super().__init__(file)
        self._turns = turns
        self._load_persistent = persistent_load

    def load(self) -> Any:
        """A faster loop: the commonest steps are inline, and frames, a mere hint, are passed by."""
        read = self.read = self._file_read
        self.readline = self._file_readline
        self.metastack, self.stack, self.proto = list[Any](), list[Any](), 0
        self.append = self.stack.append
        dispatch, memo = self.dispatch, self.memo
        try:
            for _ in self._turns:
                if not (code := read(1)):
                    raise EOFError
                if code == pickle.MEMOIZE:
                    memo[len(memo)] = self.stack[-1]
                elif code == pickle.BINGET:
                    self.append(memo[read(1)[0]])
                elif code == pickle.LONG_BINGET:
                    self.append(memo[int.from_bytes(read(4), "little")])
                else:
                    dispatch[code[0]](self)
        except _Stop as stop:
            return stop.value
        raise expands_too_far()

    def load_frame(self) -> None:
        self.read(_FRAME_SIZE)

    def persistent_load(self, saved: Any) -> Any:
        if self._load_persistent is None:
            return Call(Name("pickle.persistent_load"), (saved,))
        return self._load_persistent(saved)

    def find_class(self, module: str, name: str) -> Name:
        if len(module) + len(name) > _LONGEST_NAME:
            raise ValueError("a class's name is too long")
        if module.endswith("joblib.numpy_pickle"):
            raise JOBLIB.refusal()
        if name.startswith("torch."):  # a memory format, found through any module that has torch
            return Name(name)
        if (public := f"{_INNER_MODULE.sub('', module)}.{name}") in DEFAULT.homes:
            return Name(public)
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name  # since Python 2
        return Name(".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed)))

    def get_extension(self, code: int) -> None:
        self.append(Name(f"copyreg.extension_{code}"))

    def _decode_string(self, raw: bytes) -> str | bytes:
        """Python 2 had one type for both."""
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return raw

    def _instantiate(self, cls: Any, args: list[Any]) -> None:
        self.append(Call(cls, tuple(args), is_new=not args))

    def load_put(self) -> None:
        """Larger numbers could all have one hash."""
        [place] = sizes([int(self.readline())])
        self.memo[place] = self.stack[-1]

    def load_reduce(self) -> None:
        self.stack[-2:] = [Call(self.stack[-2], self.stack[-1])]

    def load_newobj(self) -> None:
        self.load_reduce()
        self.stack[-1].is_new = True

    def load_newobj_ex(self) -> None:
        keywords = self.stack.pop()
        self.load_newobj()
        self.stack[-1].keywords = keywords

    def load_build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not Call:
            raise ValueError("the pickle sets the state of something that is not an object")
        self.stack[-1].state = state

    def load_empty_dictionary(self) -> None:
        self.append(Call(_DICT))

    def load_dict(self) -> None:
        pairs = self.pop_mark()
        self.load_empty_dictionary()
        self.stack[-1].pairs = pairs

    def load_empty_set(self) -> None:
        self.append(Call(_SET))

    def load_frozenset(self) -> None:
        members = self.pop_mark()
        self.append(Call(_FROZENSET, (members,)))

    def load_bytearray8(self) -> None:
        self.load_binbytes8()
        self.append(Call(Name("builtins.bytearray"), (self.stack.pop(),)))

    def load_readonly_buffer(self) -> None:
        pass


for _code, _step in Unpickler.dispatch.items():
    Unpickler.dispatch[_code] = getattr(Unpickler, _step.__name__)
