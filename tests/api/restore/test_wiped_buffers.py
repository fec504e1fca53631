"""`to_empty` leaves garbage in non-persistent buffers, which `restore` otherwise leaves alone."""

import pytest
import torch
from torch import nn

import portackpt


class Rotary(nn.Linear):
    def __init__(self, base=100.0, length=8):
        super().__init__(2, 2)
        self.base = base
        self.register_buffer("table", base ** -torch.linspace(0, 1, length), persistent=False)


@pytest.mark.parametrize("length", [8, 100_000])
@pytest.mark.parametrize("garbage", [0.0, torch.nan])
def test_a_wiped_table_is_a_mismatch_whose_remedies_work(file, length, garbage):
    portackpt.save(saved := Rotary(length=length), file)
    with torch.device("meta"):
        wiped, on_meta = Rotary(length=length), Rotary(length=length)
    wiped.to_empty(device="cpu").table.fill_(garbage)
    with pytest.raises(portackpt.MismatchError, match=r"if to_empty\(\) has erased its values"):
        portackpt.restore(wiped, file)
    portackpt.restore(wiped, file, attributes=True)
    portackpt.restore(on_meta, file)
    assert torch.equal(wiped.table, saved.table)
    assert torch.equal(on_meta.table, saved.table)


@pytest.mark.parametrize("change", [lambda: Rotary(7.0), lambda: Rotary().bfloat16()])
def test_a_table_of_another_setting_or_dtype_stays(file, change):
    portackpt.save(Rotary(), file)
    portackpt.restore(target := change(), file)
    assert torch.equal(target.table, change().table)
