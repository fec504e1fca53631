"""Threads, forks and exits in the middle of a save or a load."""

import gc
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safety.generations import MIB, evict, generation, number_of, only_generation
from safety.shim import Rule, delayed, spoiled
from support.processes import TIMEOUT, in_fresh_process, run_python

import portackpt
from portackpt import _core
from portackpt._api.save import encode

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads"),
]


def in_a_child(work):
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # as a DataLoader's worker does, since OpenMP cannot fork
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


class Pause:
    """A `progress` that holds its thread inside the core."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def __call__(self, *progress):
        self.reached.set()
        assert self.over.wait(TIMEOUT)


def test_threads_that_save_to_one_path_leave_one_whole_checkpoint(file):
    def save_and_load(number):
        portackpt.save(generation(number, MIB + 99), file, fsync=number % 2 == 0)
        return number_of(portackpt.load(file))

    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(save_and_load, range(32)))
    assert only_generation(file) in seen
    assert gc.isenabled()


def test_threads_share_a_checkpoint(file):
    portackpt.save(tree := generation(1, 4 * MIB), file)
    evict(file)
    parts = [slice(start, start + 50_000) for start in range(0, 500_000, 20_000)]
    with portackpt.open(file) as checkpoint, ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda part: checkpoint.tensor("weight", part), parts))
    assert all(map(torch.equal, read, (tree["weight"][part] for part in parts)))


def test_threads_share_a_writer(file):
    with portackpt.Writer(file) as writer, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: writer.add(f"all/part{n}", generation(n, MIB)), range(16)))
    loaded = portackpt.load(file)["all"]
    assert [number_of(loaded[f"part{n}"]) for n in range(16)] == list(range(16))


def test_the_cores_writer_refuses_a_second_thread_and_is_not_closed_under_the_first(file):
    writer, pause = _core.Writer(bytes(file), False, 64), Pause()
    data = torch.ones(100_000)
    writer.add(encode(data, None, ()), True)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(writer.write, [(data.data_ptr(), data.nbytes)], pause)
        assert pause.reached.wait(TIMEOUT)
        try:
            with pytest.raises(ValueError, match="in use by another thread"):
                writer.commit()
            writer.close()
        finally:
            pause.over.set()
    writing.result()
    assert not os.listdir(file.parent)


def fork_during(file, work):
    portackpt.save(generation(1, MIB), file)
    pause, own = Pause(), file.with_name("child.h5")
    works = {
        "save": lambda: portackpt.save(generation(2, MIB), file, progress=pause),
        "save_async": lambda: portackpt.save_async(generation(2), file, progress=pause).result(),
        "load": lambda: number_of(portackpt.load(file, progress=pause)),
    }

    def child():
        assert gc.isenabled()
        assert number_of(portackpt.load(file)) == 1
        portackpt.save_async(generation(3), own).result()
        assert number_of(portackpt.load(own)) == 3
        own.unlink()
        gc.collect()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(works[work])
        try:
            assert pause.reached.wait(TIMEOUT)
            in_a_child(child)
        finally:
            pause.over.set()
    working.result()
    return only_generation(file)


@pytest.mark.parametrize(("work", "number"), [("save", 2), ("save_async", 2), ("load", 1)])
def test_a_fork_in_the_middle_disturbs_neither_the_parent_nor_the_child(file, work, number):
    assert in_fresh_process(fork_during, file, work) == number


def fork_during_direct_reads(file):
    portackpt.save(generation(1, 16 * MIB), file)
    evict(file)

    def child():
        assert delayed() == 0

    with spoiled(Rule("pread_direct", delay_ms=150)) as calls, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(portackpt.load, file)
        while not delayed() and not loading.done():
            time.sleep(0.001)
        in_a_child(child)
    return number_of(loading.result()), any(call.name == "pread_direct" for call in calls)


def test_a_fork_waits_for_direct_transfers_which_it_could_corrupt(shimmed, file):
    number, was_direct = shimmed(fork_during_direct_reads, file)
    assert number == 1
    if not was_direct:
        pytest.skip("this file system has no direct I/O")


def inherit_a_writer(file, to_path):
    with open(file, "wb", buffering=0) as opened:
        writer = portackpt.Writer(file if to_path else opened)
        writer.add("first", generation(1, MIB))
        refused = pytest.raises(portackpt.UnsupportedError, match=r"run\.h5: .* through a fork")

        def add():
            with refused:
                writer.add("second", generation(9, MIB))

        def leave_the_block():
            with refused, writer:
                pass

        for work in (add, leave_the_block, writer.discard):
            in_a_child(work)
            with pytest.raises(portackpt.FormatError):
                portackpt.verify(file)
        writer.add("second", generation(2, MIB))
        writer.commit()
    return [number_of(tree) for tree in portackpt.load(file).values()]


@pytest.mark.parametrize("to_path", [True, False], ids=["path", "file object"])
def test_a_child_can_neither_write_commit_nor_discard_its_parents_writer(file, to_path):
    assert in_fresh_process(inherit_a_writer, file, to_path) == [1, 2]


def inherit_a_future(file):
    pause = Pause()
    future = portackpt.save_async(generation(1), file, progress=pause)

    def child():
        with pytest.raises(portackpt.UnsupportedError, match="only the parent"):
            future.result()

    try:
        in_a_child(child)
    finally:
        pause.over.set()
    future.result()
    return only_generation(file)


def test_a_child_is_told_that_it_cannot_wait_for_its_parents_save(file):
    assert in_fresh_process(inherit_a_future, file) == 1


class Rows(torch.utils.data.Dataset):
    def __init__(self, checkpoint):
        self.checkpoint = checkpoint

    def __len__(self):
        return 64

    def __getitem__(self, row):
        return self.checkpoint.tensor("weight", slice(1000 * row, 1000 * row + 1000))


def train_from(file, to_path):
    portackpt.save(generation(1, MIB), file)
    pause = Pause()
    with open(file, "rb") as opened, portackpt.open(file if to_path else opened) as checkpoint:
        saving = portackpt.save_async(generation(2, MIB), file, progress=pause)
        try:
            assert pause.reached.wait(TIMEOUT)
            options = {"batch_size": 4, "num_workers": 2, "multiprocessing_context": "fork"}
            rows = torch.cat(list(torch.utils.data.DataLoader(Rows(checkpoint), **options)))
        finally:
            pause.over.set()
        saving.result()
    assert torch.equal(rows.flatten(), torch.arange(64_000) + 1)
    return only_generation(file)


@pytest.mark.parametrize("to_path", [True, False], ids=["path", "file object"])
def test_forked_workers_read_an_inherited_checkpoint_while_it_is_saved_over(file, to_path):
    assert in_fresh_process(train_from, file, to_path) == 2


# Without torch, so that what is tested is only this library's way of ending.
EXIT_IN_A_CHILD_THEN_UNDER_THREADS = """
import io, os, sys, threading, time
from portackpt import _core, verify

path = sys.argv[1]
writer = _core.Writer(os.fsencode(path), False, 64)
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
print(len(os.listdir(os.path.dirname(path))))
writer.close()

def for_ever(make):
    while True:
        verify(make())

class Slow(io.BytesIO):
    def readinto(self, into):
        time.sleep(0.001)
        return super().readinto(into)

data = open(path, "rb").read()
for make in (lambda: path, lambda: Slow(data)):
    verify(make())
    threading.Thread(target=for_ever, args=(make,), daemon=True).start()

class Last:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)  # so that the threads ask for the GIL while Python ends

sys.last = Last()
time.sleep(0.05)
"""


def test_a_childs_exit_leaves_the_temporary_file_and_a_daemon_thread_does_not_abort_one(file):
    portackpt.save(generation(1, 4 * MIB), file)
    done = run_python("-c", EXIT_IN_A_CHILD_THEN_UNDER_THREADS, file)
    assert (done.stdout, done.stderr) == ("2\n", "")
    assert only_generation(file) == 1
