import dataclasses
import gc
import io
import os
import resource
import threading

import h5py
import pytest
import torch
from support.processes import in_fresh_process, run_python
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import UnsupportedError

OLD, NEW = {"step": 1}, {"step": 2, "weight": torch.ones(100_000)}


def assert_only_the_old_file(file):
    assert os.listdir(file.parent) == [file.name]
    assert portackpt.load(file) == OLD


def test_an_interrupted_save_leaves_the_old_file_whole(file):
    def interrupt(done, total):
        raise KeyboardInterrupt

    portackpt.save(OLD, file)
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(NEW, file, progress=interrupt)
    assert_only_the_old_file(file)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (threading.Lock, "a lock"),
        (lambda: io.TextIOWrapper(io.BytesIO()), "a TextIOWrapper"),
        (lambda: (x for x in ()), "a generator"),
        (lambda: lambda: 0, "a lambda"),
        (lambda: os, "a module"),
    ],
)
def test_what_cannot_be_stored_fails_by_path_before_anything_is_written(file, make, what):
    tree = {**NEW, "log": {"sink": make()}}
    portackpt.save(OLD, file)
    stream = io.BytesIO()
    for destination in (file, stream):
        with pytest.raises(UnsupportedError, match=rf"log/sink is {what}.*exclude=\['log/sink'\]"):
            portackpt.save(tree, destination)
    assert stream.getvalue() == b""
    assert_only_the_old_file(file)
    portackpt.save(tree, file, exclude=["log/sink"])
    assert_same(portackpt.load(file), {**NEW, "log": {}})


def test_a_tensor_without_data_is_an_error_that_names_it(file):
    with pytest.raises(UnsupportedError, match=r"run\.h5: model/weight has no data \(it is a meta"):
        portackpt.save({"model": nn.Linear(2, 2, device="meta")}, file)
    offloaded = nn.Linear(2, 2)
    offloaded.bias.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match=r"model/bias has no data \(its storage .* freed"):
        portackpt.save({"model": offloaded}, file)
    with pytest.raises(UnsupportedError, match=r"tangent has no data \(.* never allocated"):
        portackpt.save({"tangent": torch._efficientzerotensor(3)}, file)
    assert not file.exists()


def test_the_root_is_not_told_to_exclude_itself(file):
    for root in (threading.Lock(), torch.ones(2, device="meta")):
        with pytest.raises(UnsupportedError, match="the root") as raised:
            portackpt.save(root, file)
        assert "exclude=" not in str(raised.value)


def test_a_missing_folder_is_the_systems_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/run\.h5"):
        portackpt.save(OLD, tmp_path / "absent" / "run.h5")


def test_a_symlink_is_followed_even_before_its_target_exists(tmp_path, file):
    (tmp_path / "links").mkdir()
    link = tmp_path / "links" / "latest.h5"
    link.symlink_to("../run.h5")
    for tree in (OLD, NEW):
        portackpt.save(tree, link)
        assert link.is_symlink()
        assert_same(portackpt.load(file), tree)


def test_fsync_does_not_change_the_bytes(file):
    tree = [torch.rand(3), torch.rand(1_500_001), torch.rand(3)]
    portackpt.save(tree, file)
    durable = file.read_bytes()
    portackpt.save(tree, file, fsync=False)
    assert file.read_bytes() == durable


def test_the_root_names_the_versions_that_wrote_it(file):
    portackpt.save(OLD, file)
    with h5py.File(file) as theirs:
        assert theirs.attrs["torch_version"].decode() == torch.__version__
        assert theirs.attrs["portackpt_version"].decode() == portackpt.__version__


def growth_of_memory_while_saving(file):
    tree = [torch.ones(16 << 20), torch.ones(4096, 4096).t()]
    portackpt.save(torch.ones(3, 3).t(), file)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    portackpt.save(tree, file, fsync=False)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10


def test_saving_needs_no_second_copy_of_a_tensor(file):
    assert in_fresh_process(growth_of_memory_while_saving, file) < 40 << 20  # each is 64 MiB


def test_saving_changes_nothing_in_the_tree(file):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.LSTM(2, 2), nn.BatchNorm1d(2))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    expected, tree = make(), make()
    stream = torch.get_rng_state()
    portackpt.save(tree, file)
    assert_same(tree, expected)
    assert torch.equal(torch.get_rng_state(), stream)


@dataclasses.dataclass(frozen=True)
class Tag:
    name: str


def test_the_order_in_which_a_set_was_filled_does_not_show():
    files = io.BytesIO(), io.BytesIO()
    tags = [Tag(str(number)) for number in range(100)]
    portackpt.save(set(tags), files[0])
    portackpt.save({*tags[::-1]}, files[1])
    assert files[0].getvalue() == files[1].getvalue()


SAVE_A_RUN = """
import sys, torch, portackpt
torch.manual_seed(0)
for _ in range(int(sys.argv[2])):  # other addresses and other hook ids
    torch.nn.Linear(9, 9).register_forward_hook(print)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.LSTM(2, 2), torch.nn.LazyLinear(2))
for name in "abcdef":
    model.register_buffer(name, torch.rand(2), persistent=False)
one, other = torch.rand(9), torch.rand(9)
words = set("the same tree gives these bytes".split())
portackpt.save(
    {
        "model": model,
        "views": [one[1:], other[2:], other, one],
        "sets": [words, {*words, None, 1.5, (1, "a"), b"x", frozenset(words)}],
        frozenset(words): 1,
    },
    sys.argv[1],
)
"""


def test_the_same_tree_gives_the_same_bytes_whatever_the_hash_seed(tmp_path):
    for seed in ("1", "2"):
        run_python("-c", SAVE_A_RUN, tmp_path / seed, seed, env={"PYTHONHASHSEED": seed})
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
