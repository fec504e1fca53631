import os
import pathlib

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from support.sharding import grid, save_cut
from support.trees import assert_same, bits
from torch import nn

import portackpt
from portackpt import convert
from portackpt._file import streaming
from portackpt._file.file import File

TARGETS = ["out.h5", "out.pt", "out.safetensors", "out.npz", "out.safetensors.index.json"]
WRITERS = {
    "checkpoint": portackpt.save,
    "zip": torch.save,
    "old": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "npz": lambda tree, path: (np.savez("made.npz", **tree), os.rename("made.npz", path)),
}


class Net(nn.Linear):
    pass


def weights():
    return {"a": torch.randn(50, 7), "b": torch.randn(3)}


@pytest.mark.parametrize("kind", WRITERS)
def test_any_source_under_any_name_converts_to_any_target_in_pieces(kind, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_SIZE", 256)
    WRITERS[kind](tree := weights(), "misnamed")
    for target in TARGETS:
        assert convert("misnamed", target) == []
        convert(target, "back.h5")
        assert_same(portackpt.load("back.h5"), tree)


def test_a_large_file_converts_while_python_is_exiting(monkeypatch):
    torch.save(tree := [torch.randn(2**20) for _ in range(5)], "in.pt")
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    convert("in.pt", "run.h5")
    assert_same(portackpt.load("run.h5"), tree)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_source_that_is_cut_short_is_an_error(kind):
    WRITERS[kind](weights(), "whole")
    raw = pathlib.Path("whole").read_bytes()
    for size in 70, len(raw) // 2, len(raw) - 1:
        pathlib.Path("cut").write_bytes(raw[:size])
        with pytest.raises(portackpt.CorruptError, match=r"^cut: .*cut short"):
            convert("cut", "out.h5")
    assert sorted(os.listdir()) == ["cut", "whole"]


@pytest.mark.unjudged
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("victim", ["tensor", "plain attribute"])
def test_damage_in_a_sealed_file_leaves_the_destination_as_it_was(target, victim):
    model = nn.Linear(9, 9)
    model.hidden = torch.randn(9)
    portackpt.save(model, "run.h5")
    raw = bytearray(pathlib.Path("run.h5").read_bytes())
    raw[raw.index(bits(model.bias if victim == "tensor" else model.hidden))] ^= 1
    pathlib.Path("run.h5").write_bytes(raw)
    old = {} if target.endswith(".json") else {target: b"old"}
    for name, content in old.items():
        pathlib.Path(name).write_bytes(content)
    with pytest.raises(portackpt.CorruptError, match=r"run\.h5: the data of (bias|hidden) fails"):
        convert("run.h5", target, **({} if old else {"shard_size": 1}))
    assert {p.name: p.read_bytes() for p in pathlib.Path().iterdir()} == {"run.h5": raw, **old}


def test_a_checkpoint_is_copied_byte_for_byte_without_trust():
    model = Net(70, 70)
    tree = {"model": model, "adam": torch.optim.Adam(model.parameters()), "text": "x" * 5000}
    portackpt.save(tree, "run.h5", metadata={"loss": 1.0})
    assert convert("run.h5", "copy.h5") == []
    assert pathlib.Path("copy.h5").read_bytes() == pathlib.Path("run.h5").read_bytes()


def test_an_edited_checkpoint_is_sealed_in_place_and_its_edits_are_named():
    portackpt.save({"model": (model := Net(2, 2)), "step": 1}, "run.h5")
    with h5py.File("run.h5", "r+") as file:
        file["model/bias"][0] = 7
        file["step"][()] = 2
    [note] = convert("run.h5", "run.h5", accept_edits=True)
    assert note.startswith("changed since it was saved")
    assert note.endswith(": model/bias")
    model.bias.data[0] = 7
    assert_same(portackpt.load("run.h5", trusted=[Net]), {"model": model, "step": 2})


def test_what_an_edit_added_and_a_checkpoint_cannot_hold_is_reported_and_never_lost():
    portackpt.save({"w": torch.ones(2)}, "run.h5")
    with h5py.File("run.h5", "r+") as file:
        file.attrs["accuracy"] = 0.5
        file["table"] = np.zeros(2, [("a", "i4"), ("b", "f4")])
    assert convert("run.h5", "sealed.h5", accept_edits=True) == [
        "not kept, as a checkpoint cannot hold such values: "
        "the attribute accuracy of the root, table"
    ]
    with pytest.raises(portackpt.UnsupportedError, match="would replace its source"):
        convert("run.h5", "run.h5", accept_edits=True)


@pytest.mark.parametrize(
    ("victim", "target", "words"),
    [
        ("w", "run.h5", "the data of w was edited or damaged"),
        ("w", "out.safetensors", "the data of w was edited or damaged"),
        ("lr", "out.h5", "step counts cannot be checked"),
    ],
)
def test_damage_in_a_file_that_h5py_once_opened_is_not_sealed(victim, target, words):
    portackpt.save(tree := {"w": np.random.rand(900), "lr": 0.123}, "run.h5")
    h5py.File("run.h5", "r+").close()
    raw = bytearray(pathlib.Path("run.h5").read_bytes())
    raw[raw.index(np.asarray(tree[victim]).tobytes())] ^= 1
    pathlib.Path("run.h5").write_bytes(raw)
    with pytest.raises(portackpt.CorruptError, match=rf"run\.h5: .*{words}.*accept_edits=True"):
        convert("run.h5", target)
    assert {p.name: p.read_bytes() for p in pathlib.Path().iterdir()} == {"run.h5": raw}


@pytest.mark.parametrize("source", ["run.h5", "run.pt"])
def test_a_subtree_is_exported_as_its_own_state_dict(source):
    shared = nn.Linear(2, 2)
    critic, actor = nn.Sequential(shared), nn.Sequential(nn.BatchNorm1d(2), shared)
    tree = {"critic": critic, "actor": actor, "optimizer": torch.optim.Adam(actor.parameters())}
    portackpt.save({"run": tree}, "run.h5")
    torch.save({"run": {key: value.state_dict() for key, value in tree.items()}}, "run.pt")
    loaders = {"pt": torch.load, "safetensors": safetensors.torch.load_file, "npz": np.load}
    for extension, load in loaders.items():
        convert(source, f"actor.{extension}", subtree="run/actor/")
        exported = load(f"actor.{extension}")
        assert sorted(exported) == sorted(actor.state_dict())
        for key, value in actor.state_dict().items():
            assert_same(torch.as_tensor(exported[key]), value)
    with pytest.raises(portackpt.MismatchError, match="did you mean run/actor"):
        convert(source, "out.pt", subtree="run/actors")
    assert convert(source, "out.h5", subtree="run/actor") == []
    assert_same(portackpt.load("out.h5", rebuild=False), actor.state_dict())


def test_a_write_protected_destination_is_refused_as_save_refuses_it(monkeypatch):
    portackpt.save(weights(), "run.h5")
    pathlib.Path("out.pt").write_text("precious")
    os.chmod("out.pt", 0o444)
    if os.access("out.pt", os.W_OK):  # root may write anything
        monkeypatch.setattr(os, "access", lambda path, mode: os.stat(path).st_mode & 0o200)
    with pytest.raises(PermissionError, match=r"out\.pt"):
        convert("run.h5", "out.pt")
    assert pathlib.Path("out.pt").read_text() == "precious"


def test_shards_of_two_formats_make_one_state_dict():
    torch.save(first := nn.Linear(2, 2).state_dict(), "a.bin")
    safetensors.torch.save_file({"extra": torch.ones(3)}, "b.safetensors")
    homes = '{"weight": "a.bin", "extra": "b.safetensors", "bias": "a.bin"}'
    pathlib.Path("index.json").write_text(f'{{"weight_map": {homes}}}')
    assert convert("index.json", "out.h5") == []
    tree = portackpt.load("out.h5")
    assert list(tree) == ["weight", "extra", "bias"]
    assert_same(tree.pop("extra"), torch.ones(3))
    assert_same(tree, first)


def test_foreign_hdf5_is_sealed_but_never_replaced():
    with h5py.File("keras.h5", "w") as file:
        file.create_dataset("dense/kernel", data=np.arange(4.0), compression="gzip")
        file["table"] = np.zeros(2, [("a", "i4"), ("b", "f4")])
    assert convert("keras.h5", "run.h5") == [
        "HDF5 attributes that another program set, if any, are not kept",
        "not kept, as a checkpoint cannot hold such values: table",
    ]
    assert portackpt.load("run.h5", select="dense")["dense"]["kernel"].tolist() == [0, 1, 2, 3]
    with pytest.raises(portackpt.UnsupportedError, match="would replace its source"):
        convert("keras.h5", "keras.h5")


def test_a_source_is_replaced_only_by_a_checkpoint_that_holds_it_all():
    torch.save(tree := weights(), "torch.h5")
    convert("torch.h5", "torch.h5")
    os.symlink("torch.h5", "link.npz")
    with pytest.raises(portackpt.UnsupportedError, match="would replace its source"):
        convert("torch.h5", "link.npz")
    assert_same(portackpt.load("torch.h5"), tree)


def test_a_replaced_file_keeps_its_mode_and_a_link_is_followed():
    portackpt.save(tree := weights(), "run.h5")
    pathlib.Path("real.pt").touch(0o600)
    os.symlink("real.pt", "link.pt")
    convert("run.h5", "link.pt")
    assert os.stat("real.pt").st_mode & 0o777 == 0o600
    assert_same(torch.load("real.pt"), tree)


@pytest.mark.parametrize("extension", [".h5", ".PT", ".npz", ".safetensors"])
def test_urls_and_paths_as_people_type_them_work(extension, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.save(tree := weights(), "größe 1")
    convert("~/größe 1", url := f"memory://convert/out{extension}")
    convert(url, pathlib.Path("~/zurück.h5"))
    assert_same(portackpt.load("zurück.h5"), tree)
    assert sorted(os.listdir()) == ["größe 1", "zurück.h5"]


@pytest.mark.parametrize("target", ["out.h5", "out.pt"])
def test_progress_reaches_the_total(target):
    portackpt.save(weights(), "run.h5")
    calls = []
    convert("run.h5", target, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (4 * 353, 4 * 353)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b'{"hidden_size": 8}', "JSON without a weight_map"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(content, message):
    pathlib.Path("model.pt").write_bytes(content)
    with pytest.raises(portackpt.FormatError, match=rf"^model\.pt: .*{message}"):
        convert("model.pt", "run.h5")


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("out.onnx", {}, r"out\.onnx: the extension chooses the format.*\.npz"),
        ("out.safetensors", {"shard_size": 9}, r"ends in \.safetensors\.index\.json"),
        ("out.h5", {"old_format": True}, "only torch has an old format"),
        ("absent/out.pt", {}, "the folder does not exist"),
    ],
)
def test_a_destination_that_cannot_work_is_refused_first(destination, options, message):
    with pytest.raises((portackpt.UnsupportedError, FileNotFoundError), match=message):
        convert("never opened", destination, **options)


@pytest.mark.unjudged
def test_a_sharded_directory_is_merged(monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "PIECE_SIZE", 256)
    tree = weights()
    save_cut(tree, tmp_path / "shards", {"a": grid([0, 20, 50], [0, 3, 7])})
    assert convert("shards", "run.h5") == convert("shards", "run.pt") == []
    assert_same(portackpt.load("run.h5"), tree)
    assert_same(torch.load("run.pt"), tree)
    with pytest.raises(portackpt.UnsupportedError, match="is a part of it"):
        convert("shards", next(pathlib.Path("shards").glob("*.h5")))


def test_small_tensors_share_a_read_between_large_ones(monkeypatch):
    sizes = [*[5] * 50, 0, 2**18 + 1, 2**17, 2**17, 7]
    portackpt.save(tree := {f"w{n}": torch.randn(size) for n, size in enumerate(sizes)}, "run.h5")
    reads, read_into = [], File.read_into

    def counted(file, requests, **options):
        reads.append(len(requests))
        read_into(file, requests, **options)

    monkeypatch.setattr(File, "read_into", counted)
    convert("run.h5", "out.safetensors")
    assert [count for count in reads if count] == [50, 1, 2, 1]
    loaded = safetensors.torch.load_file("out.safetensors")
    assert_same({name: loaded[name] for name in tree}, tree)
