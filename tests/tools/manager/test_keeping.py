import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.steps import contents, going_on, holds, names_in, rewrite, save_steps, state

import portackpt
from portackpt import CheckpointManager

pytestmark = pytest.mark.unjudged


@pytest.mark.parametrize("background", [True, False])
def test_the_last_n_stay_and_nothing_else(directory, background):
    with CheckpointManager(directory, keep_last=2, background=background) as manager:
        for step in (0, 9, 10, 11):
            manager.save(step, state(step))
    assert names_in(directory) == ["step-000000010.h5", "step-000000011.h5"]
    assert holds(portackpt.load(manager.path(10)), 10)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 2}, [2, 4, 7]),
        ({"keep_best": 1, "mode": "max"}, [1, 7]),
        ({"keep_last": 2, "keep_every": 5, "keep_best": 1}, [2, 5, 6, 7]),
    ],
)
def test_a_checkpoint_stays_if_any_rule_keeps_it(tmp_path, rules, kept):
    metrics = {1: 9, 2: -1.0, 3: math.nan, 4: -1.0, 5: None, 6: 3.0, 7: 4.0}
    assert save_steps(CheckpointManager(tmp_path, **rules), metrics).steps() == kept


def test_the_best_survives_a_restart(directory):
    save_steps(CheckpointManager(directory, 1, keep_best=1), {1: 0.5, 2: 0.1, 3: 0.4})
    manager = CheckpointManager(directory, 1, keep_best=1)
    assert manager.best_step() == 2
    assert save_steps(going_on(manager), {4: 0.2}).steps() == [2, 4]
    assert save_steps(manager, {5: 0.0}).steps() == [5]


def test_nan_and_missing_metrics_are_never_the_best(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path, keep_best=2), {1: math.nan, 2: None})
    assert (manager.steps(), manager.best_step()) == ([2], None)


def test_steps_and_metrics_may_be_tensors_or_numpy_scalars(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save(torch.tensor(1), {}, metric=torch.tensor(0.5, requires_grad=True))
    manager.save(np.int64(2), {}, metric=np.float32(0.25))
    assert (manager.steps(), manager.best_step()) == ([1, 2], 2)


def test_names_sort_by_step_past_the_padding(tmp_path):
    steps = [2, 10, 999_999_999, 10**9, 9 * 10**9, 10**10, 10**20]
    manager = save_steps(CheckpointManager(tmp_path), steps)
    assert names_in(tmp_path) == [Path(manager.path(step)).name for step in steps]
    assert CheckpointManager(tmp_path).restore_latest(state(0)) == 10**20


def test_saving_a_step_again_replaces_its_file_and_metric(directory):
    manager = save_steps(CheckpointManager(directory, 2), {1: 0.5, 2: 0.1})
    manager.save(2, state(7), metric=0.9)
    assert (manager.steps(), manager.best_step()) == ([1, 2], 1)
    assert holds(portackpt.load(manager.path(2)), 7)


def test_saving_the_current_step_again_without_a_metric_keeps_its_metric(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path, keep_best=1), {1: 0.5, 2: 0.1})
    save_steps(manager, [2])
    manager = CheckpointManager(tmp_path, keep_best=1)
    manager.restore_latest(state(0))
    assert save_steps(manager, {2: None, 3: 0.7}).steps() == [2, 3]


def test_only_its_own_files_are_deleted_or_counted(tmp_path):
    other = save_steps(CheckpointManager(tmp_path / "other"), [1, 3])
    manager = CheckpointManager(tmp_path / "run", keep_last=2)
    os.symlink(other.path(1), manager.path(1))
    portackpt.save(state(2), manager.path(2))
    shutil.copy(other.path(3), manager.path(4))
    torch.save(state(5), manager.path(5))
    for name in ("step-3.h5", "step-000000003.h5.bak", "step-x000000003.h5", "best.h5"):
        shutil.copy(other.path(3), tmp_path / "run" / name)
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    os.makedirs(logs := os.path.join(manager.path(6), "logs"))

    assert save_steps(manager, [7, 8, 9]).steps() == [1, 2, 4, 5, 6, 8, 9]
    assert {path: path.read_bytes() for path in before} == before
    assert os.path.isdir(logs)


def test_a_file_that_was_swapped_for_somebody_elses_is_not_deleted(directory, file):
    manager = save_steps(CheckpointManager(directory, keep_last=1), [1])
    portackpt.save({"precious": 1}, file)
    rewrite(manager.path(1), lambda _: file.read_bytes())
    save_steps(manager, [2])
    assert contents(manager.path(1)) == file.read_bytes()


def test_metadata_and_exclude_reach_the_file(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(3, state(3), metric=0.5, metadata={"epoch": 1}, exclude="last")
    with portackpt.open(manager.path(3)) as checkpoint:
        assert checkpoint.paths() == ["first"]
        assert checkpoint.metadata == {"epoch": 1, "checkpoint_manager": {"step": 3, "metric": 0.5}}


def test_the_directory_is_fixed_when_the_manager_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    managers = [CheckpointManager(each) for each in ("a", "~/b", f"file://{tmp_path}/c")]
    monkeypatch.chdir(tmp_path / "a")
    for name, manager in zip("abc", managers, strict=True):
        save_steps(manager, [1])
        assert names_in(tmp_path / name) == ["step-000000001.h5"]


@pytest.mark.parametrize(
    "rule", [{"keep_last": 0}, {"keep_every": 1.5}, {"keep_best": True}, {"mode": "best"}]
)
def test_a_rule_that_makes_no_sense_is_refused(tmp_path, rule):
    with pytest.raises(ValueError, match=f"`{next(iter(rule))}` takes"):
        CheckpointManager(tmp_path, **rule)


def test_a_step_or_metric_that_makes_no_sense_is_refused(tmp_path):
    manager = CheckpointManager(tmp_path)
    with pytest.raises(TypeError, match="the step comes first"):
        manager.save(state(1), 1)
    with pytest.raises(ValueError, match="negative"):
        manager.save(-1, {})
    with pytest.raises(TypeError, match="`metric` takes one number, not a dict"):
        manager.save(1, {}, metric={"loss": 1})
    assert names_in(tmp_path) == []
