"""No rank gets state that is another's, or a tensor that is put together from several."""

import gc
import os
import weakref
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.parallel import sharded
from support.ranks import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard

import portackpt
from portackpt import MismatchError, PortackptWarning, UnsupportedError
from portackpt.__main__ import main
from portackpt._backends.torch import torch_private
from portackpt.testing import assert_resumes

pytestmark = pytest.mark.slow
if torch.__version__ < "2.7":
    pytest.skip("this torch has no FSDP2 on a CPU", allow_module_level=True)

TOGETHER = {"collective": True}


def linear(value):
    layer = nn.Linear(8, 8)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, value)
    return layer


def fsdp(module, **options):
    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)


def after_an_evaluation(path):
    portackpt.save(linear(7), path, **TOGETHER)
    wrapped = fsdp(checkpoint_wrapper(linear(1)), reshard_after_forward=False)
    for model in (fsdp(nn.Sequential(wrapped)), fsdp(nn.Sequential(linear(1)))):
        with torch.no_grad():
            model(torch.ones(8))
        portackpt.restore(model[0], path)
        model(torch.ones(8)).sum().backward()
        assert model[0].bias.full_tensor().tolist() == [7] * 8
        with torch.no_grad():
            model(torch.ones(8))
        portackpt.save(model[0], path)
        assert portackpt.load(path).bias.tolist() == [7] * 8


def a_stage_without_shards(path):
    portackpt.save({"rank": dist.get_rank()}, path / "step-000000001.h5", **TOGETHER)
    if dist.get_rank() == 1:
        with pytest.raises(UnsupportedError, match="pass collective=True on every rank"):
            portackpt.save({"rank": 5}, path / "step-000000001.h5")
        manager = portackpt.CheckpointManager(path, keep_last=1)
        state = {"rank": 9}
        assert manager.restore_latest(state) == state["rank"] == 1
        with pytest.raises(UnsupportedError, match="pass collective=True on every rank"):
            manager.save(2, state)
        portackpt.save({"rank": 5}, path / "step-000000001.h5", collective=False)
        assert portackpt.load(path / "step-000000001.h5") == {"rank": 5}


def stages_that_each_save_alone(path):
    rank = dist.get_rank()
    path.mkdir(exist_ok=True)
    portackpt.save(linear(rank), path / f"{rank}.h5")
    for _ in range(2 * (rank == 0)):
        portackpt.save(linear(0), path / "both.h5")
    dist.barrier()
    for save in (portackpt.save, portackpt.save_async) if rank else ():
        with pytest.raises(UnsupportedError, match=r"both\.h5: rank 0 saves to this path too"):
            save(linear(1), f"{path}/./both.h5")
        assert portackpt.load(path / "both.h5").bias.tolist() == [0] * 8
    dist.barrier()
    portackpt.save(linear(rank), path / "both.h5", **TOGETHER)
    portackpt.restore(model := linear(5), path / "both.h5", **TOGETHER)
    assert model.bias.tolist() == [rank] * 8


def a_forked_worker_leaves_the_store_alone(path):
    def work():
        with mock.patch.object(torch_private, "store_and_timeout", side_effect=AssertionError):
            portackpt.save({"rank": dist.get_rank()}, f"{path}{dist.get_rank()}.h5")

    portackpt.save({}, f"{path}{dist.get_rank()}.h5")
    if (child := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert portackpt.load(f"{path}{dist.get_rank()}.h5") == {"rank": dist.get_rank()}


def weights_that_differed_under_ddp(path):
    rank, wrap = dist.get_rank(), nn.parallel.DistributedDataParallel
    portackpt.save(linear(rank), path, **TOGETHER)
    with pytest.raises(MismatchError, match="weight differed between the ranks that saved it, but"):
        portackpt.restore(model := wrap(linear(5)), path, **TOGETHER)
    assert model.module.bias.tolist() == [5] * 8
    portackpt.restore(bare := linear(5), path, **TOGETHER)
    assert wrap(bare).module.bias.tolist() == [0] * 8
    # Under local SGD they are meant to differ.
    model.module.bias.data.fill_(rank)
    portackpt.save(model, path, **TOGETHER)
    portackpt.restore(model := wrap(linear(5)), path, **TOGETHER)
    assert model.module.bias.tolist() == [rank] * 8


def buffers_that_ddp_would_not_yet_broadcast(path):
    def build():
        return {"held": nn.ModuleList([nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))])}

    data, state = torch.arange(8.0).view(4, 2) * (dist.get_rank() + 1), build()
    with torch.no_grad():
        state["held"][0](data)
    portackpt.save(state, path, **TOGETHER)
    portackpt.restore(twin := build(), path, **TOGETHER)
    models = [each["held"][0] for each in (state, twin)]
    for model in models:
        model(data).sum().backward()
    assert torch.equal(*(model.module.running_mean for model in models))


