"""The expected values are those of the stock Trainer, left alone."""

import contextlib
import dataclasses
import errno
import importlib
import json
import os
import shutil
import threading
import types

import pytest
import torch
from support.counting import Accumulating, Annealing, Caching
from support.processes import TIMEOUT
from support.trees import assert_same

import portackpt
from portackpt import PortackptWarning

# Each test saves many files, all alike.
pytestmark = [pytest.mark.slow, pytest.mark.unjudged]
OURS = ["state.h5", "trainer_state.json"]


@pytest.fixture(scope="module")
def stock(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, runs.outcome(runs.trained(runs.Trainer, folder))


@pytest.fixture(scope="module")
def ours(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    return folder, runs.outcome(runs.trained(runs.Ours, folder))


def steps_in(folder):
    return sorted(int(each.name.split("-")[1]) for each in folder.glob("checkpoint-*"))


def copy_steps(source, folder, *steps):
    for step in steps:
        shutil.copytree(source / f"checkpoint-{step}", folder / f"checkpoint-{step}")


def first_step(runs, steps):
    class First(runs.TrainerCallback):
        def on_train_begin(self, args, state, control, **others):
            steps.append(state.global_step)

    return First()


def stop_and_resume(runs, folder, step, make_model, **options):
    with pytest.raises(runs.StoppedError):
        runs.trained(runs.Ours, folder, make_model(), [runs.At(step, runs.interrupt)], **options)
    return runs.trained(runs.Ours, folder, make_model(), resume=True, **options)


def test_a_checkpoint_is_one_file_beside_the_trainers_state(runs, stock, ours, tmp_path):
    assert_same(ours[1], stock[1])
    assert steps_in(ours[0]) == steps_in(stock[0])
    mine, theirs = ours[0] / "checkpoint-4", stock[0] / "checkpoint-4"
    assert sorted(os.listdir(mine)) == OURS
    assert (mine / OURS[1]).read_text() == (theirs / OURS[1]).read_text() + "\n"
    with portackpt.open(mine / "state.h5") as checkpoint:
        saved = checkpoint["optimizer/state/model/transformer.wpe.weight/exp_avg"]
        assert checkpoint["scheduler"] == torch.load(theirs / "scheduler.pt")
    assert_same(saved, torch.load(theirs / "optimizer.pt")["state"][1]["exp_avg"])
    model = runs.gpt2()
    portackpt.restore({"model": model}, mine / "state.h5")
    assert_same(dict(model.state_dict()), dict(type(model).from_pretrained(theirs).state_dict()))


@pytest.mark.parametrize("step", [4, 10, 12], ids=["within an epoch", "between two", "at the end"])
@pytest.mark.parametrize("writer", ["ours", "stock"])
def test_resuming_from_a_path_ends_like_the_stock_run(runs, stock, request, tmp_path, writer, step):
    path = request.getfixturevalue(writer)[0] / f"checkpoint-{step}"
    assert_same(runs.outcome(runs.trained(runs.Ours, tmp_path, resume=path)), stock[1])
    assert steps_in(tmp_path) == list(range(step + 2, 13, 2))


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def flip(file):
    with portackpt.open(file) as checkpoint:
        needle = checkpoint.numpy("model/transformer.wpe.weight").tobytes()
    data = bytearray(file.read_bytes())
    data[data.index(needle)] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("writer", "name", "harm"),
    [
        *[("ours", "state.h5", harm) for harm in (cut, flip, os.remove)],
        *[("ours", "trainer_state.json", harm) for harm in (cut, os.remove)],
        *[("stock", name, cut) for name in ("model.safetensors", "optimizer.pt", "rng_state.pth")],
        *[("stock", name, os.remove) for name in ("model.safetensors", "trainer_state.json")],
        *[("stock", name, os.remove) for name in ("optimizer.pt", "scheduler.pt")],
    ],
)
def test_a_faulty_checkpoint_is_passed_over_and_replaced(
    runs, stock, request, tmp_path, writer, name, harm
):
    copy_steps(request.getfixturevalue(writer)[0], tmp_path, 8, 10)
    harm(tmp_path / "checkpoint-10" / name)
    began = []
    with pytest.warns(PortackptWarning, match="checkpoint-10 is skipped"):
        resumed = runs.trained(runs.Ours, tmp_path, None, [first_step(runs, began)], resume=True)
    assert began == [8]
    assert_same(runs.outcome(resumed), stock[1])
    if writer == "stock":
        assert {*os.listdir(tmp_path / "checkpoint-10")} - {*OURS} == {
            *("config.json", "generation_config.json")
        }


def test_a_folder_that_the_stock_trainer_saved_over_resumes_as_the_stock_one(runs, stock, tmp_path):
    runs.trained(runs.Ours, tmp_path, max_steps=4, learning_rate=0.5)
    shutil.copytree(stock[0] / "checkpoint-4", tmp_path / "checkpoint-4", dirs_exist_ok=True)
    assert_same(runs.outcome(runs.trained(runs.Ours, tmp_path, resume=True)), stock[1])


@pytest.mark.parametrize("is_expected", [False, True])
def test_weights_that_the_stock_trainer_saved_alone_over_ours_are_the_ones_resumed(
    runs, tmp_path, is_expected
):
    options = {"max_steps": 2, "logging_steps": 99}  # so both write the same trainer_state.json
    runs.trained(runs.Ours, tmp_path, learning_rate=0.5, **options)
    newer = runs.trained(runs.Trainer, tmp_path, save_only_model=True, **options)
    warning = pytest.warns(PortackptWarning, match="only a model")
    with contextlib.nullcontext() if is_expected else warning:
        resumed = runs.trained(
            runs.Ours, tmp_path, resume=True, save_only_model=is_expected, **options
        )
    assert_same(runs.outcome(resumed)["model"], runs.outcome(newer)["model"])


def test_weights_that_are_exported_into_a_checkpoint_leave_it_ours(runs, stock, ours, tmp_path):
    copy_steps(ours[0], tmp_path, 10)
    runs.trainer(runs.Ours, tmp_path).save_model(tmp_path / "checkpoint-10")
    assert_same(runs.outcome(runs.trained(runs.Ours, tmp_path, resume=True)), stock[1])


def test_a_faulty_path_leads_to_the_one_before_and_never_to_a_later_one(runs, ours, tmp_path):
    copy_steps(ours[0], tmp_path, 6, 8, 10)
    cut(tmp_path / "checkpoint-8/state.h5")
    began, path = [], str(tmp_path / "checkpoint-8")
    with pytest.warns(PortackptWarning, match="checkpoint-8 is skipped|moved checkpoint-10 to"):
        runs.trained(runs.Ours, tmp_path, None, [first_step(runs, began)], resume=path)
    assert began == [6]


def test_with_nothing_sound_it_starts_afresh_only_if_nothing_was_finished(runs, ours, tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        runs.trained(runs.Ours, tmp_path, resume=True)
    copy_steps(ours[0], tmp_path, 2)
    cut(tmp_path / "checkpoint-2/state.h5")
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "renamed")
    with pytest.raises(portackpt.CorruptError, match="renamed cannot be resumed from"):
        runs.trained(runs.Ours, tmp_path, resume=tmp_path / "renamed")
    with (
        pytest.warns(PortackptWarning),
        pytest.raises(portackpt.CorruptError, match="is complete and undamaged"),
    ):
        runs.trained(runs.Ours, tmp_path, resume=True)
    os.remove(tmp_path / "checkpoint-2/trainer_state.json")
    with (
        pytest.warns(PortackptWarning),
        pytest.raises(portackpt.CorruptError, match="is complete and undamaged"),
    ):
        runs.trained(runs.Ours, tmp_path / "other", resume=tmp_path / "checkpoint-2")
    with pytest.warns(PortackptWarning) as caught:
        assert_same(runs.outcome(runs.trained(runs.Ours, tmp_path, resume=True)), ours[1])
    assert any("starts afresh" in str(each.message) for each in caught)


def test_another_model_is_refused_with_a_way_to_take_the_weights(runs, ours, tmp_path):
    model = runs.gpt2()
    model.transformer.wpe = torch.nn.Embedding(12, 16)
    with pytest.raises(portackpt.MismatchError, match=r"(?s)wpe.*portackpt\.restore"):
        runs.trained(runs.Ours, tmp_path, model, resume=ours[0] / "checkpoint-12")
    portackpt.restore({"model": model}, ours[0] / "checkpoint-12/state.h5", strict=False)
    assert_same(model.lm_head.weight.detach(), ours[1]["model"]["lm_head.weight"])


@pytest.fixture
def before_writing(monkeypatch):
    """Has a function called on the save's thread, with the step, before a file is written."""
    saving = importlib.import_module("portackpt._api.save")

    def install(function, write=saving.write_tree):
        def wrapped(root, file, *arguments, **options):
            function(int(os.path.dirname(file).rpartition("-")[2]))
            write(root, file, *arguments, **options)

        monkeypatch.setattr(saving, "write_tree", wrapped)

    return install


def test_training_goes_on_and_the_old_folder_stays_during_a_save(
    runs, ours, tmp_path, before_writing
):
    go_on, during = threading.Event(), []
    before_writing(lambda step: step == 4 and go_on.wait(TIMEOUT))

    def look():
        during.extend(sorted(os.listdir(tmp_path / f"checkpoint-{step}")) for step in (2, 4))
        go_on.set()
        runs.interrupt()

    with pytest.raises(runs.StoppedError):
        runs.trained(runs.Ours, tmp_path, None, [runs.At(6, look)], save_total_limit=1)
    assert during == [OURS, []]
    assert steps_in(tmp_path) == [4]
    saved, expected = (each / "checkpoint-4/state.h5" for each in (tmp_path, ours[0]))
    assert saved.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("step", [4, 12])
def test_a_failed_save_is_raised_and_deletes_nothing(runs, tmp_path, before_writing, step):
    def fail(saved):
        if saved == step:
            raise OSError(errno.ENOSPC, "no room")

    before_writing(fail)
    with pytest.raises(OSError, match="no room"):
        runs.trained(runs.Ours, tmp_path, save_total_limit=1)
    assert sorted(os.listdir(tmp_path / f"checkpoint-{step - 2}")) == OURS


def test_a_failed_save_does_not_hide_the_error_that_ended_the_run(runs, tmp_path, before_writing):
    before_writing(lambda step: 1 / 0)
    with pytest.warns(PortackptWarning, match="failed too"), pytest.raises(runs.StoppedError):
        runs.trained(runs.Ours, tmp_path, None, [runs.At(3, runs.interrupt)])
    with pytest.raises(ZeroDivisionError):  # it stays unchecked, since the error may be caught
        portackpt.save_async(0, tmp_path / "next.h5")


def test_the_limit_counts_only_sound_folders_and_spares_links(runs, ours, tmp_path):
    copy_steps(ours[0], tmp_path, 4, 6, 10, 12)
    (tmp_path / "checkpoint-2").symlink_to(ours[0] / "checkpoint-2")
    cut(tmp_path / "checkpoint-10/state.h5")
    os.remove(tmp_path / "checkpoint-12/trainer_state.json")
    with pytest.warns(PortackptWarning):
        runs.trained(runs.Ours, tmp_path, resume=True, max_steps=8, save_total_limit=2)
    assert steps_in(tmp_path) == [2, 6, 8]
    assert sorted(os.listdir(tmp_path / "checkpoint-2")) == OURS


def test_a_folder_that_is_begun_during_a_save_is_not_deleted(runs, tmp_path, before_writing):
    begun, notes = threading.Event(), tmp_path / "checkpoint-4/notes"
    before_writing(lambda step: begun.wait(TIMEOUT))
    callbacks = [runs.At(4, lambda: notes.mkdir(parents=True)), runs.At(4, begun.set)]
    runs.trained(runs.Ours, tmp_path, None, callbacks, max_steps=4, save_total_limit=1)
    assert steps_in(tmp_path) == [4]
    assert notes.exists()


def test_the_trainers_own_checkpoint_on_a_signal_resumes(runs, stock, tmp_path):
    def request():
        jit.jit_manager.is_checkpoint_requested = True

    made = runs.trainer(runs.Ours, tmp_path, None, enable_jit_checkpoint=True)
    [jit] = [each for each in made.callback_handler.callbacks if hasattr(each, "jit_manager")]
    made.callback_handler.callbacks.insert(0, runs.At(3, request))
    made.train()
    assert sorted(os.listdir(tmp_path / "checkpoint-3")) == OURS
    assert_same(runs.outcome(runs.trained(runs.Ours, tmp_path, resume=True)), stock[1])


@pytest.mark.parametrize("resume", [None, "checkpoint-2"], ids=["a second run", "going back"])
def test_the_later_steps_of_an_earlier_attempt_are_set_aside_whole(runs, ours, tmp_path, resume):
    copy_steps(ours[0], tmp_path, 2, 4, 10)
    options = {"max_steps": 4, "save_steps": 4, "learning_rate": 0.5, "save_total_limit": 1}
    with pytest.warns(PortackptWarning, match="checkpoint-4, checkpoint-10 to _set-aside-1"):
        new = runs.trained(runs.Ours, tmp_path, resume=resume and tmp_path / resume, **options)
    resumed = runs.trained(runs.Ours, tmp_path, resume=True, **options)
    assert_same(runs.outcome(resumed), runs.outcome(new))
    aside = tmp_path / "_set-aside-1"
    assert steps_in(aside) == ([4, 10] if resume else [2, 4, 10])
    back = runs.trained(runs.Ours, tmp_path / "again", resume=aside / "checkpoint-4")
    assert_same(runs.outcome(back), ours[1])


@pytest.mark.parametrize("resume", [None, "checkpoint-2"], ids=["a second run", "going back"])
def test_an_attempts_steps_below_the_first_save_are_set_aside_too(runs, ours, tmp_path, resume):
    copy_steps(ours[0], tmp_path, 2, 4)
    options = {"max_steps": 5, "save_strategy": "epoch", "save_total_limit": 1}
    with pytest.warns(PortackptWarning, match="checkpoint-4 to .* earlier attempt"):
        runs.trained(runs.Ours, tmp_path, resume=resume and tmp_path / resume, **options)
    assert steps_in(tmp_path) == [5]
    assert steps_in(tmp_path / "_set-aside-1") == ([4] if resume else [2, 4])


def test_a_copy_that_is_resumed_from_elsewhere_keeps_its_own_past(runs, ours, tmp_path):
    copy_steps(ours[0], tmp_path, 2, 4)
    runs.trained(runs.Ours, tmp_path, resume=ours[0] / "checkpoint-10")
    assert steps_in(tmp_path) == [2, 4, 12]


EARLY_BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
EARLY_BEST |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 8}


