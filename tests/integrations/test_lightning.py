"""A real Trainer, with the plug-in and the callback."""

import argparse
import dataclasses
import io
import os
import random
import sys
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
from support.counting import Accumulating, Annealing, Caching
from support.locked import OPTIONS
from support.processes import in_fresh_process, run_python
from support.training import Net, state_by_name, weights
from support.trees import assert_same
from torch.utils.data import DataLoader

import portackpt
from portackpt.__main__ import main

pl = pytest.importorskip("lightning.pytorch")
torchmetrics = pytest.importorskip("torchmetrics")

from portackpt.lightning import CheckpointIO, ExactResume, load_from_checkpoint  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("ignore::UserWarning:.*lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("error::portackpt.PortackptWarning"),
]

ROOT = Path(__file__).parents[2]
DATA = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def own_environment():
    """Lightning leaves variables behind by which a later Trainer takes itself for a rank."""
    with mock.patch.dict(os.environ):
        yield


class Steps:
    def training_step(self, batch, index):
        return self.net(batch).pow(2).mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch).pow(2).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.get("lr", 0.1))
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Task(Steps, pl.LightningModule):
    def __init__(self, order="ab", lr=0.1, bias=True, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(order, torch.initial_seed(), 0.5, bias)


def trainer_of(*callbacks, package=pl, plugin=None, **options):
    return package.Trainer(
        **{"accelerator": "cpu", **QUIET, **options},
        plugins=[plugin or CheckpointIO()],
        callbacks=list(callbacks),
        enable_checkpointing=any(hasattr(each, "best_model_path") for each in callbacks),
    )


def outcome(trainer):
    module = trainer.lightning_module
    return {
        "weights": weights(module),
        "moments": state_by_name(module, trainer.optimizers[0]),
        "progress": (trainer.current_epoch, trainer.global_step),
        "next draw": torch.rand(1),
    }


def fit(folder, resume=None, *, order="ab", exact=True, saving=None, loader=None, **options):
    """A resumed run starts from other weights and other random streams."""
    torch.manual_seed(1 if resume else 0)
    validation = DataLoader(DATA, 6) if options.pop("validate", False) else None
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **(saving or {}))
    trainer = trainer_of(saver, *([ExactResume()] if exact else []), **options)
    training = DataLoader(DATA, 4, shuffle=True, **(loader or {}))
    trainer.fit(Task(order), training, validation, ckpt_path=resume and f"{folder}/{resume}")
    return outcome(trainer)


def saved(module, file, datamodule=None, **options):
    trainer = trainer_of(max_epochs=1, **options)
    trainer.fit(module, datamodule or DataLoader(DATA, 4))
    trainer.save_checkpoint(file)
    return module


def edit(file, change):
    checkpoint = portackpt.load(file)
    change(checkpoint)
    portackpt.save(checkpoint, file)


def test_a_stopped_run_with_dropout_and_shuffling_continues_in_a_fresh_process(tmp_path):
    expected = fit(tmp_path / "whole", max_epochs=3, validate=True)
    folder = tmp_path / "not" / "there"
    fit(folder, max_epochs=1, validate=True)
    portackpt.verify(folder / "step=3.ckpt")
    options = {"order": "ba", "max_epochs": 3, "validate": True}
    assert_same(in_fresh_process(fit, folder, "step=3.ckpt", **options), expected)


def test_the_plug_in_alone_continues_a_run_without_randomness(tmp_path):
    def run(epochs, resume=None):
        torch.manual_seed(bool(resume))
        module = Task()
        module.net.drop.p = 0
        saver = pl.callbacks.ModelCheckpoint(tmp_path, save_last=True)
        trainer = trainer_of(saver, max_epochs=epochs)
        trainer.fit(module, DataLoader(DATA, 4), ckpt_path=resume, weights_only=True)
        return outcome(trainer) | {"next draw": None}

    run(1)
    resumed = run(3, "last")
    assert sorted(os.listdir(tmp_path)) == ["epoch=2-step=9.ckpt", "last.ckpt"]
    assert_same(resumed, run(3))


def test_without_the_callback_a_run_with_dropout_ends_elsewhere(tmp_path):
    expected = fit(tmp_path, max_epochs=2, exact=False)["weights"]["net.a.weight"]
    with pytest.warns(portackpt.PortackptWarning, match=r"step=3\.ckpt: .*without ExactResume"):
        resumed = fit(tmp_path, "step=3.ckpt", max_epochs=2)
    assert not torch.equal(resumed["weights"]["net.a.weight"], expected)


