"""Every reader on spec/vectors/, node by node. csrc/tests/vectors_test.cpp does the same in C++."""

import hashlib
import re
import shutil

import pytest
from spec.make_vectors import VECTORS

import portackpt
from portackpt._file.native import open_sealed
from portackpt._formats import open_file
from spec import column_files, compressed_files, h5py_reader, make_vectors, spec_shards

VALID = sorted((VECTORS / "valid").glob("*.h5"))
ROWS = [row.split("\t") for row in (VECTORS / "invalid/verdicts.txt").read_text().splitlines()]
RANK_ROWS = [
    row.split("\t") for row in (VECTORS / "directories/ranks-verdicts.tsv").read_text().splitlines()
]
OF_CHUNKS = compressed_files.refused()  # h5py takes more streams than the specification does
ERRORS = {
    **dict.fromkeys(["other", "unsealed", "invalid"], portackpt.FormatError),
    "damaged": portackpt.CorruptError,
    "unsupported": portackpt.UnsupportedError,
    "limit": portackpt.LimitError,
}
# The hash of the first n lines of SHA256SUMS. A release that adds vectors adds a row.
RELEASED = {49: "35c058041d60a5967526c32617a4c2dd6d9326ceaa4c513ce93d3670517747a6"}

pytestmark = pytest.mark.unjudged


def expected_listing(path):
    return path.with_suffix(".txt").read_bytes().decode()


def files_below(folder):
    return [path for path in folder.glob("*/**/*") if path.is_file()]


def lines_of(file, node, path, seen):
    if seen.setdefault(node, path) != path:
        yield f"/{path}\t= /{seen[node]}\n"
    elif node.children is None:
        yield h5py_reader.line(path, node.attrs, node.dtype, node.shape, file.raw(node))
    else:
        yield h5py_reader.line(path, node.attrs)
        for name in sorted(node.children, key=lambda name: name if name[0] == "." else ""):
            yield from lines_of(file, node.children[name], f"{path}/{name}".lstrip("/"), seen)


def spec_lines_of(node, path, seen):
    if seen.setdefault(node, path) != path:
        yield f"/{path}\t= /{seen[node]}\n"
        return
    attrs = {name: value for name, value in node.attrs.items() if name != "first_block"}
    yield h5py_reader.line(path, attrs, node.dtype, node.shape, node.data or b"")
    for name in sorted(node.links, key=lambda name: name if name[0] == "." else ""):
        if name not in (".checksums", ".order"):
            yield from spec_lines_of(node.links[name], f"{path}/{name}".lstrip("/"), seen)


def test_the_valid_vectors_have_not_changed():
    lines = (VECTORS / "SHA256SUMS").read_bytes().splitlines(keepends=True)
    for count, digest in RELEASED.items():
        assert hashlib.sha256(b"".join(lines[:count])).hexdigest() == digest
    pinned = dict(reversed(line.decode().split()) for line in lines)
    files = {f.relative_to(VECTORS).as_posix(): f for f in files_below(VECTORS)}
    kept = {name: f.read_bytes() for name, f in files.items() if not name.startswith("invalid/")}
    assert {name: hashlib.sha256(data).hexdigest() for name, data in kept.items()} == pinned


def test_the_script_leaves_valid_vectors_alone_and_makes_the_same_invalid_ones(tmp_path):
    folder = shutil.copytree(VECTORS, tmp_path / "vectors", ignore=lambda *_: ["invalid"])
    (folder / "invalid").mkdir()
    (folder / "valid/keys.h5").write_bytes(b"kept")
    make_vectors.main(folder)
    with pytest.raises(FileExistsError):
        make_vectors.pin(folder, "valid/keys.h5", b"new")
    made = {f.relative_to(folder): f.read_bytes() for f in files_below(folder)}
    there = {f.relative_to(VECTORS): f.read_bytes() for f in files_below(VECTORS)}
    assert made == {**there, (folder / "valid/keys.h5").relative_to(folder): b"kept"}