@pytest.mark.filterwarnings("ignore:.*that earlier attempt")
@pytest.mark.parametrize(
    ("step", "limit", "is_moved_back"),
    [(4, None, False), (8, None, False), (8, 1, False), (4, 1, False), (6, None, True)],
)
def test_an_attempt_that_was_set_aside_ends_with_its_own_best_model(
    runs, tmp_path, step, limit, is_moved_back
):
    first = runs.trained(runs.Ours, tmp_path, **EARLY_BEST)
    assert first.state.best_global_step == 2
    runs.trained(runs.Ours, tmp_path, learning_rate=1e-5, **EARLY_BEST | {"max_steps": 2})
    other = (tmp_path / "checkpoint-2/state.h5").read_bytes()
    path = tmp_path / f"_set-aside-1/checkpoint-{step}"
    if is_moved_back:
        path = path.rename(tmp_path / path.name)
    resumed = runs.trained(runs.Ours, tmp_path, resume=path, save_total_limit=limit, **EARLY_BEST)
    assert_same(runs.outcome(resumed)["model"], runs.outcome(first)["model"])
    assert resumed.state.best_model_checkpoint == str(tmp_path / "_set-aside-1/checkpoint-2")
    assert other in [file.read_bytes() for file in tmp_path.rglob("state.h5")]


