"""libhdf5 as the independent judge of a checkpoint: h5py, h5dump and h5repack."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import h5py
import numpy as np

from portackpt._file.native import open_sealed
from portackpt._file.node import as_stored

TOOLS = ("h5dump", "h5repack")
# Above this h5dump prints only the headers. h5py and h5repack still read all the data.
_LARGEST_PRINTED = 256 << 10
# The core handles these itself and does not show them as nodes.
_CORE_NAMES = {".order", ".checksums"}
_NUMPY_NAMES = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_NUMPY_NAMES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

_accepted = set()


def judge(path):
    """Fail unless the HDF5 tools accept the file and h5py reads what portackpt reads."""
    path = Path(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    if digest.digest() in _accepted:
        return
    with tempfile.TemporaryDirectory() as folder:
        brief = ["--header"] if path.stat().st_size > _LARGEST_PRINTED else []
        commands = [["h5dump", *brief, path], ["h5repack", path, Path(folder, "repacked.h5")]]
        running = [
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            for command in commands
            if shutil.which(command[0])
        ]
        try:
            with h5py.File(path, "r") as theirs:
                # With another feature, it opens only with its shards or its base.
                if theirs.attrs.get("required_features", b"compression") == b"compression":
                    with open_sealed(path) as ours:
                        _compare(ours, ours.nodes[-1], theirs["/"], "", {})
        finally:
            complaints = [process.communicate()[1] for process in running]
    for process, complaint in zip(running, complaints, strict=True):
        assert (process.returncode, complaint) == (0, b""), f"{process.args[0]}: {complaint}"
    _accepted.add(digest.digest())


def _plain(value):
    if isinstance(value, bytes):
        return value.decode()
    return tuple(value.tolist()) if isinstance(value, np.ndarray) else value


def _compare(file, node, theirs, path, seen):
    if node in seen:
        assert seen[node] == hash(theirs.id), f"{path} is not a hard link for h5py"
        return
    seen[node] = hash(theirs.id)
    node = as_stored(node)
    for name, value in node.attrs.items():
        assert _plain(theirs.attrs[name]) == value, f"{path}: h5py reads another {name}"
    if node.children is None:
        _compare_data(file, node, theirs, path)
        return
    assert set(theirs) - _CORE_NAMES == set(node.children), f"{path}: h5py lists other names"
    for name, child in node.children.items():
        _compare(file, child, theirs[name], f"{path}/{name}", seen)


def _compare_data(file, node, dataset, path):
    if len(node.shape) <= 32:  # HDF5 has no higher rank
        assert dataset.shape == node.shape, f"{path}: h5py reads the shape {dataset.shape}"
    if node.dtype in _NUMPY_NAMES:
        assert dataset.dtype == np.dtype(node.dtype), f"{path}: h5py reads {dataset.dtype}"
    stored = dataset.id.get_type()
    raw = np.empty(dataset.shape, f"V{stored.get_size()}")
    if raw.size:
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, raw, mtype=stored)
    assert raw.tobytes() == file.raw(node), f"{path}: h5py reads other values"
