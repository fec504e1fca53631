"""1 GB of JAX arrays beside Orbax without compression, interleaved. Both saves are durable."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from measuring import interleave, sync, warm

import portackpt

SIZE = 1 << 30


def files_of(path):
    return [each for each in (path, *path.rglob("*")) if each.is_file()]


def row(title, samples):
    ratio = (
        min(s.median for n, s in samples.items() if n != "portackpt") / samples["portackpt"].median
    )
    print(f"| {title} | {' | '.join(map(str, samples.values()))} | {ratio:.2f} |", flush=True)


def compare(folder, rounds):
    random = np.random.default_rng(0)
    tree = {
        f"layer{n}": jax.numpy.asarray(random.random((2048, 2048), np.float32)) for n in range(64)
    }
    peers = {
        name: ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False, use_ocdbt=ocdbt))
        for name, ocdbt in (("Orbax", True), ("Orbax without OCDBT", False))
    }
    paths = {name: folder / str(number) for number, name in enumerate(["portackpt", *peers])}
    wanted = ocp.checkpoint_utils.construct_restore_args(tree)

    def remove(name):
        for each in files_of(paths[name]):
            each.unlink()
        shutil.rmtree(paths[name], ignore_errors=True)
        os.sync()

    def save(name):
        if name == "portackpt":
            return portackpt.save(tree, paths[name])
        peers[name].save(paths[name], tree)
        return list(map(sync, files_of(paths[name])))

    def load(name):
        if name == "portackpt":
            return jax.block_until_ready(portackpt.load(paths[name]))
        return jax.block_until_ready(peers[name].restore(paths[name], restore_args=wanted))

    def check(name, loaded, number):
        assert number or all(np.array_equal(loaded[key], tree[key]) for key in tree), name

    def warm_up(name):
        for each in files_of(paths[name]):
            warm(each)

    print(f"| Job | {' | '.join(paths)} | Faster Orbax / ours |\n|---|--:|--:|--:|--:|")
    saves, loads = ({n: lambda n=n, work=work: work(n) for n in paths} for work in (save, load))
    row("save", interleave(saves, rounds, remove, needs=3 * SIZE))
    row("load, warm", interleave(loads, rounds, warm_up, check, needs=3 * SIZE))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 4 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder:
        compare(Path(folder).resolve(), options.rounds)


if __name__ == "__main__":
    main()
