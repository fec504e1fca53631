"""Whatever goes wrong on one rank, all get the same error, and nothing is changed or lost."""

import datetime
import io
import time

import pytest
import torch
import torch.distributed as dist
from support.parallel import Run, sharded
from support.ranks import die_after, on_ranks
from support.sharding import shards_of
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.placement_types import _StridedShard

import portackpt
from portackpt import CorruptError, MismatchError, UnsupportedError
from portackpt._file.sharded import directory, saving

pytestmark = pytest.mark.slow

VALUES = torch.arange(7000.0).view(7, 1000)


def failure(cls, call, *args, **kwargs):
    """The message, which is the same on every rank."""
    with pytest.raises(cls) as raised:
        call(*args, **kwargs)
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, (type(raised.value), str(raised.value)))
    assert len(set(messages)) == 1, messages
    return str(raised.value)


def tree(offset):
    return {"w": sharded(VALUES + offset), "b": torch.full([100], float(offset)), "step": offset}


def assert_holds(state, offset):
    assert torch.equal(state["w"].full_tensor(), VALUES + offset)
    assert (state["b"][-1], state["step"]) == (offset, offset)


class Moody:
    def __init__(self, fails_in=None):
        self.fails_in = fails_in if dist.get_rank() == 1 else None

    def state_dict(self):
        if self.fails_in == "state_dict":
            raise KeyError("no state today")
        return {"mood": 1}

    def load_state_dict(self, state):
        if self.fails_in == "load_state_dict":
            raise KeyError("not now")


def fail_to_restore(path):
    rank = dist.get_rank()
    portackpt.save(tree(1) | {"moody": Moody()}, path)
    target = tree(0)

    wrong = target | {"b": torch.zeros(100 + rank)}
    message = failure(MismatchError, portackpt.restore, wrong, path)
    assert f"{path}: on rank 1, b is float32[100] in the file but float32[101]" in message
    failure(KeyError, portackpt.restore, target | {"moody": Moody("state_dict")}, path)
    failure(FileNotFoundError, portackpt.restore, target, path / "absent" if rank else path)
    nobody_has = {"w": target["w"], "step": 0}
    assert "b is in the file but not" in failure(MismatchError, portackpt.restore, nobody_has, path)
    assert_holds(target, 0)

    late = tree(0) | {"moody": Moody("load_state_dict")}
    assert "partly restored" in failure(portackpt.Error, portackpt.restore, late, path)

    shard = shards_of(path)[1]
    if rank == 0:
        data = bytearray(sound := shard.read_bytes())
        data[data.index((VALUES[-1] + 1).numpy().tobytes())] ^= 1
        shard.write_bytes(data)
    dist.barrier()
    message = failure(CorruptError, portackpt.restore, target, path)
    assert f"on rank 1, the data of w in the shard {shard.name} fails its checksum" in message, (
        message
    )
    assert_holds(target, 0)
    if rank == 0:
        shard.write_bytes(sound)
    dist.barrier()
    portackpt.restore(target, path)
    assert_holds(target, 1)


def test_a_restore_that_fails_on_one_rank_fails_alike_on_all_and_changes_none(tmp_path):
    on_ranks(2, fail_to_restore, tmp_path / "run")


def fail_to_save(path):
    rank = dist.get_rank()
    portackpt.save(tree(1), path)
    for save in (portackpt.save, portackpt.save_async):
        message = failure(UnsupportedError, save, tree(2) | {"moody": Moody("state_dict")}, path)
        assert "on rank 1, moody is an object whose state_dict() fails" in message
    own = path.with_name(f"of-{rank}")
    for save in (portackpt.save, lambda *args: portackpt.save_async(*args).result()):
        with pytest.raises(portackpt.Error, match="cannot see the shard"):
            save(tree(2), own)
    assert "a file object" in failure(UnsupportedError, portackpt.save, tree(2), io.BytesIO())
    call = portackpt.restore if rank else portackpt.save
    assert "rank 0 calls save, but rank 1 restore" in failure(portackpt.Error, call, tree(2), path)

    portackpt.restore(target := tree(0), path)
    assert_holds(target, 1)
    portackpt.save_async(tree(3), path).result()
    portackpt.restore(target, path)
    assert_holds(target, 3)
    assert len(shards_of(path)) == 2


