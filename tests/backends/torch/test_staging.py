"""The ring's ordering, with copies that happen as late as a GPU is allowed to make them."""

import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import run_python
from support.trees import assert_same, round_trip

import portackpt
from portackpt import _core
from portackpt._backends.torch import staged_reading, staging, writing
from portackpt._file.pieces import pieces as cut

SLOT = 1 << 20


class LateCopier(staging.Copier):
    """A copy is made only when something waits for it."""

    def __init__(self):
        self.queue, self.done, self.buffers = [], 0, []

    @property
    def in_flight(self):
        return len(self.queue) - self.done

    def buffer(self, size):
        self.buffers.append(size)
        return super().buffer(size).fill_(0xA5)

    def copy(self, target, source):
        self.queue.append((target, source))

    def fence(self):
        def wait(count=len(self.queue)):  # noqa: B008
            for target, source in self.queue[self.done : count]:
                staging.Copier().copy(target, source)
            self.done = max(self.done, count)

        return wait


class Watched(io.BytesIO):
    """Notes how many copies were under way during each transfer of tensor data."""

    def __init__(self, copier, data=b""):
        super().__init__(data)
        self.copier, self.in_flight = copier, []
        self.sizes, self.has_read_ahead = [], threading.Event()

    def write(self, data):
        self.in_flight.append(self.copier.in_flight)
        return super().write(data)

    def readinto(self, into):
        self.in_flight.append(self.copier.in_flight)
        self.sizes.append(len(into))
        if sum(self.sizes) >= 3 * SLOT:
            self.has_read_ahead.set()
        return super().readinto(into)


@pytest.fixture
def copier(monkeypatch):
    copier = LateCopier()
    monkeypatch.setattr(staging, "copier_for", lambda tensors: copier)
    monkeypatch.setattr(staged_reading, "SLOT_SIZE", SLOT)
    monkeypatch.setattr(staged_reading, "_RING_READERS", 2)
    monkeypatch.setattr(writing, "SLOT_SIZE", SLOT)
    return copier


def turned(make):
    """Transposed tensors cannot be reached directly, like those on a device."""
    shapes = [(900, 1000), (3, 5), (300_000, 2), (7, 7), (640, 1024)]
    return [make(shape).t() for shape in shapes]


def test_saving_writes_one_buffer_while_the_next_is_being_filled(copier):
    tensors, file = turned(torch.randn), Watched(copier)
    tensors.insert(2, torch.randn(1000))
    portackpt.save(tensors, file)
    assert copier.buffers == [SLOT] * staging.SLOTS
    assert sum(map(bool, file.in_flight)) > len(file.in_flight) / 2
    assert copier.in_flight == 0
    with portackpt.open(io.BytesIO(file.getvalue())) as checkpoint:
        assert all(torch.equal(checkpoint.tensor(str(n)), t) for n, t in enumerate(tensors))


def test_loading_reads_into_one_buffer_while_the_other_is_being_emptied(copier):
    tensors, saved = [t.contiguous() for t in turned(torch.randn)], io.BytesIO()
    portackpt.save(tensors, saved)
    file, target = Watched(copier, saved.getvalue()), turned(torch.zeros)
    portackpt.restore(target, file, verify=False)
    assert copier.buffers == [SLOT] * 4
    assert sum(map(bool, file.in_flight)) > len(file.in_flight) / 2
    assert_same(target, tensors, strides=False)


