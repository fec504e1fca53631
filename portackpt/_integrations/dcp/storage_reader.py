from __future__ import annotations

import dataclasses
import os
from typing import Any

from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.futures import Future

from ..._engine.trust import Trust, Trusted
from ..._errors import CorruptError, naming
from ..._file.collector import collector_paused
from ..._file.sharded.directory import INDEX
from ..._storage import streams
from .layout import is_location
from .opened import Opened
from .planners import gives_views


class StorageReader(storage.StorageReader):
    """Lets `torch.distributed.checkpoint` (DCP) load a `StorageWriter`'s save.

    Pass it as the `storage_reader` of `dcp.load`, on any number of ranks. Each
    rank reads and verifies only the blocks that it needs. Unlike
    `portackpt.restore`, a `dcp.load` that fails may have filled a part of the
    state.

    Args:
        directory: The path or URL that was given to `StorageWriter`.
        verify: If False, the checksums of tensors are not checked.
        trusted: Classes and functions that values other than tensors may use,
            as in `portackpt.load`.
        storage_options: Options for a URL's back end, such as credentials.

    Raises:
        CorruptError: A shard is missing, damaged or from another save. DCP
            wraps the errors of a load in its `CheckpointException`.
        UntrustedError: A value needs a class or function that is not in
            `trusted`.

    Examples:
        >>> import torch, torch.distributed.checkpoint as dcp
        >>> from portackpt.distributed import StorageReader, StorageWriter
        >>> saved, state = {"bias": torch.ones(2)}, {"bias": torch.zeros(2)}
        >>> metadata = dcp.save(saved, storage_writer=StorageWriter("run"))
        >>> dcp.load(state, storage_reader=StorageReader("run"))
        >>> state
        {'bias': tensor([1., 1.])}
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        verify: bool = True,
        trusted: Trusted = (),
        storage_options: streams.StorageOptions = None,
    ) -> None:
        self._location = streams.with_options(os.fspath(directory), storage_options)
        self._verify, self._trust, self._options = verify, Trust(trusted), storage_options
        self._opened: Opened | None = None

    @property
    def checkpoint_id(self) -> str:
        """The directory. A `checkpoint_id` that is passed to DCP replaces it.

        Examples:
            >>> from portackpt.distributed import StorageReader
            >>> StorageReader("run").checkpoint_id
            'run'
        """
        return streams.name_of(self._location)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_location(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        location = os.fspath(checkpoint_id or self._location)
        self._location, self._opened = streams.with_options(location, self._options), None

    def _open(self) -> Opened:
        self._opened = self._opened or Opened(self._location, self._verify, self._trust)
        return self._opened

    # With **kwargs, torch would take a failure as a sign that the ranks are not to communicate.
    def read_metadata(self) -> Metadata:
        self._opened = None
        with naming(self.checkpoint_id), collector_paused():
            return self._open().metadata()

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        with naming(self.checkpoint_id):
            return dataclasses.replace(plan, storage_data=self._open().save_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        with naming(self.checkpoint_id):
            opened = self._open()
            if others := [n for n, plan in enumerate(plans) if plan.storage_data != opened.save_id]:
                raise CorruptError(
                    f"rank {others[0]} sees a different {INDEX} from the coordinator",
                    "wait for any save to finish before loading, and pass every rank the same "
                    "directory",
                )
            opened.file.require()  # here, so that one rank lists the directory
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with naming(self.checkpoint_id), collector_paused():
            opened, self._opened = self._open(), None
            with opened.file:
                values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
                opened.read_values(values, planner)
                tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
                for batch in [tensors] if gives_views(planner) else ([t] for t in tensors):
                    opened.read_tensors(batch, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done
