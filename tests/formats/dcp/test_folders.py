"""Folders from torch's own FileSystemWriter, judged by its FileSystemReader."""

import argparse
import collections
import contextlib
import itertools
import os
import random
import resource
import shutil

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import sharding, training
from support.sharding import grid, save_stock
from support.trees import assert_same
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import portackpt
from portackpt.__main__ import main
from portackpt._file.share import Share
from portackpt._formats import open_file
from portackpt._formats.dcp import tiling

pytestmark = [pytest.mark.unjudged, pytest.mark.filterwarnings("ignore:torch.distributed is")]

DTYPES = [
    *(torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e4m3fn),
    *(torch.int64, torch.uint8, torch.uint16, torch.bool),
]
VALUES = [3, 0.5, "é", None, True, b"\0", (0.9, 0.99), [1, "a"], [], {1, 2}, 2**70, torch.float16]
needs_safetensors = pytest.mark.skipif(
    not hasattr(filesystem, "SerializationFormat"), reason="this torch writes only archives"
)


def as_torch_reads(folder):
    reader = dcp.FileSystemReader(folder)
    metadata = reader.read_metadata()
    flat = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        if isinstance(entry, dcp.TensorStorageMetadata)
        else None
        for key, entry in metadata.state_dict_metadata.items()
    }
    dcp.load(flat, storage_reader=reader)
    paths = metadata.planner_data
    return unflatten_state_dict({key: flat[key] for key in paths}, paths) if paths else flat


def any_tensor(draw):
    shape = [draw.choice([0, 1, 2, 3, 5, 8, 8, 40]) for _ in range(draw.randrange(4))]
    axes = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.3 else range(len(shape))
    return (torch.rand(shape) * 100 - 1).relu().to(draw.choice(DTYPES)).permute(*[list(axes)])


def any_cuts(draw, shape):
    """Uneven, and at times with a last chunk that is empty."""
    inner = [draw.sample(range(1, n), min(n - 1, draw.randrange(3))) for n in shape]
    edges = [[0, *sorted(cuts), n] for cuts, n in zip(inner, shape, strict=True)]
    edges[0] += [shape[0]] * draw.randrange(2)
    return grid(*edges)


def any_state(draw):
    tensors = {f"w{n}": any_tensor(draw) for n in range(4)}
    tensors["twin"] = tensors["w0"].flip(()) if tensors["w0"].dtype != DTYPES[4] else torch.ones(1)
    state = {
        "model": tensors,
        "a/b.c": {7: draw.choice(VALUES), "": any_tensor(draw)},
        "groups": [{"lr": draw.choice(VALUES)}, {}, [any_tensor(draw), draw.choice(VALUES)]],
        "pair": (any_tensor(draw), draw.choice(VALUES)),
    }
    sharded = (key for key, each in tensors.items() if each.dim() and each.numel())
    return state, {f"model.{key}": any_cuts(draw, tensors[key].shape) for key in sharded}


