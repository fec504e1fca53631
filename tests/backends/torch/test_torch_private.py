"""What we assume of torch's insides, each checked against what torch does in public."""

import ast
import datetime
import gc
import pickle
import re
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import portackpt
from portackpt._backends.torch import torch_private as private


class StandIn(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*private.map_tensors(lambda each: torch.ones(each.shape), cls, args))


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise AssertionError("it was called")


def hook(*args):
    pass


def test_every_name_is_tested_here():
    tree = ast.parse(Path(private.__file__).read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names += [node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)]
    names += [node.target.id for node in tree.body if isinstance(node, ast.AnnAssign)]
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert [name for name in names if name[0] != "_" and name not in tested] == []


@pytest.mark.skipif(sys.platform == "win32", reason="the runtime is not looked for there")
def test_openmp_sets_the_number_of_torchs_threads_for_one_thread():
    def with_more():
        torch.get_num_threads()
        for set_threads in private.openmp_setters():
            set_threads(before + 1)
        return torch.get_num_threads()

    before = torch.get_num_threads()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(with_more).result() == before + 1
    assert torch.get_num_threads() == before


def test_no_other_module_touches_a_private_name_of_torch():
    owners = (torch, torch.Tensor, nn.Module(), nn.LSTM(1, 1), torch.UntypedStorage, torch.utils)
    owners += (torch.optim.SGD([torch.ones(1)]), torch.storage, torch.serialization)
    theirs = {name for owner in owners for name in dir(owner) if re.match(r"_[^_]", name)}
    theirs.discard("_native")  # also the folder in which a wheel has our C++ sources
    found = []
    for file in set(Path(portackpt.__file__).parent.rglob("*.py")) - {Path(private.__file__)}:
        # In a pickled module these are a file's fields, which no later torch can change.
        tables = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
        tables.add("_version")  # it cannot import torch; the test of a pickled observer checks this
        fields = tables if file.match("_formats/pickles/models.py") else set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                uses = node.attr in theirs
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                uses = re.match(r"(from|import) torch\b.*\b_[a-zA-Z]", ast.unparse(node))
            else:
                uses = isinstance(node, ast.Constant) and node.value in theirs - fields
            found += [f"{file.name}: {ast.unparse(node)}"] if uses else []
    assert found == []


def test_a_modules_tables_hold_its_members():
    module, child = nn.BatchNorm1d(2), nn.ReLU()
    module.a = module.b = child
    module.register_buffer("cache", None, persistent=False)
    assert private.submodules(module) == {"a": child, "b": child}
    assert private.parameters(module) == dict(module.named_parameters())
    assert list(private.buffers(module)) == [*dict(module.named_buffers()), "cache"]
    for role, table in private.MEMBER_TABLES.items():
        getter = {"modules": private.submodules}.get(role) or getattr(private, role)
        assert vars(module)[table] is getter(module)
    assert vars(module)[private.NON_PERSISTENT] == {"cache"}


def test_a_modules_tables_hold_its_hooks():
    module = nn.ReLU()
    assert vars(module)[private.BACKWARD_HOOK_STYLE] is None
    module.register_full_backward_hook(hook)
    module.register_load_state_dict_pre_hook(hook)
    module.register_load_state_dict_post_hook(hook)
    module.register_state_dict_post_hook(hook)
    assert vars(module)[private.BACKWARD_HOOK_STYLE] is True
    [wrapped] = vars(module)[private.LOAD_PRE_HOOKS].values()
    assert type(wrapped) is private.WrappedHook
    assert (wrapped.hook, wrapped.with_module, wrapped.module()) == (hook, True, module)
    for table in (private.LOAD_POST_HOOKS, private.SAVE_HOOKS):
        assert list(vars(module)[table].values()) == [hook]


def test_state_dicts_go_through_a_modules_own_methods():
    calls = []
    methods = {
        private.SAVE_METHOD: lambda *args: calls.append("save"),
        private.LOAD_METHOD: lambda *args: calls.append("load"),
    }
    module = type("Custom", (nn.Module,), methods)()
    module.load_state_dict(module.state_dict())
    assert calls == ["save", "load"]


def test_an_optimizers_tables_hold_its_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert {name for name in vars(optimizer) if "hooks" in name} == private.OPTIMIZER_HOOK_TABLES
    optimizer.register_load_state_dict_pre_hook(hook)
    optimizer.register_load_state_dict_post_hook(print)
    assert private.optimizer_load_hooks(optimizer) == ([hook], [print])


