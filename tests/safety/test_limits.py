"""The limits of spec/format.md. spec/vectors/invalid/ has a file past each of the small ones."""

import io

import pytest
import torch
from support import hollow_files
from support.trees import assert_same

import portackpt
from portackpt._file.native import open_sealed
from portackpt._file.node import Node
from portackpt._file.writer import write_tree

pytestmark = pytest.mark.unjudged


class Counting(io.FileIO):
    count = 0

    def readinto(self, buffer):
        size = super().readinto(buffer)
        self.count += size
        return size

    def read(self, size):
        data = super().read(size)
        self.count += len(data)
        return data


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (hollow_files.past_the_limit, portackpt.LimitError, "bytes of metadata"),
        (hollow_files.of_inline_values, portackpt.LimitError, "bytes of inline values"),
        (hollow_files.of_headers, portackpt.CorruptError, "not an object header"),
        (hollow_files.of_both, portackpt.CorruptError, "not an object header"),
        (hollow_files.of_one_header, portackpt.CorruptError, "message of type 0"),
    ],
)
def test_metadata_that_is_only_claimed_is_refused_unread(file, make, error, words):
    make(file)
    with Counting(file) as stream:
        with pytest.raises(error, match=words):
            portackpt.load(stream)
        assert 0 < stream.count < 64 << 20


def test_metadata_that_is_read_in_pieces_is_exact_and_still_verified(file):
    """Past 64 MiB, with the longest messages lying across the ends of the pieces."""
    texts = [f"{number:04}" * 15_990 for number in range(1100)]
    links = {str(number): Node({"note": text}, {}) for number, text in enumerate(texts)}
    links["inline"] = Node({"type": "bytes"}, None, "uint8", (4,), 4, b"abcd")
    write_tree(Node({}, links), file, False, None)
    with open_sealed(file) as opened:
        *groups, inline = opened.root.children.values()
        assert ([group.attrs["note"] for group in groups], inline.data) == (texts, b"abcd")

    with file.open("r+b", buffering=0) as stream:
        start = stream.read(16_384)
        first_header = start.index(b"OHDR")
        for at, words in [(65, "checksum"), (16_000, "checksum"), (first_header, "header")]:
            stream.seek(at)
            stream.write(bytes([start[at] ^ 1]))
            with pytest.raises(portackpt.CorruptError, match=words):
                portackpt.verify(file)
            stream.seek(at)
            stream.write(start[at : at + 1])


def nested(levels, wrap=lambda inner: {"a": inner}):
    tree = 1
    for _ in range(levels):
        tree = wrap(tree)
    return tree


def doubled(levels, size=1):
    return nested(levels, lambda inner: {"a" * size: inner, "b" * size: inner})


@pytest.mark.parametrize(
    ("make", "largest", "words"),
    [
        (nested, 250, "250"),
        (lambda levels: nested(levels, lambda inner: [inner]), 250, "250"),
        (lambda levels: nested(levels, lambda inner: (inner,)), 250, "250"),
        (lambda levels: nested(levels, lambda inner: {"a" * 4095: inner}), 16, "in one path"),
        (lambda levels: doubled(levels, 4096), 9, "bytes in all paths"),
        (lambda rank: torch.ones([1] * rank), 64, "dimensions"),
        pytest.param(doubled, 18, "paths", marks=pytest.mark.slow),
    ],
)
def test_the_largest_tree_loads_and_a_larger_one_is_not_saved(file, make, largest, words):
    portackpt.save(make(largest), file, fsync=False)
    saved = file.read_bytes()
    with pytest.raises(portackpt.LimitError, match=f"run.h5: .*{words}"):
        portackpt.save(make(largest + 1), file)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], saved)
    loaded, expected = portackpt.load(file), make(largest)
    assert torch.equal(loaded, expected) if torch.is_tensor(expected) else loaded == expected


def test_a_key_longer_than_a_name_is_kept(file):
    tree = {"a" * 4096: 1, "b" * 4097: 2, "/" * 1366: 3, "c" * 1_000_000: 4}
    portackpt.save(tree, file, fsync=False)
    assert_same(portackpt.load(file), tree)


def test_the_most_inline_values_for_their_headers_stay_within_the_limit():
    """So only the checksums can bring a real tree to that limit, however large the tree is."""
    file = io.BytesIO()
    portackpt.save([bytes([number]) * 4096 for number in range(200)], file)
    assert 32 * (len(file.getvalue()) - 200 * 4096) > 200 * 4096
