"""`compress=True` through each way to write and to read. h5py examines every file too."""

import gzip
import io
import json
import os
import threading

import fsspec
import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from support.stores import ObjectStore
from support.trees import assert_same

import portackpt
from portackpt import CorruptError, UnsupportedError
from portackpt.__main__ import main


def weights(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * 0.03).to(dtype)


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8)


def tree():
    return {"w": weights(701, 500), "v": weights(3, 70_001, dtype=torch.float32), "step": 3}


def compressed_in(file):
    with h5py.File(file) as opened:
        return {name for name, each in opened.items() if getattr(each, "compression", None)}


def chunks_of(file, path):
    with h5py.File(file) as opened:
        dataset = opened[path].id
        return [dataset.get_chunk_info(n) for n in range(dataset.get_num_chunks())]


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


def test_every_kind_of_value_keeps_its_bits(file):
    special = torch.tensor([float("nan"), -0.0, float("inf"), 1e-45]).repeat(9000)
    saved = {
        **{
            str(dtype): weights(40_000, dtype=torch.float32).mul(300).to(dtype)
            for dtype in (torch.int8, torch.float16, torch.int32, torch.int64, torch.complex128)
        },
        "fp8": weights(70_000).to(torch.float8_e4m3fn),
        "mask": torch.rand(300, 300) < 0.1,
        "special": special,
        "transposed": weights(300, 500).t(),
        "long rows": weights(2, 3, 131_073),
        "array": np.arange(50_000.0).astype(ml_dtypes.bfloat16),
        "strided": np.arange(100_000)[::2],
        "list": list(range(20_000)),
        "bytes": b"abc" * 20_000,
    }
    portackpt.save(saved, file, compress=True)
    assert compressed_in(file) == set(saved)
    assert_same(portackpt.load(file), saved, strides=False)


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.68), (torch.float32, 0.85)])
def test_weights_shrink(file, dtype, most):
    saved = weights(1000, 1000, dtype=dtype)
    portackpt.save({"w": saved}, file, compress=True)
    assert file.stat().st_size <= most * saved.nbytes


def test_what_gains_nothing_is_stored_as_without_compression(tmp_path):
    saved = {
        "noise": noise(1 << 20),
        "small": weights(1000),
        "text": "x" * 9000,
        "empty": weights(0),
    }
    portackpt.save(saved, tmp_path / "plain.h5")
    portackpt.save(saved, tmp_path / "asked.h5", compress=True)
    assert (tmp_path / "asked.h5").read_bytes() == (tmp_path / "plain.h5").read_bytes()


def test_a_buffer_that_is_half_full_of_noise_takes_half_the_room(file):
    saved = {"frames": torch.cat([noise(2 << 20), torch.zeros(2 << 20, dtype=torch.uint8)])}
    portackpt.save(saved, file, compress=True)
    assert file.stat().st_size < 0.51 * saved["frames"].nbytes
    assert_same(portackpt.load(file), saved)


@pytest.mark.unjudged
def test_noise_that_comes_in_pieces_hardly_grows(file):
    saved = {"noise": noise(9 << 20).view(-1, 1024).t()}
    portackpt.save(saved, file, compress=True)
    assert compressed_in(file) == {"noise"}
    assert file.stat().st_size < 1.005 * saved["noise"].nbytes
    assert torch.equal(portackpt.load(file)["noise"], saved["noise"])


@pytest.mark.unjudged
def test_many_rounds_of_chunks_report_each_byte_once(file):
    block = weights(1 << 20)
    saved = {str(n): block.roll(n) if n % 8 else noise(1 << 20) for n in range(40)}
    total, seen = sum(each.nbytes for each in saved.values()), []
    portackpt.save(saved, file, compress=True, progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen)
    assert seen[-1] == (total, total)
    loaded = portackpt.load(file, progress=lambda *pair: seen.append(pair))
    assert seen[-1] == (total, total)
    assert all(torch.equal(loaded[key], saved[key]) for key in saved)


def to_pipe(saved, folder):
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb") as sink:
        got = []
        thread = threading.Thread(target=lambda: got.append(source.read()))
        thread.start()
        with sink:
            portackpt.save(saved, sink, compress=True)
        thread.join()
    return got[0]


def to_gzip(saved, folder):
    with gzip.GzipFile(fileobj=(held := io.BytesIO()), mode="wb", compresslevel=0) as sink:
        portackpt.save(saved, sink, compress=True)
    return gzip.decompress(held.getvalue())


def to_url(saved, folder):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    portackpt.save(saved, f"objects://{folder.name}/run.h5", compress=True)
    assert_same(portackpt.load(f"objects://{folder.name}/run.h5"), saved)
    return fsspec.filesystem("objects").objects[f"{folder.name}/run.h5"]


def in_background(saved, folder):
    done = portackpt.save_async(saved, folder / "later.h5", compress=True)
    saved["w"].zero_()
    done.result()
    return (folder / "later.h5").read_bytes()


def by_converting(saved, folder):
    portackpt.save(saved, folder / "plain.h5")
    main(["convert", str(folder / "plain.h5"), str(folder / "small.h5"), "--compress"])
    portackpt.convert(folder / "small.h5", folder / "again.h5")
    assert (folder / "again.h5").read_bytes() == (folder / "plain.h5").read_bytes()
    portackpt.convert(folder / "small.h5", f"memory://{folder.name}.h5", compress=True)
    assert (
        fsspec.filesystem("memory").cat(f"{folder.name}.h5") == (folder / "small.h5").read_bytes()
    )
    return (folder / "small.h5").read_bytes()


