import concurrent.futures
import errno
import multiprocessing
import os
import signal
import time
from signal import SIGTERM, SIGUSR1

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.processes import TIMEOUT
from support.ranks import on_ranks

from portackpt import CheckpointManager


@pytest.fixture(autouse=True)
def heard():
    """What reached the handlers that were there before the manager's."""
    heard = []
    before = {n: signal.signal(n, lambda n, _: heard.append(n)) for n in (SIGTERM, SIGUSR1)}
    yield heard
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1])
def test_a_signal_only_sets_the_flag_until_the_block_ends(tmp_path, heard, number):
    with CheckpointManager(tmp_path, stop_signals=[SIGTERM, SIGUSR1, SIGTERM]) as manager:
        assert manager.should_stop() is False
        signal.raise_signal(number)
        assert manager.should_stop() is True
        assert manager.should_stop() is True
        assert heard == manager.steps() == []
    signal.raise_signal(number)
    assert heard == [number]


def test_other_signals_are_left_alone(tmp_path, heard):
    with CheckpointManager(tmp_path) as manager:
        signal.raise_signal(SIGTERM)
        assert not manager.should_stop()
    assert heard == [SIGTERM]


def test_signals_are_caught_before_the_block_and_in_a_second_one(tmp_path, heard):
    manager = CheckpointManager(tmp_path, stop_signals=[SIGTERM])
    signal.raise_signal(SIGTERM)
    for _ in range(2):
        with manager:
            assert manager.should_stop()
            signal.raise_signal(SIGTERM)
    assert heard == []


def test_the_handlers_return_after_the_last_save_even_if_it_fails(tmp_path, heard, monkeypatch):
    def fail(*arguments, **options):
        os.kill(os.getpid(), SIGTERM)
        raise OSError(errno.ENOSPC, "no room")

    monkeypatch.setattr(MemoryFileSystem, "cp_file", fail)
    manager = CheckpointManager(f"memory://{tmp_path.name}", stop_signals=[SIGTERM])
    with pytest.raises(OSError, match="no room"), manager:
        manager.save(1, {"step": 1})
    assert heard == []
    signal.raise_signal(SIGTERM)
    assert heard == [SIGTERM]


@pytest.mark.parametrize("wrong", [signal.SIGKILL, "SIGTERM", 0, 999])
def test_what_cannot_be_caught_is_refused_and_no_handler_stays(tmp_path, heard, wrong):
    with pytest.raises(ValueError, match=r"such as signal\.SIGTERM"):
        CheckpointManager(tmp_path, stop_signals=[SIGUSR1, wrong])
    signal.raise_signal(SIGUSR1)
    assert heard == [SIGUSR1]


def test_a_bare_signal_and_another_thread_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"\[signal\.SIGTERM\]"):
        CheckpointManager(tmp_path, stop_signals=SIGTERM)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert not pool.submit(CheckpointManager, tmp_path).result().should_stop()
        with pytest.raises(ValueError, match="main thread"):
            pool.submit(CheckpointManager, tmp_path, stop_signals=[SIGTERM]).result()


def idle(started):
    started.set()
    for _ in range(100 * TIMEOUT):
        time.sleep(0.01)


def test_a_forked_child_can_still_be_terminated(tmp_path):
    signal.signal(SIGTERM, signal.SIG_DFL)
    forking = multiprocessing.get_context("fork")
    with CheckpointManager(tmp_path, stop_signals=[SIGTERM]) as manager:
        started = forking.Event()
        child = forking.Process(target=idle, args=(started,))
        child.start()
        assert started.wait(TIMEOUT)
        child.terminate()
        child.join()
        assert child.exitcode == -SIGTERM
        assert not manager.should_stop()


def last_step(folder, signalled):
    with CheckpointManager(folder, stop_signals=[SIGTERM]) as manager:
        for step in range(10):
            if signalled.get(torch.distributed.get_rank()) == step:
                signal.raise_signal(SIGTERM)
            if manager.should_stop():
                break
    return step


@pytest.mark.slow
@pytest.mark.parametrize(("signalled", "step"), [({}, 9), ({2: 4}, 4), ({0: 6, 1: 3}, 3)])
def test_all_ranks_stop_at_the_step_at_which_the_first_was_signalled(tmp_path, signalled, step):
    assert on_ranks(3, last_step, tmp_path, signalled) == [step] * 3
