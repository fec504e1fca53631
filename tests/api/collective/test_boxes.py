"""A rank reads its own box of any file, and never holds a whole sharded tensor."""

import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import thresholds
from support.parallel import Run, sharded
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import portackpt
from portackpt._file.file import File
from portackpt.distributed import StorageReader, StorageWriter

pytestmark = pytest.mark.slow
if torch.__version__ < "2.7":
    pytest.skip("this torch has no FSDP2 on a CPU", allow_module_level=True)

SHAPE = 7, 50, 30


def restore_boxes(files, whole):
    asked, read = [], File._read

    def noting(file, requests, options):
        asked.extend(size for _, _, size, address in requests if address)
        return read(file, requests, options)

    File._read = noting
    for file in files:
        for dim in range(3):
            for dtype in (torch.float32, torch.bfloat16, torch.float64):
                target = {"w": sharded(torch.zeros(SHAPE, dtype=dtype), dim)}
                asked.clear()
                portackpt.restore(target, file)
                assert torch.equal(target["w"].full_tensor(), whole.to(dtype)), (file, dim, dtype)
                passes = 2 if dtype == torch.bfloat16 else 1  # one looks for an overflow
                assert sum(asked) == passes * 4 * target["w"].to_local().numel()


def test_each_format_restores_into_any_box(tmp_path):
    whole = torch.randn(SHAPE)
    portackpt.save({"w": whole}, tmp_path / "a.h5")
    portackpt.save({"w": whole}, tmp_path / "b.h5", base=tmp_path / "a.h5")
    safetensors.torch.save_file({"w": whole}, tmp_path / "c.safetensors")
    torch.save({"w": whole.permute(2, 0, 1).contiguous().permute(1, 2, 0)}, tmp_path / "d.pt")
    portackpt.convert(tmp_path / "a.h5", tmp_path / "e.npz")
    files = [path for path in sorted(tmp_path.iterdir()) if path.name[0] != "."]
    assert len(files) == 5
    on_ranks(3, restore_boxes, files, whole)


