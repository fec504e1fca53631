"""locked://, a back end in memory that refuses whoever lacks its token, and quotes what it got."""

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

TOKEN = "hunter2-hunter2"
OPTIONS = {"token": TOKEN}


class Locked(MemoryFileSystem):
    protocol = "locked"

    def __init__(self, token=None):
        super().__init__()
        if token != TOKEN:
            raise PermissionError(f"{token} is not the token")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("locked://"))


fsspec.register_implementation("locked", Locked, clobber=True)
