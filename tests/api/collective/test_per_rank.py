"""Nobody marks what differs by rank: it is stored for each, and what is equal is stored once."""

import random
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.parallel import sharded
from support.ranks import on_ranks
from support.sharding import shards_of
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, PortackptWarning
from portackpt._file.sharded import outline
from portackpt._storage.ranks import Ranks

pytestmark = pytest.mark.slow

# On both sides of each size at which an array travels or is compared in another way.
SIZES = [1, outline.LARGEST_SENT // 4, outline.LARGEST_SENT // 4 + 1, 16384, 16385, 100_000]


def arrays(rank):
    """Each differs from rank 0's in its last element alone."""
    found = [torch.arange(float(size)) for size in SIZES]
    for each in found:
        each[-1] += rank
    return found


def own_state(rank):
    flat = torch.arange(40.0) + rank
    return {
        "equal": arrays(0),
        "differs": arrays(rank),
        "in pairs": arrays(rank // 2),
        "numpy": np.full(50 + rank, rank),
        "history": [0.5] * rank * 700,
        "log": [{"step": n} for n in range(300)],
        "replay": [(n, torch.full([2], n * rank), np.ones(2)) for n in range(300 + rank // 2)],
        "seen": {f"sample {n}": n for n in range(rank, rank + 2)},
        "cache": {f"sample {rank}": torch.full([30], rank)},
        "text": "rank " * (1000 + rank),
        f"views of {rank}": [flat, flat[5:30]],
    }


def save_own(path):
    portackpt.save(own_state(dist.get_rank()), path, collective=True)


def restore_own(path, collective):
    rank = dist.get_rank()
    target = own_state(rank) | {"history": [], "seen": {}, "cache": {}, "text": ""}
    target |= {"log": [], "replay": []}
    for key in ("equal", "differs", "in pairs", f"views of {rank}"):
        for tensor in target[key]:
            tensor.zero_()
    target["numpy"] += 7
    portackpt.restore(target, path, collective=collective)
    assert_same(target, own_state(rank))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    on_ranks(4, save_own, path := tmp_path_factory.mktemp("own") / "run")
    return path


@pytest.mark.parametrize("collective", [True, None])
def test_each_rank_gets_its_own_back(saved, collective):
    on_ranks(4, restore_own, saved, collective)


def test_a_merged_file_keeps_each_ranks_own(saved, file):
    portackpt.convert(saved, file)
    on_ranks(4, restore_own, file, True)


def resume_a_log_that_is_the_whole_tree(path):
    log = [{"step": n, "rank": dist.get_rank()} for n in range(300)]
    portackpt.save(log, path, collective=True)
    portackpt.restore(target := [], path, collective=True)
    assert target == log


def test_the_root_may_be_a_long_log_of_each_ranks_own(tmp_path):
    on_ranks(2, resume_a_log_that_is_the_whole_tree, tmp_path / "run")


def test_equal_arrays_are_stored_once_and_every_rank_writes(saved):
    copies = 1 + 4 + 2
    stored = sum(path.stat().st_size for path in shards_of(saved))
    assert copies * 4 * sum(SIZES) * 0.99 < stored < (copies + 0.2) * 4 * sum(SIZES)
    assert len(shards_of(saved)) == 4


def test_one_process_is_told_what_differed_and_can_leave_it_out(saved):
    target = own_state(0) | {"equal": [torch.zeros(size) for size in SIZES]}
    del target["cache"]
    with pytest.raises(MismatchError, match="differed between the 4 ranks") as raised:
        portackpt.restore(target, saved, strict=False)
    assert not target["equal"][-1].any()
    exclude = eval(re.search(r"exclude=(\[.*\])", str(raised.value))[1])
    assert "replay" in exclude
    assert "log" not in exclude
    portackpt.restore(target, saved, exclude=exclude)
    assert_same(target["equal"], arrays(0))


def test_load_gives_the_first_ranks_and_says_so(saved):
    with pytest.warns(PortackptWarning, match="differed between the 4 ranks.*rank 0's"):
        loaded = portackpt.load(saved)
    assert_same(loaded["differs"], arrays(0))
    for rank in range(4):  # each rank's views overlap each other, and no other rank's
        assert_same(loaded[f"views of {rank}"], own_state(rank)[f"views of {rank}"])
    assert_same(portackpt.load(saved, select="equal")["equal"], arrays(0))


class Counting(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(40)
        self.calls = 0

    def forward(self, x):
        self.calls += len(x)
        return super().forward(x)


def with_buffers(path, saves):
    model = Counting()
    if saves:
        model(torch.randn(2 + dist.get_rank(), 40))
        portackpt.save({"model": model, "weights": model.state_dict()}, path, collective=True)
    else:
        portackpt.restore(
            {"model": model, "weights": Counting().state_dict()}, path, collective=True
        )
    return model.running_mean.tolist(), model.calls


def test_buffers_are_each_ranks_own_or_else_the_first_ranks(tmp_path):
    saved = on_ranks(2, with_buffers, tmp_path / "run", True)
    assert saved[0] != saved[1]
    assert on_ranks(2, with_buffers, tmp_path / "run", False) == saved
    assert on_ranks(3, with_buffers, tmp_path / "run", False) == [saved[0]] * 3


def with_own_weights(path, saves):
    model = nn.Linear(30, 30)
    nn.init.constant_(model.weight, dist.get_rank())
    if saves:
        portackpt.save({"model": model, "weights": model.state_dict()}, path, collective=True)
        return
    for key in ("model", "weights"):
        with pytest.raises(MismatchError, match=f"{key}/weight.* differed between the 2 ranks"):
            portackpt.restore({key: model}, path, collective=True)


def test_parameters_that_differed_have_no_value_for_another_number_of_ranks(tmp_path):
    on_ranks(2, with_own_weights, tmp_path / "run", True)
    on_ranks(3, with_own_weights, tmp_path / "run", False)


def with_streams(path, saves):
    """Python's stream and `shared` are alike on all ranks of the run that saves."""
    rank = dist.get_rank() if saves else 0
    random.seed(1 if saves else 100 + dist.get_rank())
    np.random.seed(rank)
    torch.manual_seed(rank)
    own, shared = (
        torch.Generator().manual_seed(rank),
        np.random.default_rng(None if not saves else 5),
    )
    state = {"rng": portackpt.RNG(), "own": own, "shared": shared}
    (portackpt.save if saves else portackpt.restore)(state, path, collective=True)
    distinct = np.random.rand(), torch.rand(1).item(), torch.rand(1, generator=own).item()
    return distinct, (random.random(), shared.random())


def test_ranks_keep_their_streams_and_new_ones_get_distinct_ones(tmp_path):
    saved = on_ranks(2, with_streams, tmp_path / "run", True)
    assert on_ranks(2, with_streams, tmp_path / "run", False) == saved
    grown = on_ranks(4, with_streams, tmp_path / "run", False)
    assert grown[:2] == saved
    assert len({draw for distinct, _ in grown for draw in distinct[:2]}) == 8
    assert len({distinct[2] for distinct, _ in grown}) == 4
    assert {shared for _, shared in grown} == {saved[0][1]}


def with_loader(path, batches, exclude=()):
    torch.manual_seed(0)  # so the loaders' own states are equal
    data = list(range(24))
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data))
    state = {"loader": loader, "step": 1}
    if batches is None:
        portackpt.restore(state, path, collective=True, exclude=exclude)
        return [batch.tolist() for batch in loader]
    rest = iter(loader)
    for _ in range(batches):
        next(rest, None)
    portackpt.save(state, path, collective=True)
    return [batch.tolist() for batch in rest]


def test_a_place_within_an_epoch_is_each_ranks_own(tmp_path):
    rest = on_ranks(2, with_loader, tmp_path / "run", 2)
    assert on_ranks(2, with_loader, tmp_path / "run", None) == rest
    with pytest.raises(pytest.fail.Exception, match=r"exclude=\['loader'\]"):
        on_ranks(3, with_loader, tmp_path / "run", None)
    anew = on_ranks(3, with_loader, tmp_path / "run", None, "loader")
    assert sorted(n for batches in anew for batch in batches for n in batch) == list(range(24))


def count_bytes(path):
    sent, exchange = [], Ranks.exchange

    def counting(ranks, message, decide):
        answer = exchange(ranks, message, decide)
        sent[-1] += repr((message, answer))
        return answer

    Ranks.exchange = counting
    state = {f"layer {n}": sharded(torch.ones(4, 50)) for n in range(50)}
    state |= {f"replica {n}": torch.ones(4, 50) for n in range(50)}
    for step in range(2):
        sent.append("")
        portackpt.save(state | {"step": step}, path)
    return [text.count("layer") + text.count("replica") for text in sent]


def test_a_second_save_of_the_same_structure_exchanges_no_plan(tmp_path):
    first, second = zip(*on_ranks(2, count_bytes, tmp_path / "run"), strict=True)
    assert first[0] > 100
    assert second == (0, 0)
    assert portackpt.load(tmp_path / "run")["step"] == 1


def in_two_groups(folder):
    rank = dist.get_rank()
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    torch.manual_seed(rank)
    state = {"own": torch.full([50], rank), "rng": portackpt.RNG()}
    portackpt.save_async(state, folder / str(rank % 2), collective=group).result()
    expected = torch.rand(3)
    state["own"].zero_()
    portackpt.restore(state, folder / str(rank % 2), collective=group)
    assert (state["own"][0], torch.rand(3).tolist()) == (rank, expected.tolist())


def test_groups_save_side_by_side(tmp_path):
    on_ranks(4, in_two_groups, tmp_path)
