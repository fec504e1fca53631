"""Ranges over HTTP, one request each. An answer's own headers tell which version it is of."""

from __future__ import annotations

import asyncio
import errno
import functools
import random
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fsspec.asyn import sync

from .remote import replaced, version_of

_PAUSES = (0.25, 0.5, 1, 2, 4)  # the longest, in seconds, before each further try
_LONGEST_ASKED_PAUSE = 30
_PASSING = (408, 429, 500, 502, 503, 504)
_PARTIAL, _PAST_THE_END = 206, 416
_SPAN = re.compile(r"bytes[ =]*([0-9]{1,20})-([0-9]{1,20})/([0-9]+|\*)", re.IGNORECASE)


def require_same(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Of two `info`s. A strong ETag names the bytes, whenever each mirror got its copy of them."""
    tag = old.get("ETag")
    if tag and tag == new.get("ETag") and not tag.startswith("W/"):
        old = {**old, "Last-Modified": None}
    fields = zip(version_of(old), version_of(new), strict=True)
    if any(None not in pair and pair[0] != pair[1] for pair in fields):
        raise replaced()


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes

    @property
    def info(self) -> dict[str, Any]:
        """As fsspec's. The size is None if a part comes without that of the whole."""
        total = self.headers.get("Content-Range", "").rpartition("/")[2]
        size = {_PARTIAL: None, _PAST_THE_END: 0}.get(self.status, len(self.data))
        versions = {name: self.headers.get(name) for name in ("ETag", "Last-Modified")}
        return {"type": "file", "size": int(total) if total.isdecimal() else size, **versions}

    def require_start(self, start: int) -> None:
        """A file without checksums would take any bytes of the right length for its weights."""
        told = self.headers.get("Content-Range")
        if not told or len(self.data) == self.info["size"]:  # the whole file serves as well
            return
        span = _SPAN.fullmatch(told)
        if not span or (int(span[1]), int(span[2]) + 1) != (start, start + len(self.data)):
            raise OSError(
                errno.EIO,
                f"asked for the bytes from {start} on, but the server sent {len(self.data)} bytes "
                f"as {told[:80]!r}; download the file whole, and read that copy",
            )


_Get = Callable[[dict[str, str]], _Answer]  # takes the request's headers


class WebFile:
    watch = False  # each answer tells by itself whether the file has been replaced

    def __init__(self, get: _Get, ask_size: Callable[[], int | None]) -> None:
        """Asks for the first byte, since a URL that is signed for GET refuses HEAD."""
        self._get = get
        first = self._ask("0-0")
        size = ask_size() if first.info["size"] is None else first.info["size"]
        if size is None:
            first = get({})
            size = len(first.data)
        self.info = {**first.info, "size": size}
        self._whole = None if first.status == _PARTIAL else first.data

    def _ask(self, span: str) -> _Answer:
        return self._get({"Range": f"bytes={span}", "Accept-Encoding": "identity"})

    def fetch(self, start: int, end: int) -> bytes:
        if self._whole is not None:  # the server ignores ranges
            return self._whole[start:end]
        answer = self._ask(f"{start}-{end - 1}")
        if answer.status == _PAST_THE_END:
            raise replaced()
        require_same(self.info, answer.info)
        answer.require_start(start)
        return answer.data


def on_server(system: Any, url: str, file: Any = None) -> WebFile:
    """Through the session of fsspec's HTTPFileSystem, which retries nothing and hides headers."""
    options = (system if file is None else file).kwargs

    async def get(headers: dict[str, str]) -> _Answer:
        session = await system.set_session()
        request = {**options, "headers": {**options.get("headers", {}), **headers}}
        async with session.get(system.encode_url(url), **request) as response:
            if response.status == 404:
                raise FileNotFoundError(url)
            if response.status != _PAST_THE_END:
                response.raise_for_status()
            return _Answer(response.status, response.headers, await response.read())

    return WebFile(
        functools.partial(sync, system.loop, _retrying, get),
        lambda: system.size(url) if file is None else file.size,
    )


async def _retrying(get: Any, headers: dict[str, str]) -> Any:
    import aiohttp

    for pause in _PAUSES:
        asked = ""
        try:
            return await get(headers)
        except aiohttp.ClientSSLError:
            raise
        except aiohttp.ClientResponseError as error:
            if error.status not in _PASSING:
                raise
            asked = error.headers.get("Retry-After", "") if error.headers else ""
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError):
            pass
        least = min(int(asked), _LONGEST_ASKED_PAUSE) if asked.isdecimal() else 0
        # Not with the global generator, whose stream a checkpoint restores.
        await asyncio.sleep(least + pause * random.SystemRandom().uniform(0.5, 1))
    return await get(headers)


def on_hub(system: Any, path: str) -> WebFile:
    """With Hugging Face's own client and retries. Downloads do not count as calls of its API."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    url, credentials = system.url(path), build_hf_headers(token=system.token)

    def get(headers: dict[str, str]) -> _Answer:
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = http_backoff("GET", url, headers=credentials | headers, timeout=timeout)
        if response.status_code != _PAST_THE_END:
            hf_raise_for_status(response)
        # The Hub names a large file's content as it redirects to one of several stores.
        linked = [*response.history, response][0].headers.get("X-Linked-Etag")
        told = {"Content-Range": response.headers.get("Content-Range", "")}
        told["ETag"] = linked or response.headers.get("ETag")
        return _Answer(response.status_code, told, response.content)

    return WebFile(get, lambda: system.size(path))
