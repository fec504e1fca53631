"""Following the remedy of an error about the file, or the place for it, gives the saved values."""

import os
import shutil
import subprocess

import fsspec
import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from support.trees import assert_same

import portackpt
from portackpt import CorruptError, FormatError, LimitError, UnsupportedError
from portackpt.__main__ import main

pytestmark = pytest.mark.unjudged

TREE = {"first": torch.arange(500.0), "last": torch.ones(4)}


def restored(file, **options):
    target = {key: torch.zeros_like(TREE[key]) for key in options.get("select", TREE)}
    portackpt.restore(target, file, **options)
    return target


def converted(file, *flags):
    new = file.with_name("new.h5")
    assert main(["convert", str(file), str(new), *flags]) == 0
    return new


@pytest.mark.parametrize("read", [portackpt.load, restored])
def test_damaged_data_is_read_from_a_copy_left_out_or_taken(file, read):
    portackpt.save(TREE, file)
    copy = shutil.copy(file, file.with_name("copy.h5"))
    seven, eight = (np.float32(each).tobytes() for each in (7, 8))
    file.write_bytes(file.read_bytes().replace(seven + eight, eight + eight))
    with pytest.raises(CorruptError, match=r"another copy.* with `select`, or pass verify=False"):
        read(file)
    assert_same(read(copy), TREE)
    assert_same(read(file, select=["last"]), {"last": TREE["last"]})
    assert read(file, verify=False)["first"][6:10].tolist() == [6, 8, 8, 9]


@pytest.mark.parametrize(
    ("remedy", "spoil"),
    [
        ("finish the copy or download", lambda data: data[:-200]),
        ("finish it", lambda data: data[:-200] + bytes(200)),
        ("use another copy", lambda data: data + b"more"),
        ("save or download it again", lambda data: b""),
        ("download it again", lambda data: bytes(len(data))),
        ("download it again", lambda data: b"<html>Forbidden</html>"),
        ("download it again", lambda data: b"Forbidden"),
    ],
)
def test_a_file_loads_once_it_is_whole(file, remedy, spoil):
    portackpt.save(TREE, file)
    file.write_bytes(spoil(whole := file.read_bytes()))
    with pytest.raises((CorruptError, FormatError), match=remedy):
        portackpt.load(file)
    file.write_bytes(whole)
    assert_same(portackpt.load(file), TREE)


def test_a_file_without_checksums_can_be_verified_once_it_is_converted(file):
    safetensors.torch.save_file(TREE, file)
    with pytest.raises(FormatError, match=r"into a checkpoint.* with `portackpt convert`"):
        portackpt.verify(file)
    portackpt.verify(converted(file))


def test_another_format_is_made_by_converting(file):
    other = file.with_suffix(".safetensors")
    for save in (portackpt.save, portackpt.save_async, lambda _, f: portackpt.Writer(f)):
        with pytest.raises(portackpt.UnsupportedError, match=r"\.h5, and .* `portackpt convert`"):
            save(TREE, other)
    assert not other.exists()
    portackpt.save(TREE, file)
    assert main(["convert", str(file), str(other)]) == 0
    assert_same(safetensors.torch.load_file(other), TREE)


def test_an_edited_file_is_read_as_foreign_or_sealed_again(file):
    portackpt.save(TREE, file)
    with h5py.File(file, "r+") as opened:
        opened["last"][:] = 2
    edited = {**TREE, "last": 2 * TREE["last"]}
    with pytest.raises(FormatError, match=r"foreign=True, or copy it into a checkpoint with `port"):
        portackpt.load(file)
    with pytest.raises(CorruptError, match="pass verify=False to accept an edit"):
        portackpt.load(file, foreign=True)
    assert_same(portackpt.load(file, foreign=True, verify=False), edited)
    assert_same(portackpt.load(converted(file, "--accept-edits")), edited)


def with_h5py(file, change):
    with h5py.File(file, "r+") as opened:
        change(opened)
    return file


def link_outside(opened):
    with h5py.File(other := f"{opened.filename}.other", "w") as outside:
        outside["x"] = np.arange(4)
    opened["x"] = h5py.ExternalLink(other, "x")


def copy_inside(opened):
    values = opened["x"][()]
    del opened["x"]
    opened["x"] = values


