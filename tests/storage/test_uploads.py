import gc

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.steps import names_in
from support.stores import ObjectStore, Upload
from support.trees import assert_same

import portackpt

TREE = {"weight": torch.arange(100_000.0), "step": 3}


def interrupt(done, total):
    raise KeyboardInterrupt


@pytest.fixture
def store():
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    ObjectStore.clear_instance_cache()
    return fsspec.filesystem("objects")


@pytest.fixture(params=["memory", "objects"])
def url(request, store, tmp_path):
    return f"{request.param}://{tmp_path.name}/run [1] é.h5"


def test_a_url_is_saved_loaded_and_sliced(url):
    portackpt.save(TREE, url)
    assert_same(portackpt.load(url), TREE)
    with portackpt.open(url) as checkpoint:
        assert checkpoint.tensor("weight", slice(5, 7)).tolist() == [5, 6]


def test_a_failed_save_to_a_url_leaves_the_old_file_and_nothing_else(url, store):
    portackpt.save({"step": 1}, url)
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(TREE, url, progress=interrupt)
    gc.collect()
    assert portackpt.load(url) == {"step": 1}
    assert names_in(url.rpartition("/")[0]) == ["run [1] é.h5"]
    assert not store.unfinished


def test_an_upload_whose_commit_fails_is_discarded(store, monkeypatch):
    def refuse(self):
        raise RuntimeError("the service is down")

    monkeypatch.setattr(Upload, "commit", refuse)
    with pytest.raises(OSError, match=r"the service is down: 'objects://b/run\.h5'"):
        portackpt.save(TREE, "objects://b/run.h5")
    assert not store.unfinished


def test_a_save_is_no_part_of_the_callers_transaction(store):
    with store.transaction:
        portackpt.save(TREE, "objects://b/run.h5")
    assert_same(portackpt.load("objects://b/run.h5"), TREE)


def test_what_fsspec_open_returns_is_replaced_like_a_url(url):
    portackpt.save({"step": 1}, fsspec.open(url))
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(TREE, fsspec.open(url), progress=interrupt)
    assert portackpt.load(fsspec.open(url)) == {"step": 1}
    with pytest.raises(ValueError, match="open already"):
        portackpt.save(TREE, fsspec.open(url, compression="gzip"))


class SSHFileSystem(MemoryFileSystem):
    """As in sshfs: it is asynchronous, ignores `autocommit`, and has `mv` only on the instance."""

    async_impl, mirror_sync_methods, cachable = True, False, False

    def __init__(self):
        super().__init__()
        self.mv = lambda old, new: self.store.update({new: self.store.pop(old)})

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode, autocommit=True)

    def cp_file(self, old, new):
        pytest.fail("a copy over the old file is not atomic")


class WebHDFS(MemoryFileSystem):
    """RENAME answers "false" if the name is taken, and fsspec does not read the answer."""

    def mv(self, old, new):
        if not self.exists(new):
            super().mv(old, new)


def test_sshfs_gets_a_temporary_file_and_a_rename(tmp_path):
    file = fsspec.core.OpenFile(SSHFileSystem(), f"/{tmp_path.name}/run.h5")
    portackpt.save({"step": 1}, file)
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(TREE, file, progress=interrupt)
    assert portackpt.load(file) == {"step": 1}
    portackpt.save(TREE, file)
    assert_same(portackpt.load(file), TREE)


def test_a_rename_that_is_declined_in_silence_fails_the_save(tmp_path):
    file = fsspec.core.OpenFile(WebHDFS(), f"/{tmp_path.name}/run.h5")
    portackpt.save({"step": 1}, file)
    with pytest.raises(FileExistsError, match=r"save under a new name.*run\.h5"):
        portackpt.save(TREE, file)
    assert portackpt.load(file) == {"step": 1}
    assert names_in(f"memory://{tmp_path.name}") == ["run.h5"]


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_gives_what_was_last_saved_through_it_and_keeps_no_more(cache, tmp_path):
    url, options = f"{cache}::memory://{tmp_path.name}/run.h5", {"cache_storage": str(tmp_path)}
    for step in range(3):
        portackpt.save({"step": step}, url, storage_options=options)
        assert portackpt.load(url, storage_options=options) == {"step": step}
    assert len([path for path in tmp_path.iterdir() if path.name != "cache"]) == 1


def test_a_missing_file_is_the_systems_error(url):
    with pytest.raises(FileNotFoundError, match=r"No such file.*run \[1\] é\.h5"):
        portackpt.load(url)


def test_a_folder_is_not_taken_for_a_file(tmp_path):
    folder = f"memory://{tmp_path.name}"
    portackpt.save(TREE, f"{folder}/run.h5")
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        portackpt.save(TREE, folder)


@pytest.mark.parametrize("password", ["secret", "p@secret"])
def test_the_secrets_in_a_url_stay_out_of_messages(password):
    with pytest.raises(portackpt.UnsupportedError) as raised:
        portackpt.save(lambda: 0, f"memory://user:{password}@bucket/run.h5?signature=secret")
    assert str(raised.value).startswith("memory://bucket/run.h5: ")
    assert "secret" not in str(raised.value)