@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validate": True},
        {"validate": True, "saving": {"save_on_train_epoch_end": False}},
        {"validate": True, "check_val_every_n_epoch": 2},
        {"saving": {"every_n_train_steps": 3}},
        {"validate": True, "saving": {"every_n_train_steps": 3}},
        {"loader": {"num_workers": 1, "multiprocessing_context": "fork"}},
    ],
    ids=str,
)
def test_every_way_of_saving_at_the_end_of_an_epoch_continues(tmp_path, length, options):
    expected = fit(tmp_path, **length, **options)
    assert_same(fit(tmp_path, "step=6.ckpt", **length, **options), expected)


def test_without_saved_streams_a_resumed_run_does_not_repeat_its_first_draws(tmp_path):
    def first_draws(exact, **options):
        class Drawing(pl.Callback):
            def on_train_start(self, trainer, module):
                draws.extend([torch.rand(1).item(), random.random(), np.random.rand()])

        draws, saver = [], pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(0)
        trainer = trainer_of(saver, Drawing(), *exact, max_epochs=3)
        trainer.fit(Task(), DataLoader(DATA, 4), **options)
        return draws

    draws = first_draws([])
    for step in 3, 6:
        with pytest.warns(portackpt.PortackptWarning, match="this run is seeded anew"):
            draws += first_draws([ExactResume()], ckpt_path=tmp_path / f"step={step}.ckpt")
    assert len(set(draws)) == 9


def test_reordered_layers_are_refused_if_the_optimizer_was_saved_without_names(tmp_path):
    fit(tmp_path, max_epochs=1, exact=False)
    with pytest.raises(portackpt.MismatchError, match=r"step=3\.ckpt: .*net\.a\.weight where the"):
        fit(tmp_path, "step=3.ckpt", order="ba", max_epochs=2)
    with pytest.warns(portackpt.PortackptWarning, match="without ExactResume"):
        expected = fit(tmp_path, "step=3.ckpt", max_epochs=3)
    assert_same(fit(tmp_path, "step=6.ckpt", order="ba", max_epochs=3), expected)


