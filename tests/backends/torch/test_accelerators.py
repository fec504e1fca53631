"""What only a GPU brings. Each is tested with stand-ins, and with CUDA where there is one."""

import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.processes import in_fresh_process, with_simulated_device
from support.trees import assert_same, round_trip
from torch import nn

import portackpt
from portackpt._backends.torch import layout, pinning, staging
from portackpt._file import snapshot
from portackpt._storage import buffers, pending

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@contextlib.contextmanager
def streams_on(device):
    """The simulated device gets a stream, on which each copy waits until an event is waited for.

    As in torch, a host buffer is conjugated or negated at once, before its bytes have landed.
    """
    if not device.startswith("sim"):
        yield
        return
    queue, copy_values = [], layout.copy_values

    def copy(target, source, *, non_blocking=False):
        if non_blocking:
            queue.append((target, source))
        else:
            copy_values(target, source)

    def synchronize():
        while queue:
            target, source = queue.pop(0)
            if target.is_cpu != source.is_cpu:
                assert target.dtype == source.dtype
                assert not any(t.is_conj() or t.is_neg() for t in (target, source))
            copy_values(target, source)

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=synchronize))
    module = SimpleNamespace(current_stream=lambda _: stream)
    with (
        mock.patch.object(staging, "WITH_STREAMS", ("sim",)),
        mock.patch.object(pinning, "from_torch", lambda size: torch.ones(size, dtype=torch.uint8)),
        mock.patch.object(torch, "get_device_module", return_value=module),
        mock.patch.object(layout, "copy_values", copy),
    ):
        yield
    assert not queue


def test_tensors_of_every_form_cross_on_the_stream(accelerator, file):
    host = [torch.randn(3000, 3000), torch.randn(40, 30).t(), torch.arange(5)]
    tensors = [each.to(accelerator) for each in host]
    with streams_on(accelerator):
        portackpt.save_async(tensors, file).result()
        loaded = round_trip(portackpt.load(file), dtype=torch.float16)
    assert {str(each.device) for each in loaded} == {accelerator}
    expected = [host[0].half(), host[1].half(), host[2]]
    assert_same([each.cpu() for each in loaded], expected, strides=False)


@pytest.mark.parametrize("in_background", [False, True])
def test_conjugate_and_negative_views_are_resolved_on_the_device(accelerator, file, in_background):
    host = torch.randn(1 << 20, dtype=torch.complex64)
    values = host.to(accelerator)
    views, target = [values.conj()], host.to(accelerator).zero_()
    views += [-values if accelerator == "sim:0" else torch._neg_view(values)]  # it has no such view
    with streams_on(accelerator):
        portackpt.save_async(views, file).result() if in_background else portackpt.save(views, file)
        portackpt.restore([target.conj()], file, select="0")
    assert_same(portackpt.load(file, device="cpu"), [host.conj().resolve_conj(), -host])
    assert torch.equal(target.cpu(), host)


class Runtime:
    """CUDA's two calls for pinning."""

    def __init__(self, status=0):
        self.status, self.pinned, self.asked = status, {}, []

    def cudaHostRegister(self, address, size, flags):
        self.asked.append(size)
        self.pinned.update({} if self.status else {address: size})
        return self.status

    def cudaHostUnregister(self, address):
        del self.pinned[address]


def succeeds_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("status", [0, 2], ids=["pinned", "refused"])
def test_a_snapshot_pins_what_it_needs_and_only_its_own_process_unpins(file, status):
    with_simulated_device(_pins, "sim:0", file, status)


def _pins(device, file, status):
    runtime, tensor = Runtime(status), torch.randn(5 << 18)
    expected = [] if status else [tensor.nbytes]
    with mock.patch.object(pinning, "_runtime_of", return_value=runtime):
        portackpt.save_async(tensor.to(device), file).result()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        assert list(runtime.pinned.values()) == expected
        assert succeeds_in_a_child(
            lambda: gc.collect() >= 0 and list(runtime.pinned.values()) == expected
        )
        pending.queue.buffers = buffers.IdleBuffers()
        gc.collect()
        assert not runtime.pinned
    assert torch.equal(portackpt.load(file, device="cpu"), tensor)


