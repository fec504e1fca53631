"""Each attempt is forked from a process that has imported Transformers and done nothing else."""

import multiprocessing
import os
import random
import signal
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
import torch
from support.counting import Accumulating
from support.processes import TIMEOUT, in_fresh_process
from support.trees import assert_same

from portackpt import PortackptWarning

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]
ROUNDS = int(os.environ.get("PORTACKPT_TRAINER_ROUNDS", "1"))


def as_rank(rank, ranks, store, work, arguments):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", PortackptWarning)
    if ranks > 1:
        sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    torch.save(work(rank, *arguments), f"{store}-{rank}")


def attempt(ranks, work, *arguments):
    """What `work` returns on each rank; or None, once one was killed and the others after it."""
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        children = [
            multiprocessing.get_context("fork").Process(
                target=as_rank, args=(rank, ranks, store, work, arguments)
            )
            for rank in range(ranks)
        ]
        for child in children:
            child.start()
        running = children
        while running and not any(child.exitcode for child in children):
            assert multiprocessing.connection.wait([each.sentinel for each in running], TIMEOUT)
            running = [child for child in children if child.is_alive()]
        codes = [child.exitcode for child in children]
        for child in children:
            child.kill()
            child.join()
        if -signal.SIGKILL in codes:
            return None
        assert codes == [0] * ranks
        return [torch.load(f"{store}-{rank}") for rank in range(ranks)]


def train(rank, name, folder, adapted=False, kill=None, options=()):
    from support import trainers

    class Killer(trainers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if kill and kill[:2] == (rank, state.global_step):
                threading.Timer(kill[2], os.kill, (os.getpid(), signal.SIGKILL)).start()

    model = trainers.gpt2(adapted and trainers.lora())
    usual = {"max_steps": 48, "save_total_limit": 1, "save_steps": 1}
    made = trainers.trainer(
        getattr(trainers, name), folder, model, [Killer()], **usual | dict(options)
    )
    torch.manual_seed(rank)  # each rank has other dropout
    made.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainers.outcome(made) | {
        "wrapper": type(made.model_wrapped).__name__,
        "from": made._initial_global_step,
    }


def killed_five_times(folder, adapted, ranks, seed):
    import support.trainers  # noqa: F401

    chance = random.Random(seed)
    expected = attempt(ranks, train, "Trainer", folder / "stock", adapted, None, {"save_steps": 99})
    assert (expected[0]["wrapper"] == "DistributedDataParallel") == (ranks > 1)
    for number in range(ROUNDS):
        run = folder / str(number)
        for _ in range(5):
            done = [int(each.parent.name[11:]) for each in run.glob("*/trainer_state.json")]
            step = max(done, default=0) + chance.randint(1, 5)
            kill = chance.randrange(ranks), step, chance.uniform(0, 0.03)
            assert attempt(ranks, train, "Ours", run, adapted, kill) is None
        ended = attempt(ranks, train, "Ours", run, adapted)
        assert ended[0]["from"] > 0
        assert_same([each | {"from": 0} for each in ended], expected)
        assert os.listdir(run) == ["checkpoint-48"]
        assert sorted(os.listdir(run / "checkpoint-48")) == ["state.h5", "trainer_state.json"]


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize(
    ("adapted", "ranks"), [(False, 1), (True, 1), (False, 2)], ids=["whole", "peft", "two ranks"]
)
def test_a_run_that_is_killed_five_times_ends_with_the_stock_trainers_bits(
    tmp_path, adapted, ranks
):
    seed = random.SystemRandom().getrandbits(32)
    print(f"{seed=}")
    in_fresh_process(killed_five_times, tmp_path, adapted, ranks, seed)


BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 6}


def on_own_disk(rank, folder):
    os.environ["LOCAL_RANK"] = "0"
    options = {"save_on_each_node": True, "max_steps": 6, "save_total_limit": 3}
    return train(rank, "Ours", folder / str(rank), options=options)


def with_warnings(rank, folder):
    from support import trainers

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PortackptWarning)
        trainers.trained(trainers.Ours, folder, resume=True, max_steps=7)
    return [str(each.message) for each in caught]


def two_ranks(folder):
    import support.trainers  # noqa: F401

    stock, ours = (
        attempt(2, train, name, folder / name, True, None, BEST | {"greater_is_better": True})
        for name in ("Trainer", "Ours")
    )
    assert_same(ours, stock)
    assert os.listdir(folder / "Ours") == os.listdir(folder / "Trainer") != ["checkpoint-6"]

    expected = attempt(2, on_own_disk, folder)
    Path(folder, "1/checkpoint-6/trainer_state.json").unlink()
    Path(folder, "0/checkpoint-5/state.h5").write_bytes(b"")
    assert_same(attempt(2, on_own_disk, folder), [each | {"from": 4} for each in expected])

    [caught] = attempt(1, with_warnings, folder / "0")
    assert any("RNG states for 2 processes but this run has 1" in each for each in caught)


@pytest.mark.usefixtures("runs")
def test_ranks_load_the_best_model_and_agree_on_a_step_that_all_their_disks_have(tmp_path):
    in_fresh_process(two_ranks, tmp_path)


def accumulate(rank, folder, resume):
    from support import trainers

    model = trainers.gpt2()
    model.transformer.ln_f = Accumulating()
    made = trainers.trained(trainers.Ours, folder, model, resume=resume, max_steps=4)
    return trainers.outcome(made) | {"running": model.transformer.ln_f.running}


def two_ranks_accumulate(folder):
    import support.trainers  # noqa: F401

    expected = attempt(2, accumulate, folder, None)
    assert expected[0]["running"] != expected[1]["running"]
    assert_same(attempt(2, accumulate, folder, folder / "checkpoint-2"), expected)


@pytest.mark.usefixtures("runs")
def test_each_rank_goes_on_with_its_own_counters(tmp_path):
    in_fresh_process(two_ranks_accumulate, tmp_path)
