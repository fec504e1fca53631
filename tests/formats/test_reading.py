"""Whatever works on a checkpoint works on each other format."""

import io
import json
import os
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from support.processes import run_python
from support.trees import assert_same, bits
from torch import nn

import portackpt
from portackpt.__main__ import main
from portackpt._formats import blobs


def write_npz(save):
    def write(tree, path):
        with open(path, "wb") as file:
            save(file, **{key: tensor.numpy() for key, tensor in tree.items()})

    return write


def write_folder(tree, path):
    os.mkdir(path)
    homes = {key: f"{number % 2}.safetensors" for number, key in enumerate(tree)}
    for name in set(homes.values()):
        safetensors.torch.save_file(
            {k: tree[k] for k in tree if homes[k] == name}, f"{path}/{name}"
        )
    Path(path, "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


WRITERS = {
    "zip": torch.save,
    "old": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "npz": write_npz(np.savez),
    "deflated": write_npz(np.savez_compressed),
    "folder": write_folder,
}
SUMMED = ("zip", "npz", "deflated")


def net():
    return nn.Sequential(nn.Linear(30, 40), nn.Linear(40, 5))


def by_name(tree):
    return dict(sorted(tree.items()))


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param


@pytest.fixture
def state(kind):
    WRITERS[kind](found := by_name(net().state_dict()), "weights")
    return found


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"verify": False}, {"cache": False}])
def test_load_gives_the_same_bits(state, options):
    assert_same(by_name(portackpt.load("weights", **options)), state)


def test_the_options_of_load_apply(state):
    found = portackpt.load("weights", select="1", dtype=torch.bfloat16)
    assert_same(by_name(found), {k: v.bfloat16() for k, v in state.items() if k[0] == "1"})
    assert portackpt.load("weights", device={"0": "meta"})["0.bias"].is_meta
    assert portackpt.load("weights", arrays="numpy")["0.bias"].tobytes() == bits(state["0.bias"])
    calls = []
    portackpt.load("weights", progress=lambda *call: calls.append(call))
    assert calls[-1] == (sum(each.nbytes for each in state.values()),) * 2


def test_restore_renames_and_is_all_or_nothing(state):
    target = nn.ModuleDict({"body": net()})
    portackpt.restore(target, "weights", rename={"": "body"})
    assert_same(by_name(target["body"].state_dict()), state)
    other = nn.Sequential(nn.Linear(30, 40), nn.Linear(40, 6))
    before = bits(other[0].weight)
    with pytest.raises(portackpt.MismatchError, match=r"weights: 2 mismatches"):
        portackpt.restore(other, "weights")
    assert bits(other[0].weight) == before


def test_slices_are_read(state):
    with portackpt.open("weights") as opened:
        for index in (slice(30, 35), (slice(3, None, 7), 4), 2):
            assert_same(opened.tensor("0/weight", index), state["0.weight"][index].contiguous())


def test_urls_and_file_objects_are_read(state, kind, tmp_path):
    fsspec.filesystem("memory").put("weights", str(tmp_path), recursive=True)
    assert_same(by_name(portackpt.load(f"memory://{tmp_path}")), state)
    if kind != "folder":
        file = io.BytesIO(b"first" + Path("weights").read_bytes())
        file.seek(5)
        assert_same(by_name(portackpt.load(file)), state)


def test_the_command_lists_and_compares(state, capsys):
    portackpt.save(state, "same.h5")
    portackpt.save({**state, "1.bias": state["1.bias"] + 1}, "other.h5")
    assert main(["inspect", "--stats", "weights"]) == 0
    assert "float32[40, 30]" in capsys.readouterr().out
    assert main(["diff", "--values", "weights", "same.h5"]) == 0
    assert main(["diff", "--values", "weights", "other.h5"]) == 1
    assert "1.bias" in capsys.readouterr().out


def test_only_a_file_with_checksums_is_called_sound(state, kind):
    if kind in SUMMED:
        portackpt.verify("weights")
    else:
        with pytest.raises(portackpt.FormatError, match=r"^weights: .*has no checksums"):
            portackpt.verify("weights")
    assert main(["verify", "weights"]) == (0 if kind in SUMMED else 2)


def test_an_archive_that_was_saved_without_checksums_is_not_called_sound():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.arange(4.0)}, "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert portackpt.load("in.pt")["w"].tolist() == [0, 1, 2, 3]
    with pytest.raises(portackpt.FormatError, match="has no checksums"):
        portackpt.verify("in.pt")


def flip(path, known):
    raw = bytearray(Path(path).read_bytes())
    raw[raw.index(known)] ^= 1
    Path(path).write_bytes(raw)


@pytest.mark.parametrize("at_once", [1000, blobs._SUMMED_AT_ONCE])
@pytest.mark.parametrize("arranged", ["whole", "transposed", "part"])
def test_a_flipped_bit_is_found_however_a_tensor_is_read(arranged, at_once, monkeypatch):
    monkeypatch.setattr(blobs, "_SUMMED_AT_ONCE", at_once)
    monkeypatch.setattr(blobs, "_CHECKED_AT_ONCE", 3 * at_once)
    base = torch.randn(40, 40)
    tree = {"a": torch.ones(900), "w": {"whole": base, "transposed": base.t(), "part": base[30:]}}
    torch.save(tree := {**tree, "w": tree["w"][arranged]}, "in.pt")
    target = {key: torch.zeros_like(each) for key, each in tree.items()}
    readers = [
        portackpt.load,
        portackpt.verify,
        lambda name: portackpt.load(name, mmap=True),
        lambda name: portackpt.load(name, dtype=torch.float64),
        lambda name: portackpt.open(name).tensor("w", 0),
    ]
    for read in readers:
        read("in.pt")
    flip("in.pt", bits(base[35]))
    for read in *readers, lambda name: portackpt.restore(target, name):
        with pytest.raises(portackpt.CorruptError, match=r"in\.pt: the data of w in in/data/1 f"):
            read("in.pt")
    assert not target["a"].any()
    assert_same(portackpt.load("in.pt", select="a"), {"a": tree["a"]})
    assert (portackpt.load("in.pt", verify=False)["w"] != tree["w"]).sum() == 1


