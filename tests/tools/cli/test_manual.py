import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize("page", ["tutorial/first-run.md", "recipes/finding-a-nan.md"])
def test_the_commands_print_what_the_manual_shows(command, page):
    text = (DOCS / page).read_text()
    before = text.rpartition("```console")[0]
    exec("\n".join(re.findall(r"```python\n(.*?)```", before, re.DOTALL)), {})
    sessions = re.findall(r"^\$ portackpt (.*?)\n(.*?)^(?=\$ |```)", text, re.DOTALL | re.MULTILINE)
    assert len(sessions) == 2
    for arguments, output in sessions:
        outcome = command(*shlex.split(arguments))
        assert outcome.out + outcome.err == output