def test_wrappers_name_their_child():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inner = nn.Linear(1, 1)
    before = set(vars(inner))
    compiled = torch.compile(inner, backend="eager")
    wrappers = [nn.DataParallel(inner), compiled, checkpoint_wrapper(inner)]
    names = [private.wrapped_child(wrapper) for wrapper in wrappers]
    assert [getattr(w, name) for w, name in zip(wrappers, names, strict=True)] == [inner] * 3
    assert (set(names), names[2]) == (private.WRAPPER_CHILDREN, private.CHECKPOINT_CHILD)
    assert set(vars(inner)) - before <= private.COMPILED_MARKS
    assert private.wrapped_child(nn.ModuleDict({"module": inner})) is None


def test_modules_without_code_are_recognised():
    assert private.why_not_rebuildable(nn.ReLU()) is None
    assert "fx" in private.why_not_rebuildable(torch.fx.symbolic_trace(nn.ReLU()))


def test_the_older_fsdp_wrapper_is_recognised():
    from torch.distributed.fsdp import FullyShardedDataParallel

    assert private.is_fsdp1(object.__new__(FullyShardedDataParallel))
    assert not private.is_fsdp1(nn.ReLU())


@pytest.fixture
def mesh(monkeypatch):
    from torch.distributed.tensor import DeviceMesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = dist.HashStore(), datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timeout)
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


def test_a_dtensor_is_taken_apart_and_made_again(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(torch.arange(6.0).view(2, 3), mesh, [Shard(1)])
    assert (private.is_dtensor(type(tensor)), private.is_dtensor(torch.Tensor)) == (True, False)
    local, its_mesh, placements = private.dtensor_parts(tensor)
    assert (local.tolist(), its_mesh) == (tensor.to_local().tolist(), mesh)
    assert placements == tensor.placements
    assert private.local_box((2, 3), mesh, placements) == ((2, 3), (0, 0))
    made = private.new_dtensor(local * 2, mesh, placements, (2, 3))
    assert torch.equal((made - tensor).full_tensor(), tensor.full_tensor())


def test_a_group_has_a_store_and_a_timeout(mesh):
    store, timeout = private.store_and_timeout(dist.group.WORLD)
    store.set("key", "value")
    assert (store.get("key"), timeout.total_seconds()) == (b"value", 77)


def test_ddp_is_found_and_stops_syncing_buffers_after_a_pass_without_gradients(mesh):
    ddp = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    assert private.ddp_around(nn.DataParallel(ddp)) is ddp
    assert private.ddp_around(ddp.module) is None
    assert getattr(ddp, private.SYNCS_BUFFERS)
    with torch.no_grad():
        ddp(torch.ones(2, 2))
    assert not getattr(ddp, private.SYNCS_BUFFERS)


def test_the_sharded_optimizer_is_recognised(mesh):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.Adam)
    assert (private.is_zero(type(optimizer)), private.is_zero(torch.optim.Adam)) == (True, False)
    assert not private.overlaps_with_ddp(optimizer)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no FSDP2 on a CPU")
