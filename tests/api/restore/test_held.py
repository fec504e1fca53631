"""Optimizers, schedulers and generators that a module holds as plain attributes."""

import random

import h5py
import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.training import Net, batch, state_by_name, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import Difference, MismatchError


class Count:
    def __init__(self, owner=None):
        self.count, self.owner = 0, owner

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Agent(nn.Module):
    def __init__(self, order="ab", seed=0):
        super().__init__()
        self.net = Net(order, seed)
        self.opt = torch.optim.Adam(self.net.parameters())
        self.schedulers = [torch.optim.lr_scheduler.LambdaLR(self.opt, lambda step: 0.9**step)]
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.streams = {"numpy": (np.random.default_rng(seed),), "python": random.Random(seed)}
        self.net.noise = torch.Generator().manual_seed(seed)
        self.steps = Count()

    def learn(self, steps):
        for _ in range(steps):
            noise = torch.randn(4, generator=self.net.noise) * self.streams["python"].random()
            inputs = batch(self.steps.count) + noise + self.streams["numpy"][0].random()
            self.opt.zero_grad()
            self.scaler.scale(self.net(inputs).pow(2).mean()).backward()
            self.scaler.step(self.opt)
            self.scaler.update()
            self.schedulers[0].step()
            self.steps.count += 1
        return self

    def outcome(self):
        return weights(self.net), state_by_name(self.net, self.opt), self.scaler.state_dict()


def go_on(file):
    agent = Agent("ba", seed=9)
    portackpt.restore({"agent": agent}, file)
    return agent.learn(3).outcome()


def test_a_reordered_agent_goes_on_bit_for_bit_in_a_fresh_process(file):
    portackpt.save({"agent": Agent().learn(3)}, file)
    assert_same(in_fresh_process(go_on, file), Agent().learn(6).outcome())


def test_their_state_has_paths_but_stays_out_of_the_state_dict(file):
    agent = Agent().learn(1)
    portackpt.save(agent, file)
    with h5py.File(file) as saved:
        moment = saved["opt/state/net/a/bias/exp_avg"][()]
    assert moment.tolist() == agent.opt.state[agent.net.a.bias]["exp_avg"].tolist()
    assert list(portackpt.load(file, rebuild=False)) == list(agent.state_dict())


def test_load_rebuilds_them_bound_to_the_module(file):
    agent = Agent().learn(1)
    del agent.schedulers
    portackpt.save(agent, file)
    loaded = portackpt.load(file, trusted=[Agent, Net, Count])
    assert_same(loaded.outcome(), agent.outcome())


def test_they_follow_a_rename(file):
    saved, agent = Agent().learn(2), Agent("ba", seed=9)
    portackpt.save({"old": saved}, file)
    portackpt.restore({"new": agent}, file, rename={"old": "new"})
    assert_same(agent.outcome(), saved.outcome())


def test_select_leaves_them_alone(file):
    portackpt.save(Agent().learn(2), file)
    agent = Agent()
    report = portackpt.restore(agent, file, select="net")
    assert (len(agent.opt.state), agent.steps.count, report.differences) == (0, 0, [])


@pytest.mark.parametrize(("in_file", "in_target"), [(True, True), (True, False), (False, True)])
def test_one_may_also_be_beside_its_module(file, in_file, in_target):
    saved, agent = Agent().learn(2), Agent("ba", seed=9)
    portackpt.save({"agent": saved} | ({"opt": saved.opt} if in_file else {}), file)
    report = portackpt.restore({"agent": agent} | ({"opt": agent.opt} if in_target else {}), file)
    assert_same(agent.outcome(), saved.outcome())
    assert report.differences == []


def test_what_only_one_side_has_is_reported(file):
    saved, model = Net(), Net()
    saved.opt, saved.steps = torch.optim.SGD(saved.parameters()), Count()
    model.opt, model.noise = None, torch.Generator()
    portackpt.save(saved, file)
    with pytest.raises(MismatchError, match=r"opt is an optimizer .* likewise steps"):
        portackpt.restore(model, file)
    report = portackpt.restore(model, file, strict=False)
    assert report.differences == [
        Difference("noise", "nothing", "a Generator"),
        Difference("opt", "an optimizer", "nothing"),
        Difference("steps", "an object with a state dict", "nothing"),
    ]
    assert model.opt is None


def test_another_algorithm_is_a_mismatch_before_anything_changes(file):
    portackpt.save(Agent().learn(1), file)
    agent = Agent(seed=9)
    agent.opt = torch.optim.SGD(agent.parameters())
    with pytest.raises(MismatchError, match=r"opt is a torch\.optim\..*Adam in the file but"):
        portackpt.restore(agent, file)
    assert_same(weights(agent), weights(Agent(seed=9)))


def with_trainer(count):
    model = Net()
    model.trainer = Count(owner=model)
    model.trainer.count = count
    return model


def test_an_owner_is_refused_until_it_is_excluded(file):
    portackpt.save({"model": with_trainer(5)}, file)
    model = with_trainer(0)
    with pytest.raises(MismatchError, match=r"model/trainer is .*next to the module"):
        portackpt.restore({"model": model}, file)
    portackpt.restore({"model": model}, file, exclude="model/trainer")
    assert model.trainer.count == 0


def test_both_remedies_for_an_owner_work(file):
    saved, model = with_trainer(5), with_trainer(0)
    portackpt.save({"model": saved}, file, exclude="model/trainer")
    portackpt.restore({"model": model}, file)
    assert model.trainer.count == 0
    portackpt.save({"model": saved, "trainer": saved.trainer}, file)
    portackpt.restore({"model": model, "trainer": model.trainer}, file)
    assert model.trainer.count == 5


class NeedsArguments:
    def state_dict(self, prefix):
        return {prefix: 1}

    def load_state_dict(self, state):
        raise AssertionError("nothing was saved for it")


def test_an_attribute_whose_state_dict_fails_does_not_stop_a_save(file):
    saved, target = nn.Linear(2, 2), nn.Linear(2, 2)
    saved.tracker, target.tracker = NeedsArguments(), NeedsArguments()
    portackpt.save(saved, file)
    with pytest.raises(MismatchError, match="tracker is an object with a state dict"):
        portackpt.restore(target, file)
    report = portackpt.restore(target, file, strict=False)
    assert torch.equal(target.weight, saved.weight)
    assert [difference.path for difference in report.differences] == ["tracker"]
    assert type(portackpt.load(file, trusted=[NeedsArguments]).tracker) is NeedsArguments
    with pytest.raises(portackpt.UnsupportedError, match=r"tracker is an object whose state_dict"):
        portackpt.save({"tracker": saved.tracker}, file)
