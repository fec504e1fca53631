import os
import re
from pathlib import Path

import pytest
from support.processes import in_fresh_process

DOCS = Path(__file__).parents[1] / "docs"


def run_in(folder, code):
    os.chdir(folder)
    exec(code, {"__name__": "example"})
    return os.listdir()


@pytest.mark.parametrize(
    "page", ["../README.md", "saving-and-loading.md", "rebuilding.md", "resuming.md"]
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert "run.h5" in in_fresh_process(run_in, tmp_path, "\n".join(examples))
