import warnings

import h5py
import pytest
import torch
from support.processes import with_simulated_device
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import DeviceError, PortackptWarning

ABSENT = "cuda:99"


def trained(device="cpu", optimizer=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("layer1", "layer10")}).to(device)
    optimizer = optimizer(model.parameters(), **options)
    step(optimizer)
    return {"model": model, "optimizer": optimizer}


def step(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def devices(tensors):
    return [str(tensor.device) for tensor in tensors]


def state_devices(tree, name):
    state = tree["optimizer"].state[tree["model"].get_parameter(name)]
    return {key: str(value.device) for key, value in state.items()}


def save_on_the_simulated_device(file):
    tree = trained("sim:0")
    tree["model"].device = torch.device("sim:0")
    tree["args"] = {"device": torch.device("sim:0")}
    portackpt.save(tree, file)
    return [parameter.detach().cpu() for parameter in tree["model"].parameters()]


def test_a_file_from_an_absent_device_loads_on_the_cpu_with_one_warning(file):
    weights = with_simulated_device(save_on_the_simulated_device, file)
    with pytest.warns(PortackptWarning, match=r"run\.h5: .*'sim:0'.* is on the CPU now") as caught:
        loaded = portackpt.load(file)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same([parameter.detach() for parameter in loaded["model"].parameters()], weights)
    assert loaded["model"].device == loaded["args"]["device"] == torch.device("cpu")
    step(loaded["optimizer"])


def test_asking_for_the_cpu_silences_the_warning_about_an_absent_device(file):
    with_simulated_device(save_on_the_simulated_device, file)
    for where in ("cpu", {"sim:0": "cpu"}, lambda storage, saved: storage, lambda *_: "cpu"):
        assert set(devices(portackpt.load(file, where)["model"].parameters())) == {"cpu"}
    assert set(devices(portackpt.load(file, device="cpu")["model"].parameters())) == {"cpu"}
    with portackpt.open(file) as checkpoint:
        assert checkpoint.info("model/layer1/weight").device == "sim:0"
        assert checkpoint.tensor("model/layer1/weight").is_cpu


def test_each_tensor_returns_to_the_device_it_was_saved_from(accelerator, file):
    tree = {"far": torch.rand(3, 4).to(accelerator), "near": torch.rand(5)}
    tree["parameter"] = nn.Parameter(torch.rand(5).to(accelerator))
    portackpt.save(tree, file)
    assert_same(portackpt.load(file), tree)
    with h5py.File(file) as theirs:
        assert theirs["far"].attrs["device"].decode() == accelerator
        assert theirs["far"][()].tolist() == tree["far"].cpu().tolist()


def test_map_location_takes_every_form(accelerator, file):
    far, near = accelerator, "cpu"
    tree = [torch.rand(5).to(far), torch.rand(5)]
    portackpt.save(tree, file)
    for map_location, expected in [
        (None, [far, near]),
        ("cpu", [near, near]),
        (b"cpu", [near, near]),
        (torch.device("cpu"), [near, near]),
        (far, [far, far]),
        (far.partition(":")[0], [far, far]),
        (torch.device(far), [far, far]),
        ({}, [far, near]),
        ({far: near}, [near, near]),
        ({far: near, near: far}, [near, far]),
        ({torch.device(near): torch.device(far)}, [far, far]),
        ({"cuda:7": ABSENT}, [far, near]),
        (lambda storage, saved: storage, [near, near]),
        (lambda storage, saved: storage.cpu(), [near, near]),
        (lambda storage, saved: None, [far, near]),
        (lambda storage, saved: "cpu", [near, near]),
        (lambda storage, saved: torch.device(far), [far, far]),
        (lambda storage, saved: far if saved == near else near, [near, far]),
    ]:
        loaded = portackpt.load(file, map_location)
        assert devices(loaded) == expected, map_location
        assert_same(loaded, tree, devices=False)


def test_a_callable_may_return_a_storage_on_cuda(cuda, file):
    portackpt.save([torch.rand(5)], file)
    assert devices(portackpt.load(file, lambda storage, saved: storage.cuda(0))) == [cuda]


def test_a_callable_can_keep_one_large_tensor_on_the_cpu(accelerator, file):
    portackpt.save([torch.rand(5), torch.rand(5000), torch.rand(5)], file)
    loaded = portackpt.load(file, lambda data, _: data if data.nbytes() > 999 else accelerator)
    assert devices(loaded) == [accelerator, "cpu", accelerator]


def test_one_path_stays_on_the_cpu_with_its_optimizer_state(accelerator, file):
    tree = trained()
    portackpt.save(tree, file)
    loaded = portackpt.load(file, device={"": accelerator, "model/layer1": "cpu"})
    assert devices(loaded["model"].parameters()) == ["cpu", "cpu", accelerator, accelerator]
    assert set(state_devices(loaded, "layer1.bias").values()) == {"cpu"}
    moved = {"step": "cpu", "exp_avg": accelerator, "exp_avg_sq": accelerator}
    assert state_devices(loaded, "layer10.bias") == moved
    for each in (tree, loaded):
        step(each["optimizer"])
    for ours, theirs in zip(loaded["model"].parameters(), tree["model"].parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs)


def test_device_outranks_map_location_and_dots_are_boundaries(accelerator, file):
    portackpt.save({"model": trained()["model"].state_dict()}, file)
    loaded = portackpt.load(file, accelerator, device={"model/layer1": "cpu"})
    assert devices(loaded["model"].values()) == ["cpu", "cpu", accelerator, accelerator]


def test_step_stays_on_the_cpu_in_every_form_of_optimizer_state(accelerator, file):
    tree = trained(optimizer=torch.optim.NAdam)
    portackpt.save(
        {**tree, "flat": trained(optimizer=torch.optim.NAdam)["optimizer"].state_dict()}, file
    )

    def load(**options):
        return portackpt.load(file, accelerator, **options)

    for state in [
        load()["flat"]["state"][0],
        load(rebuild=False)["optimizer"]["state"][0],
        load(select="flat/state")["flat"]["state"][0],
        load(select="optimizer/state")["optimizer"]["state"]["model"]["layer1"]["bias"],
    ]:
        assert list(state) == ["step", "mu_product", "exp_avg", "exp_avg_sq"]
        assert devices(state.values()) == ["cpu", "cpu", accelerator, accelerator]


def test_the_step_of_a_fused_optimizer_goes_with_its_parameter(accelerator, file):
    portackpt.save(trained(fused=True), file)
    loaded = portackpt.load(file, accelerator)
    assert set(state_devices(loaded, "layer1.bias").values()) == {accelerator}


def test_capturable_is_switched_off_on_the_cpu(accelerator, file):
    portackpt.save(trained(accelerator, capturable=True), file)
    with pytest.warns(PortackptWarning, match="optimizer: capturable=True was switched off"):
        optimizer = portackpt.load(file, "cpu")["optimizer"]
    assert not optimizer.param_groups[0]["capturable"]
    assert not optimizer.defaults["capturable"]
    step(optimizer)


def test_an_optimizer_that_is_no_longer_fused_works_with_a_scaler(file, monkeypatch):
    portackpt.save(trained(fused=True), file)
    with monkeypatch.context() as patch:
        patch.setattr("torch.utils._foreach_utils._get_fused_kernels_supported_devices", list)
        with pytest.warns(
            PortackptWarning, match="fused=True was switched off, since cpu does not support"
        ):
            model, optimizer = portackpt.load(file).values()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model.layer1.bias.sum()).backward()
    scaler.step(optimizer)
    assert optimizer.state[model.layer1.bias]["step"] == 2


