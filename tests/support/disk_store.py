"""diskstore://, an object store whose objects are local files, so that they outlive a kill."""

import os
import shutil
import tempfile
import zlib
from pathlib import Path

import fsspec
from fsspec.spec import AbstractBufferedFile


class _Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())

    def commit(self):
        self.fs.pipe_file(self.path, b"".join(self.parts))


class DiskStore(fsspec.AbstractFileSystem):
    """Like S3, it shows an object whole or not at all, and copies but cannot rename."""

    protocol, root_marker = "diskstore", "/"
    async_impl, mirror_sync_methods = True, False

    def _open(self, path, mode, block_size, autocommit, **options):
        return _Upload(self, path, mode, autocommit=autocommit)

    def info(self, path, **options):
        if os.path.isdir(path):
            return {"name": path, "size": 0, "type": "directory"}
        data = Path(path).read_bytes()
        return {"name": path, "size": len(data), "type": "file", "ETag": str(zlib.adler32(data))}

    def ls(self, path, detail=True, **options):
        return [self.info(each.path) if detail else each.path for each in os.scandir(path)]

    def cat_file(self, path, start=None, end=None):
        return Path(path).read_bytes()[start:end]

    def pipe_file(self, path, data):
        """The upload lies in the folder above, where no listing shows it."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=Path(path).parents[1], delete=False) as upload:
            upload.write(data)
        shutil.move(upload.name, path)

    def cp_file(self, old, new):
        self.pipe_file(new, self.cat_file(old))

    def rm_file(self, path):
        os.remove(path)


fsspec.register_implementation("diskstore", DiskStore, clobber=True)