def test_the_vectors_use_every_type_dtype_attribute_and_reserved_name_of_the_specification():
    pages = [VECTORS.parent / name for name in ("format.md", "libraries.md")]
    page = "\n".join(each.read_text(encoding="utf-8") for each in pages)
    tables = re.findall(r"^\| (?:Type|Dtype|Name|Attribute) \|.*\n((?:\|.*\n)+)", page, re.M)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    specified = set(re.findall(r"`([^`]+)`", " ".join(cells)))
    specified |= {"module", "optimizer", "scheduler", "scaler", "stateful", "tensor_object"}
    assert len(specified) > 120
    listings = "".join(map(expected_listing, VALID))
    used = re.findall(r'type="(\w+)"|\t(\w+)\[|(\w+)=|/(\.\w+)', listings)
    # A listing leaves out the first two, which every reader needs; a dict has no attribute.
    assert specified - {word for words in used for word in words} <= {
        ".checksums",
        ".order",
        "dict",
    }


@pytest.mark.parametrize("path", VALID, ids=lambda path: path.stem)
def test_h5py_and_python_read_what_a_valid_vector_holds(path):
    assert h5py_reader.listing(path) == expected_listing(path)
    with open_sealed(path) as file:
        assert "".join(lines_of(file, file.nodes[-1], "", {})) == expected_listing(path)


def test_the_collective_vector_reads_as_the_file_that_is_merged_from_it(file):
    directory, expected = (
        VECTORS / "directories/ranks",
        expected_listing(VECTORS / "valid/ranks.h5"),
    )
    assert "".join(spec_lines_of(spec_shards.read(directory), "", {})) == expected
    with open_file(directory) as opened:
        assert "".join(lines_of(opened, opened.nodes[-1], "", {})) == expected
    portackpt.convert(directory, file)
    assert h5py_reader.listing(file).splitlines()[1:] == expected.splitlines()[1:]


@pytest.mark.parametrize(("name", "verdict", "words"), RANK_ROWS, ids=[row[0] for row in RANK_ROWS])
def test_a_refused_collective_vector_gets_its_verdict(name, verdict, words):
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(ERRORS[verdict], match=f"{name}: .*{re.escape(words)}"):
            read(VECTORS / "directories" / name)


def test_columns_stand_for_the_rows_that_h5py_reads_in_the_same_tree_without_them():
    expected = h5py_reader.listing(VECTORS / "columns/rows.h5")
    for padded, text in {"6100": "61", "0000": "00"}.items():  # Python drops the padding
        expected = expected.replace(f'"str"\t{padded}\n', f'"str"\t{text}\n')
    with open_sealed(VECTORS / "columns/valid.h5") as file:
        assert "".join(lines_of(file, file.nodes[-1], "", {})) == expected
    first, second = (portackpt.load(VECTORS / f"columns/{name}.h5") for name in ("valid", "rows"))
    assert repr(first) == repr(second)
    assert first["replay"][0][1] is first["replay"][1][0]
    assert first["mixed"][1] is first["mixed"][3]


@pytest.mark.parametrize(("name", "verdict", "words"), column_files.VERDICTS)
def test_a_refused_vector_with_columns_gets_its_verdict(name, verdict, words):
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(ERRORS[verdict], match=f"{name}.h5: .*{words}"):
            read(VECTORS / f"columns/{name}.h5")


@pytest.mark.parametrize(("name", "verdict", "words"), ROWS, ids=[row[0] for row in ROWS])
def test_an_invalid_vector_gets_its_verdict(name, verdict, words):
    path = VECTORS / f"invalid/{name}.h5"
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(ERRORS[verdict], match=f"{name}.h5: .*{re.escape(words)}") as refusal:
            read(path)
        assert ("foreign=True" in str(refusal.value)) == (verdict == "unsealed")
    if verdict not in ("invalid", "limit") and name not in OF_CHUNKS:
        with pytest.raises(h5py_reader.Refused, match=verdict):
            h5py_reader.listing(path)
