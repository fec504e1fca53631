"""The other tests prove nothing unless what they share can fail."""

import io
import os
from pathlib import Path

import h5py
import pytest
import torch
from support import judge, outside, spool
from support.processes import in_fresh_process, run_python
from support.trees import assert_same

import portackpt


def spooled():
    return [path.read_bytes() for path in Path(os.environ[spool.VARIABLE]).glob("*.h5")]


def save_a_step(file):
    portackpt.save({"step": 1}, file)
    return os.getpid()


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize("tool", judge.TOOLS)
def test_the_judge_has_its_tools(tool):
    assert outside.need_program(tool)


def test_the_judge_is_given_what_was_written_to_a_file_object():
    file = io.BytesIO()
    portackpt.save({"w": torch.ones(3)}, file)
    assert spooled() == [file.getvalue()]


def test_the_judge_is_given_what_a_fresh_process_wrote(file):
    assert in_fresh_process(save_a_step, file) != os.getpid()
    assert spooled() == [file.read_bytes()]


def test_the_judge_is_installed_in_a_new_interpreter():
    code = "from portackpt import _core; print(_core.Writer.__module__)"
    assert run_python("-c", code).stdout.strip() == spool.__name__


def test_the_judge_objects_when_h5py_reads_other_values(file, monkeypatch):
    portackpt.save({"w": torch.rand(5)}, file)
    with monkeypatch.context() as patch:
        patch.setattr(h5py.Dataset, "shape", (1, 5))
        with pytest.raises(AssertionError, match="h5py reads the shape"):
            judge.judge(file)


def test_a_failure_in_a_fresh_process_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        in_fresh_process(divide_by_zero)


def test_the_accelerator_is_not_the_cpu(accelerator):
    assert str(torch.ones(2, device=accelerator).device) == accelerator


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_program_fails_in_ci_and_skips_elsewhere(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome.Exception, match="no-such-program"):
        outside.need_program("no-such-program")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, True),
        (0.0, -0.0),
        ([1], (1,)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([[], []], [[]] * 2),
        (torch.zeros(2), -torch.zeros(2)),
        (torch.zeros(2, 2), torch.zeros(2, 2).t()),
        (torch.zeros(2), torch.nn.Parameter(torch.zeros(2), requires_grad=False)),
        (torch.nn.Dropout(0.1), torch.nn.Dropout(0.2)),
    ],
)
def test_the_comparison_tells_near_twins_apart(one, other):
    assert_same(one, one)
    with pytest.raises(AssertionError):
        assert_same(one, other)
