"""A run that saved with torch's own writer resumes with `restore`, on any number of ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import portackpt
from portackpt._formats import blobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.unjudged,
    pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 cannot train on a CPU"),
]

SAVED = {"fsdp": False, "2-D": True, "hybrid": False}  # whether the optimizer's state is flat


def build(layout, seed):
    """Seven rows split unevenly, and the last layer's one row leaves all ranks but one empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Linear(7, 1))
    if layout == "2-D":
        both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, both["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=both["data"])
    elif layout == "hybrid":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "data")))
    elif layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 + seed, foreach=False)
    return {"model": model, "optimizer": optimizer, "step": 0}


def train(run, until):
    """Returns the whole state after that step."""
    model, optimizer = run["model"], run["optimizer"]
    for step in range(run["step"], until):
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        model(batch).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    run["step"] = until
    return {
        (name, key): (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
        for name, p in model.named_parameters()
        for key, each in [("weight", p), *sorted(optimizer.state[p].items())]
    }


def state_of(run, options):
    model, optimizer = get_state_dict(run["model"], run["optimizer"], options=options)
    return {"model": model, "optimizer": optimizer, "step": run["step"]}


def resumed_both_ways(folder, saved, layout):
    ours, theirs = build(layout, 1), build(layout, 2)
    portackpt.restore(ours, folder / saved)
    options = StateDictOptions(flatten_optimizer_state_dict=SAVED[saved])
    dcp.load(state := state_of(theirs, options), checkpoint_id=folder / saved)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(theirs["model"], theirs["optimizer"], **parts, options=options)
    theirs["step"] = state["step"]
    assert_same(found := train(ours, 5), train(theirs, 5))
    return found


def save_and_resume(folder):
    for layout, is_flat in SAVED.items():
        train(run := build(layout, 0), 3)
        state = state_of(run, StateDictOptions(flatten_optimizer_state_dict=is_flat))
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / layout, thread_count=2))
        assert_same(resumed_both_ways(folder, layout, layout), train(run, 5))
    resumed_both_ways(folder, "fsdp", "2-D")
    rows = distribute_tensor(torch.ones(8, 1024), init_device_mesh("cpu", (4,)), [Shard(0)])
    dcp.save({"w": rows}, checkpoint_id=folder / "rows")
    dcp.save({"w": rows}, checkpoint_id=folder / "alone", use_collectives=False)
    return files_read_by(lambda: portackpt.restore({"w": rows}, folder / "rows"))


def files_read_by(call):
    fetch, names = blobs.fetch, set()

    def noting(requests, *options):
        names.update(request.blob.name for request in requests)
        fetch(requests, *options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "fetch", noting)
        call()
    return {name for name in names if name.endswith(".distcp")}


def resume(folder):
    for saved in ("fsdp", "2-D"):
        resumed_both_ways(folder, saved, "fsdp")
    # An empty shard beside a tensor that is stored transposed, from a file of `torch.save`.
    saved = {"turned": torch.arange(6.0).view(2, 3).t(), "row": torch.ones(1, 6)}
    torch.save(saved, file := folder / f"{dist.get_rank()}" / "state.pt")
    row = distribute_tensor(torch.zeros(1, 6), init_device_mesh("cpu", (3,)), [Shard(0)])
    portackpt.restore(target := {"turned": torch.zeros(2, 3).t(), "row": row}, file)
    assert torch.equal(target["turned"], saved["turned"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_training_goes_on_as_after_dcp_load_on_the_same_ranks_on_fewer_and_on_one(tmp_path):
    files = on_ranks(4, save_and_resume, tmp_path)
    assert files == [{f"__{rank}_0.distcp"} for rank in range(4)]
    for rank in range(3):
        (tmp_path / str(rank)).mkdir()
    on_ranks(3, resume, tmp_path)
    for saved in SAVED:
        resumed_both_ways(tmp_path, saved, "plain")
    with pytest.raises(portackpt.UnsupportedError, match="use_collectives=False"):
        portackpt.load(tmp_path / "alone")
