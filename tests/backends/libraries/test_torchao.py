"""torchao's quantized weights and optimizers."""

import warnings

import pytest
import torch
from support.processes import in_fresh_process
from support.trees import bits
from torch import nn

import portackpt

pytestmark = pytest.mark.slow

WIDTH = 512


def configurations():
    from torchao import quantization as q

    return {
        "int8 weights": lambda: q.Int8WeightOnlyConfig(),
        "int8 weights by group": lambda: q.Int8WeightOnlyConfig(granularity=q.PerGroup(64)),
        "int8 activations": lambda: q.Int8DynamicActivationInt8WeightConfig(),
        "float8 weights": lambda: q.Float8WeightOnlyConfig(),
        "int4 weights by group": lambda: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
        "int4 weights, int8 activations": lambda: q.Int8DynamicActivationIntxWeightConfig(
            torch.int4
        ),
    }


def build(seed, order, weights, optimizer):
    """A frozen, quantized layer between two that are trained."""
    import torchao.optim

    torch.compiler.set_stance("force_eager")
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in order})
    torchao.quantize_(model["q"], configurations()[weights]())
    trained = [model[name].weight for name in order if name != "q"]
    return {"model": model, "optimizer": getattr(torchao.optim, optimizer)(trained)}


def advance(tree, steps):
    model, results = tree["model"], []
    for step in steps:
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step))
        with torch.no_grad():
            x = model["q"](x)
        tree["optimizer"].zero_grad()
        output = model["b"](model["a"](x))
        output.square().mean().backward()
        tree["optimizer"].step()
        results.append(bits(output.detach()))
    return results


def size_of(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(size_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def saved(file, *settings):
    tree = build(0, "qab", *settings)
    advance(tree, range(3))
    portackpt.save(tree, file)
    states = [each for state in tree["optimizer"].state.values() for each in state.values()]
    return advance(tree, range(3, 6)), sum(map(size_of, [*tree["model"].parameters(), *states]))


def resumed(file, *settings):
    warnings.simplefilter("error", portackpt.PortackptWarning)
    results = []
    tree = build(1, "baq", *settings)
    with pytest.raises(portackpt.UntrustedError, match=r"torchao.optim"):
        portackpt.restore(tree, file)  # a fresh optimizer holds no state yet
    portackpt.restore(tree, file, trusted=["torchao"])
    results.append(advance(tree, range(3, 6)))
    assert not portackpt.restore(tree, file).differences
    results.append(advance(portackpt.clone(tree), range(3, 6)))
    results.append(advance(tree, range(3, 6)))
    classes = ["torchao", type(tree["optimizer"]), "torchao.quantization.utils._module_extra_repr"]
    classes += [nn.Linear.extra_repr]
    return [*results, advance(portackpt.load(file, trusted=classes), range(3, 6))]


@pytest.mark.parametrize(
    "settings",
    [
        ("int8 weights", "AdamW8bit"),
        ("int8 weights by group", "AdamW4bit"),
        ("int8 activations", "AdamWFp8"),
        ("float8 weights", "Adam8bit"),
        ("int4 weights by group", "Adam4bit"),
        ("int4 weights, int8 activations", "AdamFp8"),
    ],
    ids="-".join,
)
def test_a_run_resumes_bit_for_bit_from_a_small_file(file, settings):
    expected, size = in_fresh_process(saved, file, *settings)
    assert in_fresh_process(resumed, file, *settings) == [expected] * 4
    assert size < file.stat().st_size < size + (48 << 10)


def float_into_quantized(file):
    portackpt.save(nn.ModuleDict({n: nn.Linear(WIDTH, WIDTH, bias=False) for n in "aqb"}), file)
    model = build(0, "aqb", "int8 weights", "AdamW8bit")["model"]
    before = model["a"].weight.clone()
    with pytest.raises(portackpt.MismatchError, match="q/weight is float32"):
        portackpt.restore(model, file)
    return torch.equal(model["a"].weight, before)


def test_a_float_checkpoint_leaves_a_quantized_model_as_it_was(file):
    assert in_fresh_process(float_into_quantized, file)
