"""The manager's rules, for steps that several ranks save as directories, on a disk and on S3."""

import contextlib
import errno
import os
import posixpath
import shutil
import signal
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.parallel import Run
from support.ranks import on_ranks
from support.s3 import BUCKET, s3_server
from support.steps import SIZE, contents, names_in, rewrite
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import portackpt
from portackpt import CheckpointManager, PortackptWarning
from portackpt._file.sharded import saving
from portackpt.distributed import StorageWriter

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as system:
        yield system


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "run [é]")
    request.getfixturevalue("s3")
    return f"s3://{BUCKET}/{tmp_path.name}/run [é]"


def whole(step):
    """All values differ, so that no rank's part equals another's."""
    frozen = torch.arange(8.0 * SIZE)
    return {"frozen": frozen, "trained": frozen[: 2 * SIZE] + step + 0.5, "step": step}


def sharded(step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = whole(step)
    return state | {k: distribute_tensor(state[k], mesh, [Shard(0)]) for k in ("frozen", "trained")}


def holds(target, step):
    def gathered(value):
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    expected = whole(step)
    same = [torch.equal(gathered(target[key]), expected[key]) for key in ("frozen", "trained")]
    return all(same) and target["step"] == step


def saved(manager, steps, state=sharded):
    for step in steps:
        manager.save(step, state(step), metric=steps[step] if isinstance(steps, dict) else None)
    manager.wait()
    return manager


def resumed(manager, state=sharded):
    """The step, if the target then has that step's values."""
    target = state(-1)
    target["frozen"].zero_()
    step = manager.restore_latest(target)
    assert holds(target, step)
    return step


def once(action):
    """On rank 0, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def warns(match):
    """Rank 0 warns for all."""
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    return pytest.warns(PortackptWarning, match=match) if is_first else contextlib.nullcontext()


def named(*steps, aside=None):
    return [f"{f'aside-{aside}.' if aside else ''}step-{step:09}.h5" for step in steps]


def shards(path, rank):
    """Their paths, the largest first."""
    found = [f"{path}/{name}" for name in names_in(path) if name.startswith(f"shard-{rank:05}")]
    return sorted(found, key=lambda each: -len(contents(each)))


def flip(data):
    at = len(data) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def remove(url):
    system, path = fsspec.core.url_to_fs(url)
    system.rm_file(path)


def put(url, data):
    system, path = fsspec.core.url_to_fs(url)
    if "://" not in url:
        os.makedirs(posixpath.dirname(path), exist_ok=True)
    system.pipe_file(path, data)


def keep(folder):
    for background in (True, False):
        rules = {"keep_every": 4, "keep_best": 1, "background": background}
        with CheckpointManager(place := f"{folder}/{background}", 2, **rules) as manager:
            assert manager.restore_latest(sharded(0)) is None
            for step, loss in enumerate([5.0, 1.0, 3.0, 1.0, float("nan"), 2.0, 6.0], 1):
                state, is_last = sharded(step), dist.get_rank() == dist.get_world_size() - 1
                manager.save(step, state, metric=loss if is_last else None, metadata={"n": step})
                state["trained"].zero_()  # training goes on meanwhile
            assert (manager.steps(), manager.best_step()) == ([2, 4, 6, 7], 2)
            assert names_in(place) == named(2, 4, 6, 7)
            assert holds(portackpt.load(manager.path(2)), 2)
        manager = CheckpointManager(place)
        assert resumed(manager) == 7
        assert manager.report.restored
        with portackpt.open(manager.path(4)) as checkpoint:
            assert checkpoint.metadata["n"] == 4


def test_the_rules_keep_the_same_steps_with_a_metric_that_only_one_rank_has(folder):
    on_ranks(2, keep, folder)
    assert resumed(CheckpointManager(f"{folder}/True"), whole) == 7


def go_back(folder):
    manager = saved(CheckpointManager(folder), {1: 3.0, 2: 2.0, 3: 1.0})
    once(lambda: put(f"{manager.path(3)}/tokenizer/words.txt", b"mine"))
    portackpt.restore(state := sharded(0), manager.path(1))
    with warns(r"sets aside the steps that this run does not continue \(2, 3\)"):
        manager.save(5, state)
    assert manager.steps() == [1, 5]
    assert names_in(folder) == [*named(2, 3, aside=1), *named(1, 5)]
    assert contents(f"{folder}/{named(3, aside=1)[0]}/tokenizer/words.txt") == b"mine"

    portackpt.restore(state, f"{folder}/{named(3, aside=1)[0]}")
    with warns(r"\(5\)"):
        manager.save(3, state)
    assert (manager.steps(), manager.best_step(), resumed(manager)) == ([1, 3], 3, 3)

    before = names_in(folder)
    manager.save(3, sharded(33))
    assert (manager.best_step(), names_in(folder)) == (3, before)
    assert holds(portackpt.load(manager.path(3)), 33)
    assert len(names_in(manager.path(3))) == 3


def start_afresh(folder):
    with warns("of a run that was not resumed"):
        assert saved(CheckpointManager(folder), [9]).steps() == [9]


def test_going_back_returning_and_starting_afresh_set_directories_aside(folder):
    on_ranks(2, go_back, folder)
    on_ranks(2, start_afresh, folder)
    asides = [*named(2, 3, aside=1), *named(5, aside=2), *named(1, 3, aside=3)]
    assert names_in(folder) == [*asides, *named(9)]


def go_back_without_renaming(folder):
    with mock.patch("os.rename", side_effect=OSError(errno.ENOSYS, "a mounted bucket")):
        go_back(folder)


def test_a_disk_that_cannot_rename_sets_directories_aside_too(tmp_path):
    on_ranks(2, go_back_without_renaming, str(tmp_path))


def go_on_from_files(folder):
    with CheckpointManager(folder, 3, keep_best=1, incremental=True) as manager:
        assert resumed(manager) == 2
        with warns("saving step 2 sets aside"):
            saved(manager, [2])
        assert manager.best_step() == 2
        assert saved(manager, [3, 4]).steps() == [1, 2, 3, 4]  # the file set aside needs step 1


def test_a_folder_goes_from_files_to_directories_and_back(folder):
    with CheckpointManager(folder, incremental=True) as manager:
        saved(manager, {1: 2.0, 2: 1.0}, whole)
    on_ranks(2, go_on_from_files, folder)
    with CheckpointManager(folder, 1, incremental=True) as manager:
        assert resumed(manager, whole) == 4
        assert resumed(saved(manager, [4], whole), whole) == 4
        assert resumed(saved(manager, [5, 6], whole), whole) == 6
        assert manager.steps() == [1, 5, 6]
        with warns(r"\(5, 6\)"):  # a file takes the name of a directory that was deleted
            assert resumed(saved(manager, [4], whole), whole) == 4
    assert holds(portackpt.load(f"{folder}/{named(2, aside=1)[0]}"), 2)


def fall_back(folder):
    def state(step):
        return whole(step) | {"own": torch.full((20 * SIZE,), float(dist.get_rank() + step))}

    manager = saved(CheckpointManager(folder, collective=True), {1: 3.0, 2: 2.0, 3: 1.0}, state)
    once(lambda: rewrite(shards(manager.path(3), 2)[0], flip))
    assert manager.steps() == [1, 2, 3]
    once(lambda: remove(shards(manager.path(2), 1)[0]))
    assert manager.steps() == [1, 3]

    manager = CheckpointManager(folder, 1, keep_best=1, collective=True)
    with pytest.warns(PortackptWarning, match="is damaged, so an earlier") as caught:
        assert resumed(manager, state) == 1
    assert [str(each.message)[:6] for each in caught] == ["step 3", "step 2"]
    assert (manager.steps(), manager.best_step()) == ([1], 1)
    saved(manager, {4: 2.5}, state)
    assert names_in(folder) == [*named(2, 3), f"{named(3)[0]}.damaged", *named(4)]
    assert CheckpointManager(folder).best_step() == 4

    once(lambda: rewrite(f"{manager.path(4)}/index.h5", lambda data: data[:100]))
    with (
        pytest.warns(PortackptWarning),
        pytest.raises(portackpt.CorruptError, match="every checkpoint here is damaged") as error,
    ):
        manager.restore_latest(target := state(0))
    assert holds(target, 0)
    return str(error.value)


def test_all_ranks_fall_back_to_one_step_from_damaged_and_missing_shards(folder):
    assert len(set(on_ranks(3, fall_back, folder))) == 1


def fail_in_the_background(folder):
    manager, errors = saved(CheckpointManager(folder, 1), [1]), []
    full = mock.patch.object(saving, "write_tree", side_effect=OSError(errno.ENOSPC, "no room"))
    for culprit, ask in enumerate([manager.wait, lambda: manager.save(3, sharded(3))]):
        with full if dist.get_rank() == culprit else contextlib.nullcontext():
            manager.save(2, sharded(2))
            with pytest.raises(OSError, match="no room") as error:
                ask()
        errors.append(str(error.value))
        assert resumed(manager) == 1
    with pytest.raises(ValueError, match=r"the steps \[3, 4\]"):
        manager.save(3 + dist.get_rank(), sharded(3))
    with pytest.raises(TypeError, match="one number"):
        manager.save(3, sharded(3), metric="low" if dist.get_rank() else 1.0)
    saved(manager, [3])
    assert names_in(folder) == named(3)
    return errors


def test_a_failed_save_is_one_error_on_all_ranks_and_the_next_one_tidies_up(folder):
    first, second = on_ranks(2, fail_in_the_background, folder)
    assert first == second


def cannot_delete(folder):
    manager = saved(CheckpointManager(folder, 1), [1])
    with mock.patch.object(shutil, "rmtree", side_effect=OSError(errno.EBUSY, "busy")):
        for step in (2, 3):
            with warns("busy"):
                assert saved(manager, [step]).steps() == [step]
    saved(manager, [4])
    assert names_in(folder) == named(4)


def test_a_directory_that_cannot_be_deleted_is_a_warning(tmp_path):
    on_ranks(2, cannot_delete, str(tmp_path))


def two_jobs(top):
    """Ranks 0 and 2 are one job, and ranks 1 and 3 another."""
    job = dist.get_rank() % 2
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][job]
    options = {"collective": group, "stop_signals": [signal.SIGTERM]}
    with CheckpointManager(f"{top}/{job}", 1, **options) as manager:
        for step in range(1, 9):
            saved(manager, [step], whole)
            if (dist.get_rank(), step) in [(2, 2), (3, 4)]:
                signal.raise_signal(signal.SIGTERM)
            if manager.should_stop():
                break
        dist.barrier()
        other = CheckpointManager(f"{top}/{1 - job}", collective=group)
        assert resumed(other, whole) == 4 - 2 * job
        with pytest.raises(BlockingIOError, match="another process is saving"):
            other.save(9, whole(9))
        dist.barrier()
    dist.barrier()
    return saved(other, [9], whole).steps()


def test_subgroups_stop_on_their_own_and_one_at_a_time_saves_to_a_folder(tmp_path):
    assert on_ranks(4, two_jobs, tmp_path) == [[4, 9], [2, 9]] * 2


def through_dcp(folder):
    run, manager = Run("fsdp"), CheckpointManager(folder, 1)
    for path in (manager.path(1), manager.path(2).removesuffix(".h5")):
        weights, moments = get_state_dict(run.train(1).model, run.optimizer)
        dcp.save({"model": weights, "optimizer": moments}, storage_writer=StorageWriter(path))
    again, manager = Run("fsdp", seed=9), CheckpointManager(folder, 1)
    state = {"model": again.model, "optimizer": again.optimizer}
    assert manager.restore_latest(state) == 2
    assert again.values() == run.values()
    for step in (3, 4):
        manager.save(step, state)
        assert manager.path(2) == path
    assert manager.steps() == [1, 2, 4]
    with warns(r"\(2, 4\)"):
        manager.save(2, state)
    manager.wait()
    assert names_in(folder) == [*named(2, 4, aside=1), *named(1, 2)]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 cannot train on a CPU")
def test_steps_that_were_written_through_dcp_are_resumed_and_never_deleted(folder):
    on_ranks(2, through_dcp, folder)


@contextlib.contextmanager
def traffic(folder):
    """The bytes that this rank sends to S3 and gets from it. On a disk, those of its new shards."""
    seen = {"sent": 0, "got": 0}
    system, _ = fsspec.core.url_to_fs(folder)
    if "://" not in folder:
        before = {each["ino"] for each in system.find(folder, detail=True).values()}
        yield seen
        own = f"shard-{dist.get_rank():05}"
        found = [e for name, e in system.find(folder, detail=True).items() if own in name]
        seen["sent"] = sum(each["size"] for each in found if each["ino"] not in before)
        return
    s3fs = pytest.importorskip("s3fs")
    call = s3fs.core._error_wrapper

    async def counted(method, **options):
        answer, request = await call(method, **options), options.get("kwargs") or {}
        if "shard-" in request.get("Key", ""):
            seen["sent"] += len(request.get("Body", b""))
            seen["got"] += answer["ContentLength"] if "Body" in answer else 0
        return answer

    with mock.patch.object(s3fs.core, "_error_wrapper", counted):
        yield seen


TRAINED, FROZEN = 4 * SIZE, 16 * SIZE  # in bytes, on each of two ranks


def save_what_changed(folder):
    manager = saved(CheckpointManager(folder, incremental=True), [1])
    for step in (2, 3, 3):
        with traffic(folder) as seen:
            saved(manager, [step])
        assert TRAINED < seen["sent"] < 1.2 * TRAINED
        assert step == 2 or seen["got"] < TRAINED  # the base is downloaded only once

    once(lambda: rewrite(shards(manager.path(3), 1)[0], flip))
    with traffic(folder) as seen:
        saved(manager, [4])
    assert (seen["sent"] > FROZEN) == (dist.get_rank() == 1)
    manager = CheckpointManager(folder, 1, incremental=True)
    assert resumed(manager) == 4
    assert saved(manager, [5, 6]).steps() == [6]
    assert resumed(manager) == 6


def test_an_incremental_step_writes_what_changed_and_leaves_a_damaged_base_behind(folder):
    on_ranks(2, save_what_changed, folder)


def reuse_what_is_sound(folder):
    """Equal tensors must each find their own chunk, in whatever order the shard lists them."""
    state = {str(n): torch.full((SIZE,), dist.get_rank()) for n in range(12, 0, -1)}
    manager = CheckpointManager(folder, incremental=True, collective=True)
    saved(manager, [1], lambda _: state)
    once(lambda: rewrite(shards(manager.path(1), 1)[0], flip))
    with traffic(folder) as seen:
        saved(manager, [2], lambda _: state)
    portackpt.verify(manager.path(2))
    return seen["sent"] // (8 * SIZE)


def test_only_the_tensor_that_is_damaged_in_a_reused_shard_is_written_again(tmp_path):
    assert on_ranks(2, reuse_what_is_sound, str(tmp_path)) == [0, 1]


def save_with_a_base(folder, first, second):
    portackpt.save(sharded(1), first)
    for step in (2, 3):
        with traffic(folder) as seen:
            portackpt.save(sharded(step), second, base=first, collective=True)
        assert TRAINED < seen["sent"] < 1.2 * TRAINED
    portackpt.save(sharded(4), f"{first}/" if "://" in folder else f"{first}/.", base=first)
    assert holds(portackpt.load(first), 4)

    once(lambda: rewrite(shards(str(first), 1)[0], lambda data: b""))
    with pytest.raises(portackpt.Error, match="save without `base`"):
        portackpt.save(sharded(5), f"{folder}/third", base=first)
    once(lambda: portackpt.save(whole(1), f"{folder}/one.h5", collective=False))
    with pytest.raises(portackpt.FormatError, match="save without `base`"):
        portackpt.save(sharded(5), f"{folder}/third", base=f"{folder}/one.h5")
    portackpt.save(sharded(6), f"{folder}/one.h5")
    assert holds(portackpt.load(f"{folder}/one.h5"), 6)
    assert [name for name in names_in(folder) if name.startswith("one")] == ["one.h5"]


def test_a_directory_is_a_base_under_any_spelling_of_its_name(folder, tmp_path):
    paths = [f"{folder}/{n}" if "://" in folder else tmp_path / folder / n for n in "ab"]
    on_ranks(2, save_with_a_base, folder, *paths)
