"""A back end that refuses whoever lacks its token, behind everything that takes a URL."""

import pickle
import traceback

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem
from support.locked import OPTIONS, TOKEN, Locked
from support.steps import holds, save_steps, state
from support.trees import assert_same

import portackpt


@pytest.fixture
def folder(tmp_path):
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


def shown_by(call, *arguments, **options):
    with pytest.raises(OSError, match="run") as raised:
        call(*arguments, **options)
    return "".join(traceback.format_exception(raised.value, limit=0)), raised.value


def test_a_back_end_that_quotes_a_secret_as_it_starts_is_censored(folder):
    shown, _ = shown_by(portackpt.load, f"{folder}/run.h5", storage_options={"token": "mistyped"})
    assert "*** is not the token" in shown
    assert "mistyped" not in shown


def test_a_password_that_a_back_end_takes_for_a_part_of_the_path_is_censored():
    shown, _ = shown_by(portackpt.load, f"memory://user:{TOKEN}@bucket/run.h5")
    assert TOKEN not in shown


def test_a_secret_in_bytes_is_censored(monkeypatch):
    def fail(self, *arguments, **options):
        raise ValueError(f"bad key: {self.storage_options}")

    monkeypatch.setattr(MemoryFileSystem, "info", fail)
    options = {"SSECustomerKey": b"\xff" + TOKEN.encode()}
    shown, _ = shown_by(portackpt.load, "memory://run.h5", storage_options=options)
    assert "bad key" in shown
    assert TOKEN not in shown


@pytest.mark.parametrize("quoted", [TOKEN, repr(f"Bearer {TOKEN}\n"), f"https://a/b?sig={TOKEN}"])
def test_a_failure_that_quotes_a_secret_is_censored_with_its_causes(folder, monkeypatch, quoted):
    def fail(*arguments, **options):
        raise RuntimeError("the service is down") from ValueError(quoted)

    monkeypatch.setattr(Locked, "_open", fail)
    shown, _ = shown_by(portackpt.save, 1, f"{folder}/run.h5", storage_options=OPTIONS)
    assert "the service is down" in shown
    assert TOKEN not in shown
    quoted = "nothing secret"
    _, error = shown_by(portackpt.save, 1, f"{folder}/run.h5", storage_options=OPTIONS)
    assert isinstance(error.__cause__, RuntimeError)
