"""Keeps a URL's password and signature, and the secrets among its options, out of messages."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Iterator, Mapping

_USER = re.compile(r"(?<=://)[^/\s]*@")  # up to the last @, since a password may hold one
_PASSWORD = re.compile(r"(?:^/?|://)[^/:@]*:(?!//|:)([^/]+)@")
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
    elif is_secret and isinstance(value, (str, bytes)):
        yield from _WORD.findall(value if isinstance(value, str) else repr(value)[2:-1])


def secrets_of(location: str, options: object) -> list[str]:
    """A back end that expects no password in a URL quotes it as a part of a bucket's name."""
    return [*_PASSWORD.findall(location), *_secrets_in(options)]


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def shows_secrets(error: BaseException, secrets: Iterable[str]) -> bool:
    """Whether a traceback would, through the error itself or one that led to it."""
    text = "".join(traceback.format_exception(error, limit=0))
    return without_secrets(text, secrets) != text
