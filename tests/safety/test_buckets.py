"""Mounted buckets, played by the shim after the documents and the source of their drivers."""

import contextlib
import errno
import os
import warnings
from unittest import mock

import pytest
import torch
from safety.generations import MIB, generation, number_of, only_generation
from safety.shim import Rule, mounted
from support.stores import interrupt_halfway

import portackpt
from portackpt._storage import output

pytestmark = pytest.mark.unjudged

MOUNTPOINT, GCSFUSE = "fuse mountpoint-s3", "fuse.gcsfuse bucket"
NO_RENAME, NO_DELETE = Rule("rename", error=errno.ENOSYS), Rule("unlink", error=errno.EPERM)
MOUNTS = {
    "Mountpoint": (MOUNTPOINT, NO_RENAME),
    "Mountpoint on S3 Express": (MOUNTPOINT,),
    "gcsfuse": (GCSFUSE,),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket/run.h5"


@contextlib.contextmanager
def warned():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def save_fail_and_replace(file, mount):
    with mounted(file.parent, *MOUNTS[mount]), warned() as seen:
        with pytest.raises(KeyboardInterrupt):
            portackpt.save(generation(1, 3 * MIB), file, progress=interrupt_halfway)
        assert not os.listdir(file.parent)
        portackpt.save(generation(1, 3 * MIB), file)
        if mount != "Mountpoint":
            with pytest.raises(KeyboardInterrupt):
                portackpt.save(generation(2, 3 * MIB), file, progress=interrupt_halfway)
            assert only_generation(file) == 1
            portackpt.save_async(generation(3, 3 * MIB), file).result()
    assert not seen
    return only_generation(file)


@pytest.mark.parametrize("mount", MOUNTS)
def test_a_failure_leaves_the_old_file_or_none(shimmed, file, mount):
    assert shimmed(save_fail_and_replace, file, mount) == (1 if mount == "Mountpoint" else 3)


def save_a_large_file(file, mount):
    with mounted(file.parent, *MOUNTS[mount]) as calls:
        portackpt.save(generation(1, 130 * MIB), file)
    assert only_generation(file) == 1
    return [call.name for call in calls if call.name.startswith(("pwrite", "fsync"))]


@pytest.mark.slow
@pytest.mark.parametrize("mount", ["Mountpoint", "gcsfuse"])
def test_a_file_that_a_disk_would_sync_on_the_way_is_synced_once_at_its_end(shimmed, file, mount):
    names = shimmed(save_a_large_file, file, mount)
    assert set(names[: names.index("fsync")]) == {"pwrite"}
    assert set(names[names.index("fsync") + 1 :]) <= {"fsync_folder"}


def overwrite_in_vain(file):
    portackpt.save(generation(1), file)
    refused = pytest.raises(FileExistsError, match=r"save under a new name.*run\.h5")
    with mounted(file.parent, *MOUNTS["Mountpoint"]) as calls, refused:
        portackpt.save(generation(2), file)
    assert not any(call.name == "pwrite" for call in calls)
    express = MOUNTPOINT, Rule("rename", skip=1, error=errno.EEXIST)
    with mounted(file.parent, *express), pytest.raises(OSError, match="--allow-overwrite"):
        portackpt.save(generation(2), file)
    return only_generation(file)


def test_a_mount_that_cannot_rename_or_forbids_overwriting_keeps_the_old_file(shimmed, file):
    assert shimmed(overwrite_in_vain, file) == 1


def manage(folder):
    with mounted(folder, MOUNTPOINT, NO_RENAME, NO_DELETE, may_overwrite=False), warned() as seen:
        with portackpt.CheckpointManager(folder) as manager:
            for step in (1, 2):
                manager.save(step, generation(step, MIB))
        assert number_of(portackpt.load(manager.path(2))) == 2
    return sorted(os.listdir(folder)), len(seen)


def test_a_manager_needs_none_of_mountpoints_flags(shimmed, file):
    assert shimmed(manage, file.parent) == (["step-000000001.h5", "step-000000002.h5"], 0)


def manage_and_go_back(folder):
    with mounted(folder, MOUNTPOINT, NO_RENAME), warned(), pytest.MonkeyPatch.context() as patch:
        for name, code in [("rename", errno.ENOSYS), ("link", errno.EPERM)]:
            patch.setattr(os, name, mock.Mock(side_effect=OSError(code, "not here")))
        for number in (1, 2):
            with portackpt.CheckpointManager(folder) as manager:
                manager.save(1, generation(number, MIB))
    return {name: number_of(portackpt.load(folder / name)) for name in os.listdir(folder)}


def test_a_manager_sets_steps_aside_on_a_mount_that_cannot_rename(shimmed, file):
    expected = {"aside-1.step-000000001.h5": 1, "step-000000001.h5": 2}
    assert shimmed(manage_and_go_back, file.parent) == expected


def go_back(file, mount, scratch):
    with pytest.MonkeyPatch.context() as patch, mounted(file.parent, *MOUNTS[mount]), warned():
        patch.setenv("TMPDIR", str(scratch))
        with output.replacing(str(file)) as raw:
            raw.write(b"abc")
            raw.seek(0)
            raw.write(b"A")
        assert file.read_bytes() == b"Abc"
        file.unlink()
        with portackpt.Writer(file) as writer:
            writer.add("a", torch.arange(3.0 * MIB))
            [staged] = scratch.iterdir()
            assert staged.stat().st_mode & 0o777 == 0o600
        with portackpt.Writer(file.with_name("other.h5")) as writer:
            writer.add("b", torch.ones(MIB))
            writer.discard()
    assert torch.equal(portackpt.load(file)["a"], torch.arange(3.0 * MIB))
    return os.listdir(file.parent), os.listdir(scratch)


@pytest.mark.parametrize("mount", ["Mountpoint", "Mountpoint on S3 Express"])
def test_a_writer_that_goes_back_is_gathered_on_the_local_disk(shimmed, file, tmp_path, mount):
    (scratch := tmp_path / "scratch").mkdir()
    assert shimmed(go_back, file, mount, scratch) == (["run.h5"], [])
