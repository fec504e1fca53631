"""JAX's arrays and pytrees. Each test has its own process, since JAX does not survive a fork."""

import dataclasses
import functools
import sys
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from support.processes import in_fresh_process, run_python
from support.trees import assert_same

import portackpt
from portackpt import MismatchError, UnsupportedError, UntrustedError

pytestmark = pytest.mark.slow


def with_jax(test):
    """It gets the modules `jax` and `jax.numpy`, and four devices."""

    def outer(file):
        in_fresh_process(_run, test.__name__, file)

    _TESTS[test.__name__] = test
    return outer


_TESTS = {}


def _run(name, file):
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
    _TESTS[name](file, jax, jax.numpy)


def train(name, file, *, saves, devices=1):
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    from support import jax_runs

    tree, step = getattr(jax_runs, name)(0 if saves else 1)
    if saves:
        for _ in range(3):
            step(tree)
        portackpt.save(tree, file)
    elif devices > 1:
        tree = jax_runs.spread(tree)
        before = jax.tree.map(lambda leaf: leaf.sharding, tree)
        portackpt.restore(tree, file)
        assert jax.tree.map(lambda leaf: leaf.sharding, tree) == before
        assert len(tree["average"]["params"]["Dense_0"]["kernel"].devices()) == devices
        # Sums over devices round in another order, so the steps run on one.
        tree = jax.device_put(tree, jax.devices()[0])
    else:
        assert not portackpt.restore(tree, file).differences
    halfway = jax_runs.contents(tree)
    for _ in range(3):
        step(tree)
    return halfway, jax_runs.contents(tree)


@pytest.mark.parametrize(
    ("name", "devices"), [("linen", 1), ("linen", 4), ("frozen", 1), ("in_nnx", 1), ("equinox", 1)]
)
def test_a_run_resumes_bit_for_bit(file, name, devices):
    expected = in_fresh_process(train, name, file, saves=True)
    assert expected[0] != expected[1]
    assert in_fresh_process(train, name, file, saves=False, devices=devices) == expected


@with_jax
def test_every_dtype_and_key_comes_back(file, jax, jnp):
    from support.jax_runs import contents

    kinds = {np.dtype(each) for each in vars(jnp).values() if type(each) is type(jnp.float32)}
    # JAX itself cannot put a float6 on the CPU.
    with jax.enable_x64(True):
        tree = {
            kind.name: jax.device_put(np.array([[1, 0, 1], [1, 1, 0]]).astype(kind))
            for kind in kinds
            if not kind.name.startswith("float6")
        }
    assert len(tree) > 25
    tree |= {"weak": jnp.asarray(2.0), "empty": jnp.ones((0, 2)), "old": jax.random.PRNGKey(1)}
    tree |= {"key": jax.random.key(2), "rbg": jax.random.split(jax.random.key(3, impl="rbg"))}
    portackpt.save_async(tree, file).result()
    assert contents(portackpt.load(file)) == contents(tree)
    assert contents(portackpt.clone(tree)) == contents(tree)
    target = {n: jax.ShapeDtypeStruct(each.shape, each.dtype) for n, each in tree.items()}
    portackpt.restore(target, file)
    assert contents(target) == contents(tree)


@with_jax
def test_paths_are_key_paths(file, jax, jnp):
    from support import jax_runs

    tree = jax_runs.spread(jax_runs.frozen(0)[0])
    portackpt.save(tree, file)
    with h5py.File(file) as stored:
        kernel = tree["state"].params["params"]["Dense_1"]["kernel"]
        assert np.array_equal(stored["state/params/params/Dense_1/kernel"], kernel)


@with_jax
def test_torch_and_jax_read_each_others_arrays(file, jax, jnp):
    model = torch.nn.BatchNorm1d(3).bfloat16()
    model(torch.rand(4, 3).bfloat16())
    portackpt.save(model, file)
    arrays = portackpt.load(file, arrays="jax", rebuild=False)
    for name, tensor in model.state_dict().items():
        assert isinstance(arrays[name], jax.Array)
        assert (f"torch.{arrays[name].dtype}", arrays[name].tolist()) == (
            str(tensor.dtype),
            tensor.tolist(),
        )
    target = {name: jnp.zeros(each.shape) for name, each in arrays.items()}
    portackpt.restore(target, file)
    assert target["running_var"].dtype == jnp.float32
    assert target["running_var"].tolist() == model.running_var.tolist()
    portackpt.save(dict(arrays), file)
    assert_same(portackpt.load(file, arrays="torch"), dict(model.state_dict()))
    portackpt.restore(twin := torch.nn.BatchNorm1d(3).bfloat16(), file)
    assert_same(twin.state_dict(), model.state_dict())


