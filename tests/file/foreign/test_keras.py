"""Files that Keras wrote, with Keras's own variables as the expected values."""

import pytest
import torch
from support.trees import assert_same

import portackpt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        patch.setenv("KERAS_TORCH_DEVICE", "cpu")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return pytest.importorskip("keras")


def values(variables):
    return [variable.value.detach() for variable in variables]


def numbered(group):
    return [group[str(number)] for number in range(len(group))]


def test_a_trained_model_and_its_optimizer_load(keras, tmp_path):
    layers = {
        "embedding": keras.layers.Embedding(9, 4),
        "conv1d": keras.layers.Conv1D(3, 2),
        "batch_normalization": keras.layers.BatchNormalization(),
        "lstm": keras.layers.LSTM(5),
        "dense": keras.layers.Dense(2),
    }
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers.values()])
    model.compile("adam", "mse")
    model.train_on_batch(torch.randint(9, (8, 6)), torch.rand(8, 2))
    model.save_weights(file := tmp_path / "model.weights.h5")

    loaded = portackpt.load(file, foreign=True)
    assert loaded["layers"].keys() == layers.keys()
    for name, layer in layers.items():
        group = loaded["layers"][name]
        assert_same(numbered(group.get("cell", group)["vars"]), values(layer.weights))
    assert_same(numbered(loaded["optimizer"]["vars"]), values(model.optimizer.variables))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_short_and_quantized_weights_keep_their_bits(keras, tmp_path, dtype):
    layer = keras.layers.Dense(3, dtype=None if dtype == "int8" else dtype)
    model = keras.Sequential([keras.Input((4,)), layer])
    if dtype == "int8":
        layer.quantize("int8")
    model.save_weights(file := tmp_path / "model.weights.h5")
    loaded = numbered(portackpt.load(file, foreign=True)["layers"]["dense"]["vars"])
    assert loaded[0].dtype == getattr(torch, dtype)
    expected = values(layer.weights)  # a quantized layer lists them in another order
    assert_same(*(sorted(each, key=lambda t: t.sum().item()) for each in (loaded, expected)))
