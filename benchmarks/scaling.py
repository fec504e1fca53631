"""What a collective save costs its coordinator on many ranks, by simulation.

Threads play the ranks and run the real protocol, but write no shards. Then rank 0 alone is played
again from the messages that it got, and is timed. Its time includes writing the index.
"""

import argparse
import gc
import queue
import tempfile
import threading
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path
from unittest import mock

from portackpt._file import atoms
from portackpt._file.node import Node
from portackpt._file.sharded import directory, saving
from portackpt._file.sharded.destination import Destination
from portackpt._file.share import LocalPart, Share
from portackpt._storage.ranks import Ranks

# How many stages there are. The ranks of one stage shard its tensors by rows.
LAYOUTS = {"FSDP": 1, "8 stages of FSDP": 8}


def tree_of(rank, count, tensors, stages, step):
    """Weights and two moments of twelve shapes, a step count for each, and a rank's own stream."""
    width = count // stages
    stage, place = divmod(rank, width)
    parts = {}
    for rows in range(1, 13):
        share, local = (
            Share((place * rows, 0), (rows, 64), stage),
            Node({}, None, "float32", (rows, 64), 256 * rows),
        )
        parts[rows] = (width * rows, 64), LocalPart(share, local)
    layers, attrs = {}, {"device": "cpu"}
    for number in range(stage, tensors // 3, stages):
        shape, part = parts[1 + number % 12]
        links = {
            n: Node(attrs, None, "float32", shape, 256 * shape[0], part) for n in ("w", "m", "v")
        }
        layers[str(number)] = Node({}, {**links, "step": atoms.ENCODERS[int](step)})
    stream = atoms.ENCODERS[bytes]((rank * 7919 + step).to_bytes(4, "little") * 1250)
    return Node({}, {"layers": Node({"type": "module"}, layers), "rng": stream})


class Wire:
    def __init__(self, rank, boxes):
        self.rank, self.boxes, self.received, self.bytes = rank, boxes, [], 0

    def send(self, messages):
        for rank, message in messages.items():
            self.bytes += len(message)
            self.boxes[self.rank, rank].put(message)

    def receive(self, senders):
        found = [self.boxes[rank, self.rank].get() for rank in senders]
        self.bytes += sum(map(len, found))
        self.received += [found] if self.rank == 0 else []
        return found


class Replay:
    def __init__(self, received):
        self.received = iter(received)

    def send(self, messages):
        pass

    def receive(self, senders):
        return next(self.received)


def save(ranks, root, folder):
    with ranks.call("save"):
        saving.write_shards(root, ranks, Destination(folder), False, None, None)


def simulate(count, tensors, stages, folder):
    boxes = {pair: queue.SimpleQueue() for n in range(count) for pair in ((0, n), (n, 0))}
    wires, exchanged = [Wire(rank, boxes) for rank in range(count)], []

    def play(rank):
        ranks = Ranks(rank, count, wires[rank])
        for step in range(2):
            save(ranks, tree_of(rank, count, tensors, stages, step), folder)
            exchanged.extend([wires[0].bytes - sum(exchanged)] if rank == 0 else [])

    threads = [threading.Thread(target=play, args=(rank,)) for rank in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    found = defaultdict(list)
    for is_traced in (False, True):
        ranks = Ranks(0, count, Replay(wires[0].received))
        for step in range(2):
            root = tree_of(0, count, tensors, stages, step)
            gc.collect()  # or it might be timed freeing what the other ranks left
            if is_traced:
                tracemalloc.start()
            start = time.process_time()
            save(ranks, root, folder)
            seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
            found[is_traced].append(peak / 1e6 if is_traced else 1000 * seconds)
            tracemalloc.stop()
    size = (Path(folder) / directory.INDEX).stat().st_size
    pairs = found[False], found[True], [each / 1e6 for each in exchanged]
    return [*(f"{first:.1f}, {second:.1f}" for first, second in pairs), f"{size / 1e6:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--tensors", type=int, default=2001)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024])
    options = parser.parse_args()
    print("Pairs are the first save and the second.")
    print("| Layout | Ranks | Chunks | Time, ms | Memory, MB | Exchanged, MB | Index, MB |")
    with (
        mock.patch.object(saving, "write_tree", new=lambda *_, **__: None),  # noqa: PT008  a Mock would keep its arguments
        mock.patch.object(directory, "_absent", return_value=[]),
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
    ):
        for name, stages in LAYOUTS.items():
            for count in options.ranks:
                chunks = options.tensors * count // stages
                row = [
                    name,
                    f"{count:,}",
                    f"{chunks:,}",
                    *simulate(count, options.tensors, stages, folder),
                ]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
