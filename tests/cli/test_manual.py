import re
import shlex
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()


def test_the_commands_print_what_the_manual_shows(command):
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], {})
    sessions = re.findall(r"```console\n\$ portackpt (.*?)\n(.*?)```", PAGE, re.DOTALL)
    assert len(sessions) == 4
    for arguments, output in sessions:
        assert command(*shlex.split(arguments)).out == output
