import errno
import functools
import http.server
import os
import re
import shutil
import threading
import zipfile

import h5py
import numpy as np
import pytest
import torch
from spec.make_vectors import VECTORS
from spec.test_vectors import ERRORS
from support.bases import flip_in
from support.trees import assert_same

import portackpt
from spec import incremental_files

pytestmark = pytest.mark.unjudged

FOLDER = VECTORS / "incremental"
ROWS = [row.split("\t") for row in (FOLDER / "verdicts.tsv").read_text().splitlines()]


def blank():
    return {"frozen": torch.zeros(300, 512), "adapter": torch.zeros(2000), "step": 0}


def sliced(f, **options):
    with portackpt.open(f, **options) as checkpoint:
        return checkpoint.tensor("frozen", (slice(100, 200, 3), 5))


def test_the_valid_vector_holds_what_its_page_says():
    tied = torch.nn.Parameter(torch.arange(20.0))
    expected = {
        "array": np.float32([5, 6]),
        "equal": torch.arange(20.0),
        "own": torch.tensor([7.0]),
    }
    assert_same(
        portackpt.load(FOLDER / "valid.h5"), {**expected, "step": 3, "tied": tied, "w": tied}
    )
    assert_same(portackpt.load(FOLDER / "spaced-features.h5"), {"w": torch.arange(20.0)})


@pytest.mark.parametrize(("name", "verdict", "words"), ROWS, ids=[row[0] for row in ROWS])
def test_a_refused_vector_gets_its_verdict(name, verdict, words, tmp_path):
    vector = FOLDER / f"{name}.h5"
    if name == "base-missing":  # beside base.h5, it only has a wrong hint
        assert_same(portackpt.load(vector), {"w": torch.arange(20.0)})
        vector = shutil.copy(vector, tmp_path)
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(ERRORS[verdict], match=f"{name}.h5: .*{re.escape(words)}"):
            read(vector)


def test_every_way_of_reading_follows_references(tree, file):
    portackpt.verify(file)
    target = blank()
    assert portackpt.restore(target, file).restored == list(tree)
    assert_same(target, tree)
    assert_same(sliced(file), tree["frozen"][100:200:3, 5].contiguous())
    assert_same(portackpt.load(file, mmap=True), tree)
    assert_same(portackpt.load(file, arrays="numpy")["frozen"], tree["frozen"].numpy())
    for dtype in (torch.bfloat16, torch.float64):
        assert_same(portackpt.load(file, dtype=dtype)["frozen"], tree["frozen"].to(dtype))
    seen = []
    portackpt.load(file, progress=lambda done, total: seen.append(total))
    assert set(seen) == {tree["frozen"].nbytes + tree["adapter"].nbytes}


@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_that_are_merely_equal_share_no_memory(tree, base, file, mmap):
    portackpt.save([tree["frozen"], tree["frozen"].clone()], file, base=base)
    one, other = portackpt.load(file, mmap=mmap)
    one += 1
    assert torch.equal(other, tree["frozen"])


def replace(base):
    tree = portackpt.load(base)
    tree["frozen"][0, 0] += 1
    portackpt.save(tree, new := base.with_name("new.h5"))
    new.rename(base)


LOSSES = {
    "missing": os.remove,
    "replaced": replace,
    "cut short": lambda base: os.truncate(base, 1000),
    "empty": lambda base: os.truncate(base, 0),
    "edited": lambda base: h5py.File(base, "r+").close(),
    "a torch file": lambda base: torch.save(portackpt.load(base), base),
    "a folder": lambda base: (base.unlink(), base.mkdir()),
    "a pipe": lambda base: (base.unlink(), os.mkfifo(base)),
    "data": lambda base: flip_in(base, "frozen", 300_000),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_base_is_named_the_target_is_kept_and_the_remedies_work(
    tree, base, file, tmp_path, loss
):
    (tmp_path / "backup").mkdir()
    copy = shutil.copy(base, tmp_path / "backup")
    LOSSES[loss](base)
    restore = functools.partial(portackpt.restore, target := blank())
    unverified = [functools.partial(restore, verify=False)] * (loss != "data")
    for read in (portackpt.load, portackpt.verify, sliced, restore, *unverified):
        with pytest.raises(portackpt.CorruptError, match=rf"run\.h5: .*{re.escape(str(base))}"):
            read(file)
        assert_same(target, blank())
    assert_same(portackpt.load(file, select="adapter"), {"adapter": tree["adapter"]})
    assert restore(file, select="adapter").restored == ["adapter"]
    for read in (portackpt.load, portackpt.verify, sliced, restore):
        read(file, base=copy)
    assert_same(target, tree)


def test_a_base_that_is_out_of_reach_is_not_taken_for_lost(tree, base, file, monkeypatch):
    """A manager would pass over the step, and note it as damaged."""

    def stat(path, original=os.stat, **options):
        if path == str(base):
            raise OSError(errno.EIO, "no answer")
        return original(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat)
        with pytest.raises(OSError, match="no answer"):
            portackpt.load(file)
    assert_same(portackpt.load(file), tree)


def test_damage_to_what_the_file_does_not_need_costs_nothing(tree, base, file):
    flip_in(base, "adapter")
    portackpt.verify(file)
    assert_same(portackpt.load(file), tree)


def test_the_base_is_found_beside_the_file_or_where_the_caller_says(
    tree, base, file, tmp_path, monkeypatch
):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "best.h5").symlink_to(file)
    assert_same(portackpt.load(elsewhere / "best.h5"), tree)
    with file.open("rb") as opened, pytest.raises(portackpt.CorruptError, match="with `base`"):
        portackpt.load(opened)
    moved = file.rename(elsewhere / "moved.h5")
    file.symlink_to(moved)
    assert_same(portackpt.load(file), tree)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(portackpt.CorruptError, match=r"elsewhere/base\.h5 is missing"):
        portackpt.load(moved)
    for place in (base, tmp_path, f"file://{tmp_path}"):
        assert_same(portackpt.load(moved, base=place), tree)


