"""`save`, `restore` and `save_async` on real ranks, beside the two peers that shard, on Linux.

Every save is durable: torch-checkpointing does not sync, so each rank syncs its files afterwards.
Only portackpt has checksums. Each library has its fastest setting of those listed.
torch-checkpointing's resharder needs CUDA, so its files here load only in the layout that saved.
"""

import argparse
import functools
import os
import shutil
import tempfile
from pathlib import Path

import measuring
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from sharded import OURS, compare, shapes_of, sharded_state
from torch_checkpointing import CheckpointManager
from torch_checkpointing.config import CheckpointLoaderConfig, SyncCheckpointSaverConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import portackpt

DCP, PLAIN = "DCP, 1 thread", "torch-checkpointing"


def peer(*, mmap=True):
    saver, loader = SyncCheckpointSaverConfig(), CheckpointLoaderConfig(use_mmap=mmap)
    storage = LocalFileSystemStorageConfig(use_direct_io=False)  # ext4 refuses its unaligned writes
    config = CheckpointManager.Config(save=saver, load=loader, storage_config=storage)
    return config.build()


def save_with_peer(manager, state, path):
    manager.save(str(path), state)
    dist.barrier()  # it renames the directory on rank 0
    for file in sorted(path.iterdir())[dist.get_rank() :: dist.get_world_size()]:
        measuring.sync(file)
    measuring.sync(path)


def save_with_dcp(threads, state, path):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=threads))


def time_workload(shapes, folder, rounds):
    tensors = sharded_state(shapes)
    state, size = {"state": tensors}, workloads.size_of(tensors)
    local = [tensor.to_local() for tensor in tensors.values()]
    expected, is_first = [tensor.clone() for tensor in local], dist.get_rank() == 0
    title = f"{len(tensors):,} tensors, {size / 1e6:,.0f} MB, {dist.get_world_size()} ranks"
    needs = 2 * size // dist.get_world_size()
    plain = peer()
    saves = {
        OURS: portackpt.save,
        DCP: functools.partial(save_with_dcp, 1),
        "DCP, 8 threads": functools.partial(save_with_dcp, 8),
        PLAIN: functools.partial(save_with_peer, plain),
    }

    def remove(name):
        if is_first:
            shutil.rmtree(folder / name, ignore_errors=True)
            os.sync()

    works = {n: functools.partial(save, state, folder / n) for n, save in saves.items()}
    compare(f"Save {title}", works, rounds, remove, needs=needs)

    unmapped = peer(mmap=False)
    loads = {
        OURS: (OURS, lambda path: portackpt.restore(state, path)),
        DCP: (DCP, lambda path: dcp.load(state, checkpoint_id=path)),
        PLAIN: (PLAIN, lambda path: plain.load(path, state)),
        "the same, without mmap": (PLAIN, lambda path: unmapped.load(path, state)),
    }

    def check(*_):
        assert all(map(torch.equal, local, expected))

    for source, prepare in (("the page cache", measuring.warm), ("the disk", measuring.evict)):

        def before(name, prepare=prepare):
            for tensor in local:
                tensor.zero_()
            for path in (folder / loads[name][0]).iterdir() if is_first else ():
                prepare(path)

        works = {n: functools.partial(load, folder / home) for n, (home, load) in loads.items()}
        compare(f"Resume {title}, from {source}", works, rounds, before, check, needs)

    def copy():
        for room, tensor in zip(expected, local, strict=True):
            room.copy_(tensor)

    pending = [portackpt.save_async(state, folder / OURS)]  # later saves reuse its memory

    def stall():
        pending.append(portackpt.save_async(state, folder / OURS))

    works = {OURS: stall, "a copy of the local bytes": copy}
    compare(
        f"A background save's stall, {title}", works, 2 * rounds, lambda _: pending[-1].result()
    )
    pending[-1].result()


def run_rank(rank, folder, options):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    small = {f"block.{n // 4}.w{n % 4}": (32, 32) for n in range(20_000 // options.shrink)}
    for name, shapes in {"large": shapes_of("large", options.shrink), "small": small}.items():
        if options.workload in (None, name):
            time_workload(shapes, folder, options.rounds)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=["large", "small"])
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the workloads by this")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        torch.multiprocessing.start_processes(
            run_rank, (Path(folder).absolute(), options), options.ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