def a_member_without_state(path):
    def build(*names):
        model = fsdp(linear(1))
        return {"model": model, "sgd": torch.optim.SGD([getattr(model, n) for n in names])}

    portackpt.save(build("weight", "bias"), path)
    assert "sgd/state/model/bias" not in portackpt.restore(build("bias", "weight"), path).restored
    with pytest.raises(MismatchError, match="model/bias is in the file but not in the target"):
        portackpt.restore(build("weight"), path)


def weights_that_differed(path):
    portackpt.save(linear(dist.get_rank()), path, **TOGETHER)
    with pytest.raises(MismatchError, match="differed between the ranks that saved it, so its sha"):
        portackpt.restore(model := fsdp(linear(5)), path)
    assert model.bias.full_tensor().tolist() == [5] * 8


def two_checkpoints(path):
    rank = dist.get_rank()
    path.mkdir(exist_ok=True)
    portackpt.save({"w": torch.ones(4)}, path / f"{rank}.h5")
    for step in "01":
        portackpt.save({"w": sharded(torch.ones(4))}, path / step)
    for name in (str(rank), f"{rank}.h5"):
        with pytest.raises(MismatchError, match="rank 1 reads a different checkpoint from rank 0"):
            portackpt.restore({"w": sharded(torch.zeros(4))}, path / name)
    portackpt.restore(own := {"w": torch.zeros(4)}, path / f"{rank}.h5", **TOGETHER)
    assert own["w"].sum() == 4


class Replay:
    def __init__(self, **items):
        self.items = items

    def state_dict(self):
        return dict(self.items)

    def load_state_dict(self, state):
        self.items = dict(state)


def private_state_in_a_new_layout(path):
    own, model = {f"episode{dist.get_rank()}": torch.ones(3)}, nn.Sequential(linear(1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    portackpt.save({"model": model, "o": optimizer, "replay": Replay(**own), "cache": own}, path)
    model.append(linear(2))
    optimizer = torch.optim.Adam(model[0].parameters())
    target = {"model": model, "o": optimizer, "replay": Replay(), "cache": {}}
    report = portackpt.restore(target, path, strict=False, **TOGETHER)
    assert report.missing == ["model/1/weight", "model/1/bias"]
    assert len(optimizer.state) == 2
    assert list(target["replay"].items) == list(target["cache"]) == list(own)


def sharded_state_of_any_form(path):
    def build(value, is_sharded=True, has_state=True):
        model = fsdp(linear(1)) if is_sharded else linear(1)
        optimizer = torch.optim.SGD(model.parameters())
        rows, columns = (sharded(torch.full((8, 8), value), dim) for dim in (0, 1))
        optimizer.state.update({model.weight: {"past": [rows], "by": columns}} if has_state else {})
        return [model, optimizer]

    for is_sharded, has_state in [(True, True), (True, False), (False, True)]:
        portackpt.save(build(3.0, is_sharded), path)
        portackpt.restore(target := build(0.0, is_sharded, has_state), path)
        state = target[1].state[target[0].weight]
        assert [state["past"][0].placements, state["by"].placements] == [(Shard(0),), (Shard(1),)]
        assert (state["past"][0].full_tensor() + state["by"].full_tensor() == 6).all()
    with pytest.raises(MismatchError, match="sharded state for a parameter that is not sharded"):
        portackpt.restore(build(0.0, False, False), path, **TOGETHER)


def patterns_for_other_ranks(path):
    rank = dist.get_rank()
    tree = {"seen": {f"part{rank}": {"at": 5, "count": 7}}, f"extra{rank}": 1}
    portackpt.save(tree, path, exclude="extra1", **TOGETHER)
    with pytest.raises(MismatchError, match="nothing matches 'extra2'"):
        portackpt.save(tree, path, exclude="extra2", **TOGETHER)
    for option, expected in {"exclude": [0, 7], "select": [5, 0]}.items():
        own = {"at": 0, "count": 0}
        portackpt.restore({"seen": {f"part{rank}": own}}, path, **{option: "seen/*/at"}, **TOGETHER)
        assert list(own.values()) == expected


def loader(*part):
    data = list(range(24))
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data, *part))


