"""Sparse indices and quantization parameters, which torch's kernels take on trust."""

import pytest
import torch
from support import forging
from support.trees import assert_same, round_trip

import portackpt
from portackpt import FormatError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch|.*test_validation|portackpt")

LAYOUTS = ["csr", "csc", "bsr", "bsc"]


def sparse(layout):
    blocks = (2, 2) if layout[0] == "b" else None
    size = 8 if blocks else 4
    return torch.eye(size).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)


def assert_refused(file, tensor, parts=(), **attrs):
    root = forging.nodes_of({"a": tensor})
    root.at("a").children.update({name: forging.value(parts[name]) for name in parts})
    root.at("a").attrs.update(attrs)
    forging.write(root, file)
    with pytest.raises(FormatError, match=r"run\.h5: a breaks the format"):
        portackpt.load(file)


@pytest.mark.unjudged
@pytest.mark.parametrize("last", [-1, 4, 2**62, 2, 3.0])
def test_coo_indices_are_checked(last, file):
    assert_refused(file, sparse("coo"), {"indices": torch.tensor([[0, 1, 2, last]] * 2)})


@pytest.mark.unjudged
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compressed_indices_are_checked(layout, file):
    tensor = sparse(layout)
    starts, plain = ("crow", "col") if layout[2] == "r" else ("ccol", "row")
    for wrong in ([0, 1, 2, -1], [0, 1, 2, 4], [0, 1, 2]):
        assert_refused(file, tensor, {f"{plain}_indices": torch.tensor(wrong)})
    for wrong in ([1, 1, 2, 3, 4], [0, 1, 2, 3, 5], [0, 3, 2, 3, 4], [0, 4], 0):
        assert_refused(file, tensor, {f"{starts}_indices": torch.tensor(wrong)})
    wide = (tensor.shape[0], 2**40)[:: 1 if layout[2] == "r" else -1]
    far = {f"{starts}_indices": torch.tensor([0, 10**9, 10**9, 10**9, 4])}
    assert_refused(file, tensor, far, shape=wide)
    assert_refused(file, tensor, {"values": torch.ones(3, *tensor.values().shape[1:])})
    if layout[0] == "b":
        assert_refused(file, tensor, {"values": torch.ones(4, 0, 2)})


def test_columns_in_any_order_come_back_as_they_were():
    tensor = torch.sparse_csr_tensor([0, 2, 4], [2, 0, 1, 0], [1.0, 2, 3, 4], (2, 3))
    assert_same(round_trip(tensor), tensor)


def quantized(dtype=torch.qint8):
    return torch.quantize_per_tensor(torch.ones(2, 3), 0.5, 1, dtype)


@pytest.mark.unjudged
def test_quantization_parameters_are_checked(file):
    points = torch.zeros(2, dtype=torch.long)
    channels = torch.quantize_per_channel(torch.ones(2, 3), torch.ones(2), points, 0, torch.qint8)
    for axis in (-1, 1, 2):
        assert_refused(file, channels, axis=axis)
    assert_refused(file, channels, {"scale": torch.ones(1)})
    assert_refused(file, channels, {"zero_point": points + 128})
    assert_refused(file, quantized(), {"zero_point": torch.tensor(0.5)})
    assert_refused(file, quantized(), {"scale": torch.tensor(1j)})
    assert_refused(file, quantized(), {"values": torch.ones(3, 2, dtype=torch.int8)})
    assert_refused(file, quantized(), dtype="qint32")
    assert_refused(file, quantized(torch.quint4x2), shape=(5, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.sparse_coo_tensor([[4]], [1.0], (4,)),
        lambda: torch.sparse_csr_tensor([0, 2], [1, 1], [1.0, 2], (1, 3)),
        pytest.param(
            lambda: quantized(torch.quint4x2)[1],
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it makes no such view"),
        ),
    ],
)
def test_save_refuses_what_load_would(make, file):
    with pytest.raises(UnsupportedError, match=r"a is a (sparse tensor that is not|view of)"):
        portackpt.save({"a": make()}, file)
