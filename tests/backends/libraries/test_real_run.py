"""distilgpt2 with AdamW under Accelerate, an EMA and a NumPy statistic."""

import numpy as np
import pytest
import torch
from support.outside import missing
from support.processes import in_fresh_process
from support.resuming import Run, descend

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

PRETRAINED = "distilbert/distilgpt2"
TEXT = "A checkpoint should outlive the process that wrote it, and the device that it ran on."


class Ema:
    """A common form: it starts as aliases of the weights, and rebinds."""

    def __init__(self, model):
        self.shadow = {name: p.detach() for name, p in model.named_parameters()}

    def update(self, model):
        for name, parameter in model.named_parameters():
            self.shadow[name] = self.shadow[name].lerp(parameter.detach(), 0.1)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class LossScale:
    """A plain object on the model. Each loss is divided by the running mean that it keeps."""

    def __init__(self):
        self.mean = np.ones(1)

    def update(self, loss):
        self.mean = 0.9 * self.mean + 0.1 * loss.item()
        return self.mean.item()


class FineTuning(Run):
    def __init__(self, order, seed):
        from accelerate import Accelerator
        from transformers import AutoModelForCausalLM, AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
            model = AutoModelForCausalLM.from_pretrained(PRETRAINED, use_kernels=False).train()
        except OSError:
            missing(f"the model {PRETRAINED}")
        torch.manual_seed(seed)
        self.tokens = tokenizer(TEXT, return_tensors="pt").input_ids
        model.loss_scale = LossScale()
        parameters = list(model.parameters())
        optimizer = torch.optim.AdamW(parameters if order == "ab" else parameters[::-1], lr=1e-4)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        self.accelerator = Accelerator(cpu=True)
        model, optimizer, scheduler = self.accelerator.prepare(model, optimizer, scheduler)
        self.tree = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        self.tree |= {"ema": Ema(model), "rng": portackpt.RNG()}

    def step(self, number):
        model, optimizer, scheduler, ema, _ = self.tree.values()
        tokens = self.tokens[:, number : number + 12]
        loss = model(tokens, labels=tokens).loss
        scaled = loss / model.loss_scale.update(loss)
        result = descend(optimizer, scaled, self.accelerator.backward)
        scheduler.step()
        ema.update(model)
        return result

    def outcome(self):
        model, shadow = self.tree["model"], self.tree["ema"].shadow
        averages = {f"ema.{name}": average for name, average in shadow.items()}
        return {**model.state_dict(), **averages, "loss scale": model.loss_scale.mean}


def save(file):
    return FineTuning.saved(file)


def resume(file):
    return FineTuning.resumed(file)


def test_distilgpt2_continues_bit_for_bit(file):
    expected = in_fresh_process(save, file)
    assert in_fresh_process(resume, file) == expected
