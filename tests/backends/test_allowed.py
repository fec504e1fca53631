"""Everything in torch.nn and torch.optim is rebuilt with no `trusted`, or the docs say why not."""

import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
from support.processes import in_fresh_process
from support.trees import assert_same
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import portackpt
from portackpt._engine.trust import DEFAULT

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::UserWarning:torch|.*test_allowed"
)

DOCS = Path(__file__).parents[2] / "docs/reference/rebuilding.md"


def classes_in(module, base):
    found = {n: c for n, c in vars(module).items() if inspect.isclass(c) and issubclass(c, base)}
    return {name: cls for name, cls in found.items() if not name.startswith("_")}


LAYERS = classes_in(nn, nn.Module)
OPTIMIZERS = classes_in(optim, optim.Optimizer)
SCHEDULERS = classes_in(lr_scheduler, lr_scheduler.LRScheduler) | {"SWALR": swa_utils.SWALR}
del OPTIMIZERS["Optimizer"], SCHEDULERS["LRScheduler"]  # neither can take a step

# A layer's required arguments, by their names. A class that needs another fails the test.
ARGUMENTS = {
    **dict.fromkeys(("in_features", "in1_features", "in2_features", "in_channels"), 4),
    **dict.fromkeys(("num_features", "num_channels", "input_size", "normalized_shape"), 4),
    **dict.fromkeys(("embed_dim", "d_model", "num_embeddings", "n_classes", "num_classes"), 4),
    **dict.fromkeys(("out_features", "out_channels", "embedding_dim", "hidden_size"), 3),
    **dict.fromkeys(("kernel_size", "output_size", "groups", "num_groups", "size"), 2),
    **dict.fromkeys(("num_heads", "nhead", "num_layers", "norm_type", "num_chunks"), 2),
    **dict.fromkeys(("upscale_factor", "downscale_factor"), 2),
    "padding": 1,
    "value": 0.5,
    "threshold": 0.5,
    "cutoffs": [2],
    "bias": True,
    "mode": "GRU",
    "dim": 1,
    "unflattened_size": (2, 2),
}
HAS_NO_FORWARD = r"Module|Container|(Module|Parameter)(Dict|List)|RNN(Cell)?Base"


def options_for(name):
    small = {"d_model": 4, "nhead": 2, "dim_feedforward": 4}
    for pattern, make in {
        "RNN|LSTM|GRU": lambda: {"input_size": 4, "hidden_size": 3, "num_layers": 2},
        "FractionalMaxPool.d": lambda: {"output_size": 2},
        "Upsampl.*": lambda: {"scale_factor": 2},
        "AdaptiveLogSoftmaxWithLoss": lambda: {"div_value": 2},
        "Transformer": lambda: {**small, "num_encoder_layers": 1, "num_decoder_layers": 1},
        "Transformer..coderLayer": lambda: {**small, "activation": "gelu"},
        "TransformerEncoder": lambda: {"encoder_layer": nn.TransformerEncoderLayer(**small)},
        "TransformerDecoder": lambda: {"decoder_layer": nn.TransformerDecoderLayer(**small)},
        "DataParallel": lambda: {"module": nn.Linear(4, 4)},
        "ModuleDict": lambda: {"modules": {"b": nn.Linear(1, 1), "a": nn.ReLU()}},
        "ModuleList": lambda: {"modules": [nn.Linear(1, 1) for _ in range(11)]},
        "ParameterDict": lambda: {"parameters": [("b", torch.rand(1)), ("a", torch.rand(1))]},
        "ParameterList": lambda: {"values": [torch.rand(1) for _ in range(11)]},
    }.items():
        if re.fullmatch(pattern, name):
            return make()
    return {}


