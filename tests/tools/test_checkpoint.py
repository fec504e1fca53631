"""`open`: paths, info, metadata, single tensors and slices."""

import io
import pathlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.extra import numpy as np_st
from support.processes import run_python
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import Info, MismatchError

CUBE = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


class Counting(io.BytesIO):
    count = 0

    def readinto(self, into):
        self.count += len(into)
        return super().readinto(into)


class Label(str):
    pass


def opened(tree, **options):
    file = io.BytesIO()
    portackpt.save(tree, file, **options)
    return portackpt.open(io.BytesIO(file.getvalue()))


@pytest.fixture
def run():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    return {"model": model, "step": 3, "sparse": torch.eye(2).to_sparse(), "array": CUBE}


def test_paths_are_listed_in_the_order_of_the_tree(run):
    checkpoint = opened(run)
    expected = ["model/0/weight", "model/0/bias", "model/1/weight", "step", "sparse", "array"]
    assert checkpoint.paths() == list(checkpoint) == expected
    assert len(checkpoint) == len(expected)
    assert [path in checkpoint for path in ("model/0", "/step", "mode", 3)] == [1, 1, 0, 0]


def test_info_describes_what_is_at_a_path(run):
    info = opened(run).info
    assert info("model/1/weight") == Info(
        "model/1/weight", "tensor", "float32", (3, 2), "cpu", 24, None
    )
    assert info("model") == Info("model", "module", None, None, None, 36, "torch.nn.Sequential")
    assert info("sparse") == Info("sparse", "sparse", "float32", (2, 2), "cpu", 40, None)
    assert info("array") == Info("array", "ndarray", "int16", (4, 5, 6), None, 240, None)
    assert info("step").type == "int"


def test_anything_can_be_loaded_by_its_path(run):
    checkpoint = opened(run)
    for path in run:
        assert_same(checkpoint[path], run[path])
    assert_same(checkpoint[""], run)
    assert_same(checkpoint["model/1/weight"], run["model"][1].weight)
    assert_same(checkpoint.load("model/0", rebuild=False), run["model"][0].state_dict())


def test_a_root_tensor_has_the_empty_path():
    checkpoint = opened(torch.arange(3))
    assert checkpoint.paths() == [""]
    assert checkpoint.numpy("", slice(1, None)).tolist() == [1, 2]


def test_a_wrong_path_gets_a_hint_and_a_module_has_no_slices(run):
    checkpoint = opened(run)
    with pytest.raises(MismatchError, match=r"nothing at 'stop' \(did you mean step\?\)"):
        checkpoint["stop"]
    with pytest.raises(MismatchError, match=r"expected a dense tensor .* at model but found 'mod"):
        checkpoint.tensor("model")


def test_what_was_read_outlives_the_checkpoint(run):
    with opened(run) as checkpoint:
        array = checkpoint.numpy("array")
    assert_same(array, CUBE)
    with pytest.raises(ValueError, match="is closed"):
        checkpoint.paths()


def test_metadata_is_kept_apart_from_the_tree():
    metadata = {
        "loss": 0.5,
        "data": pathlib.Path("a"),
        "torch": torch.__version__,
        "t": torch.ones(2),
    }
    for tree in ({"step": 1}, [1], torch.ones(2), nn.Linear(2, 2), nn.Linear(2, 2).state_dict()):
        checkpoint = opened(tree, metadata=metadata)
        assert_same(checkpoint.metadata, metadata)
        assert_same(checkpoint[""], tree)
        assert checkpoint.paths() == opened(tree).paths()
    assert opened(1).metadata == {}


def test_metadata_never_needs_trust():
    checkpoint = opened({"step": 1}, metadata={"label": Label("a")})
    assert_same((checkpoint.metadata, checkpoint[""]), ({"label": "a"}, {"step": 1}))
    with pytest.raises(portackpt.UnsupportedError, match="metadata/model is an object"):
        opened(1, metadata={"model": nn.ReLU()})
    with pytest.raises(TypeError, match="`metadata` takes a mapping"):
        opened(1, metadata="note")


def test_metadata_may_hold_the_tree_itself():
    config = {"lr": 0.1}
    assert opened(config, metadata={"config": config}).metadata == {"config": config}


@settings(max_examples=200)
@given(np_st.basic_indices(CUBE.shape))
def test_a_slice_is_what_numpy_takes(index):
    checkpoint = opened({"cube": torch.from_numpy(CUBE)})
    expected = np.array(CUBE[index], order="C")
    assert_same(checkpoint.numpy("cube", index), expected)
    assert_same(checkpoint.tensor("cube", index), torch.from_numpy(expected), strides=False)


