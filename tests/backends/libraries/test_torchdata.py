"""The expected values are those of a loop that is never saved."""

import multiprocessing
import os
import random
import runpy
import signal
from pathlib import Path

import pytest
import torch
from support import epochs
from support.processes import TIMEOUT, in_fresh_process
from support.trees import assert_same
from torch.utils import data

import portackpt

pytestmark = pytest.mark.slow
EXAMPLE = str(Path(__file__).parents[3] / "examples" / "preemptible_training.py")


@pytest.fixture(autouse=True)
def _needs_torchdata():
    pytest.importorskip("torchdata")


class Noisy(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + random.random()


def loader_of(dataset=range(10), **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=3, **options)


SETTINGS = {
    "shuffled": lambda: {"shuffle": True},
    "its own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "set_epoch": lambda: {"sampler": data.DistributedSampler(range(10), 1, 0)},
    "a stream": lambda: {"dataset": epochs.Counting()},
}


def assert_goes_on(file, options, stop):
    epochs.assert_goes_on(file, lambda: loader_of(**options()), stop)


@pytest.mark.parametrize("stop", [2, 4, 5, 7], ids=["early", "last batch", "between", "later"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_batches_and_streams_go_on_exactly(file, setting, workers, stop):
    assert_goes_on(file, lambda: setting() | {"num_workers": workers}, stop)


@pytest.mark.parametrize("stop", [2, 4, 5, 7])
def test_so_do_persistent_workers_and_draws_in_the_main_process(file, stop):
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    assert_goes_on(file, lambda: options, stop)
    assert_goes_on(file, lambda: {"shuffle": True, "dataset": Noisy()}, stop)


def test_a_run_that_saved_before_its_first_batch_agrees_with_its_resumption(file):
    loader = loader_of(shuffle=True)
    portackpt.save({"rng": portackpt.RNG(), "loader": loader}, file)
    expected = list(loader), torch.rand(2)
    loader = loader_of(shuffle=True)
    portackpt.restore({"rng": portackpt.RNG(), "loader": loader}, file)
    assert_same((list(loader), torch.rand(2)), expected)


def test_a_restored_loader_can_be_saved_and_restored_before_it_starts(file):
    def tree():
        return {"loader": loader_of(**SETTINGS["its own generator"]())}

    first, second = tree(), tree()
    batches = iter(first["loader"])
    next(batches)
    portackpt.save(first, file)
    for _ in range(2):
        portackpt.restore(second, file)
    portackpt.save(second, file)
    portackpt.restore(second, file)
    assert_same([*second["loader"], *second["loader"]], [*batches, *first["loader"]])


@pytest.mark.parametrize("workers", [0, 2])
def test_saving_a_restored_loader_does_not_start_it_before_set_epoch(file, workers):
    first, second = (loader_of(**SETTINGS["set_epoch"](), num_workers=workers) for _ in range(2))
    first.sampler.set_epoch(2)
    batches = iter(first)
    next(batches)
    portackpt.save({"loader": first}, file)
    portackpt.restore({"loader": second}, file)
    portackpt.save({"loader": second}, file)
    second.sampler.set_epoch(2)
    assert_same(list(second), list(batches))


def test_the_dataset_is_not_saved_and_the_state_dict_is_torchdatas(file):
    loader = loader_of(data.TensorDataset(torch.randn(1000, 1000)), shuffle=True)
    batches = iter(loader)
    next(batches)
    portackpt.save({"loader": loader}, file)
    assert file.stat().st_size < 50_000
    other = loader_of(loader.dataset, shuffle=True)
    other.load_state_dict(portackpt.load(file, rebuild=False)["loader"])
    assert_same(next(iter(other)), next(batches))


def test_the_generator_is_also_found_where_earlier_releases_saved_it(file):
    first = loader_of(**SETTINGS["its own generator"]())
    second = loader_of(shuffle=True, generator=torch.Generator())
    next(batches := iter(first))
    portackpt.save({**first.state_dict(), "loader_generator": first.generator.get_state()}, file)
    portackpt.restore(second, file)
    assert_same([*second, *second], [*batches, *first])


def test_a_module_that_holds_one_is_restored_but_not_rebuilt(file):
    first, second = torch.nn.Identity(), torch.nn.Identity()
    first.loader, second.loader = loader_of(shuffle=True), loader_of(shuffle=True)
    batches = iter(first.loader)
    next(batches)
    portackpt.save({"model": first}, file)
    portackpt.restore({"model": second}, file)
    assert_same(list(second.loader), list(batches))
    with pytest.raises(portackpt.UnsupportedError, match="whose data is not saved"):
        portackpt.load(file, trusted=[type(first.loader)])


@pytest.mark.parametrize(("saved", "now"), [(0, 2), (2, 0), (2, 1)])
def test_another_number_of_workers_is_refused_before_anything_changes(file, saved, now):
    portackpt.save({"loader": loader_of(num_workers=saved), "step": 5}, file)
    target = {"loader": loader_of(num_workers=now), "step": 0}
    with pytest.raises(portackpt.MismatchError, match=f"{saved} workers in the file.*num_workers"):
        portackpt.restore(target, file)
    assert target["step"] == 0
    portackpt.restore(target, file, strict=False)
    assert target["step"] == 5
    assert len(list(target["loader"])) == 4


SAMPLERS = {
    "random": lambda **own: data.RandomSampler(range(30), **own),
    "subset": lambda **own: data.SubsetRandomSampler(range(70, 100), **own),
    "weighted": lambda **own: data.WeightedRandomSampler(range(1, 101), 30, **own),
}


@pytest.mark.parametrize(
    ("workers", "stop"), [(0, 1), (0, 9), (0, 10), (0, 11), (0, 15), (1, 3), (1, 10), (1, 11)]
)
@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_torchs_own_random_samplers_go_on_exactly(file, sampler, has_generator, workers, stop):
    def options():
        own = torch.Generator().manual_seed(random.randrange(1000)) if has_generator else None
        return {"dataset": range(100), "sampler": sampler(generator=own), "num_workers": workers}

    assert_goes_on(file, options, stop)


@pytest.mark.parametrize("stop", [1, 10, 11, 15])
@pytest.mark.parametrize("drop_last", [False, True])
def test_so_do_they_inside_torchs_own_batch_sampler(file, drop_last, stop):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        batches = data.BatchSampler(SAMPLERS["random"](), 3, drop_last)
        return StatefulDataLoader(range(30), batch_sampler=batches)

    epochs.assert_goes_on(file, make, stop)


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_their_order_survives_several_stops_in_one_epoch(file, sampler):
    def resumed():
        portackpt.restore(loader := loader_of(range(100), sampler=sampler()), file)
        return loader

    first = loader_of(range(100), sampler=sampler())
    next(batches := iter(first))
    portackpt.save(first, file)
    portackpt.save(resumed(), file)
    assert_same(next(iter(second := resumed())), next(batches))
    portackpt.save(second, file)
    assert_same(list(resumed()), list(batches))


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({"sampler": data.RandomSampler(range(10), replacement=True, num_samples=64)}, 2),
        ({"sampler": data.RandomSampler(range(10)), "num_workers": 1}, 3),
    ],
    ids=["drawn in pieces", "all handed to the workers"],
)
def test_an_order_that_cannot_be_saved_is_refused(file, options, stop):
    with pytest.warns(portackpt.PortackptWarning, match="order of its RandomSampler"):
        seen = epochs.go(loader_of(**options), file, stop)
    with pytest.raises(portackpt.MismatchError, match=r"middle of an epoch.*exclude='loader'"):
        epochs.go(loader_of(**options), file)
    assert epochs.go(loader_of(**options), file, exclude="loader")[:stop] == seen


def test_so_is_torchdatas_own_state_dict_which_lacks_the_order(file):
    first, second = (loader_of(sampler=data.RandomSampler(range(10))) for _ in range(2))
    next(batches := iter(first))
    portackpt.save({"loader": first.state_dict()}, file)
    with pytest.raises(portackpt.MismatchError, match="middle of an epoch"):
        portackpt.restore({"loader": second}, file)
    list(batches)
    portackpt.save({"loader": first.state_dict()}, file)
    portackpt.restore({"loader": second}, file)
    assert len(list(second)) == 4


def test_an_order_for_other_data_is_refused(file):
    epochs.go(loader_of(sampler=data.RandomSampler(range(10))), file, 1)
    with pytest.raises(portackpt.MismatchError, match="length of sampler"):
        epochs.go(loader_of(sampler=data.RandomSampler(range(9))), file)


@pytest.mark.parametrize("stop", [1, 2, 5, 7])
@pytest.mark.parametrize("seedable", [False, True])
def test_a_loader_that_accelerate_has_made_stateful_goes_on_exactly(file, seedable, stop):
    accelerate = pytest.importorskip("accelerate")
    config = accelerate.DataLoaderConfiguration(
        use_stateful_dataloader=True, use_seedable_sampler=seedable, data_seed=3
    )

    def make():
        loader = data.DataLoader(range(10), batch_size=3, shuffle=True)
        return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)

    epochs.assert_goes_on(file, make, stop)


