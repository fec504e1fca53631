from pathlib import Path

import pytest
import torch
from support.trees import assert_same
from torch.utils.data import DataLoader

import portackpt


def test_a_plain_loader_is_saved_with_a_warning_that_points_to_the_recipe(file):
    loader = DataLoader(torch.arange(6), batch_size=2)
    with pytest.warns(portackpt.PortackptWarning, match="data/train is a DataLoader") as caught:
        portackpt.save({"data": {"train": loader}}, file)
    [warning] = caught
    page = Path(__file__).parents[2] / str(warning.message).split()[-1]
    assert "StatefulDataLoader" in page.read_text()
    with portackpt.open(file) as checkpoint:
        assert_same(checkpoint["data/train/dataset"], loader.dataset)
