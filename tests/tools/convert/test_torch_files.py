import argparse
import collections
import datetime
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from support.trees import assert_same, bits
from torch import nn

import portackpt
from portackpt import convert

FORMATS = pytest.mark.parametrize("is_old", [False, True], ids=["zip", "old"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def torch_save(tree, path, is_old=False, **options):
    torch.save(tree, path, _use_new_zipfile_serialization=not is_old, **options)


def saved_devices(path):
    seen = []
    torch.load(path, lambda storage, device: seen.append(device) or storage)
    return seen


def trained():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


def tensors_of_every_kind():
    model, optimizer = trained()
    base, marked = torch.randn(6, 4), torch.ones(2)
    marked.note = "kept"
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "base": base,
        "same object": base,
        "same memory": base.detach(),
        "rows": base[2:4],
        "transposed": torch.randn(3, 5).t(),
        "channels last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "expanded": torch.randn(3).expand(4, 3),
        "parameter": nn.Parameter(torch.randn(2)),
        "leaf": torch.randn(2, requires_grad=True),
        "marked": marked,
        "bfloat16": torch.randn(3).bfloat16(),
        "bool": torch.tensor([True, False]),
        "complex": torch.randn(2, dtype=torch.complex128),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(torch.randn(4), 0.1, 2, torch.qint8),
        "per channel": torch.quantize_per_channel(torch.randn(2, 3), scales, zeros, 0, torch.qint8),
        7: (torch.Size([2]), torch.float16, torch.device("cuda:1"), b"\xff", {1}, None),
    }


@FORMATS
def test_tensors_of_every_kind_go_in_and_come_back_out(is_old):
    tree = tensors_of_every_kind()
    torch_save(tree, "in.pt", is_old)
    assert convert("in.pt", "run.h5") == []
    assert convert("run.h5", "out.pt", old_format=is_old) == []
    assert zipfile.is_zipfile("out.pt") != is_old
    for found in *map(portackpt.load, ("in.pt", "run.h5")), torch.load("out.pt", weights_only=True):
        assert_same(found, tree)
        assert found["same memory"].data_ptr() == found["base"].data_ptr()
        assert found["rows"].data_ptr() == found["base"][2].data_ptr()


@FORMATS
def test_new_dtypes_and_views_as_another_dtype_are_written(is_old):
    base = torch.randn(4)
    tree = {"f8": base.to(torch.float8_e4m3fn), "base": base, "bits": base.view(torch.int32)}
    portackpt.save(tree, "run.h5")
    convert("run.h5", "out.pt", old_format=is_old)
    convert("out.pt", "again.h5")
    for found in torch.load("out.pt"), portackpt.load("again.h5"):
        assert_same(found, tree)
        assert found["bits"].data_ptr() == found["base"].data_ptr()


def test_what_is_written_can_be_mapped_by_torch():
    tree = {"a": torch.arange(3, dtype=torch.int8), "b": torch.randn(5)}
    portackpt.save(tree, "run.h5")
    convert("run.h5", "out.pt")
    mapped = torch.load("out.pt", mmap=True)
    assert_same(mapped, tree)
    assert mapped["b"].data_ptr() % 64 == 0


@FORMATS
def test_devices_that_are_not_here_are_kept_both_ways(is_old, monkeypatch):
    tree = {
        "a": torch.ones(3),
        "b": torch.ones(4),
        "c": torch.ones(5),
        "s": torch.eye(2).to_sparse(),
    }
    devices = {12: "cuda:0", 16: "cpu", 20: "cuda:7"}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda s: devices.get(s.nbytes(), "mps"))
        torch_save(tree, "in.pt", is_old)
    assert convert("in.pt", "run.h5") == []
    with portackpt.open("run.h5") as checkpoint:
        assert [checkpoint.info(key).device for key in tree] == ["cuda:0", "cpu", "cuda:7", "mps"]
    assert convert("run.h5", "out.pt", old_format=is_old) == []
    assert saved_devices("out.pt") == ["cuda:0", "cpu", "cuda:7", "mps", "mps"]
    assert_same(torch.load("out.pt", "cpu"), tree)


