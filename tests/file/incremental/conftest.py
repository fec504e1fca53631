import pytest
import torch

import portackpt


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base.h5"


@pytest.fixture
def tree(base, file):
    """Saved to `file`, with `frozen` in `base`. That has three blocks, the last of them short."""
    tree = {"frozen": torch.randn(300, 512), "adapter": torch.zeros(2000), "step": 1}
    portackpt.save(tree, base)
    tree["adapter"] += 1
    portackpt.save(tree, file, base=base)
    return tree