def as_job(directory, workers, signalled, output):
    os.setpgrp()
    torch.set_num_threads(1)
    main = runpy.run_path(EXAMPLE)["main"]
    lines = []

    def log(line, **options):
        lines.append(line)
        if line.startswith(f"step {signalled}:"):
            output.send(None)
            output.recv()

    main.__globals__["print"] = log
    main(directory, workers)
    output.send(lines)


def job(directory, workers, signalled=None):
    """The example's lines. After a step, all of its processes get SIGTERM, as from a scheduler."""
    forking = multiprocessing.get_context("fork")
    here, there = forking.Pipe()
    child = forking.Process(target=as_job, args=(directory, workers, signalled, there))
    child.start()
    there.close()
    try:
        while here.poll(TIMEOUT) and (lines := here.recv()) is None:
            os.killpg(child.pid, signal.SIGTERM)
            assert not here.poll(0.2)  # time for the workers to die, if they would
            here.send(None)
        child.join(TIMEOUT)
        assert child.exitcode == 0
    finally:
        child.kill()
    return lines


def preempted(folder, workers):
    expected = job(folder / "calm", workers)
    parts = [job(folder / "preempted", workers, step) for step in (20, 63, 150, None)]
    assert [len(part) for part in parts] == [20, 43, 87, 102]
    assert [line for part in parts for line in part] == expected
    calm, resumed = (folder / name / "step-000000252.h5" for name in ("calm", "preempted"))
    select = ["model", "optimizer", "rng/torch"]
    assert_same(*(portackpt.load(file, select=select, rebuild=False) for file in (resumed, calm)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_gets_sigterm_within_an_epoch_goes_on_bit_for_bit(tmp_path, workers):
    in_fresh_process(preempted, tmp_path, workers)
