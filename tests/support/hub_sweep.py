"""Publishes and restores tiny Transformers models, with Transformers as the judge.

`python -m support.hub_sweep [CLASS ...]` tries one class of every model type, or those named.
"""

import collections
import copy
import json
import re
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.models.auto import modeling_auto

import portackpt

_LARGEST = 6_000_000  # parameters
_LIMITS = {
    r"(.*_)?(num|n)_(.*_)?(layers?|blocks)|depth|(en|de)coder_layers": 2,
    r"(.*_)?(num|n)_(.*_)?heads?|(en|de)coder_attention_heads": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r".*head_dim|d_kv|.*lora_rank": 16,
    r".*(hidden_size|embed_dim|hidden_dim|projection_dim)|d_model|n_embd|dim": 32,
    r".*(intermediate_size|ffn_dim|mlp_dim|ffn_hidden_size).*|d_ff": 24,
    r".*vocab_size.*": 64,
    r"condition_dim": 32,
    r"split_ngram_parts": 4,
    r"blank_token_id": 63,
    r".*max_position_embeddings|n_positions": 64,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
# These have rare conversions, and do not build from the limits alone.
_NEEDED = {
    "ernie4_5_vl_moe": {"rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]}},
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 0},
    "qwen4_exp_text": {
        "layer_types": ["linear_attention"] * 2,
        "ple_layer_ids": [1],
        "eos_token_id": 1,
    },
}
_HEADS = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")
_HEADS += ("OBJECT_DETECTION", "IMAGE_CLASSIFICATION")


def _shrunk(settings):
    layers, found = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        limit = next((n for pattern, n in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and not name.endswith(("label", "2id")):
            value = _shrunk(value)
        elif type(value) is int and limit:
            value = min(value, limit)
        elif isinstance(value, list) and len(value) == layers and "layer" in name:
            value = [value[0], min(value[-1], 1) if type(value[-1]) is int else value[-1]]
        elif isinstance(value, list) and limit:
            value = [min(each, limit) for each in value]
        elif name in ("out_features", "out_indices"):
            value = None
        found[name] = value
    return found


def tiny_config(name):
    cls = getattr(transformers, name).config_class
    settings = _shrunk(cls().to_dict())
    settings.get("text_config", settings).update(_NEEDED.get(cls.model_type, {}))
    return cls.from_dict(settings)


def build(name, config=None):
    """Every value is random, so no tensor can pass for another."""
    model = getattr(transformers, name)(copy.deepcopy(config or tiny_config(name)))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    for module in model.modules():  # from_pretrained clears this row in some models
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0
    return model


def weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {k: t for file in files for k, t in safetensors.torch.load_file(file).items()}


def assert_equal(ours, theirs):
    assert sorted(ours) == sorted(theirs), sorted(ours.keys() ^ theirs.keys())[:4]
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype, key
        assert torch.equal(ours[key], tensor), key


def assert_same_folder(ours, theirs):
    assert_equal(weights(ours), weights(theirs))
    for name in "config.json", "generation_config.json":
        one, other = (Path(folder, name) for folder in (ours, theirs))
        assert one.exists() == other.exists(), name
        assert not one.exists() or json.loads(one.read_text()) == json.loads(other.read_text()), (
            name
        )


def all_tensors(model):
    return {**dict(model.named_buffers()), **model.state_dict()}


def steps(model, folder):
    """Each check by name, in an order in which they can be run."""
    cls, config, loaded = type(model), copy.deepcopy(model.config), []
    file, ours, theirs = folder / "run.h5", f"{folder}/ours/", folder / "theirs"

    def library():
        portackpt.save(model, file)
        model.save_pretrained(theirs)
        found, info = cls.from_pretrained(theirs, output_loading_info=True)
        assert not any(info.values()), str(info)
        unsaved = model._keys_to_ignore_on_save or ()
        computed = {key: t for key, t in found.state_dict().items() if key in unsaved}
        assert_equal(found.state_dict(), model.state_dict() | computed)
        loaded.append(found)

    def from_object():
        portackpt.convert(file, ours)
        assert_same_folder(ours, theirs)

    def from_state_dict():
        portackpt.save(model.state_dict(), file)
        portackpt.convert(file, ours, config=theirs)
        assert_same_folder(ours, theirs)

    def from_loaded():
        portackpt.save(loaded[0], file)
        portackpt.convert(file, ours)
        loaded[0].save_pretrained(folder / "again")
        assert_same_folder(ours, folder / "again")

    def restore():
        portackpt.restore(target := cls(copy.deepcopy(config)), theirs)
        assert_equal(target.state_dict(), loaded[0].state_dict())

    def restore_from_copies():
        """Only the names tell these two apart."""
        portackpt.convert(theirs, folder / "published.h5")
        portackpt.save(loaded[0].state_dict(), file)
        for source in folder / "published.h5", file:
            portackpt.restore(target := cls(copy.deepcopy(config)), source)
            assert_equal(target.state_dict(), loaded[0].state_dict())

    def restore_on_meta():
        with torch.device("meta"):
            target = cls(copy.deepcopy(config))
        portackpt.restore(target, theirs)
        assert_equal(all_tensors(target), all_tensors(loaded[0]))

    checks = [library, from_object, from_state_dict, from_loaded]
    checks += [restore, restore_from_copies, restore_on_meta]
    return {check.__name__: check for check in checks}


def _classes():
    found = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for head in reversed(_HEADS):
        found |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return sorted({name if isinstance(name, str) else name[0] for name in found.values()})


def _outcomes(name):
    try:
        with torch.device("meta"):
            size = getattr(transformers, name)(tiny_config(name)).num_parameters()
        assert size <= _LARGEST, f"{size} parameters"
        model = build(name)
    except Exception as error:
        yield "build", "not tiny", repr(error)[:200]
        return
    with tempfile.TemporaryDirectory() as folder:
        for step, check in steps(model, Path(folder)).items():
            try:
                check()
            except Exception as error:
                outcome = "refused" if isinstance(error, portackpt.Error) else "WRONG"
                yield step, "fails" if step == "library" else outcome, repr(error)[:400]
                if step == "library":
                    return
            else:
                yield step, "equal", ""


def _time_out(*args):
    raise TimeoutError


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGALRM, _time_out)
    tally = collections.Counter()
    for name in names or _classes():
        signal.alarm(60)
        for step, outcome, why in _outcomes(name):
            tally[step, outcome] += 1
            print(name, step, outcome, why, flush=True)
    for (step, outcome), count in sorted(tally.items()):
        print(f"{count:5} {step} {outcome}")
    return any(outcome == "WRONG" for _, outcome in tally)


if __name__ == "__main__":
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a backbone
    sys.exit(main(sys.argv[1:]))
