"""The child process, and what it leaves behind."""

import errno
import io
import sys
import tempfile

import fsspec
import h5py
import numpy as np
import pytest
import torch
from support.processes import run_python

import portackpt
from portackpt._file.foreign import process


@pytest.fixture
def plain(file):
    with h5py.File(file, "w") as out:
        out["w"] = np.arange(100_000)
    return file


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """However a read ends, no temporary file stays."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("portackpt-*"))


def run_first(monkeypatch, code):
    monkeypatch.setattr(process, "_PROGRAM", f"{code}\n{process._PROGRAM}")


def test_file_objects_and_urls_are_read(plain):
    embedded = io.BytesIO(b"before" + plain.read_bytes())
    embedded.seek(6)
    memory = fsspec.filesystem("memory")
    memory.pipe("/foreign.h5", plain.read_bytes())
    for source in [embedded, "memory://foreign.h5"]:
        assert torch.equal(portackpt.load(source, foreign=True)["w"], torch.arange(100_000))
    memory.rm("/foreign.h5")


def test_the_copy_has_no_name_while_it_is_open_and_the_original_is_untouched(plain, scratch):
    before = plain.read_bytes()
    with portackpt.open(plain, foreign=True) as opened:
        assert not list(scratch.iterdir())
        assert opened.numpy("w", slice(-2, None)).tolist() == [99_998, 99_999]
    assert plain.read_bytes() == before


CALLER = """
import contextlib, pathlib, sys, torch, portackpt
from portackpt.__main__ import main

file, sealed = sys.argv[1:]
expected, target = torch.arange(100_000), {"w": torch.zeros(100_000, dtype=torch.int64)}
with contextlib.suppress(portackpt.FormatError):
    sys.exit(f"loaded {portackpt.load(file)} without being asked to")
assert torch.equal(portackpt.load(file, foreign=True)["w"], expected)
assert torch.equal(portackpt.open(file, foreign=True)["w"], expected)
portackpt.verify(file, foreign=True)
portackpt.restore(target, file, foreign=True)
assert torch.equal(target["w"], expected)
assert not main(["convert", file, sealed])
for command in ["inspect", file], ["verify", file], ["diff", file, sealed]:
    assert not main([*command, "--foreign"])

def has_libhdf5():
    maps = pathlib.Path("/proc/self/maps")
    return "libhdf5" in maps.read_text() if maps.exists() else "h5py" in sys.modules

assert not has_libhdf5() and "h5py" not in sys.modules
import h5py
assert has_libhdf5()
"""


def test_libhdf5_is_never_even_loaded_into_the_caller(plain, tmp_path):
    assert run_python("-c", CALLER, plain, tmp_path / "sealed.h5").returncode == 0


def test_the_child_imports_neither_torch_nor_from_the_working_directory(plain, monkeypatch):
    run_first(monkeypatch, "import sys; sys.modules['torch'] = None")
    (plain.parent / "h5py.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(plain.parent)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert list(portackpt.load(plain.name, foreign=True)) == ["w"]


def test_a_sealed_file_starts_no_child_even_if_it_is_damaged(file, monkeypatch):
    monkeypatch.delattr(process, "convert")
    portackpt.save({"step": 3}, file)
    assert portackpt.load(file, foreign=True) == {"step": 3}
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(portackpt.CorruptError, match="cut short"):
        portackpt.load(file, foreign=True)


def test_a_crash_is_an_error_with_a_remedy(plain, monkeypatch):
    run_first(monkeypatch, "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    with pytest.raises(portackpt.CorruptError, match=r"run\.h5: .*crashed \(Killed.*another copy"):
        portackpt.load(plain, foreign=True)


def test_a_child_that_hangs_is_ended(plain, monkeypatch):
    run_first(monkeypatch, "import signal; signal.pause()")
    monkeypatch.setattr(process, "SECONDS", 0.1)
    monkeypatch.setattr(process, "SECONDS_PER_MIB", 0)
    with pytest.raises(portackpt.LimitError, match=r"run\.h5: .*took more than.*another copy"):
        portackpt.load(plain, foreign=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_child_that_runs_out_of_memory_is_an_error_with_a_remedy(file, monkeypatch):
    with h5py.File(file, "w") as out:
        out.create_dataset("w", (200 << 20,), "u1", chunks=(200 << 20,))
    monkeypatch.setattr(process, "MEMORY", 128 << 20)
    with pytest.raises(portackpt.LimitError, match=r"run\.h5: .*out of memory.*another copy"):
        portackpt.load(file, foreign=True)


def test_only_what_needs_libhdf5_is_copied_and_no_room_for_it_is_an_os_error(plain, monkeypatch):
    run_first(monkeypatch, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9999, 9999))")
    assert torch.equal(portackpt.load(plain, foreign=True)["w"], torch.arange(100_000))
    with h5py.File(plain, "a") as out:
        out.create_dataset("chunked", data=out["w"], chunks=True)
    with pytest.raises(OSError, match="portackpt-") as caught:
        portackpt.load(plain, foreign=True)
    assert caught.value.errno == errno.EFBIG


def test_a_file_that_is_replaced_before_the_child_reads_it_is_an_error(plain, monkeypatch):
    with h5py.File(other := plain.with_name("other.h5"), "w") as out:
        out.update({"a": np.ones(5), "w": np.arange(9)})
    run_first(monkeypatch, f"import os; os.replace({str(other)!r}, {str(plain)!r})")
    with pytest.raises(OSError, match="changed while it was opened"):
        portackpt.load(plain, foreign=True)


def test_a_missing_h5py_is_named(plain, monkeypatch):
    run_first(monkeypatch, "import sys; sys.modules['h5py'] = None")
    with pytest.raises(portackpt.UnsupportedError, match="install h5py"):
        portackpt.load(plain, foreign=True)
