"""Shards that are compressed, or hold deltas against an earlier shard."""

import os
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from support.parallel import sharded
from support.ranks import on_ranks
from support.sharding import shards_of

import portackpt
from portackpt import CorruptError

pytestmark = pytest.mark.slow


def whole(step):
    generator = torch.Generator().manual_seed(0)
    rows, columns, frozen, copied = torch.randn(4, 601, 500, generator=generator).bfloat16()
    tree = {"rows": rows, "columns": columns, "frozen": frozen, "copied": copied}
    for key in ("rows", "columns", "copied"):
        tree[key].view(-1)[::100] += step
    return {key: each.clone() for key, each in tree.items()}


def spread(tree):
    return tree | {
        key: sharded(tree[key], int(key == "columns")) for key in ("rows", "columns", "frozen")
    }


def save_steps(folder):
    options = {"incremental": True, "compress": True, "collective": True}
    with portackpt.CheckpointManager(folder, 2, **options) as manager:
        for step in range(3):
            manager.save(step, spread(whole(step)))
    dist.barrier()
    portackpt.save(spread(whole(0)), folder.with_name("plain"), base=manager.path(2))
    return manager.path(2)


def restore(path):
    portackpt.restore(target := spread(whole(0)), path)
    for key, expected in whole(2).items():
        assert torch.equal(getattr(target[key], "full_tensor", target[key].clone)(), expected)


def test_ranks_write_only_their_changes_and_any_number_of_ranks_reads_them(tmp_path):
    path, _ = on_ranks(2, save_steps, tmp_path / "run")
    path = shutil.move(path, tmp_path / "moved")
    shutil.rmtree(tmp_path / "run")
    total = sum(each.nbytes for each in whole(0).values())
    shards = sorted(shards_of(path), key=os.path.getsize)
    assert len(shards) == 4
    assert sum(map(os.path.getsize, shards[:2])) < 0.02 * total
    assert sum(map(os.path.getsize, shards[2:])) < 0.7 * total

    on_ranks(3, restore, path)
    for step, directory in [(2, path), (0, tmp_path / "plain")]:
        loaded = portackpt.load(directory, mmap=True)
        assert all(torch.equal(loaded[key], each) for key, each in whole(step).items())
    with portackpt.open(path) as opened:
        index = slice(290, 310), slice(240, 260)
        assert torch.equal(opened.tensor("columns", index), whole(2)["columns"][index])

    with portackpt.open(path) as opened:
        stored = float(re.search(r"stored in (\S+) MB", repr(opened))[1])
    assert stored == pytest.approx(sum(map(os.path.getsize, shards)) / 1e6, abs=0.1)

    cut = shutil.copytree(path, tmp_path / "other run" / "step-000000002.h5")
    assert portackpt.CheckpointManager(cut.parent).steps() == [2]
    os.truncate(cut / shards[0].name, shards[0].stat().st_size - 1)
    assert portackpt.CheckpointManager(cut.parent).steps() == []
    with pytest.raises(CorruptError, match=f"the end of the shard {shards[0].name} is missing"):
        portackpt.load(cut)

    data = bytearray(shards[-1].read_bytes())
    data[1000] ^= 1
    shards[-1].write_bytes(data)
    with pytest.raises(CorruptError, match=f"in the shard {shards[-1].name} fails its checksum"):
        portackpt.verify(path)