def test_readers_run_ahead_of_a_copy_that_is_slow(copier):
    """The first copy does not end until the slots after it have been read."""
    tensors, saved = [torch.randn(SLOT // 4) for _ in range(8)], io.BytesIO()
    portackpt.save(tensors, saved)
    file, copy = Watched(copier, saved.getvalue()), copier.copy

    def slow_copy(*pair):
        assert file.has_read_ahead.wait(60)
        copy(*pair)

    copier.copy = slow_copy
    assert_same(portackpt.load(file, dtype=torch.float64), [each.double() for each in tensors])


def test_a_staged_load_works_while_python_is_exiting(file):
    portackpt.save(torch.ones(10 << 20), file)
    code = f"""if True:
        import atexit, portackpt, torch
        load = lambda: print(portackpt.load({str(file)!r}, dtype=torch.float64).sum().item())
        load(), atexit.register(load)"""
    assert run_python("-c", code).stdout.split() == [str(float(10 << 20))] * 2


def test_a_stream_that_may_be_compressed_is_read_in_order(copier):
    class Stream(io.RawIOBase):
        def seekable(self):
            return True

        def readinto(self, into):
            starts.append(saved.tell())
            return saved.readinto(into)

    saved, stream, starts = io.BytesIO(), Stream(), []
    stream.seek, stream.tell = saved.seek, saved.tell
    portackpt.save(torch.ones(4 * SLOT), saved)
    saved.seek(0)
    assert portackpt.load(stream, dtype=torch.float64).sum() == 4 * SLOT
    assert starts[-15:] == sorted(starts[-15:])


def test_bytes_that_fail_their_checksum_never_leave_the_buffer(copier):
    saved = io.BytesIO()
    portackpt.save(torch.ones(SLOT), saved)
    damaged = bytearray(saved.getvalue())
    damaged[4096 + 2 * SLOT + 5] ^= 1
    with pytest.raises(portackpt.CorruptError):
        portackpt.load(io.BytesIO(damaged), dtype=torch.float64)
    assert (len(copier.queue), copier.in_flight) == (2, 0)


@pytest.fixture
def copying_threads(monkeypatch):
    """The threads that copy on the host, each with how many threads torch and the core give it."""
    found, copy = {}, staging.HostCopier.copy

    def noting(*args):
        found[threading.current_thread()] = torch.get_num_threads(), _core.usable_cores()
        copy(*args)

    monkeypatch.setattr(staging.HostCopier, "copy", noting)
    monkeypatch.setattr(staged_reading, "HOST_SLOT_SIZE", 1 << 16)
    return found


def test_readers_convert_alone_and_leave_other_threads_their_numbers(file, copying_threads):
    def numbers():
        return torch.get_num_threads(), _core.usable_cores()

    tensors, before = turned(torch.randn), numbers()
    portackpt.save(tensors, file)
    copying_threads.clear()
    with torch.inference_mode():
        assert_same(portackpt.load(file, dtype=torch.float16), [each.half() for each in tensors])
    assert threading.current_thread() not in copying_threads
    assert set(copying_threads.values()) == {(1, 1)}
    with ThreadPoolExecutor() as pool:
        assert numbers() == pool.submit(numbers).result() == before


def test_what_fits_one_slot_starts_no_thread(file, copying_threads):
    portackpt.save(torch.ones(1 << 14), file)
    assert portackpt.load(file, dtype=torch.float64).sum() == 1 << 14
    assert list(copying_threads) == [threading.current_thread()]


def test_without_openmp_the_caller_converts(file, copying_threads, monkeypatch):
    monkeypatch.setattr(staged_reading.torch_private, "openmp_setters", list)
    monkeypatch.setattr(staged_reading, "SLOT_SIZE", SLOT)
    portackpt.save(tensors := turned(torch.randn), file)
    assert_same(portackpt.load(file, dtype=torch.float16), [each.half() for each in tensors])
    assert list(copying_threads) == [threading.current_thread()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("index", [0, 1, 8191, 20_000, 20_002])
def test_readers_notice_one_value_that_overflows(file, copying_threads, dtype, index):
    values = torch.full((20_003,), torch.finfo(dtype).min, dtype=torch.float64)
    values[index] = -torch.inf
    portackpt.save(values, file, fsync=False)
    assert_same(portackpt.load(file, dtype=dtype), values.to(dtype))
    values[index] = 1e300
    portackpt.save(values, file, fsync=False)
    with pytest.raises(portackpt.MismatchError, match=r"1e\+300"):
        portackpt.load(file, dtype=dtype)


def test_an_error_in_a_reader_reaches_the_caller_and_ends_the_others(file, copying_threads):
    portackpt.save(torch.ones(SLOT), file)
    with open(file, "r+b") as opened:
        opened.seek(SLOT)
        opened.write(b"damage")
    with pytest.raises(portackpt.CorruptError, match="fails its checksum"):
        portackpt.load(file, dtype=torch.float64)
    assert copying_threads
    assert not any(each.is_alive() for each in copying_threads)


@pytest.mark.parametrize(
    ("saved", "own"), list(itertools.permutations([torch.half, torch.float32]))
)
def test_a_lazily_negated_tensor_keeps_the_sign_of_converted_values(file, saved, own):
    portackpt.save([values := torch.randn(20).to(saved)], file)
    portackpt.restore(target := [torch._neg_view(torch.zeros(20, dtype=own))], file)
    assert torch.equal(target[0], values.to(own))


@pytest.mark.parametrize("shape", [(), (0, 3), (50,), (7, 9), (2, 3, 40), (5, 1, 3, 2)])
def test_pieces_cover_a_tensor_in_file_order(shape):
    values = torch.randn(shape)
    pieces = list(cut(shape, 4, 64))
    assert max(piece.size for piece in pieces) <= 64
    assert [p.start for p in pieces] == [0, *itertools.accumulate(p.size for p in pieces)][:-1]
    assert torch.equal(torch.cat([p.of(values).flatten() for p in pieces]), values.flatten())


def test_a_tensor_larger_than_the_ring_passes_through_a_device(accelerator):
    values = torch.randn(3000, 3000).to(accelerator)
    assert_same(round_trip({"x": values, "turned": values[:2000].t()})["x"], values)