@pytest.mark.parametrize(
    ("remedy", "write", "mend"),
    [
        ("copy the values into it with h5py", link_outside, copy_inside),
        (
            "remove that link with h5py",
            lambda opened: opened.update(x=np.arange(4), loop=opened["/"]),
            lambda opened: opened.pop("loop"),
        ),
    ],
)
def test_a_foreign_file_loads_once_it_is_mended_with_h5py(file, remedy, write, mend):
    with h5py.File(file, "w") as opened:
        write(opened)
    with pytest.raises((FormatError, UnsupportedError), match=remedy):
        portackpt.load(file, foreign=True)
    assert portackpt.load(with_h5py(file, mend), foreign=True)["x"].tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(not shutil.which("h5repack"), reason="needs the HDF5 tools")
@pytest.mark.parametrize("largest", [None, 2**31])
def test_huge_chunks_load_once_they_are_repacked(file, largest):
    with h5py.File(file, "w") as opened:
        opened.create_dataset("x", (4,), "u1", maxshape=(largest,), chunks=(2**31,), fillvalue=3)
    with pytest.raises(LimitError, match="rewrite it with `h5repack") as raised:
        portackpt.load(file, foreign=True)
    new = file.with_name("new.h5")
    subprocess.run([*str(raised.value).split("`")[1].split(), file, new], check=True)
    assert portackpt.load(new, foreign=True)["x"].tolist() == [3] * 4


def test_a_folder_is_created_and_the_file_in_it_is_named(tmp_path):
    folder = tmp_path / "new"
    with pytest.raises(FileNotFoundError, match="create it or correct the path"):
        portackpt.save(TREE, folder / "run.h5")
    folder.mkdir()
    portackpt.save(TREE, folder / "run.h5")
    with pytest.raises((OSError, FormatError), match="pass a file in it, such as") as raised:
        portackpt.load(folder)
    assert_same(portackpt.load(folder / str(raised.value).partition("such as ")[2][:6]), TREE)


@pytest.mark.parametrize("call", [portackpt.save, portackpt.restore])
def test_the_file_comes_second(file, call):
    portackpt.save(TREE, file)
    tree = portackpt.load(file)
    with pytest.raises(TypeError, match="the file comes second"):
        call(file, tree)
    call(tree, file)
    assert_same(tree, portackpt.load(file))


def test_a_compressed_file_is_opened_first(file):
    with pytest.raises(ValueError, match="open it in a `with` block"):
        portackpt.save(TREE, fsspec.open(file, "wb", compression="gzip"))
    with fsspec.open(file, "wb", compression="gzip") as opened:
        portackpt.save(TREE, opened)
    with pytest.raises(ValueError, match="open it in a `with` block"):
        portackpt.load(fsspec.open(file, compression="gzip"))
    with fsspec.open(file, compression="gzip") as opened:
        assert_same(portackpt.load(opened), TREE)


def test_a_file_without_a_name_is_passed_open(file):
    with file.open("w+b") as opened:
        file.unlink()
        with pytest.raises(OSError, match="save under a name, or from Python pass the open file"):
            portackpt.save(TREE, f"/dev/fd/{opened.fileno()}")
        portackpt.save(TREE, opened)
        opened.seek(0)
        assert_same(portackpt.load(opened), TREE)


def test_a_pipe_is_passed_open(file):
    portackpt.save(TREE, file)
    reading, writing = os.pipe()
    with open(reading, "rb") as opened:
        with open(writing, "wb", buffering=0) as sending:
            sending.write(file.read_bytes())
            with pytest.raises(OSError, match="pass it as an open file"):
                portackpt.load(f"/dev/fd/{reading}")
        assert_same(portackpt.load(opened), TREE)


def test_a_download_that_came_short_is_tried_again(tmp_path, monkeypatch):
    portackpt.save(TREE, url := f"memory://{tmp_path.name}/run.h5")
    with monkeypatch.context() as patch:
        patch.setattr(type(fsspec.filesystem("memory")), "cat_file", lambda *_, **__: b"")
        with pytest.raises(OSError, match="try again"):
            portackpt.load(url)
    assert_same(portackpt.load(url), TREE)
