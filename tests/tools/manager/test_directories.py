"""What one process's manager makes of the directories in its folder."""

import shutil
from pathlib import Path

import pytest
import torch
from support.steps import holds, names_in, save_steps, state

from portackpt import CheckpointManager, PortackptWarning
from portackpt._tools.manager import resuming

pytestmark = pytest.mark.unjudged

VECTOR = Path(__file__).parents[3] / "spec" / "vectors" / "sharded"  # as the first release wrote


def target():
    return {"w": torch.zeros(2, 2), "step": 0}


@pytest.mark.parametrize("name", ["step-000000003.h5", "step-000000003"])
def test_an_old_sharded_checkpoint_with_a_steps_name_is_resumed_and_kept(tmp_path, name):
    shutil.copytree(VECTOR, tmp_path / name)
    manager, restored = CheckpointManager(tmp_path, 1), target()
    assert manager.restore_latest(restored) == restored["step"] == 3
    assert restored["w"].tolist() == [[0, 1], [2, 3]]
    assert save_steps(manager, [4, 5]).steps() == [3, 5]
    assert manager.path(3) == str(tmp_path / name)


def test_both_directories_of_one_step_are_set_aside(tmp_path):
    for name in ("step-000000003.h5", "step-000000003"):
        shutil.copytree(VECTOR, tmp_path / name)
    with pytest.warns(PortackptWarning, match="sets aside"):
        assert save_steps(CheckpointManager(tmp_path), [1]).steps() == [1]
    assert len(names_in(tmp_path)) == 3


def test_a_save_clears_away_only_what_a_manager_can_have_left(tmp_path):
    for name in ("step-000000007.h5", "step-000000008"):
        shutil.copytree(VECTOR, tmp_path / name, ignore=shutil.ignore_patterns("index.h5"))
    (tmp_path / "step-000000007.h5" / "notes.txt").touch()
    (tmp_path / "step-000000006.h5").mkdir()
    (tmp_path / "step-000000009").touch()
    manager = CheckpointManager(tmp_path)
    assert manager.restore_latest(target()) is None
    save_steps(manager, [7])
    assert names_in(tmp_path) == ["step-000000007.h5", "step-000000008", "step-000000009"]


def test_a_directory_with_something_else_in_it_is_an_error_and_no_fresh_start(tmp_path):
    (tmp_path / "step-000000002").mkdir()
    (tmp_path / "step-000000002" / "notes.txt").touch()
    with pytest.raises(IsADirectoryError, match="no sharded checkpoint"):
        CheckpointManager(tmp_path).restore_latest(target())


def test_starting_afresh_beside_a_directory_of_another_name_is_a_warning(tmp_path):
    shutil.copytree(VECTOR, tmp_path / "checkpoint-500")
    with pytest.warns(PortackptWarning, match="not checkpoint-500"):
        assert CheckpointManager(tmp_path).restore_latest(target()) is None


def test_a_reader_follows_a_run_that_deletes_the_directory_that_it_chose(tmp_path, monkeypatch):
    old, restore = shutil.copytree(VECTOR, tmp_path / "step-000000003.h5"), resuming.restore

    def overtaken(*arguments, **options):
        if old.exists() and any(old.iterdir()):
            save_steps(CheckpointManager(tmp_path), [4])
            for each in list(old.iterdir()):
                each.unlink()
        return restore(*arguments, **options)

    monkeypatch.setattr(resuming, "restore", overtaken)
    assert CheckpointManager(tmp_path).restore_latest(restored := state(0)) == 4
    assert holds(restored, 4)
