"""A file that is not read is named for what it is, and its way on works."""

import bz2
import gzip
import io
import lzma
import pickle
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import hostile
from support.processes import in_fresh_process
from support.trees import assert_same

import portackpt
from portackpt.__main__ import main

WEIGHT = np.arange(64, dtype="f4").reshape(2, 32)
PICKLED = pickle.dumps({"w": WEIGHT})

# The first bytes are those that each format's specification gives.
UNREAD = {
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "MessagePack": b"\x81\xa6params\x80",
    "ONNX": b"\x08\x08\x12\x07pytorch",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3",
    "Parquet": b"PAR1\x15\4",
    "Zstandard": b"\x28\xb5\x2f\xfd\4\x58",
    "zlib stream": zlib.compress(PICKLED, 3),
    "bunzip2": bz2.compress(PICKLED),
    "xz -d": lzma.compress(PICKLED),
    "GGUF model inside a gzip file": gzip.compress(b"GGUF\3\0\0\0"),
    "gzip file inside a gzip file": gzip.compress(gzip.compress(PICKLED)),
    "HDF5 file inside a zip archive": hostile.zipped({"a.h5": b"\x89HDF\r\n\x1a\n"}),
    "unknown kind inside a gzip file": gzip.compress(b"step,loss"),
    "Keras": hostile.zipped({"config.json": "{}", "model.weights.h5": ""}),
    "archive of data, policy.pth": hostile.zipped({"data": "{}", "policy.pth": PICKLED}),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_file_is_named_wherever_it_is_met(name, capsys):
    Path("hub").mkdir()
    Path("hub/model.bin").write_bytes(UNREAD[name])
    Path("hub/index.json").write_text('{"weight_map": {"w": "model.bin"}}')
    for path in "hub/model.bin", "hub":
        for read in portackpt.load, portackpt.verify, lambda f: portackpt.convert(f, "run.h5"):
            with pytest.raises(portackpt.FormatError, match=rf"^{path}: .*{name}"):
                read(path)
    assert main(["inspect", "hub/index.json"]) == 2
    assert re.search(r"model\.bin: this (is|zip)", capsys.readouterr().err)


TEXTS = ["x^2 + 1", "GET /model", "BZh is no archive", "GGUF files", "PAR1,2"]
TEXTS += ["PACKET12", "ARROW1 = 2", "x" * 256 + "mustard"]


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[:9])
def test_text_is_not_taken_for_a_format(text):
    with pytest.raises(portackpt.FormatError, match="found text"):
        portackpt.load(io.BytesIO(text.encode()))


@pytest.mark.parametrize("text", [b"PKG-INFO", b"PK\n1", "PKé".encode()])
def test_text_that_starts_as_a_zip_archive_does_is_not_called_damaged(text):
    with pytest.raises(portackpt.FormatError, match="expected a portackpt checkpoint but found"):
        portackpt.load(io.BytesIO(text))


PACKERS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "lzma": "lzma", "zst": "zstd", "lz4": "lz4"}


@pytest.mark.parametrize("ending", PACKERS)
def test_the_command_that_an_error_names_unpacks_the_file(ending):
    if not shutil.which(packer := PACKERS[ending]):
        pytest.skip(f"it needs {packer}")
    packed = subprocess.check_output([packer, "-c"], input=gzip.compress(PICKLED))
    Path(f"in.{ending}").write_bytes(packed)
    with pytest.raises(portackpt.FormatError) as refusal:
        portackpt.load(f"in.{ending}")
    command = re.search("`(.*)`", refusal.value.remedy)[1].split()
    subprocess.run([*command, f"in.{ending}"], check=True)
    assert_same(portackpt.load("in"), {"w": WEIGHT})


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_what_a_package_of_torch_holds_is_saved():
    from torch import package

    with package.PackageExporter("in.pt") as exporter:
        exporter.extern("**")
        exporter.save_pickle("run", "state.pkl", state := {"w": torch.from_numpy(WEIGHT)})
    with pytest.raises(portackpt.FormatError, match=r"torch\.package\.PackageImporter\(f\) loads"):
        portackpt.load("in.pt")
    portackpt.save(package.PackageImporter("in.pt").load_pickle("run", "state.pkl"), "run.h5")
    assert_same(portackpt.load("run.h5"), state)


def follow_remedies(folder):
    """For each file: its error, and what `load` gives after the call that the error spells out."""
    import flax.serialization
    import gguf
    import joblib
    import onnx
    import pandas
    import scipy.io

    folder, found = Path(folder), {}
    writer = gguf.GGUFWriter(folder / "GGUF", "llama")
    writer.add_tensor("w", WEIGHT)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(WEIGHT, "w")])
    (folder / "ONNX").write_bytes(onnx.helper.make_model(graph).SerializeToString())
    (folder / "Flax").write_bytes(flax.serialization.to_bytes({"w": WEIGHT}))
    for compress in 0, 3, ("gzip", 3):
        joblib.dump({"text": "x" * 999, "w": WEIGHT}, folder / f"joblib {compress}", compress)
    (layer := torch.nn.Module()).register_buffer("w", torch.from_numpy(WEIGHT))
    layer.forward = lambda x: x
    with open(folder / "torch.export .pt2", "wb") as file:
        torch.export.save(torch.export.export(layer, (torch.ones(1),)), file)
    scipy.io.savemat(folder / "MATLAB .mat", {"w": WEIGHT, "options": {"name": "run", "step": 3}})
    (table := pandas.DataFrame({"w": WEIGHT.ravel()})).to_parquet(folder / "Parquet")
    table.to_feather(folder / "Arrow")
    libraries = {each.__name__: each for each in (flax, gguf, joblib, onnx, pandas, scipy, torch)}
    for path in folder.iterdir():
        with pytest.raises(portackpt.FormatError) as refusal:
            portackpt.load(path)
        call = re.search(r"pass (.*) to portackpt\.save", refusal.value.remedy)[1]
        portackpt.save(eval(call, {**libraries, "numpy": np, "f": str(path)}), file := io.BytesIO())
        file.seek(0)
        weight = portackpt.load(file, arrays="numpy")["w"]
        weight = weight.to_numpy().reshape(2, 32) if isinstance(weight, pandas.Series) else weight
        found[path.name] = refusal.value.problem, np.array(weight, order="C")
    return found


@pytest.mark.slow
def test_the_way_on_from_each_librarys_own_file_works(tmp_path):
    found = in_fresh_process(follow_remedies, tmp_path)
    assert len(found) == 10
    for name, (problem, weight) in found.items():
        assert name.split()[0] in problem
        assert_same(weight, WEIGHT)
