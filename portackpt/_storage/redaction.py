"""Keeps a URL's password and signature, and the secrets among its options, out of messages."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Mapping

_USER = re.compile(r"(?<=://)[^/@\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")
_SECRET_NAME = re.compile(r"(?i)key|secret|token|pass|auth|credential|connection|cookie|header")
# A message may quote a piece of a header or of a connection string, or escape its line end.
_WORD = re.compile(r"[^\s;=]{6,}")


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secrets_in(each, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _secrets_in(each, is_secret)
    elif is_secret and isinstance(value, str):
        yield from _WORD.findall(value)


def without_secrets(text: str, options: object = None) -> str:
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    for secret in sorted(_secrets_in(options), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def shows_secrets(error: BaseException, options: object) -> bool:
    """Whether a traceback would, through the error itself or one that led to it."""
    text = "".join(traceback.format_exception(error, limit=0))
    return without_secrets(text, options) != text
