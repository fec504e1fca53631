"""Storage for `torch.distributed.checkpoint`: one file for each rank, and an index."""

from ._sharded.storage_reader import StorageReader
from ._sharded.storage_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
