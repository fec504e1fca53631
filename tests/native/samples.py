"""Checkpoints for the other languages to work on."""

import collections
import datetime
import importlib.util

import numpy as np
import torch
from native.builds import ROOT
from torch import nn

import portackpt

_spec = importlib.util.spec_from_file_location("train", ROOT / "examples/cpp/train.py")
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)


def tree_of_everything():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    base = torch.randn(1_500_000)
    loop = [1]
    loop.append(loop)
    return {
        "model": model,
        "optimizer": optimizer,
        "views": [base, base.detach(), base[5:11].view(2, 3).T],
        "dtypes": [
            torch.randn(2, 3).to(dtype)
            for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64)
        ],
        "sparse": torch.eye(3).to_sparse(),
        "numpy": [np.asfortranarray(np.eye(2, 3)), np.float64(1), np.array(["a", "bc"])],
        "keys": {"a/b": 1, "": 2, "ключ": 3, 4: 4, None: 5, (1, 2): 6},
        "values": [None, ..., True, -(2**70), -0.0, 1j, "a\0", "x" * 5000, b"", {1, 2}, ()],
        "packed": [list(range(1000)), ["a", "", "bc"] * 6],
        "others": [collections.OrderedDict(b=1, a=2), datetime.date(2020, 1, 2), torch.float16],
        "loop": loop,
    }


def in_each_layout(folder):
    """A tree, and where it is: plain, with a base, as shards, compressed, and as a delta."""
    # Not above, since the earlier releases import this file too and lack what these need.
    import h5py
    from support.bases import in_base
    from support.sharding import grid, save_cut

    tree = {"model": dict(nn.Linear(40, 50).state_dict()), "step": 7}
    weight = tree["model"]["weight"]
    weight.copy_(weight.bfloat16())  # or so small a tensor would not be worth compressing
    plain, incremental, sharded = (folder / name for name in ("plain.h5", "later.h5", "sharded"))
    portackpt.save(tree, plain)
    portackpt.save(tree, incremental, base=plain)
    assert list(in_base(incremental)) == ["model/weight"]
    save_cut(tree, sharded, {"model.weight": grid([0, 20, 50], [0, 7, 30, 40])}, count=4)
    compressed, earlier, delta = (folder / f"{name}.h5" for name in ("small", "earlier", "delta"))
    portackpt.save(tree, compressed, compress=True)
    old = weight[:45].index_fill(1, torch.tensor([9]), 0)
    portackpt.save({"model": {"weight": old}}, earlier, compress=True)
    portackpt.save(tree, delta, base=earlier, compress=True)
    assert compressed_in(compressed) == compressed_in(earlier) == ["model/weight"]
    with h5py.File(delta) as file:
        assert file["model/weight"].attrs["type"] == b"delta"
    return tree, [plain, incremental, sharded, compressed, delta]


def compressed_in(file):
    """The paths of the datasets that h5py finds to be compressed."""
    import h5py

    with h5py.File(file) as opened:
        opened.visit((paths := []).append)
        return [path for path in paths if getattr(opened[path], "compression", None) == "gzip"]


def damage(file, tensor):
    """Flip a bit of this tensor's bytes in the file."""
    data = bytearray(file.read_bytes())
    data[data.index(tensor.detach().numpy().tobytes())] ^= 1
    file.write_bytes(data)
