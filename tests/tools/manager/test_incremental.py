import errno
import multiprocessing
import os
import random
import shutil
import signal
import time
from collections import Counter

import fsspec
import h5py
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.bases import base_of, change_keeping_crc, flip_in
from support.processes import TIMEOUT
from support.steps import contents, going_on, names_in, rewrite
from support.trees import assert_same

import portackpt
from portackpt import CheckpointManager, PortackptWarning
from portackpt._storage import folders, streams

pytestmark = pytest.mark.unjudged

KILLS = int(os.environ.get("PORTACKPT_KILLS", 40))


def state(step):
    """Most of it changes only at every tenth step."""
    frozen = torch.arange(30_000.0) + step // 10
    return {"frozen": frozen, "adapter": torch.full((2000,), float(step)), "step": step}


def run(directory, steps, *rules, incremental=True, **options):
    with CheckpointManager(directory, *rules, incremental=incremental, **options) as manager:
        going_on(manager)
        for step in steps:
            manager.save(step, state(step), metric=abs(step - 2))
    return manager


def bases(manager):
    """The step of the base of each step, after checking that all can be restored."""
    found = {}
    for step in manager.steps():
        portackpt.restore(target := state(999), manager.path(step))
        assert_same(target, state(step))
        found[step] = (name := base_of(manager.path(step))) and int(name[5:-3])
    return found


def remove(url):
    system, path = fsspec.core.url_to_fs(url)
    system.rm_file(path)


@pytest.mark.parametrize("background", [True, False])
def test_a_base_stays_exactly_as_long_as_it_is_needed_across_restarts(directory, background):
    def after(*steps):
        return bases(run(directory, steps, 2, background=background))

    assert after(1, 2, 3) == {1: None, 2: 1, 3: 1}
    assert after(4) == {1: None, 3: 1, 4: 1}
    assert after(10) == {1: None, 4: 1, 10: None}
    assert after(11) == {10: None, 11: 10}
    assert [name[:15] for name in names_in(directory)] == [
        ".portackpt.base",
        "step-000000010.",
        "step-000000011.",
    ]


def test_the_best_step_keeps_its_base_also_under_a_manager_that_makes_none(directory):
    run(directory, [1, 2, 3], keep_best=1)
    manager = run(directory, [4, 5], keep_best=1, incremental=False)
    assert bases(manager) == {1: None, 2: 1, 5: None}
    assert bases(run(directory, [6], 1, incremental=False)) == {6: None}


@pytest.mark.parametrize(("changing", "base"), [(5000, "step-000000001.h5"), (5001, None)])
def test_references_pay_while_half_of_the_data_is_unchanged(tmp_path, changing, base):
    with CheckpointManager(tmp_path, incremental=True) as manager:
        for step in (1, 2):
            manager.save(step, [torch.ones(5000), torch.randn(changing)])
    assert base_of(manager.path(2)) == base


def test_a_change_that_keeps_the_checksum_is_saved(directory):
    manager, tree = run(directory, [1, 2]), state(3)
    change_keeping_crc(tree["frozen"], 50_000)
    manager.save(3, tree)
    target = state(0)
    assert manager.restore_latest(target) == 3
    assert_same(target, tree)


@pytest.mark.parametrize("loss", [remove, lambda url: flip_in(url, "frozen", 100_000)])
def test_after_the_base_is_lost_the_next_step_is_whole(directory, loss):
    manager = run(directory, [1, 2])
    loss(manager.path(1))
    for step in (3, 4):
        manager.save(step, state(step))
    target = state(0)
    assert manager.restore_latest(target) == 4
    assert_same(target, state(4))
    assert [base_of(manager.path(step)) for step in (3, 4)] == [None, "step-000000003.h5"]


def test_a_run_resumes_from_before_a_damaged_base_and_can_pass_it(directory):
    flip_in(run(directory, [1, 2, 10, 11]).path(10), "frozen")
    manager = CheckpointManager(directory, incremental=True)
    with pytest.warns(PortackptWarning, match="is damaged.*step-000000010.h5"):
        assert manager.restore_latest(state(0)) == 2
    with pytest.warns(PortackptWarning, match="sets aside"):
        manager.save(10, state(10))
    manager.save(12, state(12))
    assert bases(manager) == {1: None, 2: 1, 10: None, 12: 10}