class Tallying(Task):
    """It has an epoch's losses in a list, and a metric that Lightning resets."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(self.net, Annealing(), Caching(), Accumulating())
        self.losses, self.sums, self.metric = [], [], torchmetrics.SumMetric()

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.losses.append(loss)
        self.metric(loss.detach())
        self.log("sum", self.metric, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.sums.append(sum(self.losses).item())
        self.losses.clear()


def tally(folder, resume=None, *, saving=None, **options):
    torch.manual_seed(0)
    module = Tallying()
    sums = module.sums
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **(saving or {}))
    trainer = trainer_of(saver, ExactResume(), max_epochs=2, **options)
    loaders = DataLoader(DATA, 4), DataLoader(DATA, 6)
    trainer.fit(module, *loaders, ckpt_path=resume and f"{folder}/{resume}")
    return outcome(trainer) | {"sums": sums, "metric": trainer.callback_metrics["sum"]}


@pytest.mark.parametrize("at_the_end", [False, True], ids=["after validation", "after the epoch"])
def test_a_modules_own_counters_go_on(tmp_path, at_the_end):
    options = {"saving": {"save_on_train_epoch_end": at_the_end}, "num_sanity_val_steps": 0}
    expected = tally(tmp_path, **options)
    assert len(expected["sums"]) == 2
    assert_same(tally(tmp_path, "step=3.ckpt", **options), expected)


def test_each_rank_gets_its_own_counters_back_on_its_device(accelerator, file):
    from portackpt._integrations import counters

    layers = [Accumulating().to(accelerator) for _ in range(2)]
    for rank, layer in enumerate(layers):
        layer(torch.full((2,), rank + 1.0, device=accelerator))
    portackpt.save(list(map(counters.of, layers)), file)
    for rank, world_size, source in (0, 2, 0), (1, 2, 1), (2, 3, 0):
        twin = Accumulating()
        counters.put(twin, portackpt.load(file), rank, world_size, torch.device(accelerator))
        for name in "running", "first", "late", "total":
            assert str(getattr(twin, name).device) == accelerator
            assert_same(getattr(twin, name).cpu(), getattr(layers[source], name).cpu())
        assert str(twin.means[0].device) == accelerator
        assert (type(twin.drift), twin.window.maxlen, twin.batch) == (np.float32, 3, None)


class Stalling(Task):
    def on_train_epoch_end(self):
        self.log("train", 1.0 + self.current_epoch)

    def validation_step(self, batch, index):
        self.log("loss", 1.0 + self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        config = {"scheduler": scheduler, **self.hparams.extra}
        return {"optimizer": optimizer, "lr_scheduler": config}


@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_steps": 16}], ids=str)
@pytest.mark.parametrize(
    ("config", "saving", "stops"),
    [
        ({"monitor": "loss"}, {}, [4, 8, 12]),
        ({"monitor": "train", "frequency": 2}, {}, [4, 8, 12]),
        ({"monitor": "loss"}, {"save_on_train_epoch_end": False}, [4, 8, 12]),
        ({"monitor": "train"}, {"every_n_train_steps": 2}, [6, 14]),
    ],
    ids=str,
)
def test_a_plateau_scheduler_misses_no_epoch(tmp_path, length, config, saving, stops):
    def run(folder, resume):
        torch.manual_seed(0)
        saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
        trainer = trainer_of(saver, ExactResume(), **length)
        loader = ResumableLoader() if "every_n_train_steps" in saving else DataLoader(DATA, 3)
        trainer.fit(Stalling(extra=config), loader, DataLoader(DATA, 6), ckpt_path=resume)
        module = trainer.lightning_module
        return weights(module), module.lr_schedulers().state_dict()

    expected = run(folder := tmp_path / "whole", None)
    for step in stops:  # each from what the resumed run before it saved
        resume, folder = folder / f"step={step}.ckpt", tmp_path / str(step)
        assert_same(run(folder, resume), expected)


def sharding(name, **options):
    """A subclass, since Lightning allows FSDPStrategy itself only on a GPU. It stops at once."""

    def setup_environment(self):
        raise InterruptedError

    cls = getattr(pl.strategies, name)
    return type(name, (cls,), {"setup_environment": setup_environment})(**options)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_strategy_that_could_not_resume_from_the_plug_in_is_refused_at_the_start(is_wrapped):
    name, whole, sharded = "FSDPStrategy", {}, {"state_dict_type": "sharded"}

    def run(plugin, options):
        plugin = pl.plugins.AsyncCheckpointIO(plugin) if is_wrapped else plugin
        trainer = trainer_of(plugin=plugin, strategy=sharding(name, **options), devices=1)
        trainer.fit(Task(), DataLoader(DATA, 4))

    with pytest.raises(
        portackpt.UnsupportedError, match=f"{name} always loads with torch.*leave the plug"
    ):
        run(CheckpointIO(), whole)
    for plugin, options in (pl.plugins.TorchCheckpointIO(), whole), (CheckpointIO(), sharded):
        with pytest.raises(InterruptedError):
            run(plugin, options)


class ResumableLoader:
    """Like torchdata's, it draws from the global stream whenever it is started."""

    def __init__(self):
        self.position = 0

    def __len__(self):
        return 4

    def __iter__(self):
        torch.rand(1)
        self.position %= 4
        return self

    def __next__(self):
        if self.position == 4:
            raise StopIteration
        self.position += 1
        return DATA.chunk(4)[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_loader_with_state_continues_within_an_epoch(tmp_path):
    def run(resume):
        torch.manual_seed(bool(resume))
        saver = pl.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2
        )
        trainer = trainer_of(saver, ExactResume(), max_epochs=2)
        trainer.fit(Task(), ResumableLoader(), ckpt_path=resume)
        return outcome(trainer)

    expected = run(None)
    assert_same(run(tmp_path / "step=2.ckpt"), expected)


def fit_two_ranks(folder, resume):
    class Seeded(pl.Callback):
        def setup(self, trainer, module, stage):
            torch.manual_seed(trainer.global_rank + (7 if resume else 0))

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # so that forking is safe
    torch.manual_seed(0)
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = trainer_of(
        Seeded(), saver, ExactResume(), max_epochs=3, devices=2, strategy="ddp_fork"
    )
    module = Task()
    module.net.register_forward_hook(lambda net, inputs, output: module.tail(output))
    module.tail = Accumulating()  # its values differ by rank
    trainer.fit(module, DataLoader(DATA, 2, shuffle=True), ckpt_path=resume)
    return weights(module)


