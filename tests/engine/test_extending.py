"""The examples in the docstrings of `Kind` and `Leaf` work as they are written."""

import inspect
import re
import textwrap

import h5py
import numpy as np
import pytest
import torch
from support import kinds  # noqa: F401

import portackpt
from portackpt._engine import registry
from portackpt._engine.kind import Kind
from portackpt._engine.leaf import Fillable, Leaf


@pytest.fixture
def example(monkeypatch):
    """Runs the indented block of a class's docstring, and forgets its kinds afterwards."""
    monkeypatch.setattr(registry, "BY_NAME", dict(registry.BY_NAME))
    monkeypatch.setattr(registry, "BY_CLASS", dict(registry.BY_CLASS))

    def run(cls):
        names = {"__name__": "example"}
        exec(textwrap.dedent(re.search(r"(\n+    .*)+", inspect.getdoc(cls))[0]), names)
        return names

    yield run
    registry.kind_of_class.cache_clear()


def test_a_container_from_the_docstring_saves_loads_restores_and_clones(example, file):
    cls = example(Kind)["Shelf"]

    def shelf(label, **things):
        made = cls(label)
        made.things.update(things)
        return made

    tree = {"s": shelf("tools", a=torch.arange(3.0), n=5), "plain": shelf("notes", x=1, y=[2])}
    portackpt.save(tree, file)
    with h5py.File(file) as stored:
        assert stored["s/a"][:].tolist() == [0, 1, 2]

    for made in portackpt.load(file), portackpt.clone(tree):
        assert (made["s"].label, made["s"].things["a"].tolist()) == ("tools", [0, 1, 2])
        assert vars(made["plain"]) == {"label": "notes", "things": {"x": 1, "y": [2]}}
        assert made["s"].things["a"].data_ptr() != tree["s"].things["a"].data_ptr()

    filled, plain = shelf("fresh", a=(own := torch.zeros(3)), n=0), shelf("old", z=0)
    portackpt.restore({"s": filled, "plain": plain}, file)
    assert (own.tolist(), filled.things["n"], filled.label) == ([0, 1, 2], 5, "tools")
    assert filled.things["a"] is own
    assert vars(plain) == vars(tree["plain"])


def test_a_containers_extras_and_keys_are_never_lost_in_silence(example, file):
    names = example(Kind)

    def shelf(label, **things):
        made = names["Shelf"](label)
        made.things.update(things)
        return made

    def holding(value):
        module = torch.nn.Linear(1, 1)
        module.shelf = value
        return module

    portackpt.save([shelf("saved", a=torch.ones(2))], file)
    with pytest.raises(portackpt.MismatchError, match="the file has 0/a, and the target has 0/b"):
        portackpt.restore([shelf("fresh", b=torch.zeros(2))], file)

    portackpt.save(holding(shelf("saved", a=torch.ones(2))), file)
    portackpt.restore(model := holding(shelf("fresh", a=torch.zeros(2))), file)
    assert (model.shelf.label, model.shelf.things["a"].tolist()) == ("saved", [1, 1])

    portackpt.save(holding(shelf("saved", n=3)), file)
    portackpt.restore(holding(shelf("saved", n=3)), file)
    with pytest.raises(portackpt.MismatchError, match="attributes=True"):
        portackpt.restore(model := holding(shelf("saved")), file)
    portackpt.restore(model, file, attributes=True)
    assert model.shelf.things == {"n": 3}

    class WithoutAssign(Kind):
        name, base, is_container = "shelf", names["Shelf"], True
        split, build = names["ShelfKind"].split, names["ShelfKind"].build

    portackpt.save([shelf("saved", a=torch.ones(2))], file)
    registry.add([WithoutAssign()])
    with pytest.raises(portackpt.MismatchError, match="the mixin Assigns"):
        portackpt.restore([shelf("fresh", a=torch.zeros(2))], file)


def test_a_fillable_family_is_filled_only_where_it_fits(example, file):
    names = example(Leaf)
    grid = names["Grid"]
    registry.add(
        [type("Filled", (names["Grids"], Fillable), {"fill": example(Fillable)["fill"]})()]
    )
    portackpt.save({"g": torch.arange(3.0)}, file)
    portackpt.restore(target := {"g": (own := grid(np.zeros(3)))}, file)
    assert target["g"] is own
    assert own.values.tolist() == [0, 1, 2]
    portackpt.restore(target := {"g": (short := grid(np.ones(1)))}, file, attributes=True)
    assert (target["g"].values.tolist(), short.values.tolist()) == ([0, 1, 2], [1])


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_an_array_family_from_the_docstring_saves_loads_restores_and_clones(example, file, size):
    grid, values = example(Leaf)["Grid"], np.arange(size, dtype="float32")
    portackpt.save({"own": grid(values), "tensor": torch.from_numpy(values)}, file)
    with h5py.File(file) as stored:
        assert np.array_equal(stored["own"][:], values)
    assert np.array_equal(portackpt.load(file)["own"].values, values)
    assert np.array_equal(portackpt.clone([grid(values)])[0].values, values)

    target = {"own": grid(np.zeros(size, "float32")), "tensor": grid(np.zeros(size, "float64"))}
    portackpt.restore(target, file)
    assert [each.values.dtype for each in target.values()] == ["float32", "float64"]
    assert all(np.array_equal(each.values, values) for each in target.values())
    if size:
        with pytest.raises(portackpt.MismatchError, match=rf"own is float32\[{size}\] in the file"):
            portackpt.restore({**target, "own": grid(np.zeros(7, "float32"))}, file)


def _descendants(cls):
    return {cls}.union(*map(_descendants, cls.__subclasses__()))


def test_a_kind_that_has_a_mixins_method_has_the_mixin():
    """Or else the engine would never call that method."""
    for name in "jax", "pandas", "omegaconf":
        registry.named({"pandas": "series", "omegaconf": "dict_config"}.get(name, name))
    classes = _descendants(Kind)
    owners = {}
    for cls in (c for c in classes if c.__module__.startswith("portackpt._engine.")):
        for name in vars(cls).keys() - vars(Kind).keys():
            if inspect.isfunction(vars(cls)[name]) and not cls.__name__.startswith("_"):
                owners.setdefault(name, []).append(cls)
    assert {"encode", "match", "assign", "fill"} <= owners.keys()
    stray = [
        (cls, name)
        for cls in classes
        for name in vars(cls).keys() & owners.keys()
        if not issubclass(cls, tuple(owners[name]))
    ]
    assert stray == []
