"""No conversion wraps an integer or makes a finite value infinite."""

import contextlib

import numpy as np
import pytest
import torch
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError

pytestmark = pytest.mark.unjudged


def ending_in(value, dtype):
    """Longer than a piece that is scanned, where thresholds are at their least."""
    values = torch.ones(5000, dtype=dtype)
    values[-1] = value
    return values


def as_buffer(tensor):
    module = nn.Module()
    module.register_buffer("x", tensor)
    return module


def behind_a_hook(tensor):
    (module := as_buffer(tensor)).register_load_state_dict_pre_hook(lambda *_: None)
    return module


def as_attribute(tensor):
    module = nn.Module()
    module.x = tensor
    return module


class Holder:
    def __init__(self, tensor):
        self.module = as_buffer(tensor)

    def state_dict(self):
        return {"module": self.module.state_dict()}

    def load_state_dict(self, state):
        self.module.load_state_dict(state["module"])


@pytest.mark.parametrize(
    ("value", "saved", "own"),
    [
        (2**40, torch.int64, torch.int32),
        (-1, torch.int8, torch.uint8),
        (70_000, torch.int32, torch.float16),
        (1e6, torch.float32, torch.float16),
        (-65520.0, torch.float32, torch.float16),
        (65519.9999999, torch.float64, torch.float16),  # torch rounds it to float32 first
        (-1e6, torch.bfloat16, torch.float16),
        (torch.finfo().min, torch.float32, torch.bfloat16),
        (1e300, torch.float64, torch.float32),
        (1e300j, torch.complex128, torch.complex64),
        (1000.0, torch.float32, torch.float8_e4m3fn),
    ],
)
def test_restore_names_the_path_before_anything_changes(file, value, saved, own):
    for hold in (lambda x: {"x": x}, as_buffer, behind_a_hook, as_attribute, Holder):
        portackpt.save({"first": torch.ones(1), "m": hold(ending_in(value, saved))}, file)
        target = {"first": torch.zeros(1), "m": hold(torch.zeros(5000, dtype=own))}
        with pytest.raises(MismatchError, match=r"m/(module/)?x is .* cannot hold; give the"):
            portackpt.restore(target, file)
        assert not target["first"].any()


def test_a_sparse_tensor_is_checked_too(file):
    portackpt.save([torch.tensor([0, 1e6]).to_sparse()], file)
    with pytest.raises(MismatchError, match=r"holds 1000000\.0"):
        portackpt.restore([torch.ones(2).half().to_sparse()], file)


@pytest.mark.parametrize(
    ("values", "own"),
    [
        ([2**31 - 1, -(2**31)], torch.int32),
        ([65519.0, -65519.0, 1e-30], torch.float16),
        ([float("inf"), -float("inf"), 1.0], torch.float16),
        ([3.39e38, -0.0], torch.bfloat16),
    ],
)
def test_what_fits_is_converted_as_torch_does(file, values, own):
    portackpt.save([saved := torch.tensor(values)], file)
    portackpt.restore(target := [torch.zeros(len(values), dtype=own)], file)
    assert_same(target, [saved.to(own)])


def test_an_infinity_or_a_nan_hides_no_value_that_is_too_large(file):
    portackpt.save([torch.tensor([float("nan"), float("inf"), -float("inf"), 1e6])], file)
    with pytest.raises(MismatchError, match=r"holds 1000000\.0"):
        portackpt.restore([torch.zeros(4).half()], file)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("size", "at"), [(3, 0), (5000, 0), (5000, 9), (5000, -1)])
def test_rounding_to_bfloat16_is_refused_from_the_first_value_that_overflows(
    file, size, at, verify
):
    values = torch.ones(size)
    for bits, fits in [(0x7F7F7FFF, True), (0x7F7F8000, False), (-0x00800001, False)]:
        values.view(torch.int32)[at] = bits
        assert values.bfloat16().isfinite().all() == fits
        portackpt.save(values, file)
        with contextlib.nullcontext() if fits else pytest.raises(MismatchError):
            assert_same(
                portackpt.load(file, dtype=torch.bfloat16, verify=verify), values.bfloat16()
            )


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_load_refuses_a_dtype_that_is_too_narrow(file, dtype, arrays):
    mask = ending_in(-float("inf"), torch.float32)
    portackpt.save({"mask": mask, "x": ending_in(torch.finfo().max, torch.float32)}, file)
    with pytest.raises(MismatchError, match=r"x is float32 .* load it without `dtype`"):
        portackpt.load(file, dtype=dtype, arrays=arrays)
    loaded = portackpt.load(file, dtype=dtype, arrays=arrays, select="mask")["mask"]
    assert list(map(float, loaded[-2:])) == [1, -np.inf]


def test_a_learning_rate_that_is_a_tensor_in_the_target_is_checked_too(file):
    def run(lr):
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr)}

    target = run(torch.tensor(1, dtype=torch.float16))
    for lr in 1e6, torch.tensor(1e6):
        portackpt.save(run(lr), file)
        with pytest.raises(MismatchError, match=r"param_groups/0/lr is float.*float16 cannot hold"):
            portackpt.restore(target, file)
        assert target["optimizer"].param_groups[0]["lr"] == 1
    portackpt.save(run(0.5), file)
    portackpt.restore(target, file)
    assert_same(target["optimizer"].param_groups[0]["lr"], torch.tensor(0.5, dtype=torch.float16))
