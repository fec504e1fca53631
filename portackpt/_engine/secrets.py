"""Credentials that an object holds, and that whoever saves the object never meant to hand out."""

from __future__ import annotations

import os
import re
from typing import Any

_NAMES = re.compile(
    r"((^|_)(api|access|secret|private|account|license|master)_?keys?(_id)?|pass(word|wd|phrase)s?"
    r"|_secret|authorization|connection_string"
    r"|(^|_)(hf|hub|auth|access|api|session|bearer|refresh)_?tokens?)$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)([be]os|pad|unk|sep|cls|mask|start|end|stop)_token$")
# Under these names, only its looks tell a secret from `<|image|>`, a word, or a dict's key.
_BY_LOOKS = [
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
    """`holder` has the value under that name."""
    if type(value) in (list, tuple, dict) and 0 < len(value) <= _MOST_OPTIONS:
        texts = list(value.values() if type(value) is dict else value)
        if not all(type(each) is str for each in texts):
            return False
        is_command = type(value) is not dict and any(each.startswith("--") for each in texts)
        value = " ".join(texts) if is_command else ""
        return bool(_KNOWN.search(value)) or any(_is_named_so(name, each) for each in texts)
    if type(value) not in (str, bytes):
        return type(value) is type(os.environ)
    if type(value) is str and len(value) >= _SHORTEST and _KNOWN.search(value):
        return True
    is_data = isinstance(holder, dict) and len(holder) > _MOST_OPTIONS
    return not is_data and _is_named_so(name, value)


def _is_named_so(name: str, value: str | bytes) -> bool:
    name = _WORDS.sub("_", name).lower()
    if not value or _OF_A_TOKENIZER.search(name):
        return False
    return bool(_NAMES.search(name)) or (
        isinstance(value, str)
        and any(ending.search(name) and looks.match(value) for ending, looks in _BY_LOOKS)
    )


def has_secret(texts: list[Any]) -> bool:
    """For a list that would be stored as one dataset."""
    return bool(_KNOWN.search("\n".join(map(str, texts))))
