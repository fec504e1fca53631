"""Folders from torch's own FileSystemWriter that are damaged, forged or of a kind not read."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.sharding import grid, save_stock
from support.trees import assert_same
from torch.distributed.checkpoint.metadata import MetadataIndex

import portackpt
from portackpt import CorruptError, FormatError, LimitError, UnsupportedError

pytestmark = [pytest.mark.unjudged, pytest.mark.filterwarnings("ignore:torch.distributed is")]

STATE = {"w": torch.arange(24.0).view(6, 4), "b": torch.tensor([0.25, 0.75]), "n": 3}
SECOND = MetadataIndex("w", (3, 0))


@pytest.fixture
def run():
    return save_stock(STATE, Path("run"), {"w": grid([0, 3, 6], [0, 4])})


@contextlib.contextmanager
def editing(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def chunk(**fields):
    return lambda m: vars(m.state_dict_metadata["w"].chunks[1]).update(fields)


def place(**fields):
    return lambda m: vars(m.storage_data[SECOND]).update(fields)


def huge(metadata):
    entry = metadata.state_dict_metadata["w"]
    entry.size = torch.Size([6, 2**40])
    for each in entry.chunks:
        each.sizes = torch.Size([3, 2**40])


def other_dtype(metadata):
    metadata.state_dict_metadata["w"].properties.dtype = torch.int32


def read_again_and_again(metadata):
    for key in map(str, range(9)):
        metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
        metadata.storage_data[MetadataIndex(key)] = metadata.storage_data[SECOND]


FORGERIES = {
    "an overlap": (chunk(offsets=(2, 0)), CorruptError, "w .* overlap or leave a gap"),
    "a hole": (chunk(sizes=(2, 4)), CorruptError, "w .* overlap or leave a gap"),
    "a lost chunk": (chunk(sizes=(0, 4)), CorruptError, "w .* overlap or leave a gap"),
    "a chunk outside": (chunk(offsets=(4, 0)), CorruptError, "w .* outside the tensor"),
    "another rank": (chunk(offsets=(3,)), CorruptError, "w .* different number of dimensions"),
    "a negative start": (chunk(offsets=(-3, 0)), CorruptError, r"\.metadata: .* not valid"),
    "a huge shape": (huge, LimitError, "bytes expand to"),
    "another dtype": (other_dtype, CorruptError, r"w at \[0, 0\] is int32.* but float32"),
    "no place": (lambda m: m.storage_data.pop(SECOND), CorruptError, r"of w at \[3, 0\]"),
    "beyond the file": (place(offset=2**40), CorruptError, r"__1_0\.distcp has .* but w"),
    "within an archive": (place(offset=9, length=99), CorruptError, r"__1_0\.distcp, at byte 9"),
    "one range many times": (read_again_and_again, CorruptError, "overlaps other entries"),
    "a parent": (place(relative_path="../run/__1_0.distcp"), FormatError, "not a plain file name"),
    "a root": (place(relative_path="/absent"), FormatError, "not a plain file name"),
    "a URL": (place(relative_path="memory://other"), FormatError, "not a plain file name"),
    "no name": (place(relative_path=3), CorruptError, "wrong type"),
    "zstd": (place(transform_descriptors=["stream.zstd/1"]), UnsupportedError, "stream.zstd"),
    "a long list": (lambda m: m.planner_data.update(n=("n", 2**30)), LimitError, "far more"),
    "a deep path": (lambda m: m.planner_data.update(n=("n",) * 10**4), LimitError, "far more"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_forged_metadata_is_refused_before_the_target_changes(run, name):
    forge, error, message = FORGERIES[name]
    with editing(run) as metadata:
        forge(metadata)
    target = {"b": torch.zeros(2), "w": torch.zeros(6, 4), "n": 0}
    with pytest.raises(error, match=f"^run: .*{message}"):
        portackpt.restore(target, run)
    assert not (target["w"].any())
    assert not (target["b"].any())
    assert not (target["n"])


def test_a_flipped_bit_anywhere_in_a_data_file_is_refused_or_changes_nothing(run):
    """The second chunk is like the first, and so is not parsed."""
    file = run / "__1_0.distcp"
    sound, refused = file.read_bytes(), 0
    for at in range(0, len(sound), 29):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        try:
            assert_same(portackpt.load(run), STATE)
        except portackpt.Error:
            refused += 1
    assert refused


@pytest.mark.parametrize(("key", "name"), [("w", "__1_0"), ("b", "__0_0")])
def test_damaged_data_names_the_tensor_and_its_file_and_spares_the_rest(run, key, name):
    file, data = run / f"{name}.distcp", STATE[key].view(-1)[-2:].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(data, bytes(8)))
    for call in (portackpt.load, portackpt.verify):
        with pytest.raises(CorruptError, match=f"data of {key} in {name}.distcp fails its check"):
            call(run)
    other = "b" if key == "w" else "w"
    assert_same(portackpt.load(run, select=other), {other: STATE[other]})
    assert not portackpt.load(run, verify=False)[key].view(-1)[-2:].any()


def test_a_missing_or_short_file_is_named_on_opening(run):
    file = run / "__1_0.distcp"
    os.truncate(file, 100)
    with pytest.raises(CorruptError, match=r"__1_0\.distcp has 100 bytes"):
        portackpt.open(run)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"puts w in a file that is not there.*__1_0"):
        portackpt.open(run)
    os.mkfifo(file)
    with pytest.raises(CorruptError, match=r"__1_0\.distcp has 0 bytes"):
        portackpt.open(run)


def test_a_file_that_is_saved_over_while_the_folder_is_open_is_refused(run):
    for file in run.iterdir():
        os.utime(file, (0, 0))  # the clock of a disk is coarse
    with portackpt.open(run) as checkpoint:
        save_stock({**STATE, "w": STATE["w"] + 1}, run, {"w": grid([0, 3, 6], [0, 4])})
        with pytest.raises(CorruptError, match="changed while the folder was being read"):
            checkpoint.tensor("w")


def test_metadata_that_is_cut_short_foreign_or_missing(run):
    os.truncate(run / ".metadata", 300)
    with pytest.raises(CorruptError, match=r"run: \.metadata: .*cut short"):
        portackpt.load(run)
    (run / ".metadata").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(FormatError, match=r"not written by torch\.distributed\.checkpoint"):
        portackpt.load(run)
    (run / ".metadata").rename(run / ".metadata.tmp")
    with pytest.raises(CorruptError, match=r"no \.metadata, so the save did not finish"):
        portackpt.load(run)
    (run / ".metadata.tmp").rename(run / "__0.metadata")
    with pytest.raises(UnsupportedError, match="use_collectives=False"):
        portackpt.load(run)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_no_pickle_of_the_folder_is_run():
    run = save_stock({"w": torch.ones(2), "value": MakesAFolder()}, Path("run"))
    with editing(run) as metadata:
        metadata.version = metadata.storage_meta.checkpoint_id = MakesAFolder()
    (run / ".metadata").write_bytes(b"\x80\4cthis\ns\n0" + (run / ".metadata").read_bytes()[2:])
    found = portackpt.load(run, rebuild=False)
    assert found["value"]["args"] == ("made",)
    assert not os.path.exists("made")
    assert "this" not in sys.modules


class Marked(torch.Tensor):
    pass


def test_sharded_chunks_that_are_not_plain_tensors_can_be_left_out():
    state = {"w": torch.ones(4).as_subclass(Marked), "b": torch.ones(2)}
    save_stock(state, "run", {"w": grid([0, 2, 4])})
    with pytest.raises(UnsupportedError, match="w is sharded, and its chunks are not plain"):
        portackpt.load("run")
    assert_same(portackpt.load("run", select="b"), {"b": state["b"]})
