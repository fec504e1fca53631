"""Real architectures with AdamW."""

import contextlib

import pytest
import torch
from support.training import assert_same_training, fresh, train

import portackpt
from portackpt import PortackptWarning

transformers = pytest.importorskip("transformers")

SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "vocab_size": 16,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
}
TOKENS = torch.arange(6)[None]


def built(name, device="cpu"):
    with torch.device(device):
        model = MODELS[name]()
    return fresh(model, torch.optim.AdamW)


def stepped(tree):
    torch.manual_seed(1)
    train(*tree.values(), steps=[0], loss_of=lambda model, _: model(TOKENS, labels=TOKENS).loss)
    return tree


def state_dicts(tree):
    return {name: part.state_dict() for name, part in tree.items()}


@pytest.mark.parametrize(("flat", "device"), [(False, "cpu"), (False, "meta"), (True, "cpu")])
@pytest.mark.parametrize("name", MODELS)
def test_training_continues(file, name, flat, device):
    saved, target = stepped(built(name)), built(name, device)
    portackpt.save(state_dicts(saved) if flat else saved, file)
    with pytest.warns(PortackptWarning, match="by position") if flat else contextlib.nullcontext():
        portackpt.restore(target, file)
    assert_same_training(stepped(target), stepped(saved))


def test_buffers_that_a_state_dict_leaves_on_the_meta_device_are_computed_or_refused(file):
    portackpt.save((saved := MODELS["bert"]()).state_dict(), file)
    model = built("bert", "meta")["model"]
    model.bert.register_buffer("own_ids", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(portackpt.MismatchError, match=r"own_ids is nothing .* a meta tensor"):
        portackpt.restore(model, file)
    assert model.bert.embeddings.position_ids.is_meta
    portackpt.restore(model, file, exclude="bert/own_ids")
    assert not any(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(model.bert.embeddings.position_ids, saved.bert.embeddings.position_ids)


@pytest.mark.parametrize("name", MODELS)
def test_a_clone_trains_identically(name):
    original = stepped(built(name))
    twin = portackpt.clone(original)
    assert_same_training(stepped(twin), stepped(original))


def test_a_changed_rotary_base_stays_in_the_config_and_in_the_frequencies(file):
    def llama(base):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        rope = {"rope_type": "default", "rope_theta": base}
        config = transformers.LlamaConfig(num_hidden_layers=1, rope_parameters=rope, **sizes)
        return transformers.LlamaModel(config)

    portackpt.save(llama(10.0), file)
    report = portackpt.restore(target := llama(500.0), file)
    assert target.config.rope_parameters["rope_theta"] == 500.0
    assert [each.path for each in report.differences] == ["config/rope_parameters"]
    assert torch.equal(target.rotary_emb.inv_freq, llama(500.0).rotary_emb.inv_freq)