@pytest.mark.parametrize("step", [1, 2])
def test_steps_that_are_set_aside_keep_their_base(directory, step):
    manager = run(directory, [1, 2, 3], 3)
    with pytest.warns(PortackptWarning, match=f"saving step {step} sets aside"):
        manager.save(step, state(77))
    manager.wait()
    assert_same(portackpt.load(manager.path(step)), state(77))
    run(directory, [80, 90], 1)
    for each in range(step, 4):
        assert_same(portackpt.load(f"{directory}/aside-1.step-00000000{each}.h5"), state(each))


def test_the_latest_step_can_be_saved_again(directory):
    assert bases(run(directory, [1, 1, 2, 2], 1)) == {1: None, 2: 1}


@pytest.mark.parametrize("name", ["best.h5", "best", "step-000000003.h5"])
def test_a_copy_in_the_folder_keeps_its_base(tmp_path, name):
    shutil.copy(run(tmp_path, [1, 2]).path(2), tmp_path / name)
    run(tmp_path, [10], 1)
    assert_same(portackpt.load(tmp_path / name), state(2))
    (tmp_path / name).unlink()
    assert bases(run(tmp_path, [11], 1)) == {10: None, 11: 10}


def test_a_base_that_is_renamed_still_serves_and_is_never_deleted(tmp_path):
    os.rename(run(tmp_path, [1, 2, 3]).path(1), tmp_path / "for good.h5")
    manager = run(tmp_path, [4], 2)
    assert (manager.steps(), base_of(manager.path(4))) == ([3, 4], "for good.h5")
    target = state(0)
    assert manager.restore_latest(target) == 4
    assert_same(target, state(4))
    run(tmp_path, [10], 1)
    assert names_in(tmp_path) == ["for good.h5", "step-000000010.h5"]


def test_a_step_whose_base_is_now_another_checkpoint_is_passed_over_until_that_returns(directory):
    manager = run(directory, [1, 2, 10])
    assert manager.best_step() == 2
    sound, other = contents(manager.path(1)), contents(manager.path(10))
    rewrite(manager.path(1), lambda _: other)
    for each in (manager, CheckpointManager(directory)):
        assert (each.best_step(), each.steps()) == (10, [1, 10])
    rewrite(manager.path(1), lambda _: sound)
    assert manager.best_step() == 2


@pytest.mark.parametrize(
    ("owner", "function"), [(folders.LocalFolder, "remove"), (streams, "open_source")]
)
def test_a_step_that_cannot_be_removed_or_read_keeps_its_base(
    tmp_path, monkeypatch, owner, function
):
    run(tmp_path, [1, 2])
    original = getattr(owner, function)

    def failing(*arguments):
        if str(arguments[-1]).endswith("02.h5"):
            raise OSError(errno.EIO, "try again")
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, function, failing)
        with pytest.warns(PortackptWarning, match="older files may be left"):
            manager = run(tmp_path, [10], 1, incremental=False)
    assert bases(manager) == {1: None, 2: 1, 10: None}
    assert bases(run(tmp_path, [11], 1)) == {10: None, 11: 10}


def fail_to_open(patch, ending, code):
    original = streams.open_source

    def failing(f):
        if str(f).endswith(ending):
            raise OSError(code, os.strerror(code), str(f))
        return original(f)

    patch.setattr(streams, "open_source", failing)


def test_a_step_that_is_listed_but_not_found_for_a_while_keeps_its_base(tmp_path, monkeypatch):
    run(tmp_path, [1, 2])
    with monkeypatch.context() as patch:
        fail_to_open(patch, "02.h5", errno.ENOENT)
        with pytest.warns(PortackptWarning, match="older files may be left"):
            manager = run(tmp_path, [10], 1)
    assert bases(manager) == {1: None, 2: 1, 10: None}


def test_a_copy_that_cannot_be_read_keeps_its_base_and_says_so(tmp_path, monkeypatch):
    shutil.copy(run(tmp_path, [1, 2]).path(2), tmp_path / "best.h5")
    with monkeypatch.context() as patch:
        fail_to_open(patch, "best.h5", errno.EACCES)
        with pytest.warns(PortackptWarning, match=r"older files may be left.*best\.h5"):
            manager = run(tmp_path, [10], 1)
        with pytest.warns(PortackptWarning):
            assert run(tmp_path, [20], 1).steps() == [1, 20]
        portackpt.save(state(77), manager.path(1))
    assert_same(portackpt.load(tmp_path / "best.h5"), state(2))


