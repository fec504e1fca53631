"""Running a test module's function on several ranks, over gloo on loopback."""

import concurrent.futures
import datetime
import os
import signal
import tempfile

import pytest
import torch
import torch.distributed as dist

from support import processes


def on_ranks(count, function, *args, may_die=False):
    """What `function(*args)` returns on each rank. With `may_die`, None for a rank that died."""

    def run(rank):
        try:
            return processes.in_fresh_process(_as_rank, store, rank, count, home, args)
        except pytest.fail.Exception as failure:
            if may_die and "the process died" in str(failure):
                return None
            raise

    home = function.__module__, function.__globals__["__file__"], function.__name__
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(count) as pool,
    ):
        store = os.path.join(folder, "store")
        running = [pool.submit(run, rank) for rank in range(count)]
        failures = [f"rank {n}: {e}" for n, each in enumerate(running) if (e := each.exception())]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [each.result() for each in running]


def _as_rank(store, rank, count, home, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    function = getattr(processes._import_file(*home[:2]), home[2])
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=processes.TIMEOUT - 30),
    )
    return function(*args)


def die_after(module, name, victim):
    """Has the rank `victim` killed as soon as that function returns."""
    step = getattr(module, name)

    def last_step(*args, **kwargs):
        step(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        setattr(module, name, last_step)
