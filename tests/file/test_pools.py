"""Pools whose threads cannot be started, or are interrupted while they start."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from portackpt._file import pools


def test_work_is_done_once_if_no_thread_can_be_started_for_it():
    done, may_end = [], threading.Event()
    with ThreadPoolExecutor(2) as pool:
        pools.begin(pool, may_end.wait)
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
            wait = pools.begin(pool, done.append, 1)
        may_end.set()
        wait()
    assert done == [1]


def test_no_work_outlives_an_interrupt_that_comes_while_its_thread_starts(monkeypatch):
    start, has_begun, done = threading.Thread.start, threading.Event(), []

    def work():
        has_begun.set()
        time.sleep(0.05)
        done.append(1)

    def interrupted(thread):
        start(thread)
        has_begun.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt), pools.joined(1) as pool:
        pool.submit(work)
    assert done == [1]
