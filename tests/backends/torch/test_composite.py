import pytest
import torch
from support.trees import assert_same, round_trip
from torch import nn

import portackpt

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|quantize|nested).*:UserWarning")


def sparse_tensors():
    dense = torch.rand(4, 6) * (torch.rand(4, 6) > 0.5)
    return [
        dense.to_sparse(),
        dense.to_sparse(1),
        torch.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3], (10**12,)),
        torch.zeros(3, 3).to_sparse(),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
        dense.to_sparse_bsc((2, 3)),
        torch.stack([dense, dense]).to_sparse_csr(),
        nn.Parameter(dense.to_sparse()),
        dense.to_sparse().requires_grad_(),
    ]


def quantized_tensors():
    values = torch.randn(2, 3, 4, 5)
    scales, zero_points = torch.rand(3) + 0.1, torch.tensor([0, 1, 2])
    dtypes = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4
    return [
        *(torch.quantize_per_tensor(values, 0.1, 1, dtype) for dtype in dtypes),
        torch.quantize_per_tensor(values, 0.1, 1, torch.qint8)[1, :, 1:3],
        torch.quantize_per_tensor(torch.ones(0), 0.1, 1, torch.qint8),
        torch.quantize_per_tensor(torch.tensor(1.0), 0.1, 1, torch.qint8),
        torch.quantize_per_channel(values, scales.double(), zero_points, 1, torch.qint8),
        torch.quantize_per_channel(values, scales, zero_points.float(), 1, torch.quint8),
    ]


@pytest.mark.parametrize("options", [{}, {"mmap": True}], ids=str)
@pytest.mark.parametrize("make", [sparse_tensors, quantized_tensors])
def test_sparse_and_quantized_tensors_come_back_exactly(file, make, options):
    tree = make()
    portackpt.save([*tree, tree[0]], file)
    assert_same(portackpt.load(file, **options), [*tree, tree[0]])


def test_a_quantized_tensor_stays_channels_last():
    values = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensor = torch.quantize_per_tensor(values, 0.1, 1, torch.quint8)
    assert round_trip(tensor).stride() == tensor.stride()


def test_a_quantized_tensor_cannot_go_to_the_meta_device():
    tree = {"q": quantized_tensors()[0]}
    with pytest.raises(portackpt.DeviceError, match="q is quantized, which the meta device cannot"):
        round_trip(tree, device="meta")
    assert_same(round_trip(tree, device={"": "meta", "q": "cpu"}), tree)


def test_dtype_converts_sparse_values_and_leaves_quantized_tensors_alone():
    sparse, quantized = sparse_tensors()[0], quantized_tensors()
    loaded = round_trip([sparse, quantized], dtype=torch.float16)
    assert_same(loaded, [sparse.half(), quantized])


def test_a_sparse_tensor_beside_its_own_values_changes_neither():
    sparse = sparse_tensors()[0]
    tree = [sparse.values().requires_grad_(), sparse, sparse.indices()]
    assert_same(round_trip(tree), tree)


def test_a_sparse_tensor_goes_to_cuda_and_back(cuda):
    tree = sparse_tensors()
    there = round_trip(tree, device=cuda)
    assert {str(tensor.device) for tensor in there} == {cuda}
    assert_same(round_trip(there, device="cpu"), tree)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused_with_the_remedy(file, layout):
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)
    with pytest.raises(portackpt.UnsupportedError, match=r"batch is a nested tensor; call unbind"):
        portackpt.save({"batch": nested}, file)
