"""portackpt.distributed against torch's FileSystemWriter and FileSystemReader, on Linux.

`speed` times dcp.save and dcp.load, planning included, on real ranks. `scale` plays up to 1,024
ranks in one process, and measures the index.
"""

import argparse
import functools
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import measuring
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import portackpt
from portackpt.distributed import StorageReader, StorageWriter

OURS, PEER = "portackpt", "FileSystemWriter, 1 thread"
THREADS = {PEER: 1, "FileSystemWriter, 2 threads": 2, "FileSystemWriter, 8 threads": 8}
READERS = {OURS: (StorageReader, OURS), "FileSystemReader": (dcp.FileSystemReader, PEER)}


def writers(*, durable):
    """Both sync every file, or neither. Only portackpt syncs the directory and has checksums."""
    return {OURS: functools.partial(StorageWriter, fsync=durable)} | {
        name: functools.partial(dcp.FileSystemWriter, thread_count=count, sync_files=durable)
        for name, count in THREADS.items()
    }


def shapes_of(workload, shrink):
    if workload == "small":
        return {f"block.{n // 4}.w{n % 4}": (32, 32) for n in range(1000 // shrink)}
    return {
        f"{role}.{name}": (shape[0] // shrink, *shape[1:])
        for role in ("model", "avg", "avg_sq")
        for name, shape in workloads.gpt2_shapes().items()
    }


def sharded_state(shapes):
    """By rows, as FSDP2 does it."""
    rank, count = dist.get_rank(), dist.get_world_size()
    mesh, state = init_device_mesh("cpu", (count,)), {}
    for name, shape in shapes.items():
        whole = torch.empty(shape, device="meta")
        local = torch.randn(whole.chunk(count)[rank].shape)
        state[name] = DTensor.from_local(
            local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
    return state


def compare(title, works, rounds, before, after=None, needs=0):
    """The time until the last rank is done, and the processor time of all ranks together."""
    times = {name: [] for name in works}

    def timed(name):
        dist.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        works[name]()
        cpu = torch.tensor(time.process_time() - cpu)
        dist.all_reduce(cpu)
        times[name].append((time.perf_counter() - wall, cpu.item()))

    def prepare(name):
        dist.barrier()
        before(name)
        dist.barrier()  # or one rank's primed memory would go back to the host while it waits

    timed_works = {name: lambda name=name: timed(name) for name in works}
    measuring.interleave(timed_works, rounds, prepare, after, needs)
    medians = {n: [*map(statistics.median, zip(*t, strict=True))] for n, t in times.items()}
    if dist.get_rank() == 0:
        print(f"\n{title}")
        for name, (wall, cpu) in medians.items():
            walls = [1000 * each for each, _ in times[name]]
            spread = f"({min(walls):.0f}-{max(walls):.0f})"
            print(f"  {name:30}{1000 * wall:7.0f} ms {spread:14}{1000 * cpu:7.0f} ms of CPU")
        ours = medians.pop(OURS)
        wall, cpu = (min(peer[n] for peer in medians.values()) / ours[n] for n in (0, 1))
        print(f"  {wall:.2f} times as fast as the best peer; {cpu:.2f} by CPU")


def speed_of(workload, folder, options):
    state = sharded_state(shapes_of(workload, options.shrink))
    expected = [tensor.to_local().clone() for tensor in state.values()]
    size, is_first = workloads.size_of(state), dist.get_rank() == 0
    title = f"{len(state):,} tensors, {size / 1e6:,.0f} MB, {options.ranks} ranks"

    def remove(name):
        if is_first:
            shutil.rmtree(folder / name, ignore_errors=True)
            os.sync()

    def check(*_):
        assert all(map(torch.equal, (t.to_local() for t in state.values()), expected))

    share = size // options.ranks
    for durable, how in ((False, "not synced"), (True, "synced")):
        saves = {
            name: lambda name=name, make=make: dcp.save(state, storage_writer=make(folder / name))
            for name, make in writers(durable=durable).items()
        }
        compare(f"Save {title}, {how}", saves, options.rounds, remove, needs=2 * share)
    loads = {
        name: lambda make=make, home=home: dcp.load(state, storage_reader=make(folder / home))
        for name, (make, home) in READERS.items()
    }
    for source, prepare in (("the page cache", measuring.warm), ("the disk", measuring.evict)):

        def before(name, prepare=prepare):
            for tensor in state.values():
                tensor.to_local().zero_()
            for path in (folder / READERS[name][1]).iterdir() if is_first else ():
                prepare(path)

        compare(f"Load {title}, from {source}", loads, options.rounds, before, check, 2 * share)


def run_rank(rank, folder, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    for workload in ("large", "small"):
        speed_of(workload, folder, options)
    dist.destroy_process_group()


def speed(folder, options):
    torch.multiprocessing.start_processes(
        run_rank, (folder, options), options.ranks, start_method="fork"
    )


class Simulated(dcp.DefaultSavePlanner):
    """Every rank's chunks are zeros."""

    def resolve_data(self, item):
        return torch.zeros(item.tensor_data.chunk.sizes)


def save_simulated(directory, ranks, layers):
    """Each tensor has one chunk for each rank. The real writer gets DCP's own global plan."""
    shapes = {
        f"{role}.layers.{layer}.w{kind}": torch.Size((1024 * (1 + kind), 2 + kind))
        for role in ("model", "avg", "avg_sq")
        for layer in range(layers)
        for kind in range(4)
    }
    properties, plans = TensorProperties(torch.float32), []
    nesting = {key: tuple(key.split(".", 1)) for key in shapes}
    for rank in range(ranks):
        items = []
        for key, shape in shapes.items():
            rows = shape[0] // ranks
            box = torch.Size((rank * rows, 0)), torch.Size((rows, shape[1]))
            data = TensorWriteData(dcp.ChunkStorageMetadata(*box), properties, shape)
            index = MetadataIndex(key, box[0])
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        plans.append(dcp.SavePlan(items, planner_data=nesting))
    planner, writer = Simulated(), StorageWriter(directory, fsync=False)
    plans, metadata = dcp.default_planner.create_default_global_save_plan(plans)
    metadata.planner_data = nesting
    results = [writer.write_data(p, planner).value() for p in writer.prepare_global_plan(plans)]
    writer.finish(metadata, results)
    return ranks * len(shapes)


def scale(folder, options):
    print("\nRanks    Chunks  Index bytes  per rank  read_metadata ms  open ms  per rank us")
    for ranks in (16, 64, 256, 1024):
        directory = folder / f"simulated-{ranks}"
        chunks = save_simulated(directory, ranks, max(1, 10 // options.shrink))
        works = {
            "metadata": StorageReader(directory).read_metadata,
            "open": lambda directory=directory: portackpt.open(directory).close(),
        }
        metadata, opening = (each.median for each in measuring.interleave(works, 5).values())
        size = (directory / "index.h5").stat().st_size
        print(
            f"{ranks:5}{chunks:10,}{size:13,}{size / ranks:10.0f}{1000 * metadata:18.1f}"
            f"{1000 * opening:9.1f}{1e6 * opening / ranks:13.0f}"
        )
        shutil.rmtree(directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "scale"], help="the default is both")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shrink", type=int, default=1, help="divide the workloads by this")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for part in (speed, scale):
            if options.part in (None, part.__name__):
                part(Path(folder).absolute(), options)


if __name__ == "__main__":
    main()
