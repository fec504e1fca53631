"""Hugging Face's own client, against a hub on loopback that has one repository."""

import base64
import contextlib
import functools
import gc
import hashlib
import io
import json
import socket
import tempfile
import threading
import traceback
from urllib.parse import unquote, urlsplit

import pytest
import torch
from support.steps import holds, save_steps, state
from support.trees import assert_same
from support.web import Handler, serving

import portackpt

constants = pytest.importorskip("huggingface_hub.constants")

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

MIB = 1 << 20
API, URL = "/api/models/me/net", "hf://me/net/run.h5"


def oid(data):
    return hashlib.sha1(data[:MIB]).hexdigest()


class Store(Handler):
    """Another host, whose URLs are signed for GET. As on a mirror, they go by the file's name."""

    def do_HEAD(self):
        self.server.tokens.add(self.headers["Authorization"])
        self.answer(403)

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        store.tokens.add(self.headers["Authorization"])
        if url.query != f"signature={store.signature}" or store.is_closed:
            self.answer(403)
            return
        data = store.files[unquote(url.path).removeprefix("/store/")]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if last - first > MIB and not store.overlapped.is_set():
            with contextlib.suppress(threading.BrokenBarrierError):
                store.four.wait(5)
                store.overlapped.set()
                store.four.abort()
        self.answer_range(data, ETag=store.tag(data))


class Hub(Handler):
    def reply(self, value):
        self.answer(200, json.dumps(value).encode())

    def do_HEAD(self):
        path, store = unquote(urlsplit(self.path).path), self.server.store
        name = path.partition("/resolve/main/")[2]
        if self.headers["Authorization"] != "Bearer hf_dummy_token":
            self.answer(401)
        elif not name:
            self.answer(200)
        elif self.server.has_small_files:
            self.answer(307, headers={"Location": f"/cache/{name}"})
        else:
            where = f"{store.address}/store/{name}?signature={store.signature}"
            linked = oid(self.server.files[name])
            self.answer(302, headers={"Location": where, "X-Linked-Etag": linked})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.headers["Authorization"] != "Bearer hf_dummy_token":
            self.answer(401)
        elif "/resolve/main/" in path:
            self.do_HEAD()
        elif path.startswith("/cache/"):
            self.answer_range(self.server.files[path.removeprefix("/cache/")])
        elif path.startswith(f"{API}/tree/main"):
            self.list(path.removeprefix(f"{API}/tree/main").strip("/"))
        else:
            self.reply({"id": "me/net"})

    def list(self, folder):
        prefix, found = folder and f"{folder}/", {}
        for name, data in self.server.files.items():
            if name.startswith(prefix):
                child, below, _ = name.removeprefix(prefix).partition("/")
                kind = "directory" if below else "file"
                entry = {"type": kind, "path": prefix + child, "size": len(data), "oid": oid(data)}
                found[child] = entry
        if folder and not found:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        else:
            self.reply(list(found.values()))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [{**file, **mode} for file in json.loads(body)["files"]]})
            return
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                content = base64.b64decode(line["value"]["content"])
                self.server.files[line["value"]["path"]] = content
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        self.reply({"commitUrl": f"{self.server.address}/me/net/commit/a", "commitOid": "a"})


def resolve_only(servers, host, port, *arguments, **options):
    """The client falls back to the real hub wherever it forgets its endpoint."""
    known = [server.server_address for server in servers]
    assert (host, port) in known, f"the client tried to reach {host}"
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]


@pytest.fixture
def hub(monkeypatch):
    with serving(Hub) as server, serving(Store) as store:
        server.store, server.has_small_files = store, False
        server.files = store.files = {}
        store.four, store.overlapped = threading.Barrier(4), threading.Event()
        store.signature, store.is_closed, store.tokens = 0, False, set()
        store.tag = lambda data: f'"in the store {oid(data)}"'
        server.options = {"endpoint": server.address, "token": "hf_dummy_token"}
        monkeypatch.setattr(socket, "getaddrinfo", functools.partial(resolve_only, [server, store]))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        assert store.tokens <= {None}