def resume_two_ranks(folder):
    return fit_two_ranks(folder, None), fit_two_ranks(folder, folder / "epoch=0.ckpt")


def test_each_rank_continues_its_own_streams(tmp_path):
    expected, resumed = in_fresh_process(resume_two_ranks, tmp_path)
    assert_same(resumed, expected)
    with pytest.warns(portackpt.PortackptWarning, match="for 2 ranks but this run has 1"):
        fit(tmp_path, "epoch=0.ckpt", max_epochs=2)


def test_testing_from_a_checkpoint_leaves_the_streams_alone(tmp_path):
    fit(tmp_path, max_epochs=1)
    draws = []
    for path in [None, tmp_path / "step=3.ckpt"]:
        torch.manual_seed(5)
        trainer_of(ExactResume()).validate(Task(), DataLoader(DATA, 6), path, verbose=False)
        draws.append(torch.rand(1))
    assert_same(*draws)


def test_other_parameter_groups_are_a_mismatch_that_names_the_parameters(tmp_path):
    class OnlyA(Task):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net.a.parameters())

    fit(tmp_path, max_epochs=1)
    message = r"step=3\.ckpt: optimizer_states/0/param_groups/0 has \[net.b.weight, net.b.bias\] on"
    with pytest.raises(portackpt.MismatchError, match=message):
        trainer_of(ExactResume(), max_epochs=2).fit(
            OnlyA(), DataLoader(DATA, 4), ckpt_path=tmp_path / "step=3.ckpt"
        )


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.a)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.a, optimizer)


class Frozen(Task):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net.b.parameters())


def test_a_group_that_is_added_after_resuming_continues(tmp_path):
    def run(resume):
        torch.manual_seed(bool(resume))
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer = trainer_of(ExactResume(), Thaw(), saver, max_epochs=3)
        trainer.fit(Frozen(), DataLoader(DATA, 4), ckpt_path=resume)
        return trainer

    expected = outcome(run(None))
    assert_same(outcome(run(tmp_path / "epoch=0.ckpt")), expected)
    assert len(run(tmp_path / "epoch=1.ckpt").optimizers[0].param_groups) == 2


def test_restore_matches_a_lightning_checkpoint_by_name(tmp_path):
    expected = fit(tmp_path, max_epochs=1)
    module = Task("ba")
    optimizer = torch.optim.Adam(module.parameters())
    target = {"state_dict": module, "optimizer_states": [optimizer]}
    portackpt.restore(target, tmp_path / "step=3.ckpt")
    assert_same(state_by_name(module, optimizer), expected["moments"])


def test_a_converted_checkpoint_of_lightning_continues(tmp_path):
    options = {"exact": False, "max_epochs": 2}
    fit(tmp_path, plugin=pl.plugins.TorchCheckpointIO(), **options)
    expected = fit(tmp_path, "step=3.ckpt", plugin=pl.plugins.TorchCheckpointIO(), **options)
    assert not main(["convert", f"{tmp_path}/step=3.ckpt", f"{tmp_path}/new.h5"])
    assert_same(fit(tmp_path, "new.h5", **options), expected)


