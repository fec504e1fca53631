import errno
import os

import h5py
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.steps import (
    SIZE,
    contents,
    flip_data,
    going_on,
    holds,
    names_in,
    rewrite,
    save_steps,
    state,
)

import portackpt
from portackpt import CheckpointManager, PortackptWarning
from portackpt._tools.manager import resuming

pytestmark = pytest.mark.unjudged

DAMAGE = {
    "data": flip_data,
    "index": lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:],
    "cut short": lambda data: data[:1000],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
}


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def next_version(data):
    mark = b"PORTCKPT" + (2).to_bytes(4, "little")
    return data[:48] + mark + crc32c(mark).to_bytes(4, "little") + data[64:]


def test_the_result_is_none_only_without_any_checkpoint(directory):
    manager, target = CheckpointManager(directory), state(5)
    assert manager.restore_latest(target) is None
    assert holds(target, 5)
    manager.save(0, state(0))
    assert manager.restore_latest(target) == 0
    assert holds(target, 0)


def test_the_report_says_what_was_skipped(directory):
    manager = save_steps(CheckpointManager(directory), [1])
    assert manager.report is None
    assert manager.restore_latest({**state(0), "new": torch.ones(1)}, strict=False) == 1
    assert list(manager.report.missing) == ["new"]
    with pytest.raises(portackpt.MismatchError):
        manager.restore_latest({**state(0), "new": torch.ones(1)})
    assert manager.report is None


@pytest.mark.parametrize("options", [{}, {"exclude": "last", "attributes": None}])
def test_restore_gets_the_callers_options_and_no_others(tmp_path, monkeypatch, options):
    manager, calls = save_steps(CheckpointManager(tmp_path), [1]), []
    monkeypatch.setattr(resuming, "restore", lambda target, f, **given: calls.append(given))
    manager.restore_latest(state(0), **options)
    assert [{**given, "collective": None} for given in calls] == [{**options, "collective": None}]


def test_starting_afresh_beside_checkpoints_of_other_names_is_a_warning(tmp_path):
    for name in ("step-500.h5", "ckpt_500.pt", "log.txt"):
        (tmp_path / name).touch()
    manager = CheckpointManager(tmp_path)
    with pytest.warns(PortackptWarning, match=r"not ckpt_500\.pt, step-500\.h5; to resume"):
        assert manager.restore_latest(state(0)) is None
    assert save_steps(manager, [1]).restore_latest(state(0)) == 1


def test_common_slips_are_told_what_to_do(directory, tmp_path):
    manager = save_steps(CheckpointManager(directory), [9, 10])
    with pytest.raises(TypeError, match="until a step is saved with a `metric`"):
        manager.path(manager.best_step())
    with pytest.raises(IsADirectoryError, match=r"such as step-000000010\.h5"):
        portackpt.load(directory)
    for call in (portackpt.save, portackpt.restore):
        with pytest.raises(TypeError, match="the file comes second"):
            call("run.h5", state(0))
    (tmp_path / "run.h5").touch()
    with pytest.raises(FileExistsError, match=r"pass a folder.*run\.h5"):
        CheckpointManager(tmp_path / "run.h5")


def test_a_converted_file_under_a_steps_name_is_restored(tmp_path):
    manager, target = CheckpointManager(tmp_path), state(0)
    portackpt.save({"old": state(4)}, manager.path(4))
    assert manager.restore_latest({"new": target}, rename={"old": "new"}) == 4
    assert holds(target, 4)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_skipped_and_neither_counted_nor_deleted(directory, damage):
    path = save_steps(CheckpointManager(directory), [1, 2, 3]).path(3)
    rewrite(path, DAMAGE[damage])
    damaged, target = contents(path), state(0)
    manager = CheckpointManager(directory, keep_last=2)
    with pytest.warns(PortackptWarning, match=r"step 3 is damaged.*step-000000003\.h5"):
        assert manager.restore_latest(target) == 2
    assert holds(target, 2)
    assert save_steps(manager, [4]).steps() == [2, 4]
    assert save_steps(manager, [5, 6]).steps() == [5, 6]
    assert contents(path) == damaged


@pytest.mark.parametrize("damage", ["data", "empty"])
def test_damage_is_remembered_after_a_restart_until_the_step_is_saved_again(directory, damage):
    manager = save_steps(CheckpointManager(directory), {1: 0.5, 2: 0.1})
    rewrite(manager.path(2), DAMAGE[damage])
    with pytest.warns(PortackptWarning):
        manager.restore_latest(state(0))
    assert len(names_in(directory)) == 2  # restoring writes nothing
    save_steps(manager, {3: 0.7})

    manager = CheckpointManager(directory, keep_best=1)
    assert (manager.steps(), manager.best_step()) == ([1, 3], 1)
    portackpt.restore(state(0), manager.path(1))
    with pytest.warns(PortackptWarning, match="sets aside"):
        assert save_steps(manager, {2: 0.3}).best_step() == 2
    asides = ["aside-1.step-000000002.h5", "aside-1.step-000000003.h5"]
    assert names_in(directory) == [*asides, "step-000000002.h5"]


def test_the_note_goes_when_the_damaged_file_is_deleted(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path, keep_last=2), [1, 2])
    rewrite(manager.path(2), flip_data)
    with pytest.warns(PortackptWarning):
        manager.restore_latest(state(0))
    save_steps(manager, [3])
    assert "fails its checksum" in (tmp_path / "step-000000002.h5.damaged").read_text()
    os.remove(manager.path(2))
    save_steps(manager, [4])
    assert names_in(tmp_path) == ["step-000000003.h5", "step-000000004.h5"]


