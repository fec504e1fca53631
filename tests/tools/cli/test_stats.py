"""`inspect --stats` and `Checkpoint.stats`, against torch and NumPy in float64."""

import dataclasses
import io
import json
import math
import tracemalloc
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from support import forging
from support.processes import run_python
from support.sharding import grid, save_cut
from support.subclasses import scaled
from torch import nn

import portackpt
from portackpt._core import DTYPES
from portackpt._tools.stats import batches, composite

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("error::RuntimeWarning:portackpt"),
    pytest.mark.filterwarnings("ignore:Sparse .* beta state|torch.quantize_per_tensor"),
]

NAN, INF = math.nan, math.inf
FIGURES = ("min", "max", "mean", "norm", "nans", "infs")
t = torch.tensor


@pytest.fixture(params=["whole", "in pieces"])
def _pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(batches, "PIECE", 256)
        monkeypatch.setattr(batches, "STRETCH", 64)
        monkeypatch.setattr(composite, "PLACES", 13)


def stats_of(tree, select=None):
    stream = io.BytesIO()
    portackpt.save(tree, stream)
    stream.seek(0)
    with portackpt.open(stream) as checkpoint:
        return checkpoint.stats(select)


def figures(value):
    [found] = stats_of({"x": value})
    assert (found.path, found.shape) == ("x", tuple(value.shape))
    return tuple(getattr(found, name) for name in FIGURES)


def expected(values, rel=1e-12):
    """Of float64 or complex128 values, as torch has it."""
    values = torch.as_tensor(values).flatten()
    finite = values[values.isfinite()]
    finite = finite.abs() if finite.is_complex() else finite
    nans, infs = values.isnan(), values.isinf() & ~values.isnan()
    found = finite.min(), finite.max(), finite.mean(), finite.norm(), nans.sum(), infs.sum()
    return pytest.approx(tuple(each.item() for each in found), rel=rel, abs=1e-14)


def noise(count):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(0)).byte()


BYTES = torch.cat([torch.arange(256).byte(), noise(1792)])
NARROW = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)]
BITS = [name for name in DTYPES if name.startswith("bits")]
SPECIAL = [*NARROW, *BITS, "string", "bool", "float4_e2m1fn_x2", "bcomplex32"]
SPECIAL += ["float64", "complex128"]  # random bits would overflow torch's own norm