def required(function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def make_layer(name):
    options = options_for(name)
    rest = {
        each: ARGUMENTS[each] for each in required(LAYERS[name].__init__) if each not in options
    }
    return LAYERS[name](**options, **rest)


def inputs_for(name):
    values, labels = torch.rand(4, 4), torch.tensor([0, 3, 1, 2])
    rank = int(match[1]) if (match := re.search(r"(\d)d$", name)) else 0
    image = torch.rand(2, 4, *[4] * (rank or 2))
    for pattern, inputs in {
        "Embedding(Bag)?": [labels.view(2, 2)],
        "(Linear)?CrossEntropyLoss|NLLLoss(2d)?|MultiMarginLoss|AdaptiveLog.*": [values, labels],
        "MultiLabelMarginLoss": [values, labels.repeat(4, 1)],
        "CosineEmbeddingLoss": [values, values.t(), torch.ones(4)],
        "CTCLoss": [values, labels[1:3], (4,), (2,)],
        "MaxUnpool.d": [
            image,
            torch.arange(4**rank or 1).view([4] * rank).expand(2, 4, *[4] * rank),
        ],
        "Fold": [torch.rand(2, 4, 1)],
        r".*\dd|Pixel.*|Unfold|ChannelShuffle|Upsample|LocalResponseNorm": [image],
    }.items():
        if re.fullmatch(pattern, name):
            return inputs
    return [torch.rand(4, 4) for _ in required(LAYERS[name].forward) or ["input"]]


def outputs_of(name, layer):
    if re.fullmatch(HAS_NO_FORWARD, name):
        return None
    torch.manual_seed(1)
    with torch.no_grad():
        return [layer.train(mode)(*inputs_for(name)) for mode in (True, False)]


def run_every_layer(file):
    warnings.simplefilter("ignore", FutureWarning)
    layers = portackpt.load(file, "cpu")
    return {name: (outputs_of(name, each), each.state_dict()) for name, each in layers.items()}


@pytest.mark.parametrize("has_run", [False, True], ids=["new", "used"])
def test_every_layer_gives_the_same_outputs_in_a_fresh_process(file, has_run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # DataParallel would go there
    layers = {name: make_layer(name) for name in LAYERS}
    for name, layer in layers.items() if has_run else ():
        outputs_of(name, layer)
    portackpt.save(layers, file)
    layers["DataParallel"] = layers["DataParallel"].module  # wrappers are left out
    assert_same(portackpt.load(file), layers)
    for name, theirs in in_fresh_process(run_every_layer, file).items():
        ours = outputs_of(name, layers[name]), layers[name].state_dict()
        assert_same({name: theirs}, {name: ours})


def make_run(optimizer, scheduler=None):
    model = nn.Embedding(4, 4, sparse=optimizer == "SparseAdam")
    options = {"momentum": 0.9, "lr": 0.1} if optimizer in ("SGD", "RMSprop") else {}
    run = {"model": model, "optimizer": OPTIMIZERS[optimizer](model.parameters(), **options)}
    if scheduler:
        run["scheduler"] = scheduler(run["optimizer"])
    return run


def train(run, steps):
    def loss():
        run["optimizer"].zero_grad()
        value = run["model"](torch.tensor([0, 2, 3])).sin().sum()
        value.backward()
        return value

    for _ in range(steps):
        run["optimizer"].step(loss)
        if isinstance(run.get("scheduler"), lr_scheduler.ReduceLROnPlateau):
            run["scheduler"].step(1.0)
        elif "scheduler" in run:
            run["scheduler"].step()
    return run["model"].weight.detach(), run["optimizer"].state_dict()


def continue_every_run(file):
    runs = portackpt.load(file)
    warnings.simplefilter("error")  # a scheduler warns if it loses track of its optimizer's steps
    warnings.filterwarnings("ignore", "The epoch parameter")  # torch 2.6 passes it itself
    return {name: train(run, 4) for name, run in runs.items()}


def assert_all_continue(runs, file, steps):
    for run in runs.values():
        train(run, steps)
    portackpt.save(runs, file)
    for name, theirs in in_fresh_process(continue_every_run, file).items():
        assert_same({name: theirs}, {name: train(runs[name], 4)})


@pytest.mark.parametrize("steps", [0, 3])
def test_every_optimizer_continues_bit_for_bit_in_a_fresh_process(file, steps):
    assert_all_continue({name: make_run(name) for name in OPTIMIZERS}, file, steps)


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


def make_scheduler(name, optimizer):
    if name == "ChainedScheduler":
        return lr_scheduler.ChainedScheduler(two_schedulers(optimizer))
    if name == "SequentialLR":
        return lr_scheduler.SequentialLR(optimizer, two_schedulers(optimizer), [5])
    known = {
        "step_size": 2,
        "milestones": [1, 5],
        "gamma": 0.9,
        "T_max": 9,
        "T_0": 2,
        "base_lr": 0.01,
        "max_lr": 0.2,
        "swa_lr": 0.05,
        "lr_lambda": lambda step: 0.9,
    }
    options = {"OneCycleLR": {"total_steps": 20}, "ReduceLROnPlateau": {"patience": 3}}
    arguments = {each: known[each] for each in required(SCHEDULERS[name].__init__)[1:]}
    return SCHEDULERS[name](optimizer, **arguments, **options.get(name, {}))


def scheduled_run(name):
    return make_run("SGD", lambda optimizer: make_scheduler(name, optimizer))


def documented_as_restore_only():
    section = DOCS.read_text().partition("## What cannot be rebuilt")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("|")]
    named = {name for what, why in rows if why.strip() for name in re.findall(r"`(\w+)`", what)}
    return named & {*LAYERS, *OPTIMIZERS, *SCHEDULERS}


@pytest.mark.parametrize("steps", [0, 3])
def test_every_scheduler_continues_in_a_fresh_process_unless_the_docs_list_it(file, steps):
    names = [name for name in SCHEDULERS if name not in documented_as_restore_only()]
    assert_all_continue({name: scheduled_run(name) for name in names}, file, steps)


def test_what_the_docs_list_as_restore_only_is_refused_but_keeps_its_state(file):
    assert documented_as_restore_only() == {"LambdaLR", "MultiplicativeLR"}
    for name in documented_as_restore_only():
        run = scheduled_run(name)
        train(run, 2)
        portackpt.save(run, file)
        with pytest.raises(
            portackpt.UnsupportedError, match=r"lr_lambdas/0: it is a lambda.*`rest"
        ):
            portackpt.load(file)
        assert_same(portackpt.load(file, rebuild=False)["scheduler"], run["scheduler"].state_dict())


def halve(step):
    return 0.5**step


def test_a_schedule_that_is_a_named_function_is_rebuilt_once_it_is_trusted(file):
    run = make_run("Adam", lambda optimizer: lr_scheduler.LambdaLR(optimizer, halve))
    train(run, 2)
    portackpt.save(run, file)
    assert_same(train(portackpt.load(file, trusted=halve), 3), train(run, 3))


def test_an_optimizer_is_bound_to_the_rebuilt_parameters_whichever_comes_first(file):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = optim.Adam(model[1].parameters())
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.5})
    optimizer.register_step_post_hook(halve)
    tree = {"scheduler": lr_scheduler.StepLR(optimizer, 1), "optimizer": optimizer, "model": model}
    portackpt.save(tree, file)
    loaded = portackpt.load(file, trusted=halve)
    assert_same(loaded, tree)
    assert loaded["optimizer"].param_groups[1]["params"][0] is loaded["model"][0].weight


def test_a_scaler_continues_with_its_scale_and_its_count(file):
    def steps(run, count):
        for _ in range(count):
            run["scaler"].scale(run["model"].weight.sum()).backward()
            run["scaler"].step(run["optimizer"])
            run["scaler"].update()
        return run["scaler"].state_dict(), run["model"].weight.detach()

    run = {**make_run("SGD"), "scaler": torch.amp.GradScaler("cpu", growth_interval=2)}
    steps(run, 3)
    run["optimizer"].zero_grad()
    portackpt.save(run, file)
    assert_same(steps(portackpt.load(file), 2), steps(run, 2))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the list has names that are newer")
def test_every_name_on_the_default_list_exists_in_the_pinned_torch():
    assert [name for name in DEFAULT.homes if DEFAULT.find(name) is None] == []
