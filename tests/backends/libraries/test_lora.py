"""distilgpt2 with peft's adapters, under an incremental manager."""

import pytest
import torch
from support.outside import missing
from support.processes import in_fresh_process
from support.resuming import AFTER, BEFORE, Run, descend

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

PRETRAINED = "distilbert/distilgpt2"


class Lora(Run):
    def __init__(self, *, is_pretrained):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoConfig, AutoModelForCausalLM

        try:
            if is_pretrained:
                model = AutoModelForCausalLM.from_pretrained(PRETRAINED)
            else:
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(PRETRAINED))
        except OSError:
            missing(f"the model {PRETRAINED}")
        config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
        model = get_peft_model(model, config).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        self.tree = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}

    def step(self, number):
        tokens = torch.randint(50_000, (1, 12))
        return descend(self.tree["optimizer"], self.tree["model"](tokens, labels=tokens).loss)


def save(folder):
    run = Lora(is_pretrained=True)
    with portackpt.CheckpointManager(folder, incremental=True) as manager:
        for step in BEFORE:
            run.step(step)
            manager.save(step, run.tree)
    return run.advance(AFTER)


def resume(folder):
    run = Lora(is_pretrained=False)
    assert portackpt.CheckpointManager(folder).restore_latest(run.tree) == BEFORE[-1]
    return run.advance(AFTER)


def test_later_checkpoints_are_under_a_hundredth_and_resume_from_a_moved_folder(tmp_path):
    expected = in_fresh_process(save, tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    first, *later = files = sorted(moved.glob("*.h5"))
    assert [each.stat().st_size < first.stat().st_size / 100 for each in later] == [True, True]
    assert in_fresh_process(resume, moved) == expected
    for each in files:
        each.unlink()
