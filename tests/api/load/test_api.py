import argparse
import os
from pathlib import Path

import pytest
import torch
from support.processes import in_fresh_process
from support.trees import assert_same, round_trip
from torch import nn

import portackpt

ON_LINUX = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's /proc")


def training_run():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
    scheduler = torch.optim.lr_scheduler.ChainedScheduler(
        [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
    )
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.rand(4, 3)).square().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def state_dicts(run):
    return {name: each.state_dict() for name, each in run.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e4m3fn])
def test_dtype_converts_floating_point_tensors_as_torch_does(dtype):
    floats = [torch.randn(3, 4).t(), torch.randn(9).half(), torch.tensor(0.3), torch.ones(0)]
    others = [torch.arange(5), torch.ones(5, dtype=torch.bool), torch.randn(5) * 1j, 0.1]
    converted = [tensor.to(dtype) for tensor in floats]
    assert_same(round_trip([floats, others], dtype=dtype), [converted, others])


def test_dtype_converts_a_tensor_larger_than_the_staging_buffer():
    tensor = torch.randn(4_500_001)
    assert_same(round_trip(tensor, dtype=torch.bfloat16), tensor.bfloat16())


def test_dtype_keeps_ties_and_overlap():
    base = nn.Parameter(torch.ones(8))
    one, other, view = round_trip([base, base, base.data[2:]], dtype=torch.half)
    view.zero_()
    assert one is other
    assert_same(one, nn.Parameter(torch.tensor([1, 1, 0, 0, 0, 0, 0, 0]).half()))


@pytest.mark.parametrize("form", ["objects", "not rebuilt", "state dicts"])
def test_dtype_spares_optimizers_schedulers_and_scalers(form):
    run = training_run()
    tree = state_dicts(run) if form == "state dicts" else run
    loaded = round_trip(tree, dtype=torch.bfloat16, rebuild=form != "not rebuilt")
    if form == "objects":
        loaded = state_dicts(loaded)
    run["model"].bfloat16()
    for name, expected in state_dicts(run).items():
        assert_same(loaded[name], expected)


@pytest.mark.parametrize("form", [dict, state_dicts])
def test_dtype_spares_a_selected_part_of_an_optimizer(form):
    loaded = round_trip(form(training_run()), dtype=torch.half, select="optimizer/state/**/step")
    leaves = torch.utils._pytree.tree_leaves(loaded)
    assert [leaf.dtype for leaf in leaves] == [torch.float32] * 4


def test_dtype_spares_a_learning_rate_that_has_another_path_too():
    run = training_run()
    tree = {"lr": run["optimizer"].param_groups[0]["lr"], **run}
    assert round_trip(tree, dtype=torch.half)["lr"].dtype == torch.float32


def test_dtype_converts_the_weights_beside_a_scripts_own_last_epoch():
    assert round_trip({"last_epoch": 3, "w": torch.ones(2)}, dtype=torch.half)["w"].itemsize == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": torch.int8}, TypeError, "`dtype` takes a floating-point"),
        ({"dtype": "float16"}, TypeError, "`dtype` takes a floating-point"),
        ({"mmap": True, "pin_memory": True}, ValueError, "either mmap or pin_memory"),
        ({"device": 1.5}, TypeError, "`device` needs a device"),
        ({"device": "gpu"}, portackpt.DeviceError, "asks for 'gpu'"),
        ({"select": [0]}, TypeError, "`select` takes a path"),
        ({"trusted": [argparse.Namespace()]}, TypeError, "`trusted` takes classes"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        round_trip(torch.ones(2), **options)


def test_loading_draws_no_random_numbers_and_ignores_the_grad_mode():
    run = training_run()
    stream = torch.get_rng_state()
    with torch.no_grad():
        loaded = round_trip(run)
    assert torch.equal(torch.get_rng_state(), stream)
    assert_same(loaded["optimizer"], run["optimizer"])


def test_a_model_loaded_in_inference_mode_runs():
    model, inputs = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), torch.rand(1, 2, 3, 3)
    with torch.inference_mode():
        assert torch.equal(round_trip(model)(inputs), model(inputs))


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(end, 16) for end in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return line.split()[-1]
    return None


@ON_LINUX
def test_only_mmap_leaves_tensors_in_the_file(file):
    portackpt.save(nn.Linear(100, 100), file)
    assert file_behind(portackpt.load(file, mmap=True).weight) == str(file)
    assert file_behind(portackpt.load(file).weight) != str(file)


def test_writing_to_a_mapped_tensor_changes_neither_the_file_nor_another_load(file):
    portackpt.save(torch.ones(5000), file)
    one, other = portackpt.load(file, mmap=True), portackpt.load(file, mmap=True)
    one.zero_()
    assert (one.sum(), other.sum(), portackpt.load(file).sum()) == (0, 5000, 5000)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def bytes_freed_by_dropping_one(file):
    loaded = portackpt.load(file)
    before = resident_bytes()
    del loaded["dropped"]
    return before - resident_bytes()


@ON_LINUX
def test_dropping_a_large_tensor_frees_it_while_the_others_live(file):
    portackpt.save({"kept": torch.ones(9), "dropped": torch.ones(4 << 20)}, file, fsync=False)
    assert in_fresh_process(bytes_freed_by_dropping_one, file) > 15 << 20


@ON_LINUX
def test_no_file_stays_open(file):
    portackpt.save(torch.ones(5000), file)
    before = os.listdir("/proc/self/fd")
    kept = [portackpt.load(file), portackpt.load(file, mmap=True)]
    with pytest.raises(portackpt.MismatchError) as raised:
        portackpt.load(file, select="absent")
    assert os.listdir("/proc/self/fd") == before, (kept, raised)
