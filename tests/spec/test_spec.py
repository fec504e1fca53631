import collections
import datetime
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from spec.spec_values import at, state_dict_of, value_of
from support.kinds import TYPES
from torch import nn

import portackpt
from portackpt import _core
from portackpt._file import atoms
from spec import spec_reader

FORMAT = (Path(__file__).parents[2] / "spec/format.md").read_text(encoding="utf-8")
LIBRARIES = (Path(__file__).parents[2] / "spec/libraries.md").read_text(encoding="utf-8")
MENTIONED = set(re.findall(r"`([^`]+)`", FORMAT + LIBRARIES))


def saved(tree, **options):
    file = io.BytesIO()
    portackpt.save(tree, file, **options)
    return file.getvalue()


def root_of(tree, **options):
    """Also checks that the file uses no word that the specification lacks."""
    nodes = spec_reader.read(saved(tree, **options))
    for node in nodes:
        reserved = {name for name in node.links if name.startswith(".")}
        assert {*node.attrs, *reserved, node.attrs.get("type", "dict")} <= MENTIONED
    return nodes[-1]


def assert_holds(node, tensor):
    assert (f"torch.{node.dtype}", node.shape) == (str(tensor.dtype), tuple(tensor.shape))
    assert node.data == tensor.detach().numpy().tobytes()


def test_the_checksums_give_the_values_that_the_specification_states():
    assert spec_reader.crc32c(b"123456789") == 0xE3069283
    assert spec_reader.lookup3(b"Four score and seven years ago") == 0x17770551


def test_every_type_and_dtype_of_the_library_is_specified():
    assert {*TYPES, *atoms.DECODERS, *_core.DTYPES} - MENTIONED == set()


def test_plain_values_keep_their_type_and_order():
    tree = {
        "z": [None, ..., True, -(2**63), -(2**80), -0.0, 1 + 2j, b"\0x", (), {3}],
        "text": ["", "größe", "a\0b", "\udc80", "long" * 2000],
        "packed": [[True] * 16, list(range(20)), (0.5,) * 16, [1j] * 16, ["a", "", "bc"] * 6],
        "keys": dict.fromkeys(["a/b", "", ".", "@1", "5%", "\n\udc80", "1", 2, -3, None, True], 0),
        "labels": {(1, "a"): 1, 2.5: 2, 2**70: 3, "k" * 5000: 4},
    }
    assert repr(value_of(root_of(tree))) == repr(tree)


def test_a_root_that_is_no_container_and_metadata():
    root = root_of(7, metadata={"run": "a"})
    assert (value_of(root), value_of(root.links[".metadata"])) == (7, {"run": "a"})
    assert (root.attrs["format"], root.attrs["format_version"]) == ("portackpt", 1)


def test_records_hold_their_fields():
    tree = [range(1, 9, 2), datetime.date(2020, 2, 29), torch.float16, collections.deque([1], 4)]
    root = root_of(tree)
    assert value_of(root)[:3] == [
        ("range", {"start": 1, "stop": 9, "step": 2}),
        ("date", {"year": 2020, "month": 2, "day": 29}),
        ("torch_constant", "float16"),
    ]
    assert value_of(at(root, "3/.maxlen")) == 4


def test_a_named_tuple_lists_its_fields():
    root = root_of(collections.namedtuple("Point", "y x")(1, 2))
    assert (value_of(root), value_of(root.links[".fields"])) == ((1, 2), ["y", "x"])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", [name for name in _core.DTYPES if hasattr(torch, name)])
def test_every_dtype_keeps_its_bits(name):
    raw = (torch.arange(48) % (2 if name == "bool" else 251)).to(torch.uint8)
    tensor = raw.view(getattr(torch, name))
    node = value_of(root_of(tensor))
    assert (node.dtype, node.shape, node.data) == (name, tensor.shape, raw.numpy().tobytes())


def test_tensors_hold_their_logical_values():
    tree = {
        "several blocks": torch.randn(140_000),
        "transposed": torch.randn(3, 4).T,
        "scalar": torch.tensor(1),
        "empty": torch.zeros(2, 0),
        "deep": torch.randn([1] * 39 + [2]),
    }
    nodes = value_of(root_of({**tree, "array": np.asfortranarray([[1, 2], [3, 4]], np.int8)}))
    for name, tensor in tree.items():
        assert (nodes[name].shape, nodes[name].attrs["device"]) == (tensor.shape, "cpu")
        assert nodes[name].data == tensor.flatten().numpy().tobytes()
    assert nodes["transposed"].attrs["strides"] == (1, 4)
    assert (nodes["array"].data, nodes["array"].attrs["order"]) == (b"\1\2\3\4", "F")


def test_ties_views_and_cycles():
    base = torch.randn(10)
    tree = {"a": base, "same": base, "twin": base.detach(), "view": base[4:6]}
    tree["loop"] = loop = []
    loop.append(loop)
    root = root_of(tree)
    assert root.links["a"] is root.links["same"] is root.links["twin"]
    assert list(root.links[".tensors"].links) == ["twin"]
    view = root.links["view"]
    assert_holds(view, base[4:6])
    assert view.attrs["storage"] == root.links["a"].attrs["storage"]
    assert view.attrs["storage_offset"] - root.links["a"].attrs["storage_offset"] == 4
    assert value_of(at(root, "loop/0")) == ("reference", "loop")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors_are_groups_of_dense_ones():
    sparse = torch.eye(3).to_sparse_csr()
    quantized = torch.quantize_per_tensor(torch.tensor([1.0, 2.0, 3.0]), 1.0, 2, torch.quint4x2)
    root = root_of({"s": sparse, "q": quantized})
    assert (root.links["s"].attrs["layout"], root.links["s"].attrs["shape"]) == ("csr", (3, 3))
    assert_holds(at(root, "s/crow_indices"), sparse.crow_indices())
    packed = at(root, "q/values").data
    assert [packed[0] & 15, packed[0] >> 4, packed[1] & 15] == [3, 4, 5]
    assert_holds(at(root, "q/zero_point"), torch.tensor(2))


def test_a_module_is_its_state_dict_and_optimizer_state_lies_under_the_smallest_path():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model.wiring = torch.arange(3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    root = root_of({"o": optimizer, "m": model, "s": scheduler, "rng": portackpt.RNG()})

    entries = state_dict_of(root.links["m"])
    assert list(entries) == list(model.state_dict())
    for key, tensor in model.state_dict().items():
        assert_holds(entries[key], tensor)
    assert_holds(at(root, "m/wiring"), model.wiring)
    assert at(root, "m/1").attrs["version"] == model[1]._version

    [group] = value_of(at(root, "o/param_groups"))
    assert group["lr"] == 0.25
    assert group["params"] == ["m/" + n.replace(".", "/") for n, _ in model.named_parameters()]
    for member, parameter in zip(group["params"], model.parameters(), strict=True):
        assert_holds(at(root, f"o/state/{member}/exp_avg"), optimizer.state[parameter]["exp_avg"])
    assert value_of(at(root, "s/last_epoch")) == scheduler.last_epoch


@pytest.mark.parametrize("offset", [30, 57, 64, 200, -20])
def test_the_reader_notices_damage_in_each_part_of_a_file(offset):
    file = bytearray(saved({"w": torch.ones(16)}))
    file[offset] ^= 1
    with pytest.raises(AssertionError, match="a checksum fails"):
        spec_reader.read(bytes(file))