def test_the_package_pytorch_lightning_works_too(tmp_path):
    other = pytest.importorskip("pytorch_lightning")

    class Theirs(Steps, other.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(dropout=0.5)

    def run(resume):
        torch.manual_seed(bool(resume))
        saver = other.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer = trainer_of(saver, ExactResume(), package=other, max_epochs=2)
        trainer.fit(Theirs(), DataLoader(DATA, 4, shuffle=True), ckpt_path=resume)
        return outcome(trainer)

    expected = run(None)
    loaded = load_from_checkpoint(Theirs, tmp_path / "epoch=1.ckpt")
    assert_same(weights(loaded), expected["weights"])
    assert_same(run(tmp_path / "epoch=0.ckpt"), expected)


def test_fabric_and_the_asynchronous_wrapper_take_the_plug_in(tmp_path, file):
    from lightning.fabric import Fabric

    fabric, net, target = Fabric(accelerator="cpu", plugins=[CheckpointIO()]), Net(), Net(seed=1)
    fabric.save(file, {"net": net, "step": 3})
    portackpt.verify(file)
    assert fabric.load(file, {"net": target}) == {"step": 3}
    assert_same(weights(target), weights(net))

    wrapper = pl.plugins.AsyncCheckpointIO(CheckpointIO())
    expected = fit(tmp_path, max_epochs=2, plugin=wrapper)
    assert_same(fit(tmp_path, "step=3.ckpt", max_epochs=2, plugin=wrapper), expected)


def test_a_url_is_saved_to_resumed_from_and_pruned():
    url, memory = "memory://lightning/run", fsspec.filesystem("memory")
    expected = fit(url, max_epochs=2)
    assert_same(fit(url, "step=3.ckpt", max_epochs=2), expected)
    memory.rm("/lightning", recursive=True)
    trainer_of(pl.callbacks.ModelCheckpoint(url), max_epochs=2).fit(Task(), DataLoader(DATA, 4))
    assert memory.find("/lightning") == ["/lightning/run/epoch=1-step=6.ckpt"]
    memory.rm("/lightning", recursive=True)


@pytest.mark.parametrize("folder", ["", "~/a b/", "memory://é/"])
def test_removal_takes_one_file_and_ignores_a_missing_one(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    plugin = CheckpointIO()
    for name in ["[1].ckpt", "1.ckpt"]:
        plugin.save_checkpoint({"name": name}, folder + name)
    plugin.remove_checkpoint(folder + "[1].ckpt")
    plugin.remove_checkpoint(folder + "[1].ckpt")
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(folder + "[1].ckpt")
    assert plugin.load_checkpoint(folder + "1.ckpt") == {"name": "1.ckpt"}
    plugin.remove_checkpoint(folder + "1.ckpt")


@pytest.mark.parametrize("folder", ["", "memory://shards/", "locked://shards/"])
def test_removal_takes_a_sharded_checkpoint_which_is_a_folder(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    plugin = CheckpointIO(storage_options=OPTIONS if "locked" in folder else None)
    for name in ["[1].ckpt/meta.pt", "[1].ckpt/deeper/__0_0.distcp", "1.ckpt/meta.pt"]:
        plugin.save_checkpoint({"name": name}, folder + name)
    plugin.remove_checkpoint(folder + "[1].ckpt")
    left = fsspec.filesystem("memory").ls("shards", detail=False) if folder else os.listdir()
    assert list(map(os.path.basename, left)) == ["1.ckpt"]
    assert plugin.load_checkpoint(folder + "1.ckpt/meta.pt") == {"name": "1.ckpt/meta.pt"}
    plugin.remove_checkpoint(folder + "1.ckpt")


def test_removal_of_an_empty_path_spares_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CheckpointIO().save_checkpoint({}, "1.ckpt")
    CheckpointIO().remove_checkpoint("")
    assert os.listdir() == ["1.ckpt"]


def test_removal_of_a_link_leaves_the_folder_that_it_leads_to(tmp_path):
    CheckpointIO().save_checkpoint({}, tmp_path / "best.ckpt/meta.pt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    CheckpointIO().remove_checkpoint(tmp_path / "last.ckpt")
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["best.ckpt", "meta.pt"]


def test_storage_options_go_to_save(file):
    options = {"metadata": {"run": 7}, "exclude": "big"}
    CheckpointIO().save_checkpoint({"big": 1, "small": 2}, file, options)
    with portackpt.open(file) as opened:
        assert (opened.metadata, opened.paths()) == ({"run": 7}, ["small"])


@dataclasses.dataclass
class Settings:
    width: int


@pytest.mark.parametrize("weights_only", [None, False, True])
def test_only_trusted_admits_a_class_whatever_weights_only_says(file, weights_only):
    saved(Task(extra=Settings(3)), file)
    with pytest.raises(portackpt.UntrustedError, match="Settings"):
        CheckpointIO().load_checkpoint(file, weights_only=weights_only)
    with pytest.raises(portackpt.UntrustedError, match="Settings"):
        load_from_checkpoint(Task, file, weights_only=weights_only)
    loaded = CheckpointIO(trusted=[Settings]).load_checkpoint(file, weights_only=weights_only)
    assert loaded["hyper_parameters"]["extra"] == Settings(3)
    assert load_from_checkpoint(Task, file, trusted=[Settings]).hparams.extra == Settings(3)


class Configured(Steps, pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = Net()


class Open(Steps, pl.LightningModule):
    def __init__(self, lr, **rest):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net()


class Deferred(Steps, pl.LightningModule):
    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = Net()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "kept"

    def on_load_checkpoint(self, checkpoint):
        self.hparams.note = checkpoint["note"], len(self.state_dict())


@pytest.mark.parametrize(
    ("build", "overrides"),
    [
        (lambda: Task("ba", 0.5, extra=[1, {"a": None}]), {}),
        (lambda: Task(lr=0.5), {"lr": 0.25}),
        (lambda: Configured({"lr": 0.5, "depth": 2}), {"depth": 3}),
        (lambda: Configured(argparse.Namespace(lr=0.5)), {}),
        (lambda: Configured({"lr": 0.5}), {"config": {"lr": 0.25}}),
        (lambda: Open(0.5, colour="red"), {"size": 2}),
        (Deferred, {}),
    ],
)
def test_a_module_loads_as_lightning_loads_it_from_its_own_format(tmp_path, file, build, overrides):
    cls = type(saved(build(), file))
    torch.save(portackpt.load(file), tmp_path / "theirs.ckpt")
    theirs = cls.load_from_checkpoint(tmp_path / "theirs.ckpt", **overrides)
    ours = load_from_checkpoint(cls, io.BytesIO(file.read_bytes()), **overrides)
    assert_same(dict(ours.hparams), dict(theirs.hparams))
    assert_same(weights(ours), weights(theirs))


def test_hyperparameters_come_from_a_file_and_a_misspelt_override_is_refused(tmp_path, file):
    saved(Task(lr=0.5), file)
    (tmp_path / "h.yaml").write_text("lr: 0.25")
    (tmp_path / "h.csv").write_text("key,value\nlr,0.25")
    for name in ["h.yaml", "h.csv"]:
        assert load_from_checkpoint(Task, file, hparams_file=tmp_path / name).hparams.lr == 0.25
    with pytest.raises(ValueError, match=r"h\.json"):
        load_from_checkpoint(Task, file, hparams_file="h.json")
    with pytest.raises(TypeError, match="rate"):
        load_from_checkpoint(Task, file, rate=1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h.csv", "key,value\nlr,0.25\n\n"),
        ("h.csv", "value,key\n0.25,lr\n"),
        ("h.csv", "\ufeffValue, Key,note\r\n,,\r\n0.25, lr,tuned\r\n"),
        ("h.csv", "KEY;VALUE\n\nlr;2.5E-01\n"),
        ("h.csv", "key\tvalue\nlr\t0.25\n"),
        ("H.YML", "lr: 25e-2"),
        ("h.yaml", "\ufeff# tuned\r\nlr: 0.25\r\n"),
    ],
)
def test_a_hyperparameter_file_is_read_as_people_save_it(tmp_path, file, name, text):
    saved(Task(lr=0.5), file)
    (tmp_path / name).write_bytes(text.encode())
    assert load_from_checkpoint(Task, file, hparams_file=tmp_path / name).hparams.lr == 0.25


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("h.yaml", b"", "is empty"),
        ("h.yaml", b"# nothing yet\n", "is empty"),
        ("h.yaml", b"lr=0.25", "holds no mapping"),
        ("h.yaml", b"lr: [", "not valid YAML"),
        ("h.yaml", "lr: 0.25".encode("utf-16"), "not UTF-8"),
        ("h.csv", b"\n", "is empty"),
        ("h.yaml", b"lr: 0.1\nlr: 0.25", "gives lr twice"),
        ("h.yaml", b"LR: 0.25", "has LR where the checkpoint has lr"),
        ("h.yaml", b"learning_rate: 0.5", "has learning_rate, which Task does not take.*lr"),
        ("h.csv", b"key,value\nrate,0.5", "has rate, which Task does not take.*lr"),
        ("h.yaml", b"\nlr: 0,5", "line 2 has '0,5' for lr, which the checkpoint has as 0.5"),
        ("h.csv", b"lr,0.25", "starts with 'lr,0.25'.*`key,value`"),
        ("h.csv", b"key,value\nlr", "line 2.*has 1 of the header's 2 columns"),
        ("h.csv", b"key,value\n\nlr,0,25", "line 3.*has 3 of the header's 2 columns"),
        ("h.csv", b"key;value\nlr;0,25", "line 2.*'0,25' for lr.*decimal point"),
        ("h.csv", b"key,value\nlr,25%", "line 2.*'25%' for lr, which the checkpoint has as 0.5"),
        ("h.csv", b"key,value\nbias,FALSCH", "'FALSCH' for bias"),
        ("h.csv", b"key,value\nlr,0.1\nlr,0.25", "gives lr twice"),
    ],
)
def test_a_hyperparameter_file_that_cannot_be_read_says_why(tmp_path, file, name, data, words):
    saved(Task(lr=0.5), file)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"(?s){name}.* {words}"):
        load_from_checkpoint(Task, file, hparams_file=tmp_path / name)


def test_a_key_that_cannot_be_a_misspelling_is_dropped_as_lightning_drops_it(tmp_path, file):
    saved(Task(lr=0.5), file)
    edit(file, lambda checkpoint: checkpoint.update(datamodule_hyper_parameters={"batch": 4}))
    for text in "lr: 0.25\nbatch: 4", "{lr: 0.25, order: ab, bias: true, extra: null, retired: 1}":
        (tmp_path / "h.yaml").write_text(text)
        assert load_from_checkpoint(Task, file, hparams_file=tmp_path / "h.yaml").hparams.lr == 0.25


@pytest.mark.parametrize("is_saved", [False, True])
def test_text_that_looks_like_a_float_stays_as_lightning_wrote_it(tmp_path, file, is_saved):
    values = {"lr": 0.5, "run": "7e312345"}
    if is_saved:
        values |= {"commit": "1234e56", "parents": {"all": ["12e3", "4e5"]}}
    saved(Open(**values) if is_saved else Open(0.5), file)
    pl.core.saving.save_hparams_to_yaml(tmp_path / "h.yaml", values, use_omegaconf=False)
    pl.core.saving.save_hparams_to_tags_csv(tmp_path / "h.csv", values)
    for name in "h.yaml", "h.csv":
        assert load_from_checkpoint(Open, file, hparams_file=tmp_path / name).hparams == values


def test_a_missing_hyperparameter_file_is_an_error(tmp_path, file):
    saved(Task(lr=0.5), file)
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        load_from_checkpoint(Task, file, hparams_file=tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h.csv", "key,value\nlr,1e-3\non,FALSE\nup, true\nall,\"[1E3, '1e3']\"\ntag,no\n"),
        ("h.yaml", "lr: 1e-3\n'on': FALSE\nup: true\nall: [1.0E3, '1e3']\ntag: 'no'\n"),
    ],
)
def test_flags_and_exponents_become_bools_and_floats(tmp_path, file, name, text):
    saved(Open(0.5), file)
    (tmp_path / name).write_text(text)
    found = dict(load_from_checkpoint(Open, file, hparams_file=tmp_path / name).hparams)
    expected = {"lr": 0.001, "on": False, "up": True, "all": [1000.0, "1e3"], "tag": "no"}
    assert repr(found) == repr(expected)