@pytest.mark.parametrize("write", [to_pipe, to_gzip, to_url, in_background, by_converting])
def test_every_destination_gets_the_same_bytes(file, write):
    portackpt.save(saved := tree(), file, compress=True)
    assert compressed_in(file) == {"w", "v"}
    assert write(saved, file.parent) == file.read_bytes()


def test_a_writer_compresses_each_tensor_as_it_is_added(file):
    saved = tree()
    with portackpt.Writer(file, compress=True) as writer:
        for key, value in saved.items():
            writer.add(key, copy := portackpt.clone(value))
            if key != "step":
                copy.zero_()
    assert compressed_in(file) == {"w", "v"}
    assert_same(portackpt.load(file), saved)


def test_a_tensor_that_changes_between_the_two_passes_of_an_upload_fails_it():
    saved = tree()

    def change(done, total):
        saved["v"].zero_()

    portackpt.save({"old": 1}, url := "memory://changing.h5")
    saved = {"t": weights(2100, 2100).t(), **saved}  # this one is written first, in pieces
    with pytest.raises(UnsupportedError, match=r"changing\.h5: the tensors changed.*save_async"):
        portackpt.save(saved, url, compress=True, progress=lambda d, t: d and change(d, t))
    assert portackpt.load(url) == {"old": 1}


def test_only_a_checkpoint_can_be_compressed(file):
    portackpt.save(tree(), file)
    with pytest.raises(UnsupportedError, match=r"run\.pt: only a portackpt checkpoint.*\.h5"):
        portackpt.convert(file, file.with_suffix(".pt"), compress=True)


def test_every_way_to_read_gives_the_values(file):
    portackpt.save(saved := tree(), file, compress=True)
    for options in ({"mmap": True}, {"verify": False}, {"mmap": True, "verify": False}):
        assert_same(portackpt.load(file, **options), saved)
    for dtype in (torch.bfloat16, torch.float16):
        assert torch.equal(portackpt.load(file, dtype=dtype)["v"], saved["v"].to(dtype))
    target = {"w": torch.zeros(500, 701).t(), "v": torch.zeros(3, 70_001), "step": 0}
    portackpt.restore(target, file)
    assert torch.equal(target["w"], saved["w"].float())
    assert torch.equal(target["v"], saved["v"])
    with portackpt.open(file) as opened:
        for index in (np.s_[233:235], np.s_[700], np.s_[::97, 3:9], np.s_[5, 499]):
            assert torch.equal(opened.tensor("w", index), saved["w"][index])


def test_a_device_saves_and_loads_compressed_tensors(accelerator, file):
    saved = tree()
    portackpt.save({key: saved[key].to(accelerator) for key in "wv"}, file, compress=True)
    assert compressed_in(file) == {"w", "v"}
    for key, loaded in portackpt.load(file).items():
        assert str(loaded.device) == accelerator
        assert torch.equal(loaded.cpu(), saved[key])


def test_a_slice_or_a_selection_reads_only_its_own_chunks(file):
    portackpt.save(saved := tree(), file, compress=True)
    first, second, third = chunks_of(file, "w")
    for chunk in (first, third):
        flip(file, chunk.byte_offset + chunk.size // 2)
    assert torch.equal(portackpt.load(file, select="v")["v"], saved["v"])
    start, end = second.chunk_offset[0], third.chunk_offset[0]
    with portackpt.open(file) as opened:
        assert torch.equal(opened.tensor("w", np.s_[start:end]), saved["w"][start:end])
        for row in (start - 1, end):
            with pytest.raises(CorruptError, match="the data of w fails its checksum"):
                opened.tensor("w", row)


@pytest.mark.parametrize("where", [0, 9, 0.5, -1, 1.0])
def test_damage_anywhere_in_a_chunk_changes_no_target(file, where):
    """The last two are in the stream's own checksum, and in the sizes of the lanes after it."""
    portackpt.save(tree(), file, compress=True)
    chunk = chunks_of(file, "v")[-1]
    at = int(where * chunk.size) if isinstance(where, float) else where % chunk.size
    flip(file, chunk.byte_offset + at)
    target = tree()
    before = portackpt.clone(target)
    with pytest.raises(CorruptError, match=r"run\.h5: the data of v fails") as raised:
        portackpt.restore(target, file)
    assert_same(target, before)
    assert "verify=False" not in str(raised.value)
    with pytest.raises(CorruptError, match="the data of v fails"):
        portackpt.load(file, verify=False)


def test_inspect_shows_the_stored_size(file, capsys):
    portackpt.save(tree(), file, compress=True)
    streams = {key: sum(chunk.size for chunk in chunks_of(file, key)) for key in "wv"}
    main(["inspect", str(file)])
    assert f"1.5 MB, stored in {sum(streams.values()) / 1e6:.1f} MB" in capsys.readouterr().out
    main(["inspect", str(file), "--json"])
    entries = {each["path"]: each for each in json.loads(capsys.readouterr().out)["entries"]}
    for key, size in streams.items():
        assert entries[key]["stored_nbytes"] == pytest.approx(size, rel=0.001)


@pytest.mark.slow
def test_an_edit_with_h5py_is_noticed_and_can_be_accepted(file):
    portackpt.save(saved := tree(), file, compress=True)
    with h5py.File(file, "r+") as opened:
        opened["v"][1, :50_000] = saved["v"][1, :50_000] = 7
    with pytest.raises(CorruptError, match="the data of v was edited"):
        portackpt.convert(file, mended := file.with_name("mended.h5"))
    portackpt.convert(file, mended, accept_edits=True)
    assert_same(portackpt.load(mended), saved)
