from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..._backends.torch import torch_private
from ..._errors import UnsupportedError, naming
from ..._file.collector import collector_paused
from ..._file.sharded.directory import commit, prepare
from ..._storage import streams
from ..._storage.folders import folder_at
from .kept_copy import KeptCopy
from .layout import is_location
from .write_index import IndexDraft
from .write_shard import write_shard


class StorageWriter(storage.StorageWriter, BlockingAsyncStager):
    """Lets `torch.distributed.checkpoint` (DCP) save in portackpt's format.

    Pass it as the `storage_writer` of `dcp.save` or `dcp.async_save`. The
    checkpoint then has checksums and no pickle, and one that is in the
    directory already stays whole until the new one is complete.
    `StorageReader`, `portackpt.load` and `portackpt.restore` read the result.

    Args:
        directory: A path or an fsspec URL that all ranks share.
        fsync: If False, the save is faster, but a power cut may take both the
            new checkpoint and the one that it replaces.
        cache_staged_state_dict: If True, `dcp.async_save` keeps the memory of
            its copy for the next save with this writer.
        storage_options: Options for a URL's back end, such as credentials.

    Raises:
        UnsupportedError: The save was given `use_collectives=False`, or a value
            that cannot be stored. DCP wraps the errors of a save in its
            `CheckpointException`.

    Examples:
        >>> import portackpt.distributed, torch
        >>> import torch.distributed.checkpoint as dcp
        >>> writer = portackpt.distributed.StorageWriter("run")
        >>> metadata = dcp.save({"bias": torch.ones(2)}, storage_writer=writer)
        >>> portackpt.load("run")
        {'bias': tensor([1., 1.])}
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        fsync: bool = True,
        cache_staged_state_dict: bool = False,
        storage_options: streams.StorageOptions = None,
    ) -> None:
        BlockingAsyncStager.__init__(self)
        self._location = streams.with_options(os.fspath(directory), storage_options)
        self._fsync, self._options = fsync, storage_options
        self._old_shards: list[str] = []
        self._staging = KeptCopy() if cache_staged_state_dict else None

    @property
    def checkpoint_id(self) -> str:
        """The directory. A `checkpoint_id` that is passed to DCP replaces it.

        Examples:
            >>> from portackpt.distributed import StorageWriter
            >>> StorageWriter("run").checkpoint_id
            'run'
        """
        return streams.name_of(self._location)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_location(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        location = os.fspath(checkpoint_id or self._location)
        self._location = streams.with_options(location, self._options)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if self._staging:
            return self._staging.of(state_dict)
        # torch 2.6 leaves tensors that are on the CPU where training goes on changing them.
        probe = torch.empty(1, device="cpu")
        if super().stage({"": probe})[""] is probe:
            state_dict = torch_private.map_tensors(_snapshot, torch.Tensor, state_dict)
        return super().stage(state_dict)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                "with use_collectives=False no rank knows when the "
                "checkpoint is whole, so none could commit it",
                "leave that option out",
                file=self.checkpoint_id,
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # The plans carry no names, since a planner may cache a plan and use it for a later save.
        folder = folder_at(self._location)
        with naming(folder.name):
            self._old_shards = prepare(folder)
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        folder = folder_at(self._location)
        done: Future[list[WriteResult]] = Future()
        try:
            with naming(folder.name), collector_paused():
                folder.create()  # a network disk may not show the coordinator's yet
                done.set_result(write_shard(folder, _rank(), plan.items, planner, self._fsync))
        finally:
            if self._staging:
                self._staging.release()
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        folder = folder_at(self._location)
        with naming(folder.name), collector_paused():
            draft = IndexDraft(metadata, results)
            commit(folder, draft.root, draft.files, self._old_shards, self._fsync)


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensor.device.type == "cpu" else tensor
