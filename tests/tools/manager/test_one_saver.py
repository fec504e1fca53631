import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from support.processes import TIMEOUT
from support.steps import going_on, holds, names_in, save_steps, state

import portackpt
from portackpt import CheckpointManager

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.unjudged

# Its worker, as a DataLoader's may, lives on after it until the input is closed.
SAVER = """
import os, sys, portackpt
manager = portackpt.CheckpointManager(sys.argv[1], background=False)
try:
    manager.save(int(sys.argv[2]), 0)
except BlockingIOError:
    sys.exit(print("refused"))
if not os.fork():  # the worker reports, so it has begun to run by then
    print("saved", flush=True)
sys.stdin.read()
"""


def saver(folder, step):
    command = [sys.executable, "-c", SAVER, folder, str(step)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def outcome_elsewhere(folder, step):
    return saver(folder, step).communicate(timeout=TIMEOUT)[0].strip()


def test_a_second_process_may_read_but_not_save_until_the_first_is_killed(tmp_path):
    with saver(tmp_path, 1) as first:
        assert first.stdout.readline() == "saved\n"
        manager = CheckpointManager(tmp_path)
        assert (manager.steps(), portackpt.load(manager.path(1))) == ([1], 0)
        for step in (1, 2):
            with pytest.raises(BlockingIOError, match=f"another process.*{tmp_path.name}"):
                manager.save(step, state(step))
        del manager
        assert names_in(tmp_path) == ["step-000000001.h5"]
        assert ".portackpt.lock" in os.listdir(tmp_path)
        first.send_signal(signal.SIGKILL)
        first.wait()
        assert save_steps(CheckpointManager(tmp_path), [2]).steps() == [1, 2]


def test_a_new_manager_takes_over_and_holds_the_folder_until_its_block_ends(tmp_path):
    old = save_steps(CheckpointManager(tmp_path), [1])
    with CheckpointManager(tmp_path) as new:
        save_steps(going_on(new), [2])
        old.__exit__(None, None, None)
        assert outcome_elsewhere(tmp_path, 3) == "refused"
    assert ".portackpt.lock" not in os.listdir(tmp_path)
    assert new.restore_latest(state(0)) == 2
    assert outcome_elsewhere(tmp_path, 3) == "saved"


def test_a_new_manager_waits_for_the_old_ones_save(directory, file):
    go_on = threading.Event()
    portackpt.save_async(state(0), file, progress=lambda *_: go_on.wait(TIMEOUT))
    CheckpointManager(directory).save(1, state(1))
    threading.Timer(0.1, go_on.set).start()
    assert CheckpointManager(directory).restore_latest(target := state(0)) == 1
    assert holds(target, 1)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
def test_a_disk_without_locks_still_saves(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with CheckpointManager(tmp_path, 1) as manager:
        save_steps(manager, [1, 2])
    assert os.listdir(tmp_path) == ["step-000000002.h5"]


def test_the_lock_outlasts_a_copy_of_the_folder_and_a_pickled_manager(tmp_path):
    with save_steps(CheckpointManager(tmp_path / "run"), [1]) as manager:
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        with pickle.loads(pickle.dumps(manager)) as copy:
            assert copy.steps() == [1]
        assert outcome_elsewhere(tmp_path / "run", 2) == "refused"


def test_a_link_under_the_locks_name_creates_nothing_outside(tmp_path):
    manager = CheckpointManager(tmp_path / "run")
    (tmp_path / "run/.portackpt.lock").symlink_to("../outside")
    assert save_steps(manager, [1]).steps() == [1]
    assert not (tmp_path / "outside").exists()


def test_a_lock_file_that_only_its_maker_may_write_stops_another_user(tmp_path, monkeypatch):
    def as_another_user(path, flags, *more, open=os.open):
        if flags & os.O_RDWR:
            raise PermissionError(errno.EACCES, "not yours")
        return open(path, flags, *more)

    with open(tmp_path / ".portackpt.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        monkeypatch.setattr(os, "open", as_another_user)
        with pytest.raises(BlockingIOError, match="another process"):
            CheckpointManager(tmp_path).save(1, 1)
