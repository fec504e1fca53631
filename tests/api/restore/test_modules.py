import collections
import copy

import pytest
import torch
from support.training import Net, batch, trained, weights
from support.trees import assert_same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import portackpt
from portackpt import Difference, MismatchError


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.register_buffer("positions", torch.arange(3.0), persistent=False)
        if tie:
            self.head.weight = self.embedding.weight


def test_a_tied_embedding_is_stored_once_and_loads_tied(file):
    portackpt.save(Tied(), file)
    with portackpt.open(file) as checkpoint:
        assert checkpoint.paths() == ["embedding/weight", "head/weight"]
        assert checkpoint.info("").nbytes == 5 * 4 * 4
    loaded = portackpt.load(file, trusted=[Tied])
    assert loaded.head.weight is loaded.embedding.weight


def test_a_tied_model_on_the_meta_device_is_filled_and_stays_tied(file):
    saved = Tied()
    optimizer = torch.optim.Adam(saved.parameters())
    saved.head(saved.embedding.weight).sum().backward()
    optimizer.step()
    portackpt.save((saved, optimizer), file)
    with torch.device("meta"):
        model = Tied()
    own, weight = torch.optim.Adam(model.parameters()), model.head.weight
    portackpt.restore((model, own), file, device="cpu")
    assert model.head.weight is model.embedding.weight is weight
    assert_same(weight, saved.head.weight)
    assert_same(own.state[weight], optimizer.state[saved.head.weight])
    assert_same(model.positions, saved.positions)


@pytest.mark.parametrize("strict", [True, False])
def test_tied_parameters_must_agree_in_the_file(file, strict):
    untied = Tied(tie=False)
    portackpt.save(untied, file)
    with pytest.raises(
        MismatchError, match="embedding/weight and head/weight are tied in the target"
    ):
        portackpt.restore(Tied(), file, strict=strict)
    untied.head.weight.data.copy_(untied.embedding.weight)
    portackpt.save(untied, file)
    model = Tied()
    portackpt.restore(model, file, strict=strict)
    assert_same(weights(model), weights(untied))


def test_one_path_of_a_tie_is_enough(file):
    values = torch.randn(5, 4)
    portackpt.save({"head.weight": values}, file)
    model = Tied()
    portackpt.restore(model, file)
    assert torch.equal(model.embedding.weight, values)


def test_settings_are_reported_and_left_alone(file):
    saved = Net(dropout=0.5).eval()
    saved.updates, saved.act = 7, nn.GELU()
    saved.register_buffer("cache", torch.ones(1), persistent=False)
    portackpt.save(saved, file)
    model = Net(dropout=0.1).double()
    model.updates, model.act = 0, nn.ReLU()
    model.a.requires_grad_(False)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    differences = portackpt.restore(model, file, attributes=False).differences
    assert {d for d in differences if not d.path.endswith("dtype")} == {
        Difference("training", False, True),
        Difference("updates", 7, 0),
        Difference("drop/p", 0.5, 0.1),
        Difference("act", "a GELU", "a ReLU"),
        Difference("a/weight/requires_grad", True, False),
        Difference("a/bias/requires_grad", True, False),
    }
    assert Difference("b/bias/dtype", "float32", "float64") in differences
    assert (model.updates, model.drop.p, model.training, model.cache.item()) == (0, 0.1, True, 0)
    assert not model.a.weight.requires_grad


