"""Shards that are missing, stale or damaged, and indexes that lie."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.sharding import cause, grid, load, load_box, save_cut, shards_of
from torch.distributed.checkpoint import CheckpointException

import portackpt
from portackpt import CorruptError, FormatError, LimitError, UnsupportedError, _core
from portackpt._file import atoms
from portackpt._file.node import Node
from portackpt._file.writer import write_tree

pytestmark = pytest.mark.unjudged

ROWS = {"w": grid([0, 2, 4], [0, 3])}


def flip(path, dataset, element):
    with h5py.File(path) as file:
        offset = file[dataset].id.get_offset() + element * file[dataset].dtype.itemsize
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def _from_another_save(shard):
    other = save_cut({"w": torch.zeros(4, 3)}, shard.parent.parent / "other", ROWS)
    shutil.copy(shards_of(other)[1], shard)


HARMS = {
    "lacks": lambda shard: shard.unlink(),
    "is stale: another save": _from_another_save,
    "is stale: another save or rank": lambda shard: shutil.copy(shards_of(shard.parent)[0], shard),
    "cut short": lambda shard: shard.write_bytes(shard.read_bytes()[:-50]),
    "more data": lambda shard: shard.write_bytes(b""),
    "not HDF5": lambda shard: shard.write_bytes(500 * b"x"),
    "lost its seal": lambda shard: h5py.File(shard, "r+").close(),
    "w in the shard .* fails its checksum": lambda shard: flip(shard, "w@2,0", 1),
}


@pytest.mark.parametrize("complaint", HARMS)
def test_a_harmed_shard_is_named(directory, complaint):
    shard = shards_of(save_cut({"w": torch.randn(4, 3)}, directory, ROWS))[1]
    HARMS[complaint](shard)
    errors = []
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(CorruptError, match=complaint) as raised:
            read(directory)
        errors.append(raised.value)
    target = {"w": torch.ones(4, 3)}
    with pytest.raises(CorruptError, match=complaint):
        portackpt.restore(target, directory)
    assert target["w"].eq(1).all()
    with pytest.raises(CheckpointException, match=complaint) as raised:
        load(target, directory)
    for error in (*errors, cause(raised)):
        assert type(error) is CorruptError
        assert str(error).startswith(f"{directory}: ")
        assert shard.name in str(error)
        assert shards_of(directory)[0].name not in str(error)


@pytest.mark.parametrize(
    ("box", "needed"),
    [
        (np.s_[1:2, 0:4], {4, 5, 6, 7}),  # a run of rows
        (np.s_[0:3, 1:2], {1, 5, 9}),  # a column
        (np.s_[1:3, 0:3], {4, 5, 6, 8, 9, 10}),
    ],
)
def test_a_rank_reads_and_verifies_only_the_blocks_that_it_needs(directory, box, needed):
    width = _core.BLOCK_SIZE // 4
    tensor = torch.randn(3, 4 * width)
    box = box[0], slice(box[1].start * width + 5, box[1].stop * width - 5)
    [shard] = shards_of(save_cut({"w": tensor}, directory, {}, count=1))
    for block in set(range(12)) - needed:
        flip(shard, "w@0,0", block * width)
    assert torch.equal(load_box(directory, "w", box, torch.empty(tensor[box].shape)), tensor[box])
    flip(shard, "w@0,0", max(needed) * width + 9)
    with pytest.raises(CheckpointException, match="fails its checksum"):
        load_box(directory, "w", box, torch.empty(tensor[box].shape))


def test_verify_false_takes_damaged_bytes(directory):
    save_cut({"w": torch.zeros(4, 3, dtype=torch.int32)}, directory, ROWS)
    flip(shards_of(directory)[1], "w@2,0", 1)
    loaded = load({"w": torch.empty(4, 3, dtype=torch.int32)}, directory, verify=False)
    assert loaded["w"].nonzero().tolist() == [[2, 1]]


def test_a_directory_that_is_no_checkpoint_says_what_it_is(directory):
    index = save_cut({"w": torch.randn(4, 3)}, directory, ROWS) / "index.h5"
    index.write_bytes(index.read_bytes()[:-9])
    with pytest.raises(CorruptError, match=r"the index index\.h5 is damaged"):
        portackpt.load(directory)
    portackpt.save({"a": 1}, index)
    with pytest.raises(FormatError, match="a checkpoint of its own"):
        portackpt.load(directory)
    index.unlink()
    with pytest.raises(CorruptError, match="the save did not finish"):
        portackpt.load(directory)
    for shard in shards_of(directory):
        shard.rename(directory / ".metadata")
    with pytest.raises(FormatError, match=r"\.metadata: this was not written by torch"):
        portackpt.load(directory)


def _array(values, dtype):
    array = np.array(values, dtype)
    return atoms.dataset("ndarray", dtype, array.shape, array.tobytes())


def _tensor(root, boxes=None, shards=None, **attrs):
    node = root.get("w")
    node.attrs = {**node.attrs, **attrs}
    if boxes is not None:
        node.children["boxes"] = _array(boxes, "int64")
    if shards is not None:
        node.children["shards"] = _array(shards, "uint32")


def _column(root, name, change):
    table = root.get(".shards")
    table.children[name] = atoms.text("str", change(table.get(name).data.decode()))


def _rows(*chunks):
    return lambda root: _tensor(root, [[[at, 0], [count, 3]] for at, count in chunks])


def _files(change):
    return lambda root: _column(root, "files", change)


def _declared(rows):
    halves = [[[0, 0], [2, 3]], [[2, 0], [rows - 2, 3]]]
    return lambda root: _tensor(root, halves, shape=(rows, 3))


def _boxes_in_a_shard(root):
    """The first tensor stands for a dataset that could be the second one's boxes."""
    second = Node(root.get("w").attrs, {**root.get("w").children, "boxes": root.get("w")})
    root.children["step"] = second
    _tensor(root, [[[0, 0, 0], [2, 2, 2]]], [0], dtype="int64", shape=(2, 2, 2))


