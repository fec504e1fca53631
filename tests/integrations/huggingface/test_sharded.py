"""Models that `from_pretrained` has sharded, under a real Trainer on several ranks."""

import os
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from support.counting import Accumulating
from support.ranks import on_ranks
from support.trees import assert_same
from support.whole import never_gathering, whole_state

import portackpt

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
if "fsdp_size" not in dir(getattr(transformers, "DistributedConfig", None)):
    pytest.skip("this Transformers cannot shard a model as it loads it", allow_module_level=True)

from support import trainers  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

LAYOUTS = {
    "fsdp": {"fsdp_size": 2},
    "replicas": {"dp_replicate_size": 2},
    "experts": {"fsdp_size": 2, "ep_size": 2},
    "peft": {"fsdp_size": 2},
}
SHORT = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2}
BEST = {"load_best_model_at_end": True, "save_total_limit": 1}


def join():
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)


def trainer(cls, root, run, name="fsdp", layout=None, callbacks=(), **options):
    transformers.set_seed(0)
    layout = LAYOUTS[name] if layout is None else layout
    sharding = {"distributed_config": transformers.DistributedConfig(**layout)} if layout else {}
    folder = root / ("mixtral" if name == "experts" else "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **sharding)
    model.model.norm = torch.nn.Sequential(model.model.norm, Accumulating())
    if name == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1))
        callbacks = [*callbacks, trainers.At(1, lambda: change_on_last_rank(model))]
    return trainers.trainer(cls, root / run, model, callbacks, **SHORT | options)


def change_on_last_rank(model):
    """A frozen parameter, which the checkpoint then needs."""
    if dist.get_rank() == 1:
        model.get_base_model().model.layers[0].mlp.up_proj.weight.to_local().mul_(2)


def trained(*arguments, resume=None, **options):
    made = trainer(*arguments, **options)
    torch.manual_seed(dist.get_rank())
    made.train(resume_from_checkpoint=resume)
    return outcome(made)


def outcome(made):
    running = [each.running for each in made.model.modules() if isinstance(each, Accumulating)]
    return whole_state(made.model, made.optimizer) | {"running": running}


class Ours(trainers.Ours):
    def _save_checkpoint(self, *arguments):
        with never_gathering():
            super()._save_checkpoint(*arguments)

    def _load_optimizer_and_scheduler(self, checkpoint):
        with never_gathering():
            super()._load_optimizer_and_scheduler(checkpoint)


def first_attempts(root):
    join()
    expected = {}
    for name in LAYOUTS:
        expected[name] = trained(trainers.Trainer, root, "stock", name, save_strategy="no")
        assert_same(trained(Ours, root, name, name), expected[name])
    return expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(root / "llama")
    config = transformers.MixtralConfig(**sizes, num_local_experts=4)
    transformers.MixtralForCausalLM(config).save_pretrained(root / "mixtral")
    return root, on_ranks(2, first_attempts, root)


def copied(root, name, run):
    if dist.get_rank() == 0:
        shutil.copytree(root / name, root / run)
    dist.barrier()
    return root / run


def resume_each(root, expected):
    for name in LAYOUTS:
        folder = root / name / "checkpoint-2"
        assert (folder / "state.h5/index.h5").exists()
        assert_same(trained(Ours, root, f"{name}-2", name, resume=folder), expected[name])


def pass_over_damage(root, expected):
    run = copied(root, "fsdp", "damaged")
    if dist.get_rank() == 0:
        next(run.glob("checkpoint-6/state.h5/shard-00001*")).unlink()
        shard = next(run.glob("checkpoint-4/state.h5/shard-00001*"))
        with portackpt.open(run / "checkpoint-4/state.h5") as checkpoint:
            values = checkpoint.numpy("model/model.layers.0.mlp.up_proj.weight")[-1].tobytes()
        assert values in shard.read_bytes()
        shard.write_bytes(shard.read_bytes().replace(values, values[::-1]))
    dist.barrier()
    with pytest.warns(portackpt.PortackptWarning) as caught:
        ended = trained(Ours, root, run, resume=True, save_total_limit=2)
    assert sum("is skipped" in str(each.message) for each in caught) == 2
    assert_same(ended, expected["fsdp"])
    assert sorted(os.listdir(run)) == ["checkpoint-4", "checkpoint-6"]
    portackpt.verify(run / "checkpoint-4/state.h5")


def load_the_best(root):
    class Waiting(trainers.Trainer):
        def _save_checkpoint(self, *arguments):
            super()._save_checkpoint(*arguments)
            dist.barrier()

        def evaluate(self, **options):
            return super().evaluate(**options) | {"eval_loss": abs(self.state.global_step - 4)}

    cls = type("Blocking", (trainers.TrainerMixin, Waiting), {"background_saves": False})
    made, seen = trainer(cls, root, "best", **BEST), {}
    made.add_callback(trainers.At(4, lambda: seen.update(whole_state(made.model))))
    made.train()
    dist.barrier()
    assert_same(whole_state(made.model), seen)
    assert os.listdir(root / "best") == ["checkpoint-4"]


def stay_whole(root):
    """On a CPU, Accelerate takes `fsdp` and then runs DDP."""
    trained(trainers.Ours, root, "whole", layout={}, fsdp=True, max_steps=2)
    dist.barrier()
    assert (root / "whole/checkpoint-2/state.h5").is_file()


def second_attempts(root, expected):
    join()
    expected = expected[dist.get_rank()]
    resume_each(root, expected)
    pass_over_damage(root, expected)
    load_the_best(root)
    stay_whole(root)
    with pytest.raises(portackpt.UnsupportedError, match=r"save_on_each_node.*save_only_model"):
        trainer(Ours, root, "nodes", save_on_each_node=True)


def test_each_layout_resumes_with_the_stock_trainers_bits_past_damage_and_loads_its_best(saved):
    on_ranks(2, second_attempts, *saved)


def go_on(root, expected, layout):
    """The last step's checkpoint has the state with which the stock Trainer ended."""
    if layout:
        join()
    made = trainer(trainers.Ours, root, f"on-{len(layout)}", layout=layout, max_steps=8)
    seen = {}

    class Looking(trainers.TrainerCallback):
        def on_train_begin(self, *arguments, **others):
            seen.update(outcome(made))

    made.add_callback(Looking())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*RNG states for 2 processes")
        made.train(resume_from_checkpoint=root / "fsdp/checkpoint-6")
    assert_same(seen, expected["fsdp"])
    portackpt.verify(root / f"on-{len(layout)}/checkpoint-8/state.h5")


def test_three_ranks_go_on_from_two(saved):
    root, expected = saved
    on_ranks(3, go_on, root, expected[0], {"fsdp_size": 3})


def test_one_process_goes_on_from_two_ranks_and_saves_over_their_unfinished_step(saved):
    root, expected = saved
    (root / "on-0/checkpoint-8/state.h5").mkdir(parents=True)
    go_on(root, expected[0], {})