def count(hub, part):
    return sum(part in path for _, path, _ in hub.requests)


def publish(hub, mebibytes):
    tree, file = [torch.full((MIB // 4,), float(i)) for i in range(mebibytes)], io.BytesIO()
    portackpt.save({"tree": tree}, file)
    hub.files["run.h5"] = file.getvalue()
    return {"tree": tree}


def test_a_load_takes_few_calls_of_the_api_and_ranges_in_parallel(hub):
    tree = publish(hub, 128)
    assert_same(portackpt.load(URL, storage_options=hub.options), tree)
    print(f"{count(hub, '/api/')} calls of the API, {count(hub.store, '/store/')} ranges")
    assert count(hub, "/api/") <= 2
    assert count(hub, "/resolve/") == 1
    assert hub.store.overlapped.is_set()


def test_the_ranges_that_find_a_signature_expired_renew_it_once(hub):
    tree = publish(hub, 40)
    with portackpt.open(URL, storage_options=hub.options) as checkpoint:
        hub.store.signature += 1
        assert_same(checkpoint["tree"], tree["tree"])
    assert count(hub, "/resolve/") == 2


def test_a_store_that_refuses_a_new_signature_too_is_an_error_that_shows_none(hub):
    portackpt.save(state(1), URL, storage_options=hub.options)
    hub.store.is_closed = True
    with pytest.raises(OSError, match="403") as caught:
        portackpt.load(URL, storage_options=hub.options)
    assert "signature=" not in "".join(traceback.format_exception(caught.value, limit=0))
    assert count(hub, "/resolve/") == 2


def test_a_file_that_the_hub_serves_itself_is_asked_for_with_the_token(hub):
    portackpt.save(state(1), URL, storage_options=hub.options)
    hub.has_small_files = True
    assert holds(portackpt.load(URL, storage_options=hub.options), 1)
    assert (count(hub, "/resolve/"), hub.store.requests) == (1, [])


def test_stores_may_have_different_etags_for_one_file(hub):
    portackpt.save(state(1), URL, storage_options=hub.options)
    hub.store.tag = lambda data: f'"store {len(hub.store.requests)}"'
    assert holds(portackpt.load(URL, storage_options=hub.options), 1)


def test_a_save_is_one_commit_and_a_failed_one_is_none(hub, tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    portackpt.save(state(1), URL, storage_options=hub.options)
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(torch.ones(2 * MIB), URL, storage_options=hub.options, progress=interrupt)
    gc.collect()
    assert (count(hub, "/commit/"), list(hub.files)) == (1, ["run.h5"])
    assert holds(portackpt.load(URL, storage_options=hub.options), 1)
    assert not list(tmp_path.glob("hffs-*"))


@pytest.mark.parametrize("case", ["as usual", "expired", "without an ETag", "on the hub"])
def test_a_commit_under_an_open_file_is_noticed(hub, case):
    hub.has_small_files = case == "on the hub"
    if case == "without an ETag":
        hub.store.tag = lambda data: ""
    portackpt.save(state(1), URL, storage_options=hub.options)
    with portackpt.open(URL, verify=False, storage_options=hub.options) as checkpoint:
        portackpt.save(state(2), URL, storage_options=hub.options)
        hub.store.signature += case == "expired"
        with pytest.raises(OSError, match="replaced while it was open"):
            checkpoint["last"]


def test_a_manager_keeps_and_resumes(hub):
    manager = portackpt.CheckpointManager("hf://me/net/run", 2, storage_options=hub.options)
    assert save_steps(manager, [1, 2, 3]).restore_latest(target := state(0)) == 3
    assert holds(target, 3)
    assert (len(hub.files), count(hub, "/commit/")) == (2, 4)
    with pytest.raises(IsADirectoryError, match="pass a file in it"):
        portackpt.load("hf://me/net/run", storage_options=hub.options)
    with pytest.raises(FileNotFoundError, match=URL):
        portackpt.load(URL, storage_options=hub.options)
