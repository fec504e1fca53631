"""Saving and resuming with real processes. Each group of ranks runs every scenario."""

import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.ranks import die_after, on_ranks
from support.sharding import shards_of
from support.trees import assert_same
from torch import nn
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import portackpt
from portackpt._integrations.dcp import storage_writer, write_shard
from portackpt.distributed import StorageReader, StorageWriter

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

CAN_FSDP = torch.__version__ >= "2.7"  # before that it cannot train on a CPU
CAN_SPAWN = hasattr(state_dict_saver, "AsyncCheckpointerType")
LAYOUTS = {
    "fsdp": "fsdp",
    "ddp": "ddp",
    "tensor parallel": "tensor parallel",
    "async in a thread": "fsdp" if CAN_FSDP else "tensor parallel",
    "async in a process": "fsdp",
}
SCENARIOS = [
    name
    for name, layout in LAYOUTS.items()
    if (CAN_FSDP or layout != "fsdp") and (CAN_SPAWN or "process" not in name)
]


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def build(layout, seed):
    """Seven rows split unevenly, and the last layer's one row leaves all ranks but one empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 7), nn.Linear(7, 1))
    if layout == "fsdp":
        for module in (model[0], model[2], model[3], model):
            fully_shard(module, mesh=mesh())
    elif layout == "tensor parallel":
        parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    elif layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 + seed, foreach=False)


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        model(batch).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gathered(model, optimizer):
    """From the live objects, without torch.distributed.checkpoint."""
    return {"lr": optimizer.param_groups[0]["lr"]} | {
        name.removeprefix("module."): {"weight": whole(p)}
        | {key: whole(value) for key, value in sorted(optimizer.state[p].items())}
        for name, p in model.named_parameters()
    }


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_all(folder):
    found = {}
    for name in SCENARIOS:
        model, optimizer = build(LAYOUTS[name], 0)
        train(model, optimizer, range(3))
        saved, state = gathered(model, optimizer), state_of(model, optimizer) | {"step": 3}
        options, saving = {"storage_writer": StorageWriter(folder / name)}, None
        if "process" in name:
            options["async_checkpointer_type"] = state_dict_saver.AsyncCheckpointerType.PROCESS
        if "async" in name:
            # Training goes on meanwhile, so the save needs a group of its own.
            saving = dcp.async_save(state, process_group=dist.new_group(), **options)
        else:
            dcp.save(state, **options)
        train(model, optimizer, range(3, 5))
        found[name] = {"saved": saved, "continued": gathered(model, optimizer)}
        if saving:
            saving.result()
    return found | {"refusals": refusals(folder)}


def refusals(folder):
    messages = []
    for layout in {"tensor parallel", LAYOUTS["async in a thread"]}:
        model, _ = build(layout, 0)
        for tree in (model, model.state_dict(), {"w": model[0].weight}):
            with pytest.raises(portackpt.UnsupportedError) as raised:
                portackpt.save(tree, folder / "plain.h5", collective=False)
            messages.append(str(raised.value))
    older = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    if dist.get_rank() == 0:  # its state_dict() would wait for the other rank
        with pytest.raises(portackpt.UnsupportedError) as raised:
            portackpt.save({"model": older}, folder / "plain.h5")
        messages.append(str(raised.value))
    return messages


def resume_all(folder):
    found = {}
    for name in SCENARIOS:
        model, optimizer = build(LAYOUTS[name], 1)
        state = state_of(model, optimizer) | {"step": 0}
        dcp.load(state, storage_reader=StorageReader(folder / name))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        saved = gathered(model, optimizer)
        train(model, optimizer, range(state["step"], 5))
        found[name] = {"saved": saved, "continued": gathered(model, optimizer)}
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def original(folder):
    return on_ranks(2, save_all, folder)[0]


@pytest.fixture(scope="module", params=[3, 1, 2])
def resumed(request, original, folder):
    return on_ranks(request.param, resume_all, folder)


def _require(name):
    if name not in SCENARIOS:
        pytest.skip(f"torch {torch.__version__} cannot do this on a CPU")


@pytest.mark.parametrize("name", LAYOUTS)
def test_weights_and_moments_resume_bit_for_bit(original, resumed, name):
    _require(name)
    for rank in resumed:
        assert_same(rank[name]["saved"], original[name]["saved"])
        # Another number of ranks sums in another order.
        compare = assert_same if len(resumed) == 2 else torch.testing.assert_close
        compare(rank[name]["continued"], original[name]["continued"])


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_plain_process_restores_what_the_ranks_saved(original, folder, name):
    _require(name)
    model, optimizer = build("plain", 1)
    portackpt.restore({"model": model, "optimizer": optimizer}, folder / name)
    assert_same(gathered(model, optimizer), original[name]["saved"])
    assert len(shards_of(folder / name)) == 2


def test_one_rank_cannot_save_a_sharded_model_alone(original, folder):
    assert len(original["refusals"]) >= 4
    for message in original["refusals"]:
        assert "is sharded over processes" in message
        assert "collective=True" in message or "shard it with fully_shard" in message
    assert not (folder / "plain.h5").exists()


def sharded(value):
    return {"w": distribute_tensor(torch.arange(35.0).view(5, 7) + value, mesh(), [Shard(0)])}


def _flip_last_value(shard):
    data = bytearray(shard.read_bytes())
    data[data.index(torch.tensor(34.0).numpy().tobytes())] ^= 1
    shard.write_bytes(data)


def load_harmed(folder):
    """Only the last rank needs the shard that is harmed."""
    harms = {
        "lacks": os.unlink,
        "stale": lambda shard: shutil.copy(shards_of(folder / "other")[-1], shard),
        "checksum": _flip_last_value,
    }
    dcp.save(sharded(0), storage_writer=StorageWriter(folder / "other"))
    found = {}
    for complaint, harm in harms.items():
        dcp.save(sharded(0), storage_writer=StorageWriter(folder / complaint))
        shard = shards_of(folder / complaint)[-1]
        dist.barrier()
        if dist.get_rank() == 0:
            harm(shard)
        dist.barrier()
        with pytest.raises(dcp.CheckpointException) as raised:
            dcp.load(sharded(1), storage_reader=StorageReader(folder / complaint))
        [(error, _)] = raised.value.failures.values()
        found[complaint] = shard.name, error
    rank = dist.get_rank()
    for directories, complaint in (
        (["other", "stale"], "a different index"),
        (["other", "no"], ""),
    ):
        with pytest.raises(dcp.CheckpointException, match=complaint or None):
            dcp.load(sharded(1), storage_reader=StorageReader(folder / directories[rank]))
    state = {"only": {rank: (lambda: 0) if rank else 0}}
    with pytest.raises(dcp.CheckpointException, match=r"only\.1 is a lambda"):
        dcp.save(state, storage_writer=StorageWriter(folder / "other"))
    columns = {"w": distribute_tensor(torch.zeros(5, 7), mesh(), [Shard(1)])}
    dcp.load(columns, storage_reader=StorageReader(folder / "other"))
    assert torch.equal(whole(columns["w"]), whole(sharded(0)["w"]))
    return found


@pytest.mark.skipif(
    sys.version_info >= (3, 13) and torch.__version__ < "2.11",
    reason="this DCP cannot send any exception between ranks on this Python",
)
def test_a_harmed_shard_is_named_on_every_rank(tmp_path):
    for found in on_ranks(2, load_harmed, tmp_path):
        assert len(found) == 3
        for complaint, (name, error) in found.items():
            assert type(error) is portackpt.CorruptError
            problem = str(error).removeprefix(f"{tmp_path / complaint}: ")
            assert name in problem
            assert complaint in problem


# The rank that dies, after which call, and whether the new checkpoint is committed by then.
MOMENTS = {
    "amid its shard": (1, write_shard, "write_data", False),
    "after its shard": (1, storage_writer, "write_shard", False),
    "before the index": (0, storage_writer, "IndexDraft", False),
    "after the index": (0, storage_writer, "commit", True),
}


def save_and_die(directory, moment, overwrites):
    if overwrites:
        dcp.save(sharded(0), storage_writer=StorageWriter(directory))
    victim, module, name, _ = MOMENTS[moment]
    die_after(module, name, victim)
    with pytest.raises(RuntimeError):  # gloo's, for a peer that has gone
        dcp.save(sharded(100), storage_writer=StorageWriter(directory))
    return "survived"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_rank_that_is_killed_leaves_one_whole_checkpoint(directory, moment):
    victim, _, _, is_committed = MOMENTS[moment]
    fates = on_ranks(2, save_and_die, directory, moment, True, may_die=True)
    assert fates == [None if rank == victim else "survived" for rank in range(2)]
    state, expected = {"w": torch.zeros(5, 7)}, torch.arange(35.0).view(5, 7) + 100 * is_committed
    dcp.load(state, storage_reader=StorageReader(directory))
    assert torch.equal(state["w"], expected)
    dcp.save(state, storage_writer=StorageWriter(directory))
    assert len(shards_of(directory)) == 1


def test_a_first_save_that_is_killed_is_no_checkpoint(directory):
    on_ranks(2, save_and_die, directory, "after its shard", False, may_die=True)
    with pytest.raises(portackpt.CorruptError, match="the save did not finish"):
        portackpt.load(directory)
