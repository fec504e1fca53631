"""A file whose outer names differ from the target's."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.fusing import run_of, train
from support.trees import assert_same

import portackpt
from portackpt import MismatchError, UnsupportedError


def test_an_optimizer_under_a_shorter_key_is_renamed(file):
    old, new = train(run_of("fused", 0), range(1)), run_of("fused", 1)
    portackpt.save({"model": old["model"], "optim": old["optimizer"]}, file)
    with pytest.raises(MismatchError, match=r"pass rename=\{'optim': 'optimizer'\}"):
        portackpt.restore(new, file)
    portackpt.restore(new, file, rename={"optim": "optimizer"})
    assert_same(new["optimizer"].state_dict(), old["optimizer"].state_dict())


def test_a_hub_model_with_a_head_is_put_under_its_key(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
    )
    old, new = (transformers.LlamaForCausalLM(config) for _ in range(2))
    old.generation_config.eos_token_id = [2, 7]
    old.save_pretrained(hub := tmp_path / "hub")
    with pytest.raises(MismatchError, match=r"pass rename=\{'': 'model'\}"):
        portackpt.restore({"model": new}, hub)
    portackpt.restore({"model": new}, hub, rename={"": "model"})
    assert_same(new.state_dict(), old.state_dict())

    torch.save(new.state_dict(), tmp_path / "later.pt")
    portackpt.convert(tmp_path / "later.pt", f"{hub}/", config=config)
    assert transformers.GenerationConfig.from_pretrained(hub).eos_token_id == [2, 7]


@pytest.mark.parametrize("name", ["d.npy", "d.npz"])
def test_a_dict_that_numpy_wrapped_is_saved_again(tmp_path, file, name):
    weights, source = {"weight": np.ones((2, 2), "f4")}, tmp_path / name
    np.save(source, weights) if name == "d.npy" else np.savez(source, params=weights)
    save_file({"old": torch.ones(1)}, out := tmp_path / "out.safetensors")
    with pytest.raises(UnsupportedError, match=r"only tensors, .* `save` its item\(\)"):
        portackpt.convert(source, out)
    assert list(load_file(out)) == ["old"]
    with pytest.raises(MismatchError, match=r"`save` its item\(\)"):
        portackpt.restore(layer := torch.nn.Linear(2, 2, bias=False), source)
    found = portackpt.load(source)
    portackpt.save((found if name == "d.npy" else found["params"]).item(), file)
    portackpt.restore(layer, file)
    assert layer.weight.sum() == 4
