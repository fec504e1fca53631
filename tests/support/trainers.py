"""A small GPT-2 run with dropout and gradient accumulation, under either Trainer."""

import peft
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from portackpt.huggingface import TrainerMixin


class Ours(TrainerMixin, Trainer):
    pass


class At(TrainerCallback):
    """Calls `action` at the end of a step, before that is saved."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            self.action()


class StoppedError(Exception):
    pass


def interrupt():
    raise StoppedError


def gpt2(adapter=None, width=16):
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 10, "n_embd": width, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    return peft.get_peft_model(model, adapter) if adapter else model


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True, **options)


def texts(count, seed):
    rows = torch.randint(64, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer(cls, folder, model=None, callbacks=(), given=None, **options):
    """An epoch has five steps on one process, the last of them short. There are twelve in all."""
    usual = {
        "max_steps": 12,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        "save_steps": 2,
        "logging_steps": 2,
    }
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **usual | options)
    given = given or {"model": gpt2() if model is None else model}
    data = {"train_dataset": texts(18, seed=1), "eval_dataset": texts(4, seed=2)}
    made = cls(args=args, callbacks=list(callbacks), **data, **given)
    made.remove_callback(transformers.PrinterCallback)
    return made


def outcome(finished):
    """All that two runs must agree on at their end."""
    return {
        "step": finished.state.global_step,
        "model": dict(finished.model.state_dict()),
        "moments": dict(sorted(finished.optimizer.state_dict()["state"].items())),
        "rates": finished.lr_scheduler.get_last_lr(),
    }


def trained(cls, folder, *arguments, resume=None, **options):
    made = trainer(cls, folder, *arguments, **options)
    made.train(resume_from_checkpoint=resume)
    return made