def test_a_step_that_was_edited_keeps_its_base_until_it_is_sealed(tmp_path):
    with h5py.File(edited := run(tmp_path, [1, 2]).path(2), "r+") as file:
        file.attrs["note"] = "looked at"
        file.attrs.update({f"remark {number}": "x" * 200 for number in range(20)})
    for mark in tmp_path.glob(".portackpt.base-*"):
        mark.unlink()
    portackpt.save(state(77), run(tmp_path, [10], 1, incremental=False).path(1))
    portackpt.convert(edited, edited, accept_edits=True)
    assert_same(portackpt.load(edited), state(2))
    (tmp_path / "step-000000001.h5").unlink()
    assert bases(run(tmp_path, [11], 1)) == {10: None, 11: 10}
    assert not list(tmp_path.glob("base-*"))


def test_a_new_file_in_the_place_of_a_lost_base_does_not_bring_its_steps_back(directory):
    remove(run(directory, [1, 2, 3]).path(1))
    with pytest.warns(PortackptWarning, match="saving step 1 sets aside"):
        CheckpointManager(directory, background=False).save(1, state(1))
    assert bases(CheckpointManager(directory)) == {1: None}


def test_a_reader_whose_step_goes_with_its_base_takes_the_next(tmp_path, monkeypatch):
    run(tmp_path, [1, 2], 1)
    original = streams.open_source

    def overtaken(f):
        if str(f).endswith("01.h5"):
            monkeypatch.undo()
            run(tmp_path, [10], 1)
        return original(f)

    monkeypatch.setattr(streams, "open_source", overtaken)
    assert CheckpointManager(tmp_path).restore_latest(state(0)) == 10


def test_a_remote_base_is_downloaded_once(tmp_path, monkeypatch):
    manager, sizes = run(f"memory://{tmp_path.name}", [1, 2], 2), []
    original = MemoryFileSystem.cat_file

    def counted(*arguments, **options):
        sizes.append(len(data := original(*arguments, **options)))
        return data

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "cat_file", counted)
        manager.save(3, state(3))
        manager.wait()
    assert 0 < sum(sizes) < len(contents(manager.path(1))) / 4
    assert bases(manager) == {1: None, 2: 1, 3: 1}


# The fork server has only imported torch. Deleting is slowed so that many kills land in it.
VICTIM = """
import itertools, runpy, time, warnings
import portackpt
from portackpt._storage.folders import LocalFolder
warnings.simplefilter("ignore")
state, remove = runpy.run_path(tests)["state"], LocalFolder.remove

def slow_remove(folder, name):
    phase.value = b"deleting"
    remove(folder, name)
    time.sleep(0.003)

LocalFolder.remove = slow_remove
manager = portackpt.CheckpointManager(directory, 3, background=background, incremental=True)
first = (manager.restore_latest(state(0)) or 0) + 1
ready.send(first)
for step in itertools.count(first):
    phase.value = b"saving"
    manager.save(step, state(step))
    manager.wait()
    if step % 10 == 0:
        phase.value = b"saving again"
        manager.save(step, state(step))
        manager.wait()
"""


@pytest.mark.slow
def test_after_any_kill_every_listed_step_can_be_restored(tmp_path):
    context, seed = multiprocessing.get_context("forkserver"), random.SystemRandom().getrandbits(32)
    chance, phases, latest = random.Random(seed), Counter(), 0
    for number in range(3 * KILLS):
        if number >= KILLS and phases["deleting"]:
            break
        (reading, ready), phase = context.Pipe(duplex=False), context.RawArray("c", 20)
        names = {"tests": __file__, "directory": tmp_path, "ready": ready, "phase": phase}
        child = context.Process(target=exec, args=(VICTIM, {**names, "background": number % 2}))
        child.start()
        ready.close()
        try:
            assert reading.poll(TIMEOUT)
            assert reading.recv() == latest + 1
            time.sleep(chance.uniform(0, 0.15 if number < KILLS else 1))  # the machine is slow
        finally:
            child.kill()
            child.join()
        assert child.exitcode == -signal.SIGKILL
        phases[phase.value.decode()] += 1
        found = bases(CheckpointManager(tmp_path))
        assert max(found, default=0) >= latest, seed
        latest = max(found, default=0)
    print(f"{seed=} {latest=} {phases}")
    assert phases["saving"]
    assert phases["deleting"]
    manager = run(tmp_path, [10 * latest, 10 * latest + 1], 1)
    _mark, *names = names_in(tmp_path)
    assert names == [os.path.basename(manager.path(each)) for each in bases(manager)]
    assert len(names) == 2
