"""The plug-in under the strategies that shard a model or an optimizer, on several ranks."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.counting import Accumulating
from support.ranks import on_ranks
from support.trees import assert_same
from torch.utils.data import DataLoader

import portackpt

pl = pytest.importorskip("lightning.pytorch")
if torch.__version__ < "2.7":
    pytest.skip("this torch has no FSDP2 on a CPU", allow_module_level=True)

from lightning import fabric  # noqa: E402
from support.whole import never_gathering, whole_state  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.optim import ZeroRedundancyOptimizer  # noqa: E402
from torch.distributed.tensor import parallel  # noqa: E402

from portackpt.lightning import CheckpointIO, ExactResume, load_from_checkpoint  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("ignore::UserWarning:.*lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

DATA = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
LAYOUTS = ["fsdp", "fsdp, whole", "tp", "zero"]


class Net(torch.nn.Module):
    def __init__(self, is_reordered=False):
        super().__init__()
        sizes = {"up": (4, 6), "down": (6, 4), "left": (4, 4), "right": (4, 4)}
        for name in reversed(sizes) if is_reordered else sizes:
            setattr(self, name, torch.nn.Linear(*sizes[name]))
        self.drop, self.tail = torch.nn.Dropout(0.2), Accumulating()

    def forward(self, x):
        x = self.drop(self.down(self.up(x).tanh()) + x)
        return self.tail(self.right(self.left(x).tanh())).square().mean()


def spread(net, mesh, layout):
    if layout == "tp":
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        return parallel.parallelize_module(net, mesh["tensor_parallel"], plan)
    fully_shard(net.up, mesh=mesh["data_parallel"])
    return fully_shard(net, mesh=mesh["data_parallel"])


def adam(module, layout):
    if layout == "zero":
        return ZeroRedundancyOptimizer(module.parameters(), torch.optim.Adam, lr=0.1)
    return torch.optim.Adam(module.parameters(), 0.1, foreach=False)


class Task(pl.LightningModule):
    def __init__(self, layout="alone", is_reordered=False):
        super().__init__()
        self.net, self.layout, self.is_spread = Net(is_reordered), layout, False

    def configure_model(self):
        if self.layout not in ("alone", "ddp", "zero") and not self.is_spread:
            self.is_spread = bool(spread(self.net, self.device_mesh, self.layout))

    def on_train_start(self):
        if self.global_step:
            self.at_start = whole_state(self, self.trainer.optimizers[0])

    def training_step(self, batch, index):
        return self.net(batch)

    def validation_step(self, batch, index):
        self.net(batch)
        self.log("distance", abs(self.current_epoch - 1.0))

    def configure_optimizers(self):
        optimizer = adam(self, self.layout)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


def options_for(package, layout, plugin, *first):
    """The ranks have been started from outside, as by torchrun."""
    plugins = [plugin] if plugin else []
    if layout == "alone":
        return {"accelerator": "cpu", "devices": 1, "plugins": plugins}
    rank, count = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(RANK=rank, WORLD_SIZE=str(count), GROUP_RANK="0")
    plugins.append(fabric.plugins.environments.TorchElasticEnvironment())
    sizes = (1, count) if layout == "tp" else (count, 1)
    strategy = package.strategies.ModelParallelStrategy(*first, *sizes, layout != "fsdp, whole")
    if layout in ("ddp", "zero"):
        strategy = package.strategies.DDPStrategy()
    return {"accelerator": "cpu", "devices": count, "plugins": plugins, "strategy": strategy}


def seed(layout, is_resumed):
    has_own = layout not in ("alone", "tp")
    torch.manual_seed(9 * is_resumed + (dist.get_rank() if has_own else 0))


def fit(folder, layout, resume=None, *, plugin=CheckpointIO, epochs=3, reorder=False, **saving):
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", **{"save_top_k": -1} | saving)
    trainer = pl.Trainer(
        **options_for(pl, layout, plugin and plugin()),
        **QUIET,
        max_epochs=epochs,
        num_sanity_val_steps=0,
        callbacks=[saver, ExactResume()] if plugin else [saver],
    )
    if plugin:
        trainer.save_checkpoint = never_gathering()(trainer.save_checkpoint)
    torch.manual_seed(bool(resume))
    module = Task(layout, reorder)
    seed(layout, bool(resume))
    trainer.fit(module, DataLoader(DATA, 2, shuffle=True), DataLoader(DATA, 6), ckpt_path=resume)
    return trainer


def outcome(trainer):
    module = trainer.lightning_module
    return whole_state(module, trainer.optimizers[0]), module.net.tail.running, torch.rand(1)


def with_fabric(file, layout, plugin, is_resumed=False):
    first = [lambda net, mesh: spread(net, mesh, layout)]
    made = fabric.Fabric(**options_for(fabric, layout, plugin, *first))
    made.launch()
    torch.manual_seed(is_resumed)
    net = Net()
    net.tail = torch.nn.Identity()
    model = made.setup(net.eval())
    optimizer = made.setup_optimizers(adam(model, layout))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 1, 0.7)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if is_resumed:
        with never_gathering():
            assert made.load(file, state) == {"note": "left over"}
            with pytest.raises(KeyError, match="absent"):
                made.load(file, state | {"absent": 0})
    start = whole_state(net, optimizer.optimizer) if is_resumed else None
    for step in range(state["step"], 4):
        made.backward(model(DATA[step + made.global_rank * (layout != "tp") :][:2]))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step == 1:
            start = whole_state(net, optimizer.optimizer)
        if step == 1 and plugin:
            with never_gathering():
                made.save(file, state | {"step": 2, "note": "left over"})
    return start, whole_state(net, optimizer.optimizer)


def first_attempts(root):
    expected = {}
    for layout in LAYOUTS:
        expected[layout] = outcome(fit(root / f"stock {layout}", layout, plugin=None))
        assert_same(outcome(fit(root / layout, layout)), expected[layout])
        expected["fabric", layout] = with_fabric(None, layout, None)
        with_fabric(root / f"fabric {layout}", layout, CheckpointIO())
    return expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    return root, on_ranks(2, first_attempts, root)


def resume_each(root, expected):
    expected = expected[dist.get_rank()]
    for layout in LAYOUTS:
        assert (root / layout / "epoch=0.ckpt/index.h5").exists()
        resumed = fit(root / "resumed" / layout, layout, root / layout / "epoch=0.ckpt")
        assert_same(outcome(resumed), expected[layout])
        resumed = with_fabric(root / f"fabric {layout}", layout, CheckpointIO(), is_resumed=True)
        assert_same(resumed, expected["fabric", layout])
    with mock.patch.object(Task, "strict_loading", False):
        resumed = fit(root / "lenient", "fsdp", root / "fsdp/epoch=0.ckpt")
    assert_same(outcome(resumed), expected["fsdp"])
    # No rank's part of the optimizer passes for the whole.
    target = {"state_dict": (module := Task()), "optimizer_states": [adam(module, "ddp")]}
    with pytest.raises(portackpt.MismatchError, match="optimizer_states/0"):
        portackpt.restore(target, root / "zero/epoch=0.ckpt", collective=True)
    go_on(root, expected, ["fsdp", "tp", "zero", "ddp"], contextlib.nullcontext)


def new_streams():
    return pytest.warns(portackpt.PortackptWarning, match="RNG states for 2 ranks")


def go_on(root, expected, layouts, warning=new_streams):
    """The last checkpoint has the state with which the stock run ended."""
    for source in "fsdp", "tp", "zero":
        for layout in layouts:
            file = root / source / "epoch=2.ckpt"
            with warning():
                trainer = fit(root / "on", layout, file, epochs=4, reorder=True, save_top_k=0)
            assert_same(trainer.lightning_module.at_start, expected[source][0])
            start, _ = with_fabric(root / f"fabric {source}", layout, CheckpointIO(), True)
            assert_same(start, expected["fabric", source][0])


def test_three_ranks_go_on_from_two_with_their_layers_in_another_order(saved):
    root, expected = saved
    on_ranks(3, go_on, root, expected[0], ["fsdp", "zero"])


def test_one_process_goes_on_from_two_ranks_and_loads_their_module(saved):
    root, expected = saved
    with mock.patch.dict(os.environ):
        go_on(root, expected[0], ["alone"])
    module = load_from_checkpoint(Task, root / "fsdp/epoch=2.ckpt")
    assert_same(whole_state(module), expected[0]["fsdp"][0]["weights"])


def alone_in_a_group(root, expected):
    with new_streams():
        trainer = fit(root / "one", "fsdp", root / "fsdp/epoch=2.ckpt", epochs=5)
    assert_same(trainer.lightning_module.at_start, expected["fsdp"][0])
    ended = outcome(trainer)
    assert_same(outcome(fit(root / "two", "fsdp", root / "one/epoch=3.ckpt", epochs=5)), ended)


def test_the_model_parallel_strategy_resumes_on_a_single_rank(saved):
    root, expected = saved
    on_ranks(1, alone_in_a_group, root, expected[0])


def rotate(root, expected):
    def in_background():
        return pl.plugins.AsyncCheckpointIO(CheckpointIO())

    for layout, plugin in ("fsdp", CheckpointIO), ("fsdp", in_background), ("zero", in_background):
        folder = root / f"{layout} {plugin.__name__}"
        options = {"monitor": "distance", "save_top_k": 1, "save_last": True}
        trainer = fit(folder, layout, plugin=plugin, **options)
        dist.barrier()
        assert sorted(os.listdir(folder)) == ["epoch=1.ckpt", "last.ckpt"]
        assert_same(outcome(trainer), expected[dist.get_rank()][layout])
        trainer.validate(dataloaders=DataLoader(DATA, 6), ckpt_path="best", verbose=False)
        best = portackpt.load(root / layout / "epoch=1.ckpt", select="state_dict")["state_dict"]
        assert_same(whole_state(trainer.lightning_module), dict(sorted(best.items())))

    # Lightning's own directory resumes, and leaves nothing behind when it is saved over.
    folder, options = root / "upgraded", {"save_top_k": 0, "save_last": True}
    before = outcome(fit(folder, "fsdp", plugin=None, epochs=1, **options))
    with pytest.warns(portackpt.PortackptWarning, match="without ExactResume"):
        trainer = fit(folder, "fsdp", "last", **options)
    assert_same(trainer.lightning_module.at_start, before[0])
    assert all(name.endswith(".h5") for name in os.listdir(folder / "last.ckpt"))


def second_attempts(root, expected):
    """They share their processes, each of which takes seconds to import Lightning."""
    resume_each(root, expected)
    rotate(root, expected)


def test_each_strategy_resumes_with_the_stock_bits_and_rotates_and_loads_its_best(saved):
    on_ranks(2, second_attempts, *saved)


def test_fabrics_model_parallel_strategy_still_refuses_other_plug_ins():
    strategy = fabric.strategies.ModelParallelStrategy(spread)
    with pytest.raises(NotImplementedError, match="does not support setting"):
        strategy.checkpoint_io = fabric.plugins.TorchCheckpointIO()
