"""A rank is killed after each change to the folder, or at each round, and the next run goes on."""

import datetime
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import support.disk_store  # noqa: F401
import torch.distributed as dist
from support.processes import in_fresh_process

import portackpt
from portackpt import CheckpointManager

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]


def tree(number):
    rank = dist.get_rank() if dist.is_initialized() else 0
    own = np.array([number, rank] * 100)
    return {"frozen": np.arange(4000.0) + rank, "own": own, "number": number}


def forked_ranks(work, *args):
    """The exit status of each of two ranks, which is 3 if it was told of the other's death."""
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(2):
            if child := os.fork():
                children.append(child)
                continue
            try:
                place = {"rank": rank, "world_size": 2, "timeout": datetime.timedelta(0, 30)}
                dist.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
                work(*args)
                os._exit(0)
            except BaseException as error:
                if "a rank has died" in str(error):
                    os._exit(3)
                traceback.print_exc()
            finally:
                os._exit(1)
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def kill_at(number, folder):
    """Rank 0 dies once it has seen so many changes to the folder, and rank 1 at that round."""
    counter, rank = itertools.count(), dist.get_rank()

    def contents():
        return sorted(folder.rglob("[!t]*"))  # without the object store's unfinished uploads

    def watch(frame, event, argument):
        nonlocal last
        if rank == 1:
            is_moment = event == "call" and frame.f_code.co_name == "_round"
        elif event == "c_return" and argument.__name__ in CHANGES:
            is_moment, last = (now := contents()) != last, now
        else:
            return
        if is_moment and next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    last = contents()
    threading.setprofile(watch)
    sys.setprofile(watch)


CHANGES = {"mkdir", "rename", "link", "unlink", "remove", "rmdir", "commit", "close"}


def manager_of(url, **options):
    return CheckpointManager(url, 2, incremental=True, collective=True, **options)


def begin(url):
    with manager_of(url) as manager:
        for step in (1, 2):
            manager.save(step, tree(step))


def save_until_killed(url, folder, step, victim, number):
    # A rank that dies before it has connected is missed only after the group's timeout.
    portackpt.save_async(0, folder.with_name("first"), fsync=False, collective=True).result()
    with manager_of(url) as manager:
        manager.restore_latest(tree(0), exclude="frozen")
        if dist.get_rank() == victim:
            kill_at(number, folder)
        manager.save(step, tree(77))


def go_on(url, step, outcomes):
    with manager_of(url, background=False) as manager:
        latest = manager.restore_latest(target := tree(0), exclude="frozen")
        assert (latest, target["number"]) in [(2, 2), (step, 77)]
        assert target["own"][0] == target["number"]
        for each in manager.steps():
            portackpt.verify(manager.path(each))
        manager.save(10, tree(10))
    if dist.get_rank() == 0:
        with open(outcomes, "a") as file:
            print(target["number"], file=file)


def kill_everywhere(top, scheme, step, victim, from_files):
    """The number in the tree that each next run resumed."""
    warnings.simplefilter("ignore", portackpt.PortackptWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder, outcomes = top / "run", top / "outcomes"
    if from_files:
        begin(top / "old")
    else:
        assert forked_ranks(begin, top / "old") == [0, 0]
    for number in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        url = f"{scheme}{shutil.copytree(top / 'old', folder)}"
        statuses = forked_ranks(save_until_killed, url, folder, step, victim, number)
        if statuses == [0, 0]:
            return list(map(int, outcomes.read_text().split()))
        assert statuses[victim] == -signal.SIGKILL
        assert statuses[1 - victim] in (0, 3)
        assert forked_ranks(go_on, url, step, outcomes) == [0, 0], number
        check_tidy(folder, is_store=bool(scheme))
        asides = {portackpt.load(path)["number"] for path in checkpoints(folder, "aside-*")}
        is_back = outcomes.read_text().endswith("77\n") and (step == 1 or from_files)
        assert asides - {77} == (set(range(step, 3)) if is_back else set()), number
    raise AssertionError


def checkpoints(folder, pattern):
    """This object store keeps empty directories, which no real one has."""
    return [path for path in folder.glob(pattern) if path.is_file() or any(path.iterdir())]


def check_tidy(folder, is_store):
    """The store's own unfinished uploads begin with "tmp"."""
    found = checkpoints(folder, "[!.t]*") if is_store else list(folder.glob("[!.]*"))
    assert not [path for path in found if not path.name.startswith(("step-", "aside-"))]
    for path in filter(Path.is_dir, found):
        with portackpt.open(path) as checkpoint:
            parts = checkpoint._file.facts.parts
        assert sorted(map(str, path.iterdir())) == sorted(parts)


@pytest.mark.parametrize(
    ("scheme", "step", "victim", "from_files"),
    [
        pytest.param("", 3, 0, False, id="saving and deleting"),
        pytest.param("", 3, 1, False, id="another rank"),
        pytest.param("", 2, 0, False, id="replacing"),
        pytest.param("", 2, 0, True, id="replacing a file"),
        pytest.param("", 1, 0, False, id="setting aside"),
        pytest.param("diskstore://", 1, 0, False, id="setting aside on an object store"),
    ],
)
def test_a_kill_leaves_the_old_step_or_the_new_one_and_the_next_run_tidies_up(
    tmp_path, scheme, step, victim, from_files
):
    outcomes = in_fresh_process(kill_everywhere, tmp_path, scheme, step, victim, from_files)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {2, 77}


def save_over_a_file(folder, number):
    if dist.get_rank() == 0:
        kill_at(number, folder)
    portackpt.save(tree(2), folder / "last.h5", collective=True)


def kill_while_replacing_a_file(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for number in itertools.count():
        shutil.rmtree(folder)
        folder.mkdir()
        portackpt.save(tree(1), folder / "last.h5")
        if forked_ranks(save_over_a_file, folder, number) == [0, 0]:
            return number
        assert portackpt.load(folder / "last.h5", select="number")["number"] in (1, 2)
        assert forked_ranks(save_over_a_file, folder, None) == [0, 0]
        assert os.listdir(folder) == ["last.h5"]
    raise AssertionError


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps a file and a directory")
def test_a_kill_while_a_directory_replaces_a_file_leaves_one_of_them(tmp_path):
    assert in_fresh_process(kill_while_replacing_a_file, tmp_path) > 2