@with_jax
def test_loaded_arrays_can_be_donated(file, jax, jnp):
    portackpt.save({"a": jnp.arange(1 << 20)}, file)
    array = portackpt.load(file)["a"]
    assert not array.committed
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)
    assert np.array_equal(doubled(array), 2 * np.arange(1 << 20))
    doubled(array := jnp.arange(9))
    with pytest.raises(UnsupportedError, match="a is an array that was donated"):
        portackpt.save({"a": array}, file)


@with_jax
def test_an_old_state_stays_as_it_was(file, jax, jnp):
    from support import jax_runs

    portackpt.save(saved := jax_runs.linen(0)[0], file)
    target = jax_runs.linen(1)[0]
    old = target["state"]
    target["average"] = jax.tree.map(jnp.copy, old.params)
    before = jax_runs.contents(old)
    portackpt.restore(target, file)
    assert jax_runs.contents(old) == before
    assert jax_runs.contents(target) == jax_runs.contents(saved)


@with_jax
def test_one_dict_at_two_paths_gets_both_values(file, jax, jnp):
    portackpt.save({name: {"in": {"w": jnp.full(2, ord(name))}} for name in "ab"}, file)
    target = {"a": (shared := {"in": {"w": jnp.zeros(2, int)}}), "b": shared}
    portackpt.restore(target, file)
    assert [target[name]["in"]["w"].tolist() for name in "ab"] == [[97, 97], [98, 98]]


@with_jax
def test_one_mutable_object_at_two_paths_is_refused(file, jax, jnp):
    from flax import nnx

    portackpt.save([nnx.Param(jnp.ones(2)), nnx.Param(jnp.zeros(2))], file)
    with pytest.raises(MismatchError, match="tied in the target but differ"):
        portackpt.restore([shared := nnx.Param(jnp.full(2, 5.0)), shared], file)
    portackpt.restore(target := [shared, portackpt.clone(shared)], file)
    assert [each[...].tolist() for each in target] == [[1, 1], [0, 0]]


@with_jax
def test_an_immutable_root_is_restored_inside_a_dict(file, jax, jnp):
    from support import jax_runs

    portackpt.save(saved := jax_runs.linen(0)[0]["state"], file)
    state = jax_runs.linen(1)[0]["state"]
    with pytest.raises(MismatchError, match=r"rename={'': 'state'}"):
        portackpt.restore(state, file)
    portackpt.restore(target := {"state": state}, file, rename={"": "state"})
    assert jax_runs.contents(target["state"]) == jax_runs.contents(saved)


@with_jax
def test_another_shape_or_kind_of_key_changes_nothing(file, jax, jnp):
    portackpt.save({"a": jnp.ones(2), "b": (jnp.ones(3),), "key": jax.random.key(0)}, file)
    target = {"a": jnp.zeros(2), "b": (jnp.zeros(4),), "key": jax.random.PRNGKey(0)}
    with pytest.raises(MismatchError, match=r"(?s)b/0 is float32\[3\].*key is threefry2x32 keys"):
        portackpt.restore(target, file)
    assert not target["a"].any()


@with_jax
def test_a_pytree_loads_once_its_package_is_trusted(file, jax, jnp):
    import flax
    import optax
    from support.jax_runs import contents

    params = flax.core.freeze({"a": {"w": jnp.ones(2)}})
    portackpt.save(tree := [params, optax.adam(0.1).init(params)], file)
    with pytest.raises(UntrustedError):
        portackpt.load(file)
    loaded = portackpt.load(file, trusted=["flax", "optax"])
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert contents(loaded) == contents(tree)


@with_jax
def test_a_class_whose_fields_have_changed_is_not_rebuilt_by_position(file, jax, jnp):
    def define(data, static):
        cls = dataclasses.make_dataclass("State", [*data, *static], frozen=True)
        return jax.tree_util.register_dataclass(cls, data, static)

    portackpt.save([define(["a", "b"], [])(jnp.ones(1), jnp.zeros(1))], file)
    for cls in define(["b", "a"], []), define(["a", "b"], ["c"]):
        with pytest.raises(UnsupportedError, match="cannot rebuild 0"):
            portackpt.load(file, trusted=[cls])
    portackpt.restore(target := [define(["b", "a"], [])(jnp.ones(1), jnp.zeros(1))], file)
    assert (target[0].a.tolist(), target[0].b.tolist()) == ([1], [0])