def test_what_sharding_adds_to_a_module_is_known(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    module = parallelize_module(nn.Linear(2, 2), mesh, ColwiseParallel())
    sharded = fully_shard(nn.Linear(2, 2), mesh=mesh)
    sharded(torch.ones(2)).sum().backward()
    sharded.unshard()
    assert not private.is_sharded(sharded.weight)
    private.show_shards(sharded)
    assert private.is_sharded(sharded.weight)
    assert private.class_before_sharding(type(sharded)) is nn.Linear
    assert private.class_before_sharding(nn.Linear) is nn.Linear
    for each in (module, sharded):
        added = vars(each).keys() - vars(nn.Linear(2, 2)).keys() - private.SHARDING_MARKS
        assert all(name.startswith(private.COMPOSABLE_STATE) for name in added)
        tables = (table for name, table in vars(each).items() if name.endswith("_hooks"))
        hooks = [hook for table in tables for hook in table.values()]
        assert hooks
        assert all(map(private.is_sharding_hook, hooks))
    assert not private.is_sharding_hook(hook)


def test_tensors_without_memory_of_their_own_are_recognised():
    from torch._subclasses import FakeTensorMode
    from torch.distributed.tensor import DTensor

    plain, fake = torch.ones(2), FakeTensorMode().from_tensor(torch.ones(2))
    assert (private.is_fake(fake), private.is_fake(plain)) == (True, False)
    sharded = private.without_memory(DTensor, (2,), torch.float32)
    assert (private.is_sharded(sharded), private.is_sharded(plain)) == (True, False)
    assert private.intercepts_operations(StandIn)
    assert not private.intercepts_operations(nn.Parameter)
    assert not private.is_device_backend(fake)


def test_a_backend_written_in_python_is_recognised(accelerator):
    tensor = torch.ones(1, device=accelerator)
    assert private.is_device_backend(tensor) == (accelerator == "sim:0")
    assert private.can_assign(torch.ones(1), tensor.device) == (accelerator != "sim:0")


def test_a_mark_makes_a_subclass_count_as_a_parameter():
    tensor = private.without_memory(StandIn, (2, 3), torch.float32, (1, 2), "meta")
    assert (tensor.stride(), tensor.is_meta) == ((1, 2), True)
    setattr(tensor, private.PARAMETER_MARK, True)
    assert isinstance(tensor, nn.Parameter)


def test_a_stand_in_has_a_shape_and_intercepts_operations():
    tensor = private.without_memory(StandIn, (2, 3), torch.float32)
    assert torch.equal(tensor + 1, torch.full((2, 3), 2.0))


def test_a_tensor_takes_a_class_and_sheds_it_without_a_copy():
    data = torch.ones(4)
    parameter = private.as_class(nn.Parameter, data, True)
    assert (type(parameter), parameter.requires_grad) == (nn.Parameter, True)
    bare = private.bare(private.as_class(Loud, data, True))
    assert (type(bare), bare.requires_grad) == (torch.Tensor, False)
    assert parameter.data_ptr() == bare.data_ptr() == data.data_ptr()


def test_views_are_known_by_their_storage_and_base():
    base = torch.ones(4)
    assert private.storage_identity(base[1:]) == private.storage_identity(base)
    assert private.storage_identity(base.clone()) != private.storage_identity(base)
    assert private.base_of(base[1:]) is base
    assert private.base_of(base) is None


def test_a_capsule_becomes_a_tensor_on_the_same_memory():
    data = torch.ones(3)
    assert private.from_capsule(torch.utils.dlpack.to_dlpack(data)).data_ptr() == data.data_ptr()


def test_the_parts_of_a_sparse_tensor_are_not_coalesced():
    parts = private.coo_parts(torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True))
    assert (parts["indices"].tolist(), parts["values"].tolist()) == ([[1, 1]], [2, 3])


def test_empty_quantized_tensors_have_their_scheme():
    whole = private.empty_quantized((2,), torch.qint8, scale=0.5, zero_point=3)
    assert (whole.q_scale(), whole.q_zero_point()) == (0.5, 3)
    scales, zeros = torch.tensor([0.5, 2.0]), torch.tensor([1, 2])
    split = private.empty_quantized((3, 2), torch.qint8, scales=scales, zero_points=zeros, axis=1)
    assert (split.q_per_channel_scales().tolist(), split.q_per_channel_axis()) == ([0.5, 2.0], 1)


def test_a_module_is_parametrized_again():
    original = parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.ReLU())
    rebuilt = nn.Linear.__new__(nn.Linear)
    vars(rebuilt).update(vars(original))
    private.reparametrize(rebuilt)
    assert torch.equal(rebuilt.weight, original.weight)


def test_the_hook_of_weight_norm_is_recognised_and_made_again():
    module = parametrizations.weight_norm(nn.Linear(2, 2), "bias")
    [wrapped] = vars(module)[private.LOAD_PRE_HOOKS].values()
    assert private.is_weight_norm_hook(wrapped.hook)
    assert not private.is_weight_norm_hook(hook)
    state = {"bias_g": 1, "bias_v": 2}
    private.weight_norm_hook(private.weight_norm_hook_name(wrapped.hook))(state, "", *[None] * 5)
    assert state == {"parametrizations.bias.original0": 1, "parametrizations.bias.original1": 2}


