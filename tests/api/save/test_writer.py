import io
import os
import resource
import sys

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.training import Net, assert_same_training, fresh, trained, weights
from support.trees import assert_same

import portackpt


@pytest.mark.parametrize("to_path", [True, False])
def test_what_is_added_loads_as_nested_dicts(file, to_path):
    tagged = torch.nn.Parameter(torch.ones(2))
    tagged.tag = "kept"
    expected = {
        "z": {"w": torch.randn(700, 900), "turned": torch.randn(5, 3).t(), "tagged": tagged},
        "a": {"array": np.arange(2000), "sparse": torch.eye(2).to_sparse(), "empty": torch.ones(0)},
        "step": 3,
    }
    stream = io.BytesIO()
    with portackpt.Writer(file if to_path else stream, metadata={"run": 1}) as writer:
        for z, a in zip(expected["z"], expected["a"], strict=True):
            writer.add(f"z/{z}", expected["z"][z])
            writer.add(f"a/{a}", expected["a"][a])
        writer.add("step", 3)
        assert not file.exists()
    if not to_path:
        file.write_bytes(stream.getvalue())
    assert_same(portackpt.load(file), expected)
    with portackpt.open(file) as checkpoint:
        assert checkpoint.metadata == {"run": 1}


def test_a_tensor_may_change_once_it_is_added(file):
    x = torch.zeros(3)
    with portackpt.Writer(file) as writer:
        for name in "ab":
            writer.add(name, [x.add_(1), x[1:]])
    loaded = portackpt.load(file)
    assert [[t.tolist() for t in loaded[name]] for name in "ab"] == [
        [[1, 1, 1], [1, 1]],
        [[2, 2, 2], [2, 2]],
    ]


def test_the_result_restores_into_a_model(file):
    saved, model = Net(), Net(seed=9)
    with portackpt.Writer(file) as writer:
        for name, value in saved.state_dict().items():
            writer.add(name, value)
    portackpt.restore(model, file)
    assert_same(weights(model), weights(saved))


def test_an_exception_leaves_the_old_file_and_nothing_else(file):
    portackpt.save("old", file)

    def fail():
        with portackpt.Writer(file) as writer:
            writer.add("x", torch.ones(500_000))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert portackpt.load(file) == "old"
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("path", ["a/b", "a", "a/b/c"])
def test_a_path_that_is_taken_is_refused_and_the_writer_goes_on(file, path):
    writer = portackpt.Writer(file)
    writer.add("a/b", 1)
    with pytest.raises(
        portackpt.MismatchError, match=f"run.h5: cannot add {path}: .* written already"
    ):
        writer.add(path, 2)
    with pytest.raises(portackpt.UnsupportedError, match="c has no data"):
        writer.add("c", torch.ones(1, device="meta"))
    writer.commit()
    assert portackpt.load(file) == {"a": {"b": 1}}
    with pytest.raises(ValueError, match="closed"):
        writer.add("c", 1)


def test_a_destination_that_cannot_seek_is_refused_at_once(tmp_path):
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb") as pipe, open(tmp_path / "log", "ab") as log:
        for destination in (pipe, log, "memory://run.h5"):
            with pytest.raises(portackpt.UnsupportedError, match="go back to the start"):
                portackpt.Writer(destination)


PIECE, PIECES, ALLOWED = 8 << 20, 48, 192 << 20


def write_under_a_memory_limit(file):
    torch.set_num_threads(1)
    with portackpt.Writer(file, fsync=False) as writer:
        with open("/proc/self/status") as status:
            used = next(int(line.split()[1]) for line in status if line.startswith("VmData")) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + ALLOWED,) * 2)
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(PIECES * PIECE, dtype=torch.uint8)
        for number in range(PIECES):
            writer.add(f"part/{number}", torch.full((PIECE,), number, dtype=torch.uint8))


@pytest.mark.unjudged
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_a_file_can_be_larger_than_the_memory_that_is_allowed(file):
    in_fresh_process(write_under_a_memory_limit, file)
    portackpt.verify(file)
    with portackpt.open(file) as checkpoint:
        assert [checkpoint.tensor(path, -1).item() for path in checkpoint] == list(range(PIECES))
    file.unlink()


def test_a_path_has_to_be_a_string(file):
    with portackpt.Writer(file) as writer, pytest.raises(TypeError, match="takes a path"):
        writer.add(torch.ones(1), "x")


def test_a_run_that_is_copied_path_by_path_is_refused_in_favour_of_convert(file, tmp_path):
    portackpt.save(run := trained(), file)
    copy, target = tmp_path / "copy.h5", fresh()
    with portackpt.open(file) as source, portackpt.Writer(copy) as writer:
        for path in source:
            writer.add(path, source[path])
    with pytest.raises(portackpt.MismatchError, match=r"optimizer/param_gr.*`portackpt convert`"):
        portackpt.restore(target, copy)
    portackpt.restore({"model": target["model"]}, copy)
    assert_same(weights(target["model"]), weights(run["model"]))
    portackpt.convert(file, copy)
    portackpt.restore(target, copy)
    assert_same_training(target, run)
