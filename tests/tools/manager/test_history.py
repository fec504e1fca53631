"""Going back to an earlier step, and a second run in one folder."""

import itertools
import os
import shutil
import warnings

import numpy as np
import pytest
from support import disk_store, faults  # noqa: F401
from support.processes import in_fresh_process, run_python
from support.steps import contents, going_on, holds, names_in, save_steps, state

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
    with pytest.warns(PortackptWarning, match="`restore` that file and save it"):
        manager.save(2, state(22))
    save_steps(manager, [3, 4])
    portackpt.restore(target := state(0), f"{directory}/aside-1.step-000000002.h5")
    with pytest.warns(PortackptWarning, match=r"aside-2\.step-000000004\.h5"):
        manager.save(2, target)
    target = state(0)
    assert manager.restore_latest(target) == 2
    assert holds(target, 2)
    assert holds(portackpt.load(f"{directory}/aside-2.step-000000002.h5"), 22)


def scored(directory, **options):
    """Steps 10, 20 and 30, of which 20 is the best."""
    manager = CheckpointManager(directory, 3, keep_best=1, **options)
    for step, metric in {10: 5, 20: 1, 30: 4}.items():
        manager.save(step, state(step), metric=metric, metadata={"epoch": step})
    manager.wait()
    return manager


@pytest.mark.parametrize("run", ["same", "new", "resumed"])
def test_the_steps_after_a_restored_one_are_abandoned_whatever_is_saved_next(directory, run):
    manager, target = scored(directory), state(0)
    if run != "same":
        manager = CheckpointManager(directory, 3, keep_best=1)
    if run == "resumed":
        manager.restore_latest(target)
    portackpt.restore(target, manager.path(10))
    with pytest.warns(PortackptWarning, match=r"\(20, 30\)"):
        manager.save(40, target, metric=9)
    assert (manager.steps(), manager.best_step()) == ([10, 40], 10)
    assert holds(portackpt.load(f"{directory}/aside-1.step-000000020.h5"), 20)


def test_a_restore_for_an_evaluation_abandons_nothing(directory):
    manager, trained = scored(directory), state(40)
    portackpt.restore(state(0), manager.path(20))
    portackpt.restore(trained, manager.path(10), select="first")
    manager.save(40, trained)
    assert manager.steps() == [20, 30, 40]


@pytest.mark.parametrize("read", [portackpt.load, lambda f: portackpt.restore(state(0), f)])
def test_going_back_by_one_step_takes_neither_its_file_nor_its_metric(directory, read):
    manager = save_steps(CheckpointManager(directory), {1: 3, 2: 1})
    manager.restore_latest(state(0))
    read(manager.path(1))
    with pytest.warns(PortackptWarning, match="sets aside"):
        manager.save(2, state(22))
    assert manager.best_step() == 1
    assert holds(portackpt.load(f"{directory}/aside-1.step-000000002.h5"), 2)


@pytest.mark.parametrize("other", [15, 20, 30])
def test_steps_come_back_with_metric_and_metadata_and_without_the_other_attempt(directory, other):
    manager, target = scored(directory), state(0)
    portackpt.restore(target, manager.path(10))
    with pytest.warns(PortackptWarning):
        manager.save(other, target, metric=0)
    manager.wait()
    portackpt.restore(target, f"{directory}/aside-1.step-000000020.h5")
    with pytest.warns(PortackptWarning, match=rf"\({other}\)"):
        manager.save(20, target)
    portackpt.restore(target, f"{directory}/aside-1.step-000000030.h5")
    manager.save(30, target)
    assert (manager.steps(), manager.best_step()) == ([10, 20, 30], 20)
    with portackpt.open(manager.path(20)) as returned:
        assert returned.metadata["epoch"] == 20
    assert holds(portackpt.load(f"{directory}/aside-2.step-0000000{other}.h5"), 10)


def test_a_second_run_that_starts_at_a_higher_step_deletes_none_of_the_first(directory):
    scored(directory)
    with pytest.warns(PortackptWarning, match=r"not resumed \(10, 20, 30\)"):
        manager = save_steps(CheckpointManager(directory, 1), [100, 200])
    assert manager.steps() == [200]
    for step in (10, 20, 30):
        assert holds(portackpt.load(f"{directory}/aside-1.step-0000000{step}.h5"), step)


def test_a_new_manager_goes_on_with_the_same_objects_or_with_what_was_loaded(directory):
    trained = state(0)
    for step in (1, 2):
        with CheckpointManager(directory, 2) as manager:
            manager.save(step, {"model": trained})
    loaded = portackpt.load(manager.path(2))
    with CheckpointManager(directory, 2) as manager:
        manager.save(3, loaded)
    assert names_in(directory) == ["step-000000002.h5", "step-000000003.h5"]


@pytest.mark.parametrize("size", [0, 5000])
def test_an_incoming_file_that_is_not_whole_hides_no_step(tmp_path, size):
    manager = save_steps(CheckpointManager(tmp_path), [1, 2])
    (tmp_path / "incoming-1.step-000000001.h5").write_bytes(contents(manager.path(1))[:size])
    assert manager.restore_latest(state(0)) == 2
    assert save_steps(manager, [3]).steps() == [1, 2, 3]


def test_a_resumed_step_that_a_kill_left_incoming_can_be_saved_again(tmp_path):
    path = save_steps(CheckpointManager(tmp_path), {1: 0.5}).path(1)
    os.rename(path, tmp_path / "incoming-1.step-000000001.h5")
    manager = CheckpointManager(tmp_path)
    manager.restore_latest(state(0))
    assert save_steps(manager, [1]).best_step() == 1
    assert names_in(tmp_path) == ["step-000000001.h5"]


def test_a_folder_that_was_removed_is_made_again(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path / "run"), [1])
    shutil.rmtree(tmp_path / "run")
    assert save_steps(manager, [2]).steps() == [2]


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
        going_on(CheckpointManager(url))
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
