"""Objects that have only `state_dict` and `load_state_dict`, such as a trainer."""

import collections
import random
import warnings

import numpy as np
import pytest
import torch
from support.training import Net, assert_same_training, fresh, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, PortackptWarning


class Trainer:
    def __init__(self, model, optimizer, epoch=0):
        self.model, self.optimizer, self.epoch = model, optimizer, epoch

    def state_dict(self):
        model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        return {"epoch": self.epoch, "model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


class OrderedTrainer(Trainer):
    def state_dict(self):
        return collections.OrderedDict(super().state_dict())


@pytest.fixture(params=[Trainer, OrderedTrainer])
def saved(request, file):
    tree = trained()
    portackpt.save({"trainer": request.param(**tree, epoch=4)}, file)
    return tree


def test_a_trainer_continues_with_a_warning_about_positions(file, saved):
    trainer = Trainer(**fresh(Net(seed=9)))
    with pytest.warns(PortackptWarning, match="trainer/optimizer is matched by position"):
        portackpt.restore({"trainer": trainer}, file)
    assert_same_training(vars(trainer), saved)
    assert trainer.epoch == 4


def test_the_keys_inside_a_trainer_are_checked_before_it_is_called(file, saved):
    trainer = Trainer(**fresh(Net("acd", seed=9)))
    before = weights(trainer.model)
    with pytest.raises(MismatchError) as caught:
        portackpt.restore({"trainer": trainer}, file)
    for line in (
        "trainer/model/c.weight is missing from the file",
        "trainer/model/b.bias is in the file but not in the target",
        "trainer/optimizer is for groups of [4] parameters in the file but for groups of [6]",
    ):
        assert line in str(caught.value)
    assert_same(weights(trainer.model), before)
    assert trainer.epoch == 0


def test_strict_false_restores_the_parts_of_a_trainer_that_fit(file, saved):
    trainer = Trainer(**fresh(Net("acd", seed=9)))
    trainer.model.a.bias = nn.Parameter(torch.zeros(7))
    expected = {**weights(trainer.model), "a.weight": saved["model"].a.weight.detach()}
    report = portackpt.restore({"trainer": trainer}, file, strict=False)
    assert_same(weights(trainer.model), expected)
    assert report.mismatched == ["trainer/model/a.bias", "trainer/optimizer"]
    assert (trainer.epoch, len(trainer.optimizer.state)) == (4, 0)


def test_select_reaches_into_a_trainer(file, saved):
    trainer = Trainer(**fresh(Net(seed=9)))
    before = weights(trainer.model)
    portackpt.restore({"trainer": trainer}, file, select="trainer/model/a")
    taken = {key: value for key, value in weights(saved["model"]).items() if key[0] == "a"}
    assert_same(weights(trainer.model), {**before, **taken})
    assert (trainer.epoch, len(trainer.optimizer.state)) == (0, 0)


def test_a_trainer_can_be_renamed_but_not_its_parts(file, saved):
    trainer = Trainer(**fresh(Net(seed=9)))
    with pytest.raises(MismatchError, match="`rename` changes paths inside trainer"):
        portackpt.restore(
            {"trainer": trainer}, file, rename={"trainer/model/b": "trainer/model/c"}, strict=False
        )
    with pytest.warns(PortackptWarning, match="by position"):
        portackpt.restore({"new": trainer}, file, rename={"trainer": "new"})
    assert_same_training(vars(trainer), saved)


def test_a_model_can_be_taken_out_of_a_trainer(file, saved):
    model = Net("ba", seed=9)
    portackpt.restore(model, file, select="trainer/model", rename={"trainer/model": ""})
    assert_same(weights(model), weights(saved["model"]))


@pytest.mark.parametrize("width", [4, 3000])
def test_a_trainer_on_the_meta_device_is_filled(file, width):
    model = nn.Linear(width, width)
    portackpt.save(Trainer(**fresh(model)), file)
    trainer = Trainer(**fresh(nn.Linear(width, width, device="meta")))
    portackpt.restore(trainer, file, device="cpu")
    assert_same(weights(trainer.model), weights(model))
    assert trainer.optimizer.param_groups[0]["params"][0] is trainer.model.weight


def test_torchs_upgrade_hooks_still_run_inside_a_trainer(file):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        old = nn.utils.weight_norm(nn.Linear(4, 4))
    portackpt.save(Trainer(**fresh(old)), file)
    trainer = Trainer(**fresh(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))))
    portackpt.restore(trainer, file)
    assert torch.equal(trainer.model.weight, old.weight)


def test_a_trainer_is_not_handed_live_objects(file):
    portackpt.save({**trained(), "epoch": 4}, file)
    with pytest.raises(MismatchError, match="model is a module in the file but a state dict"):
        portackpt.restore(Trainer(**fresh()), file)


def test_a_generator_of_another_algorithm_is_found_before_anything_changes(file):
    portackpt.save({"x": torch.ones(1), "draws": np.random.default_rng(0)}, file)
    target = {"x": torch.zeros(1), "draws": np.random.Generator(np.random.MT19937(0))}
    with pytest.raises(MismatchError, match="is PCG64 in the file but MT19937 in the target"):
        portackpt.restore(target, file)
    assert target["x"].item() == 0


def test_select_takes_one_of_the_random_streams(file):
    portackpt.save({"rng": portackpt.RNG()}, file)
    expected = np.random.rand()
    torch.rand(1)
    stream = torch.get_rng_state()
    portackpt.restore({"rng": portackpt.RNG()}, file, select="rng/numpy")
    assert np.random.rand() == expected
    assert torch.equal(torch.get_rng_state(), stream)


def test_device_moves_a_trainer(accelerator, file):
    saved = trained()
    portackpt.save(Trainer(**saved), file)
    trainer = Trainer(**fresh(Net(seed=9)))
    with pytest.warns(PortackptWarning, match="by position"):
        portackpt.restore(trainer, file, device=accelerator)
    assert_same(weights(trainer.model), weights(saved["model"]))
    for parameter in trainer.model.parameters():
        moment = trainer.optimizer.state[parameter]["exp_avg"]
        assert parameter.device == moment.device == torch.device(accelerator)


class Phases(torch.optim.lr_scheduler.LRScheduler):
    """It uses two of the names that torch's schedulers use, for other things."""

    def __init__(self, optimizer, rate):
        self._schedulers, self.lr_lambdas = {"warm": rate}, rate
        super().__init__(optimizer)

    def get_lr(self):
        return [self.lr_lambdas]


def test_a_scheduler_of_ones_own_may_keep_its_parts_as_it_likes(file):
    def build(rate):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        return {"model": model, "optimizer": optimizer, "scheduler": Phases(optimizer, rate)}

    saved, target = build(0.5), build(0.1)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    for run in (target, portackpt.load(file, trusted=[Phases])):
        assert run["scheduler"].state_dict() == saved["scheduler"].state_dict()


def test_an_optimizer_beside_its_trainer_is_matched_by_path_all_the_same(file):
    saved, target = trained(), fresh()
    portackpt.save({"trainer": Trainer(**saved), **saved}, file)
    portackpt.restore({**target, "trainer": Trainer(**target)}, file)
    assert_same_training(target, saved)


def test_an_object_that_does_not_fit_never_stands_for_the_saved_one(file):
    saved = random.Random(1)
    portackpt.save({"own": saved, "holder": {"same": saved}}, file)
    target = {"own": np.random.default_rng(0), "holder": {"same": None}}
    assert portackpt.restore(target, file, strict=False).mismatched == ["own"]
    assert target["holder"]["same"].getstate() == saved.getstate()
