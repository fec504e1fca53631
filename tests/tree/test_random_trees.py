import collections
import io

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from support.trees import assert_same, bits, round_trip

import portackpt

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64]

text = st.text(st.characters(exclude_categories=()) | st.sampled_from("./%@=~\0"), max_size=6)
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), text, st.binary()
)
keys = st.recursive(scalars, lambda inner: st.tuples(inner, inner), max_leaves=3)


@st.composite
def views(draw, base):
    view = base.permute(draw(st.permutations(range(base.dim()))))
    return view[
        tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 2))) for _ in base.shape)
    ]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    size = torch.Size(shape).numel() * dtype.itemsize
    raw = bytearray(draw(st.binary(min_size=size, max_size=size)))
    return torch.frombuffer(raw, dtype=dtype).reshape(shape).clone()


def containers(inner):
    return st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(collections.deque),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(text, inner, max_size=4).map(collections.OrderedDict),
        inner.map(lambda shared: [shared, shared]),
    )


leaves = st.one_of(
    scalars,
    tensors().flatmap(views),
    np_st.arrays(np_st.scalar_dtypes(), np_st.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sets(st.integers() | text, max_size=20),
    st.sampled_from([st.integers(), st.floats(), text]).flatmap(
        lambda item: st.lists(item, min_size=15, max_size=18)
    ),
    st.datetimes(),
)


@given(st.lists(st.recursive(leaves, containers, max_leaves=12), min_size=3, max_size=6))
def test_a_random_tree_comes_back_and_saves_to_the_same_bytes_again(tree):
    first, second = io.BytesIO(), io.BytesIO()
    portackpt.save(tree, first)
    loaded = portackpt.load(io.BytesIO(first.getvalue()))
    assert_same(loaded, tree)
    portackpt.save(tree, second)
    assert first.getvalue() == second.getvalue()


@given(st.data())
def test_random_views_see_a_write_to_their_base_as_the_originals_do(data):
    base = torch.zeros(4, 5, 6)
    tree = [*data.draw(st.lists(views(base), min_size=1, max_size=4)), base]
    loaded = round_trip(tree)
    for each in (tree, loaded):
        each[-1].copy_(torch.from_numpy(np.arange(120.0)).view(4, 5, 6))
    assert [bits(view) for view in loaded] == [bits(view) for view in tree]
