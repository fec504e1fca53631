"""Credentials that an object holds, and that whoever saves the object never meant to hand out."""

from __future__ import annotations

import os
import re
from typing import Any

_NAMES = re.compile(
    r"((^|_)(api|access|secret|private|account|license|master)_?keys?(_id)?|pass(word|wd|phrase)"
    r"|secrets?|credentials?|authorization|cookie|connection_string"
    r"|(^|_)(hf|hub|auth|access|api|session|bearer|refresh)_?token)$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)([be]os|pad|unk|sep|cls|mask|start|end|stop)_token$")
# Under other names, the value's looks tell it from `<|image|>` and from a dict's key.
_BY_ENDING = {
    "token": re.compile(r"^[A-Za-z0-9][\w.:/+=~-]{7,}$", re.ASCII),
    "_key": re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16}"),
}
_KNOWN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|sk-[\w-]{32}|gh[opsu]_[A-Za-z0-9]{30}|github_pat_\w{30}"
    r"|A[KS]IA[0-9A-Z]{16}|xox[abp]-[\w-]{20})|PRIVATE KEY-----|://[^/\s:@]*:[^/\s@]+@"
)
_SHORTEST = 12  # of what `_KNOWN` finds


def is_secret(name: str, value: Any) -> bool:
    if type(value) is not str:
        return type(value) is type(os.environ)
    name = name.lower().replace("-", "_")
    return not _OF_A_TOKENIZER.search(name) and bool(
        (value and _NAMES.search(name))
        or (len(value) >= _SHORTEST and _KNOWN.search(value))
        or any(name.endswith(end) and looks.search(value) for end, looks in _BY_ENDING.items())
    )


def has_secret(texts: list[Any]) -> bool:
    """For a list that would be stored as one dataset, such as a command's arguments."""
    return bool(_KNOWN.search(" ".join(map(str, texts))))