def forged(dtype, raw):
    """Some dtypes are in neither this torch nor this ml_dtypes."""
    root = forging.nodes_of({"x": raw})
    root.at("x").dtype, root.at("x").shape = dtype, (len(raw) // DTYPES[dtype][0],)
    stream = io.BytesIO()
    forging.write(root, stream)
    stream.seek(0)
    [found] = portackpt.open(stream).stats()
    assert found.dtype == dtype
    return dataclasses.astuple(found)[3:]


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("name", [name for name in DTYPES if name not in SPECIAL])
def test_random_bits_of_each_dtype(name):
    if hasattr(torch, name):
        saved = BYTES.view(getattr(torch, name))
        wide = saved.to(torch.complex128 if saved.is_complex() else torch.float64)
    else:
        dtype = getattr(ml_dtypes, name)
        saved = (BYTES.numpy() & (1 << ml_dtypes.finfo(dtype).bits) - 1).view(dtype)
        wide = saved.astype(np.float64)
    assert figures(saved) == expected(wide, rel=1e-9)


@pytest.mark.parametrize("name", NARROW)
def test_narrow_integers_lie_in_the_lowest_bits(name):
    count = 1 << int(name[-1])
    values = torch.arange(count) - (count // 2 if name[0] == "i" else 0)
    for raw in values.byte(), values.byte() & count - 1:
        assert forged(name, raw) == expected(values.double())


def test_packed_floats_and_pairs_of_bfloat16():
    nibbles = np.array([1, 7, 10, 3, 0, 12], np.uint8)
    packed = torch.from_numpy(nibbles[::2] | nibbles[1::2] << 4)
    wide = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    assert forged("float4_e2m1fn_x2", packed) == expected(wide)
    halves = BYTES.view(torch.bfloat16)
    assert forged("bcomplex32", BYTES) == expected(halves.double().view(torch.complex128))


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("dtype", ["f8", "c16", "?", ">f4", ">i2", ">c8", "g", "G"])
def test_arrays_of_any_width_and_byte_order(dtype):
    values = np.random.default_rng(0).normal(3, 9, (30, 20)).round() * (np.arange(20) > 2)
    if np.dtype(dtype).kind in "fc":
        values[3, 4:9] = NAN, INF, -INF, NAN, INF
    if np.dtype(dtype).kind == "c":
        values = values.view(np.complex128)
    saved = values.astype(dtype).T
    assert figures(saved) == expected(saved.astype(values.dtype))
    assert figures(saved[0, 1]) == expected(np.array(saved[0, 1], values.dtype))


def test_the_ends_of_integers_are_exact():
    assert figures(t([2**63 - 1, -(2**63) + 1]))[:2] == (-(2**63) + 1, 2**63 - 1)
    assert figures(np.array([2**64 - 1, 2**64 - 2], np.uint64))[:2] == (2**64 - 2, 2**64 - 1)


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("exponent", [-1060, -600, -340, -330, 320, 335, 600, 1010])
@pytest.mark.parametrize("phase", [1, 1j])
def test_sums_neither_overflow_nor_vanish(exponent, phase):
    values = np.random.default_rng(0).integers(-20, 100, 999).astype(np.float64)
    plain = np.abs(values) if phase == 1j else values
    found = figures(np.ldexp(values, exponent) * phase)[:4]
    wanted = np.ldexp([plain.min(), plain.max(), plain.mean(), np.linalg.norm(plain)], exponent)
    assert found == pytest.approx(tuple(wanted), rel=1e-12, abs=5e-324)


@pytest.mark.usefixtures("_pieces")
def test_pieces_of_very_different_sizes_add_up():
    values = np.repeat([1e-300, 0, 1e300, 1, -3e299], 16)
    assert figures(values)[2:4] == pytest.approx((values.mean(), math.hypot(*values)), rel=1e-12)


def test_a_figure_beyond_float64_is_no_infinite_element():
    assert figures(np.full(4, 1.5e308)) == (1.5e308, 1.5e308, 1.5e308, INF, 0, 0)
    found = figures(np.array([1.5e308 + 1.5e308j, 0]))
    assert found == pytest.approx((0, INF, abs(0.75e308 + 0.75e308j), INF, 0, 0))


def test_without_finite_elements_there_are_only_counts():
    for empty in torch.ones(0, 3), np.ones(0, int), torch.ones(0, 2).to_sparse():
        assert figures(empty) == (None, None, None, None, 0, 0)
    assert figures(t([NAN, -INF, INF])) == (None, None, None, None, 1, 2)


def test_what_holds_no_numbers_is_listed_without_figures():
    tree = {name: noise(4).view(getattr(torch, name)) for name in BITS}
    tree |= {"lazy": nn.UninitializedBuffer(), "text": np.array(["a"])}
    tree |= {"fields": np.zeros(2, "f4,i4"), "days": np.zeros(2, "M8[D]"), "any": np.array([None])}
    found = stats_of({**tree, "plain": [NAN] * 20, "bytes": b"abc"})
    assert [each.path for each in found] == list(tree)
    assert {getattr(each, name) for each in found for name in FIGURES} == {None}


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_sparse_tensor_counts_its_zeros(layout, share):
    torch.manual_seed(0)
    dense = (torch.rand(12, 8, 3) + 1) * (torch.rand(12, 8, 1) < share)
    if share:
        dense[0, 0] = t([NAN, INF, 5])
    blocks = (2, 2) if layout[0] == "b" else None
    form = getattr(torch, f"sparse_{layout}")
    saved = dense.to_sparse(layout=form, blocksize=blocks, dense_dim=1)
    assert figures(saved) == expected(dense.double())


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool, torch.complex64])
@pytest.mark.parametrize(("sparse", "dense"), [((9, 7), ()), ((30,), (5,)), ((), (2, 9))])
def test_values_at_one_place_of_an_uncoalesced_tensor_add_up(dtype, sparse, dense):
    torch.manual_seed(0)
    indices = (torch.rand(len(sparse), 50) * t(sparse).reshape(-1, 1)).long()
    values = torch.randint(-99, 99, (50, *dense)).to(dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    saved, judge = (
        torch.sparse_coo_tensor(indices, each, sparse + dense, check_invariants=True)
        for each in (values, values.to(wide if dtype.is_floating_point else dtype))
    )
    assert figures(saved) == expected(judge.to_dense().to(wide))


def test_a_vast_sparse_tensor_costs_only_its_values():
    indices, values = t([[5, 2**30, 5, 7, 7], [1, 0, 1, 0, 0]]), t([1.0, -4, 2, INF, -INF])
    saved = torch.sparse_coo_tensor(indices, values, (2**31, 2**31), check_invariants=True)
    assert figures(saved) == pytest.approx((-4, 3, -(2.0**-62), 5, 1, 0), abs=0, rel=1e-12)


def quantized(dtype, axis):
    torch.manual_seed(0)
    values, dtype = torch.randn(5, 7, 9) * 2, getattr(torch, dtype)
    if axis is None:
        return torch.quantize_per_tensor(values, 0.3, 1, dtype)
    scales, zeros = torch.rand(values.shape[axis]) + 0.1, torch.arange(values.shape[axis]) % 3
    is_packed = dtype in (torch.quint4x2, torch.quint2x4)
    return torch.quantize_per_channel(
        values, scales, zeros.float() if is_packed else zeros, axis, dtype
    )


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"])
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_a_quantized_tensor_is_measured_by_what_it_stands_for(dtype, axis):
    saved = quantized(dtype, axis)
    assert figures(saved) == expected(saved.dequantize().double(), rel=1e-5)


def edit_shape(shape):
    return lambda node: node.attrs.update(shape=shape)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("sparse", edit_shape((2,))),
        ("sparse", edit_shape((9, 2))),
        ("sparse", lambda node: node.children.pop("indices")),
        ("quantized", edit_shape((5, 7, 10))),
        ("quantized", lambda node: node.attrs.update(axis=0)),
        ("quantized", lambda node: node.attrs.update(axis=3)),
        ("other", lambda node: node.children.update(shape=forging.value((3,)))),
        ("other", lambda node: node.children.update(shape=forging.value(("a",)))),
        ("other", lambda node: node.children.update(shape=forging.value((NAN,)))),
    ],
)
def test_parts_that_do_not_fit_are_named(command, kind, edit):
    saved = {
        "sparse": torch.sparse_coo_tensor([[8, 8]], [1.0, 2.0], (9,), check_invariants=True),
        "quantized": quantized("qint8", 1),
        "other": np.ones(2, ">f4"),
    }
    root = forging.nodes_of({"x": saved[kind]})
    edit(root.at("x"))
    forging.write(root, "run.h5")
    status, out, err = command("inspect", "--stats", "run.h5")
    assert (status, out) == (2, "")
    assert err.startswith("portackpt: error: run.h5: x breaks the format")


