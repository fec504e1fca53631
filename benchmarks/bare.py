"""Builds and calls bare.cpp."""

import ctypes
import os
import subprocess
from ctypes import c_bool, c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
IN_FLIGHT = 8


def build(folder):
    csrc, library = HERE.parent / "csrc", folder / "bare.so"
    sources = [HERE / "bare.cpp", csrc / "io/crc32c.cpp"]
    flags = ["-std=c++17", "-O2", "-pthread", "-shared", "-fPIC", f"-I{csrc}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library], check=True)
    loop = ctypes.CDLL(str(library))
    loop.bare_allocate.argtypes, loop.bare_allocate.restype = [c_size_t], c_void_p
    loop.bare_free.argtypes = [c_void_p, c_size_t]
    loop.bare_read.argtypes = [c_char_p, c_void_p, c_size_t, c_uint, c_bool, c_bool]
    loop.bare_map.argtypes = [c_char_p, c_void_p, c_size_t, c_uint]
    loop.bare_write.argtypes = [c_char_p, c_void_p, c_size_t, c_uint, c_bool]
    return loop


class Block:
    def __init__(self, loop, size):
        self._loop, self._size, self.address = loop, size, loop.bare_allocate(size)

    def __del__(self):
        self._loop.bare_free(self.address, self._size)


def read(loop, path, size, cold):
    """The start of any file, into fresh memory."""
    block, threads = Block(loop, size), IN_FLIGHT if cold else CORES
    loop.bare_read(os.fsencode(path), block.address, size, threads, cold, True)
    return block


class Bare:
    """The same bytes as a workload, as one block."""

    def __init__(self, loop, tensors):
        self._loop = loop
        self._size = -(-sum(t.nbytes for t in tensors.values()) // 4096) * 4096
        self._block = Block(loop, self._size)
        offset = 0
        for tensor in tensors.values():
            ctypes.memmove(self._block.address + offset, tensor.data_ptr(), tensor.nbytes)
            offset += tensor.nbytes

    def save(self, path, durable):
        threads = IN_FLIGHT if durable else min(CORES, 2)
        self._loop.bare_write(os.fsencode(path), self._block.address, self._size, threads, durable)

    def load(self, path, cold):
        return read(self._loop, path, self._size, cold)

    def check(self, path):
        self._loop.bare_map(os.fsencode(path), None, self._size, CORES)

    def restore(self, path, verify):
        if verify:
            self.check(path)
        self._loop.bare_map(os.fsencode(path), self._block.address, self._size, CORES)
