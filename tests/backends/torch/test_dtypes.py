import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from support.trees import assert_same, bits, round_trip

import portackpt

EVERY_DTYPE = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
DENSE = {name: each for name, each in EVERY_DTYPE.items() if not name.startswith("torch.q")}

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def noise(dtype, *shape):
    limit = 2 if dtype is torch.bool else 256
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(limit, (size,), dtype=torch.uint8).view(dtype).view(shape)


@pytest.mark.parametrize("options", [{}, {"mmap": True}], ids=str)
def test_every_dtype_keeps_its_bits_in_any_shape(file, options):
    tree = {
        name: [
            noise(dtype, 3, 50),
            noise(dtype, 3, 50),
            noise(dtype),
            noise(dtype, 4, 5).t(),
            noise(dtype, 9)[::2],
            torch.empty(0, 3, dtype=dtype),
        ]
        for name, dtype in DENSE.items()
    }
    portackpt.save(tree, file)
    assert_same(portackpt.load(file, **options), tree)


def test_every_dtype_can_be_sliced(file):
    tree = {name: noise(dtype, 4, 5) for name, dtype in DENSE.items()}
    portackpt.save(tree, file)
    with portackpt.open(file) as checkpoint:
        for name, tensor in tree.items():
            part = checkpoint.tensor(name, (slice(1, 3), 2))
            assert (part.dtype, bits(part)) == (tensor.dtype, bits(tensor[1:3, 2]))


def test_every_dtype_goes_to_an_accelerator_and_back(accelerator, file):
    tree = {name: [noise(dtype, 3, 5), noise(dtype, 3, 5).t()] for name, dtype in DENSE.items()}
    portackpt.save(tree, file)
    portackpt.save(portackpt.load(file, accelerator), file)
    assert_same(portackpt.load(file, "cpu"), tree)


def test_every_bfloat16_keeps_its_bits():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    assert torch.equal(round_trip(every.view(torch.bfloat16)).view(torch.int16), every)


def test_scalar_and_empty_tensors_keep_their_shape(file):
    shapes = [(), (1,), (1, 1), (0,), (0, 3), (2, 0, 5)]
    portackpt.save([torch.ones(shape) for shape in shapes], file)
    assert [tensor.shape for tensor in portackpt.load(file)] == shapes
    with h5py.File(file) as theirs:
        assert [theirs[str(index)].shape for index in range(len(shapes))] == shapes


def test_h5py_reads_the_numbers_that_torch_holds(file):
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
    values = torch.tensor([[0.0, 1.5, 96.0], [2.0, 0.25, 3.0]])
    tree = {name: values.to(getattr(torch, name)).t() for name in names.split()}
    tree |= {"complex64": values * (1 - 2j), "complex128": values.double() * 1j}
    short = {name: (-values).to(getattr(torch, name)) for name in ("bfloat16", "float8_e5m2")}
    portackpt.save({**tree, **short, "e4m3": values.to(torch.float8_e4m3fn)}, file)
    with h5py.File(file) as theirs:
        for name, tensor in tree.items():
            np.testing.assert_array_equal(theirs[name][()], tensor.numpy(), strict=True)
        for name, tensor in short.items():
            np.testing.assert_array_equal(theirs[name].astype("f4")[()], tensor.float().numpy())
        np.testing.assert_array_equal(theirs["e4m3"][()].view(ml_dtypes.float8_e4m3fn), values)


def test_every_tensor_records_its_device_and_starts_on_a_cache_line(file):
    portackpt.save([torch.ones(size, dtype=torch.uint8) for size in (1, 3, 65, 70_000, 2)], file)
    with h5py.File(file) as theirs:
        datasets = [theirs[str(index)] for index in range(5)]
        assert {each.id.get_offset() % 64 for each in datasets} == {0}
        assert {np.str_(each.attrs["device"].decode()) for each in datasets} == {"cpu"}


def test_a_tensor_of_more_dimensions_than_hdf5_has_comes_back():
    tensor = torch.arange(6.0).view(2, *[1] * 38, 3)
    assert_same(round_trip(tensor), tensor)


@pytest.mark.parametrize("verify", [True, False])
def test_float32_is_rounded_to_bfloat16_as_torch_does(file, verify):
    """Every upper half, with the lower halves around a tie; and every length of a remainder."""
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (upper | lower).flatten().view(torch.float32)
    values = values[values.isfinite() == values.bfloat16().isfinite()]  # the others are refused
    saved = [values, *(part.clone() for size in range(1, 18) for part in values[::997].split(size))]
    portackpt.save(saved, file)
    loaded = portackpt.load(file, dtype=torch.bfloat16, verify=verify)
    actual, expected = torch.cat(loaded), torch.cat(saved).bfloat16()
    assert torch.equal(actual.isnan(), expected.isnan())  # torch's own NaN depends on the processor
    assert_same(actual[~actual.isnan()], expected[~expected.isnan()])
