"""Optimizer state that is not shaped, laid out or ordered as its parameters are."""

import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend
from support.training import Net, assert_same_training, batch, fresh, trained, weights
from support.trees import assert_same

import portackpt

pytestmark = pytest.mark.unjudged


class Projector:
    def __init__(self, gradient):
        self.basis = torch.linalg.qr(gradient).Q[:2]


class LowRank(torch.optim.Optimizer):
    """As GaLore: its moments are smaller than their parameter, and its helper is made late."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.dim() == 2):
            if not (state := self.state[p]):
                state.update(projector=Projector(p.grad), exp_avg=torch.zeros(2, 4))
                state["by_column"] = torch.zeros(4, 4).t()
            state["exp_avg"].lerp_(state["projector"].basis @ p.grad, 0.1)
            state["by_column"] += p.grad
            p -= state["projector"].basis.T @ state["exp_avg"] + 0.01 * state["by_column"]


class Projected(Run):
    def __init__(self, order, seed):
        self.tree = fresh(Net(order, seed), LowRank)

    def step(self, number):
        return descend(self.tree["optimizer"], self.tree["model"](batch(number)).pow(2).mean())

    def outcome(self):
        state = self.tree["optimizer"].state[self.tree["model"].a.weight]
        return {**super().outcome(), "strides": state["by_column"].stride()}


def resume(file):
    return Projected.resumed(file)


def test_low_rank_moments_continue_and_other_strides_are_kept(file):
    expected = Projected.saved(file)
    assert expected["strides"] == (1, 4)
    assert in_fresh_process(resume, file) == expected


def test_state_dicts_by_position_are_refused_once_the_layers_have_changed_order(file):
    saved = trained()
    portackpt.save({name: part.state_dict() for name, part in saved.items()}, file)
    target = fresh(Net("ba", seed=9))
    with pytest.raises(portackpt.MismatchError, match=r"only by position.*exclude=\['optimizer'\]"):
        portackpt.restore(target, file, strict=False)
    assert_same(weights(target["model"]), weights(Net("ba", seed=9)))
    portackpt.restore(target, file, exclude=["optimizer"])
    assert (len(target["optimizer"].state), target["model"].a.bias.tolist()) == (
        0,
        saved["model"].a.bias.tolist(),
    )
    with pytest.warns(portackpt.PortackptWarning, match="by position"):
        portackpt.restore(in_order := fresh(Net("ab", seed=9)), file)
    assert_same_training(in_order, saved)