@with_jax
def test_static_fields_stay_the_targets_and_are_reported(file, jax, jnp):
    import equinox as eqx

    class Scaling(eqx.Module):
        weight: jax.Array
        power: int = eqx.field(static=True)

    portackpt.save([Scaling(jnp.ones(2), 2)], file)
    report = portackpt.restore(target := [Scaling(jnp.zeros(2), 3)], file)
    assert (target[0].weight.tolist(), target[0].power) == ([1, 1], 3)
    assert [(each.saved, each.current) for each in report.differences] == [(2, 3)]


@with_jax
def test_a_registered_class_without_jax_arrays_stays_an_object(file, jax, jnp):
    @dataclasses.dataclass(frozen=True)
    class Run:
        weight: torch.Tensor
        best: torch.Tensor = None

    jax.tree_util.register_dataclass(Run, ["weight"], [], ["best"])
    portackpt.save(Run(torch.ones(2), torch.full((2,), 5.0)), file)
    portackpt.restore(target := Run(torch.zeros(2), torch.zeros(2)), file)
    assert (target.weight.tolist(), target.best.tolist()) == ([1, 1], [5, 5])
    with pytest.warns(portackpt.PortackptWarning, match="best holds arrays but is not a child"):
        portackpt.save(Run(jnp.ones(2), jnp.ones(2)), file)


@with_jax
def test_functions_stay_the_targets_and_none_takes_no_array(file, jax, jnp):
    import equinox as eqx

    def mlp(activation, **options):
        return [eqx.nn.MLP(2, 2, 2, 1, activation, key=jax.random.key(0), **options)]

    portackpt.save(mlp(functools.partial(jax.nn.leaky_relu, negative_slope=0.2)), file)
    twin = mlp(functools.partial(jax.nn.leaky_relu, negative_slope=0.2))
    assert not portackpt.restore(twin, file).differences
    report = portackpt.restore(target := mlp(jax.nn.relu), file)
    assert [each.path for each in report.differences] == ["0/activation"]
    assert target[0].activation is jax.nn.relu
    with pytest.raises(MismatchError, match=r"bias is float32\[2\] in the file but None"):
        portackpt.restore(mlp(jax.nn.relu, use_bias=False), file)


