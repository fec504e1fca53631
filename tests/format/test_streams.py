import gzip
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
from fsspec.spec import AbstractBufferedFile
from support.judge import judge
from support.trees import assert_same

import portackpt

TREE = {"weight": torch.arange(100_000.0), "step": 3}


def interrupt(done, total):
    raise KeyboardInterrupt


@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: f"file://{path}"])
def test_a_local_path_can_be_spelled_in_any_way(file, spell):
    portackpt.save(TREE, spell(file))
    assert_same(portackpt.load(spell(file)), TREE)
    assert os.listdir(file.parent) == [file.name]


def test_a_file_name_need_not_be_utf8(tmp_path):
    path = os.fsencode(tmp_path) + b"/\xff.h5"
    portackpt.save(TREE, path)
    assert_same(portackpt.load(path), TREE)


def test_a_file_object_gets_the_same_bytes_as_a_path_and_stays_open(file):
    portackpt.save(TREE, file)
    with open(file.with_name("other.h5"), "w+b") as other:
        portackpt.save(TREE, other)
        other.seek(0)
        assert_same(portackpt.load(other), TREE)
        other.seek(0)
        assert other.read() == file.read_bytes()


def test_a_checkpoint_starts_at_the_position_of_the_file_object():
    file = io.BytesIO()
    file.write(b"preamble")
    portackpt.save(TREE, file)
    assert file.getvalue().startswith(b"preamble\x89HDF")
    file.seek(len(b"preamble"))
    assert_same(portackpt.load(file, mmap=True), TREE)


def test_a_checkpoint_goes_through_a_pipe():
    def send(descriptor):
        with open(descriptor, "wb", buffering=0) as pipe:
            portackpt.save(TREE, pipe)

    reading, writing = os.pipe()
    with ThreadPoolExecutor() as pool, open(reading, "rb") as pipe:
        sent = pool.submit(send, writing)
        assert_same(portackpt.load(pipe), TREE)
    sent.result()


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path, file):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    reader = threading.Thread(target=lambda: file.write_bytes(fifo.read_bytes()), daemon=True)
    reader.start()
    portackpt.save(TREE, fifo)
    reader.join(60)
    assert fifo.is_fifo()
    assert_same(portackpt.load(file), TREE)
    judge(file)


def test_a_compressing_file_object_works(file):
    with gzip.open(file, "wb", compresslevel=1) as packed:
        portackpt.save(TREE, packed)
    with gzip.open(file) as packed:
        assert_same(portackpt.load(packed), TREE)


def test_short_reads_and_writes_are_continued():
    class Trickle(io.BytesIO):
        def write(self, data):
            return super().write(data[:10_000])

        def readinto(self, into):
            return super().readinto(into[:10_000])

    file = Trickle()
    portackpt.save(TREE, file)
    file.seek(0)
    assert_same(portackpt.load(file), TREE)


def test_an_error_of_the_file_object_comes_through_unchanged():
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(28, "no room")

    with pytest.raises(OSError, match="no room"):
        portackpt.save(TREE, Full())


@pytest.mark.parametrize("wrong", [io.StringIO(), 3, None, TREE])
def test_what_is_not_a_binary_file_is_refused(wrong):
    with pytest.raises(TypeError, match="a path, a URL or a binary file object"):
        portackpt.save(TREE, wrong)
    with pytest.raises(TypeError, match="a path, a URL or a binary file object"):
        portackpt.load(wrong)


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final and self.autocommit:
            self.commit()
        return True

    def commit(self):
        self.fs.objects[self.path] = b"".join(self.parts)


class ObjectStore(fsspec.AbstractFileSystem):
    """Like S3: an object appears when its upload is committed, and there is no rename."""

    protocol = "objects"
    async_impl = True
    mirror_sync_methods = False

    def __init__(self, **options):
        super().__init__(**options)
        self.objects = {}

    def _open(self, path, mode, block_size, autocommit, **options):
        return Upload(self, path, mode, autocommit=autocommit)

    def ls(self, path, **options):
        return [name for name in self.objects if name.startswith(path)]

    def size(self, path):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return len(self.objects[path])

    def cat_file(self, path, start=None, end=None):
        return self.objects[path][start:end]


@pytest.fixture(params=["memory", "objects"])
def url(request, tmp_path):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    return f"{request.param}://{tmp_path.name}/run.h5"


def test_a_url_is_saved_loaded_and_sliced(url):
    portackpt.save(TREE, url)
    assert_same(portackpt.load(url), TREE)
    with portackpt.open(url) as checkpoint:
        assert checkpoint.tensor("weight", slice(5, 7)).tolist() == [5, 6]


def test_a_failed_save_to_a_url_leaves_the_old_file_and_nothing_else(url):
    portackpt.save({"step": 1}, url)
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(TREE, url, progress=interrupt)
    assert portackpt.load(url) == {"step": 1}
    system, path = fsspec.core.url_to_fs(url)
    assert system.ls(path.rpartition("/")[0], detail=False) == [path]


def test_a_missing_file_is_the_systems_error(url, file):
    for missing in (url, file):
        with pytest.raises(FileNotFoundError, match=r"run\.h5"):
            portackpt.load(missing)


def test_the_secrets_in_a_url_stay_out_of_messages():
    with pytest.raises(portackpt.UnsupportedError) as raised:
        portackpt.save(lambda: 0, "memory://user:secret@bucket/run.h5?signature=secret")
    assert str(raised.value).startswith("memory://bucket/run.h5: ")
    assert "secret" not in str(raised.value)