def test_the_pickle_and_the_other_members_are_checked_too():
    torch.save({"learning rate": 0.1}, "in.pt")
    with zipfile.ZipFile("in.pt", "a") as archive:
        archive.writestr("in/notes", "never read")
    flip("in.pt", b"never read")
    assert portackpt.load("in.pt") == {"learning rate": 0.1}
    with pytest.raises(portackpt.CorruptError, match="in/notes fails its checksum"):
        portackpt.verify("in.pt")
    flip("in.pt", b"learning")
    with pytest.raises(portackpt.CorruptError, match=r"data\.pkl fails its checksum"):
        portackpt.load("in.pt")


def test_mapped_tensors_are_the_files_own_bytes_and_private():
    safetensors.torch.save_file({"w": torch.ones(5000)}, "weights")
    mapped = portackpt.load("weights", mmap=True)["w"]
    with open("weights", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert mapped[-1] == 0
    mapped.fill_(7)
    assert portackpt.load("weights")["w"].sum() == 4999


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_index_is_read_as_an_editor_saved_it(encoding):
    write_folder(state := by_name(net().state_dict()), "hub")
    index = Path("hub/model.safetensors.index.json")
    text = json.dumps(json.loads(index.read_text()), indent=4)
    index.write_text(f"\n{text}\n", encoding, newline="\r\n")
    assert_same(portackpt.load(index), state)


@pytest.mark.parametrize("path", ["hub", "hub/model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {},}', "not valid.*line 1 column"),
        ('// mine\n{"weight_map": {}}', "not valid.*line 1 column 1"),
        ("", "not valid"),
        ("[]", "without a weight_map"),
    ],
)
def test_an_index_that_cannot_be_read_is_named_with_the_cause(path, text, words):
    Path("hub").mkdir()
    Path("hub/model.safetensors.index.json").write_text(text)
    with pytest.raises(portackpt.Error, match=rf"model\.safetensors\.index\.json: .*{words}"):
        portackpt.load(path)


def test_a_shard_is_read_once_however_the_index_spells_it():
    torch.save(tree := {"a": torch.ones(2), "b": torch.ones(3)}, "shard.bin")
    index = {"weight_map": {"a": "shard.bin", "b": ".//shard.bin"}}
    Path("index.json").write_text(json.dumps(index))
    assert portackpt.convert("index.json", "run.h5") == []
    assert_same(portackpt.load("run.h5"), tree)


def test_inspect_does_not_make_up_what_wrote_the_file(state, capsys):
    assert main(["inspect", "--json", "weights"]) == 0
    assert json.loads(capsys.readouterr().out)["torch_version"] is None


@pytest.fixture
def storages_read(monkeypatch):
    """Whole, in order to rearrange them."""
    found, read = [], blobs.Blob.read
    monkeypatch.setattr(blobs.Blob, "read", lambda blob: found.append(blob.name) or read(blob))
    return lambda: [name for name in found if "/data/" in name]


def test_permuted_tensors_are_read_straight_into_their_like(storages_read):
    tree = {
        "last": torch.randn(4, 3, 2, 5).to(memory_format=torch.channels_last),
        "cycled": torch.randn(9, 3, 4, 5)[2].permute(1, 2, 0),
    }
    torch.save(tree, "in.pt")
    portackpt.restore(like := {key: torch.zeros_like(each) for key, each in tree.items()}, "in.pt")
    assert_same(portackpt.load("in.pt"), tree)
    assert_same(like, tree)
    assert storages_read() == []
    unlike = {"last": torch.zeros(4, 3, 2, 5), "cycled": torch.zeros(5, 4, 3).transpose(0, 1)}
    portackpt.restore(unlike, "in.pt")
    assert all(map(torch.equal, unlike.values(), tree.values()))


def test_storages_whose_tensors_take_turns_are_read_once(storages_read):
    bases = torch.randn(3000, 4), torch.randn(3000, 4)
    torch.save(tree := [base[:, column] for column in range(4) for base in bases], "in.pt")
    with portackpt.open("in.pt") as opened:
        assert all(torch.equal(opened.tensor(str(at)), each) for at, each in enumerate(tree))
    assert storages_read() == ["in/data/0", "in/data/1"]


def test_the_headers_of_an_npz_are_fetched_together(monkeypatch):
    np.savez("in.npz", *map(np.ones, range(1, 1002)))
    calls, fetch = [], blobs.fetch
    monkeypatch.setattr(blobs, "fetch", lambda *args: calls.append(fetch(*args)))
    with portackpt.open("in.npz") as opened:
        assert len(calls) == 2
        assert opened.info("arr_1000").shape == (1001,)


def test_usual_dtypes_are_converted_without_the_slow_import_of_ml_dtypes(tmp_path):
    torch.save({"w": torch.arange(3.0)}, tmp_path / "a.pt")
    code = (
        "import sys, portackpt; names = sys.argv[1:]; [*map(portackpt.convert, names, names[1:])]; "
        "print(portackpt.open(names[-1]).numpy('w').tolist(), 'ml_dtypes' in sys.modules)"
    )
    names = [tmp_path / name for name in ("a.pt", "b.safetensors", "c.npz", "d.h5")]
    assert run_python("-c", code, *names).stdout == "[0.0, 1.0, 2.0] False\n"
