"""Sharded checkpoints from ranks that are played one after another in this process."""

import dataclasses
import itertools
import os
import warnings
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import planner as planning
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from portackpt._integrations.dcp import storage_writer
from portackpt.distributed import StorageReader, StorageWriter


def grid(*edges):
    """The boxes between the edges of each dimension, as tuples of slices."""
    cuts = [[slice(*pair) for pair in itertools.pairwise(each)] for each in edges]
    return list(itertools.product(*cuts))


def _chunk(box):
    return dcp.ChunkStorageMetadata(
        torch.Size(cut.start for cut in box), torch.Size(cut.stop - cut.start for cut in box)
    )


class _Rank(dcp.DefaultSavePlanner):
    def __init__(self, cuts, rank, count):
        super().__init__()
        self.boxes = {key: boxes[rank::count] for key, boxes in cuts.items()}

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.index.fqn not in self.boxes]
        for key, boxes in self.boxes.items():
            whole = self.state_dict[key]
            for chunk in map(_chunk, boxes):
                data = planning.TensorWriteData(chunk, TensorProperties(whole.dtype), whole.shape)
                index = MetadataIndex(key, chunk.offsets)
                items.append(dcp.WriteItem(index, planning.WriteItemType.SHARD, tensor_data=data))
        return dataclasses.replace(plan, items=items)

    def resolve_data(self, item):
        if item.index.fqn not in self.boxes:
            return super().resolve_data(item)
        chunk = item.tensor_data.chunk
        box = tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[item.index.fqn][box]


def save_cut(state, directory, cuts, count=2, writer=None):
    """`cuts` has the boxes of some flattened keys, which go to the ranks in turn."""
    writer = writer or StorageWriter(directory, fsync=False)
    planners = [_Rank(cuts, rank, count) for rank in range(count)]
    for rank, planner in enumerate(planners):
        planner.set_up_planner(state, is_coordinator=rank == 0)
    plans, metadata = planners[0].create_global_plan([p.create_local_plan() for p in planners])
    plans = writer.prepare_global_plan(plans)
    with mock.patch.object(storage_writer, "_rank", itertools.count().__next__):
        results = [writer.write_data(*each).value() for each in zip(plans, planners, strict=True)]
    writer.finish(metadata, results)
    return directory


def save_stock(state, directory, cuts=None, count=2, **options):
    """The same through torch's own writer, which takes the options."""
    os.makedirs(directory, exist_ok=True)
    writer = dcp.FileSystemWriter(directory, sync_files=False, **options)
    return save_cut(state, directory, cuts or {}, count, writer)


class _OneBox(dcp.DefaultLoadPlanner):
    def __init__(self, box):
        super().__init__()
        self.box = box

    def create_local_plan(self):
        [key] = self.state_dict
        saved = self.metadata.state_dict_metadata[key]
        return dcp.LoadPlan(create_read_items_for_chunk_list(key, saved, [_chunk(self.box)]))

    def lookup_tensor(self, index):
        return self.state_dict[index.fqn]


def load_box(directory, key, box, into):
    """Fill `into` as a rank would that holds this box of a tensor."""
    return load({key: into}, directory, planner=_OneBox(box))[key]


def save(state, directory, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        return dcp.save(state, storage_writer=StorageWriter(directory, fsync=False), **options)


def load(state, directory, planner=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, storage_reader=StorageReader(directory, **options), planner=planner)
    return state


def cause(raised):
    """The error inside a CheckpointException."""
    return next(iter(raised.value.failures.values()))[0]


def shards_of(directory):
    return sorted(directory.glob("shard-*.h5"))
