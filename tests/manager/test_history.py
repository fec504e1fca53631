"""Going back to an earlier step, and a second run in one folder."""

import itertools
import os
import shutil
import warnings

import numpy as np
import pytest
from support import disk_store, faults  # noqa: F401
from support.processes import in_fresh_process, run_python
from support.steps import contents, holds, names_in, save_steps, state

import portackpt
from portackpt import CheckpointManager, PortackptWarning

pytestmark = pytest.mark.unjudged


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("is_same_run", [True, False])
def test_after_going_back_the_new_step_is_resumed_and_the_old_ones_stay_whole(
    directory, background, is_same_run
):
    manager = save_steps(CheckpointManager(directory, 3, background=background), [1, 2, 3])
    old = {step: contents(manager.path(step)) for step in (2, 3)}
    if not is_same_run:
        manager = CheckpointManager(directory, 3, background=background)
    portackpt.restore(state(0), manager.path(1))
    with pytest.warns(PortackptWarning, match=r"\(2, 3\).*aside-1\.step-000000003\.h5") as seen:
        manager.save(2, state(22))
    assert len(seen) == 1
    assert CheckpointManager(directory).restore_latest(target := state(0)) == 2
    assert holds(target, 22)
    assert save_steps(manager, [2, 3, 4, 5, 6]).steps() == [4, 5, 6]
    for step, data in old.items():
        assert contents(f"{directory}/aside-1.step-00000000{step}.h5") == data


@pytest.mark.parametrize("steps", [{1: 0.1}, {1: 0.1, 2: 0.5}])
def test_a_second_run_overwrites_nothing_and_inherits_no_best_step(directory, steps):
    save_steps(CheckpointManager(directory, keep_best=1), steps)
    manager = CheckpointManager(directory, keep_best=1)
    with pytest.warns(PortackptWarning, match="saving step 1 sets aside"):
        manager.save(1, state(11), metric=0.9)
    assert save_steps(manager, {2: 0.8}).steps() == [2]
    assert holds(portackpt.load(f"{directory}/aside-1.step-000000001.h5"), 1)


def test_a_step_that_another_manager_has_saved_since_is_not_this_ones_to_replace(directory):
    first, second = save_steps(CheckpointManager(directory), [1]), CheckpointManager(directory)
    second.restore_latest(state(0))
    second.save(1, {"of": "the second"})
    with pytest.warns(PortackptWarning, match="sets aside"):
        save_steps(first, [1])
    assert portackpt.load(f"{directory}/aside-1.step-000000001.h5") == {"of": "the second"}


def test_the_remedy_brings_a_step_back_and_sets_the_other_line_aside(directory):
    manager = save_steps(CheckpointManager(directory), [1, 2, 3])
    with pytest.warns(PortackptWarning, match="`restore` it and save it"):
        manager.save(2, state(22))
    save_steps(manager, [3, 4])
    portackpt.restore(target := state(0), f"{directory}/aside-1.step-000000002.h5")
    with pytest.warns(PortackptWarning, match=r"aside-2\.step-000000004\.h5"):
        manager.save(2, target)
    target = state(0)
    assert manager.restore_latest(target) == 2
    assert holds(target, 2)
    assert holds(portackpt.load(f"{directory}/aside-2.step-000000002.h5"), 22)


def test_a_cache_in_front_shows_the_new_history(tmp_path):
    manager = save_steps(CheckpointManager(f"simplecache::memory://{tmp_path.name}"), [1, 2])
    assert manager.restore_latest(state(0)) == 2
    with pytest.warns(PortackptWarning, match="sets aside"):
        manager.save(1, state(11))
    manager.save(2, state(22))
    assert manager.steps() == [1, 2]
    assert all(holds(portackpt.load(manager.path(step)), 11 * step) for step in (1, 2))


def test_a_link_under_a_steps_name_is_set_aside_and_its_target_is_left_alone(tmp_path):
    other = save_steps(CheckpointManager(tmp_path / "other"), [1])
    manager = CheckpointManager(tmp_path / "run")
    os.symlink("../other/step-000000001.h5", manager.path(1))
    with pytest.warns(PortackptWarning, match="sets aside"):
        manager.save(1, state(11))
    manager.wait()
    for path in (other.path(1), tmp_path / "run/aside-1.step-000000001.h5"):
        assert holds(portackpt.load(path), 1)


@pytest.mark.parametrize("background", [True, False])
def test_a_save_that_fails_sets_nothing_aside(directory, background):
    manager = save_steps(CheckpointManager(directory, background=background), [1, 2])
    before = names_in(directory)
    with pytest.warns(PortackptWarning), pytest.raises(portackpt.UnsupportedError):
        manager.save(1, {"f": lambda: 0})
    assert names_in(directory) == before


def tree(number):
    return {"frozen": np.arange(2000.0), "number": number}


def kill_while_going_back(top, scheme, step, parts):
    """How often the folder then resumed the old line of history, and how often the new one."""
    warnings.simplefilter("ignore", PortackptWarning)
    folder, options = top / "run", {"incremental": True, "background": False}
    with CheckpointManager(top / "old", **options) as manager:
        for each in (1, 2, 3):
            manager.save(each, tree(each), metric=-each)
    outcomes = []

    def go_back():
        CheckpointManager(url, **options).save(step, tree(77), metric=0)

    for line in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        url = f"{scheme}{shutil.copytree(top / 'old', folder)}"
        if not faults.killed(go_back, line, parts):
            return outcomes.count(3), outcomes.count(77)
        unlisted = CheckpointManager(url).path(step)
        manager = CheckpointManager(url, 1, **options)
        latest = manager.restore_latest(target := tree(0))
        outcomes.append(target["number"])
        expected = {3: ([1, 2, 3], 3), 77: (list(range(1, step + 1)), 1)}[outcomes[-1]]
        assert (manager.steps(), manager.best_step()) == expected
        assert portackpt.load(manager.path(latest))["number"] == outcomes[-1]
        assert unlisted == manager.path(step)
        with manager:
            manager.save(latest + 1, tree(0))
        asides = {portackpt.load(path)["number"] for path in folder.glob("aside-1.*")}
        assert asides == (set(range(step, 4)) if outcomes[-1] == 77 else set())
        assert not list(folder.glob("incoming*"))
    raise AssertionError


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "step"), [("", 2), ("diskstore://", 1)])
def test_a_kill_while_going_back_leaves_the_old_history_or_the_new_one(tmp_path, scheme, step):
    parts = ("_tools/manager/history", "_storage/copies" if scheme else "_file/writer")
    old, new = in_fresh_process(kill_while_going_back, tmp_path, scheme, step, parts)
    assert old > 10
    assert new > 10


@pytest.mark.parametrize(
    ("first", "count"), [(0, 4), pytest.param(4, 30, marks=pytest.mark.slow)], ids=str
)
def test_random_histories_of_a_folder_follow_the_model(first, count):
    done = run_python("-m", "support.folder_model", "--first", first, "--histories", count)
    assert done.stdout.startswith(f"{count} histories, {30 * count} actions")
