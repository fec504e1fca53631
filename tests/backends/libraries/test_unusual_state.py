"""Libraries that keep state beside the weights: averages, slow weights, codebooks and metrics."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend
from support.wide import WIDTH, Wide, batch, loss_of

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]


def save(run, file, **settings):
    return run.saved(file, **settings)


def resume(run, file, **settings):
    return run.resumed(file, **settings)


def assert_continues(run, file, order="ba", **settings):
    expected = in_fresh_process(save, run, file, **settings)
    assert in_fresh_process(resume, run, file, order=order, **settings) == expected


def from_timm(source, name):
    """Runs only that file, since importing the package needs torchvision."""
    folder = Path(importlib.util.find_spec("timm").origin).parent
    spec = importlib.util.spec_from_file_location(f"timm_{Path(source).stem}", folder / source)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


class Trained(Run):
    def __init__(self, order, seed, make=torch.optim.Adam):
        self.model = Wide(order, seed)
        self.optimizer = make(self.model.parameters())
        self.tree = {"model": self.model, "optimizer": self.optimizer}

    def step(self, number):
        return descend(self.optimizer, loss_of(self.model, number))


class Averaged(Trained):
    def outcome(self):
        return {**super().outcome(), **self.tree["ema"].state_dict(prefix="ema.")}


class TimmEma(Averaged):
    def __init__(self, order, seed, version):
        super().__init__(order, seed)
        self.tree["ema"] = from_timm("utils/model_ema.py", version)(self.model, decay=0.9)

    def step(self, number):
        loss = super().step(number)
        self.tree["ema"].update(self.model)
        return loss


@pytest.mark.parametrize("version", ["ModelEmaV2", "ModelEmaV3"])
def test_timms_ema_continues(file, version):
    assert_continues(TimmEma, file, version=version)


class TimmRoundedEma(TimmEma):
    """It rounds with generators that it makes on first use, in a dict that is keyed by device."""

    def __init__(self, order, seed):
        Trained.__init__(self, order, seed)
        make = from_timm("utils/model_ema.py", "ModelEmaV3")
        self.tree["ema"] = make(self.model, decay=0.9, dtype=torch.bfloat16)


def test_timms_ema_continues_in_bfloat16(file):
    assert_continues(TimmRoundedEma, file, order="ab")  # it draws in the order of the layers


class TimmLookahead(Trained):
    def __init__(self, order, seed):
        lookahead = from_timm("optim/lookahead.py", "Lookahead")
        super().__init__(order, seed, lambda each: lookahead(torch.optim.Adam(each), k=2))


def test_timms_lookahead_continues(file):
    assert_continues(TimmLookahead, file)


class TorchEma(Trained):
    """Its averages are a list in the order of the parameters, to which it has weak references."""

    def __init__(self, order, seed):
        from torch_ema import ExponentialMovingAverage

        super().__init__(order, seed)
        self.tree["ema"] = ExponentialMovingAverage(self.model.parameters(), decay=0.9)

    def step(self, number):
        loss = super().step(number)
        self.tree["ema"].update()
        with self.tree["ema"].average_parameters(), torch.no_grad():
            return loss, loss_of(self.model, 0).item()

    def outcome(self):
        return {**super().outcome(), **dict(enumerate(self.tree["ema"].shadow_params))}


def test_torch_ema_continues(file):
    assert_continues(TorchEma, file, order="ab")


def restore_reordered_torch_ema(file):
    with pytest.raises(
        portackpt.MismatchError, match="shadow_params is matched to parameters only by position"
    ):
        portackpt.restore(TorchEma("ba", 9).tree, file)


def test_torch_ema_is_refused_once_the_layers_have_changed_order(file):
    in_fresh_process(save, TorchEma, file)
    in_fresh_process(restore_reordered_torch_ema, file)


class EmaPytorch(Averaged):
    """It holds the model as a child, or else hides it in a list."""

    def __init__(self, order, seed, as_child):
        from ema_pytorch import EMA

        super().__init__(order, seed)
        self.tree["ema"] = EMA(
            self.model, beta=0.9, update_after_step=0, update_every=2, include_online_model=as_child
        )

    def step(self, number):
        loss = super().step(number)
        self.tree["ema"].update()
        return loss


@pytest.mark.parametrize("as_child", [True, False])
def test_ema_pytorch_continues(file, as_child):
    assert_continues(EmaPytorch, file, as_child=as_child)


class ScheduleFree(Trained):
    """Its groups say which of two points the weights are at. It is saved at the average."""

    def __init__(self, order, seed):
        from schedulefree import AdamWScheduleFree

        super().__init__(order, seed, lambda each: AdamWScheduleFree(each, warmup_steps=5))

    def step(self, number):
        self.optimizer.train()
        loss = super().step(number)
        self.optimizer.eval()
        return loss


def test_schedulefree_continues(file):
    assert_continues(ScheduleFree, file)


class Quantized(Run):
    """The codebook learns by averages in buffers, or else by an optimizer inside the module."""

    def __init__(self, order, seed, learnable):
        from vector_quantize_pytorch import VectorQuantize

        options = {"threshold_ema_dead_code": 0.6}
        if learnable:
            options = {"learnable_codebook": True, "ema_update": False}
            options["in_place_codebook_optimizer"] = torch.optim.Adam
        model = Wide(order, seed)
        self.optimizer = torch.optim.Adam(model.parameters())
        model.quantizer = VectorQuantize(dim=WIDTH, codebook_size=4096, **options)
        self.tree = {"model": model, "optimizer": self.optimizer, "rng": portackpt.RNG()}

    def step(self, number):
        model = self.tree["model"]
        model.zero_grad()  # the codebook's too, since gradients are not saved
        codes, _, commitment = model.quantizer(model(batch(number))[None])
        return descend(self.optimizer, codes.pow(2).mean() + commitment.sum())


@pytest.mark.parametrize("learnable", [False, True])
def test_vector_quantize_continues(file, learnable):
    assert_continues(Quantized, file, learnable=learnable)


class Measured(Run):
    """Metrics leave their state out of `state_dict()`, and those of one group share it."""

    CLASSES = 2100  # a confusion matrix above 32 MiB

    def __init__(self, order, seed):
        import torchmetrics as metrics

        task = {"task": "multiclass", "num_classes": self.CLASSES, "average": "macro"}
        made = {
            "a": metrics.Precision(**task),
            "b": metrics.Recall(**task),
            "confusion": metrics.ConfusionMatrix("multiclass", num_classes=self.CLASSES),
        }
        scores = metrics.MetricCollection([made[name] for name in (*order, "confusion")])
        self.tree = {"scores": scores, "history": metrics.CatMetric(), "mean": metrics.MeanMetric()}

    def step(self, number):
        generator = torch.Generator().manual_seed(number)
        guesses, truth = torch.randint(20, (2, 500), generator=generator)
        self.tree["scores"].update(guesses, truth)
        self.tree["history"].update(guesses.float())
        self.tree["mean"].update(truth.float())

    def outcome(self):
        scores, history, mean = (metric.compute() for metric in self.tree.values())
        return {**scores, "history": history, "mean": mean}


def test_torchmetrics_continues(file):
    assert_continues(Measured, file)


def test_a_metric_that_goes_back_forgets_the_value_that_it_has_cached(file):
    metric = pytest.importorskip("torchmetrics").MeanMetric()
    metric.update(1.0)
    portackpt.save({"metric": metric}, file)
    metric.update(5.0)
    metric.compute()
    portackpt.restore({"metric": metric}, file)
    assert (metric.compute().item(), metric.update_count) == (1.0, 1)


def test_a_lightning_modules_changed_hyperparameter_stays(file):
    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)

    portackpt.save(Module(0.01), file)
    report = portackpt.restore(target := Module(0.1), file)
    assert target.hparams.lr == 0.1
    assert portackpt.Difference("_hparams/lr", 0.01, 0.1) in report.differences
