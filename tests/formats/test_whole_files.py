"""A file gives all that its own library would give, and nothing else, or it is refused."""

import gzip
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.trees import assert_same
from torch import nn

import portackpt

APPENDERS = {
    "zip": torch.save,
    "old": lambda tensor, file: torch.save(tensor, file, _use_new_zipfile_serialization=False),
    "pickle": pickle.dump,
    "npy": lambda tensor, file: np.save(file, tensor.numpy()),
    "safetensors": lambda tensor, file: file.write(safetensors.torch.save({"w": tensor})),
}


@pytest.mark.parametrize("second", APPENDERS)
@pytest.mark.parametrize("first", APPENDERS)
def test_two_saves_to_one_open_file_are_refused_and_can_be_split(first, second):
    tensors = torch.randn(3), torch.randn(4)
    with open("two", "wb") as file:
        APPENDERS[first](tensors[0], file)
        APPENDERS[second](tensors[1], file)
    for read in portackpt.load, portackpt.verify, portackpt.open:
        with pytest.raises(portackpt.UnsupportedError, match=r"^two: .*several files") as refusal:
            read("two")
    raw, at = Path("two").read_bytes(), int(re.search(r"byte (\d+)", str(refusal.value))[1])
    for part, tensor in zip((raw[:at], raw[at:]), tensors, strict=True):
        found = portackpt.load(io.BytesIO(part))
        assert_same(found["w"] if isinstance(found, dict) else found, tensor)


@pytest.mark.parametrize("second", ["old", "npy", "safetensors"])
@pytest.mark.parametrize("first", [torch.save, lambda tree, file: np.savez(file, **tree)])
def test_an_archive_that_much_else_follows_is_not_called_damaged(first, second):
    first(tree := {"w": torch.randn(3)}, file := io.BytesIO())
    end = file.tell()
    APPENDERS[second](torch.randn(50_000), file)
    with pytest.raises(portackpt.UnsupportedError, match=f"starts at byte {end};"):
        portackpt.load(io.BytesIO(file.getvalue()))
    assert_same(portackpt.load(io.BytesIO(file.getvalue()[:end])), tree)


def test_an_archive_within_one_that_is_cut_short_is_not_taken_for_its_end():
    torch.save(torch.ones(2), inner := io.BytesIO())
    np.savez(file := io.BytesIO(), a=np.frombuffer(inner.getvalue(), "u1"), b=np.ones(50_000))
    with pytest.raises(portackpt.CorruptError, match="cut short"):
        portackpt.load(io.BytesIO(file.getvalue()[:-1000]))


def test_two_saves_to_one_gzip_file_are_split_after_it_is_unpacked():
    raw = gzip.compress(first := pickle.dumps([1])) + gzip.compress(pickle.dumps([2]))
    with pytest.raises(portackpt.UnsupportedError, match=f"byte {len(first)}; unpack it, split"):
        portackpt.load(io.BytesIO(raw))


def test_a_lone_file_of_dcp_is_refused_with_the_remedy():
    from torch.distributed import checkpoint as dcp

    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"a": torch.ones(2), "b": torch.ones(3)}, checkpoint_id="step")
    with pytest.raises(portackpt.UnsupportedError, match=r"0_0\.distcp: .*pass its folder"):
        portackpt.verify("step/__0_0.distcp")


def test_padding_after_an_archive_does_no_harm():
    torch.save(tensor := torch.randn(2), file := io.BytesIO())
    assert_same(portackpt.load(io.BytesIO(file.getvalue() + bytes(100))), tensor)


def test_the_metadata_of_safetensors_makes_no_tensor():
    safetensors.torch.save_file({"weight": torch.ones(2)}, "in", {"probe.target": "weight"})
    assert_same(portackpt.load("in"), safetensors.torch.load_file("in"))
    assert portackpt.open("in").metadata == {"probe.target": "weight"}


@pytest.mark.parametrize("options", [{}, {"arrays": "numpy"}])
@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
def test_an_empty_tensor_is_an_empty_array(write, options):
    write({"none": torch.empty(0, 3)}, "in")
    assert portackpt.load("in", **options)["none"].shape == (0, 3)
    assert portackpt.open("in").numpy("none").dtype == np.float32
    portackpt.restore({"none": np.empty((0, 3), "f4")}, "in")


