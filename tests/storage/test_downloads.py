import asyncio
import email.utils
import errno
import io
import multiprocessing
import random
import threading
import time
import traceback
import zipfile
import zlib

import fsspec
import pytest
import safetensors.torch
import torch
from support.trees import assert_same
from support.web import Handler, serving

import portackpt

pytestmark = pytest.mark.unjudged

TREE = {"weight": torch.arange(100_000.0), "bias": torch.ones(100_000)}
OTHER = {key: -value for key, value in TREE.items()}


def saved(tree):
    file = io.BytesIO()
    portackpt.save(tree, file)
    return file.getvalue()


class Lax(Handler):
    """Sends no Content-Range, and may lack ranges and lengths too."""

    def do_HEAD(self):
        self.send_head(self.server.status, self.server.data)

    def do_GET(self):
        status = self.server.status
        data = self.server.data if status == 200 else b""
        if data and self.server.has_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, data = 206, data[first : last + 1]
        self.server.sent += len(data)
        self.send_head(status, data)
        self.wfile.write(data)

    def send_head(self, status, data):
        self.send_response(status)
        self.send_header("ETag", f'"{zlib.adler32(self.server.data)}"')
        if self.server.has_length:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()


class Signed(Handler):
    """As for a presigned URL, there is no HEAD. `faults` spoils requests by their number."""

    def do_GET(self):
        fault = self.server.faults.get(len(self.server.requests))
        if fault == "cut":
            self.answer(206, b"a", {"Content-Length": 100})
        elif fault == "slow down":
            self.answer(429, headers={"Retry-After": 7})
        elif fault:
            self.answer(fault)
        elif self.headers["Authorization"] != self.server.authorization:
            self.answer(401)
        else:
            self.answer_range(self.server.data)


class Astray(Handler):
    """`move` gives the first and last byte that it sends, and the range that it calls them."""

    def do_GET(self):
        data, asked = self.server.data, self.headers["Range"]
        first, last = map(int, (asked or f"0-{len(data)}").removeprefix("bytes=").split("-"))
        last, told = min(last, len(data) - 1), None
        if asked and last - first > 100_000:
            first, last, told = self.server.move(first, last)
        told = told or f"bytes {first}-{last}"
        self.answer(206, data[first : last + 1], {"Content-Range": f"{told}/{len(data)}"})


