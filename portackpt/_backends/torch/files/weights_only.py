"""Runs torch's weights-only unpickler, and says what to do about a file that it refuses."""

from __future__ import annotations

import pickle
import pickletools
import re
import warnings
from collections.abc import Callable
from typing import IO, Any

import torch

from ...._errors import CorruptError, Error, UnsupportedError, UntrustedError
from ...._file.notes import Notes
from .. import torch_private
from .stand_ins import StandIns

_LOAD = "torch.load(f, weights_only=False)"
_SAVE_THE_REST = f"if you trust the file, read it with {_LOAD} and pass that to portackpt.save"


def unpickle(load: Callable[[], Any], file: IO[bytes], pickles: int, notes: Notes) -> Any:
    """`load` reads `file`, which starts with this number of pickles."""
    stand_ins = StandIns()
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(stand_ins.allowed):
            warnings.simplefilter("ignore")  # they advise on calls that the user did not make
            tree = stand_ins.resolve(load())
    except (Error, OSError, MemoryError, RecursionError):
        raise
    except Exception as error:  # each function that a pickle calls fails in its own way
        raise _explain(error, file, pickles) from error
    if stand_ins.plain_dicts:
        notes.add("instances became plain dicts", *stand_ins.plain_dicts)
    return tree


def _explain(error: Exception, file: IO[bytes], pickles: int) -> Error:
    file.seek(0)
    protocol, texts = 0, set()
    try:
        for _ in range(pickles):
            for operation, argument, _ in pickletools.genops(file):
                protocol = max(protocol, operation.proto)
                if argument in torch_private.MEMBER_TABLES.values():
                    texts.add(argument)
    except (ValueError, MemoryError, OverflowError) as damage:
        return _damaged(damage)
    if not isinstance(error, pickle.UnpicklingError):
        return _damaged(error)
    if len(texts) == len(torch_private.MEMBER_TABLES):
        return UntrustedError(
            "this is a whole pickled model, and unpickling it could run any code; if you trust "
            f"the file, run this where the model's classes can be imported: model = {_LOAD}; "
            "portackpt.save(model, 'model.h5')"
        )
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return UntrustedError(
            f"it needs {found[1]}, which a weights-only load does not run; {_SAVE_THE_REST}"
        )
    what = "a pickle protocol above 2" if protocol > 2 else "parts of pickle"
    return UnsupportedError(f"it uses {what} that a weights-only load lacks; {_SAVE_THE_REST}")


def _damaged(error: Exception) -> Error:
    why = (str(error) or type(error).__name__).splitlines()[0][:200]
    return CorruptError(
        f"torch cannot read it ({why}), so it is probably damaged or cut short; finish the copy "
        "or download, or use another copy"
    )
