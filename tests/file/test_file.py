"""Files that are damaged, cut short or something else."""

import copy
import io
import pickle

import h5py
import pytest
import torch
from support.trees import assert_same

import portackpt
from portackpt import CorruptError, FormatError
from portackpt._file import paths
from portackpt._file.native import open_sealed

WEIGHT = torch.arange(1.0, 2001.0)
TREE = {"model": {"weight": WEIGHT, "bias": torch.full((3,), 7.0)}, "step": 3}
READERS = [portackpt.load, portackpt.verify, lambda file: portackpt.load(file, mmap=True)]


def damage_the_weight(file):
    raw = bytearray(file.read_bytes())
    raw[raw.index(WEIGHT.numpy().tobytes()) + 3] ^= 0x80  # the sign of its first element
    file.write_bytes(raw)


def saved(tree):
    file = io.BytesIO()
    portackpt.save(tree, file)
    return file.getvalue()


@pytest.mark.parametrize("read", READERS)
def test_a_damaged_tensor_is_named(file, read):
    portackpt.save(TREE, file)
    damage_the_weight(file)
    with pytest.raises(CorruptError, match=r"run\.h5: the data of model/weight fails its checksum"):
        read(file)


def test_a_damaged_part_of_a_sparse_tensor_is_named(file):
    portackpt.save({"table": WEIGHT.to_sparse()}, file)
    damage_the_weight(file)
    with pytest.raises(CorruptError, match="the data of table/values fails its checksum"):
        portackpt.load(file)


def test_the_rest_of_a_damaged_file_can_be_read(file):
    portackpt.save(TREE, file)
    damage_the_weight(file)
    assert portackpt.load(file, select="model/bias")["model"]["bias"].tolist() == [7, 7, 7]
    assert portackpt.load(file, verify=False)["model"]["weight"][:2].tolist() == [-1, 2]


def test_no_flipped_bit_gives_wrong_values():
    tree = {"weight": torch.arange(16.0), "step": 3}
    good = saved(tree)
    unnoticed = []
    for position in range(len(good)):
        bad = bytearray(good)
        bad[position] ^= 1 << position % 8
        try:
            loaded = portackpt.load(io.BytesIO(bad))
        except CorruptError:
            continue
        assert_same(loaded, tree)
        unnoticed.append(good[position])
    assert not any(unnoticed), "only padding is outside the checksums"


def test_a_file_cut_anywhere_is_refused():
    good = saved({"weight": torch.arange(16.0)})
    unsealed = []
    for size in range(1, len(good)):
        with pytest.raises((CorruptError, FormatError), match=r"cut short|lost its seal") as raised:
            portackpt.load(io.BytesIO(good[:size]))
        unsealed += [size] * (raised.type is FormatError)
    assert len(unsealed) == 1, "a cut exactly at the seal leaves what an HDF5 editor leaves"


def write_with_h5py(file):
    with h5py.File(file, "w") as theirs:
        theirs["x"] = [1.0]


def edit_with_h5py(file):
    portackpt.save(TREE, file)
    with h5py.File(file, "r+") as theirs:
        theirs["step"][()] = 4


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.write_bytes(b""), "an empty file"),
        (lambda file: file.write_text("step,loss\n" * 50), "not HDF5"),
        (write_with_h5py, "another program.*foreign=True.*portackpt convert"),
        (edit_with_h5py, "lost its seal.*foreign=True.*portackpt convert"),
    ],
    ids=["empty", "text", "hdf5", "edited"],
)
def test_another_kind_of_file_is_refused_with_the_remedy(file, write, message):
    write(file)
    for read in (*READERS, portackpt.open):
        with pytest.raises(FormatError, match=rf"run\.h5: .*{message}"):
            read(file)


def test_a_directory_is_the_systems_error(tmp_path):
    with pytest.raises(IsADirectoryError):
        portackpt.load(tmp_path)
    with pytest.raises(IsADirectoryError):
        portackpt.save(TREE, tmp_path)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def test_every_error_has_one_base_and_can_cross_processes():
    for kind in ("Format", "Corrupt", "Mismatch", "Untrusted", "Unsupported", "Device", "Limit"):
        error = pickle.loads(pickle.dumps(getattr(portackpt, f"{kind}Error")("why")))
        assert isinstance(error, portackpt.Error)
        assert str(error) == "why"


@pytest.mark.parametrize("passed_on", [copy.copy, copy.deepcopy, through_pickle])
def test_an_error_has_its_file_its_problem_and_its_remedy_as_fields(tmp_path, passed_on):
    (path := tmp_path / "a; b.h5").touch()
    with pytest.raises(portackpt.FormatError) as caught:
        portackpt.load(path)
    error = passed_on(caught.value)
    assert (type(error), error.file) == (portackpt.FormatError, str(path))
    assert error.problem == "expected a portackpt checkpoint but found an empty file"
    assert error.remedy == "save or download it again"
    assert str(error) == f"{path}: {error.problem}; {error.remedy}"


def test_a_file_that_is_only_listed_has_every_path_but_not_what_rebuilds_objects(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    portackpt.save({"model": model, "tied": model[0].weight}, path := tmp_path / "run.h5")
    with open_sealed(path) as whole, open_sealed(path, only_lists=True) as listed:
        walks = [[(at, n.id) for at, n in paths.walk(file.root)] for file in (whole, listed)]
        assert walks[0] == walks[1]
        assert listed.root.at("model/0/.object") is None
        assert len(listed.nodes) < len(whole.nodes) / 2
        assert listed.paths_of([listed.root.at("model/1/bias").id]) == ["model/1/bias"]
