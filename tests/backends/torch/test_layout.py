import h5py
import pytest
import torch
from support.trees import assert_same, round_trip
from torch import nn

import portackpt


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def test_strides_and_memory_format_come_back():
    tree = [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(2, 3, 1, 1).to(memory_format=torch.channels_last),
        torch.rand(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d),
        torch.rand(3, 4).t(),
        torch.rand(6, 6)[1::2, :4],
        torch.rand(3, 1).expand(2, 3, 4),
        torch.rand(10).unfold(0, 4, 1),
        torch.rand(4, 4).diagonal(),
    ]
    assert_same(round_trip(tree), tree)


def test_a_tensor_larger_than_the_staging_buffer_is_reordered_piece_by_piece():
    tensor = torch.rand(2100, 2100).t()
    assert_same(round_trip(tensor), tensor)


def test_conjugate_and_negative_views_are_stored_as_their_values():
    base = torch.randn(4, dtype=torch.complex64)
    tree = [base, base.conj(), base.conj().imag]
    assert_same(round_trip(tree), tree)


def test_ten_elements_of_a_large_storage_make_a_small_file(file):
    part = torch.empty(25_000_000)[1000:1010].copy_(torch.arange(10))
    portackpt.save(part, file)
    assert file.stat().st_size < 4096
    assert_same(portackpt.load(file), part)


def test_a_thin_slice_does_not_bring_back_the_memory_between_its_elements():
    column = torch.rand(1000, 1000)[:, 3]
    loaded = round_trip(column)
    assert torch.equal(loaded, column)
    assert loaded.untyped_storage().nbytes() == column.nbytes


def test_overlapping_views_share_memory_again():
    base = torch.arange(24.0)
    tree = [base[4:12], base.view(4, 6).t(), base[::5], base.view(torch.int16)[3:9], base]
    loaded = round_trip(tree)
    assert_same(loaded, tree)
    for each in (tree, loaded):
        each[-1].neg_()
    assert_same(loaded, tree)


def test_views_that_overlap_in_part_share_just_that_part():
    base = torch.zeros(100)
    left, right = round_trip([base[10:20], base[15:25]])
    left.fill_(1)
    assert right.tolist() == [1] * 5 + [0] * 5


def test_tensors_that_shared_nothing_share_no_storage():
    loaded = round_trip([torch.ones(size) for size in (1, 2, 5, 5, 5, 1000)])
    assert len(set(map(storage, loaded))) == len(loaded)
    assert [each.untyped_storage().nbytes() for each in loaded] == [each.nbytes for each in loaded]


def test_a_tied_state_dict_is_stored_once_and_comes_back_distinct_but_sharing(file):
    model = nn.Sequential(nn.Embedding(100, 100), nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight
    portackpt.save(model.state_dict(), file)
    one, other = portackpt.load(file).values()
    assert one is not other
    assert storage(one) == storage(other)
    with h5py.File(file) as theirs:
        assert theirs["0.weight"] == theirs["1.weight"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_parameter_and_its_data_share_memory_but_not_flags(order):
    parameter = nn.Parameter(torch.rand(5))
    tree = [parameter, parameter.data, parameter.detach().requires_grad_()][::order]
    loaded = round_trip(tree)
    assert_same(loaded, tree)
    assert len(set(map(storage, loaded))) == 1


def test_views_keep_their_strides_and_overlap_on_an_accelerator(accelerator, file):
    base = torch.arange(12.0)
    portackpt.save([base, base.view(3, 4).t()], file)
    portackpt.save(portackpt.load(file, accelerator), file)
    whole, turned = portackpt.load(file)
    whole.neg_()
    assert (str(turned.device), turned.stride()) == (accelerator, (1, 4))
    assert torch.equal(turned.cpu(), -base.view(3, 4).t())


def test_only_a_tensor_of_at_most_one_element_can_grow_in_place():
    empty, single, larger = round_trip([torch.ones(0), torch.ones(1), torch.ones(8)])
    assert (empty.resize_(9).shape, single.resize_(9).shape) == ((9,), (9,))
    assert not larger.untyped_storage().resizable()
