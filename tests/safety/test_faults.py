"""System calls that fail, stop short or are refused. Power cuts are in csrc/tests/io."""

import errno
import os
import tempfile
from collections import Counter

import pytest
from safety.generations import MIB, evict, generation, number_of, only_generation
from safety.shim import Rule, spoiled

import portackpt

pytestmark = pytest.mark.unjudged

# If one of these fails, the bytes may not be there.
VITAL = {"pwrite", "pwrite_direct", "fsync", "rename", "open_folder", "fsync_folder"}


def each_call(calls):
    """A name and how many of that name come before it; threads leave no other order."""
    counts = Counter(call.name for call in calls if call.name != "mmap_memory")
    return [(name, skip) for name, count in counts.items() for skip in range(count)]


def fail_each_call_of_a_save(file, number, fsync):
    old, new = generation(1), generation(2, MIB + 99_999)
    portackpt.save(old, file)
    with spoiled() as sound:
        portackpt.save(new, file, fsync=fsync)
    descriptors, endings = len(os.listdir("/proc/self/fd")), {}
    for name, skip in each_call(sound):
        portackpt.save(old, file, fsync=False)
        try:
            with spoiled(Rule(name, skip=skip, times=1, error=number)) as calls:
                portackpt.save(new, file, fsync=fsync)
            ending = "saved"
        except OSError as error:
            ending = "in place" if "the new file is in place" in str(error) else "refused"
            reported = error.errno, error.filename
        assert ending == "saved" or reported == (number, str(file))
        assert only_generation(file) == (1 if ending == "refused" else 2), (name, skip)
        assert len(os.listdir("/proc/self/fd")) == descriptors, (name, skip)
        if any(call.error for call in calls):
            endings[name, skip] = ending
    return endings


@pytest.mark.parametrize("fsync", [True, False])
def test_whichever_call_fails_the_path_holds_the_file_that_the_caller_is_told_of(
    shimmed, file, fsync
):
    endings = shimmed(fail_each_call_of_a_save, file, errno.EIO, fsync)
    print(f"{len(endings)} calls failed in turn: {dict(Counter(endings.values()))}")
    assert {"open", "pwrite", "close", "rename"} <= {name for name, _ in endings}
    assert all(ending != "saved" for (name, _), ending in endings.items() if name in VITAL)
    *_, of_the_file, of_its_lock = sorted(key for key in endings if key[0] == "close")
    assert (endings[of_the_file], endings[of_its_lock]) == ("refused", "saved")
    if fsync:
        assert (endings["fsync", 0], endings["fsync_folder", 0]) == ("refused", "in place")


@pytest.mark.slow
def test_no_call_that_a_signal_interrupts_fails_a_save(shimmed, file):
    assert set(shimmed(fail_each_call_of_a_save, file, errno.EINTR, True).values()) == {"saved"}


def fail_each_call_of_a_load(file, number):
    portackpt.save(generation(1, 8 * MIB), file)
    evict(file)
    with spoiled() as sound:
        portackpt.load(file)
    descriptors, refused = len(os.listdir("/proc/self/fd")), set()
    for name, skip in each_call(sound):
        evict(file)
        try:
            with spoiled(Rule(name, skip=skip, times=1, error=number)):
                assert number_of(portackpt.load(file)) == 1
        except OSError as error:
            refused.add((name, error.errno, error.filename))
        assert len(os.listdir("/proc/self/fd")) == descriptors, (name, skip)
    return refused


@pytest.mark.slow
def test_whichever_call_fails_a_load_gives_the_right_values_or_the_systems_error(shimmed, file):
    refused = shimmed(fail_each_call_of_a_load, file, errno.EIO)
    assert {"open", "pread"} <= {name for name, *_ in refused}
    assert {(number, path) for _, number, path in refused} == {(errno.EIO, str(file))}
    assert not shimmed(fail_each_call_of_a_load, file, errno.EINTR)


def save_and_load(file, rules):
    portackpt.save(generation(1), file)
    with spoiled(*(Rule(name, **how) for name, how in rules.items())) as calls:
        portackpt.save(generation(2, 9 * MIB), file)
        evict(file)
        assert only_generation(file) == 2
    return Counter(call.name for call in calls)


