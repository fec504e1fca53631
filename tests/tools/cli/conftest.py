from typing import NamedTuple

import pytest

from portackpt.__main__ import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The lines of stdout, without the padding between columns."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `portackpt ...` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as end:
            status = end.code
        return Outcome(status, *capsys.readouterr())

    return run