@pytest.mark.filterwarnings("ignore:.*that earlier attempt")
def test_another_attempts_model_never_stands_in_for_a_best_that_is_gone(runs, tmp_path):
    runs.trained(runs.Ours, tmp_path, **EARLY_BEST)
    runs.trained(runs.Ours, tmp_path, learning_rate=1e-5, **EARLY_BEST | {"max_steps": 2})
    shutil.rmtree(tmp_path / "_set-aside-1/checkpoint-2")
    last = tmp_path / "_set-aside-1/checkpoint-8"
    with pytest.warns(PortackptWarning, match="best model, of step 2, no longer exists"):
        resumed = runs.trained(runs.Ours, tmp_path, resume=last, **EARLY_BEST)
    assert_same(runs.outcome(resumed)["model"], dict(portackpt.load(last / "state.h5")["model"]))


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 1},
        {"save_total_limit": 3},
        {"save_total_limit": 2, "save_strategy": "epoch", "eval_strategy": "epoch"},
        {"save_strategy": "best"},
    ],
)
@pytest.mark.parametrize("adapted", [False, True])
def test_the_best_model_is_kept_and_loaded_at_the_end(runs, tmp_path, options, adapted):
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, **options}
    options |= {"metric_for_best_model": "loss", "greater_is_better": adapted}  # an early one wins

    def make():
        return runs.gpt2(adapted and runs.lora())

    expected = runs.trained(runs.Trainer, tmp_path / "stock", make(), **options)
    resumed = stop_and_resume(runs, tmp_path / "ours", 7, make, **options)
    assert resumed.state.best_global_step == expected.state.best_global_step < 12
    assert_same(runs.outcome(resumed), runs.outcome(expected))
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "stock")


