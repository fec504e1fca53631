"""What goes wrong with checkpoint files elsewhere, each case as it was reported there."""

import errno
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safety.generations import MIB, generation, number_of, only_generation
from safety.shim import IN_MEMORY, ON_DISK, Rule, spoiled
from support.processes import TIMEOUT, in_fresh_process

import portackpt

pytestmark = pytest.mark.unjudged


def save_and_die(file):
    portackpt.save(
        generation(2, MIB), file, progress=lambda *_: signal.raise_signal(signal.SIGKILL)
    )


def test_being_killed_while_overwriting_the_only_checkpoint_leaves_it_whole(file):
    """test_kills.py does this at random moments."""
    portackpt.save(generation(1), file)
    with pytest.raises(pytest.fail.Exception, match="died with the status -9"):
        in_fresh_process(save_and_die, file)
    assert number_of(portackpt.load(file)) == 1


def save_with_little_room(file):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(OSError, match=r"run\.h5") as raised:
        portackpt.save(generation(2, MIB), file)
    return raised.value.errno


def test_running_out_of_room_is_the_systems_error_and_leaves_only_the_old_file(file):
    portackpt.save(generation(1), file)
    assert in_fresh_process(save_with_little_room, file) == errno.EFBIG
    assert only_generation(file) == 1


def save_to_a_disk_that_fills(file, call, skip, fsync):
    rules = Rule(call, skip=skip, error=errno.ENOSPC), Rule("open_direct", error=errno.EINVAL)
    with spoiled(*rules), pytest.raises(OSError, match=r"No space left.*run\.h5"):
        portackpt.save(generation(2, 4 * MIB), file, fsync=fsync)


@pytest.mark.parametrize(
    ("call", "skip", "fsync"),
    [("fallocate", 0, True), ("pwrite", 2, True), ("pwrite", 2, False), ("fsync", 0, True)],
)
def test_a_disk_that_fills_at_any_stage_leaves_only_the_old_file(shimmed, file, call, skip, fsync):
    portackpt.save(generation(1), file)
    shimmed(save_to_a_disk_that_fills, file, call, skip, fsync)
    assert only_generation(file) == 1


def test_mapped_tensors_stay_valid_when_their_file_is_saved_over_and_deleted(file):
    portackpt.save(generation(1, MIB), file)
    mapped = portackpt.load(file, mmap=True)
    portackpt.save(mapped, file)
    assert only_generation(file) == 1
    portackpt.save(None, file)
    file.unlink()
    assert number_of(mapped) == 1


def layers():
    """32 MiB, in tensors that would each be a small read."""
    return [torch.full((8192,), number) for number in range(512)]


DISKS = {
    "local": {"mincore": {"answer": ON_DISK}},
    "NFS": {"mincore": {"answer": ON_DISK}, "fstatfs": {"answer": 0x6969}},
    # As Linux treats a process that may only read the file.
    "hiding its cache": {"mincore": {"answer": IN_MEMORY}, "preadv2": {"error": errno.EAGAIN}},
    "FUSE without a cache": {
        "fstatfs": {"answer": 0x65735546},
        "mmap": {"error": errno.ENODEV},
        "preadv2": {"error": errno.EOPNOTSUPP},
    },
}


def load_from_a_slow_disk(file, disk, copies=1):
    portackpt.save(tree := [tensor for _ in range(copies) for tensor in layers()], file)
    rules = [Rule(name, **how) for name, how in DISKS[disk].items()]
    rules += [Rule("pread", skip=3, delay_ms=200), Rule("pread_direct", delay_ms=200)]
    with spoiled(*rules) as calls:
        assert all(map(torch.equal, portackpt.load(file), tree))
    reads = [call for call in calls if call.name in ("pread", "pread_direct")]
    return len(reads), max(call.running for call in reads)


@pytest.mark.parametrize("disk", DISKS)
def test_a_disk_where_each_request_is_slow_gets_few_large_reads_in_parallel(shimmed, file, disk):
    reads, at_once = shimmed(load_from_a_slow_disk, file, disk)
    assert reads <= (16 if "fstatfs" in DISKS[disk] else 44)
    assert at_once >= 4


