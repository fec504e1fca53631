"""An object store in memory."""

import fsspec
from fsspec.spec import AbstractBufferedFile


def interrupt_halfway(done, total):
    if 2 * done > total:
        raise KeyboardInterrupt


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.fs.unfinished[self.path] = []

    def _upload_chunk(self, final=False):
        self.fs.unfinished[self.path].append(self.buffer.getvalue())
        if final and self.autocommit:
            self.commit()
        return True

    def commit(self):
        self.fs.objects[self.path] = b"".join(self.fs.unfinished.pop(self.path))

    def discard(self):
        self.fs.unfinished.pop(self.path, None)


class ObjectStore(fsspec.AbstractFileSystem):
    """Like S3: an object appears when its upload is committed, and there is no rename."""

    protocol = "objects"
    async_impl = True
    mirror_sync_methods = False

    def __init__(self, **options):
        super().__init__(**options)
        self.objects, self.unfinished = {}, {}

    def _open(self, path, mode, block_size, autocommit, **options):
        return Upload(self, path, mode, autocommit=autocommit)

    def ls(self, path, detail=True, **options):
        names = [name for name in self.objects if f"{name}/".startswith(f"{path.rstrip('/')}/")]
        infos = [{"name": name, "size": len(self.objects[name]), "type": "file"} for name in names]
        return infos if detail else names

    def cat_file(self, path, start=None, end=None):
        return self.objects[path][start:end]

    def rm_file(self, path):
        del self.objects[path]