def test_a_stateful_callback_goes_on_counting(runs, tmp_path):
    def run(cls, folder, *more, **others):
        stopping = runs.transformers.EarlyStoppingCallback(4, early_stopping_threshold=9)
        options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        options["restore_callback_states_from_checkpoint"] = True
        return runs.trained(cls, tmp_path / folder, None, [stopping, *more], **options, **others)

    with pytest.raises(runs.StoppedError):
        run(runs.Ours, "ours", runs.At(7, runs.interrupt))
    expected = runs.outcome(run(runs.Trainer, "stock"))
    assert expected["step"] == 10
    assert_same(runs.outcome(run(runs.Ours, "ours", resume=True)), expected)


@pytest.mark.parametrize("background", [None, False, True])
def test_on_save_sees_a_finished_folder_unless_that_is_waived(
    runs, tmp_path, before_writing, background
):
    seen, looked = [], threading.Event()
    before_writing(lambda step: background and looked.wait(TIMEOUT))

    class Uploader(runs.TrainerCallback):
        def on_save(self, args, state, control, **others):
            seen.extend(sorted(os.listdir(tmp_path / f"checkpoint-{state.global_step}")))
            looked.set()

    made = runs.trainer(runs.Ours, tmp_path, None, [Uploader()], max_steps=2)
    made.background_saves = background
    made.train()
    assert seen == ([] if background else OURS)


