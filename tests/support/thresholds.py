"""Every size at which `restore`, `clone` or `move` takes another way, set to zero or its least."""

import contextlib
import os
from unittest import mock

from portackpt._backends.numpy import arrays, views
from portackpt._backends.torch import layout, staged_reading
from portackpt._engine import decode, encode, execution, sorting
from portackpt._file import file, overflow

VARIABLE = "PORTACKPT_TEST_THRESHOLDS_AT_ZERO"  # for processes that a test starts

_LEAST = [
    (execution, "SPARE_BYTES", 0),
    (decode, "_SHORT", 0),
    (encode, "SHORTEST_FOLDED", 1),
    (sorting, "_ROWS_FOR_A_TABLE", 0),
    (layout, "_HUGE_PAGE", 0),
    # These are the sizes of pieces, which cannot be zero.
    (staged_reading, "SLOT_SIZE", 4096),
    (staged_reading, "HOST_SLOT_SIZE", 4096),
    (overflow, "PIECE_SIZE", 4096),
    (arrays, "PIECE_SIZE", 4096),
    (views, "_COMPARED_AT_ONCE", 4096),
    (file, "_COMPARED_AT_ONCE", 4096),
]


@contextlib.contextmanager
def at_zero():
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {VARIABLE: "1"}))
        for module, name, value in _LEAST:
            stack.enter_context(mock.patch.object(module, name, value))
        yield