@contextlib.contextmanager
def saving_in_the_background():
    """The runtime, and a function that makes saves of these sizes, all under way at once."""

    def save(*sizes, device="sim:0"):
        values, let_go = [torch.randn(size // 4) for size in sizes], threading.Event()
        files = [io.BytesIO() for _ in sizes]
        futures = [
            portackpt.save_async(each.to(device), file, progress=lambda *_: let_go.wait())
            for each, file in zip(values, files, strict=True)
        ]
        let_go.set()
        for future, file, expected in zip(futures, files, values, strict=True):
            future.result()
            assert torch.equal(portackpt.load(io.BytesIO(file.getvalue()), device="cpu"), expected)

    with mock.patch.object(pinning, "_runtime_of", return_value=(runtime := Runtime())):
        yield runtime, save


LARGE = 1 << 16


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "at once"])
@pytest.mark.parametrize("other", [LARGE // 16, LARGE * 3 // 4])
def test_saves_that_alternate_between_two_sizes_pin_once(other, overlap):
    with_simulated_device(_alternates, other, overlap)


def _alternates(other, overlap):
    with saving_in_the_background() as (runtime, save):
        for _ in range(12):
            for sizes in [(other, LARGE)] if overlap else [(other,), (LARGE,)]:
                save(*sizes)
    assert runtime.asked == [other, LARGE]


def test_memory_that_recent_saves_did_not_need_is_unpinned():
    with_simulated_device(_lets_go)


def _lets_go():
    with saving_in_the_background() as (runtime, save):
        for size in (LARGE // 2, LARGE * 3 // 4, LARGE):
            save(size)
            assert list(runtime.pinned.values()) == [size]
        save(LARGE, LARGE)
        for _ in range(9):
            save(LARGE)
        assert list(runtime.pinned.values()) == [LARGE]
        for _ in range(9):
            save(1024)
        assert list(runtime.pinned.values()) == [1024]


def test_a_buffer_of_host_tensors_is_pinned_once_a_device_needs_it():
    with_simulated_device(_pins_late)


def _pins_late():
    with saving_in_the_background() as (runtime, save):
        save(LARGE, device="cpu")
        assert not runtime.asked
        for device in ("sim:0", "cpu", "sim:0"):
            save(LARGE, device=device)
        assert runtime.asked == list(runtime.pinned.values()) == [LARGE]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("can_wipe", [True, False])
def test_a_fork_neither_copies_a_snapshot_nor_disturbs_its_save(file, can_wipe):
    with_simulated_device(_forks, file, can_wipe)


def is_copied_by_a_fork(address):
    """Once pinned, that is. The kernel's flags stand for "shared" and "wipe on fork"."""
    with open("/proc/self/smaps") as lines:
        for first, *rest in map(str.split, lines):
            if not first.endswith(":"):
                begin, end = (int(each, 16) for each in first.split("-"))
            elif first == "VmFlags:" and begin <= address < end:
                return not {"sh", "wf"} & set(rest)
    raise LookupError("it is not mapped")


def _forks(file, can_wipe):
    values, let_go = torch.randn(LARGE // 4), threading.Event()
    torch.set_num_threads(1)  # OpenMP cannot fork
    if not can_wipe:
        snapshot._WIPE_ON_FORK = -1  # which the kernel refuses, as an old one does the real value
    with saving_in_the_background() as (runtime, save):
        save(LARGE, LARGE)
        future = portackpt.save_async(values.to("sim:0"), file, progress=lambda *_: let_go.wait())
        idle = weakref.ref(spare := pending.queue.buffers.take(LARGE))
        pending.queue.buffers.keep(spare)
        (busy,) = set(runtime.pinned) - {spare.ctypes.data}
        del spare

        def saves_its_own():
            save(LARGE, LARGE)
            gc.collect()
            expected = bytes(LARGE) if is_wiped else values.numpy().tobytes()
            return idle() is None and ctypes.string_at(busy, LARGE) == expected

        try:
            assert not any(map(is_copied_by_a_fork, runtime.pinned))
            is_wiped = succeeds_in_a_child(lambda: not any(ctypes.string_at(busy, LARGE)))
            assert can_wipe or not is_wiped
            assert succeeds_in_a_child(saves_its_own)
        finally:
            let_go.set()
        future.result()
    assert torch.equal(portackpt.load(file, device="cpu"), values)


def test_a_snapshot_of_cuda_tensors_is_pinned_and_a_loader_can_fork(cuda, file, monkeypatch):
    monkeypatch.setattr(pending.queue, "buffers", buffers.IdleBuffers())
    portackpt.save_async(tensor := torch.randn(5 << 18, device=cuda), file).result()
    buffer = torch.from_numpy(pending.queue.buffers.take(tensor.nbytes))
    assert (buffer.is_pinned(), buffer.nbytes) == (True, tensor.nbytes)
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    assert [each.item() for each in loader] == [0, 1, 2, 3]


class Cuda:
    """As torch's module: before it starts it queues states, and then applies a seed over them."""

    def __init__(self, used=(), streams=None):
        self.used, self.streams = used, streams

    def device_count(self):
        return 3

    def is_initialized(self):
        return self.streams is not None

    def init(self):
        self.streams = self.streams or dict.fromkeys(("cuda:0", "cuda:1", "cuda:2"), 0)

    def memory_allocated(self, name):
        return name in self.used

    def get_rng_state(self, name):
        return torch.tensor([self.streams[name]], dtype=torch.uint8)

    def set_rng_state(self, state, name):
        if self.streams is not None:
            self.streams[name] = state.item()


def resumed_streams(file, cuda):
    with mock.patch.object(
        torch, "cuda", Cuda(["cuda:0"], {"cuda:0": 7, "cuda:1": 8, "cuda:2": 9})
    ):
        state = portackpt.RNG().state_dict()
    portackpt.save(state, file)
    state = portackpt.load(file)
    with mock.patch.object(torch, "cuda", cuda):
        portackpt.RNG().load_state_dict(state)
    cuda.init()
    return cuda.streams


def test_a_stream_is_set_on_a_device_that_has_not_started(file):
    assert resumed_streams(file, Cuda())["cuda:0"] == 7


def test_a_stream_follows_the_run_to_another_device(file):
    (cuda := Cuda(["cuda:1"])).init()
    assert resumed_streams(file, cuda)["cuda:1"] == 7


def drawn(file, device, saves):
    torch.manual_seed(0)
    held = torch.rand(9, device=device) if saves or device != "cuda:0" else None
    (portackpt.save if saves else portackpt.restore)(portackpt.RNG(), file)
    del held
    return torch.rand(4, device=device).tolist()


@pytest.mark.parametrize("other", ["cuda:0", pytest.param("cuda:1", marks=two_gpus)])
def test_cudas_stream_goes_on_in_a_new_process(cuda, file, other):
    expected = in_fresh_process(drawn, file, cuda, True)
    assert in_fresh_process(drawn, file, other, False) == expected


def loaded_on_the_cpu(file):
    with mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
        model = portackpt.load(file, device="cpu")
    asked = {str(call.kwargs.get("device", "cpu")) for call in empty.call_args_list}
    return str(model.device), asked - {"cpu"}, torch.cuda.is_initialized()


def test_loading_onto_the_cpu_does_not_start_the_saved_device(file):
    model = nn.Linear(2, 2)
    model.device = torch.device("cuda:0")
    portackpt.save(model, file)
    assert in_fresh_process(loaded_on_the_cpu, file) == ("cpu", set(), False)


def test_loading_cuda_tensors_onto_the_cpu_does_not_start_cuda(cuda, file):
    model = nn.Linear(2, 2, device=cuda)
    model.device = torch.device(cuda)
    portackpt.save(model, file)
    assert in_fresh_process(loaded_on_the_cpu, file) == ("cpu", set(), False)


def refuses_float64(file, device):
    portackpt.save({"a": torch.ones(2), "b": torch.ones(2, dtype=torch.float64)}, file)
    with pytest.raises(portackpt.DeviceError, match=f"b is float64, which {device} cannot hold"):
        portackpt.load(file, device=device)
    assert portackpt.load(file, device={"": device, "b": "cpu"})["b"].is_cpu
    assert str(portackpt.load(file, device=device, dtype=torch.float32)["b"].device) == device


def _without_float64(file):
    def empty(*shape, dtype=None, device="cpu", make=torch.empty, **options):
        if dtype == torch.float64 and str(device) != "cpu":
            raise TypeError("this device has no float64")
        return make(*shape, dtype=dtype, device=device, **options)

    with mock.patch.object(torch, "empty", empty):
        refuses_float64(file, "sim:0")


def test_a_dtype_that_the_device_lacks_is_an_error_with_the_path(file):
    with_simulated_device(_without_float64, file)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
def test_mps_refuses_float64(file):
    refuses_float64(file, "mps:0")