class Largest(TorchDispatchMode):
    """The most elements of any plain tensor that torch makes."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **(kwargs or {}))
        if type(made) is torch.Tensor and not made.is_meta:
            self.size = max(self.size, made.numel())
        return made


def restore_a_hub_folder(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    with Largest() as largest:
        portackpt.restore(model, folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.full_tensor(), expected[name]), name
    model(torch.ones(1, 4, dtype=torch.int64)).logits.sum().backward()
    optimizer.step()
    with largest:
        portackpt.save([model, optimizer], folder / "run")
        portackpt.restore([model, torch.optim.AdamW(model.parameters())], folder / "run")
    assert largest.size == model.lm_head.weight.numel() // 2


def test_a_hub_folder_restores_into_a_sharded_model_on_meta(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=2000, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    on_ranks(2, restore_a_hub_folder, tmp_path)


class Hooked(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = type(state[f"{prefix}weight"]).__name__
        super()._load_from_state_dict(state, prefix, *rest)


class Average:
    def __init__(self, model):
        self.shadow = {name: p.detach().clone() for name, p in model.named_parameters()}

    def state_dict(self):
        return dict(self.shadow)

    def load_state_dict(self, state):
        self.shadow = dict(state)


def with_other_holders(path, is_zero):
    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(Hooked(5, 7), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adafactor(model.parameters())
        model.best = model.weight.detach().clone()
        state = {"model": model, "optimizer": optimizer, "average": Average(model), "later": {}}
        return state | {"copies": copy.deepcopy(model.state_dict())}

    def gathered(state):
        model = state["model"]
        held = [model.best, state["average"].shadow, state["later"], dict(state["copies"])]
        held += [model.weight.detach(), dict(state["optimizer"].state[model.weight])]
        assert isinstance(held[2]["weight"], DTensor)
        return torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, held)

    saved, target = build(0), build(1)
    weight = saved["model"].weight.detach()
    saved["later"]["weight"] = weight * 2
    state = {"step": torch.tensor(1.0), "row_var": weight[:, :1] * 3}
    state["col_var"] = sharded(torch.ones(1, 5), None)
    saved["optimizer"].state[saved["model"].weight] = state
    portackpt.save(saved, path)
    target["model"](torch.ones(5))  # which leaves it unsharded
    with thresholds.at_zero() if is_zero else torch.no_grad():
        portackpt.restore(target, path)
    assert_same(gathered(target), gathered(saved))
    assert target["model"].seen == "DTensor"
    own = target["optimizer"].state[target["model"].weight]
    assert [own[k].placements for k in ("row_var", "col_var")] == [
        state[k].placements for k in ("row_var", "col_var")
    ]

    portackpt.save({"w": weight, "later": {"other": sharded(torch.ones(9))}}, path)
    with pytest.raises(portackpt.MismatchError, match="later holds a sharded tensor that the targ"):
        portackpt.restore({"w": weight, "later": {}}, path)
    portackpt.restore(target := {"w": weight, "later": {"other": sharded(torch.zeros(9))}}, path)
    assert target["later"]["other"].full_tensor().sum() == 9


@pytest.mark.parametrize("is_zero", [False, True])
def test_load_code_attributes_and_other_state_get_sharded_tensors(tmp_path, is_zero):
    on_ranks(2, with_other_holders, tmp_path / "run", is_zero)


def overflow_on_one_rank(path):
    values = torch.ones(4, 4)
    values[-1] = 1e6
    portackpt.save({"w": sharded(values)}, path)
    target = {"w": sharded(torch.zeros(4, 4, dtype=torch.float16))}
    with pytest.raises(
        portackpt.MismatchError, match="on rank 1, w is float32 in the file and hol"
    ):
        portackpt.restore(target, path)
    assert not target["w"].to_local().any()


def test_a_value_that_overflows_on_one_rank_stops_all(tmp_path):
    on_ranks(2, overflow_on_one_rank, tmp_path / "run")


def from_dcp(path):
    run = Run("fsdp").train(2)
    weights, moments = get_state_dict(run.model, run.optimizer)
    dcp.save({"model": weights, "optimizer": moments}, storage_writer=StorageWriter(path))
    expected = run.values()
    for layout in ("fsdp", "tp", "zero", "pipeline"):
        run = Run(layout, seed=9)
        portackpt.restore({"model": run.model, "optimizer": run.optimizer}, path, collective=True)
        assert run.values() == expected, layout
    portackpt.save(weights, path)
    with pytest.raises(portackpt.FormatError, match="have every rank call"):
        StorageReader(path).read_metadata()


def test_a_directory_of_the_dcp_storage_restores_into_sharded_objects(tmp_path):
    on_ranks(2, from_dcp, tmp_path / "run")


def with_a_tie_across_stages(path, saves):
    torch.manual_seed(0)
    model = nn.ModuleDict({("embed", "head")[dist.get_rank()]: nn.Linear(9, 9, bias=False)})
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    if saves:
        next(model.parameters()).square().sum().backward()
        state["optimizer"].step()
    (portackpt.save if saves else portackpt.restore)(state, path, collective=True)
    [(weight, moments)] = state["optimizer"].state.items()
    return weight.tolist(), moments["exp_avg"].tolist()


def test_a_weight_that_two_stages_have_a_copy_of_is_tied_again_and_back(tmp_path, file):
    saved = on_ranks(2, with_a_tie_across_stages, tmp_path / "run", True)
    model = nn.ModuleDict({name: nn.Linear(9, 9, bias=False) for name in ("embed", "head")})
    model.head.weight = model.embed.weight
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    portackpt.restore(state, tmp_path / "run")
    moments = state["optimizer"].state[model.head.weight]["exp_avg"]
    assert (model.head.weight.tolist(), moments.tolist()) == saved[0]
    portackpt.save(state, file)
    assert on_ranks(2, with_a_tie_across_stages, file, False) == saved


def replace_a_file(file):
    run = Run("fsdp", seed=9)
    portackpt.restore(run.state, file)
    portackpt.save(run.train(1).state, file)
    return run.values()


def test_ranks_go_on_under_the_name_that_one_process_used(file):
    portackpt.save(Run("alone").train(1).state, file)
    values = on_ranks(2, replace_a_file, file)[0]
    portackpt.restore((run := Run("alone", seed=5)).state, file)
    assert run.values() == values
    assert [path.name for path in file.parent.iterdir()] == [file.name]


def with_options(path):
    saved = Run("pipeline").train(1)
    portackpt.save(saved.state, path, collective=True, metadata={"rank": dist.get_rank()})
    expected, run = saved.values(), Run("pipeline", seed=9)
    before = run.values()
    portackpt.restore(
        {"net": run.model}, path, select="model/head", rename={"model": "net"}, collective=True
    )
    changed = {key[0] for key, value in run.values().items() if value != before[key]}
    assert changed == {"head.weight", "head.bias"}
    portackpt.restore(run.state, path, exclude="model/embed", collective=True)
    after = run.values()
    assert after["embed.weight", ""] == before["embed.weight", ""]
    assert after["head.weight", "exp_avg"] == expected["head.weight", "exp_avg"]
    with portackpt.open(path) as checkpoint:
        assert checkpoint.metadata == {"rank": 0}


def test_select_exclude_and_rename_may_name_another_stages_paths(tmp_path):
    on_ranks(2, with_options, tmp_path / "run")
