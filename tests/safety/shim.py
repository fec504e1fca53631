"""Spoiling the system calls of the real core, in a process that has shim.c preloaded."""

import contextlib
import ctypes
import functools
import os
import runpy
import signal
import traceback
from typing import NamedTuple

IN_MEMORY, ON_DISK = 1, 2
_EXT4, _FUSE = 0xEF53, 0x65735546

_FIELDS = (
    "skip",  # so many such calls go well first
    "times",  # then so many are spoiled; by default all
    "error",  # they fail with this errno
    "works_anyway",  # after doing their work
    "at_most",  # they move no more bytes than this
    "delay_ms",
    "signal",  # they send it to this process
    "answer",  # of statfs and fstatfs, the file system's type; of mincore, IN_MEMORY or ON_DISK
)


class Rule(ctypes.Structure):
    """`call` is a function's name, with "_direct" or "_folder" for such a descriptor."""

    _fields_ = [("call", ctypes.c_char * 32), *((name, ctypes.c_long) for name in _FIELDS)]

    def __init__(self, call, times=2**62, **how):
        # close always lets go of its descriptor.
        how.setdefault("works_anyway", call.startswith("close"))
        super().__init__(call.encode(), times=times, **how)


class Call(NamedTuple):
    name: str
    size: int
    running: int  # with this one
    error: int
    signal: int


def _variable(kind, name):
    return kind.in_dll(ctypes.CDLL(None), f"shim_{name}")


def running():
    """How many of the core's calls are under way."""
    return _variable(ctypes.c_long, "running").value


def delayed():
    """How many of them a rule is holding up."""
    return _variable(ctypes.c_long, "delayed").value


@contextlib.contextmanager
def spoiled(*rules):
    """Yields a list that holds the core's calls once the block has ended."""
    table, size = _variable(Rule * 8, "rules"), _variable(ctypes.c_long, "log_size")
    calls, size.value = [], 0
    # The first rule that fits counts. The last keeps tests alike where /tmp is in memory.
    table[: len(rules) + 1] = [*rules, Rule("fstatfs", answer=_EXT4)]
    try:
        yield calls
    finally:
        ctypes.memset(table, 0, ctypes.sizeof(table))
        for line in _variable(ctypes.c_char * size.value, "log").raw.decode().splitlines():
            name, *numbers = line.split()
            calls.append(Call(name, *map(int, numbers)))


@contextlib.contextmanager
def mounted(folder, driver, *rules, may_overwrite=True):
    """`spoiled`, while `folder` plays a bucket. `driver` is its type and source, as Linux lists."""
    device = f"{os.major(folder.stat().st_dev)}:{os.minor(folder.stat().st_dev)}"
    folder.with_suffix(".mounts").write_text(
        "40 1 9:999 / /other rw - fuse mountpoint-s3 rw\n" * 100
        + f"41 1 {device} / {folder} rw,nosuid shared:7 - {driver} rw,user_id=0\n"
    )
    bucket = _variable(ctypes.c_char * 4096, "bucket")
    bucket.value = os.fsencode(f"{folder}")
    _variable(ctypes.c_long, "may_overwrite").value = may_overwrite
    try:
        with spoiled(*rules, Rule("statfs", answer=_FUSE), Rule("fstatfs", answer=_FUSE)) as calls:
            yield calls
    finally:
        bucket.value = b""


_globals_of = functools.cache(runpy.run_path)


def serve(file, name, arguments):
    """Runs in that process. Returns the function's result, or the text of its failure."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    try:
        return _globals_of(file)[name](*arguments), None
    except BaseException:
        return None, traceback.format_exc()