@pytest.mark.unjudged
def test_a_large_load_stops_relying_on_readahead_where_each_request_is_slow(shimmed, file):
    reads, at_once = shimmed(load_from_a_slow_disk, file, "local", 5)
    assert reads <= file.stat().st_size / (2 * MIB)
    assert at_once >= 4


class Distant(MemoryFileSystem):
    """Answers no large request until four of them wait."""

    protocol = "distant"
    cachable = False

    def __init__(self):
        super().__init__()
        self.sizes, self._lock, self._enough = [], threading.Lock(), threading.Event()

    def cat_file(self, path, start=None, end=None, **options):
        with self._lock:
            self.sizes.append(end - start)
            if sum(size >= MIB for size in self.sizes) >= 4:
                self._enough.set()
        assert end - start < MIB or self._enough.wait(TIMEOUT / 10)
        return super().cat_file(path, start, end)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}], ids=["in place", "staged"])
def test_a_url_gets_few_large_reads_in_parallel(tmp_path, options):
    system, path = Distant(), f"/{tmp_path.name}/run.h5"
    portackpt.save(tree := [tensor.double() for tensor in layers()], f"memory://{path}")
    loaded = portackpt.load(fsspec.core.OpenFile(system, path), **options)
    system.rm(path)
    assert all(torch.equal(one.double(), other) for one, other in zip(loaded, tree, strict=True))
    assert len(system.sizes) <= 16


def test_a_new_file_has_the_usual_mode_and_an_old_one_keeps_its_own(file):
    before = os.umask(0o022)
    try:
        portackpt.save(1, file)
        assert file.stat().st_mode & 0o777 == 0o644
        file.chmod(0o660)
        portackpt.save(2, file)
        assert file.stat().st_mode & 0o777 == 0o660
    finally:
        os.umask(before)


def test_a_replaced_file_keeps_its_owner_and_group(file):
    portackpt.save(1, file)
    try:
        os.chown(file, 4321, 8765)
    except OSError:
        pytest.skip("only root can give a file away")
    portackpt.save(2, file)
    assert (file.stat().st_uid, file.stat().st_gid) == (4321, 8765)


def read_beside_a_writer(file):
    portackpt.save(generation(0, MIB), file)
    no_locks = Rule("flock", error=errno.ENOLCK), Rule("fcntl", error=errno.ENOLCK)

    def write():
        for number in range(1, 21):
            portackpt.save(generation(number, MIB), file, fsync=False)

    def read(mmap):
        seen = []
        while not seen or (not writing.done() and len(seen) < 100):
            seen.append(number_of(portackpt.load(file, mmap=mmap)))
        return seen

    with spoiled(*no_locks) as calls, ThreadPoolExecutor(7) as pool:
        writing = pool.submit(write)
        histories = list(pool.map(read, [False, True] * 3))
    writing.result()
    return histories, [call for call in calls if call.error]


def test_many_readers_and_one_writer_need_no_locks(shimmed, file):
    histories, locks = shimmed(read_beside_a_writer, file)
    assert all(seen == sorted(seen) for seen in histories)
    assert len(locks) == 20  # each save tries one, for its temporary file
    assert only_generation(file) == 20


@pytest.mark.parametrize(
    ("dataset", "error", "words"),
    [
        ({"shape": (4,), "external": [("other", 0, 4)]}, portackpt.UnsupportedError, "external"),
        ({"shape": (2**20, 2**20), "chunks": (64, 64)}, portackpt.LimitError, "declares"),
    ],
    ids=["stored in another file", "a terabyte"],
)
def test_a_dataset_that_the_file_does_not_hold_is_refused(file, dataset, error, words):
    """file/foreign/test_refusals.py has the rest of the kind, and test_limits.py sealed files."""
    with h5py.File(file, "w") as out:
        out.create_dataset("x", dtype="u1", **dataset)
    with pytest.raises(portackpt.FormatError, match="no portackpt seal"):
        portackpt.load(file)
    with pytest.raises(error, match=rf"run\.h5: x .*{words}"):
        portackpt.load(file, foreign=True)
