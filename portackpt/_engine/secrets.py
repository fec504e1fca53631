"""Credentials that an object holds, and that whoever saves the object never meant to hand out."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

TYPES = frozenset({str, bytes, list, tuple, dict, type(os.environ)})

_NAMES = re.compile(
    r"((^|_)(api|access|secret|private|account|license|master)_?keys?(_id)?|pass(word|wd|phrase)s?"
    r"|_secret|authorization|connection_string"
    r"|(^|_)(hf|hub|auth|access|api|session|bearer|refresh)_?tokens?)$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)([be]os|pad|unk|sep|cls|mask|start|end|stop)_token$")
# Under all but the first, only its looks tell a secret from `<|image|>`, a word, or a dict's key.
_BY_NAME = [
    (_NAMES, re.compile(r".", re.DOTALL)),
    (
        re.compile(r"token$"),
        re.compile(r"(?=\D*\d.{0,999}$|.{16})[A-Za-z0-9][\w.:/+=~-]{7,}$", re.A),
    ),
    (re.compile(r"(secret|credential)s?$"), re.compile(r"\S{8}")),
    (re.compile(r"(?<!cache)_key$"), re.compile(r"[\w-]{0,16}(?=[A-Za-z]{0,15}\d)[A-Za-z0-9]{16}")),
]
_KNOWN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|sk-[\w-]{0,60}[A-Za-z0-9]{20}|gh[opsu]_[A-Za-z0-9]{30}|github_pat_\w{30}"
    r"|A[KS]IA[0-9A-Z]{16}|xox[abp]-[\w-]{20})|PRIVATE KEY-----|://[^/\s:@]{0,99}:[^/\s@]{1,999}@"
    r"|(--|[?&])((hf|hub|auth|access|api)[_-]?)?(token|api[_-]?key|password)[= ]\S"
)
_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|[-.]")
_SHORTEST = 12  # of what `_KNOWN` finds
_MOST_OPTIONS = 500  # a larger container is data, such as a vocabulary


def is_secret(name: str, value: Any, holder: Any) -> bool:
    """`value` is of one of the `TYPES`, and `holder` has it under that name."""
    if isinstance(value, (str, bytes)):
        if isinstance(value, str) and len(value) >= _SHORTEST and _KNOWN.search(value):
            return True
        is_data = isinstance(holder, dict) and len(holder) > _MOST_OPTIONS
        return not is_data and _is_named_so(name, value)
    if not isinstance(value, (list, tuple, dict)):
        return True  # the environment
    texts = value.values() if isinstance(value, dict) else value
    if len(value) > _MOST_OPTIONS or type(next(iter(texts), None)) is not str:
        return False
    if not all(type(each) is str for each in texts):
        return False
    is_command = not isinstance(value, dict) and any(each.startswith("--") for each in texts)
    if is_command and _KNOWN.search(" ".join(texts)):
        return True
    return _looks_under(name) is not None and any(_is_named_so(name, each) for each in texts)


@functools.lru_cache(maxsize=4096)
def _looks_under(name: str) -> re.Pattern[str] | None:
    """What a secret of this name looks like, if there can be one."""
    name = _WORDS.sub("_", name).lower()
    found = (looks for ending, looks in _BY_NAME if ending.search(name))
    return None if _OF_A_TOKENIZER.search(name) else next(found, None)


def _is_named_so(name: str, value: str | bytes) -> bool:
    looks = _looks_under(name)
    return bool(looks and looks.match(value if isinstance(value, str) else value[:999].hex()))


def has_any(name: str, values: list[Any]) -> bool:
    """Like `is_secret`, for many values of one type."""
    if type(values[0]) is str and not _looks_under(name):
        return has_secret(list(set(values)))
    if type(values[0]) is dict:  # most do not start with a text
        values = [each for each in values if type(next(iter(each.values()), None)) is str]
    return any(is_secret(name, each, None) for each in values)


def has_secret(texts: list[Any]) -> bool:
    """For a list that would be stored as one dataset."""
    return bool(_KNOWN.search("\n".join(map(str, texts))))