def test_meta_tensors_are_listed_and_loaded_but_fill_nothing():
    model = nn.Linear(3, 2, device="meta")
    tree = {"model": model.state_dict(), "weight": model.weight, "turned": model.weight.data.t()}
    torch.save(tree, "in.pt")
    portackpt.convert("in.pt", "run.h5")
    portackpt.convert("run.h5", "out.pt")
    for found in portackpt.load("in.pt"), portackpt.load("run.h5"), torch.load("out.pt"):
        tensors = found["model"]["bias"], found["weight"], found["turned"]
        assert [(type(t), t.is_meta, t.shape, t.stride(), t.requires_grad) for t in tensors] == [
            (torch.Tensor, True, (2,), (1,), False),
            (nn.Parameter, True, (2, 3), (3, 1), True),
            (torch.Tensor, True, (3, 2), (1, 3), False),
        ]
    with portackpt.open("in.pt") as opened:
        info = opened.info("model/weight")
        assert (info.dtype, info.shape, info.device) == ("float32", (2, 3), "meta")
        assert "float32[2, 3]" in repr(opened)
    for target in nn.Linear(3, 2), nn.LazyLinear(2), nn.LayerNorm(2):
        with pytest.raises(portackpt.MismatchError, match=r"weight is meta float32\[2, 3\] in the"):
            portackpt.restore({"model": target}, "in.pt", select="model")
    assert "as it is empty: model/weight" in "".join(portackpt.convert("in.pt", "a.safetensors"))


@pytest.mark.filterwarnings("ignore:.*matched by position")
def test_meta_moments_do_not_reach_an_optimizer():
    runs = [torch.optim.Adam(nn.Linear(2, 2, device=d).parameters()) for d in ("meta", "cpu")]
    sum(each.sum() for each in runs[0].param_groups[0]["params"]).backward()
    runs[0].step()
    torch.save(runs[0].state_dict(), "in.pt")
    with pytest.raises(portackpt.UnsupportedError, match="exp_avg: it was a meta tensor"):
        portackpt.restore(runs[1], "in.pt")
    assert not runs[1].state


def test_a_file_without_its_data_is_named_and_is_read_once_it_is_filled():
    with torch.serialization.skip_data():
        torch.save(tree := {"w": torch.randn(4), "none": torch.ones(0)}, "in.pt")
    for read in portackpt.load, portackpt.verify:
        with pytest.raises(portackpt.UnsupportedError, match=r"^in\.pt: .*under .*skip_data"):
            read("in.pt")
    with open("in.pt", "r+b") as file:
        file.seek(torch._C.PyTorchFileReader("in.pt").get_record_offset("data/0"))
        file.write(tree["w"].numpy().tobytes())
    assert_same(portackpt.load("in.pt"), tree)
    with pytest.raises(portackpt.FormatError, match="has no checksums"):
        portackpt.verify("in.pt")


def net():
    return nn.Sequential(nn.LazyLinear(300), nn.BatchNorm1d(300), nn.Linear(300, 2).double())


def pickled(tree, path):
    Path(path).write_bytes(pickle.dumps(tree))


@pytest.mark.parametrize("write", [pickled, torch.save, portackpt.save])
def test_numpy_weights_fill_a_module(write):
    (model := net())[:2](torch.randn(4, 3))
    arrays = {key: each.numpy() for key, each in model.state_dict().items()}
    arrays["2.weight"] = np.asfortranarray(arrays["2.weight"])
    arrays["2.bias"] = arrays["2.bias"].astype("f4")
    write({"model": arrays, "loose": arrays["0.bias"]}, "in")
    portackpt.restore(target := {"model": net(), "loose": torch.zeros(300)}, "in")
    assert_same(target["model"].state_dict(), model.state_dict())
    assert_same(target["loose"], model[0].bias.detach())


def test_numpy_weights_reach_load_code_as_tensors():
    def rename(module, state, prefix, *_):
        state["weight"] = state.pop("kernel").t()

    pickled({"kernel": (kernel := np.arange(6, dtype="f4").reshape(3, 2))}, "in")
    (layer := nn.Linear(3, 2, bias=False)).register_load_state_dict_pre_hook(rename)
    portackpt.restore(layer, "in")
    assert layer.weight.tolist() == kernel.T.tolist()


def test_numpy_weights_that_would_overflow_are_refused():
    pickled({"weight": np.full((1, 1), 1e6)}, "in")
    with pytest.raises(portackpt.MismatchError, match="float16 cannot hold"):
        portackpt.restore(nn.Linear(1, 1, bias=False).half(), "in")
