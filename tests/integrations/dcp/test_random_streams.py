"""One rank saves, and all restore. The expected draws are those of a run that never stopped."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.resuming import one_warning

import portackpt
from portackpt._backends import reseeding
from portackpt._backends.torch import rng as torch_rng
from portackpt._backends.torch import torch_private
from portackpt.testing import assert_resumes

RANKS = 3
GLOBAL = {
    "python": (random.seed, random.random),
    "numpy": (np.random.seed, np.random.rand),
    "torch": (torch.manual_seed, lambda: torch.rand(2).tolist()[0]),
}
OWN = {
    "Random": random.Random,
    "RandomState": np.random.RandomState,
    "Generator": lambda seed: torch.Generator().manual_seed(seed),
    **{
        bits.__name__: lambda seed, bits=bits: np.random.Generator(bits(seed))
        for bits in map(vars(np.random).get, ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
    },
    **{
        f"{bits.__name__} jumped": lambda seed, bits=bits: np.random.Generator(bits(0).jumped(seed))
        for bits in (np.random.PCG64, np.random.Philox)
    },
}
# The streams that each rank seeds in its own way.
PROGRAMS = {
    "one seed": (),
    "a seed for each rank": (*GLOBAL, *OWN),
    "one seed for torch": ("python", "numpy"),
    "one seed but for torch": ("torch", "Generator"),
}


def build(apart):
    seeds = {name: 7 + dist.get_rank() * (name in apart) for name in (*GLOBAL, *OWN)}
    for name, (seed, _) in GLOBAL.items():
        seed(seeds[name])
    return {name: make(seeds[name]) for name, make in OWN.items()}


def draw(own, count=1):
    """The last of `count` draws from each stream."""

    def from_own(each):
        is_torchs = isinstance(each, torch.Generator)
        return torch.rand((), generator=each).item() if is_torchs else each.random()

    for _ in range(count):
        drawn = {name: function() for name, (_, function) in GLOBAL.items()}
        drawn |= {name: from_own(own[name]) for name in OWN}
    return drawn


def first_run(folder, saver):
    found = {}
    for program, apart in PROGRAMS.items():
        own = build(apart)
        for step in (1, 2):
            draw(own, 700)
            tree = {**own, "rng": portackpt.RNG()}
            portackpt.save(tree, folder / f"{program}-{step}-{dist.get_rank()}.h5", fsync=False)
            found[program, step] = draw(own)
    dist.barrier()
    for program, apart in PROGRAMS.items():
        own = build(apart)
        draw(own, 5000)
        portackpt.restore({**own, "rng": portackpt.RNG()}, folder / f"{program}-1-{saver}.h5")
        found[program, "rolled back"] = draw(own)
    return found


def second_run(folder, saver):
    found = {}
    for program, apart in PROGRAMS.items():
        for how, step, rank in [
            (1, 1, saver),
            (2, 2, saver),
            ("own file", 1, dist.get_rank()),
            ("applied", 1, saver),
        ]:
            own, file = build(apart), folder / f"{program}-{step}-{rank}.h5"
            draw(own, 3)
            if how == "applied":
                portackpt.save(portackpt.load(file), copy := folder / f"{dist.get_rank()}.h5")
                portackpt.load(copy)["rng"].apply()
            portackpt.restore(own if how == "applied" else {**own, "rng": portackpt.RNG()}, file)
            found[program, how] = draw(own)
    return found


def searching_little(function, *args):
    """A search that finds nothing takes long, and these runs are short."""
    with mock.patch.object(reseeding, "SEARCHED_WORDS", 1 << 18):
        return function(*args)


def of_run(name, *args):
    return searching_little(globals()[name], *args)


@pytest.mark.slow
@pytest.mark.unjudged
@pytest.mark.parametrize("saver", [0, 1])
def test_streams_that_were_shared_go_on_and_the_others_stay_distinct(tmp_path, saver):
    first = on_ranks(RANKS, of_run, "first_run", tmp_path, saver)
    second = on_ranks(RANKS, of_run, "second_run", tmp_path, saver)
    for program, apart in PROGRAMS.items():
        for rank, (calm, resumed) in enumerate(zip(first, second, strict=True)):
            assert resumed[program, "own file"] == calm[program, 1]
            assert resumed[program, 1] == resumed[program, "applied"]
            assert resumed[program, 1] == calm[program, "rolled back"]
            for step in (1, 2):
                others = {
                    n for n, x in resumed[program, step].items() if x != calm[program, step][n]
                }
                assert others == (set() if rank == saver else set(apart))
        values = [each[program, step][n] for each in second for step in (1, 2) for n in apart[:3]]
        assert len(set(values)) == len(values)
        for name in apart:
            assert len({each[program, s][name] for each in second for s in (1, 2)}) == 2 * RANKS

    expected = first[1]["a seed for each rank", 1]
    own = {name: make(0) for name, make in OWN.items()}
    portackpt.restore({**own, "rng": portackpt.RNG()}, tmp_path / "a seed for each rank-1-1.h5")
    assert draw(own) == expected


def long_run(file, made, resumes):
    """The save is farther from the seed than any search goes."""
    early = portackpt.RNG() if made == "before seeding" else None
    random.seed(1)
    np.random.seed(1)
    early = portackpt.RNG() if made == "early" else early
    if resumes:
        portackpt.restore(early or portackpt.RNG(), file)
    else:
        for words in (1000, reseeding.SEARCHED_WORDS)[made == "early" :]:
            for _ in range(16):
                random.randbytes(words // 2), np.random.bytes(words // 2)
            if dist.get_rank() == 0:
                portackpt.save(early or portackpt.RNG(), file)
    return random.random(), np.random.rand()


@pytest.mark.slow
@pytest.mark.parametrize("made", ["early", "before seeding", "at each save"])
def test_a_shared_stream_is_known_however_long_the_run_was(file, made):
    expected = on_ranks(2, long_run, file, made, False)
    assert on_ranks(2, long_run, file, made, True) == expected


@contextlib.contextmanager
def on_rank(rank):
    place = {"is_initialized": lambda: True, "get_world_size": lambda: 2, "get_rank": lambda: rank}
    with (
        mock.patch.multiple(dist, **place),
        mock.patch.object(torch_private, "store_and_timeout", return_value=(dist.HashStore(), 0)),
    ):
        yield


def test_what_is_saved_for_other_ranks_is_no_difference_to_assert_resumes():
    with on_rank(1):
        assert_resumes(lambda: {**build(()), "rng": portackpt.RNG()}, lambda own: draw(own, 400), 1)


@pytest.mark.parametrize("apart", PROGRAMS.values(), ids=PROGRAMS)
def test_a_file_that_names_no_rank_counts_as_the_first_ranks(file, apart):
    """One plain process writes such a file, and so did earlier releases on any rank."""
    with on_rank(0):
        own = build(apart)
    draw(own, 700)
    portackpt.save({**own, "rng": portackpt.RNG()}, file)
    expected = draw(own)
    for rank in (0, 1):
        with on_rank(rank):
            own = build(apart)
            searching_little(portackpt.restore, {**own, "rng": portackpt.RNG()}, file)
        others = {name for name, value in draw(own).items() if value != expected[name]}
        assert others == set(apart if rank else ())


@pytest.mark.slow
@pytest.mark.parametrize(("words", "is_exact"), [(-1000, True), (200_000, False)])
def test_without_marks_a_shared_twister_is_known_as_far_as_the_search_goes(file, words, is_exact):
    saved = np.random.RandomState(1)
    saved.bytes(4 * (reseeding.SEARCHED_WORDS + words))
    portackpt.save(saved, file)
    with on_rank(1):
        portackpt.restore(resumed := np.random.RandomState(1), file)
    assert (resumed.rand() == saved.rand()) == is_exact


def test_a_state_dict_is_taken_as_it_is_on_any_rank():
    state, expected = portackpt.RNG().state_dict(), (random.random(), torch.rand(1))
    random.seed(5), torch.manual_seed(5)
    with on_rank(1):
        portackpt.RNG().load_state_dict(state)
    assert (random.random(), torch.rand(1)) == expected


class Gpus:
    """Stands for torch.cuda, with a CPU generator for each device."""

    def __init__(self, used, seed, count=3):
        self.used = used
        self.streams = {f"cuda:{n}": torch.Generator().manual_seed(seed) for n in range(count)}

    def device_count(self):
        return len(self.streams)

    def memory_allocated(self, name):
        return name in self.used

    def get_rng_state(self, name):
        return self.streams[name].get_state()

    def set_rng_state(self, state, name):
        self.streams[name].set_state(state)

    def draw(self):
        return [torch.rand((), generator=self.streams[name]).item() for name in self.used]

    def run(self, function, file):
        """The draws after `function` has saved or restored."""
        stand_in = mock.Mock(wraps=torch, cuda=self, Generator=lambda _: torch.Generator())
        with mock.patch.object(torch_rng, "torch", stand_in):
            function(portackpt.RNG(), file)
        return self.draw()


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_devices_stream_is_judged_by_its_own_seed(file, is_shared):
    first = (saving := Gpus(["cuda:0"], 1)).draw()
    with on_rank(0):
        expected = saving.run(portackpt.save, file)
    with on_rank(1):
        once, twice = (Gpus(["cuda:1"], 2 - is_shared).run(portackpt.restore, file) for _ in "ab")
    assert once == twice
    assert (once == expected) == is_shared
    assert once not in (first, Gpus(["cuda:1"], 2).draw())


def test_a_device_that_joins_the_run_repeats_no_earlier_draws(file):
    first = (saving := Gpus(["cuda:0"], 1)).draw()
    expected = saving.run(portackpt.save, file)
    drawn = Gpus(["cuda:0", "cuda:1", "cuda:2"], 1).run(portackpt.restore, file)
    assert drawn[:1] == expected
    assert len({*first, *drawn}) == 4


def test_only_the_loss_of_a_device_that_was_in_use_is_warned_of(file):
    expected = Gpus(["cuda:0"], 1).run(portackpt.save, file)
    assert Gpus(["cuda:0"], 2, count=1).run(portackpt.restore, file) == expected
    with one_warning("RNG state of cuda:0 was not restored"):
        Gpus([], 2, count=0).run(portackpt.restore, file)


def test_a_generator_from_another_kind_of_device_repeats_no_earlier_draws(file):
    def resumed(offset):
        state = torch.tensor([5, offset]).view(torch.uint8)
        portackpt.save({"device": "cuda:0", "seed": 5, "state": state}, file)
        with one_warning("saved on cuda:0", "seeded from the saved state"):
            portackpt.restore(generator := torch.Generator(), file)
        return torch.rand((), generator=generator).item()

    start = torch.rand((), generator=torch.Generator().manual_seed(5)).item()
    assert len({start, resumed(4), resumed(4), resumed(8)}) == 3