def test_a_dtype_that_is_an_empty_group_has_no_numbers(command):
    root = forging.nodes_of(np.ones(2, ">f4"))
    root.at("dtype").children["description"] = forging.group("dict")
    forging.write(root, "run.h5")
    assert command("inspect", "--stats", "run.h5").rows[0].endswith("1 without numbers")


def test_an_attribute_is_not_mistaken_for_the_state_of_the_same_name():
    root = forging.nodes_of(nn.Linear(1, 1, bias=False))
    root.at(".object").children["weight"] = forging.value(t([[NAN]]))
    forging.write(root, stream := io.BytesIO())
    stream.seek(0)
    found = portackpt.open(stream).stats()
    assert [(each.path, each.nans) for each in found] == [(".object/weight", 1), ("weight", 0)]


def test_a_subclass_is_measured_by_its_inner_tensors():
    saved = scaled(0)
    found = {each.path: each.norm for each in stats_of({"w": saved})}
    norms = {
        f"w/{name}": getattr(saved, name).double().norm().item() for name in ("codes", "scale")
    }
    assert found == pytest.approx(norms)


def test_shards_and_edited_files_are_measured_like_any(command, tmp_path):
    state = {"w": torch.randn(5, 4)}
    save_cut(state, tmp_path / "shards", {"w": grid([0, 3, 5], [0, 1, 4])})
    portackpt.save({"w": torch.zeros(5, 4)}, "edited.h5")
    with h5py.File("edited.h5", "r+") as edited:
        edited["w"][...] = state["w"].numpy()
    for source in "shards", "edited.h5":
        [found] = json.loads(command("inspect", "--stats", "--json", "--foreign", source).out)[
            "stats"
        ]
        assert tuple(found[name] for name in FIGURES) == expected(state["w"].double())


def test_buffers_outside_the_state_dict_and_attributes_are_measured_too():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    model[0].register_buffer("frequencies", t([NAN]), persistent=False)
    model[0].weight.scale = t([INF])
    tree = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    found = [each.path for each in stats_of(tree)]
    assert found == ["model/0/frequencies", "model/0/weight/scale", "model/0/weight"]
    assert [each.nans for each in stats_of(tree, "**/freq*")] == [1]


def test_a_tied_tensor_comes_once_under_its_first_selected_path():
    tree = dict.fromkeys("abc", torch.ones(2))
    assert [each.path for each in stats_of(tree)] == ["a"]
    assert [each.path for each in stats_of(tree, ["c", "b"])] == ["b"]
    assert [each.path for each in stats_of(tree["a"])] == [""]
    for select, cause in ("d*", "nothing matches 'd\\*' in `select`"), ([], "`select` is empty"):
        with pytest.raises(portackpt.MismatchError, match=cause):
            stats_of(tree, select)


