"""The core on other processors and systems, cross-compiled and emulated."""

import functools

import pytest
from native import samples
from native.builds import ROOT, build_library, run
from support.outside import need_program

import portackpt


def cross_build(name):
    return build_library(name, CMAKE_TOOLCHAIN_FILE=ROOT / f"cmake/toolchains/{name}.cmake")


@pytest.fixture(scope="module")
def aarch64():
    need_program("aarch64-linux-gnu-g++")
    emulator = [need_program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
    folder = cross_build("aarch64")
    return lambda name, *arguments, **more: run(*emulator, folder / name, *arguments, **more)


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    need_program("x86_64-w64-mingw32-g++-posix")
    wine, folder = need_program("wine"), cross_build("windows")
    in_wine = functools.partial(
        run,
        LC_ALL="C.UTF-8",
        WINEPREFIX=tmp_path_factory.mktemp("wine"),  # not in the checkout: it links to /
        WINEDEBUG="-all",
        WINEDLLOVERRIDES="mscoree,mshtml=",  # or Wine offers to download them
    )
    yield lambda name, *arguments, **more: in_wine(wine, folder / f"{name}.exe", *arguments, **more)
    in_wine(need_program("wineserver"), "--wait")


@pytest.fixture(params=["aarch64", "windows"])
def platform(request, tmp_path, monkeypatch):
    """Runs a test program there, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[{}, {"PORTACKPT_PORTABLE_CRC": 1}], ids=["hardware", "portable"])
def crc(request):
    return request.param


def test_the_cores_tests_pass(platform, crc):
    lines = platform("core_tests", **crc).splitlines()
    assert lines[0].removeprefix("CRC32C kernel: ") in (
        ["portable"] if crc else ["armv8", "sse4.2"]
    )
    assert lines[-1].endswith(" passed, 0 failed")


def test_the_c_abis_tests_pass(platform):
    assert platform("c_tests").strip().endswith(" passed, 0 failed")


def test_a_file_written_there_has_the_same_bytes_as_ours(platform, crc, library, tmp_path):
    portackpt.save(samples.tree_of_everything(), "python.h5")
    for options in ([], ["--compress"]):
        run(library / "copy_checkpoint", "python.h5", "ours.h5", *options)
        platform("copy_checkpoint", "python.h5", "theirs.h5", *options, **crc)
        assert (tmp_path / "theirs.h5").read_bytes() == (tmp_path / "ours.h5").read_bytes()