def test_the_table_that_lightning_wrote_gives_what_was_saved(tmp_path, file):
    values = {"lr": 0.5, "clip": float("inf"), "seed": None, "run": "007", "on": "false"}
    values |= {"betas": (0.9, 0.99), "tags": "1,2"}
    saved(Open(**values), file)
    pl.core.saving.save_hparams_to_tags_csv(tmp_path / "h.csv", values)
    found = load_from_checkpoint(Open, file, hparams_file=tmp_path / "h.csv").hparams
    assert_same(dict(found), values)


def test_storage_options_open_the_urls_unless_they_are_a_hyperparameter(file):
    class Streaming(Task):
        def __init__(self, storage_options=None):
            super().__init__()
            self.given = storage_options

    saved(Task(lr=0.5), file)
    memory = fsspec.filesystem("memory")
    memory.pipe({"hparams/run.h5": file.read_bytes(), "hparams/h.yaml": b"lr: 0.25"})
    urls = {"checkpoint_path": "locked://hparams/run.h5", "hparams_file": "locked://hparams/h.yaml"}
    assert load_from_checkpoint(Task, **urls, storage_options=OPTIONS).hparams.lr == 0.25
    assert load_from_checkpoint(Streaming, file, storage_options={"a": 1}).given == {"a": 1}


