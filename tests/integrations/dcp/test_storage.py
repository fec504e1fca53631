"""The contracts of StorageWriter and StorageReader, in one process."""

import argparse
import dataclasses
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.sharding import cause, grid, load, load_box, save, save_cut, shards_of
from support.trees import assert_same

import portackpt
from portackpt.distributed import StorageReader, StorageWriter

pytestmark = [pytest.mark.unjudged, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@dataclasses.dataclass
class Config:
    width: int


def _values():
    return {
        "args": argparse.Namespace(lr=0.1, tags={"a"}),
        "array": np.arange(5000.0),
        "pair": (torch.arange(3), {1: None}),
        "odd/.key\n": b"\x80\x04",
        "big": 2**80,
        "nested": [{"a": torch.ones(2)}, {"b": "text"}],
    }


def test_values_come_back_with_their_types(directory):
    save(_values(), directory)
    target = dict.fromkeys(_values()) | {"nested": [{"a": torch.zeros(2)}, {"b": ""}]}
    assert_same(load(target, directory), _values())


def test_nothing_on_disk_is_a_pickle(directory):
    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            assert isinstance(value, torch.Tensor), "the pickled form was asked for"
            return value

    save({"args": argparse.Namespace(lr=0.1), "w": torch.ones(3)}, directory, planner=Planner())
    assert b"argparse" in pickle.dumps(argparse.Namespace())
    assert not any(b"argparse" in path.read_bytes() for path in directory.iterdir())
    assert portackpt.open(directory)["args/lr"] == 0.1


def test_bytes_that_are_a_pickle_stay_bytes(directory):
    pickled = pickle.dumps(Config(3))
    save({"blob": pickled}, directory)
    assert load({"blob": None}, directory) == {"blob": pickled}


def test_a_class_has_to_be_trusted(directory):
    save({"config": Config(3)}, directory)
    with pytest.raises(dcp.CheckpointException) as raised:
        load({"config": None}, directory)
    assert isinstance(cause(raised), portackpt.UntrustedError)
    assert load({"config": None}, directory, trusted=[Config]) == {"config": Config(3)}


@pytest.mark.parametrize("value", [lambda: 0, threading.Lock(), torch.empty(2, device="meta")])
def test_what_cannot_be_stored_is_named_and_the_old_checkpoint_stays(directory, value):
    save({"w": torch.ones(2)}, directory)
    before = sorted(directory.iterdir())
    with pytest.raises(dcp.CheckpointException) as raised:
        save({"w": torch.zeros(2), "outer": {"bad": value}}, directory)
    assert isinstance(cause(raised), portackpt.UnsupportedError)
    assert str(cause(raised)).startswith(f"{directory}: outer.bad ")
    assert sorted(directory.iterdir()) == before


def test_odd_tensors_come_back(directory):
    base = torch.randn(4, 6, dtype=torch.complex64)
    state = {
        "tied": base,
        "twin": base,
        "transposed": base.t(),
        "conjugate": base.conj(),
        "expanded": torch.ones(1).expand(3, 2),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "float8": torch.randn(4).to(torch.float8_e4m3fn),
        "sparse": torch.eye(3).to_sparse(),
    }
    save(state, directory)
    target = {key: torch.empty(value.shape, dtype=value.dtype) for key, value in state.items()}
    for loaded in (load(target, directory), portackpt.load(directory)):
        assert loaded["sparse"].is_sparse
        for key, value in state.items():
            assert loaded[key].dtype == value.dtype
            assert torch.equal(*(t.to_dense().to(torch.complex64) for t in (loaded[key], value)))


def test_a_target_may_have_other_strides_and_another_dtype(directory):
    tensor, box = torch.randn(6, 8), np.s_[1:5, 2:7]
    save_cut({"w": tensor}, directory, {"w": grid([0, 3, 6], [0, 4, 8])})
    for into in (torch.empty(4, 5), torch.empty(5, 4).t(), torch.empty(4, 5, dtype=torch.float16)):
        version = into._version
        assert torch.equal(load_box(directory, "w", box, into), tensor[box].to(into.dtype))
        assert into._version > version


def test_tensors_on_an_accelerator_are_saved_and_filled(accelerator, directory):
    tensor = torch.randn(6, 8)
    save_cut({"w": tensor.to(accelerator)}, directory, {"w": grid([0, 6], [0, 3, 8])})
    target = load({"w": torch.zeros(6, 8, device=accelerator)}, directory)["w"]
    assert str(target.device) == accelerator
    assert torch.equal(target.cpu(), tensor)
    assert portackpt.load(directory)["w"].device.type == "cpu"


def _metadata_of(directory):
    return StorageReader(directory).read_metadata()


@pytest.mark.parametrize("flatten", [True, False])
def test_metadata_is_what_torch_planned(directory, flatten):
    state = {"a.b": torch.ones(2, 3, requires_grad=True), "c": [{"0": 1}, {"x": 2}], "d": {5: 1}}
    planned = save(state, directory, planner=dcp.DefaultSavePlanner(flatten_state_dict=flatten))
    read = _metadata_of(directory)
    assert read.state_dict_metadata == planned.state_dict_metadata
    assert read.planner_data == planned.planner_data


@pytest.mark.parametrize(
    "data",
    [{"version": 2}, {"a": ("x",), "b": ("x", "y")}, {"a": ("x", 0), "b": ("x", "0")}, [1, 2]],
)
def test_planner_data_of_any_design_is_kept(directory, data):
    class Planner(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data=data)

    save({"a": torch.ones(2), "b": 2}, directory, planner=Planner())
    assert _metadata_of(directory).planner_data == data
    assert_same(portackpt.load(directory), {"a": torch.ones(2), "b": 2})


def test_a_planner_that_converts_has_one_copy_alive_at_a_time(directory):
    copies = []

    class Halving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            assert not any(copy() is not None for copy in copies)
            copies.append(weakref.ref(half := super().resolve_data(item).half()))
            return half

    state = {name: torch.randn(50) for name in "abc"}
    save(state, directory, planner=Halving())
    assert_same(portackpt.load(directory), {name: t.half() for name, t in state.items()})


def test_a_planner_may_lend_one_buffer_to_every_tensor(directory):
    buffer = torch.empty(5)

    class Doubling(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(2 * tensor)

    state = {name: torch.randn(5) for name in "ab"}
    save(state, directory)
    loaded = load({name: torch.empty(5) for name in "ab"}, directory, Doubling())
    assert_same(loaded, {name: 2 * tensor for name, tensor in state.items()})


def test_a_save_replaces_only_the_shards_of_earlier_saves(directory):
    save({"w": torch.zeros(2)}, directory)
    [old] = shards_of(directory)
    others = [directory / name for name in ("notes.txt", "shard-1.h5", f"{old.name}.bak")]
    for other in others:
        other.write_text("mine")
    save({"w": torch.ones(2)}, directory)
    assert not old.exists()
    assert [other.read_text() for other in others] == 3 * ["mine"]
    assert len(list(directory.iterdir())) == 5


def test_a_cached_plan_gets_new_shard_names(directory):
    if "enable_plan_caching" not in dcp.DefaultSavePlanner.__init__.__code__.co_varnames:
        pytest.skip("this torch does not cache plans")

    class Caching(dcp.DefaultSavePlanner):
        pass

    names = set()
    for step in range(3):
        state = {"w": torch.full((2,), step), "step": step}
        save(state, directory, planner=Caching(enable_plan_caching=True))
        assert_same(portackpt.load(directory), state)
        names.update(shards_of(directory))
    assert len(names) == 3


def test_someone_elses_index_is_not_replaced(directory):
    directory.mkdir()
    portackpt.save({"mine": 1}, directory / "index.h5")
    with pytest.raises(dcp.CheckpointException, match="saving would replace that file"):
        save({"w": torch.ones(2)}, directory)
    assert portackpt.load(directory / "index.h5") == {"mine": 1}


def test_an_index_that_a_power_cut_has_blanked_is_replaced(directory):
    save({"w": torch.zeros(2)}, directory)
    (directory / "index.h5").write_bytes(bytes(900))
    save({"w": torch.ones(2)}, directory)
    assert_same(portackpt.load(directory), {"w": torch.ones(2)})


def test_a_part_of_a_quantized_tensor_is_not_stored_as_the_whole(directory):
    tensor = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8)
    with pytest.raises(portackpt.UnsupportedError, match=r"sparse or quantized .* in shards"):
        save_cut({"w": tensor}, directory, {"w": grid([0, 2, 4])})


def test_nothing_is_committed_if_the_coordinator_cannot_see_a_shard(directory):
    class Elsewhere(StorageWriter):
        def write_data(self, plan, planner):
            return StorageWriter(directory.parent / "local").write_data(plan, planner)

    save({"w": torch.ones(2)}, directory)
    with pytest.raises(dcp.CheckpointException, match=r"cannot see the shard .* all ranks share"):
        dcp.save({"w": torch.zeros(2)}, storage_writer=Elsewhere(directory))
    assert_same(portackpt.load(directory), {"w": torch.ones(2)})


def test_a_part_of_a_tensor_is_not_committed_as_the_whole(directory):
    class Half(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.state_dict_metadata["w"].size = torch.Size([4])
            return plans, metadata

    with pytest.raises(dcp.CheckpointException, match=r"w \[4\] do not cover it exactly once"):
        save({"w": torch.ones(2)}, directory, planner=Half())
    assert not (directory / "index.h5").exists()


def test_saving_without_collectives_is_refused(directory):
    with pytest.raises(portackpt.UnsupportedError, match="use_collectives=False"):
        StorageWriter(directory).set_up_storage_writer(True, rank=0, use_collectives=False)


def test_a_pickled_writer_saves_where_checkpoint_id_says(directory, tmp_path):
    writer = StorageWriter(tmp_path / "first")
    dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    writer = pickle.loads(pickle.dumps(writer))
    dcp.save({"w": torch.zeros(2)}, storage_writer=writer, checkpoint_id=directory)
    reader, target = StorageReader(tmp_path / "first"), {"w": torch.empty(2)}
    for checkpoint_id, expected in ((None, [1, 1]), (directory, [0, 0])):
        dcp.load(target, storage_reader=reader, checkpoint_id=checkpoint_id)
        assert target["w"].tolist() == expected
    assert StorageWriter.validate_checkpoint_id(directory)
    assert not StorageReader.validate_checkpoint_id("no-such-protocol://run")


def test_async_save_stores_the_state_as_it_was_when_it_returned(directory):
    changed = threading.Event()

    class Late(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            changed.wait(300)
            return super().finish_plan(plan)

    state = {"w": torch.ones(3), "history": [1]}
    saving = dcp.async_save(state, storage_writer=StorageWriter(directory), planner=Late())
    state["w"].zero_()
    state["history"].append(2)
    changed.set()
    saving.result()
    assert_same(portackpt.load(directory), {"w": torch.ones(3), "history": [1]})


def test_a_kept_copy_is_used_again_only_once_it_is_written_and_fits(tmp_path):
    writer, state = StorageWriter(tmp_path, cache_staged_state_dict=True), {"w": torch.ones(3)}
    first = writer.stage(state)
    dcp.save(first, storage_writer=writer)
    state["w"] += 1
    second = writer.stage(state)
    assert second["w"].data_ptr() == first["w"].data_ptr()
    state["w"] += 1
    assert [each["w"][0].item() for each in (writer.stage(state), second)] == [3, 2]
    for number, new in enumerate([torch.ones(3), torch.ones(1), torch.ones(1).double()]):
        folder = tmp_path / str(number)
        dcp.async_save({"w": new}, storage_writer=writer, checkpoint_id=folder).result()
        assert_same(portackpt.load(folder), {"w": new})


def test_the_reader_points_a_single_file_to_load(file):
    portackpt.save({"w": torch.ones(2)}, file)
    with pytest.raises(NotADirectoryError, match=r"portackpt\.load"):
        StorageReader(file).read_metadata()


@pytest.mark.slow
def test_the_index_grows_no_faster_than_the_number_of_shards(tmp_path):
    state, sizes = {name: torch.randn(1024, 2) for name in "abc"}, {}
    for count in (64, 1024):
        cuts = dict.fromkeys(state, grid(range(0, 1025, 1024 // count), [0, 2]))
        directory = save_cut(state, tmp_path / str(count), cuts, count)
        assert len(shards_of(directory)) == count
        sizes[count] = (directory / "index.h5").stat().st_size
    assert sizes[1024] / 1024 <= sizes[64] / 64
    assert_same(portackpt.load(directory), state)
