"""Files that other people made. They are fetched for each run, and never committed."""

import os
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import outside
from support.processes import run_python
from support.trees import assert_same

import portackpt
from portackpt import convert

pytestmark = pytest.mark.slow


def load_with_devices(path):
    devices = []
    return torch.load(path, lambda storage, device: devices.append(device) or storage), devices


def wheel_of(requirement):
    if run_python("-m", "pip", "download", "--no-deps", requirement, check=False).returncode:
        outside.missing(f"the wheel of {requirement}")
    return zipfile.ZipFile(*Path().glob("*.whl"))


WITHOUT_OMEGACONF = """
import sys
sys.modules["omegaconf"] = None
import portackpt, torch
whole = portackpt.load(sys.argv[1], device="cpu", rebuild=False)
assert whole["hparams"] and whole["state_dict"]
torch.save(portackpt.load(sys.argv[1], device="cpu", select="state_dict"), "found.pt")
portackpt.convert(sys.argv[1], "pesto.h5")
"""


def test_pesto_loads_without_omegaconf():
    pytest.importorskip("omegaconf")  # for torch's own reading
    with wheel_of("pesto-pitch==2.0.1") as wheel:
        original = wheel.extract("pesto/weights/mir-1k_g7.ckpt")
    run_python("-c", WITHOUT_OMEGACONF, original)
    expected = torch.load(original, "cpu", weights_only=False)["state_dict"]
    assert len(expected) == 22
    assert_same(torch.load("found.pt")["state_dict"], expected)
    assert_same(portackpt.load("pesto.h5", "cpu", select="state_dict")["state_dict"], expected)


def test_lpips_converts_in_and_out_and_stays_on_cuda():
    with wheel_of("lpips==0.1.4") as wheel:
        names = [f"lpips/weights/v0.1/{net}.pth" for net in ("alex", "vgg", "squeeze")]
        originals = list(map(wheel.extract, names))
    for original in originals:
        expected, devices = load_with_devices(original)
        assert_same(portackpt.load(original, device="cpu"), expected)
        assert set(devices) == {"cuda:0"}
        assert convert(original, "lpips.h5") == []
        assert_same(portackpt.load("lpips.h5", device="cpu"), expected)
        for is_old in False, True:
            assert convert("lpips.h5", "back.pth", old_format=is_old) == []
            assert_same(load_with_devices("back.pth"), (expected, devices))
    run_python("-m", "portackpt", "convert", originals[0], "command.h5")
    assert "cuda:0" in run_python("-m", "portackpt", "inspect", "command.h5").stdout


@pytest.mark.unjudged  # h5repack would spend most of the test's time on half a gigabyte
def test_gpt2_converts_in_and_out_with_the_same_bits():
    try:
        from huggingface_hub import hf_hub_download

        original = hf_hub_download("openai-community/gpt2", "model.safetensors")
    except Exception as error:
        outside.missing(f"GPT-2 from the hub ({error})")
    assert convert(original, "gpt2.h5") == []
    assert convert("gpt2.h5", "back.safetensors") == []
    expected = safetensors.torch.load_file(original)
    assert len(expected) == 160
    ours = map(portackpt.load, (original, os.path.dirname(original), "gpt2.h5"))
    for found in *ours, safetensors.torch.load_file("back.safetensors"):
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert torch.equal(found[key].view(torch.int32), tensor.view(torch.int32)), key
    with safetensors.safe_open("back.safetensors", "pt") as back:
        assert back.metadata() == safetensors.safe_open(original, "pt").metadata()
    transformers = pytest.importorskip("transformers")
    theirs = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    model = transformers.GPT2LMHeadModel(theirs.config)
    assert len(portackpt.restore(model, original).skipped) == 12  # the old causal masks
    assert_same(model.state_dict(), theirs.state_dict())


def test_a_lightning_checkpoint_converts():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, rate, folder):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["settings"] = self.hparams  # as older versions stored them

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False)
    trainer.fit(Task(0.1, Path("data")), torch.utils.data.DataLoader(torch.randn(4, 2)))
    path = trainer.checkpoint_callback.best_model_path
    [note] = convert(path, "run.h5")
    assert note.startswith("instances became plain dicts: lightning.")
    expected = torch.load(path, weights_only=False)
    assert_same(portackpt.load("run.h5"), {**expected, "settings": dict(expected["settings"])})