def test_a_file_that_is_cut_short_during_the_run_stops_counting(directory):
    manager = save_steps(CheckpointManager(directory, keep_last=2), [1, 2])
    rewrite(manager.path(2), DAMAGE["cut short"])
    assert save_steps(manager, [3]).steps() == [1, 3]


def test_if_every_file_is_damaged_that_is_an_error_and_the_target_is_unchanged(directory):
    manager, target = save_steps(CheckpointManager(directory), [1, 2]), state(0)
    for step in (1, 2):
        rewrite(manager.path(step), flip_data)
    for each in (manager, manager, CheckpointManager(directory)):
        with (
            pytest.warns(PortackptWarning, match="step 2 is damaged"),
            pytest.raises(portackpt.CorruptError, match=r"every checkpoint here is damaged \(2"),
        ):
            each.restore_latest(target)
    assert holds(target, 0)


def test_nothing_of_a_damaged_file_reaches_the_target(tmp_path):
    manager, target = CheckpointManager(tmp_path), state(0)
    manager.save(1, {"last": state(1)["last"]})
    rewrite(save_steps(manager, [2]).path(2), flip_data)
    with pytest.warns(PortackptWarning):
        assert manager.restore_latest(target, strict=False) == 1
    assert target["first"].eq(0).all()
    assert target["last"].eq(1).all()


def test_damage_that_appears_once_the_target_is_changing_is_raised(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1, 2])

    def damage_after_the_check(done, total):
        if done == total // 2:
            rewrite(manager.path(2), flip_data)

    with pytest.raises(portackpt.CorruptError, match="partly restored"):
        manager.restore_latest(state(0), progress=damage_after_the_check)


@pytest.mark.parametrize("damage", ["data", "empty"])
def test_words_in_a_folders_name_do_not_decide_what_is_damage(tmp_path, damage):
    manager = CheckpointManager(tmp_path / "partly restored by portackpt convert")
    rewrite(save_steps(manager, [1, 2]).path(2), DAMAGE[damage])
    with pytest.warns(PortackptWarning, match="step 2 is damaged"):
        assert manager.restore_latest(state(0)) == 1


def test_a_torch_file_under_a_steps_name_is_restored_but_never_replaced(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1])
    torch.save(state(2), manager.path(2))
    assert manager.restore_latest(state(0)) == 2
    with pytest.warns(PortackptWarning, match="sets aside"):
        save_steps(manager, [2])
    assert holds(torch.load(tmp_path / "aside-1.step-000000002.h5"), 2)


def test_a_mismatch_is_never_skipped(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1])
    manager.save(2, {**state(2), "last": torch.zeros(SIZE + 1)})
    with pytest.raises(portackpt.MismatchError, match=r"step-000000002\.h5"):
        manager.restore_latest(state(0))


def test_a_file_from_a_newer_version_is_not_damage(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1, 2])
    rewrite(manager.path(2), next_version)
    manager = CheckpointManager(tmp_path, keep_last=1)
    with pytest.raises(portackpt.UnsupportedError, match="upgrade portackpt"):
        manager.restore_latest(state(0))
    assert save_steps(going_on(manager), [3]).steps() == [2, 3]


def test_a_file_that_was_opened_for_editing_is_not_damage(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1, 2])
    with h5py.File(manager.path(2), "a") as file:
        file.attrs["remark"] = 1
    with pytest.raises(portackpt.FormatError, match="foreign=True"):
        manager.restore_latest(state(0))


@pytest.mark.parametrize("call", ["ls", "info", "cat_file"])
def test_an_error_of_the_storage_is_neither_damage_nor_an_empty_folder(tmp_path, monkeypatch, call):
    manager = save_steps(CheckpointManager(f"memory://{tmp_path.name}"), [1, 2])

    def fail(*arguments, **options):
        raise OSError(errno.ETIMEDOUT, "timed out")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, call, fail)
        with pytest.raises(TimeoutError, match=tmp_path.name):
            manager.restore_latest(state(0))
    assert manager.steps() == [1, 2]
    assert manager.restore_latest(state(0)) == 2


def test_a_folder_or_file_that_has_gone_missing_is_an_error(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path / "run"), [1])
    os.symlink(tmp_path / "unmounted.h5", manager.path(2))
    with pytest.raises(FileNotFoundError, match=r"step-000000002\.h5"):
        manager.restore_latest(state(0))
    os.rename(tmp_path / "run", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="run"):
        manager.restore_latest(state(0))


def test_a_reader_follows_a_run_that_deletes_what_it_had_listed(directory, monkeypatch):
    writer = save_steps(CheckpointManager(directory, keep_last=1), [1])
    owner, name = (MemoryFileSystem, "ls") if "://" in directory else (os, "listdir")
    listing, target = getattr(owner, name), state(0)

    def list_then_go_on(*arguments, **options):
        monkeypatch.setattr(owner, name, listing)
        names = listing(*arguments, **options)
        save_steps(writer, [2])
        return names

    monkeypatch.setattr(owner, name, list_then_go_on)
    assert CheckpointManager(directory).restore_latest(target) == 2
    assert holds(target, 2)