def failing(number, *names):
    return {name: {"error": number} for name in names}


DIRECT = "pwrite_direct", "pread_direct"
QUIRKS = {
    "short transfers": {
        name: {"at_most": 8192 if name in DIRECT else 99_999}
        for name in ("pwrite", "pread", *DIRECT)
    },
    "no direct descriptor": failing(errno.EINVAL, "open_direct"),
    "misaligned for direct transfers": failing(errno.EINVAL, *DIRECT),
    "no direct transfers": failing(errno.EOPNOTSUPP, *DIRECT),
    "memory that cannot be pinned": failing(errno.EFAULT, *DIRECT),
    "direct transfers refused halfway": {n: {"error": errno.EINVAL, "skip": 4} for n in DIRECT},
    "no reserving": failing(errno.EOPNOTSUPP, "fallocate"),
    "no owners or modes": failing(errno.EPERM, "fchown", "fchmod"),
    "no locks": failing(errno.ENOLCK, "fcntl"),
    "no mapping": failing(errno.ENODEV, "mmap"),
    "no syncing of folders": failing(errno.EINVAL, "fsync_folder"),
    "a drop box": failing(errno.EACCES, "open_folder", "opendir"),
    "a container that filters faccessat2": failing(errno.EPERM, "faccessat"),
    "a rename whose reply NFS lost": {"rename": {"error": errno.ENOENT, "works_anyway": True}},
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_of_the_file_system_changes_nothing(shimmed, file, quirk):
    seen = shimmed(save_and_load, file, QUIRKS[quirk])
    if not seen["pwrite_direct"] and set(DIRECT) == set(QUIRKS[quirk]):
        pytest.skip("this file system has no direct I/O to refuse")
    assert seen.keys() & QUIRKS[quirk].keys()


def refusal_of_a_save(file, name, number):
    portackpt.save(generation(1), file)
    with spoiled(Rule(name, error=number)) as calls, pytest.raises(OSError, match="run") as raised:
        portackpt.save(generation(2, 3 * MIB), file)
    assert only_generation(file) == 1
    return str(raised.value), sum(call.name == name for call in calls)


@pytest.mark.parametrize(
    ("name", "number", "words"),
    [
        ("fsync", errno.EINVAL, "save with fsync turned off"),
        ("rename", errno.EBUSY, "mount its folder instead"),
        ("faccessat", errno.EACCES, "Permission denied"),
        ("close_direct", errno.EDQUOT, "quota"),
    ],
)
def test_a_refusal_keeps_the_old_file_and_says_why(shimmed, file, name, number, words):
    assert words in shimmed(refusal_of_a_save, file, name, number)[0]


def save_where_nothing_can_be_synced(file):
    with spoiled(Rule("fsync", error=errno.EINVAL)):
        with pytest.raises(OSError, match="save with fsync turned off"):
            portackpt.save(generation(1), file)
        portackpt.save(generation(1), file, fsync=False)
    return only_generation(file)


def test_a_file_system_that_cannot_sync_takes_a_save_without_fsync(shimmed, file):
    assert shimmed(save_where_nothing_can_be_synced, file) == 1


def test_a_failed_sync_is_not_tried_again_since_that_would_hide_the_loss(shimmed, file):
    assert shimmed(refusal_of_a_save, file, "fsync", errno.EIO)[1] == 1


def map_where_nothing_can_be(file):
    portackpt.save(generation(1), file)
    with spoiled(Rule("mmap", error=errno.ENODEV)), pytest.raises(OSError, match="run") as raised:
        portackpt.load(file, mmap=True)
    return str(raised.value)


def test_a_file_that_cannot_be_mapped_says_so(shimmed, file):
    assert "cannot be mapped, so read it instead" in shimmed(map_where_nothing_can_be, file)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_file_without_a_name_and_a_pipe_are_refused_with_the_remedy(tmp_path):
    with (
        tempfile.TemporaryFile(dir=tmp_path) as nameless,
        pytest.raises(FileNotFoundError, match="pass the open file"),
    ):
        portackpt.save(1, f"/proc/self/fd/{nameless.fileno()}")
    assert not os.listdir(tmp_path)
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"), pytest.raises(OSError, match="as an open file"):
        portackpt.load(f"/proc/self/fd/{reading}")