class Mirrors(Handler):
    """Each request reaches a mirror that got its copy at another time."""

    def do_GET(self):
        time = email.utils.formatdate(len(self.server.requests), usegmt=True)
        self.answer_range(self.server.data, **{"Last-Modified": time, **self.server.headers})


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that retries would have waited."""
    seen, sleep = [], asyncio.sleep

    async def skip(seconds):
        seen.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", lambda seconds: skip(seconds) if seconds else sleep(0))
    return seen


def server_of(handler):
    pytest.importorskip("aiohttp")
    pytest.importorskip("fsspec.implementations.http")
    with serving(handler) as server:
        server.data, server.status, server.sent = saved(TREE), 200, 0
        server.has_ranges = server.has_length = True
        server.faults, server.authorization = {}, None
        server.url = f"{server.address}/run.h5?signature=secret"
        yield server


@pytest.fixture
def web():
    yield from server_of(Lax)


@pytest.fixture
def signed():
    yield from server_of(Signed)


@pytest.fixture
def astray():
    for server in server_of(Astray):
        server.data = safetensors.torch.save(TREE)
        yield server


@pytest.fixture
def mirrors():
    yield from server_of(Mirrors)


@pytest.mark.parametrize(
    "move",
    [
        lambda first, last: (first - 4, last - 4, None),
        lambda first, last: (first + 4, last, None),
        lambda first, last: (first + 4, last, f"bytes {first}-{last}"),
        lambda first, last: (first - 4, last - 4, f"items {first}-{last}"),
    ],
)
def test_an_answer_for_another_range_is_an_error_and_a_download_reads(astray, move, file):
    astray.move = move
    with pytest.raises(OSError, match=r"server sent .* download the file whole.*run\.h5"):
        portackpt.load(astray.url, select="weight")
    fsspec.filesystem("http").get_file(astray.url, file)
    assert_same(portackpt.load(file)["weight"], TREE["weight"])


@pytest.mark.parametrize("is_whole", [False, True])
def test_the_start_of_a_range_or_the_whole_file_is_a_sound_answer(astray, is_whole):
    end = len(astray.data) - 1
    astray.move = lambda first, last: (0, end, None) if is_whole else (first, last - 999, None)
    assert_same(portackpt.load(astray.url, select="weight"), {"weight": TREE["weight"]})


def test_mirrors_with_one_etag_serve_one_file_also_to_a_forked_worker(mirrors):
    mirrors.headers = {}
    assert_same(portackpt.load(mirrors.url), TREE)
    with portackpt.open(mirrors.url) as checkpoint:
        worker = multiprocessing.get_context("fork").Process(target=checkpoint.numpy, args=["bias"])
        worker.start()
        worker.join()
    assert worker.exitcode == 0


@pytest.mark.parametrize("tag", ["", 'W/"1"'])
def test_without_a_strong_etag_another_time_means_another_file(mirrors, tag):
    mirrors.headers = {"ETag": tag}
    with pytest.raises(OSError, match="replaced while it was open"):
        portackpt.load(mirrors.url)


def test_a_url_that_refuses_head_takes_one_request_for_each_range(signed):
    assert_same(portackpt.load(signed.url), TREE)
    methods, _, ranges = zip(*signed.requests, strict=True)
    assert set(methods) == {"GET"}
    assert None not in ranges
    assert len(set(ranges)) == len(ranges) <= 5


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "cut"])
def test_whichever_request_meets_a_passing_fault_is_repeated(signed, fault):
    portackpt.load(signed.url)
    for number in range(1, (count := len(signed.requests)) + 1):
        signed.requests, signed.faults = [], {number: fault}
        assert_same(portackpt.load(signed.url), TREE)
        assert len(signed.requests) == count + 1


def test_retries_back_off_heed_the_server_and_end(signed, pauses):
    streams = random.getstate()
    signed.faults = dict.fromkeys(range(100), 503)
    with pytest.raises(OSError, match="503"):
        portackpt.load(signed.url)
    assert len(signed.requests) == 6
    assert pauses == sorted(pauses)
    assert 3 < sum(pauses) < 8
    signed.faults = {7: "slow down"}
    portackpt.load(signed.url)
    assert pauses[-1] >= 7
    assert random.getstate() == streams


def test_a_refusal_is_not_repeated_and_headers_come_from_the_options(signed):
    signed.authorization = "Bearer secret"
    with pytest.raises(PermissionError, match="401"):
        portackpt.load(signed.url)
    assert len(signed.requests) == 1
    options = {"headers": {"Authorization": signed.authorization}}
    assert_same(portackpt.load(signed.url, storage_options=options), TREE)


@pytest.mark.parametrize("new", [OTHER, {"short": 1}])
def test_a_range_itself_tells_that_the_file_was_replaced(signed, new):
    with portackpt.open(signed.url, verify=False) as checkpoint:
        signed.data = saved(new)
        with pytest.raises(OSError, match="replaced while it was open"):
            checkpoint["bias"]


def test_an_empty_file_on_a_web_server_is_no_checkpoint(signed):
    signed.data = b""
    with pytest.raises(portackpt.FormatError, match="empty"):
        portackpt.load(signed.url)


def test_select_fetches_only_its_part_from_a_web_server(web):
    assert_same(portackpt.load(web.url, select="bias"), {"bias": TREE["bias"]})
    assert web.sent < TREE["bias"].nbytes + 4096


def test_a_web_server_without_ranges_sends_the_file_once(web):
    web.has_ranges = False
    assert_same(portackpt.load(web.url), TREE)
    assert web.sent == len(web.data)


def test_a_web_server_need_not_know_the_size(web):
    web.has_ranges = web.has_length = False
    assert_same(portackpt.load(web.url), TREE)
    with fsspec.filesystem("http").open(web.url) as file:
        assert_same(portackpt.load(file), TREE)


def test_an_open_fsspec_file_does_not_read_ahead(web):
    with fsspec.filesystem("http").open(web.url) as file:
        assert_same(portackpt.load(file, select="bias"), {"bias": TREE["bias"]})
    assert web.sent < TREE["bias"].nbytes + 4096


def test_a_back_end_with_one_connection_gets_one_request_at_a_time():
    tree = {"weight": torch.arange(5_000_000.0)}
    data, busy = saved(tree), threading.Lock()

    class OneSocket(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"name": path, "size": len(data), "type": "file"}

        def cat_file(self, path, start, end):
            assert busy.acquire(blocking=False)
            time.sleep(0.01)
            busy.release()
            return data[start:end]

    assert_same(portackpt.load(fsspec.core.OpenFile(OneSocket(), "run.h5")), tree)


@pytest.mark.parametrize(("status", "words"), [(404, "No such"), (403, "Forbidden"), (503, "503")])
def test_a_web_servers_refusal_is_told_without_the_signature(web, status, words):
    web.status = status
    with pytest.raises(OSError, match=rf"{words}.*/run\.h5'") as raised:
        portackpt.load(web.url)
    assert isinstance(raised.value, FileNotFoundError) == (status == 404)
    assert "secret" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_a_web_server_cannot_be_saved_to(web):
    with pytest.raises(OSError, match=r"not supported.*run\.h5"):
        portackpt.save(TREE, web.url)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("new", [OTHER, {"short": 1}])
def test_a_file_that_is_replaced_gives_neither_mixed_bytes_nor_damage(web, tmp_path, verify, new):
    memory = f"memory://{tmp_path.name}/run.h5"
    portackpt.save(TREE, memory)
    with portackpt.open(web.url, verify=verify) as a, portackpt.open(memory, verify=verify) as b:
        web.data = saved(new)
        portackpt.save(new, memory)
        for checkpoint in (a, b):
            with pytest.raises(OSError, match=r"replaced while it was open.*run\.h5") as raised:
                checkpoint["bias"]
            assert raised.value.errno == errno.ESTALE


def test_an_empty_answer_is_not_taken_for_damage(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/run.h5"
    portackpt.save(TREE, url)
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "cat_file", lambda *_, **__: b"")
    with pytest.raises(OSError, match="bytes but got 0; try again"):
        portackpt.load(url)


def test_a_member_of_an_archive_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "runs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("run.h5", saved(TREE))
    assert_same(portackpt.load(f"zip://run.h5::{tmp_path}/runs.zip"), TREE)
