"""`save FOLDER` under a release writes each kind of checkpoint; `check FOLDER` opens them."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from native.samples import tree_of_everything
from release import exchange
from support.trees import assert_same

import portackpt
from portackpt.distributed import StorageReader, StorageWriter


def everything():
    torch.manual_seed(0)
    return tree_of_everything()


def weights(step):
    return {"model": {"w": torch.full((300, 300), float(step))}, "step": step}


def save(folder):
    portackpt.save(everything(), folder / "single.h5", metadata={"run": "a"})
    with portackpt.CheckpointManager(folder / "managed", keep_last=2, keep_best=1) as manager:
        for step in range(5):
            manager.save(step, weights(step), metric=step)
    dcp.save(weights(7), storage_writer=StorageWriter(folder / "sharded"))
    for number, name in enumerate(exchange.OPTIMIZERS):
        exchange.save(number, folder / name)


def check(folder):
    for path in *folder.glob("*.h5"), *folder.glob("managed/*.h5"), folder / "sharded":
        portackpt.verify(path)
    assert_same(portackpt.load(folder / "single.h5"), everything())
    assert portackpt.open(folder / "single.h5").metadata == {"run": "a"}

    with portackpt.CheckpointManager(folder / "managed", keep_last=2, keep_best=1) as manager:
        target = weights(0)
        assert manager.restore_latest(target) == 4
        assert_same(target, weights(4))
        manager.save(5, weights(5), metric=5)
    assert (manager.steps(), manager.best_step()) == ([0, 4, 5], 0)  # it knows them as its own

    assert_same(portackpt.load(folder / "sharded"), weights(7))
    dcp.load(target := weights(0), storage_reader=StorageReader(folder / "sharded"))
    assert_same(target, weights(7))
    for number, name in enumerate(exchange.OPTIMIZERS):
        exchange.resume(number, folder / name)


if __name__ == "__main__":
    {"save": save, "check": check}[sys.argv[1]](Path(sys.argv[2]))
    print(Path(portackpt.__file__).parents[1])
