import argparse
import warnings

import pytest
import torch
from support.processes import in_fresh_process
from support.trees import assert_same, round_trip

import portackpt

transformers = pytest.importorskip("transformers")

TOKENS = torch.tensor([[1, 5, 2, 7]])
KERNEL = "someone/kernel"
SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": 16}
# Each model's class, its config, and the paths of one parameter that is tied.
MODELS = {
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16},
        ["lm_head.weight", "transformer.wte.weight"],
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2},
        ["lm_head.weight", "shared.weight", "encoder.embed_tokens.weight"],
    ),
    "bert": (
        "BertForMaskedLM",
        {
            "hidden_size": 8,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 8,
        },
        ["cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"],
    ),
    "llama": (
        "LlamaForCausalLM",
        {
            "hidden_size": 8,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 8,
            "tie_word_embeddings": True,
        },
        ["lm_head.weight", "model.embed_tokens.weight"],
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            "d_model": 8,
            "num_mel_bins": 4,
            "max_source_positions": 4,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
            **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
            **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
            **{f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")},
        },
        ["proj_out.weight", "model.decoder.embed_tokens.weight"],
    ),
}


def make(name):
    class_name, options, _ = MODELS[name]
    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**SPECIAL, **options)).eval()


def outputs(name, model):
    inputs = {"input_features": torch.ones(1, 4, 8)} if name == "whisper" else {"input_ids": TOKENS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    with torch.no_grad():
        result = model(**inputs, output_hidden_states=True)
    hidden = (
        result.get("hidden_states") or result.encoder_hidden_states + result.decoder_hidden_states
    )
    return [each.clone() for each in (result.logits, *hidden)]


def rebuild_and_run(file):
    models = portackpt.load(file, trusted="transformers")
    for (name, _), model in models.items():
        assert len({id(model.get_parameter(path)) for path in MODELS[name][2]}) == 1, name
    text = models["gpt2", "new"].generate(TOKENS, max_new_tokens=4, do_sample=False)
    return {key: outputs(key[0], model) for key, model in models.items()}, text


def test_architectures_rebuild_in_a_fresh_process_with_ties_and_hidden_states(file):
    models = {(name, age): make(name) for name in MODELS for age in ("new", "used")}
    for name in MODELS:
        outputs(name, models[name, "used"])  # this installs the hooks that capture hidden states
    portackpt.save(models, file)
    theirs, text = in_fresh_process(rebuild_and_run, file)
    assert_same(theirs, {key: outputs(key[0], model) for key, model in models.items()})
    assert {len(each) for each in theirs.values()} == {4, 7}
    assert torch.equal(
        text, models["gpt2", "new"].generate(TOKENS, max_new_tokens=4, do_sample=False)
    )


def test_a_pretrained_model_needs_no_trust_beyond_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *args, **options: None)
    make("gpt2").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train().eval()
    assert_same(outputs("gpt2", round_trip(model, trusted="transformers")), outputs("gpt2", model))


def test_a_file_cannot_make_the_next_change_of_mode_fetch_kernels(monkeypatch):
    model, calls = make("gpt2"), []
    model._use_kernels = True
    model.kernel_config = argparse.Namespace(kernel_mapping={"RMSNorm": KERNEL})
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda *args, **_: calls.append(args)
    )
    loaded = round_trip(model, trusted="transformers")
    assert not loaded.train().eval().use_kernels
    assert (calls, loaded.kernel_config) == ([], None)


def test_a_model_is_not_trusted_by_default_but_gives_its_state_dict():
    model = make("gpt2")
    with pytest.raises(portackpt.UntrustedError, match="GPT2LMHeadModel"):
        round_trip(model)
    assert_same(round_trip(model, rebuild=False), model.state_dict())


def name_it(model):
    vars(model.config)["_attn_implementation_internal"] = KERNEL


def name_one_that_falls_back_to_the_hub(model):
    vars(model.config)["_attn_implementation_internal"] = "flash_attention_3"


def name_it_for_the_experts(model):
    vars(model.config)["_experts_implementation_internal"] = KERNEL


def name_it_under_an_alias(model):
    aliases = {**model.config.attribute_map, "_attn_implementation": "other"}
    vars(model.config).update(attribute_map=aliases, other=KERNEL)


def name_it_in_a_layers_own_config(model):
    model.transformer.h[0].attn.config = argparse.Namespace(_attn_implementation=KERNEL)


@pytest.fixture
def fetched(monkeypatch):
    """Stands in for the functions through which Transformers gets a kernel."""
    from transformers import modeling_flash_attention_utils, modeling_utils
    from transformers.integrations import hub_kernels

    calls = []
    for module, name in [
        (hub_kernels, "get_kernel"),
        (hub_kernels, "load_and_register_attn_kernel"),
        (modeling_utils, "lazy_import_flash_attention"),
        (modeling_flash_attention_utils, "lazy_import_flash_attention"),
    ]:
        monkeypatch.setattr(module, name, lambda *args, **_: calls.append(args))
    return calls


def test_the_stand_ins_notice_when_transformers_itself_asks_for_a_kernel(fetched):
    model = make("gpt2")
    name_it(model)
    type(model)(model.config)
    assert fetched[0][0] == KERNEL


@pytest.mark.parametrize(
    "edit",
    [
        name_it,
        name_one_that_falls_back_to_the_hub,
        name_it_for_the_experts,
        name_it_under_an_alias,
        name_it_in_a_layers_own_config,
    ],
)
def test_a_files_config_cannot_make_transformers_fetch_a_kernel(edit, fetched):
    model = make("gpt2")
    model.set_attn_implementation("eager")
    expected = model(TOKENS).logits
    edit(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = round_trip(model, trusted="transformers")
    torch.testing.assert_close(loaded(TOKENS).logits, expected)
    assert fetched == []
    assert loaded.transformer.h[0].attn.config._attn_implementation == "eager"
    assert loaded.config._experts_implementation in ("eager", None)
    warned = any("'eager' is used instead" in str(each.message) for each in caught)
    assert warned == (edit is not name_it_under_an_alias)


def test_a_config_with_a_billion_layers_builds_none():
    model = make("gpt2")
    model.config.n_layer = 10**9
    loaded = round_trip(model, trusted="transformers")
    assert (loaded.config.n_layer, len(loaded.transformer.h)) == (10**9, 2)


def test_a_config_cannot_make_one_method_stand_for_another():
    config = make("gpt2").config
    aliases = {"update": "to_json_file", "name_or_path": "save_pretrained", "width": "n_embd"}
    vars(config)["attribute_map"] = aliases
    loaded = round_trip(config, trusted="transformers")
    assert (loaded.attribute_map, loaded.update.__name__) == ({"width": "n_embd"}, "update")
