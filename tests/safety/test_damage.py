"""Damage gives the exact original or an error, and spares what it did not touch."""

import collections
import io

import numpy as np
import pytest
import torch
from support.trees import assert_same

import portackpt
from portackpt import _core
from spec import spec_reader

pytestmark = pytest.mark.filterwarnings("ignore:(Sparse|torch.quantize)")


def tree_of_each_feature():
    """Most datasets fill their 64 bytes, since a flip in padding costs a whole load."""
    model = torch.nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    model.zero_grad()
    base, loop = torch.randn(32), []
    loop.append(loop)
    return {
        "model": model,
        "optimizer": optimizer,
        "blocks": base,
        "tied": base,
        "twin": base.detach(),
        "view": base[8:24].view(4, 4).T,
        "deep": torch.randn([1] * 32 + [31]).bfloat16(),
        "sparse": torch.randn(8, dtype=torch.float64).to_sparse(),
        "empty": torch.ones(0, dtype=torch.complex64),
        "array": np.array([True, False]),
        "packed": ["a", "bc"] * 8,
        (1,): loop,
    }


@pytest.fixture
def sound(monkeypatch):
    """The tree, and the bytes of its file, in which a tensor has two blocks."""
    monkeypatch.setattr(_core, "BLOCK_SIZE", 64)
    tree, file = tree_of_each_feature(), io.BytesIO()
    portackpt.save(tree, file, metadata={"run": 1})
    return tree, file.getvalue()


def padding_of(file):
    stored = [node for node in spec_reader.read(file) if "first_block" in node.attrs]
    covered = {node.address + i for node in stored for i in range(len(node.data))}
    return set(range(64, max(covered))) - covered


def refusal(read, file):
    try:
        read(io.BytesIO(file))
    except portackpt.Error as error:
        return type(error)
    return None


def check_flips(tree, file, bits_of):
    padding, damaged = padding_of(file), bytearray(file)
    assert padding
    for at in range(len(file)):
        for bit in bits_of(at):
            damaged[at] ^= 1 << bit
            expected = None if at in padding else portackpt.CorruptError
            assert refusal(portackpt.verify, damaged) is expected, (at, bit)
            if expected:
                assert refusal(portackpt.load, damaged) is expected, (at, bit)
            else:
                assert_same(portackpt.load(io.BytesIO(damaged)), tree)
            damaged[at] = file[at]


def test_flips_throughout_the_file_are_reported_unless_they_hit_padding(sound):
    check_flips(*sound, lambda at: [at % 8] if at % 9 == 0 else [])


@pytest.mark.slow
def test_every_flipped_bit_is_reported_unless_it_is_padding(sound):
    check_flips(*sound, lambda at: range(8))


@pytest.mark.slow
def test_every_truncation_is_reported(sound):
    _, file = sound
    unsealed = len(file) - 40
    expected = collections.defaultdict(lambda: portackpt.CorruptError)
    expected[0] = expected[unsealed] = portackpt.FormatError
    for size in range(len(file)):
        for read in (portackpt.load, portackpt.verify):
            assert refusal(read, file[:size]) is expected[size], size


@pytest.mark.parametrize("mmap", [False, True])
def test_verify_names_the_damaged_tensors_and_select_reads_the_rest(file, mmap):
    layers = {name: {"w": torch.randn(70_000), "b": torch.randn(3)} for name in ("x", "y", "z")}
    portackpt.save({"layers": layers, "step": 3}, file)
    data = bytearray(file.read_bytes())
    for tensor in (layers["x"]["b"], layers["z"]["w"][-4:]):
        data[data.index(tensor.numpy().tobytes())] ^= 1
    file.write_bytes(data)

    for read in (portackpt.verify, lambda f: portackpt.load(f, mmap=mmap)):
        with pytest.raises(portackpt.CorruptError, match="of layers/x/b, layers/z/w fails"):
            read(file)
    rest = portackpt.load(file, select=["layers/x/w", "layers/y", "layers/z/b", "step"], mmap=mmap)
    with portackpt.open(file) as checkpoint:  # the first block of z/w is sound
        assert_same(checkpoint.tensor("layers/z/w", slice(100)), layers["z"]["w"][:100])
    del layers["x"]["b"], layers["z"]["w"]
    assert_same(rest, {"layers": layers, "step": 3})
