"""Nothing that portackpt does takes a base from the files in its folder."""

import errno
import io
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
from support import disk_store  # noqa: F401
from support.bases import base_of, flip_in, in_base
from support.processes import TIMEOUT
from support.steps import names_in
from support.trees import assert_same

import portackpt
from portackpt._storage import bases, folders, streams

pytestmark = pytest.mark.unjudged


@pytest.fixture(params=["", "diskstore://", "memory://", "simplecache::memory://"])
def folder(request, tmp_path):
    (tmp_path / "run").mkdir()
    yield f"{request.param}{tmp_path}/run"
    fsspec.filesystem("memory").store.clear()


def version(number):
    return {"frozen": torch.full((2000,), float(number // 10)), "number": number}


def write(f):
    with portackpt.Writer(f) as writer:
        writer.add("step", 1)


def convert(f):
    portackpt.save(version(50), source := f"memory://source/{os.urandom(4).hex()}.h5")
    portackpt.convert(source, f)


def remove_as_lightning_does(f):
    above, name = f.rsplit("/", 1)
    bases.remove(folders.folder_at(above), name)


WAYS = {
    "save": ("last.h5", lambda f: portackpt.save(version(50), f)),
    "save_async": ("last.h5", lambda f: portackpt.save_async(version(50), f).result()),
    "Writer": ("last.h5", write),
    "convert": ("last.h5", convert),
    "convert to another format": ("last.pt", convert),
    "removal": ("last.ckpt", remove_as_lightning_does),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_base_that_is_replaced_stays_until_its_last_dependent_is(folder, way):
    name, replace = WAYS[way]
    if way == "Writer" and "://" in folder:
        pytest.skip("a Writer takes no URL")
    portackpt.save(version(1), f"{folder}/{name}")
    for each in ("best.h5", "no extension"):
        portackpt.save(version(2), f"{folder}/{each}", base=f"{folder}/{name}")
        assert base_of(f"{folder}/{each}") == name
    replace(f"{folder}/{name}")
    for each in ("best.h5", "no extension"):
        assert_same(portackpt.load(f"{folder}/{each}"), version(2))
        portackpt.save(version(70), f"{folder}/{each}")
    assert set(names_in(folder)) - {name} == {"best.h5", "no extension"}


def test_a_loop_over_best_and_last_keeps_one_old_base_at_most(folder):
    for number in range(5):
        portackpt.save(version(number), f"{folder}/last.h5")
        portackpt.save(version(number), f"{folder}/best.h5", base=f"{folder}/last.h5")
        assert not any(name.startswith("base-") for name in names_in(folder))


def test_a_kept_base_is_not_replaced_and_a_file_that_is_only_named_alike_is_not_removed(
    tree, base, file, tmp_path
):
    portackpt.save(1, alike := tmp_path / f"base-{'0' * 32}.h5")
    portackpt.save(2, base)
    [kept] = set(tmp_path.glob("base-*")) - {alike}
    with pytest.raises(FileExistsError, match="use another name"):
        portackpt.save(3, kept)
    assert_same(portackpt.load(file), tree)
    assert portackpt.load(alike) == 1


def test_a_base_is_kept_when_it_is_replaced_through_a_link(tree, base, file, tmp_path):
    (tmp_path / "other").mkdir()
    (link := tmp_path / "other/latest.h5").symlink_to(base)
    portackpt.save(tree, beside_the_link := tmp_path / "other/best.h5", base=link)
    portackpt.save(1, link)
    for each in (file, beside_the_link):
        assert_same(portackpt.load(each), tree)


def test_a_disk_without_hard_links_keeps_a_copy(tree, base, file, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    portackpt.save(1, base)
    assert_same(portackpt.load(file), tree)


def test_files_that_were_copied_in_without_a_mark_are_protected(tree, base, file, tmp_path):
    (new := tmp_path / "new").mkdir()
    for number in range(folders.FEW_ON_A_DISK - 3):  # the temporary file counts too
        (new / str(number)).touch()
    for each in (base, file):
        shutil.copy(each, new)
    portackpt.save(1, new / base.name)
    assert_same(portackpt.load(new / file.name), tree)


def test_in_a_large_folder_a_base_is_kept_and_a_plain_save_reads_no_other_file(
    tree, base, file, tmp_path, monkeypatch
):
    for number in range(folders.FEW_ON_A_DISK):
        (tmp_path / str(number)).write_text("a log")
    opened, open_source = [], streams.open_source
    monkeypatch.setattr(streams, "open_source", lambda f: opened.append(f) or open_source(f))
    for _ in range(2):
        portackpt.save(version(1), tmp_path / "plain.h5")
    assert opened == [str(tmp_path / "plain.h5")]
    portackpt.save(1, base)
    assert_same(portackpt.load(file), tree)
    portackpt.save(1, file)
    assert not list(tmp_path.glob("*base-*"))


def test_a_renamed_base_is_found_and_kept(tree, base, file, tmp_path):
    renamed = base.rename(tmp_path / "for good")
    for place in (file, f"diskstore://{file}"):
        assert_same(portackpt.load(place), tree)
    (tmp_path / "away").mkdir()
    assert_same(portackpt.load(shutil.copy(file, tmp_path / "away"), base=tmp_path), tree)
    portackpt.save(1, renamed)
    assert_same(portackpt.load(file), tree)


@pytest.mark.parametrize("name", ["two.h5", "base.h5"])
@pytest.mark.parametrize(
    "given", [str, "diskstore://{}".format, lambda p: io.BytesIO(p.read_bytes())]
)
def test_a_base_from_elsewhere_is_brought_into_the_folder(tree, base, folder, name, given):
    portackpt.save(tree, f"{folder}/{name}", base=given(base))
    assert list(in_base(f"{folder}/{name}")) == ["frozen"]
    base.unlink()
    assert_same(portackpt.load(f"{folder}/{name}"), tree)


def test_on_one_disk_that_takes_no_room(tree, base, tmp_path):
    (tmp_path / "later").mkdir()
    portackpt.save(tree, later := tmp_path / "later/two.h5", base=base)
    assert later.with_name(base_of(later)).samefile(base)


def test_a_save_never_refers_to_damage_in_its_folders_copy_of_the_base(tree, base, tmp_path):
    (tmp_path / "later").mkdir()
    flip_in(shutil.copy(base, tmp_path / "later"), "frozen")
    portackpt.save(tree, tmp_path / "later/two.h5", base=base)
    assert_same(portackpt.load(tmp_path / "later/two.h5"), tree)


@pytest.mark.parametrize("loss", [os.remove, lambda base: portackpt.save(1, base)])
def test_a_base_that_goes_while_its_first_dependent_is_written_comes_back(base, file, loss):
    portackpt.save(version(1), base)
    losses = [loss]
    tree = {**version(2), "own": torch.ones(9)}
    portackpt.save(tree, file, base=base, progress=lambda *_: losses and losses.pop()(base))
    assert not losses
    assert_same(portackpt.load(file), tree)


def test_a_save_over_a_base_waits_for_a_background_save_that_refers_to_it(folder, file):
    portackpt.save(version(1), f"{folder}/last.h5")
    go_on = threading.Event()
    portackpt.save_async(version(0), file, progress=lambda *_: go_on.wait(TIMEOUT))
    saving = portackpt.save_async(version(2), f"{folder}/best.h5", base=f"{folder}/last.h5")
    threading.Timer(0.05, go_on.set).start()
    portackpt.save(version(50), f"{folder}/last.h5")
    assert saving.done()
    assert base_of(f"{folder}/best.h5") == "last.h5"
    assert_same(portackpt.load(f"{folder}/best.h5"), version(2))


def test_a_base_comes_back_if_a_save_over_it_had_looked_before_its_dependent_began(
    base, file, monkeypatch
):
    portackpt.save(version(1), base)
    has_looked, spare = threading.Event(), bases._spare

    def look_and_linger(*place):
        is_untidy = spare(*place)
        has_looked.set()
        time.sleep(0.2)
        return is_untidy

    monkeypatch.setattr(bases, "_spare", look_and_linger)
    with ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(portackpt.save, version(50), base)
        assert has_looked.wait(TIMEOUT)
        portackpt.save(version(2), file, base=base)
    replacing.result()
    assert_same(portackpt.load(file), version(2))


def test_a_folder_that_another_program_has_locked_takes_saves(tree, base, file, tmp_path):
    fcntl = pytest.importorskip("fcntl")
    fcntl.flock(descriptor := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    portackpt.save(tree, file, base=base)
    portackpt.save(1, base)
    os.close(descriptor)
    assert_same(portackpt.load(file), tree)


@pytest.mark.parametrize("through", ["last.h5", "best.h5"])
def test_a_save_may_replace_its_own_base(folder, through):
    portackpt.save(version(1), f"{folder}/last.h5")
    portackpt.save(version(2), f"{folder}/best.h5", base=f"{folder}/last.h5")
    for number in (3, 4):
        portackpt.save(version(number), f"{folder}/last.h5", base=f"{folder}/{through}")
        assert list(in_base(f"{folder}/last.h5")) == ["frozen"]
        assert_same(portackpt.load(f"{folder}/last.h5"), version(number))
        assert_same(portackpt.load(f"{folder}/best.h5"), version(2))


def test_a_database_in_the_folder_keeps_its_locks(tree, base, file, tmp_path):
    database = sqlite3.connect(path := tmp_path / "runs.db", isolation_level=None)
    database.executescript("pragma journal_mode=wal; create table t(x)")
    count = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
        "print(*c.execute('select count(*) from t').fetchone()); c.close()"
    )
    with portackpt.open(file):  # a checkpoint that is open still counts
        for committed in (1, 2, 3):
            database.execute("insert into t values(1)")
            portackpt.save(committed, base)
            seen = subprocess.check_output([sys.executable, "-S", "-c", count, path])
            assert int(seen) == committed
    database.close()
    assert_same(portackpt.load(file), tree)


def save_and_meanwhile(folder, action):
    """Replaces best.h5 with a file that needs step 1, in the background."""
    is_writing, go_on = threading.Event(), threading.Event()
    saving = ThreadPoolExecutor(1).submit(
        portackpt.save,
        {**version(2), "own": torch.ones(2000)},
        f"{folder}/best.h5",
        base=f"{folder}/step-000000001.h5",
        progress=lambda *_: is_writing.set() or go_on.wait(TIMEOUT),
    )
    assert is_writing.wait(TIMEOUT)
    try:
        action()
    finally:
        go_on.set()
    return saving.exception()


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_base_stays_while_its_first_dependent_is_written(folder, is_replaced, monkeypatch):
    manager = portackpt.CheckpointManager(folder, 1, background=False)
    manager.save(1, version(1))

    def take_it():
        portackpt.save(0, manager.path(1)) if is_replaced else manager.save(2, 0)
        monkeypatch.setattr(bases, "_keep", lambda *_: pytest.fail("it had to be brought back"))

    assert save_and_meanwhile(folder, take_it) is None
    assert portackpt.load(f"{folder}/best.h5")["frozen"].shape == (2000,)
    assert not any("writing" in name for name in names_in(folder))


def test_on_a_url_a_save_whose_base_is_deleted_leaves_the_old_file(tmp_path):
    (tmp_path / "run").mkdir()
    folder = f"diskstore://{tmp_path}/run"
    portackpt.save(version(1), f"{folder}/step-000000001.h5")
    portackpt.save("old", f"{folder}/best.h5")
    error = save_and_meanwhile(folder, (tmp_path / "run/step-000000001.h5").unlink)
    assert isinstance(error, FileNotFoundError)
    assert portackpt.load(f"{folder}/best.h5") == "old"


@pytest.mark.parametrize(("hours", "is_kept"), [(23, True), (25, False)])
def test_the_reservation_of_a_killed_save_holds_for_a_day(tree, base, file, hours, is_kept):
    [mark] = file.parent.glob(".portackpt.base-*")
    since = int(time.time()) - hours * 3600
    file.with_name(f".portackpt.writing-{mark.name[-32:]}-{since}-0").touch()
    for each in (base, file):
        portackpt.save(1, each)
    assert len(os.listdir(file.parent)) == (5 if is_kept else 2)


@pytest.mark.parametrize("given", ["one.h5", "store/one.h5"])
def test_a_symlink_to_a_base_elsewhere_is_not_the_base_in_the_folder(tmp_path, given):
    (tmp_path / "store").mkdir()
    portackpt.save(version(1), target := tmp_path / "store/one.h5")
    (tmp_path / "one.h5").symlink_to(target)
    portackpt.save(version(2), tmp_path / "two.h5", base=tmp_path / given)
    portackpt.save(version(50), target)
    assert_same(portackpt.load(tmp_path / "two.h5"), version(2))


def test_a_link_under_a_marks_name_creates_nothing_outside(tree, base, file, tmp_path):
    [mark] = tmp_path.glob(".portackpt.base-*")
    mark.unlink()
    mark.symlink_to("elsewhere")
    portackpt.save(tree, file, base=base)
    assert not (tmp_path / "elsewhere").exists()


def test_a_huge_file_that_only_ends_like_a_checkpoint_is_not_read(tmp_path):
    with open(tmp_path / f"base-{'0' * 32}.h5", "wb") as hollow:
        hollow.seek(1 << 40)
        hollow.write(struct.pack("<8sQ24x", b"PORTSEAL", 0))
    portackpt.CheckpointManager(tmp_path, background=False).save(1, 1)
    os.remove(hollow.name)


def test_a_dead_mount_beside_the_file_does_not_fail_a_save(tree, base, file, monkeypatch):
    def lstat(path, *, lstat=os.lstat):
        if str(path).endswith("mount"):
            raise OSError(errno.ENOTCONN, "not connected")
        return lstat(path)

    file.with_name("mount").mkdir()
    monkeypatch.setattr(os, "lstat", lstat)
    portackpt.save(1, base)
    assert_same(portackpt.load(file), tree)
