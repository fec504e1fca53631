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


class Hub(Handler):
    def reply(self, value):
        self.answer(200, json.dumps(value).encode())

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if path.startswith("/store/"):
            data = files[path.removeprefix("/store/")]
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if last - first > MIB and not self.server.overlapped.is_set():
                with contextlib.suppress(threading.BrokenBarrierError):
                    self.server.four.wait(5)
                    self.server.overlapped.set()
                    self.server.four.abort()
            self.answer_range(data, ETag=f'"store {len(self.server.requests)}"')
        elif self.headers["Authorization"] != "Bearer hf_dummy_token":
            self.answer(401)
        elif name := path.partition("/resolve/main/")[2]:
            where = {"Location": f"/store/{name}", "X-Linked-Etag": oid(files[name])}
            self.answer(302, headers=where)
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


def resolve_only(server, host, port, *arguments, **options):
    """The client falls back to the real hub wherever it forgets its endpoint."""
    assert (host, port) == server.server_address, f"the client tried to reach {host}"
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", server.server_address)]


@pytest.fixture
def hub(monkeypatch):
    with serving(Hub) as server:
        server.files, server.four, server.overlapped = {}, threading.Barrier(4), threading.Event()
        server.options = {"endpoint": server.address, "token": "hf_dummy_token"}
        monkeypatch.setattr(socket, "getaddrinfo", functools.partial(resolve_only, server))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def count(hub, part):
    return sum(part in path for _, path, _ in hub.requests)


def test_a_load_takes_few_calls_of_the_api_and_ranges_in_parallel(hub):
    tree, file = [torch.full((MIB // 4,), float(i)) for i in range(128)], io.BytesIO()
    portackpt.save(tree, file)
    hub.files["run.h5"] = file.getvalue()
    assert_same(portackpt.load(URL, storage_options=hub.options), tree)
    print(f"{count(hub, '/api/')} calls of the API, {count(hub, '/store/')} ranges")
    assert count(hub, "/api/") <= 2
    assert hub.overlapped.is_set()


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


def test_a_commit_under_an_open_file_is_noticed(hub):
    portackpt.save(state(1), URL, storage_options=hub.options)
    with portackpt.open(URL, verify=False, storage_options=hub.options) as checkpoint:
        portackpt.save(state(2), URL, storage_options=hub.options)
        with pytest.raises(OSError, match="replaced while it was open"):
            checkpoint["last"]


def test_a_manager_keeps_and_resumes(hub):
    manager = portackpt.CheckpointManager("hf://me/net/run", 2, storage_options=hub.options)
    assert save_steps(manager, [1, 2, 3]).restore_latest(target := state(0)) == 3
    assert holds(target, 3)
    assert (len(hub.files), count(hub, "/commit/")) == (2, 4)
    with pytest.raises(IsADirectoryError, match="name a file in it"):
        portackpt.load("hf://me/net/run", storage_options=hub.options)
    with pytest.raises(FileNotFoundError, match=URL):
        portackpt.load(URL, storage_options=hub.options)
