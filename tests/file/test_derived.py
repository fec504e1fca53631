"""Derived datasets have the bytes that torch gives for the same operations, in any range or box."""

import math
import random

import numpy as np
import pytest
import safetensors.torch
import torch

import portackpt
from portackpt._backends.hub.tracing import Traced
from portackpt._file.derived import boxes
from portackpt._file.derived.arrays import Joined, Narrowed, Permuted, Reshaped, Stored
from portackpt._file.share import Share
from portackpt._formats import open_file

SHAPE = (4, 6, 10)


def step(rng, shape):
    """A random operation for a tensor of this shape."""
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start = rng.randrange(shape[dim])
    size = rng.randint(1, shape[dim] - start)
    factor = rng.choice([n for n in range(1, 7) if math.prod(shape) % n == 0])
    return rng.choice(
        [
            lambda t: t.transpose(dim, other),
            lambda t: t.narrow(dim, start, size),
            lambda t: t.chunk(2, dim)[-1],
            lambda t: t.reshape(factor, -1),
            lambda t: t.reshape(-1, 1, factor).squeeze(1),
            lambda t: torch.cat([t, t.narrow(dim, start, size)], dim),
            lambda t: torch.stack(t.unsqueeze(0).unbind(dim + 1)[::-1], -1),
            lambda t: torch.stack([t.new_zeros(t.shape), t], dim),
            lambda t: t[[start % shape[0], 0]],
            lambda t: t[..., ::2],
        ]
    )


def raw(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()


@pytest.mark.parametrize(("scratch", "run"), [(4 << 20, 64 << 10), (64, 24)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.complex128])
def test_any_chain_of_operations_gives_what_torch_gives(file, monkeypatch, dtype, scratch, run):
    monkeypatch.setattr(boxes, "_SCRATCH", scratch)
    monkeypatch.setattr(boxes, "_SHORTEST_RUN", run)
    monkeypatch.setattr(boxes, "_SMALL_MATRIX", 3)
    portackpt.save({"w": (whole := torch.arange(1, 241).view(SHAPE).to(dtype))}, file)
    rng = random.Random(0)
    with open_file(file) as opened:
        for _ in range(40):
            expected, traced = whole, Traced.of(Stored(opened.root.get("w")))
            for _ in range(rng.randint(1, 5)):
                operation = step(rng, tuple(expected.shape))
                expected, traced = operation(expected), operation(traced)
            node, data = opened.derive(traced.array), raw(expected).tobytes()
            assert (node.shape, opened.raw(node)) == (expected.shape, data)
            opened.check([node])
            start = rng.randrange(len(data))
            size = rng.randint(0, len(data) - start)
            assert opened.raw(node, start, size) == data[start : start + size]
            first = tuple(map(rng.randrange, node.shape))
            sizes = tuple(rng.randint(1, n - at) for n, at in zip(node.shape, first, strict=True))
            box = tuple(slice(at, at + n) for at, n in zip(first, sizes, strict=True))
            part = opened.part(node, Share(first, sizes))
            assert opened.raw(part) == raw(expected[box]).tobytes()


def test_damage_is_found_without_reading_and_named_by_its_stored_path(file):
    portackpt.save({"a": torch.zeros(300, 40), "b": torch.full((300, 40), 7.0)}, file)
    data = bytearray(file.read_bytes())
    data[data.index(raw(torch.full((64,), 7.0)).tobytes()) + 100] ^= 1
    file.write_bytes(data)
    with open_file(file) as opened:
        both = Joined([Permuted(Stored(opened.root.get(key)), (1, 0)) for key in "ab"], 0)
        opened.check([opened.derive(Narrowed(both, 0, 0, 40))])
        for use in opened.raw, lambda node: opened.check([node]):
            with pytest.raises(portackpt.CorruptError, match="the data of b fails"):
                use(opened.derive(both))


def test_what_does_not_fit_or_computes_is_refused(tmp_path):
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(2, 3, dtype=torch.int32)}
    safetensors.torch.save_file(tensors, tmp_path / "w.safetensors")
    with open_file(tmp_path / "w.safetensors") as opened:
        a, b = (Stored(opened.root.get(key)) for key in "ab")
    with pytest.raises(ValueError, match=r"float32\[2, 3\] and int32\[2, 3\] cannot be joined"):
        Joined([a, b], 0)
    with pytest.raises(ValueError, match="has no range 2:4"):
        Narrowed(a, 1, 2, 2)
    with pytest.raises(ValueError, match="cannot be reshaped to"):
        Reshaped(a, (4,))
    with pytest.raises(NotImplementedError, match="computes new values with mul"):
        Traced.of(a) * 2


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("shape", [(63, 65), (64, 64), (200, 131), (3, 72, 2, 80), (1024, 1040)])
def test_the_core_transposes_as_numpy_does(file, dtype, shape):
    values = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
    portackpt.save({"w": values}, file)
    axes = (0, 3, 2, 1) if len(shape) == 4 else (1, 0)
    with open_file(file) as opened:
        node = opened.derive(Permuted(Stored(opened.root.get("w")), axes))
        assert opened.raw(node) == values.transpose(axes).tobytes()
