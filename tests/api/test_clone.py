import copy
import dataclasses
import threading

import numpy as np
import pytest
import torch
from support.ranks import on_ranks
from support.training import Net, assert_same_training, batch, train, trained, weights
from support.trees import assert_same
from torch import nn, optim

import portackpt


def scheduled():
    tree = trained()
    return {**tree, "scheduler": optim.lr_scheduler.LambdaLR(tree["optimizer"], lambda n: 0.9**n)}


def run(tree):
    train(tree["model"], tree["optimizer"], after_step=lambda _: tree["scheduler"].step())


def test_a_clone_is_independent_and_trains_identically():
    tree = scheduled()
    twin, before = portackpt.clone(tree), weights(tree["model"])
    run(twin)
    assert_same(weights(tree["model"]), before)
    assert tree["scheduler"].last_epoch == 0
    run(tree)
    assert_same_training(twin, tree)


def test_gradients_are_copied():
    tree = trained()
    twin = portackpt.clone(tree)
    for each in (twin, tree):
        each["optimizer"].step()
    assert_same_training(twin, tree)
    assert twin["model"].a.bias.grad.data_ptr() != tree["model"].a.bias.grad.data_ptr()


def test_stored_history_defeats_deepcopy_but_not_clone():
    model = nn.Sequential(nn.LSTM(4, 4))
    _, model.hidden = model[0](batch(0))
    with pytest.raises(RuntimeError):
        copy.deepcopy(model)
    twin = portackpt.clone(model)
    assert_same(twin.hidden, tuple(h.detach() for h in model.hidden))
    assert model.hidden[0].grad_fn is not None
    twin[0](batch(1))[0].sum().backward()
    assert twin[0].weight_hh_l0.grad is not None
    assert model[0].weight_hh_l0.grad is None


@dataclasses.dataclass
class Bundle:
    parts: list


def test_ties_views_cycles_and_formats_are_kept():
    base = torch.randn(4, 6)
    tagged = nn.Parameter(torch.randn(1, 2, 3, 3).contiguous(memory_format=torch.channels_last))
    tagged.tags = ["no decay"]
    tree = Bundle([base, base, base[1:, ::2], base[:1, :1].expand(3, 3), tagged, np.arange(3)])
    tree.parts += [tree, {tagged: {1, 2}}, torch.eye(2).to_sparse(), nn.LazyLinear(2).weight]
    tree.parts += [
        torch.ones(2).to(torch.float8_e4m3fn),
        torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
    ]
    twin = portackpt.clone(tree)
    assert_same(twin, tree)
    twin.parts[0].zero_(), twin.parts[5].fill(0)
    assert not twin.parts[2].any()
    assert base.all()
    assert tree.parts[5].any()
    assert twin.parts[4].tags is not tagged.tags


def test_what_cannot_be_copied_is_shared(tmp_path):
    with open(tmp_path / "log", "w") as log:
        model = Net()
        model.log, model.lock = log, threading.Lock()
        twin = portackpt.clone(model)
    assert (twin.log, twin.lock) == (log, model.lock)
    assert twin.a.weight is not model.a.weight


def hooked(model):
    model.scale = 2.0
    model.register_forward_hook(lambda module, _, out: out * module.scale)
    return model


@pytest.mark.parametrize(
    "convert",
    [
        hooked,
        torch.jit.script,
        torch.fx.symbolic_trace,
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: nn.Sequential(nn.utils.parametrizations.weight_norm(model[0])),
        lambda model: nn.Sequential(nn.utils.weight_norm(model[0])),
    ],
    ids=["hook", "jit", "fx", "parallel", "compiled", "parametrized", "old weight_norm"],
)
def test_any_module_is_cloned_with_its_optimizer_bound(convert):
    tree = trained(convert(nn.Sequential(nn.Linear(4, 4), nn.Tanh())))
    twin, before = portackpt.clone(tree), weights(tree["model"])
    train(*twin.values())
    assert_same(weights(tree["model"]), before)
    train(*tree.values())
    assert_same_training(twin, tree)


def test_a_transformers_model_keeps_capturing_its_outputs():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=11)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
    expected = model(ids, output_hidden_states=True).hidden_states
    twin = portackpt.clone(model)
    assert twin.lm_head.weight is twin.transformer.wte.weight is not model.lm_head.weight
    torch.testing.assert_close(
        twin(ids, output_hidden_states=True).hidden_states, expected, rtol=0, atol=0
    )


def test_a_generator_is_copied_with_its_state(accelerator):
    generator = torch.Generator().manual_seed(3)
    twin = portackpt.clone({"generator": generator}, accelerator)["generator"]
    assert torch.rand(1, generator=twin) == torch.rand(1, generator=generator)


def test_a_clone_goes_where_device_says_and_state_follows(accelerator):
    tree = trained()
    tree["model"].device = torch.device("cpu")
    twin = portackpt.clone(tree, {"": accelerator, "model/b": "cpu"})
    model, state = twin["model"], twin["optimizer"].state
    assert str(model.a.weight.device) == str(model.a.weight.grad.device) == accelerator
    assert str(state[model.a.weight]["exp_avg"].device) == str(model.device) == accelerator
    assert state[model.a.weight]["step"].is_cpu
    assert state[model.b.weight]["exp_avg"].is_cpu
    assert tree["model"].a.weight.is_cpu
    for each in (tree, twin):
        train(*each.values())
    torch.testing.assert_close(weights(model), weights(tree["model"]))


def test_a_prefix_that_matches_nothing_is_an_error():
    with pytest.raises(portackpt.MismatchError, match="'modle'"):
        portackpt.clone(trained(), {"modle": "cpu"})


@pytest.mark.parametrize("victim", ["weight", "gradient"])
def test_a_tensor_whose_storage_was_freed_is_refused_by_its_path(victim):
    model = nn.Linear(2, 2)
    model.weight.grad = torch.ones(2, 2)
    (model.weight if victim == "weight" else model.weight.grad).untyped_storage().resize_(4)
    with pytest.raises(portackpt.UnsupportedError, match=r"^model/weight: .* freed its storage"):
        portackpt.clone({"model": model})


def clone_under_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    expected = model.weight.detach().clone()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    for _ in range(2):  # the first step leaves the gathered parameters without storage
        with pytest.raises(portackpt.UnsupportedError, match=r"state_dict\(\)"):
            portackpt.clone(model)
        model(torch.ones(4)).sum().backward()
    copied = portackpt.clone(model.state_dict())
    model.weight.detach().zero_()
    assert_same(copied["weight"].full_tensor(), expected)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU there")
def test_an_fsdp2_model_is_refused_and_its_state_dict_is_copied():
    on_ranks(2, clone_under_fsdp)


def test_tuples_keep_their_sharing_their_cycles_and_the_overlap_of_their_tensors():
    memory, inner = torch.arange(4.0), []
    inner.append(looped := (inner, np.ones(2), memory[:3]))
    first, second, (tail,) = portackpt.clone([looped, looped, (memory[2:],)])
    assert first is second is first[0][0] is not looped
    assert not np.shares_memory(first[1], looped[1])
    tail[0] = 9
    assert (first[2].tolist(), memory.tolist()) == ([0, 1, 9], [0, 1, 2, 3])