def test_storage_options_for_a_remote_hparams_file_do_not_become_a_hyperparameter(file):
    class Open(Task):
        def __init__(self, **others):
            super().__init__()
            self.given = others

    saved(Task(lr=0.5), file)
    fsspec.filesystem("memory").pipe("hparams/h.yaml", b"lr: 0.25")
    remote = {"hparams_file": "locked://hparams/h.yaml", "storage_options": OPTIONS}
    assert load_from_checkpoint(Open, file, **remote).given == {"lr": 0.25}


def test_strict_decides_whether_other_keys_are_an_error(file):
    class Lenient(Task):
        strict_loading = False

    expected = saved(Task(), file).net.a.weight
    with pytest.raises(portackpt.MismatchError, match=r"(?s)run\.h5: .*strict=False.*net\.a\.bias"):
        load_from_checkpoint(Task, file, bias=False)
    for cls, strict in [(Task, False), (Lenient, None)]:
        with pytest.warns(portackpt.PortackptWarning, match=r"net\.a\.bias"):
            loaded = load_from_checkpoint(cls, file, strict=strict, bias=False)
        assert_same(loaded.net.a.weight, expected)


def test_the_module_goes_where_map_location_says(accelerator, file):
    expected = weights(saved(Task(), file))
    loaded = load_from_checkpoint(Task, file, map_location=accelerator)
    assert {str(p.device) for p in loaded.parameters()} == {accelerator}
    assert_same(weights(loaded), expected)
    edit(file, lambda checkpoint: checkpoint.update(state_dict=loaded.state_dict()))
    assert str(load_from_checkpoint(Task, file).device) == accelerator
    assert CheckpointIO().load_checkpoint(file)["state_dict"]["net.a.bias"].is_cpu


