"""Fakes with the names and the rules of adlfs 2026.8, gcsfs 2026.12 and S3.

The real clients look for a metadata server, so none is made here.
"""

import asyncio
import gc
import types

import fsspec
import pytest
import torch
from fsspec.asyn import get_loop
from fsspec.spec import AbstractBufferedFile
from support.steps import going_on, holds, save_steps, state
from support.stores import ObjectStore, interrupt_halfway
from support.trees import assert_same

import portackpt
from portackpt._storage import multipart, output

pytestmark = pytest.mark.unjudged

MIB = 1 << 20
LARGE = torch.arange(float(MIB))


class AzureBlobFile(AbstractBufferedFile):
    """Stages the blocks of one buffer at once, and commits on closing whatever it was told."""

    def _initiate_upload(self):
        self.staged = b""

    def _upload_chunk(self, final=False):
        data = self.buffer.getvalue()
        self.fs.batches.append(-(-len(data) // self.blocksize))
        self.staged += data
        if final:
            self.fs.objects[self.path] = self.staged


class AzureBlobFileSystem(ObjectStore):
    """Keeps a trailing slash in a path, but not in the key of its listing."""

    protocol = "fakeaz"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("fakeaz://")

    def _open(self, path, mode, block_size, autocommit, **options):
        self.batches = []
        return AzureBlobFile(self, path, mode, 256 << 10, autocommit)

    def invalidate_cache(self, path):
        self.dircache.pop(path, None)

    def ls(self, path, detail=True, **options):
        if path.strip("/") not in self.dircache and (listing := super().ls(path)):
            self.dircache[path.strip("/")] = listing
        return self.dircache.get(path.strip("/"), [])

    def info(self, path):
        for info in self._ls_from_cache(path) or super().ls(path):
            if info["name"] == path:
                return info
        raise FileNotFoundError(path)


class ZonalFile(AbstractBufferedFile):
    """Empties the object on opening and appends to it. It can be made final only while open."""

    def __init__(self, system, path):
        super().__init__(system, path, "wb", 1)
        system.objects[path] = b""

    def _upload_chunk(self, final=False):
        self.fs.objects[self.path] += self.buffer.getvalue()

    def commit(self):
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        self.fs.final.append(self.fs.objects[self.path])


class GCSFileSystem(ObjectStore):
    """The bucket "zonal" can move an object, but cannot copy one."""

    protocol = "fakegs"

    def _open(self, path, **options):
        self.final = []
        return ZonalFile(self, path) if "zonal" in path else super()._open(path, **options)

    def mv_file(self, old, new):
        assert "zonal" in old
        self.objects[new] = self.objects.pop(old)


class S3FileSystem(ObjectStore):
    """Takes no more than `MOST_PARTS` parts. One with the number `failing` is refused."""

    protocol = "fakes3"
    max_concurrency = 10
    failing = None

    def __init__(self, **options):
        super().__init__(**options)
        self.loop, self.s3_additional_kwargs = get_loop(), {}
        self.parts, self.now, self.most_at_once = {}, 0, 0

    def split_path(self, path):
        return "", path, None

    def call_s3(self, method, Bucket, Key, Body=None, MultipartUpload=None, UploadId=None):
        if method == "put_object":
            self.objects[Key] = Body
        elif method == "create_multipart_upload":
            self.unfinished[Key] = self.parts = {}
        else:
            del self.unfinished[Key]
        if method == "complete_multipart_upload":
            self.objects[Key] = b"".join(self.parts[p["ETag"]] for p in MultipartUpload["Parts"])
        return {"UploadId": "1"}

    async def _call_s3(self, method, PartNumber, Body, **_):
        if PartNumber > multipart.MOST_PARTS or PartNumber == self.failing:
            raise OSError(f"part {PartNumber} is refused")
        self.now += 1
        self.most_at_once = max(self.most_at_once, self.now)
        await asyncio.sleep(0.002 if PartNumber % 2 else 0.01)  # so that they end out of order
        self.now -= 1
        self.parts[PartNumber] = Body
        return {"ETag": PartNumber}


@pytest.fixture
def clouds(monkeypatch):
    """Parts are 4 KiB and a file may have 100, in place of 16 MiB and 10,000."""
    monkeypatch.setattr(multipart, "PART_SIZE", 4096)
    monkeypatch.setattr(multipart, "MOST_PARTS", 100)
    systems = {}
    for cls in (AzureBlobFileSystem, GCSFileSystem, S3FileSystem):
        fsspec.register_implementation(cls.protocol, cls, clobber=True)
        cls.clear_instance_cache()
        systems[cls.protocol.removeprefix("fake")] = fsspec.filesystem(cls.protocol)
    return types.SimpleNamespace(**systems)


@pytest.mark.parametrize("bucket", ["fakeaz://b", "fakegs://b", "fakegs://zonal", "fakes3://b"])
def test_the_object_is_the_old_one_until_it_is_the_new_one(clouds, bucket):
    def look(done, total):
        assert done == total or holds(portackpt.load(url), 1)

    url = f"{bucket}/run [1].h5"
    system, path = fsspec.core.url_to_fs(url)
    portackpt.save(state(1), url)
    with pytest.raises(KeyboardInterrupt):
        portackpt.save(LARGE, url, progress=interrupt_halfway)
    gc.collect()
    portackpt.save(LARGE, url, progress=look)
    assert_same(portackpt.load(url), LARGE)
    assert (list(system.objects), system.unfinished) == ([path], {})


def test_a_zonal_object_is_made_final(clouds):
    portackpt.save(LARGE, "fakegs://zonal/run.h5")
    assert clouds.gs.final == [clouds.gs.objects["zonal/run.h5"]]


def test_azure_shows_the_steps_that_another_client_saved(clouds):
    def save_elsewhere(step):
        # An older fsspec would give a background thread another file system, with no objects.
        options = {"background": False, "storage_options": {"client": 2}}
        other = portackpt.CheckpointManager("fakeaz://c/run", **options)
        fsspec.filesystem("fakeaz", client=2).objects = clouds.az.objects
        save_steps(going_on(other), [step])

    manager = portackpt.CheckpointManager("fakeaz://c/run", background=False)
    assert save_steps(manager, [1]).steps() == [1]
    save_elsewhere(2)
    assert manager.steps() == [1, 2]
    save_elsewhere(3)
    assert holds(portackpt.load(manager.path(3)), 3)


def test_azure_gets_several_blocks_at_a_time_but_not_the_whole_file(clouds, monkeypatch):
    monkeypatch.setattr(multipart, "_IN_FLIGHT", MIB)
    portackpt.save(LARGE, "fakeaz://c/run.h5")
    assert clouds.az.batches[:4] == [4] * 4
    assert_same(portackpt.load("fakeaz://c/run.h5"), LARGE)


@pytest.mark.parametrize("size", [10, 1020, 90_000, 102_400, MIB])
def test_the_parts_fit_the_file_and_all_but_the_last_are_equal(clouds, size):
    portackpt.save(LARGE[:size].clone(), "fakes3://b/run.h5")
    assert_same(portackpt.load("fakes3://b/run.h5"), LARGE[:size].clone())
    assert len({len(part) for _, part in sorted(clouds.s3.parts.items())[:-1]}) <= 1


def test_the_parts_grow_where_the_size_is_not_known(clouds):
    data = LARGE.numpy().tobytes()
    with output.replacing("fakes3://b/run.npz") as file:
        file.write(data)
    assert clouds.s3.objects["b/run.npz"] == data


def test_parts_go_in_parallel_up_to_a_bound_on_their_bytes(clouds, monkeypatch):
    monkeypatch.setattr(multipart, "_IN_FLIGHT", LARGE.nbytes // 20)
    portackpt.save(LARGE, "fakes3://b/run.h5")
    assert 2 <= clouds.s3.most_at_once <= 5


@pytest.mark.parametrize("failing", [1, 50, 100])
def test_a_part_that_fails_aborts_the_upload(clouds, failing):
    portackpt.save(state(1), "fakes3://b/run.h5")
    clouds.s3.failing = failing
    with pytest.raises(OSError, match=rf"part {failing} is refused.*run\.h5"):
        portackpt.save(LARGE, "fakes3://b/run.h5")
    assert holds(portackpt.load("fakes3://b/run.h5"), 1)
    assert not clouds.s3.unfinished