LIES = [
    (_boxes_in_a_shard, FormatError, "one box and one shard"),
    (_files(lambda text: "../" + text), FormatError, "not a shard's name"),
    (_files(lambda text: "/" + text), FormatError, "not a shard's name"),
    (_files(lambda text: text + "/.."), FormatError, "not a shard's name"),
    (_files(lambda text: "\n".join(2 * text.split()[:1])), FormatError, "twice"),
    (_rows((0, 2), (1, 2)), FormatError, "overlap or leave a gap"),
    (_rows((0, 3), (2, 2)), FormatError, "overlap or leave a gap"),
    (_rows((0, 1), (2, 2)), FormatError, "overlap or leave a gap"),
    (_rows((0, 2), (2, 3)), FormatError, "outside"),
    (_rows((-1, 3), (2, 2)), FormatError, "outside"),
    (_rows((0, 2), (2**63 - 1, 2**63 - 1)), FormatError, "outside"),
    (_rows((0, 6), (6, -2)), FormatError, "empty"),
    (_rows((0, 4)), FormatError, "one box and one shard"),
    (_rows((0, 1), (1, 3)), FormatError, r"lacks the float32\[1, 3\] 'w@0,0'"),
    (lambda root: _tensor(root, shards=[0, 2]), FormatError, "not listed"),
    (lambda root: _tensor(root, shards=[1, 0]), FormatError, "lacks the float32"),
    (lambda root: _tensor(root, dtype="int32"), FormatError, "lacks the int32"),
    (lambda root: _tensor(root, dtype="string"), UnsupportedError, "unknown dtype"),
    (lambda root: _tensor(root, shape=(-4, 3)), FormatError, "lacks a dtype or a shape"),
    (_declared(2**40), CorruptError, "more data in the shard"),
    (_declared(2**62), LimitError, "larger than the format allows"),
    (lambda root: _column(root, "paths", lambda _: "x\nstep"), FormatError, "has no node"),
    (lambda root: _column(root, "paths", lambda _: "w/boxes\nstep"), FormatError, "leaves out"),
    (lambda root: _column(root, "keys", lambda _: "w"), FormatError, "as many keys"),
    (lambda root: root.children.pop(".shards"), FormatError, "table"),
    (lambda root: root.get(".shards").children.pop("files"), FormatError, "not a text"),
]


@pytest.mark.parametrize(("lie", "error", "complaint"), LIES)
def test_an_index_that_lies_is_refused(directory, lie, error, complaint):
    index = save_cut({"w": torch.randn(4, 3), "step": 1}, directory, ROWS) / "index.h5"
    nodes = _core.SealedFile(bytes(index)).nodes(Node)
    for node in nodes:
        node.id = None
    nodes[-1].attrs = {"required_features": "shards"}
    lie(nodes[-1])
    write_tree(nodes[-1], index, False, None)
    with pytest.raises(error, match=complaint):
        portackpt.load(directory)


@st.composite
def _cuttings(draw):
    """A box that was cut again and again, and then perhaps had one piece moved."""
    shape = tuple(draw(st.lists(st.integers(1, 5), max_size=3)))
    boxes = [np.array([[0] * len(shape), shape], np.int64)]
    for _ in range(draw(st.integers(0, 8)) if shape else 0):
        box, dim = draw(st.sampled_from(boxes)), draw(st.integers(0, len(shape) - 1))
        if box[1, dim] > 1:
            rest, kept = box.copy(), draw(st.integers(1, int(box[1, dim]) - 1))
            box[1, dim] = kept
            rest[:, dim] += [kept, -kept]
            boxes.append(rest)
    if draw(st.booleans()):
        box = draw(st.sampled_from(boxes))
        box[0] = [draw(st.integers(0, int(room))) for room in np.array(shape) - box[1]]
    return shape, np.stack(boxes)


@given(_cuttings())
def test_chunks_pass_exactly_when_they_hold_each_element_once(cutting):
    shape, boxes = cutting
    counts = np.zeros(shape, int)
    for start, size in boxes:
        counts[tuple(map(slice, start, start + size))] += 1
    assert (_core.tiling_flaw(shape, boxes.tolist()) is None) == bool((counts == 1).all())