class Wired(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.wiring = torch.randperm(4)
        self.more = {"pairs": [(torch.randn(4), "label")]}

    def forward(self, x):
        return x[:, self.wiring] * self.weight + self.more["pairs"][0][0]


def test_random_wiring_in_plain_attributes_gives_the_same_outputs(file):
    saved, model = Wired(), Wired()
    portackpt.save(saved, file)
    wiring, before = model.wiring, model.wiring.clone()
    portackpt.restore(model, file)
    assert torch.equal(wiring, before)
    assert torch.equal(model(batch(0)), saved(batch(0)))


def test_an_attribute_on_one_side_or_of_another_shape_is_named_and_left_alone(file):
    saved, model = Wired(), Wired()
    saved.gone, model.new, model.wiring = torch.ones(1), torch.ones(2), torch.arange(3)
    portackpt.save(saved, file)
    with pytest.raises(MismatchError, match=r"(?s)wiring is int64.*gone is float32"):
        portackpt.restore(model, file)
    report = portackpt.restore(model, file, strict=False)
    assert set(report.differences) == {
        Difference("gone", "float32[1]", "nothing"),
        Difference("new", "nothing", "float32[2]"),
        Difference("wiring", "int64[4]", "int64[3]"),
    }
    assert model.wiring.tolist() == [0, 1, 2]
    assert not hasattr(model, "gone")


def test_a_hidden_tuple_with_history_is_restored_detached(file):
    def run(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.LSTM(4, 4))
        _, model.hidden = model[0](batch(seed))
        return model

    saved, model = run(0), run(1)
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert_same(model.hidden, tuple(h.detach() for h in saved.hidden))


def test_an_attribute_that_is_a_slice_of_other_data_does_not_overwrite_it(file):
    saved, model, dataset = Net(), Net(), torch.zeros(10, 4)
    saved.last, model.last = torch.ones(2, 4), dataset[:2]
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert model.last.all()
    assert not dataset.any()


def test_an_attribute_that_is_a_view_of_a_parameter_stays_one(file):
    saved, model = Net(), Net(seed=9)
    saved.turned, model.turned = saved.a.weight.t(), model.a.weight.t()
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    model.turned.sum().backward()
    assert torch.equal(model.turned, saved.turned)
    assert model.a.weight.grad is not None


WRAPPERS = {
    "data_parallel": nn.DataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "checkpoint": checkpoint_wrapper,
}


def normed(seed, wrap=lambda module: module):
    model = nn.Sequential(wrap(nn.Sequential(Net(seed=seed), nn.BatchNorm1d(4))), nn.Linear(4, 1))
    model(batch(seed))
    return model


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("flat", [False, True])
def test_wrappers_never_matter_on_either_side_at_any_depth(file, wrapper, flat):
    wrap = WRAPPERS[wrapper]
    for saved, target in [
        (wrap(normed(0)), normed(1)),
        (normed(0, wrap), normed(1)),
        (normed(0), wrap(normed(1, wrap))),
        (nn.DataParallel(wrap(normed(0, wrap))), normed(1, wrap)),
    ]:
        portackpt.save(saved.state_dict() if flat else saved, file)
        portackpt.restore(target, file)
        assert_same(*(list(model.state_dict().values()) for model in (target, saved)))


def test_distributed_data_parallel_is_unwrapped(file, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        saved, model = Net(), Net(seed=9)
        portackpt.save(nn.parallel.DistributedDataParallel(saved), file)
        report = portackpt.restore(nn.parallel.DistributedDataParallel(model), file)
    finally:
        torch.distributed.destroy_process_group()
    assert report.restored == ["a/weight", "a/bias", "b/weight", "b/bias"]
    assert_same(weights(model), weights(saved))


@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel])
def test_a_real_child_called_module_is_left_alone(file, wrap):
    def holder(seed):
        return nn.ModuleDict({"module": Net(seed=seed)})

    for make in (holder, lambda seed: torch.optim.swa_utils.AveragedModel(Net(seed=seed))):
        saved, model = make(0), make(9)
        portackpt.save(wrap(saved).state_dict(), file)
        portackpt.restore(model, file)
        assert_same(weights(model), weights(saved))


def test_a_module_restores_into_a_state_dict(file):
    saved, model = Net(), Net(seed=9)
    portackpt.save(saved, file)
    portackpt.restore(model.state_dict(), file)
    assert_same(weights(model), weights(saved))


def test_torchs_upgrade_hooks_run_on_old_state(file):
    """Expected values come from load_state_dict on the same state."""

    def make():
        spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        normalised = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        return nn.Sequential(nn.BatchNorm1d(4), normalised, spectral)

    old = dict(make().state_dict())
    del old["0.num_batches_tracked"]
    old["1.weight_g"] = old.pop("1.parametrizations.weight.original0")
    old["1.weight_v"] = old.pop("1.parametrizations.weight.original1")
    old["2.weight"] = old["2.weight_orig"] / 2
    del old["2.weight_v"]
    portackpt.save(old, file)
    model, expected = make(), make()
    report = portackpt.restore(model, file)
    expected.load_state_dict(old)
    assert_same(weights(model), weights(expected))
    assert report.renamed["1.weight_g"] == "1/parametrizations/weight/original0"


def test_a_current_version_gets_no_upgrade(file):
    state = nn.BatchNorm1d(4).state_dict()
    del state["num_batches_tracked"]
    portackpt.save(state, file)
    with pytest.raises(MismatchError, match="num_batches_tracked is missing"):
        portackpt.restore(nn.BatchNorm1d(4), file)


