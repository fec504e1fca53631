"""Edits in a collective restore, and of a real model's vocabulary."""

import pytest
import torch
import torch.distributed as dist
from support.fusing import CHANGES, model_of, outputs_of, run_of, train
from support.ranks import on_ranks
from support.whole import never_gathering, whole_state
from torch import nn

import portackpt
from portackpt import MismatchError, Resize, Transpose

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}


def each_change(folder):
    for name, (before, after, edits) in CHANGES.items():
        portackpt.save(old := train(sharded(model_of(before, 0)), range(3)), folder / name)
        with never_gathering():
            portackpt.restore(new := sharded(model_of(after, 1)), folder / name, edits=edits)
        torch.testing.assert_close(*(outputs_of(train(r, [3, 4])["model"]) for r in (new, old)))


def growing(folder):
    def build(inputs, outputs, seed):
        torch.manual_seed(seed)
        return sharded(nn.Linear(inputs, outputs))

    portackpt.save(old := train(build(6, 5, 0), range(2)), folder)
    saved = whole_state(*old.values())["weights"]["weight"]
    expected = (new := build(7, 11, 1))["model"].weight.full_tensor().detach()
    expected[:5, :6] = saved
    with never_gathering():
        portackpt.restore(new, folder, edits=[Resize("model")])
    assert torch.equal(new["model"].weight.full_tensor(), expected)
    moments = [r["optimizer"].state[r["model"].weight]["exp_avg"].full_tensor() for r in (old, new)]
    assert torch.equal(moments[1], nn.functional.pad(moments[0], (0, 1, 0, 6)))


def stages(folder):
    def stage(layout, seed):
        name = str(dist.get_rank() % 2)
        model = nn.ModuleDict({name: model_of(layout, seed)[int(name)]})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}

    folder.mkdir(exist_ok=True)
    old, (*_, edits) = train(run_of("fused", 0), range(2)), CHANGES["split"]
    portackpt.save(old, whole := folder / f"{dist.get_rank()}.h5")
    portackpt.restore(first := stage("fused", 1), whole, collective=True)
    portackpt.save(first, folder / "stages", collective=True)
    for source in (whole, folder / "stages"):
        twice = [*edits, Transpose("model/1"), Transpose("model/1")]
        portackpt.restore(new := stage("apart", 2), source, edits=twice, collective=True)
        [(name, layer)] = new["model"].items()
        fused = old["model"][int(name)].qkv.weight
        assert torch.equal(layer.k.weight, fused[6:8])
        moments = new["optimizer"].state[layer.k.weight], old["optimizer"].state[fused]
        assert torch.equal(moments[0]["exp_avg"], moments[1]["exp_avg"][6:8])
        with pytest.raises(MismatchError, match="matches 'model/2'"):
            portackpt.restore(new, source, edits=[*edits, Transpose("model/2")], collective=True)


def divided_state(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(members):
        return ZeroRedundancyOptimizer(members, torch.optim.Adam, lr=0.01)

    portackpt.save(old := train(run_of("apart", 0, zero), range(3)), folder)
    portackpt.restore(new := run_of("fused", 1, zero), folder, edits=CHANGES["fuse"][2])
    torch.testing.assert_close(*(outputs_of(train(r, [3, 4])["model"]) for r in (new, old)))


def all_cases(folder):
    for case in (each_change, growing, stages, divided_state):
        (folder / case.__name__).mkdir(exist_ok=True)
        case(folder / case.__name__)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no FSDP2 on a CPU")
@pytest.mark.parametrize("count", [2, 3])
def test_sharded_runs_and_pipelines_are_edited(tmp_path, count):
    on_ranks(count, all_cases, tmp_path)
