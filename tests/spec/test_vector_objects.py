"""What `load` and `restore` make of the valid vectors: the promise that old files keep working."""

import pathlib
import random

import numpy as np
import pytest
import torch
from spec.make_vectors import VECTORS
from spec.vector_training import INPUT, train, untrained
from support import subclasses
from support.processes import in_fresh_process
from support.trees import assert_same

import portackpt
from portackpt import _core
from spec import vector_classes, vector_training, vector_values

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.filterwarnings("ignore:(Sparse|ComplexHalf|torch.quantize|Lazy)"),
]


def path_of(name):
    return VECTORS / f"valid/{name.replace('_', '-')}.h5"


def load(name, **options):
    return portackpt.load(path_of(name), trusted=vector_classes.TRUSTED, **options)


@pytest.mark.parametrize("make", vector_values.TREES, ids=lambda make: make.__name__)
def test_values_and_tensors_come_back_exactly(make):
    assert_same(load(make.__name__), make())


@pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with NumPy 2")
def test_strings_come_back_with_their_missing_value():
    expected = np.array(["a", None], np.dtypes.StringDType(na_object=None, coerce=False))
    assert_same(load("missing_strings")["x"], expected)


def test_twins_and_views_share_their_memory():
    tree = load("ties")
    tree["a"][4] = -1
    assert tree["twin"][4] == tree["view"][0] == -1


@pytest.mark.parametrize("vector", ["dtypes", "bcomplex32"])
def test_every_dtype_that_this_torch_has_keeps_its_bits(vector):
    with portackpt.open(path_of(vector)) as checkpoint:
        for name in checkpoint.paths():
            if hasattr(torch, name):
                assert_same(checkpoint[name], vector_values.tensor_of(name))
            else:
                with pytest.raises(portackpt.UnsupportedError, match=name):
                    checkpoint[name]
        assert set() < set(checkpoint.paths()) <= set(_core.DTYPES)


def state_of(run):
    optimizer = run["optimizer"]
    moments = [dict(optimizer.state[parameter]) for parameter in run["model"].parameters()]
    return [dict(run["model"].state_dict()), moments, optimizer.param_groups[0]["lr"], run["step"]]


def resume():
    rebuilt, restored = portackpt.load(path_of("training")), untrained()
    portackpt.restore(restored, path_of("training"))
    assert rebuilt["model"][2].weight is rebuilt["model"][0].weight
    assert rebuilt["scheduler"].optimizer is rebuilt["optimizer"]
    return [state_of(run) for run in (train(rebuilt, 4), train(restored, 4), train(untrained(), 7))]


def test_training_resumes_from_rebuilt_and_from_restored_objects():
    rebuilt, restored, unbroken = in_fresh_process(resume)
    torch.testing.assert_close(rebuilt, restored, rtol=0, atol=0)
    # The first three steps ran on another torch and processor, whose last bits may differ.
    torch.testing.assert_close(rebuilt, unbroken, rtol=1e-9, atol=1e-12)
    with portackpt.open(path_of("training")) as checkpoint:
        assert checkpoint.metadata == {"run": 1}


def test_modules_keep_their_hooks_parametrizations_and_plain_tensors():
    tree, expected = load("modules"), vector_training.modules()
    for name in ("hooked", "normed"):
        torch.testing.assert_close(tree[name](INPUT), expected[name](INPUT))
    hooked = tree["hooked"]
    assert list(hooked.state_dict()) == ["weight", "bias"]
    assert_same([hooked.cache, hooked.wiring], [torch.ones(1), torch.arange(2)])
    hooked.load_state_dict(hooked.state_dict())
    assert hooked.was_loaded
    hooked.handle.remove()
    torch.testing.assert_close(hooked(INPUT), -expected["hooked"](INPUT))
    assert tree["lazy"](torch.ones(3)).shape == (2,)
    assert load("modules", rebuild=False)["hooked"]._metadata[""]["unit"] == "m"