def test_a_scheduler_accepts_our_tracker_of_steps():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert not private.is_step_tracker(optimizer.step)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.is_step_tracker(optimizer.step)
    private.track_steps(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
        scheduler.step()


def test_fused_is_switched_off_for_later_groups_and_for_a_scaler():
    assert "cpu" in private.device_types_for("fused")
    assert {"cpu", "cuda"} & set(private.device_types_for("capturable")) == {"cuda"}
    optimizer = torch.optim.Adam([torch.ones(1)], fused=True)
    private.switch_off_default(optimizer, "fused")
    optimizer.add_param_group({"params": [torch.ones(1)]})
    assert optimizer.param_groups[1]["fused"] is False
    assert vars(optimizer).keys() == vars(torch.optim.Adam([torch.ones(1)])).keys()


def test_a_graph_holds_its_leaves_until_it_is_gone():
    leaf = torch.ones(2, requires_grad=True)
    assert not private.is_held(leaf)
    result = leaf * leaf
    assert private.is_held(leaf)
    assert id(leaf) in private.held_by([result])
    del result
    gc.collect()
    assert not private.is_held(leaf)


def test_an_rnn_lets_go_of_its_weights_and_finds_them_again():
    rnn, inputs = nn.RNN(1, 1), torch.ones(1, 1)
    expected, weight = rnn(inputs)[0].item(), rnn.weight_ih_l0
    assert private.has_foreign_weak_references(weight, [])
    assert not private.has_foreign_weak_references(weight, [rnn])
    private.release_weights(rnn)
    assert weakref.getweakrefcount(weight) == 0
    private.adopt_weights(rnn)
    assert (weakref.getweakrefcount(weight), rnn(inputs)[0].item()) == (1, expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tensor_becomes_another_and_keeps_its_hooks(device):
    tensor, seen = nn.Parameter(torch.zeros(2, device=device)), []
    tensor.register_hook(seen.append)
    private.become(tensor, nn.Parameter(torch.ones(2)))
    tensor.sum().backward()
    assert (tensor.tolist(), len(seen)) == ([1.0, 1.0], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
def test_tensors_are_spelled_as_in_the_files_of_torch_save(dtype):
    tensor, cls = torch.arange(6).to(dtype)[2:], private.storage_class(dtype)
    rebuild, (storage, *rest) = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    assert private.reduce_tensor(tensor, None, is_typed=bool(cls)) == (rebuild, (None, *rest))
    if cls:
        assert cls is torch.FloatStorage
        assert private.untyped(storage).data_ptr() == tensor.untyped_storage().data_ptr()


def test_a_recurrent_layer_lists_its_weights():
    layer = nn.GRU(1, 1)
    names, weights = map(list, zip(*layer.named_parameters(), strict=True))
    assert vars(layer)[private.FLAT_WEIGHT_NAMES] == names
    assert vars(layer)[private.WEIGHT_NAMES_BY_LAYER] == [names]
    assert list(map(id, vars(layer)[private.FLAT_WEIGHTS])) == list(map(id, weights))


def test_a_loaders_iterator_is_of_this_class():
    assert isinstance(iter(torch.utils.data.DataLoader([0])), private.LoaderIterator)


def test_a_module_is_moved_through_its_move_method():
    calls = []
    cls = type("Moved", (nn.Module,), {private.MOVE_METHOD: lambda self, *_: calls.append(self)})
    (module := cls()).double()
    assert calls == [module]


def test_post_hooks_get_the_type_that_load_state_dict_returns():
    assert type(nn.ReLU().load_state_dict({})) is private.IncompatibleKeys


def test_a_recurrent_layer_has_weak_references_to_its_weights():
    layer = nn.GRU(1, 1)
    assert vars(layer)[private.FLAT_WEIGHT_REFERENCES][0]() is layer.weight_ih_l0


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.SGD, torch.optim.ASGD])
def test_an_optimizer_has_only_the_attributes_that_we_know(cls):
    optimizer = cls([nn.Parameter(torch.ones(1))])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert private.OPTIMIZER_MARK in vars(optimizer).keys() <= private.OPTIMIZER_MACHINERY


def test_a_compressed_tensor_takes_other_parts_by_a_swap():
    tensor = torch.eye(2).to_sparse_csr()
    private.swap(tensor, torch.ones(3, 2).to_sparse_csr())
    assert tensor.to_dense().tolist() == [[1, 1]] * 3


def test_a_state_dict_is_copied_into_room_that_was_made_for_it():
    state = {"w": torch.arange(3.0), "steps": [1]}
    room = private.room_for(state)
    copy = private.copy_state_dict(state, room)
    assert copy["w"].data_ptr() == room["w"].data_ptr() != state["w"].data_ptr()
    assert (copy["w"].tolist(), copy["steps"]) == ([0, 1, 2], [1])