class Versioned(nn.Module):
    _version = 2

    def __init__(self, size=3):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(size))
        self.shift = nn.Parameter(torch.randn(size))
        self.note = None

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[prefix + "scale"] = state.pop(prefix + "log_scale").exp()
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.total = float(self.shift.detach().sum()) if not self.shift.is_meta else None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


class OldVersioned(nn.Module):
    get_extra_state = Versioned.get_extra_state

    def __init__(self, size=3):
        super().__init__()
        self.log_scale = nn.Parameter(torch.randn(size))
        self.shift = nn.Parameter(torch.randn(size))
        self.note = ("kept", torch.ones(2))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("size", [3, 4_500_000])
def test_a_modules_own_upgrade_gets_its_version_and_real_values(file, flat, size):
    saved = nn.Sequential(collections.OrderedDict(old=OldVersioned(size)))
    portackpt.save(saved.state_dict() if flat else saved, file)
    model = nn.Sequential(collections.OrderedDict(new=Versioned(size)))
    portackpt.restore(model, file, rename={"old": "new"})
    assert torch.equal(model.new.scale, saved.old.log_scale.exp())
    assert torch.equal(model.new.shift, saved.old.shift)
    assert model.new.total == float(saved.old.shift.detach().sum())
    assert_same(model.new.note, saved.old.note)


@pytest.mark.parametrize("width", [4, 2100])
def test_a_hook_that_swaps_and_changes_values_acts_as_in_load_state_dict(file, width):
    def make():
        model = nn.ModuleDict({name: nn.Linear(width, width) for name in "abc"})
        model.register_load_state_dict_pre_hook(hook)
        return model

    def hook(module, state, prefix, *rest):
        state["a.weight"], state["b.weight"] = state["b.weight"], state["a.weight"]
        state["c.weight"] = state["c.weight"].t()
        state["c.bias"].mul_(2)

    saved, model, expected = make(), make(), make()
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    expected.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert_same(weights(model), weights(expected))


def test_hooks_run_once_and_in_order_when_the_keys_fit(file):
    saved, model, calls = Net(), Net(seed=9), []
    portackpt.save(saved, file)

    def note(name):
        return lambda module, *_: calls.append((name, torch.equal(module.weight, saved.a.weight)))

    model.a.register_load_state_dict_pre_hook(note("pre"))
    model.a.register_load_state_dict_post_hook(note("post"))
    portackpt.restore(model, file)
    assert calls == [("pre", False), ("post", True)]


def test_a_post_hook_can_forgive_missing_keys(file):
    portackpt.save(Net("a"), file)
    model = Net()
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    assert portackpt.restore(model, file).missing == []


def test_a_wrong_shape_behind_a_renaming_hook_is_found_first(file):
    portackpt.save(nn.utils.weight_norm(nn.Linear(4, 4)).state_dict(), file)
    model = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
    before = weights(model)
    with pytest.raises(
        MismatchError, match=r"original1 is float32\[4, 4\] in the file but float32\[4, 3\]"
    ):
        portackpt.restore(model, file)
    assert_same(weights(model), before)


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    ],
    ids=["jit", "fx", "quantized"],
)
def test_modules_that_cannot_be_rebuilt_are_restored(file, convert):
    saved, model = (convert(nn.Sequential(nn.Linear(4, 4), nn.ReLU())) for _ in range(2))
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert torch.equal(model(batch(0)), saved(batch(0)))


def test_a_lazy_layer_that_has_not_run_restores_only_into_another(file):
    portackpt.save(nn.Sequential(nn.LazyLinear(2), trained()["model"]), file)
    model = nn.Sequential(nn.LazyLinear(2), Net())
    portackpt.restore(model, file)
    assert model[0].has_uninitialized_params()
    with pytest.raises(MismatchError, match="0/weight is uninitialised in the file"):
        portackpt.restore(nn.Sequential(nn.Linear(2, 2), Net()), file)


def test_an_rnn_on_the_meta_device_is_filled(file):
    saved, model = nn.LSTM(4, 4), nn.LSTM(4, 4, device="meta")
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert torch.equal(model(batch(0))[0], saved(batch(0))[0])


def test_a_modules_version_follows_a_function_that_renames_it_to_another_depth(file):
    portackpt.save({"old": nn.BatchNorm1d(2)}, file)
    model, versions = nn.BatchNorm1d(2), []
    model.register_load_state_dict_pre_hook(lambda *given: versions.append(given[3]))
    portackpt.restore({"new": [model]}, file, rename=lambda path: path.replace("old", "new/0"))
    assert versions == [model.state_dict()._metadata[""]]
