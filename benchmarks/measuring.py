"""Timing and peak memory, on Linux."""

import ctypes
import gc
import mmap
import os
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


def _status(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024


def prime(size):
    """Touch this much memory and free it.

    A virtual machine hands idle memory back to its host, and the first use after that is many times
    slower. Without this, a timing shows mostly what happened to run before it.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[::4096] = 1


@dataclass
class Samples:
    seconds: list = field(default_factory=list)
    peaks: list = field(default_factory=list)  # resident bytes beyond those held before

    def take(self, work, needs=0):
        """Run `work` on fresh memory, as in a new process. Freeing its result is not timed."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        if needs:
            prime(needs)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
        start = time.perf_counter()
        result = work()
        self.seconds.append(time.perf_counter() - start)
        self.peaks.append(max(0, _status("VmHWM") - before))
        return result

    @property
    def median(self):
        return statistics.median(self.seconds)

    @property
    def peak(self):
        return statistics.median(self.peaks)

    def __str__(self):
        low, middle, high = (1000 * s for s in (min(self.seconds), self.median, max(self.seconds)))
        digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
        return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def interleave(works, rounds, before=None, after=None, needs=0):
    """Samples by name. Each round runs everything once, starting one further along.

    `needs` is the most memory that a work takes, page cache included.
    """
    samples = {name: Samples() for name in works}
    names = list(works)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if before:
                before(name)
            result = samples[name].take(works[name], needs)
            if after:
                after(name, result, number)
            del result
    return samples


def row(what, value):
    print(f"| {what} | {value} |", flush=True)


def sync(path):
    """The file and its name."""
    for each in (path, Path(path).parent):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path):
    buffer = bytearray(8 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
