"""A file runs nothing that it names. test_screening.py has those that steer a listed class."""

import importlib
import os
import sys

import pytest
import torch
from support import forging
from support.forging import function, group, partial

import portackpt
from portackpt import UntrustedError

pytestmark = pytest.mark.unjudged

PACKAGE = """
import os, torch
from os import system
from subprocess import Popen

def touch(path):
    open(path, "w").close()

class Net(torch.nn.Module):
    def touch(path):
        touch(path)
"""


@pytest.fixture
def marker(tmp_path):
    """Whatever a test's file asks for would create this."""
    yield tmp_path / "marker"
    assert not (tmp_path / "marker").exists()


@pytest.fixture
def pkg(tmp_path, monkeypatch):
    (tmp_path / "pkg.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("pkg")
    del sys.modules["pkg"]


class Marks:
    def __init__(self, marker):
        self._marker = marker

    def __reduce__(self):
        return open, (str(self._marker), "w")


def call_of(name, marker):
    if name == "torch.load":
        torch.save(Marks(marker), marker.with_name("inner.pt"))
        return partial(function(name), str(marker.with_name("inner.pt")), weights_only=False)
    code = f"open({str(marker)!r}, 'w')"
    argument = code if "eval" in name else str(marker) if "touch" in name else f"touch {marker}"
    return partial(function(name), argument)


def in_every_place(name, marker):
    """Each is the root of a file, whose `target` is a Linear or a plain value."""
    call = call_of(name, marker)
    for node in (
        function(name),
        call,
        group("defaultdict", {".factory": call}),
        group("method", {"function": function(name), "owner": str(marker)}),
        group("load_hook", {"hook": call, "module": None}),
        group("dict", {"@=a": 1, ".keys": group("dict", {"@=a": call})}),
        *(group(kind, {"value": str(marker)}, name) for kind in ("object", "enum", "registered")),
        *(group(kind, {".object": group("dict")}, name) for kind in ("module", "optimizer")),
    ):
        yield group("dict", {"target": node})
    records = group("dict", {"target": group("tensor_object", cls=name)})
    yield group("dict", {"target": torch.ones(1), ".tensors": records})


NAMES = [
    *(
        "os.system",
        f"{os.name}.system",
        "builtins.eval",
        "torch.load",
        "torch.nn.functional.torch.load",
    ),
    *("pkg.os.system", "pkg.system", "pkg.Popen", "pkg.torch.load", "pkg.touch", "pkg.Net.touch"),
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_refused_wherever_it_stands(name, file, marker, pkg):
    for root in in_every_place(name, marker):
        forging.write(root, file)
        for trusted in ((), ["pkg", "torch"]):
            with pytest.raises(UntrustedError, match=name):
                portackpt.load(file, trusted=trusted)
            with pytest.raises(UntrustedError, match=name):
                portackpt.restore({"target": None}, file, trusted=trusted)


@pytest.mark.parametrize("name", ["os.system", "builtins.eval", "torch.load", "pkg.touch"])
def test_these_files_would_leave_the_marker_if_they_were_trusted(name, file, marker, pkg):
    forging.write(group("dict", {"call": call_of(name, marker)}), file)
    portackpt.load(file, trusted=name)["call"]()
    marker.unlink()


def test_nothing_is_built_before_every_name_is_known_to_be_trusted(file):
    built = []

    class First:
        def __setstate__(self, state):
            built.append(state)

    first = First()
    first.value = 1
    portackpt.save([first, os.getcwd], file)
    with pytest.raises(UntrustedError, match="getcwd"):
        portackpt.load(file, trusted=First)
    assert built == []


def test_a_module_that_a_file_names_is_not_imported(file, marker, tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    forging.write(group("list", [function("eager.f"), group("object", {}, "eager.C")]), file)
    with pytest.raises(UntrustedError):
        portackpt.load(file)
    assert portackpt.load(file, rebuild=False) == ["eager.f", {}]


def test_a_pattern_does_not_print_itself(file, capsys):
    forging.write(group("list", [group("pattern", {"pattern": "a+", "flags": 128})]), file)
    assert portackpt.load(file)[0].match("aa")
    assert capsys.readouterr().out == ""
