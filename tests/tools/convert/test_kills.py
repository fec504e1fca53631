"""What a killed conversion leaves is cleared by the next write to its folder."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support.processes import run_python

import portackpt
from portackpt._tools.convert.api import convert

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and named pipes"),
]

TREE = {"a": np.arange(5000.0), "b": np.ones(3)}
# Even from a URL, the only temporary file is the destination's own.
KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
import fsspec
from portackpt._file.streaming import PieceReader
from portackpt._tools.convert.api import convert

fsspec.filesystem("memory").pipe_file("in.npz", pathlib.Path("in.npz").read_bytes())
PieceReader.pieces = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
convert("memory://in.npz", sys.argv[1])
"""
NEXT_WRITES = {
    "convert": lambda: convert("in.npz", "next.safetensors"),
    "save": lambda: portackpt.save(TREE, "next.h5"),
}


@pytest.mark.parametrize("next_write", NEXT_WRITES)
@pytest.mark.parametrize("target", ["out.npz", "out.safetensors.index.json"])
def test_the_temporaries_of_a_killed_conversion_are_cleared(target, next_write):
    np.savez("in.npz", **TREE)
    Path("out.npz").write_bytes(b"old")
    assert run_python("-c", KILLED_WHILE_WRITING, target, check=False).returncode == -signal.SIGKILL
    assert Path("out.npz").read_bytes() == b"old"
    assert len(list(Path().glob(".portackpt*"))) == 1
    NEXT_WRITES[next_write]()
    assert sorted(path.stem for path in Path().iterdir()) == ["in", "next", "out"]


def test_a_named_pipe_is_written_and_not_replaced():
    portackpt.save(TREE, "run.h5")
    os.mkfifo("pipe.npz")
    with open(os.open("pipe.npz", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        convert("run.h5", "pipe.npz", subtree="b")  # small enough for the pipe's buffer
        Path("got.npz").write_bytes(pipe.read())
    assert np.load("got.npz")["value"].tolist() == [1, 1, 1]
