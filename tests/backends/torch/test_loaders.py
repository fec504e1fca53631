"""torch's own loader, plain and after `Accelerator.prepare`. An epoch has four batches."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support.epochs import Counting, assert_goes_on, go
from support.ranks import on_ranks
from support.resuming import one_warning
from support.trees import assert_same
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import portackpt
from portackpt._backends.python.objects import OBJECT
from portackpt._backends.torch import loaders
from portackpt._engine import registry

END_OF_EPOCH = 5


def generator():
    return torch.Generator().manual_seed(random.randrange(1000))


class Jitter:
    def __init__(self):
        self.draws = np.random.default_rng(random.randrange(1000))

    def __call__(self, x):
        return x + self.draws.random()


class Augmented(data.Dataset):
    def __init__(self):
        self.rows, self.transforms = list(range(5)), [Jitter()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transforms[0](self.rows[index])


class Rotating(data.Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 10

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(range(10), self.passes).tolist())


SETTINGS = {
    "shuffled": lambda: {"shuffle": True},
    "its own generator": lambda: {"shuffle": True, "generator": generator()},
    "the sampler's": lambda: {"sampler": data.RandomSampler(range(10), generator=generator())},
    "the dataset's": lambda: {"dataset": data.ConcatDataset([Augmented(), Augmented()])},
    "a counting sampler": lambda: {"sampler": Rotating()},
}


def plain(dataset=range(10), **options):
    return DataLoader(dataset, batch_size=3, **options)


def prepared(*args, seedable=False, **options):
    accelerate = pytest.importorskip("accelerate")
    config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable, data_seed=3)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(plain(*args, **options))


either = pytest.mark.parametrize("make", [plain, pytest.param(prepared, marks=pytest.mark.slow)])


@either
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_loader_goes_on_exactly_from_the_end_of_an_epoch(file, make, setting):
    assert_goes_on(file, lambda: make(**setting()), END_OF_EPOCH)


@pytest.mark.slow
def test_so_does_accelerates_own_count_of_epochs(file):
    assert_goes_on(file, lambda: prepared(shuffle=True, seedable=True), END_OF_EPOCH)


@pytest.mark.slow
@either
@pytest.mark.parametrize("setting", ["shuffled", "its own generator"])
@pytest.mark.parametrize("persist", [False, True])
def test_so_does_a_loader_with_workers(file, make, setting, persist):
    options = {"num_workers": 1, "persistent_workers": persist}
    assert_goes_on(file, lambda: make(**SETTINGS[setting](), **options), END_OF_EPOCH)


def second_epoch(file, resumes):
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.manual_seed(rank + 2 * resumes)
    loader = prepared(range(12), shuffle=True)
    if resumes:
        portackpt.restore({"loader": loader}, file)
    elif list(loader) and rank == 0:
        portackpt.save({"loader": loader}, file)
    return torch.cat(list(loader)).tolist()


@pytest.mark.slow
def test_so_does_one_that_accelerate_shares_out_among_ranks(file):
    expected = on_ranks(2, second_epoch, file, False)
    assert sorted(expected[0] + expected[1]) == list(range(12))
    assert on_ranks(2, second_epoch, file, True) == expected


def distributed(rows):
    dataset = TensorDataset(rows)
    return DataLoader(
        dataset, 4, sampler=data.DistributedSampler(dataset, 1, 0), generator=generator()
    )


def assert_takes_all_but_the_data(file, saved):
    rows = torch.arange(7.0)
    target = distributed(rows.clone())
    portackpt.restore({"loader": target, "sampler": target.sampler}, file)
    assert_same(target.dataset.tensors[0], rows)
    assert_same(target.generator.get_state(), saved.generator.get_state())
    assert (target.sampler.epoch, len(target.sampler)) == (5, 7)


def test_the_data_is_not_saved_and_the_targets_stays(file):
    (saved := distributed(torch.zeros(100_000))).sampler.set_epoch(5)
    portackpt.save({"loader": saved, "sampler": saved.sampler}, file)
    assert file.stat().st_size < 50_000
    assert_takes_all_but_the_data(file, saved)


def test_it_also_stays_where_the_file_has_a_loader_with_its_data(file, monkeypatch):
    (saved := distributed(torch.zeros(10))).sampler.set_epoch(5)
    with monkeypatch.context() as patch:  # earlier releases saved both as plain objects
        for name in ("_PLAIN", "_SAMPLER"):
            patch.setattr(loaders, name, OBJECT)
        registry.kind_of_class.cache_clear()
        portackpt.save({"loader": saved, "sampler": saved.sampler}, file)
    registry.kind_of_class.cache_clear()
    assert_same(
        portackpt.load(file, rebuild=False)["loader"]["dataset"]["tensors"], (torch.zeros(10),)
    )
    assert_takes_all_but_the_data(file, saved)


def test_a_dataset_that_is_in_the_tree_by_itself_is_saved(file):
    saved, target = distributed(torch.ones(8)), distributed(torch.zeros(8))
    portackpt.save({"loader": saved, "dataset": saved.dataset}, file)
    portackpt.restore({"loader": target, "dataset": target.dataset}, file)
    assert_same(target.dataset.tensors[0], torch.ones(8))


def test_a_modules_loader_goes_on_without_its_data(file):
    saved, target = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    saved.loader, target.loader = distributed(torch.ones(100_000)), distributed(torch.zeros(8))
    saved.loader.sampler.set_epoch(5)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert file.stat().st_size < 50_000
    assert target.loader.sampler.epoch == 5
    assert not target.loader.dataset.tensors[0].any()


class Resumable(DataLoader):
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_loader_with_its_own_state_dict_is_saved_as_that_alone(file):
    (saved := Resumable(torch.zeros(100_000))).done = 3
    portackpt.save(saved, file)
    portackpt.restore(target := Resumable(range(2)), file)
    assert file.stat().st_size < 50_000
    assert target.done == 3


@either
@pytest.mark.parametrize("stop", [1, 3, 7])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_place_within_an_epoch_is_refused_before_anything_changes(file, make, stop, workers):
    with pytest.warns(
        portackpt.PortackptWarning, match="loader is saved in the middle of an epoch"
    ) as caught:
        seen = go(make(num_workers=workers), file, stop)
    page = Path(__file__).parents[3] / str(caught[-1].message).split()[-1]
    assert "StatefulDataLoader" in page.read_text()
    target = {"loader": make(), "seen": []}
    with pytest.raises(portackpt.MismatchError, match=r"middle of an epoch.*exclude='loader'"):
        portackpt.restore(target, file)
    assert target["seen"] == []
    assert go(make(), file, exclude="loader")[: len(seen)] == seen


@either
@pytest.mark.parametrize("stop", [0, 4])
def test_before_the_first_batch_and_after_the_last_it_is_not(file, make, stop):
    seen = go(make(), file, stop)
    assert go(make(), file)[:stop] == seen


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_pass_that_was_abandoned_or_has_ended_does_not_count(file, workers):
    loader = plain(Unsized(), num_workers=workers)
    next(iter(loader))
    portackpt.save(loader, file)
    next(batches := iter(loader))
    with one_warning("middle of an epoch"):
        portackpt.save(loader, file)
    list(batches)
    portackpt.save(loader, file)


class Unsized(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize("stop", [2, 4, 5])
def test_a_stream_with_a_state_dict_goes_on_within_an_epoch(file, stop):
    def batches(*arguments):
        return [batch for batch, _ in go(plain(Counting()), *arguments)]

    batches(file, stop)
    assert file.stat().st_size < 50_000
    assert batches(file) == batches()
