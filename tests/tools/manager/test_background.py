import errno
import subprocess
import sys
import threading

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.processes import TIMEOUT, run_python
from support.steps import going_on, holds, names_in, save_steps, state

import portackpt
from portackpt import CheckpointManager, PortackptWarning


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}"


def fail(monkeypatch, method, ending=""):
    original = getattr(MemoryFileSystem, method)

    def call(self, path, *arguments, **options):
        if path.endswith(ending):
            raise OSError(errno.ENOSPC, "no room")
        return original(self, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, method, call)


def test_training_goes_on_and_the_old_file_stays_while_the_new_one_is_written(url, monkeypatch):
    manager = save_steps(CheckpointManager(url, keep_last=1), [1])
    go_on, opening = threading.Event(), MemoryFileSystem._open

    def held(*arguments, **options):
        assert go_on.wait(TIMEOUT)
        return opening(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", held)
    tree = state(2)
    manager.save(2, tree)
    tree["last"].zero_()
    during = names_in(url)
    go_on.set()
    assert during == ["step-000000001.h5"]
    assert manager.steps() == [2]
    assert holds(portackpt.load(manager.path(2)), 2)


@pytest.mark.parametrize(
    "then",
    [
        lambda manager: manager.wait(),
        lambda manager: manager.save(3, state(3)),
        lambda manager: manager.restore_latest(state(0)),
        lambda manager: manager.__exit__(None, None, None),
    ],
)
def test_a_failed_save_deletes_nothing_and_is_raised_once_by_the_next_call(url, monkeypatch, then):
    manager = save_steps(CheckpointManager(url, keep_last=1), [1])
    with monkeypatch.context() as patch:
        fail(patch, "cp_file")
        manager.save(2, state(2))
        with pytest.raises(OSError, match=r"no room.*step-000000002\.h5"):
            then(manager)
    assert names_in(url) == ["step-000000001.h5"]
    assert save_steps(manager, [3]).steps() == [3]


def test_a_failed_save_does_not_hide_the_error_that_ended_the_run(url, monkeypatch):
    def train():
        with CheckpointManager(url) as manager:
            manager.save(1, state(1))
            raise ZeroDivisionError

    fail(monkeypatch, "cp_file")
    with pytest.warns(PortackptWarning, match="no room"), pytest.raises(ZeroDivisionError):
        train()


@pytest.mark.parametrize("stop", [SystemExit, KeyboardInterrupt])
def test_an_exit_does_not_hide_a_failed_save(url, monkeypatch, stop):
    def save_and_leave():
        with CheckpointManager(url) as manager:
            manager.save(1, state(1))
            raise stop

    fail(monkeypatch, "cp_file")
    with pytest.raises(OSError, match="no room"):
        save_and_leave()


@pytest.mark.parametrize("method", ["rm_file", "cat_file"])
def test_an_old_file_that_cannot_be_read_or_deleted_only_warns(url, monkeypatch, method):
    save_steps(CheckpointManager(url), [1, 2])
    manager = going_on(CheckpointManager(url, keep_last=1))
    with monkeypatch.context() as patch:
        fail(patch, method, "1.h5")
        with pytest.warns(PortackptWarning, match=r"step 3 is saved.*step-000000001\.h5"):
            save_steps(manager, [3])
    assert manager.steps() == [1, 3]
    assert save_steps(manager, [4]).steps() == [4]


@pytest.mark.slow
def test_a_program_that_never_waits_still_saves_and_tidies(tmp_path):
    code = f"""
import portackpt, torch
manager = portackpt.CheckpointManager({str(tmp_path)!r}, keep_last=1)
for step in (1, 2):
    manager.save(step, torch.zeros(1_000_000))
"""
    assert run_python("-c", code).stderr == ""
    assert names_in(tmp_path) == ["step-000000002.h5"]


def test_a_failed_last_save_shows_in_the_status_though_the_blocks_error_is_caught(tmp_path):
    code = f"""
import numpy, portackpt, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    with portackpt.CheckpointManager({str(tmp_path)!r}) as manager:
        manager.save(1, numpy.ones(100_000))
        raise StopIteration
except StopIteration:
    print("caught")
"""
    done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "caught\n")
    assert "failed too" in done.stderr


def test_a_pools_worker_tells_of_a_failed_save_at_once(tmp_path):
    code = f"""
import concurrent.futures, multiprocessing, portackpt
def job():
    concurrent.futures.wait([portackpt.save_async(1, {str(tmp_path / "none/x.h5")!r})])
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply(job)
"""
    assert "none" in run_python("-c", code).stderr