@FORMATS
def test_the_plain_values_of_real_checkpoints_convert(is_old):
    shared = np.arange(6.0).reshape(2, 3)
    marked = torch.ones(1)
    marked.mean_of = shared
    counts = collections.defaultdict(list, a=[np.float32(1)], b=collections.deque([shared], 3))
    tree = {
        "args": argparse.Namespace(lr=np.float64(0.1), out=pathlib.Path("runs"), mean=shared),
        "numpy random": np.random.RandomState(0).get_state(),
        "fortran": np.asfortranarray(shared),
        "big endian": shared.astype(">f4"),
        "text": (np.array(["a", "bcd"]), np.str_("x"), np.str_(""), b""),
        "records": np.array([(1, [2, 3])], [("a", "i2"), ("b", "f4", (2,))]),
        "times": np.array(["2020-01-02"], "M8[D]"),
        "objects": np.array([{"k": shared}, None], object),
        "empty": np.empty((0, 2)),
        "dtype": np.dtype("int16"),
        "counts": counts,
        "marked": marked,
        "nested": collections.defaultdict(dict, a=collections.defaultdict(int, b=1)),
        "when": datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        "others": [range(3), slice(1, 2), frozenset({1}), collections.Counter("aab")],
        np.int64(3): 2**70,
    }
    torch_save(tree, "in.pt", is_old)
    # NumPy unpickles it in this machine's byte order.
    tree["big endian"] = torch.load("in.pt", weights_only=False)["big endian"]
    allowed = torch.serialization.get_safe_globals()
    assert convert("in.pt", "run.h5") == []
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    assert_same(portackpt.load("in.pt"), tree)
    assert_same(portackpt.load("run.h5"), tree)
    assert convert("run.h5", "out.pt") == []
    assert_same(*(torch.load(name, weights_only=False) for name in ("out.pt", "in.pt")))


def test_bytes_never_become_the_pointers_of_an_object_array():
    class Pointers:
        def __reduce__(self):
            function, arguments, _ = np.empty(1).__reduce__()
            return function, arguments, (1, (1,), np.dtype([("a", "O")]), False, b"\1" * 8)

    torch.save(Pointers(), "in.pt")
    assert portackpt.load("in.pt", rebuild=False)["state"][-1] == b"\1" * 8
    with pytest.raises(portackpt.UnsupportedError, match=r"would call numpy\S+_reconstruct"):
        portackpt.load("in.pt")


def test_objects_become_state_dicts_that_torch_accepts():
    model, optimizer = trained()
    model.hidden = torch.ones(2)
    generator = torch.Generator().manual_seed(3)
    tree = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG(), "g": generator}
    portackpt.save(tree, "run.h5", metadata={"loss": 0.5})
    assert convert("run.h5", "out.pt") == [
        "metadata is not kept: loss",
        "objects became their state dicts: model, optimizer, rng",
        "left out, as it is not part of its module's state dict: model/hidden",
    ]
    found = torch.load("out.pt", weights_only=False)
    assert_same(found["model"], model.state_dict())
    assert_same(found["optimizer"], optimizer.state_dict())
    assert torch.equal(found["rng"]["torch"], torch.get_rng_state())
    assert torch.equal(found["g"].get_state(), generator.get_state())


def test_lazy_layers_and_conjugated_views_convert():
    torch.save(view := torch.randn(3, dtype=torch.complex64).conj(), "in.pt")
    convert("in.pt", "run.h5")
    assert torch.equal(portackpt.load("run.h5"), view)
    portackpt.save(lazy := nn.LazyLinear(2), "run.h5")
    convert("run.h5", "out.pt")
    assert_same(torch.load("out.pt", weights_only=False), lazy.state_dict())


class Settings:
    def __init__(self):
        self.rate = 0.1


def test_a_class_of_the_users_becomes_data_and_is_reported():
    portackpt.save({"settings": Settings()}, "run.h5")
    [note] = convert("run.h5", "out.pt")
    assert note == "classes and functions of your own became plain data: settings"
    assert torch.load("out.pt") == {"settings": {"rate": 0.1}}


def rezip(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name.partition("/")[2], data))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again_converts(compression):
    tree = tensors_of_every_kind()
    torch.save(tree, "in.pt")
    rezip("in.pt", compression=compression)
    convert("in.pt", "run.h5")
    assert_same(portackpt.load("run.h5"), tree)


def test_a_big_endian_archive_converts():
    values = torch.arange(4.0)
    torch.save(values, "in.pt")
    swapped = {"byteorder": b"big", "data/0": values.numpy().astype(">f4").tobytes()}
    rezip("in.pt", swapped.get)
    convert("in.pt", "run.h5")
    assert_same(portackpt.load("run.h5"), values)


def test_a_flipped_bit_that_torch_would_load_is_an_error():
    values = torch.randn(100)
    torch.save(values, "in.pt")
    raw = bytearray(pathlib.Path("in.pt").read_bytes())
    raw[raw.index(bits(values)) + 9] ^= 1
    pathlib.Path("in.pt").write_bytes(raw)
    with pytest.raises(portackpt.CorruptError, match=r"in\.pt: .*data/0"):
        convert("in.pt", "run.h5")


def test_a_storage_shorter_than_its_tensor_is_an_error():
    torch.save(torch.ones(100), "in.pt")
    rezip("in.pt", lambda name, data: data[:8] if name == "data/0" else data)
    with pytest.raises(portackpt.CorruptError, match="lacks the 400 bytes of in/data/0"):
        convert("in.pt", "run.h5")


def test_a_tiny_file_that_stands_for_a_terabyte_is_refused():
    torch.save(torch.ones(1).expand(2**38), "in.pt")
    with pytest.raises(portackpt.LimitError, match="expand to 1,099,511,627,776 bytes"):
        convert("in.pt", "run.h5")
