import contextlib
import io
import os
import sys
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from support import hostile
from support.fuzzing import campaign, checks
from support.processes import in_fresh_process

import portackpt

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory needs /proc"),
]


def read_every_way(path, trusted=()):
    """The result of each way, or its error."""
    for read in (
        lambda: portackpt.load(path, trusted=trusted),
        lambda: portackpt.load(path, rebuild=False, trusted=trusted),
        lambda: portackpt.restore({"x": None}, path, trusted=trusted),
        lambda: repr(portackpt.open(path)),
    ):
        try:
            yield read()
        except portackpt.Error as error:
            yield error


def open_programs(folder):
    os.chdir(folder)
    torch.save({"x": torch.ones(2)}, file := io.BytesIO())
    list(read_every_way(io.BytesIO(file.getvalue())))  # so that portackpt's imports are done
    watch, found = checks.Watch(), {}
    for name, body in hostile.PROGRAMS.items():
        Path("in.pt").write_bytes(hostile.torch_file(b"}" + hostile.opcodes("x") + body + b"s"))
        watch.is_on = True
        found[name] = list(read_every_way("in.pt"))[1]
        list(read_every_way("in.pt", [os.system, eval, getattr, __import__, os.abort]))
        watch.is_on = False
    return found, "this" in sys.modules


def test_what_a_pickle_names_is_neither_imported_nor_called(tmp_path):
    found, has_imported = in_fresh_process(open_programs, tmp_path)
    assert not has_imported
    assert os.listdir(tmp_path) == ["in.pt"]
    assert found["os.system"] == {"x": {"function": "os.system", "args": ("touch ran",)}}
    assert found["an import"] == {"x": "this.s"}


def load_bombs():
    files, found = {name: make() for name, make in hostile.BOMBS.items()}, {}
    warnings.simplefilter("error")
    for name, raw in files.items():
        campaign.limit_memory()
        with contextlib.suppress(portackpt.Error):
            found[name] = type(portackpt.load(io.BytesIO(raw)))
    return found


@pytest.mark.slow
def test_bombs_are_refused_in_200_mb():
    assert in_fresh_process(load_bombs) == {}


def test_the_shared_state_of_a_tensor_that_is_a_key_is_not_spelled_out():
    parts = hostile.tensor(0, (1,), (1,)), b"NN", hostile.DOUBLED
    key = hostile.call("torch._utils._rebuild_parameter_with_state", *parts)
    [found] = portackpt.load(io.BytesIO(hostile.torch_file(b"}" + key + b"Ns")))
    assert found.tolist() == [0]


def test_what_expands_too_far_to_be_loaded_can_be_converted():
    torch.save({"w": torch.ones(1, dtype=torch.uint8).expand(2**27 + 2**20)}, "in.pt")
    with pytest.raises(portackpt.LimitError, match="`portackpt convert` first"):
        portackpt.load("in.pt")
    portackpt.convert("in.pt", "run.h5")
    assert portackpt.open("run.h5").tensor("w", -1) == 1
    torch.save({"w": torch.ones(1, dtype=torch.uint8).expand(2**27)}, "in.pt")
    assert portackpt.open("in.pt").tensor("w", -1) == 1


def test_a_call_of_a_sparse_tensor_is_only_data():
    sparse = io.BytesIO()
    torch.save(torch.ones(2).to_sparse(), sparse)
    with zipfile.ZipFile(sparse) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["archive/data.pkl"] = members["archive/data.pkl"][:-1] + b")R."
    with pytest.raises(portackpt.UnsupportedError, match="making it would call code"):
        portackpt.load(io.BytesIO(hostile.zipped(members)))