class Data(pl.LightningDataModule):
    def __init__(self, size, name="a"):
        super().__init__()
        self.save_hyperparameters()
        self.served = 0

    def train_dataloader(self):
        self.served += 1
        return DataLoader(DATA, self.hparams.size)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def test_a_data_module_gets_its_hyperparameters_and_state(file):
    saved(Task(), file, Data(6))
    loaded = load_from_checkpoint(Data, file, name="b")
    assert (dict(loaded.hparams), loaded.served) == ({"size": 6, "name": "b"}, 1)


def test_nothing_that_the_hyperparameters_name_is_imported_or_called(tmp_path, file, monkeypatch):
    (tmp_path / "named_by_the_file.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    saved(Open(0.5), file)
    named = {"_instantiator": "named_by_the_file.build", "_class_path": "named_by_the_file.Task"}
    edit(file, lambda checkpoint: checkpoint["hyper_parameters"].update(named))
    assert dict(load_from_checkpoint(Open, file).hparams) == {"lr": 0.5}
    nested = {"head": [{"class_path": "named_by_the_file.Head"}]}
    edit(file, lambda checkpoint: checkpoint["hyper_parameters"].update(nested))
    with pytest.raises(portackpt.UnsupportedError, match=r"hyper_parameters/head .*pass head="):
        load_from_checkpoint(Open, file)
    assert load_from_checkpoint(Open, file, head=1).hparams.head == 1


def test_other_files_and_classes_are_refused_with_a_remedy(file):
    portackpt.save(Net().state_dict(), file)
    with pytest.raises(portackpt.MismatchError, match=r"run\.h5: .*portackpt\.restore"):
        load_from_checkpoint(Task, file)
    with pytest.raises(TypeError, match="LightningModule"):
        load_from_checkpoint(Net, file)
    torch.save({"epoch": 3}, file)
    assert CheckpointIO().load_checkpoint(file) == {"epoch": 3}


def test_the_example_resumes_a_transformers_fine_tune_to_the_same_bits(tmp_path):
    pytest.importorskip("transformers")
    script = ROOT / "examples" / "lightning_fine_tune.py"
    example = {"__name__": "example"}
    exec(script.read_text(), example)
    example["main"]([str(tmp_path / "whole"), "--epochs", "3"])
    example["main"]([str(tmp_path / "parts"), "--epochs", "3", "--stop-after", "1"])
    assert portackpt.load(tmp_path / "parts" / "last.ckpt")["epoch"] == 0
    done = run_python(script, tmp_path / "parts", "--epochs", "3", env={"HF_HUB_OFFLINE": "1"})
    assert "Restored all states" in done.stderr
    whole, parts = (portackpt.load(tmp_path / name / "last.ckpt") for name in ["whole", "parts"])
    for key in ["state_dict", "optimizer_states", "lr_schedulers", "global_step"]:
        assert_same(parts[key], whole[key])