def test_the_hub_gets_the_weights_and_a_finished_folder(runs, tmp_path, monkeypatch):
    uploads = []

    def upload_folder(folder_path, **others):
        uploads.append(set(os.listdir(folder_path)))
        return types.SimpleNamespace(done=lambda: True)

    hub = types.SimpleNamespace(upload_folder=upload_folder)
    monkeypatch.setattr(runs.transformers.trainer, "hf_api", lambda: hub)
    monkeypatch.setattr(
        runs.Trainer, "init_hf_repo", lambda self: setattr(self, "push_in_progress", None)
    )
    runs.trained(runs.Ours, tmp_path, max_steps=2, push_to_hub=True, hub_strategy="checkpoint")
    assert "model.safetensors" in uploads[0]
    assert uploads[1] == {*OURS, "config.json", "generation_config.json", "model.safetensors"}


def test_save_model_writes_what_from_pretrained_reads(runs, tmp_path):
    made = runs.trained(runs.Ours, tmp_path, max_steps=2)
    made.save_model(tmp_path / "final")
    loaded = type(made.model).from_pretrained(tmp_path / "final")
    assert_same(dict(loaded.state_dict()), dict(made.model.state_dict()))
    made = runs.trained(runs.Ours, tmp_path / "peft", runs.gpt2(runs.lora()), max_steps=2)
    made.save_model(tmp_path / "adapter")
    loaded = runs.peft.PeftModel.from_pretrained(runs.gpt2(), tmp_path / "adapter")
    assert_same(dict(loaded.state_dict()), dict(made.model.state_dict()))


def test_save_only_model_saves_only_the_model(runs, tmp_path):
    stop_and_resume(runs, tmp_path, 11, runs.gpt2, save_only_model=True)
    assert list(portackpt.load(tmp_path / "checkpoint-12/state.h5")) == [
        "model",
        "model_description",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True},
        {"optim": "adafactor"},
        {"neftune_noise_alpha": 5, "weight_decay": 0.1, "dataloader_num_workers": 1},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 1},
            "eval_strategy": "steps",
            "metric_for_best_model": "loss",
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_settings_go_on_exactly(runs, tmp_path, options):
    expected = runs.trained(runs.Trainer, tmp_path / "stock", **options)
    resumed = stop_and_resume(runs, tmp_path / "ours", 7, runs.gpt2, **options)
    assert_same(runs.outcome(resumed), runs.outcome(expected))


