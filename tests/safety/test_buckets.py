"""Mounted buckets, played by the shim after the documents and the source of their drivers."""

import contextlib
import errno
import os
import warnings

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
        assert not seen
        with pytest.raises(KeyboardInterrupt):
            portackpt.save(generation(2, 3 * MIB), file, progress=interrupt_halfway)
        assert only_generation(file) == 1
        portackpt.save_async(generation(3, 3 * MIB), file).result()
    assert only_generation(file) == 3
    return [str(each.message) for each in seen]


@pytest.mark.parametrize("mount", MOUNTS)
def test_a_failure_leaves_the_old_file_and_only_a_mount_without_rename_warns(shimmed, file, mount):
    seen = shimmed(save_fail_and_replace, file, mount)
    assert len(seen) == (2 if mount == "Mountpoint" else 0)
    assert all(str(file) in text and "a kill during the save" in text for text in seen)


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
    with mounted(file.parent, *MOUNTS["Mountpoint"]) as calls, warned():
        warnings.simplefilter("error")
        with pytest.raises(portackpt.PortackptWarning, match="save under a new name"):
            portackpt.save(generation(2), file)
    assert not any(call.name == "pwrite" for call in calls)
    with mounted(file.parent, *MOUNTS["Mountpoint"], may_overwrite=False), warned():
        with pytest.raises(PermissionError, match=r"--allow-overwrite.*run\.h5"):
            portackpt.save(generation(2), file)
        assert only_generation(file) == 1
    express = MOUNTPOINT, Rule("rename", skip=1, error=errno.EEXIST)
    with mounted(file.parent, *express), pytest.raises(OSError, match="--allow-overwrite"):
        portackpt.save(generation(2), file)
    return only_generation(file)


def test_the_warning_comes_first_and_a_mount_that_forbids_overwriting_says_so(shimmed, file):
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


def go_back(file, mount, scratch):
    with pytest.MonkeyPatch.context() as patch, mounted(file.parent, *MOUNTS[mount]), warned():
        patch.setenv("TMPDIR", str(scratch))
        with output.replacing(str(file)) as raw:
            raw.write(b"abc")
            raw.seek(0)
            raw.write(b"A")
        assert file.read_bytes() == b"Abc"
        with portackpt.Writer(file) as writer:
            writer.add("a", torch.arange(3.0 * MIB))
            [staged] = scratch.iterdir()
            assert staged.stat().st_mode & 0o777 == 0o600
        with portackpt.Writer(file) as writer:
            writer.add("b", torch.ones(MIB))
            writer.discard()
    assert torch.equal(portackpt.load(file)["a"], torch.arange(3.0 * MIB))
    return os.listdir(file.parent), os.listdir(scratch)


@pytest.mark.parametrize("mount", ["Mountpoint", "Mountpoint on S3 Express"])
def test_a_writer_that_goes_back_is_gathered_on_the_local_disk(shimmed, file, tmp_path, mount):
    (scratch := tmp_path / "scratch").mkdir()
    assert shimmed(go_back, file, mount, scratch) == (["run.h5"], [])
