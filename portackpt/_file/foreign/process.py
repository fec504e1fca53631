"""Runs the child that holds libhdf5, and turns each way in which it can end into an error."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ... import _errors
from ..._errors import CorruptError, LimitError, UnsupportedError

MEMORY = 4 << 30
SECONDS = 60.0
SECONDS_PER_MIB = 10.0  # a MiB can hold 5,000 small datasets, and each takes up to a millisecond

# The search path is set before any import, so nothing comes from the working directory.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from portackpt._file.foreign.child import main; main(sys.argv[1])"
)
_ENVIRONMENT = {
    "HDF5_PLUGIN_PRELOAD": "::",  # libhdf5's spelling of "load no plug-in"
    "HDF5_USE_FILE_LOCKING": "FALSE",
    "OPENBLAS_NUM_THREADS": "1",  # each thread's buffers would count against the memory limit
}
_REMEDY = "use another copy, or, if you trust this one, read it with h5py and save what you need"


class Found(NamedTuple):
    """What the child learnt of the original."""

    edited: list[int]  # the ids, in the copy, of the datasets that fail their old checksums
    dropped: list[str]  # what the copy lacks
    was_sealed: bool
    # The id, shape and offset of each dataset that is empty in the copy, and is read where it lies.
    in_place: list[tuple[int, list[int], int]]


def convert(original: str, copy: str) -> Found:
    """Write a sealed copy."""
    seconds = SECONDS + SECONDS_PER_MIB * os.path.getsize(original) / 2**20
    report = Path(f"{copy}.json")
    job = {
        "original": original,
        "copy": copy,
        "report": str(report),
        "memory": MEMORY,
        "seconds": seconds,
    }
    search = [*filter(os.path.isabs, map(str, sys.path)), str(Path(__file__).parents[2])]
    try:
        ended = subprocess.run(
            [sys.executable, "-c", _PROGRAM, json.dumps(job), *search],
            env={**os.environ, **_ENVIRONMENT},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise LimitError(
            f"reading it with h5py took more than the {seconds:.0f} s that its size allows", _REMEDY
        ) from None
    if ended.returncode or not report.exists():
        raise _crash(ended.returncode, ended.stderr.decode(errors="replace"))
    outcome = json.loads(report.read_text())
    if "edited" in outcome:
        return Found(**outcome)
    if outcome["error"] == "MemoryError":
        raise LimitError(f"reading it with h5py ran out of memory ({MEMORY >> 20} MiB)", _REMEDY)
    if outcome["error"] == "OSError":
        raise OSError(*outcome["arguments"])
    raise getattr(_errors, outcome["error"])(*outcome["arguments"])


def _crash(status: int, output: str) -> _errors.Error:
    last_line = output.strip().rpartition("\n")[2][:300]
    if last_line.startswith(("ImportError", "ModuleNotFoundError")):
        return UnsupportedError(
            f"reading it needs h5py, but {sys.executable} reports {last_line}",
            "install h5py for that Python",
        )
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    said = f": {last_line}" if last_line else ""
    return CorruptError(
        f"the process that read it with h5py crashed ({how}{said}), so the file is probably "
        "damaged",
        _REMEDY,
    )
