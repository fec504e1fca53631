import errno
import http.server
import io
import threading
import time
import zipfile
import zlib

import fsspec
import pytest
import torch
from support.trees import assert_same

import portackpt

pytestmark = pytest.mark.unjudged

TREE = {"weight": torch.arange(100_000.0), "bias": torch.ones(100_000)}
OTHER = {key: -value for key, value in TREE.items()}


def saved(tree):
    file = io.BytesIO()
    portackpt.save(tree, file)
    return file.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(self.server.status, self.server.data)

    def do_GET(self):
        status = self.server.status
        data = self.server.data if status == 200 else b""
        if data and self.server.has_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, data = 206, data[first : last + 1]
        self.server.sent += len(data)
        self.answer(status, data)
        self.wfile.write(data)

    def answer(self, status, data):
        self.send_response(status)
        self.send_header("ETag", f'"{zlib.adler32(self.server.data)}"')
        if self.server.has_length:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web():
    pytest.importorskip("aiohttp")
    pytest.importorskip("fsspec.implementations.http")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.status, server.sent = saved(TREE), 200, 0
        server.has_ranges = server.has_length = True
        server.url = f"http://127.0.0.1:{server.server_port}/run.h5?signature=secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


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
    assert "secret" not in str(raised.value)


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