def test_a_save_that_fails_on_one_rank_fails_alike_on_all_and_keeps_the_old_one(tmp_path):
    on_ranks(2, fail_to_save, tmp_path / "run")


# The rank that dies, after which call, and whether the new checkpoint is committed by then.
MOMENTS = {
    "before the ranks agree": (1, saving, "Outline", False),
    "the coordinator, while they agree": (0, saving, "Merge", False),
    "after its shard": (1, saving, "write_tree", False),
    "the coordinator, after its shard": (0, saving, "write_tree", False),
    "just before the index": (0, directory, "_absent", False),
    "after the index": (0, directory, "write_tree", True),
}


def save_and_die(path, moment, in_background):
    # A rank that dies while the others still connect is noticed only at the timeout.
    group = dist.new_group(timeout=datetime.timedelta(seconds=20))
    portackpt.save(tree(1), path)
    victim, module, name, _ = MOMENTS[moment]
    die_after(module, name, victim)
    state = tree(2)

    def save():
        if in_background:
            portackpt.save_async(state, path, collective=group).result()
        else:
            portackpt.save(state, path, collective=group)

    with pytest.raises(portackpt.Error, match="a rank has died"):
        save()
    return "survived"


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_rank_that_is_killed_leaves_one_whole_checkpoint(tmp_path, moment, in_background):
    victim, _, _, is_committed = MOMENTS[moment]
    fates = on_ranks(3, save_and_die, tmp_path, moment, in_background, may_die=True)
    assert fates == [None if rank == victim else "survived" for rank in range(3)]
    state = portackpt.load(tmp_path)
    assert torch.equal(state["w"], VALUES + 1 + is_committed)
    portackpt.save(state, tmp_path)  # one process replaces a directory with another
    assert len(shards_of(tmp_path)) == 1
    assert torch.equal(portackpt.load(tmp_path)["w"], state["w"])


def stay_away(path, has_met):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if has_met:
        portackpt.save({"step": 1}, path, collective=group)
    start = time.monotonic()
    if dist.get_rank() != 1:
        with pytest.raises(portackpt.Error, match="did not make this call within the group's time"):
            portackpt.save({"step": 2}, path, collective=group)
    waited = time.monotonic() - start
    dist.barrier()
    return waited


@pytest.mark.parametrize("has_met", [False, True])
def test_a_rank_that_does_not_make_the_call_is_an_error_after_the_timeout(tmp_path, has_met):
    waited = on_ranks(3, stay_away, tmp_path / "run", has_met)
    assert max(waited) < 30  # the default group's timeout is minutes
    assert not has_met or portackpt.load(tmp_path / "run") == {"step": 1}


def refuse_other_kinds(path):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh, local = sharded(VALUES).device_mesh, torch.ones(2, 4)
    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    ragged = DTensor.from_local(
        torch.ones(1 + 2 * dist.get_rank(), 4),
        mesh,
        sharded(local).placements,
        shape=(4, 4),
        stride=(4, 1),
    )
    kinds = {
        "the placement Partial": DTensor.from_local(torch.ones(4, 4), mesh, [Partial()]),
        "the placement _StridedShard": DTensor.from_local(
            local, mesh, [_StridedShard(0, split_factor=2)]
        ),
        "although its placements give [2, 4]": ragged,
        "a ShardedTensor": sharded_tensor.ones(spec, 4, 4),
    }
    portackpt.save({"w": torch.ones(4, 4)}, path, collective=True)
    for expected, tensor in kinds.items():
        for call in (portackpt.save, portackpt.restore):
            message = failure(UnsupportedError, call, {"w": tensor}, path)
            assert "w is sharded over processes as " in message
            assert expected in message

    older = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
    assert "fully_shard" in failure(UnsupportedError, portackpt.save, older, path, collective=True)
    model = torch.nn.Linear(2, 2)
    lazy = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
    assert "overlap_with_ddp" in failure(UnsupportedError, portackpt.save, [model, lazy], path)
    for state in (tree(0), Run("zero").state):
        message = failure(UnsupportedError, portackpt.save, state, path, collective=False)
        assert "with collective=True" in message


def test_any_other_way_to_shard_is_refused(tmp_path):
    on_ranks(2, refuse_other_kinds, tmp_path / "run")