TREE = {
    "fine": t([3.0, -4.0]),
    "mask": t([0.0, -INF]),
    "ids": t([1000, 2000]),
    "spoilt": t([NAN, 1.0, INF]).half(),
    "empty": torch.ones(0),
    "bits": noise(1).view(torch.bits8),
    "vast": np.full(4, 1e308),
    "step": 3,
}


def test_the_table_has_bad_tensors_first(command):
    portackpt.save(TREE, "run.h5")
    assert command("inspect", "--stats", "run.h5") == (
        0,
        "run.h5: 7 tensors, 2 with NaNs or infinities, 1 without numbers\n"
        "path    type           min     max    mean  norm  nans  infs\n"
        "spoilt  float16[3]       1       1       1     1     1     1\n"
        "mask    float32[2]       0       0       0     0     0     1\n"
        "fine    float32[2]      -4       3    -0.5     5     0     0\n"
        "ids     int64[2]     1,000   2,000    1500  2236     0     0\n"
        "empty   float32[0]       -       -       -     -     0     0\n"
        "bits    bits8[1]         -       -       -     -     -     -\n"
        "vast    float64[4]  1e+308  1e+308  1e+308   inf     0     0\n",
        "",
    )
    assert command("inspect", "run.h5", "--stats", "step").rows == [
        "run.h5: 0 tensors, none with NaNs or infinities"
    ]


def test_json_stays_valid_and_gains_one_field(command):
    def parsed(*options):
        out = command("inspect", "--json", "run.h5", *options).out
        return json.loads(out, parse_constant=pytest.fail)

    portackpt.save(TREE, "run.h5")
    document = parsed("--stats")
    stats = document.pop("stats")
    assert document == parsed()
    assert [each["path"] for each in stats[:3]] == ["spoilt", "mask", "fine"]
    assert stats[2] == {
        "path": "fine",
        "dtype": "float32",
        "shape": [2],
        "min": -4,
        "max": 3,
        "mean": -0.5,
        "norm": 5,
        "nans": 0,
        "infs": 0,
    }
    assert [each["norm"] for each in stats[-3:]] == [None, None, "inf"]
    document = parsed("--stats", "[mf]*")
    assert [each["path"] for each in document["stats"]] == ["mask", "fine"]
    assert [each["path"] for each in document["entries"]] == ["fine", "mask"]
    assert parsed("--stats", "step")["stats"] == []


def test_damage_is_an_error_unless_it_is_not_selected(command):
    portackpt.save({"w": torch.full((100,), 7).char(), "b": torch.ones(1)}, file := Path("run.h5"))
    file.write_bytes(file.read_bytes().replace(b"\7" * 100, b"\6" * 100))
    status, out, err = command("inspect", "--stats", "--json", file)
    assert (status, out) == (2, "")
    assert err.startswith("portackpt: error: run.h5: the data of w fails its checksum")
    assert command("inspect", "--stats", file, "b").status == 0
    assert portackpt.open(file, verify=False).stats("w")[0].max == 6


def test_no_tensor_is_held_whole(file, monkeypatch):
    monkeypatch.setattr(batches, "PIECE", 1 << 18)
    monkeypatch.setattr(composite, "PLACES", 1 << 13)
    indices = torch.arange(1 << 19)[None] % 20_000
    tree = {
        "dense": torch.ones(1 << 22),
        "sparse": torch.sparse_coo_tensor(indices, torch.ones(1 << 19), check_invariants=True),
    }
    portackpt.save(tree, file, fsync=False)
    reports = []
    tracemalloc.start()
    try:
        found = portackpt.open(file).stats(progress=lambda *report: reports.append(report))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [each.norm for each in found] == pytest.approx(
        [x.double().norm().item() for x in (tree["dense"], tree["sparse"].to_dense())]
    )
    assert peak < indices.nbytes
    assert (reports[0][0], reports[-1][0]) == (1 << 18, reports[-1][1])


def test_it_needs_no_torch(command):
    tree = {**TREE, "half": torch.ones(2).bfloat16(), "sparse": torch.eye(2).to_sparse()}
    portackpt.save({**tree, "quantized": quantized("qint8", 0)}, "run.h5")
    code = (
        "import sys; from portackpt.__main__ import main; "
        "print(main(['inspect', '--stats', 'run.h5']), 'torch' in sys.modules)"
    )
    done = run_python("-c", code)
    assert (done.stdout.endswith("0 False\n"), done.stderr) == (True, "")
