"""Folders that Transformers writes are read, and those that `convert` writes are read by it."""

import os

import pytest
import safetensors.torch
import torch
from support.trees import assert_same

import portackpt

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {"intermediate_size": 8},
    "LlamaForCausalLM": {"intermediate_size": 8},
    "MixtralForCausalLM": {"intermediate_size": 8, "num_key_value_heads": 2},
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(name="GPT2LMHeadModel"):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SIZES, **MODELS.get(name, {})))


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_is_restored_with_its_ties(name, shard_size):
    (model := build(name)).save_pretrained("hub", max_shard_size=shard_size)
    portackpt.restore(fresh := build(name), "hub")
    assert_same(fresh.state_dict(), model.state_dict())
    assert portackpt.convert("hub", "copy/") == []
    assert_same(type(model).from_pretrained("copy").state_dict(), model.state_dict())


def test_the_base_models_prefix_is_matched_both_ways():
    (base := build("GPT2Model")).save_pretrained("base")
    report = portackpt.restore(model := build(), "base")
    assert report.renamed["wte.weight"] == "transformer/wte/weight"
    assert_same(model.transformer.state_dict(), base.state_dict())
    model.save_pretrained("with head")
    portackpt.restore(fresh := build("GPT2Model"), "with head")
    assert_same(fresh.state_dict(), base.state_dict())


@pytest.mark.parametrize("shard_size", [None, 2000])
@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_becomes_a_folder_for_from_pretrained(name, shard_size):
    model = build(name).to(torch.bfloat16)
    model.gradient_checkpointing_enable()
    if model.can_generate():
        model.generation_config.max_length = 77
    portackpt.save({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, "run.h5")
    portackpt.convert("run.h5", "hub/", subtree="model", shard_size=shard_size)
    auto = (
        transformers.AutoModelForMaskedLM if "Bert" in name else transformers.AutoModelForCausalLM
    )
    found, info = auto.from_pretrained("hub", output_loading_info=True)
    assert type(found) is type(model)
    assert not any(info.values())
    assert_same(found.state_dict(), model.state_dict())
    assert not model.can_generate() or found.generation_config.max_length == 77


def test_tied_weights_are_written_once_and_no_loss_is_reported():
    portackpt.save(model := build(), "run.h5")
    assert portackpt.convert("run.h5", "ours/") == []
    model.save_pretrained("theirs")
    assert sorted(os.listdir("ours")) == sorted(os.listdir("theirs"))
    ours, theirs = (
        safetensors.torch.load_file(f"{x}/model.safetensors") for x in ("ours", "theirs")
    )
    assert ours.keys() == theirs.keys()


def test_what_is_no_model_gets_the_subtree_that_is():
    portackpt.save({"run": {"model": build()}, "flat": build().state_dict()}, "run.h5")
    with pytest.raises(portackpt.UnsupportedError, match="pass --subtree run/model"):
        portackpt.convert("run.h5", "hub/")
    with pytest.raises(portackpt.UnsupportedError, match="pass its config"):
        portackpt.convert("run.h5", "hub/", subtree="flat")
    assert os.listdir() == ["run.h5"]


def test_adapters_are_copied_under_their_own_names_and_never_passed_over():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("LlamaForCausalLM"), config)
    model.save_pretrained("adapter")
    portackpt.convert("adapter", "copy/")
    found = peft.PeftModel.from_pretrained(build("LlamaForCausalLM"), "copy")
    assert_same(*map(peft.get_peft_model_state_dict, (found, model)))
    build("LlamaForCausalLM").save_pretrained("adapter")
    assert "adapter" in portackpt.convert("adapter", "base/")[-1]
    assert "adapter_config.json" not in os.listdir("base")
    portackpt.save(model, "run.h5")
    for subtree in None, "base_model/model":
        with pytest.raises(portackpt.UnsupportedError, match="merge_and_unload"):
            portackpt.convert("run.h5", "hub/", subtree=subtree)
    portackpt.save(merged := model.merge_and_unload(), "run.h5")
    portackpt.convert("run.h5", "hub/")
    assert_same(type(merged).from_pretrained("hub").state_dict(), merged.state_dict())


@pytest.mark.parametrize("stem", ["diffusion_pytorch_model", "pytorch_model"])
def test_weights_keep_the_name_that_their_library_looks_for(stem):
    build().config.save_pretrained("hub")
    torch.save({"w": torch.ones(2)}, f"hub/{stem}.bin")
    portackpt.convert("hub", "copy/")
    expected = "model" if stem == "pytorch_model" else stem
    assert sorted(os.listdir("copy")) == ["config.json", f"{expected}.safetensors"]