@with_jax
def test_an_nnx_state_restores_into_its_module(file, jax, jnp):
    from flax import nnx

    saved, twin = (nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    portackpt.save(nnx.state(saved), file)
    portackpt.restore(twin, file)
    assert np.array_equal(twin.layers[0].kernel[...], saved.layers[0].kernel[...])


@with_jax
def test_numbers_and_copies_take_the_arrays_place_exactly(file, jax, jnp):
    from support import jax_runs

    tree = jax_runs.spread({"step": jnp.bfloat16(0), "key": jax.random.key(0)})
    assert portackpt.clone(tree)["key"].devices() == set(jax.devices())
    portackpt.save({"step": 0.5, "key": 3}, file)
    assert portackpt.restore(tree, file, strict=False).mismatched == ["key"]
    assert (tree["step"].dtype, tree["step"].item()) == (jnp.bfloat16, 0.5)
    assert tree["step"].devices() == set(jax.devices())
    portackpt.save([jnp.ones(2)], file)
    portackpt.restore(target := [np.zeros(2, np.float32)], file)
    assert_same(target, [np.ones(2, np.float32)])


@with_jax
def test_the_command_converts_the_arrays_to_tensors(file, jax, jnp):
    portackpt.save({"a": jnp.arange(3.0)}, file)
    run_python("-m", "portackpt", "convert", file, converted := file.with_suffix(".pt"))
    assert_same(torch.load(converted), {"a": torch.arange(3.0)})


@with_jax
def test_without_jax_the_arrays_are_numpys(file, jax, jnp):
    from support import jax_runs

    portackpt.save(tree := jax_runs.linen(0)[0], file)
    code = f"""if True:
        import sys, pytest, portackpt
        sys.modules.update(jax=None, flax=None, optax=None)
        with pytest.raises(portackpt.UnsupportedError, match="needs jax, which is not installed"):
            portackpt.load({str(file)!r}, select="average")
        state = portackpt.load({str(file)!r}, rebuild=False)["state"]
        print(type(kernel := state["params"]["params"]["Dense_0"]["kernel"]), kernel.tolist())"""
    expected = tree["state"].params["params"]["Dense_0"]["kernel"].tolist()
    assert run_python("-c", code).stdout.strip() == f"{np.ndarray} {expected}"


@with_jax
def test_an_array_that_is_not_fully_addressable_is_refused(file, jax, jnp):
    """The other host is only pretended."""
    with (
        mock.patch.object(type(array := jnp.ones(2)), "is_fully_addressable", False),
        pytest.raises(UnsupportedError, match="a is an array that lies partly on other hosts"),
    ):
        portackpt.save({"a": array}, file)


def uses_jax(file):
    portackpt.save(
        tree := {"model": torch.nn.Linear(2, 2), "array": np.ones(2), "path": file}, file
    )
    portackpt.restore(tree, file)
    portackpt.load(file)
    return "jax" in sys.modules


def test_jax_is_not_imported_for_other_trees(file):
    assert not in_fresh_process(uses_jax, file)


@with_jax
def test_an_integer_that_the_targets_dtype_cannot_hold_is_refused(file, jax, jnp):
    for saved in (np.array([2**33]), 2**33):
        portackpt.save({"n": saved}, file)
        with pytest.raises(portackpt.MismatchError, match=r"n is int64 .* holds 8589934592"):
            portackpt.restore({"n": jnp.zeros(np.shape(saved), jnp.int32)}, file)


@with_jax
def test_optax_moments_keep_the_dtype_that_the_gradients_gave_them(file, jax, jnp):
    import optax

    parameters, adam = {"w": jnp.ones(3, jnp.bfloat16)}, optax.adam(0.1)
    _, saved = adam.update({"w": jnp.full(3, 0.123456)}, fresh := adam.init(parameters))
    portackpt.save({"w": jnp.ones(3), "state": saved}, file)
    portackpt.restore(target := {**parameters, "state": fresh}, file)
    assert (target["w"].dtype, fresh[0].mu["w"].dtype) == (jnp.bfloat16, jnp.bfloat16)
    assert (
        np.asarray(target["state"][0].mu["w"]).tobytes() == np.asarray(saved[0].mu["w"]).tobytes()
    )


@with_jax
def test_a_counter_in_a_static_field_does_not_start_over_in_silence(file, jax, jnp):
    from flax import nnx

    class Ticking(nnx.Module):
        def __init__(self):
            self.weight, self.ticks = nnx.Param(jnp.ones(2)), 0

        def tick(self):
            self.ticks += 1

    (saved := Ticking()).tick()
    portackpt.save({"model": saved}, file)
    with pytest.raises(portackpt.MismatchError, match=r"'ticks'.*exclude=\['model/.context'\]"):
        portackpt.restore({"model": Ticking()}, file)
    portackpt.restore({"model": Ticking()}, file, exclude="model/.context")


@with_jax
def test_a_jax_without_its_private_registry_still_saves(file, jax, jnp):
    """The name is hidden only while our modules import, since JAX itself goes on using it."""
    import flax

    assert "portackpt._backends.jax.pytrees" not in sys.modules
    tree = flax.core.freeze({"w": jnp.arange(3.0)})
    with mock.patch.dict(sys.modules, {"jax._src.tree_util": None}):
        portackpt.save({"params": tree}, file)
    with h5py.File(file) as stored:
        assert stored["params/w"][:].tolist() == [0, 1, 2]


@with_jax
def test_a_pytree_is_flattened_as_often_whatever_its_size(file, jax, jnp):
    flattened = []

    class Closed:
        def __init__(self, children):
            self.children = list(children)

    class Open:
        def __init__(self, children):
            vars(self).update((f"child{n}", child) for n, child in enumerate(children))

    def flatten(obj):
        flattened.append(type(obj))
        return obj.children if isinstance(obj, Closed) else list(vars(obj).values()), None

    def flattenings(cls, size):
        def tree(value):
            return {"tree": cls((array, (array + 1,))[n % 2] for n, array in enumerate(value))}

        portackpt.save(saved := tree(jnp.arange(float(size))), file)
        target = tree(jnp.zeros(size))
        flattened.clear()
        portackpt.restore(target, file)
        count = len(flattened)
        assert jax.tree.leaves(target) == jax.tree.leaves(saved)
        return count

    for cls in (Closed, Open):
        jax.tree_util.register_pytree_node(cls, flatten, lambda _, each, cls=cls: cls(each))
        assert flattenings(cls, 40) == flattenings(cls, 4)
