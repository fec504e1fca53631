"""s3fs against a real server. One file, so that the server starts once."""

import asyncio
import errno
import functools
import gc
import os
import signal
import traceback
import types

import fsspec
import pytest
import torch
from support.processes import in_fresh_process, run_python
from support.s3 import BUCKET, KEY, SECRET, s3_server
from support.sharding import grid, save_cut
from support.steps import contents, flip_data, holds, names_in, rewrite, save_steps, state
from support.trees import assert_same

import portackpt

pytestmark = [pytest.mark.slow, pytest.mark.unjudged]

MIB = 1 << 20
LARGE = f"s3://{BUCKET}/large.h5"


@functools.cache
def layers():
    """64 MiB, which is more than one part of an upload."""
    generator = torch.Generator().manual_seed(0)
    return {f"layer{i}": torch.rand(MIB // 4, generator=generator) for i in range(64)}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as system:
        portackpt.save(layers(), LARGE)
        yield system


@pytest.fixture
def folder(s3, tmp_path):
    return f"s3://{BUCKET}/{tmp_path.name}"


@pytest.fixture
def traffic(s3, monkeypatch):
    seen = types.SimpleNamespace(requests=[], bytes=0, now=0, most_at_once=0)
    call = type(s3)._call_s3

    async def counted(self, method, *arguments, **options):
        seen.requests.append(method)
        seen.now += 1
        seen.most_at_once = max(seen.most_at_once, seen.now)
        try:
            await asyncio.sleep(0.05)  # a network's delay
            answer = await call(self, method, *arguments, **options)
        finally:
            seen.now -= 1
        if body := answer.get("Body"):
            answer["Body"] = types.SimpleNamespace(
                read=functools.partial(read, body), close=body.close
            )
        return answer

    async def read(body, *size):
        data = await body.read(*size)
        seen.bytes += len(data)
        return data

    monkeypatch.setattr(type(s3), "_call_s3", counted)
    yield seen
    print(f"{len(seen.requests)} requests, {seen.most_at_once} at once, {seen.bytes:,} bytes")


def unfinished_uploads(s3, url):
    return [each for each in s3.list_multipart_uploads(BUCKET) if url.endswith(each["Key"])]


def test_an_object_has_the_bytes_of_a_local_file(s3, file):
    portackpt.save(layers(), file)
    assert s3.cat_file(LARGE) == file.read_bytes()


def test_a_load_takes_few_requests_at_once_and_each_byte_once(s3, traffic):
    assert_same(portackpt.load(LARGE), layers())
    assert len(traffic.requests) <= 14
    assert traffic.most_at_once >= 4
    assert 64 * MIB < traffic.bytes < 64.1 * MIB


@pytest.mark.parametrize("opened", [False, True])
def test_select_fetches_only_what_it_needs(s3, traffic, opened):
    wanted = {name: layers()[name] for name in ("layer3", "layer40")}
    assert_same(portackpt.load(s3.open(LARGE) if opened else LARGE, select=list(wanted)), wanted)
    assert len(traffic.requests) <= 6
    assert 2 * MIB < traffic.bytes < 2.1 * MIB


def test_listing_fetches_only_the_index(s3, traffic):
    with portackpt.open(LARGE) as checkpoint:
        assert checkpoint.paths() == list(layers())
    assert len(traffic.requests) <= 4
    assert traffic.bytes < 0.1 * MIB


@pytest.mark.parametrize(
    ("cache", "verify", "passes"), [("", True, 2), ("", False, 1), ("simplecache::", True, 1)]
)
def test_restore_fetches_the_data_to_check_and_again_to_fill(s3, traffic, cache, verify, passes):
    target = {name: torch.zeros_like(value) for name, value in layers().items()}
    portackpt.restore(target, cache + LARGE, verify=verify)
    assert_same(target, layers())
    assert traffic.bytes // (64 * MIB) == passes


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("new", [state(2), {"short": 1}])
def test_an_object_that_is_replaced_gives_neither_mixed_bytes_nor_damage(folder, verify, new):
    url = f"{folder}/run.h5"
    portackpt.save(state(1), url)
    with portackpt.open(url, verify=verify) as checkpoint:
        assert checkpoint["first"].eq(1).all()
        portackpt.save(new, url)
        with pytest.raises(OSError, match=r"replaced while it was open.*run\.h5") as raised:
            checkpoint["last"]
    assert raised.value.errno == errno.ESTALE


def test_a_cached_listing_does_not_hide_what_another_client_saved(s3, folder):
    url = f"{folder}/run [1] é.h5"
    portackpt.save({"step": 1}, url)
    s3.ls(folder)
    portackpt.save(state(2), fsspec.open(url, skip_instance_cache=True))
    assert holds(portackpt.load(url), 2)


def save_until(url, how):
    def stop(done, total):
        if done > 56 * MIB:  # the upload has begun
            if how == "exception":
                raise RuntimeError("stop")
            os.kill(os.getpid(), how)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises((RuntimeError, KeyboardInterrupt)):
        portackpt.save(layers(), url, progress=stop)
    gc.collect()


@pytest.mark.parametrize("how", ["exception", signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_upload_leaves_the_old_object(s3, folder, how):
    url = f"{folder}/run.h5"
    portackpt.save({"step": 1}, url)
    if how == signal.SIGKILL:
        with pytest.raises(pytest.fail.Exception, match="status -9"):
            in_fresh_process(save_until, url, how)
    else:
        save_until(url, how)
    assert portackpt.load(url) == {"step": 1}
    assert names_in(folder) == ["run.h5"]
    assert len(unfinished_uploads(s3, url)) == (how == signal.SIGKILL)


def test_credentials_come_from_fsspec_open_or_its_configuration(s3, folder, monkeypatch):
    url, options = f"{folder}/run.h5", {"key": KEY, "secret": SECRET}
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": KEY, "secret": "wrong"})
    with pytest.raises(PermissionError, match=url):
        portackpt.save(state(1), url)
    portackpt.save(state(1), fsspec.open(url, **options))
    with pytest.raises(PermissionError, match=url):
        portackpt.load(url)
    with pytest.raises(PermissionError, match=folder):
        portackpt.CheckpointManager(folder).restore_latest(state(0))
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    assert holds(portackpt.load(url), 1)


def test_storage_options_hold_credentials_and_settings_of_the_upload(s3, folder, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    settings = {"ContentType": "application/x-hdf5", "ChecksumAlgorithm": "CRC32"}
    options = {"key": KEY, "secret": SECRET, "s3_additional_kwargs": settings}
    manager = portackpt.CheckpointManager(folder, storage_options=options)
    manager.save(1, layers())
    assert save_steps(manager, [2]).restore_latest(state(0)) == 2
    assert {s3.info(manager.path(step))["ContentType"] for step in (1, 2)} == {"application/x-hdf5"}
    assert_same(portackpt.load(manager.path(1), storage_options=options), layers())


def test_the_parts_of_a_save_go_at_once(s3, folder, traffic):
    portackpt.save(layers(), f"{folder}/run.h5")
    assert traffic.requests.count("upload_part") == 5
    assert traffic.most_at_once >= 2


def test_a_presigned_url_is_read(s3):
    options = {"config_kwargs": {"signature_version": "s3v4"}}
    assert_same(portackpt.load(fsspec.filesystem("s3", **options).url(LARGE)), layers())


def test_keys_in_a_url_are_not_quoted_as_the_buckets_name(s3):
    with pytest.raises(OSError, match="Invalid bucket name") as raised:
        portackpt.save(1, f"s3://{KEY}:{SECRET}@{BUCKET}/run.h5")
    assert SECRET not in "".join(traceback.format_exception(raised.value, limit=0))


def test_what_is_missing_is_named(s3, folder):
    with pytest.raises(FileNotFoundError, match=f"{folder}/run.h5"):
        portackpt.load(f"{folder}/run.h5")
    assert portackpt.CheckpointManager(folder).restore_latest(state(0)) is None


def test_a_cache_in_front_is_saved_through_and_read(s3, folder):
    portackpt.save(state(1), f"simplecache::{folder}/run.h5")
    assert holds(portackpt.load(f"{folder}/run.h5"), 1)
    assert holds(portackpt.load(f"simplecache::{folder}/run.h5"), 1)


def test_a_sharded_directory_is_saved_and_read_as_one_tree(folder):
    whole = torch.arange(12.0).reshape(4, 3)
    save_cut({"w": whole}, folder, {"w": grid([0, 2, 4], [0, 3])})
    assert_same(portackpt.load(folder), {"w": whole})


def test_a_manager_keeps_skips_and_resumes(folder):
    rules = {"keep_last": 2, "keep_best": 1}
    manager = portackpt.CheckpointManager(folder, **rules)
    assert save_steps(manager, {1: 0.5, 2: 0.1, 3: 0.4, 4: 0.3, 6: 0.2}).steps() == [2, 4, 6]
    rewrite(manager.path(6), flip_data)
    manager, target = portackpt.CheckpointManager(folder, **rules), state(0)
    with pytest.warns(portackpt.PortackptWarning, match="step 6 is damaged"):
        assert manager.restore_latest(target) == 4
    assert holds(target, 4)
    damaged = contents(manager.path(6))
    with pytest.warns(portackpt.PortackptWarning, match="saving step 5 sets aside"):
        save_steps(manager, [5, 7])
    assert contents(f"{folder}/aside-1.step-000000006.h5") == damaged
    assert portackpt.CheckpointManager(folder).steps() == [2, 5, 7]


def test_an_incremental_manager_reads_its_base_once_and_reclaims_it(folder, traffic, monkeypatch):
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "key": KEY, "secret": SECRET}
    tree = {"frozen": torch.randn(MIB), "step": 0}

    def saved(*steps):
        for tree["step"] in steps:
            manager.save(tree["step"], tree)
        return manager.steps()

    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        manager = portackpt.CheckpointManager(folder, 1, incremental=True, storage_options=options)
        assert saved(1, 2, 3, 4) == [1, 4]
        assert 4 * MIB < traffic.bytes < 5 * MIB
        assert_same(portackpt.load(manager.path(4), storage_options=options), tree)
    rewrite(manager.path(1), flip_data)
    with pytest.raises(portackpt.CorruptError, match=f"in the base {manager.path(1)} fails"):
        portackpt.verify(manager.path(4))
    assert saved(5) == [5]
    assert_same(portackpt.load(manager.path(5)), tree)


def test_s3_copies_a_base_that_is_replaced_by_itself(folder, traffic):
    portackpt.save(tree := {"frozen": torch.randn(MIB)}, f"{folder}/last.h5")
    portackpt.save(tree, f"{folder}/best.h5", base=f"{folder}/last.h5")
    portackpt.save(1, f"{folder}/last.h5")
    assert "copy_object" in traffic.requests
    assert traffic.bytes < 5 * MIB
    assert_same(portackpt.load(f"{folder}/best.h5"), tree)


def test_a_program_that_never_waits_finishes_its_upload(folder):
    code = f"import portackpt; portackpt.save_async({{'step': 1}}, '{folder}/run.h5')"
    # With a name to resolve, the client needs a thread pool, which Python ends early.
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    assert "Traceback" not in run_python("-c", code, env={"AWS_ENDPOINT_URL": endpoint}).stderr
    assert portackpt.load(f"{folder}/run.h5") == {"step": 1}


def test_a_forked_worker_reads_from_a_checkpoint_that_its_parent_opened(s3):
    with portackpt.open(LARGE) as checkpoint:
        loader = torch.utils.data.DataLoader(
            ["layer1"],
            collate_fn=lambda names: checkpoint[names[0]],
            num_workers=1,
            multiprocessing_context="fork",
            timeout=60,
        )
        assert_same(next(iter(loader)).clone(), layers()["layer1"])
