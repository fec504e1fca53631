"""distilgpt2 goes on with a larger vocabulary, and with `Linear` in the place of `Conv1D`."""

import re

import pytest
import torch
from support.outside import missing

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

PRETRAINED = "distilbert/distilgpt2"


def step(run, highest):
    tokens = torch.tensor([[464, 3290, 318, highest]])
    (loss := run["model"](tokens, labels=tokens).loss).backward()
    run["optimizer"].step()
    run["optimizer"].zero_grad()
    return loss.item()


def build(change=lambda model: None):
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, use_kernels=False)
    except OSError:
        missing(f"the model {PRETRAINED}")
    change(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-5)}


def grow_and_use_linear(model):
    model.resize_token_embeddings(50_300, mean_resizing=False)
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            model.set_submodule(name, torch.nn.Linear(*layer.weight.shape))


def test_the_suggested_edits_keep_the_tie_the_old_rows_and_their_moments(file):
    step(old := build(), 50_256)
    portackpt.save(old, file, fsync=False)
    new = build(grow_and_use_linear)
    embeddings = before, after = [run["model"].transformer.wte.weight for run in (old, new)]
    new_rows = after[50_257:].detach().clone()
    with pytest.raises(portackpt.MismatchError) as raised:
        portackpt.restore(new, file)
    edits = eval(re.search(r"pass edits=(\[.*\)\])", str(raised.value))[1])
    assert len(edits) == 5  # one of them for the square weights, which fit either way
    portackpt.restore(new, file, edits=edits)

    assert new["model"].lm_head.weight is after
    assert torch.equal(after, torch.cat([before, new_rows]))
    saved, own = (r["optimizer"].state[w] for r, w in zip((old, new), embeddings, strict=True))
    assert own["step"] == saved["step"] == 1
    for name in "exp_avg", "exp_avg_sq":
        assert torch.equal(own[name], torch.cat([saved[name], torch.zeros_like(new_rows)]))
    tokens = torch.tensor([[464, 3290, 318]])
    logits = [run["model"](tokens).logits[..., :50_257] for run in (old, new)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert step(new, 50_299) > step(new, 50_299)
