"""Ctrl-C, judged by the work that follows it. benchmarks/interrupts.py measures the time."""

import errno
import functools
import os
import signal
import threading
import time

import pytest
import torch
from safety.generations import MIB, evict, generation, only_generation
from safety.shim import Rule, delayed, running, spoiled

import portackpt

pytestmark = pytest.mark.unjudged

SIZE = 96 * MIB
BUFFERED = Rule("open_direct", error=errno.EINVAL)


@functools.cache
def large():
    return generation(2, SIZE)


def share_done(work, transfer, *rules):
    """Of the bytes, with Ctrl-C in the first large transfer and a slow disk from then on."""
    names = transfer, f"{transfer}_direct"
    first = {"pread": 3, "pread_direct": 0}  # after the head, the seal and the metadata
    rules += tuple(Rule(n, skip=first.get(n, 0), times=1, signal=signal.SIGINT) for n in names)
    rules += tuple(Rule(name, skip=first.get(name, 0), delay_ms=110) for name in names)
    with spoiled(*rules) as calls, pytest.raises(KeyboardInterrupt):
        work()
    return sum(call.size for call in calls if call.name in names) / SIZE


def interrupt_a_save(file, how):
    portackpt.save(generation(1), file)
    tree = large()["weight"].view(4096, -1).t() if how == "strided" else large()

    def add_to_a_writer():
        with portackpt.Writer(file) as writer:
            writer.add("tree", tree)

    save = functools.partial(portackpt.save, tree, file, fsync=how != "not durable")
    rules = [BUFFERED] if how == "buffered" else []
    share = share_done(add_to_a_writer if how == "writer" else save, "pwrite", *rules)
    return share, only_generation(file)


@pytest.mark.parametrize("how", ["durable", "not durable", "buffered", "strided", "writer"])
def test_ctrl_c_stops_a_save_and_leaves_only_the_old_file(shimmed, file, how):
    share, number = shimmed(interrupt_a_save, file, how)
    assert 0 < share < 0.5
    assert number == 1


def interrupt_a_read(file, how, cold):
    if not file.exists():
        portackpt.save(large(), file, fsync=False)
    if cold:
        evict(file)
    target = {"weight": torch.empty(SIZE // 8, dtype=torch.int64)}
    target["weight"][:1000] = -1
    works = {
        "load": lambda: portackpt.load(file),
        "mapped load": lambda: portackpt.load(file, mmap=True),
        "verify": lambda: portackpt.verify(file),
        "restore": lambda: portackpt.restore(target, file, select="weight"),
    }
    return share_done(works[how], "pread"), target["weight"][:1000].unique().tolist()


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("large") / "run.h5"
    yield file
    file.unlink(missing_ok=True)


@pytest.mark.parametrize("how", ["load", "mapped load", "verify", "restore"])
@pytest.mark.parametrize("cold", [False, True], ids=["warm", "cold"], scope="module")
def test_ctrl_c_stops_a_read(shimmed, large_file, how, cold):
    share, target = shimmed(interrupt_a_read, large_file, how, cold)
    assert 0 < share < 0.5
    assert target == [-1]


def interrupt_the_sync(file):
    portackpt.save(generation(1), file)
    with (
        spoiled(Rule("fsync", signal=signal.SIGINT, delay_ms=50)),
        pytest.raises(KeyboardInterrupt),
    ):
        portackpt.save(generation(2), file)
    return only_generation(file)


def test_ctrl_c_during_the_last_sync_still_keeps_the_old_file(shimmed, file):
    assert shimmed(interrupt_the_sync, file) == 1


def interrupt_a_long_sync(file):
    portackpt.save(generation(1), file)
    with spoiled(Rule("fsync", signal=signal.SIGINT, delay_ms=4000)) as calls:
        with pytest.raises(KeyboardInterrupt):
            portackpt.save(generation(2, 3 * SIZE), file)
        syncing = delayed()
        while running():
            time.sleep(0.05)
    return syncing, only_generation(file), any(c.name == "pwrite_direct" for c in calls)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_disk_to_flush_a_large_file(shimmed, file):
    syncing, number, was_direct = shimmed(interrupt_a_long_sync, file)
    if not was_direct:
        pytest.skip("this file system has no direct I/O")
    assert (syncing, number) == (1, 1)


def most_bytes_between_syncs(file):
    with spoiled(BUFFERED) as calls:
        portackpt.save([large()["weight"], large()["weight"][1:].flip(0)], file)
    file.unlink()
    runs = [0]
    for call in calls:
        if call.name == "fsync":
            runs.append(0)
        runs[-1] += call.size * (call.name == "pwrite")
    return max(runs), sum(runs)


@pytest.mark.slow
def test_a_sync_cannot_be_interrupted_so_none_has_the_whole_file_to_write(shimmed, file):
    most, total = shimmed(most_bytes_between_syncs, file)
    assert total > 190 * MIB
    assert most < 140 * MIB


def interrupt_a_wait_for_a_pipe(pipe, work, has_reader):
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK) if has_reader else None
    ended, main = threading.Event(), threading.get_ident()

    def raise_once(number, frame):
        if not ended.is_set():
            ended.set()
            raise KeyboardInterrupt

    def press_once_the_core_waits():
        while not ended.wait(0.05):
            if running():
                signal.pthread_kill(main, signal.SIGINT)

    signal.signal(signal.SIGINT, raise_once)
    presser = threading.Thread(target=press_once_the_core_waits)
    presser.start()
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(generation(1, MIB), pipe) if work == "save" else portackpt.load(pipe)
    presser.join()
    if has_reader:
        os.close(reader)
    return pipe.is_fifo()


@pytest.mark.parametrize(("work", "has_reader"), [("save", False), ("save", True), ("load", False)])
def test_ctrl_c_ends_the_wait_for_the_other_end_of_a_pipe(shimmed, file, work, has_reader):
    assert shimmed(interrupt_a_wait_for_a_pipe, file, work, has_reader)