def test_random_state_stays_on_the_cpu(accelerator, file):
    generator = torch.Generator().manual_seed(5)
    portackpt.save({"generator": generator, "rng": portackpt.RNG()}, file)
    expected = torch.rand(3, generator=generator), torch.rand(3)
    loaded = portackpt.load(file, accelerator)
    loaded["rng"].apply()
    assert_same((torch.rand(3, generator=loaded["generator"]), torch.rand(3)), expected)
    assert portackpt.load(file, accelerator, select="rng/torch")["rng"]["torch"].is_cpu


def test_everything_in_a_module_moves_with_it(accelerator, file):
    model = nn.Linear(2, 2)
    model.device, model.hidden = torch.device("cpu"), (torch.ones(2),)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    portackpt.save({"model": model, "device": torch.device("cpu")}, file)
    model, outside = portackpt.load(file, device={"model": accelerator}).values()
    assert devices([model, model.weight, model.hidden[0], model.cache]) == [accelerator] * 4
    assert outside == torch.device("cpu")


def test_a_tie_follows_either_path_but_cannot_go_two_ways(accelerator, file):
    weight = torch.rand(5)
    portackpt.save({"embedding": weight, "head": weight}, file)
    assert devices(portackpt.load(file, device={"head": accelerator}).values()) == [accelerator] * 2
    with pytest.raises(DeviceError, match=r"embedding and head are tied.*the same device"):
        portackpt.load(file, device={"": accelerator, "head": "cpu"})


@pytest.mark.parametrize(
    "options",
    [
        {"device": ABSENT},
        {"device": {"w": ABSENT}},
        {"map_location": ABSENT},
        {"map_location": {"cpu": ABSENT}},
        {"map_location": lambda storage, saved: ABSENT},
    ],
)
def test_a_device_that_was_asked_for_has_to_be_there(file, options):
    portackpt.save({"w": torch.ones(5)}, file)
    with pytest.raises(DeviceError, match=rf"run\.h5: .* asks for '{ABSENT}', which is not avail"):
        portackpt.load(file, **options)


def test_a_device_entry_that_matches_nothing_is_an_error(file):
    portackpt.save({"layer10": torch.ones(5)}, file)
    with pytest.raises(portackpt.MismatchError, match=r"'layer1' \(did you mean layer10\?\)"):
        portackpt.load(file, device={"layer1": "cpu"})


def test_the_meta_device_gives_the_structure_without_the_values(file):
    portackpt.save({**trained(), "sparse": torch.eye(3).to_sparse()}, file)
    loaded = portackpt.load(file, "meta")
    assert set(devices([*loaded["model"].parameters(), loaded["sparse"]])) == {"meta"}
    assert loaded["model"].layer1.weight.shape == (3, 3)


def test_the_default_device_does_not_affect_save_or_load(file):
    tree = {**trained(), "turned": torch.rand(2, 3).t(), "rng": torch.Generator().get_state()}
    with torch.device("meta"):
        portackpt.save(tree, file)
        loaded = portackpt.load(file)
    assert_same(loaded, tree)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_without_an_accelerator_warns_and_loads_normally(file):
    portackpt.save(torch.arange(5), file)
    with pytest.warns(PortackptWarning, match="pin_memory needs an accelerator"):
        assert_same(portackpt.load(file, pin_memory=True), torch.arange(5))


def test_pin_memory_pins_every_cpu_tensor(cuda, file):
    tree = [torch.rand(5), torch.rand(50, 50).t(), torch.tensor(1)]
    portackpt.save(tree, file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = portackpt.load(file, pin_memory=True)
    assert_same(loaded, tree)
    assert all(tensor.is_pinned() for tensor in loaded)
