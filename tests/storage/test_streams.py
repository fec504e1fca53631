import gzip
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.judge import judge
from support.trees import assert_same

import portackpt

TREE = {"weight": torch.arange(100_000.0), "step": 3}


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
        portackpt.open(wrong)


def test_the_position_of_an_open_file_is_not_shared_with_its_readers(file):
    """A forked DataLoader worker shares it with its parent."""
    portackpt.save(TREE, file)
    with open(file, "rb") as opened, portackpt.open(opened) as checkpoint:
        os.lseek(opened.fileno(), 7, os.SEEK_SET)
        assert_same(checkpoint["weight"], TREE["weight"])
        assert os.lseek(opened.fileno(), 0, os.SEEK_CUR) == 7
