"""A back end that refuses whoever lacks its token, behind everything that takes a URL."""

import pickle

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem
from support.steps import holds, save_steps, state
from support.trees import assert_same

import portackpt

TOKEN = "hunter2-hunter2"
OPTIONS = {"token": TOKEN}


class Locked(MemoryFileSystem):
    protocol = "locked"

    def __init__(self, token=None):
        super().__init__()
        if token != TOKEN:
            raise PermissionError(f"{token} is not the token")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("locked://"))


@pytest.fixture
def folder(tmp_path):
    fsspec.register_implementation("locked", Locked, clobber=True)
    yield f"locked://{tmp_path.name}"
    assert not any(TOKEN.encode() in file.getvalue() for file in Locked.store.values())


def test_each_function_passes_them_on(folder):
    url, target = f"{folder}/run.h5", state(0)
    portackpt.save(state(1), url, storage_options=OPTIONS)
    assert holds(portackpt.load(url, storage_options=OPTIONS), 1)
    portackpt.save_async(state(2), url, storage_options=OPTIONS).result()
    portackpt.restore(target, url, storage_options=OPTIONS)
    assert holds(target, 2)
    portackpt.verify(url, storage_options=OPTIONS)
    with portackpt.open(url, storage_options=OPTIONS) as checkpoint:
        assert TOKEN not in repr(checkpoint)
    with pytest.raises(PermissionError):
        portackpt.load(url)


@pytest.mark.parametrize("background", [True, False])
def test_a_manager_uses_them_but_does_not_hand_them_out(folder, background):
    manager = portackpt.CheckpointManager(folder, 2, background=background, storage_options=OPTIONS)
    assert save_steps(manager, [1, 2, 3]).steps() == [2, 3]
    assert manager.restore_latest(state(0)) == 3
    assert TOKEN.encode() not in pickle.dumps([manager.path(3), repr(manager)])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_are_written_and_read_with_them_also_at_another_checkpoint_id(folder):
    tree, target, other = {"w": torch.arange(4.0)}, {"w": torch.zeros(4)}, f"{folder}/other"
    writer = portackpt.distributed.StorageWriter(folder, storage_options=OPTIONS)
    # A save in another process gets its writer this way.
    dcp.save(tree, storage_writer=pickle.loads(pickle.dumps(writer)))
    assert_same(portackpt.load(folder, storage_options=OPTIONS), tree)
    metadata = dcp.save(tree, checkpoint_id=other, storage_writer=writer)
    reader = portackpt.distributed.StorageReader(folder, storage_options=OPTIONS)
    dcp.load(target, checkpoint_id=other, storage_reader=reader)
    assert_same(target, tree)
    assert TOKEN.encode() not in pickle.dumps([metadata, reader.read_metadata()])


def test_a_path_ignores_them_and_only_a_mapping_is_taken(file):
    portackpt.save(state(1), file, storage_options=OPTIONS)
    assert holds(portackpt.load(file, storage_options=OPTIONS), 1)
    with pytest.raises(TypeError, match=r"takes a dict, not a str$"):
        portackpt.load(file, storage_options=TOKEN)
