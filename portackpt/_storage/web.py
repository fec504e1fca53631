"""Ranges over HTTP, one request each. An answer's own headers tell which version it is of."""

from __future__ import annotations

import asyncio
import errno
import functools
import random
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fsspec.asyn import sync

from .remote import replaced, version_of

_PAUSES = (0.25, 0.5, 1, 2, 4)  # the longest, in seconds, before each further try
_LONGEST_ASKED_PAUSE = 30
_PASSING = (408, 429, 500, 502, 503, 504)
_EXPIRED = (400, 401, 403, 404, 410)  # what one store or another says to an old signature
_PARTIAL, _PAST_THE_END = 206, 416
_AS_STORED = {"Accept-Encoding": "identity"}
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
        return self._get({"Range": f"bytes={span}", **_AS_STORED})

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


class _Link(NamedTuple):
    """Where the Hub's resolver sends a request for a file."""

    url: str
    headers: dict[str, str]
    version: str | None  # the Hub's name for the content, whichever of its stores has that


class _HubRanges:
    """Through Hugging Face's own client. It seldom asks the resolver, which has a rate limit."""

    def __init__(self, url: str, token: Any) -> None:
        from huggingface_hub.utils import build_hf_headers

        self._url, self._credentials = url, build_hf_headers(token=token)
        self._link, self._renewing = self._resolve(), threading.Lock()
        self._versions: dict[str | None, str | None] = {}  # by a store's ETag

    def _resolve(self) -> _Link:
        """Names no range, so that the signed URL is good for each. A store may refuse the HEAD."""
        from huggingface_hub.utils import hf_raise_for_status

        response = _hub_request("HEAD", self._url, self._credentials | _AS_STORED)
        if not response.history:
            hf_raise_for_status(response)
        chain = [*response.history, response]
        hub, store = (urlsplit(str(each.url))[:2] for each in (chain[0], response))
        headers = {
            name: value
            for name, value in self._credentials.items()
            if store == hub or name.lower() == "user-agent"
        }
        linked = next(filter(None, (each.headers.get("X-Linked-Etag") for each in chain)), None)
        return _Link(str(response.url), headers, linked)

    def _renewed(self, expired: _Link) -> _Link:
        with self._renewing:  # the threads that find it expired share one request
            if self._link is expired:
                self._link = self._resolve()
            return self._link

    def get(self, headers: dict[str, str]) -> _Answer:
        from huggingface_hub.utils import hf_raise_for_status

        link = self._link
        response = _hub_request("GET", link.url, link.headers | headers)
        if response.status_code in _EXPIRED:
            link = self._renewed(link)
            response = _hub_request("GET", link.url, link.headers | headers)
        if response.status_code != _PAST_THE_END:
            hf_raise_for_status(response)
        told = {"Content-Range": response.headers.get("Content-Range", "")}
        told["ETag"] = self._version_of(link, response.headers.get("ETag"))
        return _Answer(response.status_code, told, response.content)

    def _version_of(self, link: _Link, tag: str | None) -> str | None:
        """A mirror may put other bytes at a URL, so the resolver has to vouch for each new ETag."""
        if link.version is None:
            return tag
        if tag and tag in self._versions:
            return self._versions[tag]
        version = self._versions[tag] = self._resolve().version if self._versions else link.version
        return version


def _hub_request(method: Any, url: str, headers: dict[str, str]) -> Any:
    """The client follows redirects, and drops the token where one leaves the host."""
    from huggingface_hub import constants
    from huggingface_hub.utils import http_backoff

    return http_backoff(method, url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)


def on_hub(system: Any, path: str) -> WebFile:
    """Downloads do not count as calls of the Hub's API."""
    return WebFile(_HubRanges(system.url(path), system.token).get, lambda: system.size(path))
