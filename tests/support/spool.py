"""Keeps a copy of every checkpoint that this process commits, for the judge to examine.

The copy is taken at the commit, so a test is free to damage or delete its own file afterwards.
"""

import os
import shutil

from portackpt import _core

VARIABLE = "PORTACKPT_TEST_SPOOL"

_CoreWriter = _core.Writer


class _Tee:
    def __init__(self, sink, copy):
        self._sink, self._copy = sink, copy
        open(copy, "wb").close()
        if hasattr(sink, "reserve"):
            self.reserve = sink.reserve

    def write_at(self, offset, data):
        written = self._sink.write_at(offset, data)
        with open(self._copy, "r+b") as copy:
            copy.seek(offset)
            copy.write(data[:written])
        return written


class _SpoolingWriter(_CoreWriter):
    def __init__(self, sink, *options):
        folder = os.environ.get(VARIABLE)
        self._copy = folder and os.path.join(folder, os.urandom(8).hex())
        self._path = os.path.abspath(sink) if isinstance(sink, bytes) else None
        super().__init__(_Tee(sink, self._copy) if folder and not self._path else sink, *options)

    def commit(self):
        super().commit()
        if not self._copy or (self._path and not os.path.isfile(self._path)):
            return  # a named pipe cannot be read back
        if self._path:
            shutil.copyfile(self._path, self._copy)
        os.rename(self._copy, f"{self._copy}.h5")


def install():
    _core.Writer = _SpoolingWriter