@pytest.mark.parametrize("seed", range(int(os.environ.get("PORTACKPT_DCP_SEEDS", 12))))
def test_a_varied_folder_gives_what_torch_reads_and_what_our_writer_stores(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    (state, cuts), ranks = any_state(draw), draw.randint(1, 5)
    options = {"thread_count": draw.randint(1, 3), "single_file_per_rank": draw.random() < 0.7}
    save_stock(state, "stock", cuts, ranks, **options)
    expected = as_torch_reads("stock")
    assert_same(portackpt.load("stock", mmap=seed % 2 == 1), expected, strides=False)
    portackpt.verify("stock")
    portackpt.convert("stock", "converted.h5")
    assert_same(portackpt.load("converted.h5"), expected, strides=False)
    sharding.save_cut(state, "ours", cuts, ranks)
    assert_same(portackpt.load("ours"), expected, strides=False)
    assert main(["diff", "stock", "ours"]) == 0


def box_of(file, node, start, size):
    """It is read in two ranges, which meet within an element."""
    part, out = file.part(node, Share(start, size)), torch.empty(size, dtype=torch.int32)
    cut, address = part.nbytes // 2 | 1, out.data_ptr()
    file.read_into([(part.id, 0, cut, address), (part.id, cut, part.nbytes - cut, address + cut)])
    return out


@pytest.mark.parametrize("buffer", [40, 1 << 20])
def test_any_box_is_read_from_any_chunks(monkeypatch, buffer):
    monkeypatch.setattr(tiling, "LARGEST_STAGED", buffer)
    draw, whole = random.Random(0), torch.arange(5 * 6 * 7, dtype=torch.int32).view(5, 6, 7)
    state = {"cut": whole, "whole": whole, "turned": whole.mT.contiguous().mT}
    boxes = grid([0, 2, 5], [0, 1, 6], [0, 3, 4, 7])
    with open_file(save_stock(state, "run", {"cut": boxes, "turned": boxes})) as file:
        for name, _ in itertools.product(state, range(25)):
            box = [slice(*sorted(draw.sample(range(n + 1), 2))) for n in whole.shape]
            start, expected = tuple(cut.start for cut in box), whole[tuple(box)]
            found = box_of(file, file.root.get(name), start, tuple(expected.shape))
            assert torch.equal(found, expected)


def test_a_slice_needs_only_the_files_of_the_chunks_that_it_touches():
    whole = torch.randn(6, 4)
    save_stock({"w": whole}, "run", {"w": grid([0, 2, 4, 6], [0, 4])}, 3)
    for name in ("run/__0_0.distcp", "run/__2_0.distcp"):
        size = os.path.getsize(name)
        with open(name, "wb") as file:
            file.write(bytes(size))
    with portackpt.open("run") as checkpoint:
        assert checkpoint.info("w").shape == (6, 4)
        assert torch.equal(checkpoint.tensor("w", slice(2, 4)), whole[2:4])
        with pytest.raises(portackpt.CorruptError, match=r"run: __2_0\.distcp"):
            checkpoint.tensor("w", slice(2, 5))


@needs_safetensors
@pytest.mark.parametrize("per_rank", [True, False])
def test_safetensors_serialization_gives_what_was_saved(per_rank):
    """torch's own reader cannot read it."""
    state = {"w": torch.randn(5, 3), "b": {"n": torch.arange(3), "x": torch.tensor(1.0)}, "n": 3}
    options = {"serialization_format": filesystem.SerializationFormat.SAFETENSORS}
    cuts = {"w": grid([0, 2, 5], [0, 3])}
    save_stock(state, "run", cuts, single_file_per_rank=per_rank, **options)
    assert_same(portackpt.load("run"), state)
    with pytest.raises(portackpt.FormatError, match="has no checksums"):
        portackpt.verify("run")
    # Of a tensor's chunks in one file, the writer keeps only the last.
    save_stock(state, "lost", cuts, 1, **options)
    with pytest.raises(portackpt.CorruptError, match=r"lacks the chunk of w at \[0, 0\]"):
        portackpt.load("lost")


def test_archives_without_checksums_load_but_do_not_verify():
    state = {"a": torch.randn(4), "b": torch.randn(4)}
    torch.serialization.set_crc32_options(False)
    try:
        save_stock(state, "run", {"b": grid([0, 2, 4])})
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(portackpt.load("run"), state)
    with pytest.raises(portackpt.FormatError, match="has no checksums"):
        portackpt.verify("run")


def test_a_state_dict_that_was_not_flattened_keeps_its_values_whole():
    tied = torch.randn(600)
    state = {"w": torch.ones(2), "model": {"a": tied, "b": tied, 1: {}}}
    dcp.save(state, checkpoint_id="run", planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    found = portackpt.load("run")
    assert_same(found, as_torch_reads("run"))
    assert found["model"]["a"] is found["model"]["b"]


def test_an_async_save_with_objects_and_a_quantized_tensor():
    state = {"args": argparse.Namespace(lr=1), "queue": collections.deque([torch.ones(2)])}
    state |= {"x": [1, 2], "y": [1, 2]}
    dcp.async_save(state, checkpoint_id="run").result()
    assert_same(portackpt.load("run"), as_torch_reads("run"))
    state = {"q": torch.quantize_per_tensor(torch.randn(4), 0.1, 2, torch.qint8)}
    assert_same(portackpt.load(save_stock(state, "quantized")), state)


def test_equal_tensors_and_lists_do_not_become_ties():
    state = {"a": torch.ones(2), "b": torch.ones(2), "x": [1], "y": [1]}
    found = portackpt.load(save_stock(state, "run"))
    found["a"].zero_(), found["x"].clear()
    assert_same([found["b"], found["y"]], [torch.ones(2), [1]])


def test_a_tensor_that_the_planner_converted_has_the_dtype_of_its_data():
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return tensor.half()

    dcp.save(state := {"w": torch.randn(3)}, checkpoint_id="run", planner=Halving())
    assert_same(portackpt.load("run"), {"w": state["w"].half()})


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("through", ["run", "run.h5"])
def test_a_model_and_a_fresh_optimizer_train_on_exactly(flat, through):
    old, new = training.trained(make=torch.optim.AdamW), training.fresh(make=torch.optim.AdamW)
    for tree in (old, new):
        tree["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(tree["optimizer"], [2, 4])
    old["scheduler"].step()
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer = get_state_dict(old["model"], old["optimizer"], options=options)
    state = {"model": model, "optimizer": optimizer, "scheduler": old["scheduler"].state_dict()}
    save_stock(state, "run", {"model.a.weight": grid([0, 4], [0, 1, 4])})
    portackpt.convert("run", "run.h5")
    portackpt.restore(new, through)
    for tree in (old, new):
        step = tree["scheduler"].step
        training.train(tree["model"], tree["optimizer"], after_step=lambda _, step=step: step())
    training.assert_same_training(new, old)


class App:
    """As in the tutorial of torch.distributed.checkpoint."""

    def __init__(self, tree):
        self.model, self.optimizer = tree.values()

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*vars(self).values()), strict=True))

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts)


