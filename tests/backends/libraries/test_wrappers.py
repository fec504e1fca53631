"""Libraries that wrap a model or its optimizer: Accelerate, Fabric and peft."""

import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend, refused
from support.wide import Wide, batch, loss_of

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]


def save(run, file, **settings):
    return run.saved(file, **settings)


def resume(run, file, **settings):
    return run.resumed(file, **settings)


class Accelerated(Run):
    def __init__(self, order, seed, prepared=True, precision="no"):
        model = Wide(order, seed)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.backward = torch.Tensor.backward
        if prepared:
            from accelerate import Accelerator

            accelerator = Accelerator(cpu=True, mixed_precision=precision)
            model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
            self.backward = accelerator.backward
        self.tree = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def step(self, number):
        model, optimizer, scheduler = self.tree.values()
        loss = descend(optimizer, loss_of(model, number), self.backward)
        scheduler.step()
        return loss


@pytest.mark.parametrize(
    ("saver", "resumer"),
    [(True, True), (True, False), (False, True)],
    ids=["prepared", "prepared to plain", "plain to prepared"],
)
def test_accelerate_continues(file, saver, resumer):
    expected = in_fresh_process(save, Accelerated, file, prepared=saver)
    assert in_fresh_process(resume, Accelerated, file, prepared=resumer) == expected


def test_accelerate_continues_in_mixed_precision(file):
    expected = in_fresh_process(save, Accelerated, file, precision="bf16")
    assert in_fresh_process(resume, Accelerated, file, precision="bf16") == expected


def restore_offloaded(file, how, options):
    import accelerate

    model, folder = Wide(seed=9), file.parent / "offloaded"
    if how == "cpu":
        accelerate.cpu_offload(model, "cpu")
    elif how == "disk":
        accelerate.disk_offload(model, folder, "cpu")
    else:
        places = {"a": "cpu", "b": "disk"}
        accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=folder)
    try:
        with refused() as refusal:
            portackpt.restore({"model": model}, file, **options)
        assert "model" in str(refusal.value).replace(str(file), "")
        assert model.b.weight.is_meta
        with torch.no_grad():
            assert torch.equal(model(batch(0)), Wide(seed=9)(batch(0)))
    finally:
        for path in folder.glob("*"):
            path.unlink()


@pytest.mark.parametrize(
    ("how", "options"), [("cpu", {}), ("cpu", {"device": "cpu"}), ("disk", {}), ("in part", {})]
)
def test_a_model_that_accelerate_has_offloaded_is_refused(file, how, options):
    portackpt.save({"model": Wide()}, file)
    in_fresh_process(restore_offloaded, file, how, options)


class WithFabric(Run):
    def __init__(self, order, seed):
        from lightning.fabric import Fabric

        self.fabric = Fabric(accelerator="cpu", devices=1)
        model = Wide(order, seed)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer = self.fabric.setup(model, optimizer)
        self.tree = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def step(self, number):
        model, optimizer, scheduler = self.tree.values()
        loss = descend(optimizer, loss_of(model, number), self.fabric.backward)
        scheduler.step()
        return loss


def test_fabric_continues(file):
    expected = in_fresh_process(save, WithFabric, file)
    assert in_fresh_process(resume, WithFabric, file) == expected


class Adapted(Run):
    def __init__(self, order, seed):
        import peft

        config = peft.LoraConfig(r=8, target_modules=["a", "b"], lora_dropout=0.1)
        model = peft.get_peft_model(Wide(order, seed), config)
        optimizer = torch.optim.AdamW(model.parameters())  # the frozen ones too, as is usual
        self.tree = {"model": model, "optimizer": optimizer, "rng": portackpt.RNG()}

    def step(self, number):
        return descend(self.tree["optimizer"], loss_of(self.tree["model"], number))


def test_peft_continues(file):
    expected = in_fresh_process(save, Adapted, file)
    assert in_fresh_process(resume, Adapted, file) == expected