def test_slices_of_a_tensor_with_very_long_rows():
    tensor = torch.arange(2 * 2_200_000, dtype=torch.int32).view(2, -1)
    checkpoint = opened(tensor)
    for index in [np.s_[:, 5::700_001], np.s_[::-1, -3:], np.s_[1, ::-2]]:
        assert np.array_equal(checkpoint.numpy("", index), tensor.numpy()[index])


@pytest.mark.parametrize(
    ("index", "error"),
    [(4, IndexError), ((0, 0, 0, 0), IndexError), ([0], TypeError), (True, TypeError)],
)
def test_a_wrong_index_is_refused(index, error):
    with pytest.raises(error, match="ind"):
        opened(CUBE).numpy("", index)


def test_numpy_gets_ml_dtypes_for_what_it_lacks():
    checkpoint = opened([torch.tensor([1.5]).bfloat16(), torch.empty(2, dtype=torch.bits8)[:0]])
    assert_same(checkpoint.numpy("0"), np.array([1.5], ml_dtypes.bfloat16))
    with pytest.raises(portackpt.UnsupportedError, match=r"bits8, which NumPy lacks.*tensor\(\)"):
        checkpoint.numpy("1")


def test_a_slice_reads_and_verifies_little_more_than_itself():
    tensor = torch.arange(4_000_000.0).view(4000, 1000)
    file = io.BytesIO()
    portackpt.save({"w": tensor}, file)
    raw = bytearray(file.getvalue())
    raw[raw.index(tensor[3000].numpy().tobytes())] ^= 1
    source = Counting(raw)
    with portackpt.open(source) as checkpoint:
        assert source.count < 100_000
        assert torch.equal(checkpoint.tensor("w", slice(10, 20)), tensor[10:20])
        assert source.count < tensor.nbytes / 10
        with pytest.raises(portackpt.CorruptError, match="the data of w fails its checksum"):
            checkpoint.tensor("w", 3000)


def test_threads_can_share_a_checkpoint():
    tensor = torch.rand(64, 1000)
    checkpoint = opened(tensor)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: checkpoint.tensor("", row), range(64)))
    assert torch.equal(torch.stack(rows), tensor)


def test_a_slice_goes_to_the_device_asked_for(accelerator):
    part = opened(torch.arange(9)).tensor("", slice(2, 4), device=accelerator)
    assert (str(part.device), part.cpu().tolist()) == (accelerator, [2, 3])


def test_listing_verifying_and_numpy_need_neither_torch_nor_h5py(run, file):
    portackpt.save(run, file)
    code = (
        "import sys, portackpt; portackpt.verify(sys.argv[1]); c = portackpt.open(sys.argv[1]); "
        "print(c.numpy(c.paths()[0]).shape, c.info('step').type, "
        "{'torch', 'h5py'} & {*sys.modules})"
    )
    assert run_python("-c", code, file).stdout == "(3, 2) int set()\n"


def test_it_prints_as_a_tree_with_names_escaped():
    with opened({"<b>\u202e": torch.ones(2), "step": 3}) as checkpoint:
        assert repr(checkpoint).splitlines() == [
            "Checkpoint '<BytesIO>': 1 tensor, 8 B",
            r"  <b>\u202e  float32[2]  cpu  8 B",
            "  step       int                   3",
        ]
        page = checkpoint._repr_html_()
        assert r"&lt;b&gt;\u202e" in page
        assert ("<b>" in page, "<BytesIO>" in page) == (False, False)
    assert repr(checkpoint) == "Checkpoint '<BytesIO>', closed"


def test_a_long_tree_is_cut_short_but_a_notebook_scrolls():
    checkpoint = opened({"x" * (n + 1): n for n in range(100)})
    assert repr(checkpoint).splitlines()[-1].startswith("  and 40 more lines")
    assert "x" * 100 in checkpoint._repr_html_()


@pytest.mark.unjudged
def test_printing_a_damaged_checkpoint_tells_why_instead_of_raising():
    file = io.BytesIO()
    portackpt.save(1, file, metadata={"notes": "z" * 5000})
    damaged = io.BytesIO(file.getvalue().replace(b"z" * 100, b"y" * 100))
    assert "fails its checksum" in repr(portackpt.open(damaged))
