"""The child process: limits itself, writes the sealed copy and reports how that went."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from typing import Any

import h5py
import numpy as np

from ... import _core
from ..._errors import Error
from ..node import Node, nodes_under
from ..writer import write_data
from . import edits, refusals
from .tree import CHECKSUMS, ForeignTree


def main(argument: str) -> None:
    job = json.loads(argument)
    _limit(job["memory"], job["seconds"])
    outcome: dict[str, Any]
    try:
        outcome = _convert(job["original"], job["copy"])
    except Error as error:
        outcome = {"error": type(error).__name__, "arguments": [error.problem, error.remedy]}
    except MemoryError:
        outcome = {"error": "MemoryError"}
    except OSError as error:
        outcome = {"error": "OSError", "arguments": [error.errno, error.strerror, error.filename]}
    with open(job["report"], "w") as report:
        json.dump(outcome, report)


def _limit(memory: int, seconds: float) -> None:
    """The parent keeps the time. The limit on CPU time ends a child that has lost its parent."""
    if sys.platform != "win32":
        import resource

        for kind, wanted in [
            (resource.RLIMIT_DATA, memory),
            (resource.RLIMIT_CPU, math.ceil(2 * seconds) + 1),
            (resource.RLIMIT_CORE, 0),
        ]:
            inherited = [n for n in resource.getrlimit(kind) if n != resource.RLIM_INFINITY]
            lowest = min([wanted, *inherited])
            with contextlib.suppress(ValueError):  # macOS rejects some limits
                resource.setrlimit(kind, (lowest, lowest))


def _convert(original: str, copy: str) -> dict[str, Any]:
    with refusals.reading(""):
        file = h5py.File(original, "r")
    with file:
        tree = ForeignTree(file, os.path.getsize(original))
        root = tree.run()
        if tree.is_ours:
            edits.reconcile(root, tree.added)
        with contextlib.closing(_core.Writer(os.fsencode(copy), False, tree.block_size)) as out:
            # The core checks the format's limits here, before any data has been copied.
            streamed = out.add(root, True)
            write_data(out, streamed, None)
            out.commit()
    edited = _edited(streamed, tree, copy) if tree.first_blocks else []
    deltas = (node for node in nodes_under(root) if node.type == "delta")
    owners = {part.id: node.id for node in deltas for part in (node.children or {}).values()}
    edited = [owners.get(each, each) for each in edited]
    return {
        "edited": edited,
        "dropped": tree.dropped,
        "was_sealed": tree.is_ours,
        "in_place": [(node.id, *place) for node, place in tree.in_place.items()],
    }


def _edited(streamed: list[Node], tree: ForeignTree, copy: str) -> list[int | None]:
    """The copy has the original's block size, so equal bytes have equal checksums."""
    with h5py.File(copy, "r") as file:
        fresh = file[CHECKSUMS][()]
    edited, start = [], 0
    for node in streamed:
        count = -(-node.nbytes // tree.block_size)
        first = tree.first_blocks.get(node)
        if first is not None and not np.array_equal(
            fresh[start : start + count], tree.checksums[first : first + count]
        ):
            edited.append(node.id)
        start += count
    return edited
