"""A reader that wraps another changes what `load` and `restore` see, over any layout or format."""

import ctypes
import functools

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import portackpt
from portackpt._file.node import LAYOUT, Node
from portackpt._file.reader import WrappingReader
from portackpt._formats import recognition
from portackpt.distributed import StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Transposed(WrappingReader):
    """Transposes each matrix of float32."""

    def __init__(self, inner):
        super().__init__(inner)
        matrices = [n for n in self.nodes if n.dtype == "float32" and len(n.shape) == 2]
        self.changed = {node.id for node in matrices}
        for node in matrices:
            node.shape, node.data = node.shape[::-1], None
            node.attrs = {name: v for name, v in node.attrs.items() if name not in LAYOUT}

    def read_into(self, requests, options):
        damaged = super().read_into([r for r in requests if r[0] not in self.changed], options)
        for key, start, size, address in (r for r in requests if r[0] in self.changed):
            whole = np.empty(self.stored[key].shape, np.float32)
            damaged += super().read_into([(key, 0, whole.nbytes, whole.ctypes.data)], options)
            if address:
                ctypes.memmove(address, whole.T.tobytes()[start : start + size], size)
        return damaged


class WithFirstRow(WrappingReader):
    """Adds the dataset `row`, which is the first row of `weight`."""

    def __init__(self, inner):
        super().__init__(inner)
        self.weight = self.nodes[-1].get("weight")
        self.row = Node({}, None, "float32", self.weight.shape[1:], 4 * self.weight.shape[1])
        self.row.id = self.nodes[-1].id + 1
        self.nodes[-1].children["row"] = self.row
        self.nodes.insert(0, self.row)

    def read_into(self, requests, options):
        of_row = [(self.weight.id, *rest) for key, *rest in requests if key == self.row.id]
        damaged = [self.row.id for _ in super().read_into(of_row, options)]
        return damaged + super().read_into([r for r in requests if r[0] != self.row.id], options)


def with_a_base(state, path):
    portackpt.save(state, base := path.with_name("base.h5"))
    portackpt.save(state, path, base=base)


def in_shards(state, path):
    dcp.save(state, storage_writer=StorageWriter(path))


def with_h5py(state, path):
    with h5py.File(path, "w") as out:
        out.update({name: tensor.numpy() for name, tensor in state.items()})


WRITERS = [
    portackpt.save,
    with_a_base,
    in_shards,
    with_h5py,
    torch.save,
    safetensors.torch.save_file,
]


@pytest.fixture
def state():
    return {"weight": torch.randn(300, 200), "tiny": torch.randn(1, 2), "bias": torch.randn(300)}


@pytest.fixture
def view(monkeypatch):
    def install(wrapper, reader_for=recognition.reader_for):
        monkeypatch.setattr(recognition, "reader_for", lambda *a, **k: wrapper(reader_for(*a, **k)))

    return install


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
@pytest.mark.parametrize("wrapper", [Transposed, WithFirstRow])
def test_load_and_restore_see_the_view(file, state, view, write, wrapper):
    write(state, file)
    view(wrapper)
    expected = {**state, "row": state["weight"][0]}
    if wrapper is Transposed:
        expected = {name: tensor.t() for name, tensor in state.items()}
    assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    for mmap in (False, True):
        assert_equal(portackpt.load(file, foreign=True, mmap=mmap), expected)
    for dtype in (torch.float32, torch.bfloat16):
        target = {name: torch.zeros(each.shape, dtype=dtype) for name, each in expected.items()}
        portackpt.restore(target, file, foreign=True)
        assert_equal(target, {name: each.to(dtype) for name, each in expected.items()})


@pytest.mark.unjudged
@pytest.mark.parametrize(("wrapper", "path"), [(Transposed, "weight"), (WithFirstRow, "row")])
def test_damage_and_a_lost_base_are_reported_through_a_view(file, state, view, wrapper, path):
    with_a_base(state, file)
    base, row = file.with_name("base.h5"), state["weight"][0].numpy().tobytes()
    base.write_bytes(base.read_bytes().replace(row, bytes(len(row))))
    view(wrapper)
    with pytest.raises(portackpt.CorruptError, match=f"the data of {path} .*fails its checksum"):
        portackpt.load(file, select=path)
    base.unlink()
    with pytest.raises(portackpt.CorruptError, match=r"base\.h5 is missing"):
        portackpt.load(file, select=path)
