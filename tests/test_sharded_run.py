"""distilgpt2 under FSDP2, killed at random, ends as a run that was left alone."""

import hashlib
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
from support.outside import missing
from support.processes import TIMEOUT, in_fresh_process
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import portackpt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.unjudged,
    pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 cannot train on a CPU"),
]

PRETRAINED = "distilbert/distilgpt2"
TEXT = "A checkpoint should outlive the process that wrote it, and the device that it ran on. " * 4
STEPS, KILLS, SAMPLES, LENGTH = 5, 10, 6, 8  # on two ranks, the fourth step begins an epoch
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Run:
    def __init__(self, model, tokens):
        from torchdata.stateful_dataloader import StatefulDataLoader

        rank, count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if count > 1:
            mesh = init_device_mesh("cpu", (count,))
            for module in (*model.transformer.h, model):
                fully_shard(module, mesh=mesh)
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 2 * STEPS)
        samples = list(torch.tensor(tokens[: SAMPLES * LENGTH]).view(SAMPLES, LENGTH))
        self.sampler = torch.utils.data.DistributedSampler(samples, count, rank)
        self.loader = StatefulDataLoader(samples, sampler=self.sampler)
        torch.manual_seed(rank)
        self.state = {
            "model": model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "loader": self.loader,
            "rng": portackpt.RNG(),
            "epoch": 0,
            "losses": [],  # each rank's own
        }

    def steps(self, done, last):
        """Trains, and yields the number of each step."""
        while done < last:
            self.sampler.set_epoch(self.state["epoch"])
            for batch in self.loader:
                loss = self.model(batch, labels=batch).loss
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
                self.state["losses"].append(loss.item())
                yield (done := done + 1)
                if done == last:
                    return
            self.state["epoch"] += 1

    def digest(self):
        """Of the whole weights and moments, as torch gathers them, and of the rate."""
        digest = hashlib.sha256(repr(self.scheduler.get_last_lr()).encode())
        for parameter in self.model.parameters():
            for value in (parameter, *map(self.optimizer.state[parameter].get, MOMENTS)):
                whole = value.full_tensor() if isinstance(value, DTensor) else value
                digest.update(whole.detach().contiguous().numpy())
        return digest.hexdigest()


def undisturbed(run, folder, tell):
    """It saves nothing, so it also shows that saving leaves the training as it is."""
    list(run.steps(0, STEPS))
    tell((run.digest(), run.state["losses"], torch.rand(()).item()))


def managed(run, folder, tell):
    with portackpt.CheckpointManager(folder, keep_last=1, collective=True) as manager:
        tell(done := manager.restore_latest(run.state) or 0)
        for step in run.steps(done, STEPS):
            manager.save(step, run.state)
            tell("saving")
    tell((run.digest(), run.state["losses"], torch.rand(()).item()))


def elsewhere(run, folder, tell):
    """On another number of ranks."""
    manager = portackpt.CheckpointManager(folder, collective=True)
    with pytest.raises(portackpt.MismatchError, match="differed between the 2 ranks") as refusal:
        manager.restore_latest(run.state)
    assert not run.optimizer.state
    done = manager.restore_latest(run.state, exclude=["loader", "losses"])
    digest = run.digest()
    list(run.steps(done, done + 1))
    tell((done, digest, run.state["losses"], str(refusal.value)))


class Job:
    """Ranks that are forked from a process that has read the model, which saves much time."""

    def __init__(self, count, work, folder, model, tokens):
        context = multiprocessing.get_context("fork")
        self.store, self.pipes, self.ranks = tempfile.TemporaryDirectory(), [], []

        def as_rank(rank, tell):
            if count > 1:
                url = f"file://{self.store.name}/store"
                dist.init_process_group("gloo", init_method=url, rank=rank, world_size=count)
            work(Run(model, tokens), folder, tell)
            signal.pause()  # until it is killed

        for rank in range(count):
            reading, writing = context.Pipe(duplex=False)
            self.ranks.append(context.Process(target=as_rank, args=(rank, writing.send)))
            self.ranks[-1].start()
            self.pipes.append(reading)
            writing.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for rank in self.ranks:
            rank.kill()
            rank.join()
        self.store.cleanup()

    def hear(self):
        """What each rank tells next."""
        assert all(pipe.poll(TIMEOUT) for pipe in self.pipes)
        return [pipe.recv() for pipe in self.pipes]

    def results(self):
        while not isinstance((heard := self.hear())[0], tuple):
            pass
        return heard


def pretrained():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torchdata.stateful_dataloader")
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED).encode(TEXT)
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, use_kernels=False)
    except OSError:
        missing(f"the model {PRETRAINED}")
    assert model.config.resid_pdrop > 0
    return model, tokens


def wait_for(path):
    deadline = time.monotonic() + TIMEOUT
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def unfinished_steps(folder):
    found = (each for each in folder.glob("step-*") if not (each / "index.h5").exists())
    return {(each.name, each.stat().st_mtime_ns) for each in found}


def kill_and_compare(folder, seed):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    loaded, chance = pretrained(), random.Random(seed)
    with Job(2, undisturbed, folder, *loaded) as job:
        expected = job.results()
    assert expected[0][1] != expected[1][1]

    starts, in_saves = [], set()
    for number in range(KILLS):
        with Job(2, managed, folder, *loaded) as job:
            start, other = job.hear()
            assert start == other
            starts.append(start)
            if start < number * STEPS // KILLS:  # it is behind, so it may finish a save first
                wait_for(folder / f"step-{start + 1:09}.h5" / "index.h5")
                time.sleep(chance.uniform(0, 0.1))  # while the step before is being deleted
            elif number % 3 == 1 or start >= STEPS - 1:  # the last job is to have work left
                time.sleep(chance.uniform(0, 1))  # while it trains
            else:
                job.hear()
                time.sleep(chance.uniform(0, 0.5))  # while it saves
            victim = chance.choice(job.ranks)
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL
        in_saves |= unfinished_steps(folder)
    print(f"resumed from {starts}; {len(in_saves)} kills left an unfinished step")
    assert starts == sorted(starts)
    assert len(set(starts)) > 2
    assert in_saves

    with Job(2, managed, folder, *loaded) as job:
        assert job.results() == expected
    assert os.listdir(folder) == [f"step-{STEPS:09}.h5"]

    for count in (3, 1):
        with Job(count, elsewhere, folder, *loaded) as job:
            for done, digest, (loss,), refusal in job.results():
                assert (done, digest) == (STEPS, expected[0][0])
                assert 0 < loss < 12
                assert "exclude=['loader', 'losses']" in refusal


def test_distilgpt2_that_is_killed_ten_times_ends_the_same_and_goes_on_elsewhere(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("support.processes.TIMEOUT", 3 * TIMEOUT)  # it spans fourteen jobs
    seed = random.SystemRandom().getrandbits(32)
    print(f"{seed=}")
    try:
        in_fresh_process(kill_and_compare, tmp_path / "run", seed)
    finally:
        shutil.rmtree(tmp_path / "run", ignore_errors=True)  # a step takes 1 GB