def test_a_model_that_train_builds_anew_is_the_one_saved_and_restored(runs, stock, tmp_path):
    given = {"model_init": lambda: runs.gpt2()}
    expected = runs.trained(runs.Trainer, tmp_path / "stock", given=given)
    resumed = stop_and_resume(runs, tmp_path / "ours", 7, lambda: None, given=given)
    assert_same(runs.outcome(resumed), runs.outcome(expected))


def test_the_scaler_is_restored(runs, tmp_path):
    def scaled(scale, **options):
        made = runs.trainer(runs.Ours, tmp_path, max_steps=2)
        made.accelerator.scaler = torch.amp.GradScaler("cpu", scale, growth_interval=1)
        made.train(**options)
        return made.accelerator.scaler.get_scale()

    assert scaled(2.0) == scaled(64.0, resume_from_checkpoint=True) == 8


ADAPTERS = {
    "with a head": lambda runs: runs.lora(modules_to_save=["ln_f"], bias="all", use_dora=True),
    "prompts": lambda runs: runs.peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2
    ),
    "vera": lambda runs: runs.peft.VeraConfig(target_modules=["c_attn"], fan_in_fan_out=True, r=4),
}


@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
def test_other_adapters_go_on_exactly(runs, tmp_path, adapter):
    expected = runs.trained(runs.Trainer, tmp_path / "stock", runs.gpt2(adapter(runs)))
    resumed = stop_and_resume(runs, tmp_path / "ours", 7, lambda: runs.gpt2(adapter(runs)))
    assert_same(runs.outcome(resumed), runs.outcome(expected))


@pytest.mark.parametrize("over_all_parameters", [False, True])
def test_a_peft_checkpoint_is_as_small_as_the_stock_one(runs, tmp_path, over_all_parameters):
    def run(cls, folder, **options):
        model = runs.gpt2(runs.lora(r=32), width=256)
        optimizer = torch.optim.AdamW(model.parameters()) if over_all_parameters else None
        given = {"model": model, "optimizers": (optimizer, None)}
        return runs.outcome(
            runs.trained(cls, tmp_path / folder, given=given, max_steps=4, **options)
        )

    expected = run(runs.Trainer, "stock")
    run(runs.Ours, "ours")
    assert_same(run(runs.Ours, "resumed", resume=tmp_path / "ours/checkpoint-2"), expected)
    mine, theirs = (
        sum(file.stat().st_size for file in (tmp_path / each / "checkpoint-2").iterdir())
        for each in ("ours", "stock")
    )
    assert mine < 1.1 * theirs


def test_a_frozen_adapter_and_a_frozen_batch_norms_statistics_are_saved(runs, tmp_path):
    def make(seed):
        model = runs.gpt2(runs.lora())
        norm = torch.nn.BatchNorm1d(8).requires_grad_(False)
        model.base_model.model.transformer.ln_f = norm
        torch.manual_seed(seed)
        model.add_adapter("reference", runs.lora())
        return model

    expected = runs.trained(runs.Ours, tmp_path, make(1), max_steps=4)
    resumed = runs.trained(runs.Ours, tmp_path, make(2), max_steps=4, resume=True)
    assert_same(runs.outcome(resumed), runs.outcome(expected))


