"""Hub folders have the names and bytes of `save_pretrained`, and restore as `from_pretrained`."""

import copy
import json
import os
import socket
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from torch import nn

import portackpt
from portackpt.__main__ import main

transformers = pytest.importorskip("transformers")
from support import hub_sweep  # noqa: E402
from support.hub_sweep import all_tensors, assert_equal, assert_same_folder, build  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

MIXTRAL = "MixtralForCausalLM"
EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w1.weight"
FUSED = "model/layers/0/mlp/experts/gate_up_proj"
# Between them they have every kind of conversion. `python -m support.hub_sweep` tries all.
_CAUSAL = """
    Mixtral Qwen2Moe Qwen3Moe Qwen3Next DeepseekV3 Olmoe Phimoe GptOss Jamba NemotronH Inkling2Loop
    Ergo LaraMini Dory Qwen4Exp Llama GPTNeoX
"""
_CONDITIONAL = "Llava Qwen2VL Qwen3VLMoe Gemma3 Kimi_K25 Ernie4_5_VLMoe Whisper T5 Bart"
ARCHITECTURES = [
    *(f"{name}ForCausalLM" for name in _CAUSAL.split()),
    *(f"{name}ForConditionalGeneration" for name in _CONDITIONAL.split()),
    *("BertForMaskedLM", "NomicBertForMaskedLM", "MarianMTModel", "CLIPTextModel"),
    "ViTForImageClassification",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    (made := build(MIXTRAL)).save_pretrained("theirs")
    return made


def edit(change, folder="theirs"):
    change(tensors := hub_sweep.weights(folder))
    safetensors.torch.save_file(copy.deepcopy(tensors), f"{folder}/model.safetensors")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_goes_both_ways(name, tmp_path):
    for check in hub_sweep.steps(build(name), tmp_path).values():
        check()


def test_a_folder_restores_into_a_part_of_a_tree_and_of_a_module(model):
    tree = {"run": {"student": build(MIXTRAL)}, "step": 0}
    portackpt.restore(tree, "theirs", rename={"": "run/student"}, exclude="step")
    outer = nn.ModuleDict({"backbone": torch.compile(build(MIXTRAL)), "head": nn.Linear(2, 2)})
    report = portackpt.restore(outer, "theirs", rename={"": "backbone"}, exclude="head")
    assert f"backbone/{FUSED}" in report.restored
    for found in tree["run"]["student"], outer["backbone"]._orig_mod:
        assert_equal(found.state_dict(), model.state_dict())


def test_published_names_are_known_in_any_file_and_dtype(model):
    portackpt.save({"model": portackpt.load("theirs")}, "copy.h5")
    portackpt.restore({"model": (target := build(MIXTRAL).bfloat16())}, "copy.h5")
    assert_equal(target.state_dict(), copy.deepcopy(model).bfloat16().state_dict())
    with torch.inference_mode():
        portackpt.restore(base := build("MixtralModel"), "theirs", exclude="lm_head")
    assert_equal(base.state_dict(), model.model.state_dict())


def test_a_state_dict_whose_experts_are_only_transposed_is_restored():
    state = (model := build("Qwen3VLMoeForConditionalGeneration")).state_dict()
    portackpt.save({k: t.mT if ".experts." in k else t for k, t in state.items()}, "hub.h5")
    portackpt.restore(target := build(type(model).__name__), "hub.h5")
    assert_equal(target.state_dict(), state)


def test_a_fused_weight_can_be_excluded(model):
    kept = (fused := (target := build(MIXTRAL)).get_parameter(FUSED.replace("/", "."))).clone()
    portackpt.restore(target, "theirs", exclude=FUSED)
    assert torch.equal(fused, kept)
    assert torch.equal(target.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.update({EXPERT.format(7): t.pop(EXPERT.format(1))}), "are not numbered"),
        (lambda t: t.pop(EXPERT.format(3)), "cannot be joined"),
        (lambda t: t.update({EXPERT.format(1): t[EXPERT.format(1)].half()}), "cannot be joined"),
        (
            lambda t: t.update({FUSED.replace("/", "."): torch.ones(4, 48, 32)}),
            "also has that weight as",
        ),
        (lambda t: t.update(stray=torch.ones(1)), "stray is in the file but not"),
    ],
)
def test_experts_that_do_not_fit_change_nothing(model, change, words):
    edit(change)
    before = copy.deepcopy((target := build(MIXTRAL)).state_dict())
    with pytest.raises(portackpt.MismatchError, match=words):
        portackpt.restore(target, "theirs")
    assert_equal(target.state_dict(), before)
    portackpt.restore(target, "theirs", strict=False)
    assert torch.equal(target.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_damaged_or_overflowing_expert_changes_nothing(model, dtype):
    edit(lambda tensors: tensors[EXPERT.format(3)].fill_(1e9))
    portackpt.convert("theirs", "copy.h5")
    if dtype is torch.float32:
        data = bytearray(Path("copy.h5").read_bytes())
        data[data.index(torch.full((8,), 1e9).numpy().tobytes())] ^= 1
        Path("copy.h5").write_bytes(data)
    before = copy.deepcopy((target := build(MIXTRAL).to(dtype)).state_dict())
    with pytest.raises(portackpt.Error, match=r"3\.w1\.weight fails|float16 cannot hold"):
        portackpt.restore(target, "copy.h5")
    assert_equal(target.state_dict(), before)


def test_frequencies_that_were_wiped_are_refused_or_computed(model):
    (target := build(MIXTRAL)).model.rotary_emb.inv_freq.zero_()
    with pytest.raises(portackpt.MismatchError, match=r"inv_freq.*to_empty"):
        portackpt.restore(target, "theirs")
    portackpt.restore(target, "theirs", attributes=True)
    assert_equal(all_tensors(target), all_tensors(model))


def restore_and_save_sharded(folder):
    from torch.distributed.fsdp import fully_shard

    from portackpt._file.file import File

    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(hub_sweep.tiny_config(MIXTRAL))
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    sizes, read_into = [], File.read_into

    def measured(self, requests, **options):
        sizes.extend(size for _, _, size, address in requests if address)
        read_into(self, requests, **options)

    File.read_into = measured
    portackpt.restore(model, folder / "theirs")
    File.read_into = read_into
    assert sum(sizes) == sum(each.to_local().nbytes for each in model.parameters())
    expected = transformers.MixtralForCausalLM.from_pretrained(folder / "theirs")
    found = {k: t.full_tensor() for k, t in model.state_dict().items()}
    assert_equal(dict(model.named_buffers()) | found, all_tensors(expected))
    portackpt.save({"model": model, "flat": model.state_dict()}, folder / "run")


def test_each_rank_reads_its_own_part_and_the_ranks_checkpoint_is_published(model, tmp_path):
    on_ranks(2, restore_and_save_sharded, tmp_path)
    portackpt.convert("run", "ours/", subtree="model")
    portackpt.convert("run", "flat/", subtree="flat", config="theirs")
    assert_same_folder("ours", "theirs")
    assert_same_folder("flat", "theirs")


def test_a_trainers_checkpoint_is_published_and_a_stock_ones_optimizer_is_noted(model):
    pytest.importorskip("peft")
    from support import trainers

    trainer = trainers.trained(trainers.Ours, "run", model, max_steps=1)
    trainer.save_model("theirs")
    for source, subtree in ("run/checkpoint-1", None), ("run/checkpoint-1/state.h5", "model"):
        portackpt.convert(source, "ours/", subtree=subtree)
        assert_same_folder("ours", "theirs")
    trainers.trained(transformers.Trainer, "stock", model, max_steps=1)
    assert "optimizer.pt" in portackpt.convert("stock/checkpoint-1", "stock.h5")[0]


def test_a_state_dict_takes_a_config_in_any_form(model):
    fresh = hub_sweep.tiny_config(MIXTRAL)  # it names no class
    torch.save({f"module._orig_mod.{k}": t for k, t in model.state_dict().items()}, "flat.pt")
    for config in fresh, "theirs", Path("theirs/config.json"):
        portackpt.convert("flat.pt", "ours/", config=config, shard_size=20_000)
        assert_same_folder("ours", "theirs")
    assert fresh.architectures is None
    assert main(["convert", "theirs/model.safetensors", "again/", "--config", "theirs"]) == 0
    assert_same_folder("again", "theirs")
    with pytest.raises(portackpt.UnsupportedError, match="one of its source files"):
        portackpt.convert("theirs/model.safetensors", "theirs/", config="theirs")


def test_a_saved_generation_config_stays_unless_another_lies_beside_the_config(model):
    from portackpt._backends.hub.publishing import describe

    model.generation_config.max_length = 77
    portackpt.save(model, "object.h5")
    described = {"model": model.state_dict(), "model_description": describe(model).to_json()}
    portackpt.save(described, "state.h5")
    for source in "object.h5", "state.h5":
        for config, length in (model.config, 77), ("theirs", None):
            portackpt.convert(source, "ours/", config=config)
            written = json.loads(Path("ours/generation_config.json").read_text())
            assert written.get("max_length") == length


def test_the_weights_choose_the_class():
    build("BertModel").save_pretrained("base")
    (model := build("BertForMaskedLM")).save_pretrained("theirs")
    untied = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    safetensors.torch.save_file(untied, "flat.safetensors")
    notes = portackpt.convert("flat.safetensors", "ours/", config="base")
    assert "names no class" in notes[-1]
    assert_equal(hub_sweep.weights("ours"), hub_sweep.weights("theirs"))
    portackpt.save(build("BertModel").state_dict(), "base.h5")
    portackpt.convert("base.h5", "ours/", config="theirs")
    assert json.loads(Path("ours/config.json").read_text())["architectures"] == ["BertModel"]


def test_a_subclass_is_published_without_being_trusted():
    class Tuned(transformers.MixtralForCausalLM):
        pass

    portackpt.save(model := Tuned(hub_sweep.tiny_config(MIXTRAL)), "run.h5")
    model.save_pretrained("theirs")
    portackpt.convert("run.h5", "ours/")
    assert_same_folder("ours", "theirs")
    assert EXPERT.format(0) in hub_sweep.weights("ours")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_local_experts": 3}, r"not fit any model .* is \[4, 32\] and not \[3, 32\]"),
        ({"num_hidden_layers": 10**5}, "far larger model"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1,000,000,000,000"),
        ({"quantization_config": {"quant_method": "fp8"}}, "remove that from the config"),
        ({"hidden_size": "wide"}, "cannot be built"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "is never run"),
        ({"model_type": "detr", "backbone": "someone/backbone"}, "without the network"),
        ({"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "own.Net"}}, None),
    ],
)
def test_a_config_that_does_not_fit_is_refused_and_none_runs_code_or_connects(
    model, monkeypatch, settings, words
):
    def record(*arguments, **options):
        attempts.append(arguments)
        raise OSError

    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", record)
    monkeypatch.setattr(socket.socket, "connect", record)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    path = Path("theirs/config.json")
    usual = {} if "model_type" in settings else json.loads(path.read_text())
    path.write_text(json.dumps(usual | settings))
    Path("theirs/own.py").write_text("open('ran', 'w')")
    portackpt.save(model.state_dict(), "flat.h5")
    if words is None:
        portackpt.convert("flat.h5", "ours/", config="theirs")
    else:
        with pytest.raises(portackpt.Error, match=words):
            portackpt.convert("flat.h5", "ours/", config="theirs")
    assert (attempts, os.path.exists("ran"), os.path.exists("ours")) == ([], False, not words)


def test_a_saved_config_cannot_pad_the_weights_without_bound():
    (model := build("Inkling2LoopForCausalLM")).config.unpadded_vocab_size = 64
    model.config.vocab_size = 10**12
    portackpt.save(model, "run.h5")
    with pytest.raises(portackpt.LimitError, match="would pad"):
        portackpt.convert("run.h5", "ours/")


def test_only_the_converting_thread_is_offline(model, monkeypatch):
    from huggingface_hub import constants

    def look(*arguments):
        other = threading.Thread(target=lambda: seen.add(("other", bool(constants.HF_HUB_OFFLINE))))
        other.start()
        other.join()
        seen.add(("own", bool(constants.HF_HUB_OFFLINE)))

    seen = set()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(transformers.MixtralModel, "post_init", look)
    portackpt.save(model.state_dict(), "flat.h5")
    portackpt.convert("flat.h5", "ours/", config="theirs")
    assert seen == {("other", False), ("own", True)}
    seen.clear()
    portackpt.save(model, "run.h5")
    monkeypatch.setattr(transformers.MixtralConfig, "to_diff_dict", lambda self: look() or {})
    portackpt.convert("run.h5", "ours/")
    assert seen == {("other", False), ("own", True)}
    assert constants.HF_HUB_OFFLINE is False
