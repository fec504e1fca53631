import io
import threading

import fsspec
import numpy as np
import pytest
import torch
from support.processes import run_python
from support.training import Net, assert_same_training, train, trained
from support.trees import assert_same

import portackpt
from portackpt._storage import pending


class Held(io.BytesIO):
    """Takes no bytes until it is let go."""

    def __init__(self):
        super().__init__()
        self.let_go = threading.Event()

    def write(self, data):
        assert self.let_go.wait(60)
        return super().write(data)


def saved(tree):
    file = io.BytesIO()
    portackpt.save(tree, file)
    return file.getvalue()


def test_training_that_goes_on_does_not_reach_the_file():
    tree = {**trained(), "history": [1.0] * 999, "array": np.ones((40, 40)).T}
    tree |= {"turned": torch.randn(50, 30).t(), "sparse": torch.eye(3).to_sparse()}
    expected, file = saved(tree), Held()
    future = portackpt.save_async(tree, file)
    train(tree["model"], tree["optimizer"])
    tree["history"].clear(), tree["array"].fill(0), tree["turned"].zero_(), tree["sparse"].mul_(2)
    assert not future.done()
    file.let_go.set()
    assert future.result() is None
    assert file.getvalue() == expected


def test_a_model_on_an_accelerator_is_snapshotted(accelerator, file):
    tree = trained(Net().to(accelerator))
    expected = portackpt.clone(tree)
    future = portackpt.save_async(tree, file)
    train(*tree.values())
    future.result()
    assert_same_training(portackpt.load(file, trusted=[Net]), expected)


def test_the_buffer_is_used_again(file):
    addresses = set()
    for step in range(3):
        portackpt.save_async({"x": torch.full((100_000,), step)}, file).result()
        kept = pending.queue.buffers.take(400_000)  # held, so that its id cannot be reused
        addresses.add(id(kept))
        pending.queue.buffers.keep(kept)
        assert portackpt.load(file)["x"].unique().tolist() == [step]
    assert len(addresses) == 1


def test_a_snapshot_that_does_not_fit_is_a_memory_error(file):
    with pytest.raises(MemoryError):
        portackpt.save_async(np.broadcast_to(np.uint8(1), (1 << 60,)), file)


def test_saves_land_in_order_each_with_its_own_snapshot(file):
    first, x = Held(), torch.zeros(1000)
    futures = [portackpt.save_async(x, first), portackpt.save_async(x.add_(1), file)]
    assert not file.exists()
    first.let_go.set()
    futures += [portackpt.save_async(x.add_(1), file) for _ in range(4)]
    futures[-1].result()
    assert all(future.done() for future in futures)
    assert_same(portackpt.load(io.BytesIO(first.getvalue())), torch.zeros(1000))
    assert_same(portackpt.load(file), torch.full((1000,), 5.0))


@pytest.mark.parametrize("spell", [str, "file://{}".format, lambda p: fsspec.open(p, "wb")])
def test_save_waits_for_an_earlier_background_save_to_the_same_file(file, spell):
    first = Held()
    portackpt.save_async(0, first)
    older = portackpt.save_async("older", file)
    threading.Timer(0.2, first.let_go.set).start()
    portackpt.save("newer", spell(f"{file.parent}/./{file.name}"))
    older.result()
    assert portackpt.load(file) == "newer"


def test_a_relative_path_is_fixed_at_the_call(tmp_path, monkeypatch):
    first = Held()
    portackpt.save_async(1, first)
    monkeypatch.chdir(tmp_path)
    future = portackpt.save_async(2, "run.h5")
    monkeypatch.chdir(tmp_path.parent)
    first.let_go.set()
    future.result()
    assert portackpt.load(tmp_path / "run.h5") == 2


def test_an_absolute_path_needs_no_working_directory(file, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "gone")
        (tmp_path / "gone").rmdir()
        portackpt.save_async(1, file).result()
    assert portackpt.load(file) == 1


def test_what_cannot_be_stored_fails_the_call_itself(file):
    with pytest.raises(portackpt.UnsupportedError, match=r"run\.h5: f is a lambda"):
        portackpt.save_async({"f": lambda: 0}, file)


def test_an_error_is_raised_by_the_future_or_else_by_the_next_call(file, tmp_path):
    with pytest.raises(FileNotFoundError, match="seen"):
        portackpt.save_async(1, tmp_path / "seen" / "run.h5").result()
    done = threading.Event()
    portackpt.save_async(1, tmp_path / "ignored" / "run.h5").add_done_callback(lambda _: done.set())
    assert done.wait(60)
    with pytest.raises(FileNotFoundError, match="ignored"):
        portackpt.save_async(1, file)
    portackpt.save_async(1, file).result()


def test_the_program_exits_only_after_the_write_and_reports_what_failed(file, tmp_path):
    script = f"""
import atexit, threading, torch, portackpt
exiting = threading.Event()
def wait_for_exit(done, total):
    exiting.wait()
atexit.register(lambda: portackpt.save_async(7, {str(tmp_path / "last.h5")!r}))
portackpt.save_async(torch.ones(10), {str(file)!r}, progress=wait_for_exit)
portackpt.save_async(1, {str(tmp_path / "absent" / "run.h5")!r})
threading._register_atexit(exiting.set)  # the first thing that an exit does
"""
    done = run_python("-c", script, check=False)
    errors = done.stderr
    assert done.returncode == 1
    assert_same(portackpt.load(file), torch.ones(10))
    assert portackpt.load(tmp_path / "last.h5") == 7
    assert "a background save failed" in errors
    assert "absent/run.h5" in errors


ENDINGS = {
    "nobody waits": ("fail()", 1),
    "a manager without a block": (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "portackpt.CheckpointManager(folder).save(1, 1)",
        1,
    ),
    "sys.exit": ("fail(); sys.exit(0)", 1),
    "an exit handler": ("atexit.register(fail); portackpt.save_async(1, folder + '/a.h5')", 1),
    "an exit handler alone": ("atexit.register(fail)", 1),
    "a forked process": (
        "child = multiprocessing.get_context('fork').Process(target=fail)\n"
        "child.start(); child.join(); sys.exit(child.exitcode)",
        1,
    ),
    "the failure was seen": ("fail().exception()", 0),
}


@pytest.mark.unjudged
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_failure_that_nobody_saw_is_the_exit_status_and_python_still_cleans_up(tmp_path, ending):
    code, status = ENDINGS[ending]
    script = f"""
import atexit, multiprocessing, sys
atexit.register(print, "cleaned up")
import portackpt
folder = {str(tmp_path)!r}
log = open(folder + "/log", "w")
log.write("never flushed")
fail = lambda: portackpt.save_async(1, folder + "/absent/run.h5")
{code}
"""
    done = run_python("-c", script, check=False)
    assert (done.returncode, done.stdout) == (status, "cleaned up\n"), done.stderr
    assert ("a background save failed" in done.stderr) == bool(status)
    assert (tmp_path / "log").read_text() == "never flushed"
