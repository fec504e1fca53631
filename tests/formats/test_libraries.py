"""What JAX's libraries and torchao put in pickles."""

import pickle

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.trees import assert_same, bits
from torch import nn

import portackpt

pytestmark = pytest.mark.slow


def read_jax(path):
    import flax
    import jax
    import jax.numpy as jnp
    import optax

    layer = {"kernel": jnp.arange(6.0).reshape(2, 3), "bias": jnp.ones(3, jnp.bfloat16)}
    tree = {"params": flax.core.freeze({"dense": layer}), "rest": [jnp.asarray(2.0), jnp.zeros(0)]}
    tree["optimizer"] = jax.tree.map(lambda leaf: leaf + 1, optax.adam(0.1).init(layer))
    path.write_bytes(pickle.dumps(tree))
    plain = {**tree, "params": tree["params"].unfreeze()}
    target = jax.tree.map(jnp.zeros_like, tree)
    portackpt.restore(target, path)

    def facts(found):
        return [
            (jax.tree_util.keystr(keys), type(leaf), leaf.aval, leaf.tolist())
            for keys, leaf in jax.tree.leaves_with_path(found)
        ]

    assert facts(portackpt.load(path, trusted=["optax"])) == facts(plain)
    assert facts(target) == facts(tree)
    return jax.tree.map(np.asarray, {**plain, "optimizer": None})


def test_pickled_jax_arrays_come_back_in_their_tree(tmp_path):
    expected = in_fresh_process(read_jax, tmp_path / "in.pkl")
    found = portackpt.load("in.pkl", arrays="numpy", select=["params", "rest"])
    assert_same(found["params"]["dense"]["bias"], expected["params"]["dense"]["bias"])
    assert_same(found["rest"], expected["rest"])


def read_torchao(path):
    from torchao import quantization as q

    def quantized(config):
        q.quantize_(model := nn.Sequential(nn.Linear(64, 64)), config)
        del model[0].extra_repr  # which cannot be pickled
        return model

    x = torch.randn(2, 64)
    for config in (
        q.Int8DynamicActivationInt8WeightConfig(),  # it has an enum in a dataclass
        q.Float8WeightOnlyConfig(),
        q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
        q.Int8WeightOnlyConfig(),
    ):
        model = quantized(config)
        for saved in model, model.state_dict():
            torch.save(saved, path)
            report = portackpt.restore(fresh := quantized(config), path)
            assert (bits(fresh(x)), report.differences) == (bits(model(x)), [])
    weight = portackpt.load(path, trusted=["torchao"])["0.weight"]
    assert bits(weight.dequantize()) == bits(model[0].weight.dequantize())
    assert bits(portackpt.load(path, rebuild=False)["0.weight"]["qdata"]) == bits(weight.qdata)

    # Its settings differ, and its tensors do not.
    portackpt.restore(other := quantized(q.Int8DynamicActivationInt8WeightConfig()), path)
    assert bits(other(x)) == bits(model(x))
    with pytest.raises(portackpt.MismatchError, match="0/weight is Int8Tensor"):
        portackpt.restore(nn.Sequential(nn.Linear(64, 64)), path)


def test_a_torchao_state_dict_is_restored(tmp_path):
    in_fresh_process(read_torchao, tmp_path / "in.pt")
