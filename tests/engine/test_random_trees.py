import collections
import contextlib
import dataclasses
import enum
import functools
import io
import json
import pathlib
import tempfile
import types
import warnings

import numpy as np
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from support.trees import assert_same, bits, round_trip

import portackpt
from portackpt.__main__ import main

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


class Plain:
    def __init__(self, held):
        self.held = held

    def method(self, *arguments):
        pass


class Pickled(Plain):
    def __getstate__(self):
        return [self.held]

    def __setstate__(self, state):
        [self.held] = state


class Stateful(Plain):
    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        pass


class Shows(Stateful):
    def state_dict(self):
        return [self.held]


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Listing(list):
    pass


class Table(collections.defaultdict):
    pass


class Tagged(str):
    pass


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    held: object


Pair = collections.namedtuple("Pair", "first second")


def holding(make):
    def attach(held):
        made = make()
        made.held = held
        return made

    return attach


def hooked(held):
    module = torch.nn.ReLU()
    module.register_forward_hook(functools.partial(Plain.method, held))
    return module


def trained(held):
    model = torch.nn.Linear(1, 1)
    optimizer = holding(lambda: torch.optim.SGD(model.parameters()))(held)
    return [model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def cyclic(held):
    made = Plain(held)
    made.itself = made
    return made


# Each puts a value in another of the places that a file has for one.
HOLDERS = [
    *(Plain, Pickled, Stateful, Shows, Frozen, hooked, trained, cyclic),
    *map(holding, [Listing, Table, collections.OrderedDict, Tagged, torch.nn.Identity]),
    holding(lambda: torch.ones(1)),
    holding(lambda: torch.nn.Parameter(torch.ones(1))),
    lambda held: Dotted(held=held),
    lambda held: Dotted(items=held),
    lambda held: types.MethodType(torch.nn.ReLU(), Plain(held)),
    lambda held: Pair(held, Colour.RED),
    lambda held: types.SimpleNamespace(held=held),
    lambda held: collections.deque([held], 2),
    lambda held: collections.UserDict(held=held),
    lambda held: collections.defaultdict(list, held=held),
    lambda held: functools.partial(max, held),
    lambda held: Plain(held).method,
    lambda held: {Plain(held): 1},
    lambda held: {Plain(held)},
    lambda held: slice(held),
    lambda held: np.array([None, Plain(held)]),
]
SECRET = "s3cr3t"
secrets = st.sampled_from(
    [
        *(SECRET, SECRET.encode(), "long " * 999 + SECRET, ["a"] * 20 + [SECRET]),
        *(["long " * 99] * 20 + [SECRET], {SECRET: 1}, {(SECRET, 1): 1}, {SECRET}),
    ]
)
rare_leaves = st.sampled_from(
    [
        *(torch.eye(2).to_sparse(), torch.Generator(), torch.float16, range(3), Colour.RED, len),
        *(np.random.default_rng(0), np.dtype("i4,U2"), np.ma.array([1, 2], mask=[0, 1])),
        *(np.array(["a", None], object), lambda: 0, portackpt.RNG()),
    ]
)


def inspected(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["inspect", *arguments]) == 0
    return out.getvalue()


@given(
    secrets,
    st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=3),
    st.recursive(leaves | rare_leaves, containers, max_leaves=3),
    st.booleans(),
)
def test_whatever_is_saved_is_read_as_data_and_inspect_shows_what_it_gives_away(
    secret, holders, other, is_alone
):
    tree = holders[0](secret) if is_alone else holders[0]([secret, other])
    for holder in holders[1:]:
        tree = holder(tree)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", portackpt.PortackptWarning)
        file = pathlib.Path(folder, "run.h5")
        try:
            portackpt.save(tree, file)
        except portackpt.UnsupportedError:
            reject()
        portackpt.load(file, rebuild=False)
        is_given_away = SECRET.encode() in file.read_bytes()
        assert (SECRET in inspected("--all", str(file))) == is_given_away
        listing = json.dumps(json.loads(inspected("--all", "--json", str(file)))["entries"])
        if "long " not in str(secret):  # JSON leaves out values of more than 4 KiB
            assert (SECRET in listing) == is_given_away


def test_a_dict_whose_items_are_its_attributes_is_a_dict_as_data():
    assert_same(round_trip(Dotted(a=1, items=2), rebuild=False), {"a": 1, "items": 2})


def test_an_optimizer_that_a_tensor_holds_has_no_state_dict_as_data():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.optimizer = torch.optim.Adam([weight])
    assert round_trip(weight, rebuild=False).optimizer == {}
