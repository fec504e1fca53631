"""Storage for `torch.distributed.checkpoint`: one file for each rank, and an index."""

from ._integrations.dcp.storage_reader import StorageReader
from ._integrations.dcp.storage_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
