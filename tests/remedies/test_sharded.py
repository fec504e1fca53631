"""Following the remedy of an error about sharded tensors or checkpoints gives the saved values."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import sharding
from support.trees import assert_same

import portackpt
from portackpt import FormatError, UnsupportedError
from portackpt.__main__ import main
from portackpt.distributed import StorageReader

pytestmark = [pytest.mark.unjudged, pytest.mark.filterwarnings("ignore:torch.distributed is")]

TREE = {"w": torch.arange(4.0)}


def test_an_index_is_read_by_its_directory_or_merged(file, tmp_path):
    sharding.save(TREE, directory := tmp_path / "shards")
    with pytest.raises(UnsupportedError, match=r"open its directory .*convert DIRECTORY FILE"):
        portackpt.load(directory / "index.h5")
    assert main(["convert", str(directory), str(file)]) == 0
    for saved in (directory, file):
        assert_same(portackpt.load(saved), TREE)


def test_a_checkpoint_under_the_name_of_an_index_is_passed_itself(tmp_path):
    portackpt.save(TREE, tmp_path / "index.h5")
    with pytest.raises(FormatError, match="pass that file"):
        portackpt.load(tmp_path)
    assert_same(portackpt.load(tmp_path / "index.h5"), TREE)


def test_a_checkpoint_of_torchs_writer_is_loaded_or_converted(tmp_path, file):
    dcp.save(TREE, storage_writer=dcp.FileSystemWriter(old := tmp_path / "old"))
    with pytest.raises(FormatError, match=r"with portackpt.load .* `portackpt convert DIRECTORY"):
        StorageReader(old).read_metadata()
    assert main(["convert", str(old), str(file)]) == 0
    for saved in (old, file):
        assert_same(portackpt.load(saved), TREE)


def test_a_directory_loads_once_its_missing_shard_is_copied(tmp_path):
    sharding.save(TREE, tmp_path)
    [shard] = sharding.shards_of(tmp_path)
    data = shard.read_bytes()
    shard.unlink()
    with pytest.raises(portackpt.CorruptError, match="copy the directory again"):
        portackpt.load(tmp_path)
    shard.write_bytes(data)
    assert_same(portackpt.load(tmp_path), TREE)