def data_divided_anew(path):
    next(iter(saved := loader()))
    portackpt.save({"loader": saved}, path, **TOGETHER)
    with pytest.raises(MismatchError, match=r"loader is .* rank 0 of 2 in the file but for all of"):
        portackpt.restore({"loader": loader(1, 0)}, path, **TOGETHER)


def unusual_dtensors_and_modules(path):
    turned = sharded(torch.arange(24.0).view(4, 6)).t()
    assert portackpt.clone(turned).contiguous().to_local().is_contiguous()
    partial = DTensor.from_local(torch.ones(2), turned.device_mesh, [Partial()])
    assert portackpt.clone(partial).full_tensor().tolist() == [2, 2]
    portackpt.save(fsdp(nn.utils.parametrizations.weight_norm(linear(1))), path)
    assert torch.equal(portackpt.load(path).weight, linear(1).weight)


def a_traced_stage(path):
    from torch.distributed.pipelining import SplitPoint, pipeline

    def stage(value):
        model = nn.Sequential(linear(value), linear(value + 1))
        pipe = pipeline(model, (torch.ones(2, 8),), split_spec={"1": SplitPoint.BEGINNING})
        return pipe.get_stage_module(dist.get_rank())

    portackpt.save(stage(1), path, **TOGETHER)
    portackpt.restore(target := stage(5), path, **TOGETHER)
    assert next(target.parameters())[0, 0] == 1 + dist.get_rank()
    portackpt.restore(whole := fsdp(nn.Sequential(linear(0), linear(0))), path)
    assert [layer.bias.full_tensor()[0] for layer in whole] == [1, 2]


def the_check_of_a_resume(path):
    def build():
        model = fsdp(linear(1))
        return {"model": model, "o": torch.optim.Adam(model.parameters()), "rng": portackpt.RNG()}

    def step(run):
        run["o"].zero_grad()
        (loss := run["model"](torch.rand(8)).sum()).backward()
        run["o"].step()
        return loss

    assert_resumes(build, step)
    calls = iter(range(100))
    with pytest.raises(AssertionError, match=r"\.ranks/\.1/step\(\)"):
        assert_resumes(build, lambda run: step(run) + next(calls) * dist.get_rank())


def a_failure_frees_the_target(path):
    portackpt.save({"w": torch.ones(3)}, path, **TOGETHER)
    gc.disable()
    for options in ({}, {"rename": {"absent": "w"}}):
        target = {"w": torch.ones(3 + dist.get_rank())}
        alive = weakref.ref(target["w"])
        try:
            portackpt.restore(target, path, **options, **TOGETHER)
        except MismatchError:
            del target
        assert alive() is None


@pytest.mark.parametrize(
    "case",
    [
        after_an_evaluation,
        a_stage_without_shards,
        stages_that_each_save_alone,
        a_forked_worker_leaves_the_store_alone,
        weights_that_differed,
        weights_that_differed_under_ddp,
        buffers_that_ddp_would_not_yet_broadcast,
        a_member_without_state,
        two_checkpoints,
        private_state_in_a_new_layout,
        sharded_state_of_any_form,
        patterns_for_other_ranks,
        data_divided_anew,
        unusual_dtensors_and_modules,
        a_traced_stage,
        the_check_of_a_resume,
        a_failure_frees_the_target,
    ],
)
def test_on_two_ranks(tmp_path, case):
    on_ranks(2, case, tmp_path / "run")


def borrow_what_differed(path):
    own = {"data": {"at": dist.get_rank()}} if dist.get_rank() < 2 else {}
    portackpt.save({"w": torch.ones(3), **own}, path, **TOGETHER)
    with pytest.raises(MismatchError, match="on rank 2, data differed between the 3 ranks"):
        portackpt.restore({"w": torch.ones(3), "data": {"at": 7}}, path, **TOGETHER)


def test_a_rank_does_not_borrow_what_the_others_saved_differently(tmp_path):
    on_ranks(3, borrow_what_differed, tmp_path / "run")


