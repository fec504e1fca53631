"""How the command ends, and what it lets through to a terminal."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from support import forging
from support.processes import TIMEOUT, run_python

import portackpt
from portackpt._tools.cli import commands

pytestmark = pytest.mark.unjudged
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

CONTROLS = "\x1b\x07\r\x7f\x9b\u202e\u2066\u200f\u2028"
HOSTILE = f"a{CONTROLS}[2Jz"
SEVENS = torch.full((100,), 7, dtype=torch.uint8)


def damage(path):
    Path(path).write_bytes(Path(path).read_bytes().replace(b"\7" * 100, b"\6" * 100))


def start(*arguments, **streams):
    """With Python's usual buffering."""
    environment = {name: v for name, v in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.Popen(
        [sys.executable, "-m", "portackpt", *map(str, arguments)],
        env={**environment, "TERM": "xterm"},
        **{"stderr": subprocess.PIPE, **streams},
    )


def test_the_version_and_the_cmake_folder_are_printed(command):
    assert command("--version") == (0, f"portackpt {portackpt.__version__}\n", "")
    assert any(Path(command("--cmake-dir").out.strip()).glob("*.cmake"))


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["show"],
        ["diff", "a"],
        ["diff", "a", "b", "--values", "c", "--sorted"],
        ["convert", "a", "b", "c"],
        ["inspect", "a", "--js"],
        ["convert", "a", "b", "--shard-size=x"],
    ],
    ids=" ".join,
)
def test_wrong_usage_is_one_line_that_points_to_the_help(command, arguments):
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.endswith("--help`\n")


def test_verify_goes_through_every_file_and_exits_with_the_worst(command):
    for name in ("good.h5", "bad.h5"):
        portackpt.save({"w": SEVENS}, name)
    damage("bad.h5")
    assert command("verify", "good.h5") == (0, "good.h5: ok\n", "")
    status, out, err = command("verify", "bad.h5", "good.h5")
    assert (status, out) == (1, "good.h5: ok\n")
    assert err.startswith("portackpt: error: bad.h5: the data of w fails its checksum")
    status, _, err = command("verify", "gone.h5", "bad.h5")
    assert (status, err.count("\n")) == (2, 2)


def test_convert_takes_a_shard_size_and_tells_what_was_lost(command, tmp_path):
    portackpt.save({"a": torch.ones(200), "b": torch.ones(200), "step": 1}, "run.h5")
    status, out, err = command("convert", "run.h5", "m.safetensors.index.json", "--shard-size=1KiB")
    assert (status, out) == (0, "")
    assert err.startswith("portackpt: note: ")
    assert "step" in err
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert command("convert", "run.h5", "old.pt", "--old-format").status == 0
    assert (tmp_path / "old.pt").read_bytes()[:1] == b"\x80"
    assert command("convert", "old.pt", "back.h5").status == 0
    assert command("diff", "run.h5", "back.h5").status == 0


def test_control_characters_never_reach_the_terminal(command):
    root = forging.nodes_of({"w": SEVENS, "text": HOSTILE, "group": {}}, metadata={"k": HOSTILE})
    root.children[HOSTILE] = root.children.pop("w")
    root.children[HOSTILE].attrs["device"] = root.children["group"].attrs["class"] = HOSTILE
    name = "\u202e\x9b.h5"
    forging.write(root, name)
    portackpt.save({}, "empty.h5")
    runs = [["inspect", name], ["inspect", name, "--json"], ["diff", name, "empty.h5"]]
    runs += [["inspect", name, *paths] for paths in ([HOSTILE], [HOSTILE * 2], ["w", HOSTILE])]
    runs += [["inspect", name, "--stats"], ["inspect", name, "a*"]]
    outcomes = [command(*run) for run in runs]
    damage(name)
    outcomes.append(command("verify", name, "--progress"))
    assert [outcome.status for outcome in outcomes] == [0, 0, 1, 0, 2, 2, 0, 0, 1]
    for _, out, err in outcomes:
        assert "[2Jz" in out + err
        assert not set(CONTROLS) & set(out + err)
    assert json.loads(outcomes[1].out)["entries"][-1]["path"] == HOSTILE


def test_a_warning_is_one_escaped_line(command, monkeypatch):
    monkeypatch.setitem(commands.COMMANDS, "verify", lambda _: warnings.warn("a\n\x1b", None, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert command("verify", "run.h5").err == "portackpt: warning: a \\x1b\n"


@pytest.mark.parametrize(
    "error", [RuntimeError("denied\n  by policy"), BrokenPipeError(32, "gone")]
)
def test_a_failing_back_end_is_one_line_that_names_the_url(command, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    url = "memory://cli/run.h5"
    portackpt.save(SEVENS, url)
    assert command("inspect", url).rows == [f"{url}: 1 tensor, 100 B", "/ uint8[100] cpu 100 B"]
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "cat_file", fail)
    for arguments in (["inspect", url], ["verify", url], ["diff", url, url]):
        status, _, err = command(*arguments)
        assert (status, err.count("\n")) == (2, 1)
        assert err.startswith(f"portackpt: error: {url}: ")
        assert "denied by policy" in err or "gone" in err


def test_an_ascii_terminal_gets_escapes(file):
    portackpt.save({"größe": 1}, file)
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    assert r"gr\xf6\xdfe" in run_python("-m", "portackpt", "inspect", file, env=ascii_only).stdout


@posix_only
def test_a_closed_pipe_ends_it_quietly(file):
    portackpt.save(1, file)
    reading, writing = os.pipe()
    os.close(reading)
    with start("inspect", file, stdout=writing) as process:
        os.close(writing)
        assert (process.communicate(timeout=TIMEOUT)[1], process.returncode) == (b"", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_one_error(file):
    portackpt.save(1, file)
    with open("/dev/full", "w") as full, start("inspect", file, stdout=full) as process:
        err = process.communicate(timeout=TIMEOUT)[1]
    assert (err, process.returncode) == (b"portackpt: error: No space left on device\n", 2)


@posix_only
def test_ctrl_c_is_one_line(file):
    portackpt.save({"x" * 1000 + chr(97 + n % 26) * (1 + n // 26): n for n in range(400)}, file)
    # A job that a shell put in the background ignores SIGINT, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("inspect", file, stdout=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    with process:
        process.stdout.read(1)  # it is under way, and has more to say than a pipe holds
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=TIMEOUT)[1]
    assert (err, process.returncode) == (b"portackpt: interrupted\n", 130)


@posix_only
@pytest.mark.parametrize(("options", "has_bar"), [([], True), (["--no-progress"], False)])
def test_a_terminal_gets_a_bar_unless_told_otherwise(file, options, has_bar):
    portackpt.save(SEVENS, file)
    screen, terminal = os.openpty()
    shown = b""
    with start("verify", file, *options, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
            while piece := reader.read(4096):
                shown += piece
        assert process.stdout.read() == f"{file}: ok\n".encode()
    assert (b"Verifying" in shown and b"100%" in shown) == has_bar == bool(shown)


@posix_only
@pytest.mark.parametrize("target", ["out.h5", "out.pt"])
def test_a_terminated_conversion_leaves_nothing_behind(command, monkeypatch, tmp_path, target):
    def terminate(*arguments):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # or pytest would end here
        assert len(os.listdir()) == 2
        signal.raise_signal(signal.SIGTERM)

    portackpt.save(SEVENS, "run.h5")
    monkeypatch.setattr("portackpt._file.file.File.read_into", terminate)
    assert command("convert", "run.h5", target) == (143, "", "")
    assert os.listdir() == ["run.h5"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