class Drifting(torch.nn.Module):
    """A frozen part of a base model that changes as it is trained, as a router's bias does."""

    def __init__(self, where):
        super().__init__()
        self.where, self.count = where, 0
        self.register_buffer("buffer", torch.zeros(16))
        self.parameter = torch.nn.Parameter(torch.zeros(16), requires_grad=False)

    def forward(self, hidden):
        if self.where == "extra state":
            self.count += 1
        elif self.where == "buffer":
            self.buffer = self.buffer + hidden.detach().mean((0, 1))
        else:
            self.parameter.data.add_(hidden.detach().mean((0, 1)))
        return hidden + self.buffer + self.parameter + self.count / 10

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("where", ["buffer", "parameter", "extra state"])
def test_what_training_changes_in_a_peft_base_goes_on_through_two_stops(runs, tmp_path, where):
    def make():
        model = runs.gpt2(runs.lora())
        model.base_model.model.transformer.ln_f = Drifting(where)
        return model

    expected = runs.trained(runs.Trainer, tmp_path / "stock", make(), save_strategy="no")
    for step in 5, 9:
        with pytest.raises(runs.StoppedError):
            runs.trained(
                runs.Ours, tmp_path, make(), [runs.At(step, runs.interrupt)], resume=step > 5
            )
    resumed = runs.trained(runs.Ours, tmp_path, make(), resume=True)
    assert_same(runs.outcome(resumed), runs.outcome(expected))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_modules_own_counters_go_on(runs, tmp_path, adapted):
    def make():
        model = runs.gpt2(adapted and runs.lora())
        model.transformer.ln_f = torch.nn.Sequential(Annealing(), Caching(), Accumulating())
        return model

    expected = runs.trained(runs.Trainer, tmp_path / "stock", make(), save_strategy="no")
    resumed = stop_and_resume(runs, tmp_path, 7, make)
    assert_same(runs.outcome(resumed), runs.outcome(expected))
    [saved] = portackpt.load(tmp_path / "checkpoint-6/state.h5")["counters"]
    assert not {key.rpartition(".")[2] for key in saved} & {"batch", "listeners", "scaling"}


def test_the_buffers_of_a_quantized_base_are_left_out(runs, tmp_path):
    model = runs.gpt2(runs.lora())
    for name in "qweight", "scales":
        model.base_model.model.transformer.ln_f.register_buffer(name, torch.ones(2))
    runs.trained(runs.Ours, tmp_path, model, max_steps=2)
    assert all(
        "lora_" in key for key in portackpt.load(tmp_path / "checkpoint-2/state.h5")["model"]
    )


@dataclasses.dataclass
class Moment:
    value: torch.Tensor


def first_moment(parameter):
    """A class that the optimizer's own methods named would need no trust."""
    return Moment(torch.zeros_like(parameter))


class Boxing(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            moment = self.state[each].setdefault("moment", first_moment(each))
            each.sub_(moment.value.lerp_(each.grad, 0.1), alpha=self.param_groups[0]["lr"])


def test_an_optimizer_whose_state_needs_trust_gets_it_from_the_class(runs, tmp_path):
    def run(cls, folder, **options):
        model = runs.gpt2()
        given = {"model": model, "optimizers": (Boxing(model.parameters()), None)}
        return runs.outcome(runs.trained(cls, tmp_path / folder, given=given, **options))

    expected, middle = run(runs.Ours, "whole"), tmp_path / "whole/checkpoint-4"
    with pytest.raises(portackpt.UntrustedError, match=r"(?s)Moment.*`trusted = \[...\]` in its"):
        run(runs.Ours, "refused", resume=middle)
    trusting = type("Trusting", (runs.Ours,), {"trusted": [Moment]})
    assert_same(run(trusting, "resumed", resume=middle), expected)


def test_a_trained_parameter_outside_the_model_goes_on(runs, tmp_path):
    def run(folder, **options):
        model, scale = runs.gpt2(), torch.nn.Parameter(torch.ones(()))
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * scale)
        given = {
            "model": model,
            "optimizers": (torch.optim.AdamW([*model.parameters(), scale]), None),
        }
        clearing = runs.At(None, None)
        clearing.on_step_end = lambda *_, **__: setattr(scale, "grad", None)
        made = runs.trained(runs.Ours, tmp_path / folder, None, [clearing], given=given, **options)
        return runs.outcome(made) | {"scale": scale}

    expected = run("whole")
    assert expected["scale"] != 1
    assert_same(run("resumed", resume=tmp_path / "whole/checkpoint-4"), expected)


