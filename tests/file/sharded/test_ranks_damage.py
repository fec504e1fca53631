"""A stranger's `.ranks` gives our own errors, and work in proportion to the file.

The files are made with the specification's writer, which checks nothing.
"""

import contextlib
import io
import random
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist
from spec.spec_writer import Group, floats, integer, text, write
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import portackpt
from portackpt import CorruptError, Error, FormatError
from portackpt._file.native import open_sealed
from portackpt._file.node import Node, nodes_under
from portackpt._file.writer import write_tree
from spec import rank_files

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("ignore::portackpt.PortackptWarning"),
]

MODULE, LIST = {"type": "module"}, {"type": "list"}


@contextlib.contextmanager
def as_rank(rank, count):
    """In a group whose other ranks do not exist, so each call is this rank's alone."""
    dist.init_process_group("fake", rank=rank, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def group(links, attrs=()):
    """With its names in the default order, so that it needs no `.order`."""
    is_numbered = all(name.isdecimal() for name in links)
    names = sorted(links, key=int if is_numbered else str.encode)
    return Group({name: links[name] for name in names}, dict(attrs))


def with_ranks(united, *own):
    ranks = Group({f".{rank}": root for rank, root in enumerate(own)})
    return {**group(united).links, ".ranks": ranks}


def small_target():
    return {"w": torch.zeros(1), "m": nn.Module(), "absent": torch.zeros(1)}


def readers(count, target=small_target, **options):
    """Each way to read a file. A path that is absent makes a rank unite its tree with the whole."""

    def restore(f):
        portackpt.restore(target(), f, strict=False, **options)

    def on(rank, size):
        def read(f):
            with as_rank(rank, size):
                restore(f)

        return read

    return {
        "load": portackpt.load,
        "alone": restore,
        "as many ranks": on(count - 1, count),
        "more ranks": on(count, count + 1),
    }


WAYS = list(readers(2))
NOT_RANKS = {
    "a value": integer(2),
    "a tensor": floats(1),
    "empty": Group(),
    "of values": Group({".0": integer(0), ".1": integer(1)}),
    "with a gap": Group({".0": Group(), ".2": Group()}),
    "with ordinary names": Group({"0": Group(), "1": Group()}),
}


@pytest.mark.parametrize("in_directory", [True, False], ids=["index", "merged"])
@pytest.mark.parametrize("name", NOT_RANKS)
def test_ranks_of_the_wrong_kind_are_refused(tmp_path, name, in_directory):
    links = {"w": floats(1), ".ranks": NOT_RANKS[name]}
    files = rank_files.directory(links, []) if in_directory else {"merged.h5": write(links)}
    for each, contents in files.items():
        (tmp_path / each).write_bytes(contents)
    for read in (*readers(2).values(), portackpt.verify):
        with pytest.raises(FormatError, match=r"\.ranks.* is not a group of groups"):
            read(tmp_path if in_directory else tmp_path / "merged.h5")


def test_each_rank_gets_its_own_from_a_file_whose_links_were_sorted_by_name(file, tmp_path):
    own = [Group({"position": integer(rank)}) for rank in range(12)]
    file.write_bytes(write(with_ranks({"position": own[0].links["position"]}, *own)))
    h5py.File(file, "r+").close()  # now h5py reads it, and lists .10 before .2
    with as_rank(2, 12):
        portackpt.restore(target := {"position": -1}, file, foreign=True)
    assert target == {"position": 2}


@pytest.mark.parametrize("value", [integer(1), floats(1), Group(), text("\n" * 9)])
def test_a_distinct_that_names_no_streams_is_refused_or_names_none(value):
    state = {"bit_generator": text("PCG64"), "has_uint32": integer(0), "uinteger": integer(0)}
    state |= {"state": Group({"inc": integer(3), "state": integer(5)}), ".distinct": value}
    contents = write({"g": group(state, {"type": "numpy_generator"})})
    target, is_text = {"g": np.random.default_rng(0)}, value.attrs == {"type": "str"}
    with as_rank(1, 2), contextlib.nullcontext() if is_text else pytest.raises(FormatError):
        portackpt.restore(target, io.BytesIO(contents))
    assert (target["g"].bit_generator.state["state"] == {"inc": 3, "state": 5}) == is_text


def _heap(count):
    """Plain values under a reserved name, which the limits on paths do not count."""
    return Group({".heap": group({str(n): integer(n) for n in range(count)})})


def _fork(node, levels, attrs=()):
    for _ in range(levels):
        node = Group({"a": node, "b": node}, dict(attrs))
    return node


def _tree(leaf, levels):
    if not levels:
        return leaf()
    return Group({name: _tree(leaf, levels - 1) for name in "ab"})


def many_ranks_and_many_links(size):
    links = {f"v{n}": integer(n) for n in range(size)}
    roots = [group({"w": floats(rank)}) for rank in range(2)]
    return with_ranks(links | roots[0].links, *roots * size)


def many_distinct_ranks_and_many_links(size):
    links, weight = {f"v{n}": integer(n) for n in range(size)}, floats(0)
    return with_ranks(links | {"w": weight}, *(group({"w": weight}) for _ in range(size)))


def many_items_on_one_heap(size):
    heap = _heap(size)
    own = [group({"d": group({str(n): heap for n in range(size)})}) for _ in range(3)]
    return with_ranks(own[0].links, *own[1:])


def many_groups_on_one_heap(size):
    heap = _heap(size)
    own = [group({f"d{n}": Group({"x": heap}) for n in range(size)}) for _ in range(3)]
    return with_ranks(own[0].links, *own[1:])


def every_pair_of_two_graphs(size):
    """One graph remembers the first half of a path, and the other the second."""
    levels, weight = size.bit_length() - 1, floats(1)
    first = _tree(lambda: _fork(Group({"w": weight}), levels), levels)
    second = _fork(_tree(lambda: Group({"w": weight}), levels), levels)
    roots = [group({"m": Group({".object": each}, MODULE)}) for each in (first, second)]
    return with_ranks(roots[0].links, *roots)


def many_groups_of_the_same_members(size):
    def root(prefix):
        members = group({str(n): text(f"{prefix}{n}") for n in range(size)}, LIST)
        one = Group({"params": members})
        groups = group({str(n): one for n in range(size)}, LIST)
        return Group({".o": Group({"param_groups": groups}, {"type": "optimizer"})})

    roots = [root("a"), root("b")]
    return with_ranks(roots[0].links, *roots)


def a_generator_of_many_paths_at_many_paths(size):
    levels, weight = size.bit_length() + 1, floats(1)

    def root(generator, is_forked):
        node = Group({"g": generator, "w": weight})
        for _ in range(levels):
            node = Group({"a": node, "b": node if is_forked else integer(0)}, MODULE)
        return Group({"m": node})

    large = [Group({"x": _fork(floats(1), levels)}, {"type": "rng"}) for _ in range(2)]
    return with_ranks(
        root(Group({}, {"type": "rng"}), True).links, *(root(g, False) for g in large)
    )


def one_text_under_many_names(size):
    def root(letter):
        long = text(letter * 200 * size)
        names = group({str(n): long for n in range(size)}, LIST)
        return Group({"m": Group({".object": Group({".parameters": names})}, MODULE)})

    roots = [root("a"), root("b")]
    return with_ranks(roots[0].links, *roots)


class _TooMuch(BaseException):
    pass


def lines_run(call, most=None):
    """How many lines of Python the call takes. It may end in one of our errors."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        if count == most:
            raise _TooMuch
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except (Error, _TooMuch):
        pass
    finally:
        sys.settrace(before)
    return count


def reading(graph, size, way):
    links = graph(size)
    contents, read = write(links), readers(len(links[".ranks"].links))[way]
    return len(contents), lambda: read(io.BytesIO(contents))


GRAPHS = [
    many_ranks_and_many_links,
    many_distinct_ranks_and_many_links,
    many_items_on_one_heap,
    many_groups_on_one_heap,
    every_pair_of_two_graphs,
    many_groups_of_the_same_members,
    a_generator_of_many_paths_at_many_paths,
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("graph", GRAPHS)
def test_work_grows_no_faster_than_the_file(graph, way):
    lines_run(reading(graph, 2, way)[1])  # for the imports
    (small, first), (large, second) = (reading(graph, size, way) for size in (64, 256))
    # The paths in one tree are bounded by the limits, and here they grow as the size does.
    most = int(1.5 * max(4, large / small) * lines_run(first))
    assert lines_run(second, most) < most


@pytest.mark.parametrize("way", WAYS)
def test_one_text_under_many_names_is_not_kept_once_for_each(way):
    lines_run(reading(one_text_under_many_names, 2, way)[1])
    size, read = reading(one_text_under_many_names, 256, way)
    tracemalloc.start()
    try:
        with contextlib.suppress(Error):
            read()
        assert tracemalloc.get_traced_memory()[1] < 30 * size
    finally:
        tracemalloc.stop()


def test_naming_the_last_ranks_damaged_tensor_walks_what_ranks_share_once():
    def verifying(size):
        shared, last = group({str(n): integer(n) for n in range(size)}), floats(123, 456)
        own = [Group({"d": shared}) for _ in range(size)]
        contents = write(with_ranks({"d": shared}, *own, Group({"w": last})))

        def verify():
            with pytest.raises(CorruptError, match="the data of w fails"):
                portackpt.verify(io.BytesIO(contents.replace(last.data, bytes(8))))

        return verify

    verifying(2)()
    most = 6 * lines_run(verifying(64))
    assert lines_run(verifying(256), most) < most


def test_naming_a_damaged_tensor_does_not_walk_a_generator_at_each_of_its_paths():
    def restoring(size):
        weight = floats(123, 456)
        contents = write(group(a_generator_of_many_paths_at_many_paths(size) | {"w": weight}).links)

        def restore():
            damaged = io.BytesIO(contents.replace(weight.data, bytes(8)))
            with pytest.raises(CorruptError, match="the data of w fails"):
                portackpt.restore({"w": torch.zeros(2)}, damaged, strict=False)

        return restore

    restoring(2)()
    most = 6 * lines_run(restoring(16))
    assert lines_run(restoring(64), most) < most


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["x", ".object", ".keys"])
def test_trees_that_differ_at_the_greatest_depth_do_not_exhaust_the_stack(name, way):
    def root(rank):
        node = Group({"w": floats(rank)})
        for level in range(246):
            node = Group({name if level % 2 else "x": node}, MODULE if level % 2 else {})
        return Group({"m": node})

    roots = [root(0), root(1)]
    with contextlib.suppress(Error):
        readers(2)[way](io.BytesIO(write(with_ranks(roots[0].links, *roots))))


def stage(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    if rank is not None:
        model[2 * rank] = nn.Identity()
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.randn(3, 2)).sum().backward()
    for parameter in model.parameters():
        parameter.grad.fill_(1)  # so that the stages agree on the layer that both have
    optimizer.step()
    own = {"position": rank or 0, "generator": np.random.default_rng(rank or 0)}
    return {"model": model, "optimizer": optimizer, "keyed": {(rank, 1): torch.ones(1)}, **own}


def _save_a_stage(directory):
    portackpt.save(stage(dist.get_rank()), directory, collective=True)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """The bytes of the file that is merged from two stages."""
    folder = tmp_path_factory.mktemp("pipeline")
    on_ranks(2, _save_a_stage, folder / "run")
    portackpt.convert(folder / "run", folder / "run.h5")
    return (folder / "run.h5").read_bytes()


TYPES = ["dict", "module", "optimizer", "list", "tuple", "value", "stateful", "rng", "sparse"]
TYPES += ["numpy_generator", "tensor_object", "reference", "str", "none", "sharded"]
NAMES = [".object", ".keys", ".tensors", ".plain", ".parameters", ".value", ".position", ".ranks"]
NAMES += [".attributes", ".distinct", "state", "param_groups", "params", "param_names", "0"]


def mutated(contents, seed):
    """A few groups that the ranks do not share get another type, or other links."""
    draw, made = random.Random(seed), {}
    with open_sealed(io.BytesIO(contents)) as file:
        for node in file.nodes:
            if node.children is None:
                made[node] = Node(
                    node.attrs, None, node.dtype, node.shape, node.nbytes, file.raw(node)
                )
            else:
                made[node] = Node(node.attrs, {n: made[each] for n, each in node.children.items()})
    nodes = list(made.values())
    nodes[-1].attrs = {}
    shared = {*nodes_under(nodes[-1].at(".ranks/.0"))} & {*nodes_under(nodes[-1].at(".ranks/.1"))}
    differing = [at for at, node in enumerate(nodes) if node.children and node not in shared]
    for at in draw.sample(differing, draw.randint(1, 3)):
        node, harm = nodes[at], draw.randrange(4)
        name = draw.choice([*node.children, draw.choice(NAMES)])
        if harm == 0:
            node.attrs = {**node.attrs, "type": draw.choice(TYPES)}
        elif harm == 1:
            node.children.pop(name, None)
        else:
            node.children[name] = draw.choice(nodes[:at])  # a later one could close a cycle
    write_tree(nodes[-1], result := io.BytesIO(), False, None)
    return result.getvalue()


@pytest.mark.slow
def test_the_sound_pipeline_restores_in_one_process_with_each_stages_keys(pipeline):
    target = {**stage(None), "keyed": {(rank, 1): torch.zeros(1) for rank in range(2)}}
    portackpt.restore(target, io.BytesIO(pipeline), exclude="position")
    assert [each.item() for each in target["keyed"].values()] == [1, 1]


def _save_what_the_ranks_describe_differently(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    weight = distribute_tensor(torch.ones(100, 100), mesh, [Shard(0)]).requires_grad_(rank == 0)
    portackpt.save({"w": weight}, folder / "flags")
    portackpt.save({"g": np.random.RandomState(rank)}, folder / "streams", collective=True)


@pytest.fixture(scope="module")
def described_differently(tmp_path_factory):
    on_ranks(2, _save_what_the_ranks_describe_differently, folder := tmp_path_factory.mktemp("two"))
    return folder


@pytest.mark.slow
def test_ranks_that_give_one_tensor_different_attributes_write_a_valid_index(described_differently):
    assert portackpt.load(described_differently / "flags")["w"].eq(1).all()


@pytest.mark.slow
def test_one_process_takes_the_first_ranks_random_state(described_differently):
    portackpt.restore(target := {"g": np.random.RandomState(9)}, described_differently / "streams")
    assert target["g"].rand() == np.random.RandomState(0).rand()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", WAYS)
def test_a_pipeline_with_a_few_wrong_nodes_gives_only_our_errors(pipeline, way):
    read, passed = readers(2, lambda: stage(None), exclude="position")[way], 0
    for seed in range(100):
        with contextlib.suppress(Error):
            read(io.BytesIO(mutated(pipeline, seed)))
            passed += 1
    assert 0 < passed < 100
