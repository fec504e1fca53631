"""Paths as people type them, and what they find there, through the library and the command."""

import io
import os
import re
import sys
from pathlib import Path

import pytest
import torch

import portackpt
from portackpt import CorruptError, FormatError

pytestmark = pytest.mark.unjudged

TREE = {"w": torch.arange(5000.0)}
READERS = [
    portackpt.load,
    portackpt.open,
    portackpt.verify,
    lambda f: portackpt.restore({"w": torch.zeros(5000)}, f),
]
NAMES = [
    "~/run.h5",
    "my runs/a b.h5",
    "données/模型.h5",
    "run.pt",
    "run",
    "a[1]%20#.tar.gz",
    "./-x",
]
NAMES += [os.fsdecode(b"caf\xe9.h5")] * (sys.platform == "linux")


def reading_commands(path):
    portackpt.save(TREE, "good.h5", fsync=False)
    return [["inspect", path], ["diff", "good.h5", path], ["convert", path, "out.pt"]]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_path_works_as_it_is_typed(command, name, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    real = tmp_path / name.replace("~", "home")
    real.parent.mkdir(exist_ok=True)
    for path in (name, Path(name)):
        portackpt.save(TREE, path, fsync=False)
        assert real.exists()
        for read in READERS:
            read(path)
        assert torch.equal(portackpt.load(path)["w"], TREE["w"])
    for arguments in [*reading_commands(name), ["verify", name]]:
        assert command(*arguments).status == 0
    assert torch.equal(torch.load("out.pt")["w"], TREE["w"])


def test_a_missing_folder_is_named(command):
    path, cause = os.path.join("runs", "run.h5"), "runs.*does not exist; create it"
    writers = [
        lambda f: portackpt.save(TREE, f),
        lambda f: portackpt.save_async(TREE, f).result(),
        portackpt.Writer,
    ]
    for use in READERS + writers:
        with pytest.raises(FileNotFoundError, match=cause):
            use(path)
    outputs = [
        ["convert", "good.h5", f"runs/a.{end}"] for end in ("h5", "pt", "npz", "safetensors")
    ]
    for arguments in [*reading_commands(path), ["verify", path], *outputs]:
        status, _, err = command(*arguments)
        assert (status, bool(re.search(cause, err)), err.count("\n")) == (2, True, 1), (
            arguments,
            err,
        )


def whole():
    stream = io.BytesIO()
    portackpt.save(TREE, stream)
    return stream.getvalue()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 20480\n"
DOWNLOADS = {
    "pointer": (lambda: LFS, FormatError, "git lfs pull"),
    "page": (lambda: b"<!DOCTYPE html><title>404</title>", FormatError, "web page"),
    "padded page": (lambda: b"\xef\xbb\xbf\r\n <html></html>", FormatError, "web page"),
    "message": (lambda: b"Entry not found", FormatError, "error message"),
    "empty": (lambda: b"", FormatError, "empty file"),
    "half": (lambda: whole()[:9000], CorruptError, "finish the copy or download"),
    "allocated": (lambda: whole()[:9000].ljust(len(whole()), b"\0"), CorruptError, "half-finished"),
}


@pytest.mark.parametrize(("content", "error", "cause"), DOWNLOADS.values(), ids=DOWNLOADS)
def test_a_download_that_went_wrong_is_explained(command, content, error, cause):
    Path("model.h5").write_bytes(content())
    for read in READERS:
        with pytest.raises(error, match=rf"^model\.h5: .*{cause}"):
            read("model.h5")
    for arguments in [*reading_commands("model.h5"), ["verify", "model.h5"]]:
        status, _, err = command(*arguments)
        assert status == (1 if arguments[0] == "verify" and error is CorruptError else 2)
        assert err.startswith("portackpt: error: model.h5: ")
        assert (cause in err, err.count("\n")) == (True, 1), (arguments, err)