class Counting(torch.optim.SGD):
    def __init__(self, parameters, rank):
        super().__init__(parameters)
        self.rank, self.tokens = rank, 0

    def count(self, tokens):
        self.tokens += tokens


def save_for_one_process(folder):
    rank = dist.get_rank()
    portackpt.save(linear(rank).state_dict(), folder / "weights", **TOGETHER)
    portackpt.save(linear(2 * rank).state_dict(), folder / "other weights", **TOGETHER)
    model = linear(1).requires_grad_(bool(rank))
    portackpt.save(
        [model, optimizer := Counting(model.parameters(), rank)], folder / "a", **TOGETHER
    )
    optimizer.count(rank)
    portackpt.save([model, optimizer], folder / "b", **TOGETHER)

    layers = [linear(1), nn.Tanh(), linear(2), nn.Tanh()]
    stage = (each if n // 2 == rank else nn.Identity() for n, each in enumerate(layers))
    portackpt.save(nn.Sequential(*stage), folder / "stages", **TOGETHER)
    dealt = OrderedDict(list(zip("abcd", layers, strict=True))[rank::2])
    portackpt.save(nn.Sequential(dealt), folder / "dealt", **TOGETHER)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    on_ranks(2, save_for_one_process, made := tmp_path_factory.mktemp("mixing"))
    return made


def test_a_state_dicts_weights_do_not_pass_for_buffers(folder):
    with pytest.raises(MismatchError, match="weight, bias differed between the 2 ranks"):
        portackpt.restore(linear(5).state_dict(), folder / "weights")
    with pytest.warns(PortackptWarning, match="differed between the 2 ranks"):
        portackpt.load(folder / "weights")


def test_an_optimizers_counter_that_differed_is_refused_but_not_a_setting_or_a_flag(folder):
    target = [model := linear(0), Counting(model.parameters(), 5)]
    portackpt.restore(target, folder / "a")
    assert (model.bias[0], target[1].rank) == (1, 5)
    target[1].count(9)
    with pytest.raises(MismatchError, match=r"1/tokens differed between the 2 ranks"):
        portackpt.restore(target, folder / "b")


def test_stages_are_rebuilt_as_the_whole_model_or_not_at_all(folder):
    assert list(map(type, portackpt.load(folder / "stages"))) == [nn.Linear, nn.Tanh] * 2
    with pytest.raises(UnsupportedError, match="in an order that is not known"):
        portackpt.load(folder / "dealt")
    layers = [linear(0), nn.Tanh(), linear(0), nn.Tanh()]
    portackpt.restore(
        nn.Sequential(OrderedDict(zip("abcd", layers, strict=True))), folder / "dealt"
    )
    assert (layers[0].bias[0], layers[2].bias[0]) == (1, 2)


def test_the_tools_do_not_pass_rank_0s_weights_off_as_everyones(folder, tmp_path, capsys):
    def output(*arguments):
        return main(list(map(str, arguments))), capsys.readouterr().out

    assert "saved by 2 ranks; weight, bias differed" in output("inspect", folder / "weights")[1]
    for options in (["--all"], ["--all", "--json"], ["--stats"]):
        assert ".ranks" in output("inspect", *options, folder / "weights")[1]
    assert output("diff", folder / "weights", folder / "weights") == (0, "no differences\n")
    status, changes = output("diff", folder / "weights", folder / "other weights")
    assert (status, changes.count("changed  .ranks/.1/"), changes.count("changed  ")) == (1, 2, 2)
    notes = portackpt.convert(folder / "weights", tmp_path / "model.safetensors")
    assert any("differed between the ranks" in note and "weight" in note for note in notes)
    notes = portackpt.convert(folder / "b", tmp_path / "model.safetensors", subtree="0")
    assert not any("differed" in note for note in notes)


def go_on_with_the_data_of_one_process(file):
    with pytest.raises(MismatchError, match=r"loader is for all of the data in the file .* 0 of 2"):
        portackpt.restore({"loader": loader()}, file, **TOGETHER)


def test_one_process_does_not_hand_its_place_in_the_data_to_two(file):
    next(iter(saved := loader(1, 0)))
    portackpt.save({"loader": saved}, file)
    on_ranks(2, go_on_with_the_data_of_one_process, file)
