"""Files with sound checksums that break the format. Each kind was first found by the fuzzer."""

import pytest
import torch
from support import forging
from support.forging import group, reference
from support.fuzzing import samples

import portackpt
from portackpt import FormatError, MismatchError, UnsupportedError

pytestmark = pytest.mark.unjudged


def edit(file, make, path, node=None, **attrs):
    """Save `make()` with another node at `path`, or with other attributes there."""
    root = forging.nodes_of(make())
    above, _, name = path.rpartition("/")
    if node is not None:
        root.at(above).children[name] = forging.value(node)
    root.at(path).attrs.update(attrs)
    forging.write(root, file)


@pytest.mark.parametrize(
    ("make", "path", "node", "attrs"),
    [
        (samples.scalars, ".metadata", 1, {}),
        (samples.scalars, ".metadata", [1], {}),
        (samples.scalars, "values", None, {"type": "reference"}),
        (samples.sparse, "0", None, {"dtype": 1}),
        (samples.sparse, "0", None, {"shape": (-1, 4)}),
        (samples.sparse, "0/values", "text", {}),
        (samples.dense, "views/.tensors/1", reference("views/1"), {}),
        (samples.dense, "views/0", None, {"strides": 1}),
        (samples.objects, "net/.plain", [[1]], {}),
        (samples.training, "optimizer/param_groups/0/params", [{}], {}),
    ],
)
def test_a_node_of_the_wrong_form_is_refused_on_opening(make, path, node, attrs, file):
    edit(file, make, path, node, **attrs)
    with pytest.raises(FormatError, match=r"run\.h5: .* breaks the format"):
        portackpt.open(file)


@pytest.mark.parametrize(
    ("make", "path", "node", "error"),
    [
        (samples.training, "optimizer/.object/param_groups/0/params", 1, UnsupportedError),
        (samples.training, "optimizer/.object/param_groups/0/params/0", "a", UnsupportedError),
        (
            samples.training,
            "optimizer/.object/param_groups/0/fused",
            torch.ones(2),
            UnsupportedError,
        ),
        (samples.training, "optimizer/param_groups/0/params", ["a", "a"], FormatError),
        (samples.arrays, "4/description", "(2,)i1,i1", FormatError),
        (samples.generators, "2/bit_generator", "seed", UnsupportedError),
    ],
)
def test_a_part_of_the_wrong_type_is_refused_on_loading(make, path, node, error, file):
    edit(file, make, path, node)
    with pytest.raises(error, match=r"run\.h5: "):
        portackpt.load(file)


@pytest.mark.parametrize(
    ("make", "path", "node", "error"),
    [
        (samples.training, "model/1/.info", [1], FormatError),
        (samples.objects, "average/.value/.attributes/_metadata", {"": 1}, FormatError),
        (samples.generators, "2/bit_generator", torch.ones(2), MismatchError),
    ],
)
def test_a_part_of_the_wrong_type_is_refused_on_restoring(make, path, node, error, file):
    def saved():
        tree = make()
        if make is samples.objects:  # only other keys make the versions matter
            del tree["average"].state["bias"]
        return tree

    edit(file, saved, path, node)
    with pytest.raises(error, match=r"run\.h5: "):
        portackpt.restore(make(), file, trusted=samples.TRUSTED)


def test_a_label_is_not_taken_for_a_key_that_reads_the_same(file):
    keys = group("dict", {"@=a": 0.5})
    forging.write(group("dict", {"@=a": 1, "%40=a": 2, ".keys": keys}), file)
    assert portackpt.load(file) == {0.5: 1, "@=a": 2}
