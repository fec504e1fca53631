import pytest
import torch
from support.processes import in_fresh_process, with_simulated_device
from support.training import Net, fresh, train, trained, weights
from support.trees import assert_same
from torch import nn, optim

import portackpt

CPU = torch.device("cpu")


def placed(order, a, b, seed=0):
    model = Net(order, seed=seed)
    model.a.to(a), model.b.to(b)
    return model


def assert_close_or_same(actual, expected, accelerator):
    """A GPU rounds differently; the simulated device computes on the CPU."""
    if accelerator.startswith("cuda"):
        torch.testing.assert_close(actual, expected)
    else:
        assert_same(actual, expected)


def assert_state_is_beside_its_parameters(optimizer):
    for parameter, state in optimizer.state.items():
        assert state["exp_avg"].device == state["exp_avg_sq"].device == parameter.device
        assert state["step"].device == CPU


@pytest.mark.parametrize(
    ("saved", "resumed"), [("dd", "cc"), ("cc", "dd"), ("dc", "cd"), ("dc", "cc"), ("dd", "dd")]
)
def test_training_continues_on_other_devices(accelerator, file, saved, resumed):
    devices = {"c": "cpu", "d": accelerator}
    tree = trained(placed("ab", *map(devices.get, saved)))
    portackpt.save(tree, file)
    target = fresh(placed("ba", *map(devices.get, resumed), seed=9))
    portackpt.restore(target, file)
    assert [str(layer.weight.device) for layer in (target["model"].a, target["model"].b)] == [
        *map(devices.get, resumed)
    ]
    assert len(target["optimizer"].state) == 4
    assert_state_is_beside_its_parameters(target["optimizer"])
    for each in (tree, target):
        train(*each.values(), steps=range(3, 6))
    assert_close_or_same(weights(target["model"]), weights(tree["model"]), accelerator)


def save_from(device, file):
    tree = trained(placed("ab", device, "cpu"))
    portackpt.save(tree, file)
    train(*tree.values(), steps=range(3, 6))
    return weights(tree["model"])


def test_a_process_without_the_device_resumes_without_a_warning(file):
    expected = with_simulated_device(save_from, "sim:0", file)
    assert_same(in_fresh_process(resume_on_the_cpu, file), expected)


def resume_on_the_cpu(file):
    target = fresh()
    portackpt.restore(target, file)
    train(*target.values(), steps=range(3, 6))
    return weights(target["model"])


def test_device_moves_the_target_and_fills_meta_tensors(accelerator, file):
    tree = trained()
    portackpt.save({**tree, "best": torch.ones(2)}, file)
    model = Net(seed=9)
    model.a.to("meta")
    target = {**fresh(model), "best": None}
    parameters = list(model.parameters())
    portackpt.restore(target, file, device={"": accelerator, "model/b/bias": "cpu"})
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert [str(p.device) for p in parameters] == [accelerator] * 3 + ["cpu"]
    assert str(target["best"].device) == accelerator
    assert_state_is_beside_its_parameters(target["optimizer"])
    assert_same(weights(model), weights(tree["model"]))


def test_a_step_that_runs_on_the_device_gets_its_counter_there(accelerator, file):
    portackpt.save(trained(), file)
    target = fresh(Net().to(accelerator), capturable=True)
    portackpt.restore(target, file)
    assert {str(s["step"].device) for s in target["optimizer"].state.values()} == {accelerator}


def test_nadams_product_stays_on_the_cpu(accelerator, file):
    portackpt.save(trained(make=optim.NAdam), file)
    target = fresh(Net().to(accelerator), make=optim.NAdam)
    portackpt.restore(target, file)
    assert {s["mu_product"].device for s in target["optimizer"].state.values()} == {CPU}


def test_state_that_is_created_late_lands_beside_its_module(accelerator, file):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2).to(accelerator)
    saved.hidden, model.hidden = (torch.ones(2), torch.zeros(2)), None
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert_same(model.hidden, tuple(h.to(accelerator) for h in saved.hidden))


def test_random_state_stays_on_the_cpu_when_everything_is_mapped(accelerator, file):
    generator = torch.Generator().manual_seed(5)
    portackpt.save({"rng": portackpt.RNG(), "generator": generator, "x": torch.ones(1)}, file)
    expected = torch.rand(2), torch.rand(2, generator=generator)
    loaded = portackpt.load(file, map_location=accelerator)
    loaded["rng"].apply()
    assert str(loaded["x"].device) == accelerator
    assert_same((torch.rand(2), torch.rand(2, generator=loaded["generator"])), expected)
    target = {"rng": portackpt.RNG(), "generator": torch.Generator(), "x": torch.zeros(1)}
    portackpt.restore(target, file, device=accelerator)
    assert_same((torch.rand(2), torch.rand(2, generator=target["generator"])), expected)


def test_a_devices_own_stream_continues(cuda, file):
    torch.rand(1, device=cuda)
    portackpt.save(portackpt.RNG(), file)
    expected = torch.rand(3, device=cuda)
    portackpt.restore(portackpt.RNG(), file)
    assert torch.equal(torch.rand(3, device=cuda), expected)


def test_the_stream_of_an_absent_device_is_skipped_with_a_warning():
    state = portackpt.RNG().state_dict()
    state["devices"] = {"cuda:63": torch.zeros(16, dtype=torch.uint8)}
    expected = torch.rand(1)
    with pytest.warns(portackpt.PortackptWarning, match="cuda:63"):
        portackpt.RNG().load_state_dict(state)
    assert torch.rand(1) == expected


def test_an_absent_device_is_an_error(file):
    portackpt.save(Net(), file)
    with pytest.raises(portackpt.DeviceError, match="cuda:63"):
        portackpt.restore(Net(), file, device="cuda:63")


def test_one_saved_tensor_for_two_attributes_goes_where_the_first_is(file, accelerator):
    saved, target = nn.Linear(1, 1), nn.Linear(1, 1)
    saved.first = saved.second = torch.arange(3.0)
    target.first, target.second = torch.zeros(3), torch.zeros(3, device=accelerator)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert target.first is target.second
    assert_same(target.first, saved.first)


class Logging(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.best, self.last = None, torch.zeros(3)

    def step(self):
        self.best = self.last = self.last + 1


def test_an_attribute_keeps_its_device_though_a_new_one_shares_its_tensor(file, accelerator):
    (saved := Logging()).step()
    portackpt.save(saved, file)
    portackpt.restore(target := Logging().to(accelerator), file)
    assert target.best is target.last
    assert_same(target.last, torch.ones(3))
