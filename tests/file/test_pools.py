"""A pool that has run out of threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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
