"""spec/compression.md and "A delta" in incremental.md hold for the vectors and for new files."""

import re
import zlib

import numpy as np
import pytest
import torch
from spec.make_vectors import VECTORS
from spec.test_vectors import ERRORS, OF_CHUNKS, expected_listing, spec_lines_of
from support.ranks import on_ranks

import portackpt
from spec import spec_base, spec_chunks, spec_reader, spec_shards

TABLES = {"incremental/deltas": ".h5", "directories/compressed": ""}
ROWS = {
    name: ((VECTORS / table).with_name(name + suffix), verdict, words)
    for table, suffix in TABLES.items()
    for row in (VECTORS / f"{table}-verdicts.tsv").read_text().splitlines()
    for name, verdict, words in [row.split("\t")]
}

pytestmark = pytest.mark.unjudged


def counting(*shape, negated=()):
    values = np.arange(np.prod(shape), dtype=np.float32)
    values[list(negated)] *= -1
    return values.reshape(shape)


def sparse_bytes():
    values = np.zeros(200_000, np.uint8)
    values[[65_535, 131_072, 131_082, 199_999]] = 1, 2, 3, 4
    return values


EXPECTED = {
    "incremental/deltas.h5": {
        "added": counting(6, 3, negated=[4, *range(12, 18)]),
        "removed": counting(3, 3, negated=[8]),
        "same": counting(600),
        "shortened": counting(310),
        "tokens": counting(600, negated=[1, 2, 256, 513, *range(524, 530), 599]),
    },
    "incremental/deltas-in-segments.h5": {"w": sparse_bytes()},
    "directories/compressed": {"same": counting(20), "w": counting(4, 3)},
}


def assert_holds(root, tree):
    for name, tensor in tree.items():
        node, raw = root.links[name], torch.as_tensor(tensor).flatten().view(torch.uint8)
        assert (node.shape, node.data) == (tuple(tensor.shape), raw.numpy().tobytes()), name


@pytest.mark.parametrize(
    "path", sorted(VECTORS.glob("valid/compressed-*.h5")), ids=lambda p: p.stem
)
def test_the_reader_of_the_specification_reads_a_compressed_vector(path):
    root = spec_reader.read(path.read_bytes())[-1]
    assert "".join(spec_lines_of(root, "", {})) == expected_listing(path)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_vector_with_deltas_holds_what_the_readme_says(name):
    path, expected = VECTORS / name, EXPECTED[name]
    portackpt.verify(path)
    loaded = {key: np.asarray(value) for key, value in portackpt.load(path).items()}
    np.testing.assert_equal(loaded, expected)
    assert_holds((spec_shards if path.is_dir() else spec_base).read(path), expected)


@pytest.mark.parametrize("name", ROWS)
def test_a_refused_vector_with_deltas_gets_its_verdict(name):
    path, verdict, words = ROWS[name]
    for read in (portackpt.load, portackpt.verify):
        with pytest.raises(ERRORS[verdict], match=f"{path.name}: .*{re.escape(words)}"):
            read(path)


@pytest.mark.parametrize("name", [name for name, row in OF_CHUNKS.items() if row[0] == "damaged"])
def test_a_damaged_chunk_is_refused_by_the_specification_and_without_verification(name):
    path = VECTORS / f"invalid/{name}.h5"
    with pytest.raises((AssertionError, zlib.error)):
        spec_reader.read(path.read_bytes())
    if name != "chunk-of-other-values":  # only the checksum of its block is wrong
        with pytest.raises(portackpt.CorruptError):
            portackpt.load(path, verify=False)


def test_the_library_writes_the_streams_of_the_specification(file):
    halves = torch.randint(256, (70_001,), dtype=torch.int16)  # a long stored plane, and a run
    tree = {
        "bytes": torch.randint(3, (3, 3000), dtype=torch.uint8),
        "complex": torch.randn(1500).to(torch.complex128),
        "halves": halves,
        "padded": torch.zeros(2, 3, 30_001),
        "weights": torch.randn(100, 90).bfloat16(),
    }
    portackpt.save(tree, file, compress=True)
    root = spec_reader.read(file.read_bytes())[-1]
    assert_holds(root, tree)
    assert all(root.links[name].chunk for name in tree)
    assert root.links["padded"].chunk == [1, 2, 30_001]
    firsts = [spec_chunks.bits_of(root.links[name].stored[0]) for name in tree]
    forms = [spec_chunks.form_at(bits, 16) for bits in firsts]
    assert {form if isinstance(form, str) else "coded" for form in forms} == {
        "stored",
        "run",
        "coded",
    }


@pytest.mark.parametrize("compresses_base", [False, True])
def test_the_library_writes_the_deltas_of_the_specification(file, compresses_base):
    old = {name: torch.randn(300, 20) for name in ("added", "removed", "same")}
    old["scattered"] = torch.zeros(140_000, dtype=torch.int8)
    portackpt.save(old, base := file.with_name("base.h5"), compress=compresses_base)
    new = {**old, "added": torch.cat([old["added"], torch.ones(90, 20)])}
    new["removed"] = old["removed"][:250].clone()
    new["scattered"][[0, 1, 300, 5000, *range(6000, 6100), 139_999]] = 1
    portackpt.save(new, file, base=base, compress=True)
    links = spec_reader.read(file.read_bytes(), {"base", "deltas"})[-1].links
    assert [links[name].attrs["type"] for name in new] == ["delta", "delta", "in_base", "delta"]
    assert_holds(spec_base.read(file), new)


def _save_twice(folder):
    torch.manual_seed(0)
    tree = {name: torch.randn(20_000).bfloat16() for name in "abcd"}
    portackpt.save(tree, folder / "base", collective=True, compress=True)
    tree["a"][7] = tree["b"][9] = 1
    portackpt.save(tree, folder / "run", collective=True, compress=True, base=folder / "base")
    return {name: tensor.view(torch.int16).numpy() for name, tensor in tree.items()}


@pytest.mark.slow
def test_ranks_write_the_compressed_shards_of_the_specification(tmp_path):
    tree, _ = on_ranks(2, _save_twice, tmp_path)
    shards = [path.read_bytes() for path in tmp_path.glob("run/shard-*")]
    roots = [spec_reader.read(shard, {"base", "deltas"})[-1] for shard in shards]
    assert {root.attrs["required_features"] for root in roots} == {"compression", "base deltas"}
    assert_holds(spec_shards.read(tmp_path / "run"), tree)