def test_a_stateful_object_takes_its_optimizer_by_name_without_a_warning():
    old, new = training.trained(), training.fresh()
    dcp.save({"app": App(old)}, checkpoint_id="run")
    portackpt.restore({"app": App(new)}, "run")
    training.assert_same_training(new, old)


def test_a_folder_at_a_url_reads_and_converts_with_progress():
    state = {"w": torch.randn(6, 4), "b": torch.randn(3), "n": 1}
    save_stock(state, "run", {"w": grid([0, 3, 6], [0, 1, 4])}, 4)
    system, seen = fsspec.filesystem("memory"), []
    system.put("run", "memory://dcp-run", recursive=True)
    try:
        found = portackpt.load("memory://dcp-run", progress=lambda *counts: seen.append(counts))
        portackpt.convert("memory://dcp-run", "run.safetensors")
    finally:
        system.rm("memory://dcp-run", recursive=True)
    assert_same(found, state)
    assert seen[-1][0] == seen[-1][1]
    assert torch.equal(safetensors.torch.load_file("run.safetensors")["w"], state["w"])


def test_a_folder_may_have_more_files_than_can_be_open():
    state = {f"w{n}": torch.full([2], n) for n in range(150)}
    save_stock(state, "run", single_file_per_rank=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
        assert_same(portackpt.load("run"), state)


def test_a_conversion_names_the_other_files_and_spares_the_folders_own():
    save_stock({"w": torch.ones(2)}, "run")
    torch.save({"epoch": 1}, "run/meta.pt")
    [note] = portackpt.convert("run", "run.h5")
    assert note.startswith("left out")
    assert note.endswith("meta.pt")
    os.symlink("run/__0_0.distcp", "link.h5")
    with pytest.raises(portackpt.UnsupportedError, match="is a part of it"):
        portackpt.convert("run", "link.h5")


def test_our_checkpoint_counts_where_both_were_saved():
    sharding.save({"n": 2}, "run")
    shutil.copytree(save_stock({"n": 1}, "stock"), "run", dirs_exist_ok=True)
    assert portackpt.load("run") == {"n": 2}