def test_an_open_file_outlasts_its_base(tree, base, file):
    with portackpt.open(file) as checkpoint:
        base.unlink()
        assert_same(checkpoint["frozen"], tree["frozen"])


def test_both_may_lie_in_an_archive(tree, base, file, tmp_path):
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        for each in (base, file):
            archive.write(each, each.name)
    base.unlink()
    assert_same(portackpt.load(f"zip://run.h5::{tmp_path}/run.zip"), tree)


def test_a_file_that_was_edited_still_finds_its_base(tree, file):
    with h5py.File(file, "r+") as edited:
        del edited["step"], tree["step"]
    assert_same(portackpt.load(file, foreign=True, dtype=torch.float32), tree)


def test_accepting_an_edit_does_not_accept_damage_in_the_base(tree, base, file, tmp_path):
    with h5py.File(file, "r+") as edited:
        edited["adapter"][0] = tree["adapter"][0] = 9
    copy, whole = shutil.copy(base, tmp_path / "copy"), tmp_path / "whole.h5"
    flip_in(base, "frozen")
    with pytest.raises(portackpt.CorruptError, match=r"frozen in the base .* fails its checksum"):
        portackpt.convert(file, whole, accept_edits=True)
    assert not whole.exists()
    portackpt.convert(file, whole, base=copy, accept_edits=True)
    assert_same(portackpt.load(whole), tree)


def test_an_array_made_whole_is_stored_as_if_it_had_never_been_in_a_base(base, file):
    portackpt.save(tree := [np.asfortranarray(np.random.rand(40, 50))], base)
    portackpt.save(tree, file, base=base)
    portackpt.convert(file, file)
    assert file.read_bytes() == base.read_bytes()


def naming(name):
    return incremental_files.referring({"w": incremental_files.in_base()}, base_name=name)


@pytest.mark.parametrize("name", ["", ".", "..", "../base.h5", "/base.h5", "a\\b", "a?b", "a\n", 1])
def test_a_name_that_is_not_bare_is_refused(file, name):
    file.write_bytes(naming(name))
    with pytest.raises(portackpt.FormatError, match="is not a bare file name"):
        portackpt.open(file)


@pytest.mark.parametrize("name", ["~", "b*.h5", "a::memory", "%2e%2e%2fbase.h5", "a#b é.h5"])
def test_a_name_is_taken_literally_wherever_the_file_lies(tmp_path, monkeypatch, name):
    (folder := tmp_path / "run").mkdir()
    (folder / "run.h5").write_bytes(naming(name))
    for decoy in (tmp_path / "base.h5", folder / "base.h5", folder / "a"):
        decoy.write_bytes(incremental_files.BASE if decoy.parent == tmp_path else b"not the base")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "base.h5"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            places = ["run.h5", f"http://127.0.0.1:{server.server_port}/run/run.h5?token=a/b"]
            for place in places:
                with pytest.raises(portackpt.CorruptError, match="is missing"):
                    portackpt.load(place)
            (folder / name).write_bytes(incremental_files.BASE)
            for place in places:
                assert_same(portackpt.load(place), {"w": torch.arange(20.0)})
        finally:
            server.shutdown()


def test_no_room_is_set_aside_for_a_size_that_no_base_vouches_for(file):
    file.write_bytes(incremental_files.referring({"w": incremental_files.in_base(shape=(2**50,))}))
    with portackpt.open(file) as checkpoint:
        for read in (checkpoint.load, checkpoint.numpy):
            with pytest.raises(portackpt.CorruptError, match="is missing"):
                read("w")