def test_a_module_that_cannot_be_rebuilt_is_restored():
    with pytest.raises(portackpt.UnsupportedError, match="lambda"):
        load("not_rebuildable")
    model = torch.nn.Linear(2, 2).double()
    portackpt.restore({"model": model}, path_of("not_rebuildable"))
    torch.testing.assert_close(model(INPUT), vector_training.not_rebuildable()["model"](INPUT))


def test_optimizers_without_a_model_keep_their_state():
    tree = load("optimizers")
    for name in ("positional", "named"):
        [parameter] = tree[name].param_groups[0]["params"]
        assert_same(tree[name].state[parameter], {"momentum_buffer": torch.full([2], 2.0)})
    assert tree["positional"].state["calls"] == {"count": 4}
    assert tree["named"].param_groups[0]["param_names"] == ["fc.bias"]
    assert load("optimizers", rebuild=False)["own"] == {"left": 3}


def test_stateful_objects_keep_their_state():
    tree = load("stateful")
    assert (tree["scaler"].get_scale(), tree["position"].steps) == (8.0, 5)


def draws(tree):
    own = [tree[name].random() for name in ("python", "numpy", "legacy")]
    own.append(torch.rand((), generator=tree["torch"]).item())
    return [*own, random.random(), np.random.random(), torch.rand(()).item()]


def test_generators_go_on_with_their_streams():
    expected = draws(vector_training.generators())
    tree = load("generators")
    tree["global"].apply()
    assert draws(tree) == expected


def test_forms_that_another_writer_may_choose_are_read():
    with pytest.warns(portackpt.PortackptWarning, match="cuda:7"):
        tree = load("other_writer")
    assert_same(dict(tree.pop("module")), {"weight": torch.tensor([3.0])})
    expected = {
        "blocks": torch.arange(40.0),
        "from_gpu": torch.ones(1),
        "in_data": 7,
        "inline": torch.tensor([1.0, 2.0]),
        "julia": {"a": "b"},
        "packed": (1, 2),
        "padded": "abc",
        "path": pathlib.PureWindowsPath("C:/a"),
        "unpacked": list(range(16)),
    }
    assert_same(tree, expected)


def test_what_was_converted_from_a_pickle_is_loaded_and_restored():
    path, saved = path_of("converted_pickle"), vector_training.pickled()
    tree = portackpt.load(path, trusted=[subclasses.Scaled, subclasses.Layout])
    assert [(t.is_meta, t.dtype, t.shape, t.stride()) for t in (tree["meta"], tree["turned"])] == [
        (True, torch.float32, (2, 3), (3, 1)),
        (True, torch.int8, (3, 2), (1, 3)),
    ]
    portackpt.restore(target := vector_training.pickled(0.5), path, select=["model", "scaled"])
    assert target["model"][0].eps == 0.25
    for found in tree, target:
        assert_same(subclasses.values_of(found["scaled"]), subclasses.values_of(saved["scaled"]))


def test_later_additions_are_ignored_or_named():
    assert_same(load("later_additions", select="known"), {"known": {"w": torch.ones(1)}})
    for name in ("new_dtype", "new_type"):
        with pytest.raises(portackpt.UnsupportedError, match=f"{name}.*x-unknown"):
            load("later_additions", select=name)
    with pytest.raises(portackpt.Error, match="x-unknown"):
        portackpt.restore({"new_dtype": torch.zeros(())}, path_of("later_additions"))


def test_a_sharded_directory_is_one_tree():
    assert_same(portackpt.load(VECTORS / "sharded"), {"step": 3, "w": torch.arange(4.0).view(2, 2)})


def test_helpers_and_wrappers_are_rebuilt_and_restored():
    assert_same(load("helpers"), vector_training.helpers())
    target = vector_training.helpers(steps=0)
    portackpt.restore(target, path_of("helpers"))
    assert_same(target, vector_training.helpers())