def test_a_subclass_keeps_its_own_saving(runs, stock, tmp_path):
    class Theirs(runs.transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (tmp_path / f"checkpoint-{self.state.global_step}/card.md").touch()

        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            torch.save([], os.path.join(output_dir, "critic.pt"))

    behind = type("Behind", (runs.TrainerMixin, Theirs), {})
    with pytest.raises(TypeError, match=r"class Behind\(Theirs, TrainerMixin, Trainer\)"):
        runs.trainer(behind, tmp_path)
    behind._save_optimizer_and_scheduler = runs.TrainerMixin._save_optimizer_and_scheduler
    runs.trained(behind, tmp_path, max_steps=2)
    assert sorted(os.listdir(tmp_path / "checkpoint-2")) == ["card.md", *OURS]
    shutil.rmtree(tmp_path / "checkpoint-2")
    ahead = type("Ahead", (Theirs, runs.TrainerMixin, runs.Trainer), {})
    assert_same(runs.outcome(runs.trained(ahead, tmp_path)), stock[1])
    assert sorted(os.listdir(tmp_path / "checkpoint-4")) == ["card.md", "critic.pt", *OURS]


@pytest.mark.parametrize("name", ["save_model", "_save_optimizer_and_scheduler", "_save_rng_state"])
def test_a_subclass_that_saves_a_part_by_itself_resumes(runs, stock, tmp_path, name):
    cls = type("Own", (runs.Ours,), {name: getattr(runs.Trainer, name)})
    with pytest.raises(runs.StoppedError):
        runs.trained(cls, tmp_path, None, [runs.At(5, runs.interrupt)])
    assert_same(runs.outcome(runs.trained(cls, tmp_path, resume=True)), stock[1])


def test_a_subclass_that_saves_only_the_model_still_gets_a_checkpoint(runs, tmp_path):
    class Sparing(runs.Trainer):
        def _save_checkpoint(self, model, trial):
            self.save_model(str(tmp_path / f"checkpoint-{self.state.global_step}"))

    runs.trained(type("Mixed", (runs.TrainerMixin, Sparing), {}), tmp_path, max_steps=2)
    assert list(portackpt.load(tmp_path / "checkpoint-2/state.h5")) == [
        "model",
        "model_description",
    ]


def test_a_checkpoint_outside_train_is_durable_on_return(runs, tmp_path):
    made = runs.trained(runs.Ours, tmp_path, max_steps=2, save_strategy="no")
    made._save_checkpoint(made.model, trial=None)
    assert sorted(os.listdir(tmp_path / "checkpoint-2")) == OURS
    assert json.loads((tmp_path / "checkpoint-2" / OURS[1]).read_text())["global_step"] == 2


def test_the_wrong_order_and_a_missing_hook_fail_at_construction(runs, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"class Wrong\(TrainerMixin, Trainer\)"):
        runs.trainer(type("Wrong", (runs.Trainer, runs.TrainerMixin), {}), tmp_path)
    monkeypatch.delattr(runs.Trainer, "_save_rng_state")
    with pytest.raises(portackpt.UnsupportedError, match="has no _save_rng_state"):
        runs.trainer(runs.Ours, tmp_path)


@pytest.mark.parametrize("engine", ["FSDP", "DeepSpeed"])
def test_it_stands_aside_at_the_start(runs, tmp_path, engine):
    """Neither runs on a CPU, so the Trainer believes in it only until `train` has begun."""
    flag = f"is_{engine.lower()}_enabled"

    class Pretending(runs.Trainer):
        def train(self, *arguments):
            setattr(self, flag, False)
            return super().train(*arguments)

        def _maybe_log_save_evaluate(self, *arguments, **options):
            setattr(self, flag, True)
            super()._maybe_log_save_evaluate(*arguments, **options)
            setattr(self, flag, False)

        def _save_checkpoint(self, model, trial):
            setattr(self, flag, False)
            super()._save_checkpoint(model, trial)

    made = runs.trainer(type("Mixed", (runs.TrainerMixin, Pretending), {}), tmp_path, max_steps=2)
    setattr(made, flag, True)
    with pytest.warns(PortackptWarning, match=f"TrainerMixin does not support {engine}"):
        made.train()
    assert {"model.safetensors", "optimizer.pt"} < set(os.listdir(tmp_path / "checkpoint-2"))


def test_our_checkpoint_is_refused_where_the_mixin_stands_aside(runs, ours, tmp_path):
    made = runs.trainer(runs.Ours, tmp_path)
    made.is_fsdp_enabled = True
    with pytest.raises(portackpt.UnsupportedError, match=r"under FSDP; call portackpt\.restore"):
        made._load_from_checkpoint(str(ours[0] / "checkpoint-4"))
